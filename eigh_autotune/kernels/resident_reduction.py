"""Tridiagonalisation with the matrix held in registers, so that its O(n^3) traffic never reaches memory.

The lower triangle is cut into TILE x TILE tiles, one program each; the programs of a matrix are a team. A launch
eliminates the last block of rows (see `reflector.py`), so the next one fits more matrices on the chip. Row k of
`Work` is replaced by its reflector.

A step is bound by the delay of its one exchange. Each tile therefore multiplies x by its contents as they were one
reflector ago, corrects the product, sends it, and applies that reflector while the messages travel.

A box (see `mailbox.py`) is a list of lines of TILE words. Block i has BOUND + 1 lines: its part of A x from each
block column, then its part of the row a. The scalar lines follow; each is cut into eight groups of 16 words, and a
scalar is the sum of its groups over those lines.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.mailbox import FIRST_TURN, PATIENCE, gathered, pinned, poll, send, thread_index
from eigh_autotune.kernels.numbers import by_width, real_type, word_type
from eigh_autotune.kernels.reflector import extend, reflector, tile_position
from eigh_autotune.kernels.schedule import Hardware, Schedule
from eigh_autotune.kernels.state import FAILED, Batch

TILE = gl.constexpr(128)
BOUNDS = (4, 8, 16, 24)  # One variant serves all block counts up to its bound.
XX, AX, ALPHA, CORNER = (gl.constexpr(group) for group in range(4, 8))  # x'A x takes groups 0 to 3.


@gluon.constexpr_function
def _tile_layout(warps: int, rows: int = 4) -> gl.BlockedLayout:
    """16 rows of threads by 2 * warps columns. Runs of four entries let operands load 16 bytes at a time."""
    return gl.BlockedLayout([rows, 4], [4, 8], [4, warps // 4], [1, 0])


@gluon.constexpr_function
def _line_layout(warps: int, each: int = 1) -> gl.BlockedLayout:
    """One entry per thread, or, with `each` = 4, the whole line in every warp."""
    return gl.BlockedLayout([each], [32], [warps], [0])


@gluon.constexpr_function
def _scalar_lines(bound: int) -> int:
    return -(-bound * (bound + 1) // 128)


@gluon.constexpr_function
def _box_words(bound: int) -> int:
    return (bound * (bound + 1) + _scalar_lines(bound)) * 128


@gluon.jit
def _shared(dtype: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """Separate allocations, so that the compiler puts no barrier between stores to different lines."""
    order: gl.constexpr = [0] if len(shape) == 1 else [1, 0]
    return gl.allocate_shared_memory(dtype, shape, gl.SwizzledSharedLayout(1, 1, 1, order))


@gluon.jit
def _thread_products(m: gl.tensor, xi: gl.tensor, xj: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each thread's share of m xj, of m' xi and of xi' m xj. The reshapes only name registers anew."""
    COLUMNS: gl.constexpr = 2 * gl.num_warps()
    across = (m * xj[None, :]).reshape([TILE, TILE // (4 * COLUMNS), COLUMNS, 4])
    across = gl.sum(across.permute(2, 0, 1, 3).reshape([COLUMNS, TILE, TILE // COLUMNS]), 2)
    down = gl.sum(_by_thread_row(m * xi[:, None]), 2)
    form = across * gl.convert_layout(xi, gl.SliceLayout(0, across.type.layout), assert_trivial=True)[None, :]
    return across, down, gl.sum(_by_thread_row(form.permute(1, 0)), 2).reshape([16 * COLUMNS])


@gluon.jit
def _by_thread_row(m: gl.tensor) -> gl.tensor:
    """[thread row, column, row within the thread]."""
    WIDTH: gl.constexpr = m.shape[1]
    return m.reshape([2, 16, 4, WIDTH]).permute(1, 3, 0, 2).reshape([16, WIDTH, 8])


@gluon.jit
def _add_shares(shares: gl.shared_memory_descriptor) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    columns: gl.constexpr = gl.BlockedLayout([shares.shape[0], 1], [1, 32], [WARPS // 4, 4], [1, 0])
    return gl.convert_layout(gl.sum(shares.load(columns), 0), _line_layout(WARPS), assert_trivial=True)


@gluon.jit
def _dot(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> gl.tensor:
    """Every warp takes the whole sum, which saves a barrier."""
    whole: gl.constexpr = _line_layout(gl.num_warps(), 4)
    return gl.sum(left.load(whole) * right.load(whole), 0)


@gluon.jit
def _pick(x: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr = 1) -> gl.tensor:
    """Sums a few of the eight entries along the last axis, which lie in one thread. Adding -0 costs no instruction."""
    layout: gl.constexpr = x.type.layout
    if len(x.shape) == 1:
        index = gl.arange(0, 8, layout)
    else:
        index = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(0, layout)))[None, :][None, :, :]
    nothing = gl.full([], 1, word_type(x.dtype)) << (x.dtype.primitive_bitwidth - 1)
    chosen = (index >= FIRST) & (index < FIRST + COUNT)
    return gl.sum(gl.where(chosen, x, nothing.to(x.dtype, bitcast=True)), len(x.shape) - 1)


@gluon.jit
def _slab(x: gl.tensor, ROW: gl.constexpr) -> gl.tensor:
    """Every thread's row number ROW."""
    return gl.convert_layout(_pick(_by_thread_row(x), ROW), _tile_layout(gl.num_warps(), 1), assert_trivial=True)


@gluon.jit
def _send_row(
    line: gl.tensor,
    tag: gl.tensor,
    row: gl.tensor,
    m: gl.tensor,
    pending: gl.tuple,
    FIRST: gl.constexpr,
    COUNT: gl.constexpr,
) -> None:
    """Sends one row of m after the pending reflector. Registers cannot be indexed, so branches find the row."""
    if COUNT == 1:
        layout: gl.constexpr = _tile_layout(gl.num_warps(), 1)
        vi, wi, vj, wj = pending
        entries = _slab(m, FIRST) - _slab(vi, FIRST) * _slab(wj, FIRST) - _slab(wi, FIRST) * _slab(vj, FIRST)
        owner = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None] == (row >> 2 & 15)
        send(line + gl.arange(0, TILE, gl.SliceLayout(0, layout))[None, :], entries, tag, owner, by_width(m.dtype, 4, 2))
    elif row & (64 if COUNT == 8 else COUNT // 2) == 0:
        _send_row(line, tag, row, m, pending, FIRST, COUNT // 2)
    else:
        _send_row(line, tag, row, m, pending, FIRST + COUNT // 2, COUNT // 2)


@gluon.jit
def _operands(Vi: gl.tensor, Wi: gl.tensor, Vj: gl.tensor, Wj: gl.tensor) -> tuple[gl.tensor, ...]:
    """v and w from shared memory, spread over the tile."""
    layout: gl.constexpr = _tile_layout(gl.num_warps())
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    by_column: gl.constexpr = gl.SliceLayout(0, layout)
    vi, vj = gl.broadcast(Vi.load(by_row)[:, None], Vj.load(by_column)[None, :])
    wi, wj = gl.broadcast(Wi.load(by_row)[:, None], Wj.load(by_column)[None, :])
    return vi, wi, vj, wj


@gluon.jit
def _reflected(m: gl.tensor, pending: gl.tuple) -> gl.tensor:
    vi, wi, vj, wj = pending
    return m - vi * wj - wi * vj


@gluon.jit
def _poll_block(
    lines: gl.tensor, blocks: gl.tensor, tag: gl.tensor, late: gl.tensor, BOUND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This thread's entries of A x and of a."""
    a, late = poll(lines + BOUND * TILE, tag, True, late)
    y, late = poll(lines, tag, True, late)
    for j in gl.static_range(1, BOUND):
        part, late = poll(lines + j * TILE, tag, True if BOUND > 4 and 2 * j <= BOUND else j < blocks, late)
        y += part
    return y, a, late


@gluon.jit
def _receive(
    box: gl.tensor,
    tag: gl.tensor,
    bi: gl.tensor,
    bj: gl.tensor,
    blocks: gl.tensor,
    edge: gl.tensor,
    patience: gl.tensor,
    BOUND: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """Waits for this thread's words: (yi, ai, yj, aj, scalar part). Once out of patience it never waits again."""
    t = thread_index() & (TILE - 1)
    group = t >> 4
    place = gl.where(group < XX, t, t & 15)
    count = gl.where(group < XX, blocks * (blocks + 1) // 2, gl.where(group < ALPHA, blocks, 1))
    stride = gl.where(group < XX, 64, 16)
    corner = ((blocks - 1) * (BOUND + 1) + BOUND) * TILE + edge
    scalars = box + gl.where(group == CORNER, corner, BOUND * (BOUND + 1) * TILE + t)

    zero = (tag * 0).to(real_type(tag.dtype))
    yi, ai, yj, aj, scalar = zero, zero, zero, zero, zero
    polls, waiting = 0, True
    while waiting:
        yi, ai, late = _poll_block(box + (bi * (BOUND + 1) * TILE + t), blocks, tag, tag * 0, BOUND)
        yj, aj, late = _poll_block(box + (bj * (BOUND + 1) * TILE + t), blocks, tag, late, BOUND)
        scalar, late = poll(scalars, tag, place < count, late)
        for line in gl.static_range(1, _scalar_lines(BOUND)):
            part, late = poll(scalars + line * TILE, tag, place + line * stride < count, late)
            scalar += part
        polls += 1
        waiting = ((late & 1) != 0) & (polls < patience)
    return (yi, ai, yj, aj, scalar), gl.where(polls < patience, patience, 0)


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
    LATE: gl.constexpr,
) -> None:
    """Eliminates the rows from `top` down to just above the next multiple of TILE. i names rows, j columns."""
    real: gl.constexpr = Work.dtype.element_ty
    WARPS: gl.constexpr = gl.num_warps()
    by_row: gl.constexpr = gl.SliceLayout(1, _tile_layout(WARPS))
    by_column: gl.constexpr = gl.SliceLayout(0, _tile_layout(WARPS))
    flat: gl.constexpr = _line_layout(WARPS)
    Xi, Vi, Wi = _shared(real, [TILE]), _shared(real, [TILE]), _shared(real, [TILE])
    Xj, Vj, Wj = _shared(real, [TILE]), _shared(real, [TILE]), _shared(real, [TILE])
    padded: gl.constexpr = gl.PaddedSharedLayout.with_identity_for([[128, 4]], [2 * WARPS, 128], [1, 0])
    Across = gl.allocate_shared_memory(real, [2 * WARPS, TILE], padded)
    Down, Form, Sums = _shared(real, [16, TILE]), _shared(real, [32 * WARPS]), _shared(real, [8])

    blocks = gl.cdiv(top, TILE)
    tiles, stop = blocks * (blocks + 1) // 2, (blocks - 1) * TILE
    team, member = gl.program_id(0) // tiles, gl.program_id(0) % tiles
    bi, bj = tile_position(member)
    last = bi == blocks - 1
    t = gl.arange(0, TILE, flat)
    ti, tj = bi * TILE + t, bj * TILE + t
    turn, patience = FIRST_TURN + 0 * top, PATIENCE + 0 * top

    for b in range(team, batch, gl.num_programs(0) // tiles):
        A = Work + b.to(gl.int64) * N * N
        i, j = bi * TILE + gl.arange(0, TILE, by_row)[:, None], bj * TILE + gl.arange(0, TILE, by_column)[None, :]
        m = gl.load(A + i * N + j, (i < top) & (j < N), 0.0)
        row_i, row_j = gl.load(A + top * N + ti, ti < top, 0.0), gl.load(A + top * N + tj, tj < top, 0.0)
        vi = gl.zeros([TILE], real, flat)
        wi, vj, wj = vi, vi, vi
        for k in range(top, stop, -1):
            box = Mail + (2 * team + (turn & 1)) * _box_words(BOUND)
            tag = (turn >> 1 & 1).to(Mail.dtype.element_ty)
            scalars = box + BOUND * (BOUND + 1) * TILE
            edge = k - 1 - stop
            turn += 1

            xi, xj = gl.where(ti < k - 1, row_i, 0.0), gl.where(tj < k - 1, row_j, 0.0)
            Xi.store(xi)
            Xj.store(xj)
            Vi.store(vi)
            Vj.store(vj)
            Wi.store(wi)
            Wj.store(wj)
            if not LATE:
                m -= Vi.load(by_row)[:, None] * Wj.load(by_column)[None, :]
                m -= Wi.load(by_row)[:, None] * Vj.load(by_column)[None, :]
            else:
                vxi, wxi, vxj, wxj = _dot(Vi, Xi), _dot(Wi, Xi), _dot(Vj, Xj), _dot(Wj, Xj)
            xx = _dot(Xj, Xj)
            across, down, form = _thread_products(m, Xi.load(by_row), Xj.load(by_column))
            Across.store(across)
            Down.store(down)
            Form.store(form)
            pending = _operands(Vi, Wi, Vj, Wj)
            if not LATE:
                z = gl.zeros_like(m)
                pending = (z, z, z, z)
            if last:
                _send_row(box + (bj * (BOUND + 1) + BOUND) * TILE, tag, edge, m, pending, 0, 8)

            yi, yj = _add_shares(Across), _add_shares(Down)
            xax = gl.sum(Form.load(_line_layout(WARPS, WARPS)), 0)
            if LATE:
                yi = yi - vi * wxj - wi * vxj
                yj = yj - vj * wxi - wj * vxi
                xax = xax - vxi * wxj - wxi * vxj
            send(box + ((bi * (BOUND + 1) + bj) * TILE + t), yi, tag, t >= 0)
            send(box + ((bj * (BOUND + 1) + bi) * TILE + t), yj, tag, bi != bj)
            slot = (bj >> 4) * TILE + (bj & 15)
            send(scalars + ((member >> 6) * TILE + (member & 63)), gl.where(bi == bj, xax, 2.0 * xax), tag, t == 0)
            send(scalars + (16 * XX + slot), xx, tag, (t == 0) & (bi == bj))
            send(scalars + (16 * AX + slot), yi, tag, ti == k - 1)
            send(scalars + 16 * ALPHA, row_j, tag, tj == k - 1)

            if LATE:
                if k < top:  # Nothing is pending at first. The branch also keeps this work behind the sends.
                    m = _reflected(m, pending)

            got, patience = _receive(box, tag, bi, bj, blocks, edge, patience, BOUND)
            Sums.store(gl.sum(gathered(got[4], t).reshape([8, 16]), 1))
            sums = Sums.load(_line_layout(WARPS, 8))
            beta, step = reflector(
                _pick(sums, ALPHA), _pick(sums, XX), _pick(sums, 0, 4), _pick(sums, AX), _pick(sums, CORNER)
            )
            vi, wi, row_i = extend(step, xi, gathered(got[0], t), gathered(got[1], t), ti == k - 1)
            vj, wj, row_j = extend(step, xj, gathered(got[2], t), gathered(got[3], t), tj == k - 1)
            gl.store(A + (k * N + tj), vj, last & (tj < k))
            gl.store(D + (b * N + tj), row_j, tj == k - 1)
            gl.store(E + (b * N + tj), beta, tj == k - 1)

        Vi.store(vi)
        Vj.store(vj)
        Wi.store(wi)
        Wj.store(wj)
        gl.store(A + i * N + j, _reflected(m, _operands(Vi, Wi, Vj, Wj)), ~last)
        gl.store(A + (stop * N + tj), row_j, last & (tj < stop))
        gl.store(Status + b + 0 * t, FAILED, gathered(patience, t) == 0)
        tl.debug_barrier()  # Or the compiler puts one into every step, to guard the loads above.


@triton.jit(do_not_specialize=["count"])
def _clear(Words: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Words + i, 0, i < count)


def _slots(hardware: Hardware, dtype: torch.dtype) -> int:
    """Tiles on the chip: they take half of each processor's 256 KiB of registers, and operands the rest."""
    return hardware.processors * (8 // dtype.itemsize)


def capacity(hardware: Hardware, dtype: torch.dtype) -> int:
    """The highest row that can be eliminated on the chip."""
    return TILE.value * max(blocks for blocks in range(BOUNDS[-1] + 1) if blocks * (blocks + 1) // 2 <= _slots(hardware, dtype))


def reduce_resident(schedule: Schedule, batch: Batch, top: int, late: bool = True) -> None:
    """Eliminates rows `top` to 1."""
    launches, words = [], 0
    while top > 0:
        blocks = triton.cdiv(top, TILE.value)
        tiles, bound = blocks * (blocks + 1) // 2, min(bound for bound in BOUNDS if bound >= blocks)
        teams = min(batch.size, _slots(schedule.hardware, schedule.dtype) // tiles)
        launches.append((top, tiles, teams, bound, words))
        words += 2 * teams * _box_words(bound)
        top = (blocks - 1) * TILE.value
    if not launches:
        return
    mail = schedule.reserve(schedule.word, words)
    schedule.launch(_clear, triton.cdiv(words, 4096), mail, words, BLOCK=4096)
    for top, tiles, teams, bound, offset in launches:
        schedule.launch(
            _eliminate,
            teams * tiles,
            *(batch.work, batch.diagonal, batch.subdiagonal, batch.status, mail.at(offset)),
            *(batch.size, top, batch.padded),
            team=tiles,
            BOUND=bound,
            LATE=late,
            num_warps=schedule.dtype.itemsize,
            maxnreg=255,
        )
