"""What a tile of the resident reduction works out before and after a step's messages (`messages.py`).

The tile leaves a thread few registers, so all that it knows between steps is in lines of shared memory (`tiles.py`).
i names the tile's rows and j its columns.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, conjugate, inner, is_complex, real_part, select, times
from eigh_autotune.kernels.common.numbers import tile_count
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.mailbox import send, word
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.messages import (
    AX,
    SINGLES,
    TILE,
    VX,
    WX,
    XX,
    Member,
    group_words,
    send_part,
    slot,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.stowage import is_stowed, multiply_stowed
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    count,
    lane_sum,
    load,
    store,
    thread_index,
    word_bytes,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    add_shares,
    column_offsets,
    dots,
    load_columns,
    load_entry,
    load_line,
    load_rows,
    of_part,
    pick,
    row_offsets,
    spare_words,
    store_entry,
    store_shares,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import FIRST_FREE, store_parts
from eigh_autotune.kernels.tridiagonal.reduction.reflector import caught_up, extend, reflector

# ROW is x, then alpha, then the diagonal so far. BETAS is the subdiagonal so far.
XI, VI, WI, XJ, VJ, WJ, ROW, BETAS, TERMS, WORDS, SUMS, LINES = (gl.constexpr(FIRST_FREE.value + k) for k in range(12))


@gluon.jit
def publish(at: Place, t: gl.tensor, alphas: gl.tuple, i: gl.tuple, j: gl.tuple, REDUCED: gl.constexpr) -> None:
    """Takes this thread's entries of v, w and the next row, on both sides, and where that row's alpha lies in each."""
    store_entry(at, VI, i[0])
    store_entry(at, VJ, j[0])
    store_entry(at, WI, i[1])
    store_entry(at, WJ, j[1])
    if REDUCED:
        store_parts(at, i[0], i[1], j[0], j[1])
    store_entry(at, XI, select(t < alphas[0], i[2], 0.0))
    store_entry(at, XJ, select(t < alphas[1], j[2], 0.0))
    store_entry(at, ROW, j[2], t <= alphas[1] + 1)
    tl.debug_barrier()


@gluon.jit
def _tile_sums(at: Place, mine: Place, t: gl.tensor, terms: Number) -> gl.tensor:
    """Thread k gets the sum of the warps' k-th terms. This waits for all the warps, and so for their shares too."""
    WIDTH: gl.constexpr = word_bytes(terms)
    warp = (t if gl.num_warps() == 4 else thread_index()) >> 5
    store(at.start + TERMS * at.line + warp * 4 * WIDTH + WIDTH * count(real_part(terms).shape[0]), terms)
    tl.debug_barrier()
    return gl.sum(load(mine.entry + (TERMS * at.line + 4 * WIDTH * count(gl.num_warps())), mine.zero), 0)


@gluon.jit
def _own_part(x: Number, own: Member) -> gl.tensor:
    return gl.where(own.part == 0, x[0], x[1]) if is_complex(x) else x


