"""Tridiagonalisation with the matrix held in registers, so that its O(n^3) traffic never reaches memory.

The lower triangle is cut into TILE x TILE tiles, one program each; the programs of a matrix are a team. A launch
eliminates the last block of rows (see `reflector.py`), so the next one fits more matrices on the chip. Row k of
`Work` is replaced by its reflector.

A step is a chain of delays with one exchange in it. To shorten the chain, the tiles lag one reflector behind: they
multiply x by their stale contents, send the products, and catch up while the messages travel. Receivers correct what
they get by the reflector (v, w) that the tiles lacked, as LAPACK's blocked reduction does. `messages.py` lists
what they send.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.mailbox import (
    BOXES,
    FIRST_TURN,
    PATIENCE,
    gathered,
    open_box,
    send,
    word,
)
from eigh_autotune.kernels.messages import AX, SINGLES, TILE, VX, WX, XX, box_words, own_words, receive, send_row
from eigh_autotune.kernels.reflector import extend, reflector, tile_position
from eigh_autotune.kernels.schedule import Schedule
from eigh_autotune.kernels.state import FAILED, Batch
from eigh_autotune.kernels.tiles import (
    across_shares,
    add_shares,
    by_column,
    by_row,
    down_shares,
    indices,
    line_layout,
    load_tile,
    pick,
    reflected,
    shared,
    shared_shares,
)

BOUNDS = (4, 8, 16, 28)  # One variant serves all block counts up to its bound.
STEP_TIMES = {1: 1.0, 2: 1.3, 3: 1.85}  # Relative, by the tiles that share a processor.


@gluon.constexpr_function
def _sum_layout(warps: int) -> gl.BlockedLayout:
    """A row to a warp."""
    return gl.BlockedLayout([1, warps], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def _form_terms(across: gl.tensor, xi: gl.tensor) -> gl.tensor:
    """Each thread's share of xi' m xj, from its share of m xj, in the order of the threads."""
    THREADS: gl.constexpr = across.shape[0]
    xi = gl.convert_layout(xi.reshape([TILE]), gl.SliceLayout(0, across.type.layout), assert_trivial=True)
    terms = down_shares((across * xi[None, :]).permute(1, 0))
    return terms.reshape([4, 2, 2, THREADS // 8, 8]).permute(0, 3, 1, 4, 2).reshape([16 * THREADS])


@gluon.jit
def _stacked(form: gl.tensor, xx: gl.tensor, vx: gl.tensor, wx: gl.tensor) -> gl.tensor:
    """Four rows with a term from each thread. Threads past TILE hold copies of the last three, which do not count."""
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([4, 1], [1, 32], [1, WARPS], [1, 0])
    row = gl.arange(0, 4, gl.SliceLayout(1, layout))[:, None]
    thread = gl.arange(0, 32 * WARPS, gl.SliceLayout(0, layout))
    terms = gl.where(row == 1, _spread(xx, layout), gl.where(row == 2, _spread(vx, layout), _spread(wx, layout)))
    form = gl.convert_layout(form, gl.SliceLayout(0, layout), assert_trivial=True)[None, :]
    return gl.where(row == 0, form, gl.where(thread[None, :] < TILE, terms, 0.0))


@gluon.jit
def _spread(line: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """A line as a row with an entry for each thread."""
    COPIES: gl.constexpr = gl.num_warps() // 4
    copies: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [COPIES, 4], [1, 0])
    line = gl.convert_layout(line, gl.SliceLayout(0, copies), assert_trivial=True)[None, :].broadcast_to([COPIES, TILE])
    return gl.convert_layout(line.reshape([1, COPIES * TILE]), layout, assert_trivial=True)


@gluon.jit
def _caught_up(y: gl.tensor, a: gl.tensor, v: gl.tensor, w: gl.tensor, lag: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """A x and a as they are after the reflector (v, w), from their stale values."""
    vx, wx, v_alpha, w_alpha = lag
    return y - v * wx - w * vx, a - v * w_alpha - w * v_alpha


@gluon.jit(do_not_specialize=["batch", "top"])
def _eliminate(
    Work: gl.tensor,
    D: gl.tensor,
    E: gl.tensor,
    Status: gl.tensor,
    Mail: gl.tensor,
    batch: gl.tensor,
    top: gl.tensor,
    N: gl.tensor,
    BOUND: gl.constexpr,
) -> None:
    """Eliminates the rows from `top` down to just above the next multiple of TILE. i names rows, j columns."""
    real: gl.constexpr = Work.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    flat: gl.constexpr = line_layout(WARPS)
    Xi, Vi, Wi = shared(real, [TILE]), shared(real, [TILE]), shared(real, [TILE])
    Xj, Vj, Wj = shared(real, [TILE]), shared(real, [TILE]), shared(real, [TILE])
    Across, Down = shared_shares(real, TILE)
    Terms, Sums, Singles = shared(real, [4, 32 * WARPS]), shared(real, [8]), shared(real, [TILE])

    blocks = gl.cdiv(top, TILE)
    tiles, stop = blocks * (blocks + 1) // 2, (blocks - 1) * TILE
    team, member = gl.program_id(0) // tiles, gl.program_id(0) % tiles
    bi, bj = tile_position(member)
    last = bi == blocks - 1
    t = gl.arange(0, TILE, flat)
    ti, tj = bi * TILE + t, bj * TILE + t
    # Each of four warps sends one sum: x'A x from every tile, and x'x, v'x and w'x from those on the diagonal.
    warp = gl.arange(0, 4, gl.SliceLayout(1, _sum_layout(WARPS)))
    block_slot = BOUND * (BOUND + 1) * TILE + (bj >> 4) * TILE + (bj & 15)
    tile_slot = BOUND * (BOUND + 1) * TILE + member // 48 * TILE + member % 48
    sum_slot = gl.where(warp == 0, tile_slot, block_slot + 16 * (warp - 1 + XX))
    row_line = (bj * (BOUND + 1) + BOUND) * TILE
    yi_slot, yj_slot = (bi * (BOUND + 1) + bj) * TILE + t, (bj * (BOUND + 1) + bi) * TILE + t
    own = own_words(bi, bj, blocks, BOUND)
    at_i, at_j = ti - stop, tj - stop  # These equal `edge` at alpha.
    turn, patience = gl.to_tensor(FIRST_TURN), gl.to_tensor(PATIENCE)

    for b in range(team, batch, gl.num_programs(0) // tiles):
        A = Work + N.to(gl.int64) * N * b
        i, j = indices(TILE)
        i, j = bi * TILE + i, bj * TILE + j
        m = load_tile(A + i * N + j, (i < top) & (j < N), top)
        row_i, row_j = gl.load(A + top * N + ti, ti < top, 0.0), gl.load(A + top * N + tj, tj < top, 0.0)
        vi = gl.zeros([TILE], real, flat)
        wi, vj, wj = vi, vi, vi
        if last:
            box, tag = open_box(team, turn, box_words(BOUND), Mail.dtype.element_ty)
            send_row(word(Mail, box + row_line), tag, top - 1 - stop, m)
        tl.debug_barrier()  # Or the compiler puts one into every step, to guard the last matrix's final loads.

        d, e = vi, vi
        for done in range(top - stop):
            edge = top - 1 - stop - done
            box, tag = open_box(team, turn, box_words(BOUND), Mail.dtype.element_ty)
            turn += 1
            xi, xj = gl.where(at_i < edge, row_i, 0.0), gl.where(at_j < edge, row_j, 0.0)
            Xi.store(xi)
            Xj.store(xj)
            Vi.store(vi)
            Vj.store(vj)
            Wi.store(wi)
            Wj.store(wj)
            singles = word(Mail, box) + (BOUND * (BOUND + 1) * TILE + 16 * SINGLES)
            send(singles, row_j, tag, at_j == edge)
            send(singles + 1, vj, tag, at_j == edge)
            send(singles + 2, wj, tag, at_j == edge)

            x_rows = by_row(Xi)
            across = across_shares(m * by_column(Xj))
            Across.store(across)
            Down.store(down_shares(m * x_rows))
            form = _form_terms(across, x_rows)
            Terms.store(_stacked(form * gl.where(bi == bj, 1.0, 2.0), xj * xj, vj * xj, wj * xj))
            sums = gl.sum(Terms.load(_sum_layout(WARPS)), 1)
            yi, yj = add_shares(Across), add_shares(Down)
            send(word(Mail, box + yi_slot), yi, tag, t >= 0)
            send(word(Mail, box + yj_slot), yj, tag, bi != bj)
            send(word(Mail, box + block_slot) + 16 * AX, yi, tag, at_i == edge)
            send(word(Mail, box + sum_slot), sums, tag, (warp == 0) | (bi == bj))

            if done > 0:  # At first there is no lag. The branch also keeps this work behind the sends.
                m = reflected(m, Vi, Wi, Vj, Wj)
            if last & (edge > 0):
                next_box, next_tag = open_box(team, turn, box_words(BOUND), Mail.dtype.element_ty)
                send_row(word(Mail, next_box + row_line), next_tag, edge - 1, m)

            got, patience = receive(Mail, box, tag, own, blocks, edge, patience, BOUND)
            xi, vi, wi = Xi.load(flat), Vi.load(flat), Wi.load(flat)  # Rather than hold them in registers.
            xj, vj, wj = Xj.load(flat), Vj.load(flat), Wj.load(flat)
            scalars = gathered(got[4], t)
            Singles.store(scalars)
            Sums.store(gl.sum(scalars.reshape([8, 16]), 1))
            totals = Sums.load(line_layout(WARPS, 8))
            words = Singles.slice(16 * SINGLES, 8).load(line_layout(WARPS, 8))
            vx, wx, v_alpha, w_alpha = pick(totals, VX), pick(totals, WX), pick(words, 1), pick(words, 2)
            lag = (vx, wx, v_alpha, w_alpha)
            ax, corner = _caught_up(pick(totals, AX), pick(words, 3), v_alpha, w_alpha, lag)
            beta, step = reflector(pick(words, 0), pick(totals, XX), pick(totals, 0, XX) - 2 * vx * wx, ax, corner)
            yi, ai = _caught_up(gathered(got[0], t), gathered(got[1], t), vi, wi, lag)
            yj, aj = _caught_up(gathered(got[2], t), gathered(got[3], t), vj, wj, lag)
            vi, wi, row_i = extend(step, xi, yi, ai, at_i == edge)
            vj, wj, row_j = extend(step, xj, yj, aj, at_j == edge)
            gl.store(word(A, (stop + edge + 1) * N + tj), vj, last & (at_j <= edge))
            d, e = gl.where(at_j == edge, row_j, d), gl.where(at_j == edge, beta, e)

        Vi.store(vi)
        Vj.store(vj)
        Wi.store(wi)
        Wj.store(wj)
        gl.store(A + i * N + j, reflected(m, Vi, Wi, Vj, Wj), ~last)
        gl.store(A + (stop * N + tj), row_j, last & (tj < stop))
        gl.store(D + (b * N + tj), d, (at_j >= 0) & (tj < top))
        gl.store(E + (b * N + tj), e, (at_j >= 0) & (tj < top))
        gl.store(Status + b + 0 * t, FAILED, gathered(patience, t) == 0)


@triton.jit(do_not_specialize=["count"])
def _clear(Words: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Words + i, 0, i < count)


def capacity(slots: int) -> int:
    """The highest row that can be eliminated with room for this many tiles."""
    return TILE.value * max(blocks for blocks in range(BOUNDS[-1] + 1) if blocks * (blocks + 1) // 2 <= slots)


def reduce_resident(schedule: Schedule, batch: Batch, top: int, stop: int, occupancy: int) -> None:
    """Eliminates rows `top` to `stop` + 1, with up to `occupancy` tiles on each processor."""
    launches, words = [], 0
    while top > stop:
        blocks = triton.cdiv(top, TILE.value)
        tiles, bound = blocks * (blocks + 1) // 2, min(bound for bound in BOUNDS if bound >= blocks)
        teams, sharing = _teams(batch.size, tiles, schedule.hardware.processors, occupancy)
        launches.append((top, tiles, teams, sharing, bound, words))
        words += BOXES.value * teams * box_words(bound)
        top = (blocks - 1) * TILE.value
    if not launches:
        return
    mail = schedule.reserve(schedule.word, words)
    schedule.launch(_clear, triton.cdiv(words, 4096), mail, words, BLOCK=4096)
    for top, tiles, teams, sharing, bound, offset in launches:
        schedule.launch(
            _eliminate,
            teams * tiles,
            *(batch.work, batch.diagonal, batch.subdiagonal, batch.status, mail.at(offset)),
            *(batch.size, top, batch.padded),
            team=tiles,
            BOUND=bound,
            num_warps=schedule.dtype.itemsize,
            maxnreg=168 if sharing == 3 else 255,
        )


def _teams(matrices: int, tiles: int, processors: int, occupancy: int) -> tuple[int, int]:
    """The teams at work at once, and the tiles that then share a processor, which finish the batch soonest."""
    choices = []
    for sharing in range(1, occupancy + 1):
        if teams := sharing * processors // tiles:
            choices.append((triton.cdiv(matrices, teams) * STEP_TIMES[sharing], min(teams, matrices), sharing))
    return min(choices)[1:]
