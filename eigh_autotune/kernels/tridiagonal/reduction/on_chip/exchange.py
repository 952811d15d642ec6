"""What a tile of the resident reduction works out before and after a step's messages (`messages.py`).

The tile leaves a thread few registers, so all that it knows between steps is in lines of shared memory (`tiles.py`).
i names the tile's rows and j its columns.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.numbers import by_width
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
    tile_count,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import count, lane_sum, load, store, thread_index
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    add_shares,
    column_offsets,
    dots,
    load_columns,
    load_entry,
    load_line,
    load_rows,
    pick,
    row_offsets,
    store_entry,
    store_shares,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import FIRST_FREE, store_parts
from eigh_autotune.kernels.tridiagonal.reduction.reflector import extend, reflector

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
    store_entry(at, XI, gl.where(t < alphas[0], i[2], 0.0))
    store_entry(at, XJ, gl.where(t < alphas[1], j[2], 0.0))
    store_entry(at, ROW, j[2], t <= alphas[1] + 1)
    tl.debug_barrier()


@gluon.jit
def _tile_sums(at: Place, t: gl.tensor, terms: gl.tensor) -> gl.tensor:
    """Thread k gets the sum of the warps' k-th terms. This waits for all the warps, and so for their shares too."""
    WIDTH: gl.constexpr = by_width(terms.dtype, 4, 8)
    warp = (t if gl.num_warps() == 4 else thread_index()) >> 5
    store(at.start + TERMS * at.line + warp * 4 * WIDTH + WIDTH * count(terms.shape[0]), terms)
    tl.debug_barrier()
    return gl.sum(load(at.entry + (TERMS * at.line + 4 * WIDTH * count(gl.num_warps())), at.zero), 0)


@gluon.jit
def multiply_and_send(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    m: gl.tensor,
    at: Place,
    own: Member,
    alpha: gl.tensor,
    BOUND: gl.constexpr,
    TALLIED: gl.constexpr,
) -> None:
    """The tile's parts of A x and of the scalars. A tile on the diagonal needs one product, and sums its lines too."""
    t, bi, bj = own.t, own.bi, own.bj
    form_slot = slot(0, tile_count(bi) + bj, BOUND, 3)
    across = dots(m, load_columns(at, XJ, TILE), 1)
    x_rows = load_rows(at, XI, TILE)
    store_shares(at.across, row_offsets(TILE), across, TILE)
    form = gl.sum(across * x_rows, 0)
    if bi == bj:
        x, v, w, k = load_entry(at, XJ), load_entry(at, VJ), load_entry(at, WJ), count(4)
        singles = gl.where(k == 0, load_entry(at, ROW), gl.where(k == 1, v, w))
        send(word(Mail, box + slot(SINGLES, 0, BOUND)) + k, singles, tag, (t == alpha) & (k < 3))
        once = x if gl.num_warps() == 4 else gl.where(thread_index() < TILE, x, 0.0)
        terms = gl.where(k == 0, form, once * gl.where(k == 1, x, gl.where(k == 2, v, w)))
        sums = _tile_sums(at, t, lane_sum(terms))
        yi = add_shares(at, True)
        block_slot = slot(XX - 1, bj, BOUND) + group_words(BOUND) * t
        send(word(Mail, box, gl.where(t == 0, form_slot, block_slot)), sums, tag, t < 4)
    else:
        forms = lane_sum(gl.where(count(1) == 0, form, 0.0))
        store_shares(at.down, column_offsets(TILE), dots(m, x_rows, 0), TILE)
        sums = _tile_sums(at, t, forms)
        yi, yj = add_shares(at, True), add_shares(at, False)
        send(word(Mail, box + form_slot), 2 * sums, tag, t == 0)
        send_part(Mail, box, tag, (bj, bi), t, yj, BOUND, TALLIED)
    send_part(Mail, box, tag, (bi, bj), t, yi, BOUND, TALLIED)
    send(word(Mail, box + slot(AX, bj, BOUND)), yi, tag, t == alpha)


@gluon.jit
def _caught_up(y: gl.tensor, a: gl.tensor, v: gl.tensor, w: gl.tensor, lag: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """A x and a as they are after the reflector (v, w), from their stale values."""
    vx, wx, v_alpha, w_alpha = lag
    return y + v * wx + w * vx, a + v * w_alpha + w * v_alpha


@gluon.jit
def advance(at: Place, t: gl.tensor, got: gl.tuple, alphas: gl.tuple, BOUND: gl.constexpr) -> tuple[gl.tuple, gl.tuple]:
    """From what `receive` got, this thread's entries of v, w and the next row, on both sides."""
    GROUP: gl.constexpr = group_words(BOUND)
    yi, ai, yj, aj, scalar = got
    xi, vi, wi = load_entry(at, XI), load_entry(at, VI), load_entry(at, WI)
    xj, vj, wj = load_entry(at, XJ), load_entry(at, VJ), load_entry(at, WJ)
    store_entry(at, WORDS, scalar)
    store(at.start + SUMS * at.line + (t & -GROUP) * by_width(scalar.dtype, 4, 8) // GROUP, lane_sum(scalar, GROUP))
    tl.debug_barrier()
    sums, singles = load_line(at, at.start, SUMS, count(8)), load_line(at, at.start, WORDS, SINGLES * GROUP + count(4))

    vx, wx, v_alpha, w_alpha = pick(sums, VX), pick(sums, WX), pick(singles, 1), pick(singles, 2)
    lag = (vx, wx, v_alpha, w_alpha)
    ax, corner = _caught_up(pick(sums, AX), pick(singles, 3), v_alpha, w_alpha, lag)
    beta, step = reflector(pick(singles, 0), pick(sums, XX), pick(sums, 0, XX) + 2 * vx * wx, ax, corner)
    yi, ai = _caught_up(yi, ai, vi, wi, lag)
    yj, aj = _caught_up(yj, aj, vj, wj, lag)
    store_entry(at, BETAS, beta, t == alphas[1])
    return extend(step, xi, yi, ai, t == alphas[0]), extend(step, xj, yj, aj, t == alphas[1])