@gluon.jit
def multiply_and_send(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    m: Number,
    at: Place,
    own: Member,
    alpha: gl.tensor,
    BOUND: gl.constexpr,
    TALLIED: gl.constexpr,
) -> None:
    """The tile's parts of A x and of the scalars. A tile on the diagonal needs one product, and sums its lines too.

    What is sent as the imaginary part of a real scalar is never used.
    """
    t, bi, bj, mine = own.t, own.bi, own.bj, of_part(at, own.part)
    form_slot = slot(0, tile_count(bi) + bj, BOUND, 3)
    if is_stowed(at.zero):
        form = multiply_stowed(m, at, XI, XJ, False) if bi == bj else multiply_stowed(m, at, XI, XJ, True)
    else:
        across = dots(m, load_columns(at, XJ, TILE), 1)
        x_rows = load_rows(at, XI, TILE)
        store_shares(at.across, row_offsets(TILE), across, TILE)
        form = gl.sum(inner(across, x_rows), 0)
    if bi == bj:
        x, v, w, k = load_entry(at, XJ), load_entry(at, VJ), load_entry(at, WJ), count(4)
        singles = gl.where(k == 0, load_entry(mine, ROW), _own_part(select(k == 1, v, w), own))
        send(word(Mail, box + slot(SINGLES, 0, BOUND)) + k, singles, tag, (t == alpha) & (k < 3))
        once = x if gl.num_warps() == 4 else select(thread_index() < TILE, x, 0.0)
        terms = select(k == 0, form, times(once, conjugate(select(k == 1, x, select(k == 2, v, w)))))
        sums = _tile_sums(at, mine, t, lane_sum(terms))
        yi = add_shares(mine, True)
        block_slot = slot(XX - 1, bj, BOUND) + group_words(BOUND) * t
        send(word(Mail, box, gl.where(t == 0, form_slot, block_slot)), sums, tag, t < 4)
    else:
        forms = lane_sum(gl.where(count(1) == 0, form, 0.0))
        if not is_stowed(at.zero):
            store_shares(at.down, column_offsets(TILE), dots(m, x_rows, 0), TILE)
        sums = _tile_sums(at, mine, t, forms)
        yi, yj = add_shares(mine, True), add_shares(mine, False)
        send(word(Mail, box + form_slot), 2 * sums, tag, t == 0)
        send_part(Mail, box, tag, (bj, bi), t, yj, BOUND, TALLIED)
    send_part(Mail, box, tag, (bi, bj), t, yi, BOUND, TALLIED)
    send(word(Mail, box + slot(AX, bj, BOUND)), yi, tag, t == alpha)


@gluon.jit
def advance(at: Place, own: Member, got: gl.tuple, alphas: gl.tuple, BOUND: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """From what `receive` got, this thread's entries of v, w and the next row, on both sides."""
    GROUP: gl.constexpr = group_words(BOUND)
    WIDTH: gl.constexpr = word_bytes(at.zero)
    RUN: gl.constexpr = 4 if WIDTH == 4 else 1
    yi, ai, yj, aj, scalar = got
    t, mine = own.t, of_part(at, own.part)
    xi, vi, wi = load_entry(at, XI), load_entry(at, VI), load_entry(at, WI)
    xj, vj, wj = load_entry(at, XJ), load_entry(at, VJ), load_entry(at, WJ)
    store_entry(mine, WORDS, scalar)
    store(mine.start + SUMS * at.line + (t & -GROUP) * WIDTH // GROUP, lane_sum(scalar, GROUP))
    if is_complex(at.zero):  # The halves swap the parts that they got.
        k = count(4)
        store(spare_words(mine), gl.where(k < 2, gl.where(k == 0, yi, ai), gl.where(k == 2, yj, aj)), True, RUN)
    tl.debug_barrier()
    sums, singles = load_line(at, at.start, SUMS, count(8)), load_line(at, at.start, WORDS, SINGLES * GROUP + count(4))
    if is_complex(at.zero):
        both = load(spare_words(at), at.zero, True, RUN)
        yi, ai, yj, aj = pick(both, 0), pick(both, 1), pick(both, 2), pick(both, 3)

    vx, wx, v_alpha, w_alpha = pick(sums, VX), pick(sums, WX), pick(singles, 1), pick(singles, 2)
    lag = (vx, wx, v_alpha, w_alpha)
    ax, corner = caught_up(pick(sums, AX), pick(singles, 3), v_alpha, w_alpha, lag)
    xx, xax = pick(real_part(sums), XX), pick(real_part(sums), 0, XX) + inner(times(2, vx), wx)
    beta, step = reflector(pick(singles, 0), xx, xax, ax, real_part(corner))
    yi, ai = caught_up(yi, ai, vi, wi, lag)
    yj, aj = caught_up(yj, aj, vj, wj, lag)
    store_entry(at, BETAS, beta, t == alphas[1])
    return extend(step, xi, yi, ai, t == alphas[0]), extend(step, xj, yj, aj, t == alphas[1])
