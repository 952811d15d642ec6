"""Tridiagonalisation of the last rows, once a whole matrix fits the registers of one program and needs no messages.

The program holds the 64 x 64 blocks of the lower triangle, within a tile (`tiles.py`) whose other entries the compiler
never makes. Blocks on the diagonal are whole. One more row of blocks can lie in shared memory (`strip.py`). Row k of
`Work` is replaced by its reflector (see `reflector.py`).
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, inner, is_complex, plus, real_part, select, summed, times
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.strip import load_strip, multiply_strip, strip_entry
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    count,
    held,
    lane_sum,
    load,
    store,
    thread_index,
    viewed,
    word_bytes,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    add_shares,
    by_column,
    by_row,
    column_offsets,
    dots,
    indices,
    lay_out,
    load_columns,
    load_entry,
    load_line,
    load_rows,
    load_tile,
    moved,
    only,
    pick,
    row_offsets,
    store_entry,
    store_shares,
    store_tile,
    total,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import FIRST_FREE, find_parts, reflected, store_parts
from eigh_autotune.kernels.tridiagonal.reduction.reflector import extend, reflector

# Lines in shared memory. ROW is x, then alpha, then the diagonal so far. ABOVE is the row a.
X, V, W, ROW, BETAS, ABOVE, TERMS, LINES = (gl.constexpr(FIRST_FREE.value + k) for k in range(8))


@gluon.jit
def _publish(at: Place, t: gl.tensor, k: gl.tensor, v: Number, w: Number, row: Number, REDUCED: gl.constexpr) -> Number:
    """Takes this thread's entries of the last reflector and of row k, and returns that of x."""
    if REDUCED:
        store_parts(at, v, w, v, w)
    else:
        store_entry(at, V, v)
        store_entry(at, W, w)
    x = select(t < k - 1, row, 0.0)
    store_entry(at, X, x)
    store_entry(at, ROW, row, t <= k)
    tl.debug_barrier()
    return x


@gluon.jit
def _multiply(m: Number, at: Place, parts: gl.tuple, k: gl.tensor, ROWS: gl.constexpr) -> Number:
    """Stores the shares of A x, and the row a unless the strip holds it. Returns the warp's terms of x'A x and a'x."""
    SIZE: gl.constexpr = 16 * real_part(m).shape[0]
    WIDTH: gl.constexpr = word_bytes(m)
    rows, columns = row_offsets(SIZE), column_offsets(SIZE)
    row_block, column_block = rows // 64, columns // 64
    x_columns, x_rows = load_columns(at, X, SIZE), load_rows(at, X, SIZE)
    if ROWS <= SIZE:
        is_above = (at.row + WIDTH * rows == at.start + WIDTH * (k - 1)).to(real_part(m).dtype)
        last = row_block == ROWS // 64 - 1
        a = dots(m, is_above, 0, gl.maximum(column_block, ROWS // 64 - 1), ROWS // 64)
        owner = at.row == at.start + WIDTH * (k - 1 & 60)
        store(at.column + (ABOVE * at.line + WIDTH * columns), a, owner & (columns < ROWS), 16 // WIDTH)

    diagonal = gl.where(rows < ROWS, row_block, -1)
    left, across = dots(m, x_columns, 1, 0, diagonal), dots(m, x_columns, 1, 0, diagonal + 1)
    store_shares(at.across, rows, across, ROWS)
    form = gl.sum(only(inner(across, x_rows), rows < ROWS), 0)
    form += gl.sum(only(inner(left, x_rows), (rows >= 64) & (rows < ROWS)), 0)
    down = dots(m, x_rows, 0, column_block + 1, ROWS // 64)
    if ROWS <= SIZE:
        sums = lane_sum(select(count(2) == 0, form, summed(only(times(across, is_above), last), 0)))
        store_shares(at.down, columns, down, ROWS - 64)
        return sums
    else:
        more, ax = multiply_strip(at, parts, k, down, X, V, LINES)
        return lane_sum(gl.where(count(2) == 0, form + more, ax))


@gluon.jit
def _totals(at: Place, terms: Number) -> Number:
    """The sums of the warps' terms. This waits for all the warps, and so for their shares too."""
    WARPS: gl.constexpr = gl.num_warps()
    k, warp = count(4), held(thread_index() >> 5)
    store(at.start + TERMS * at.line + word_bytes(terms) * (warp + WARPS * k), terms, k < 3)
    tl.debug_barrier()
    fours = viewed(load_line(at, at.start, TERMS, count(4 * WARPS)), [WARPS, 4])
    return total(viewed(total(fours, 1), [4, WARPS // 4]), 1)


@gluon.jit
def _in_strip(t: gl.tensor, SIZE: gl.constexpr) -> gl.tensor:
    """A thread's second entry."""
    return SIZE + t % 64


@gluon.jit
def _owned(t: gl.tensor, SIZE: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    """The entries that a thread owns. With a strip it has a second one, as do other threads."""
    return t + count(1) if ROWS <= SIZE else gl.where(count(2) == 0, t, _in_strip(t, SIZE))


@gluon.jit
def _gather(at: Place, k: gl.tensor, first: gl.tensor, SIZE: gl.constexpr, ROWS: gl.constexpr) -> tuple[Number, ...]:
    """This thread's entries of A x and of a, and a's diagonal entry."""
    if ROWS > SIZE:
        corner = load(strip_entry(at, k - 1, k - 1, LINES), at.zero)
        a = load(strip_entry(at, k - 1, _owned(first, SIZE, ROWS), LINES), at.zero)
        y = add_shares(at, True) + add_shares(at, False)
        y = gl.where(count(2) == 0, y, add_shares(moved(at, _in_strip(first, SIZE) - first), True))
    else:
        corner, a = load(at.start + ABOVE * at.line + word_bytes(at.zero) * (k - 1), at.zero), load_entry(at, ABOVE)
        y = add_shares(at, True) if ROWS == SIZE else select(first < ROWS, add_shares(at, True), 0.0)
        if ROWS > 64:
            y = plus(y, select(first < ROWS - 64, add_shares(at, False), 0.0))
    return y, a, real_part(corner)


@gluon.jit
def _eliminate_block(
    m: Number,
    at: Place,
    parts: gl.tuple,
    thread: gl.tensor,
    A: gl.tensor,
    N: gl.tensor,
    top: gl.tensor,
    ROWS: gl.constexpr,
    REDUCED: gl.constexpr,
) -> Number:
    """Eliminates rows `top` to ROWS - 63, where `top` <= ROWS."""
    SIZE: gl.constexpr = 16 * real_part(m).shape[0]
    WIDTH: gl.constexpr = word_bytes(m)
    PARTS: gl.constexpr = 1 + is_complex(m)
    first = thread & (SIZE - 1)
    t = _owned(first, SIZE, ROWS)
    own = moved(at, t - first)
    x, Reflector = load_entry(own, X), A + (top * N + t) * PARTS
    EACH_OWN: gl.constexpr = 32 * gl.num_warps() == SIZE
    once = gl.where(count(t.shape[0]) == 0, EACH_OWN or thread < SIZE, thread < 64)  # One owner of each entry.
    for k in range(top, ROWS - 64, -1):
        alpha = load(at.start + ROW * at.line + WIDTH * (k - 1), at.zero)
        xx = lane_sum(gl.sum(gl.where(once, inner(x, x), 0.0), 0))
        sums = _multiply(m, at, parts, k, ROWS)
        sums = _totals(at, select(count(4) == 0, xx, select(count(4) == 1, pick(sums, 0), pick(sums, 1))))
        y, a, corner = _gather(at, k, first, SIZE, ROWS)
        beta, step = reflector(alpha, pick(real_part(sums), 0), pick(real_part(sums), 1), pick(sums, 2), corner)
        v, w, row = extend(step, x, y, a, t == k - 1)
        if ROWS > SIZE:  # Its dead rows give no true products.
            w = gl.where(t < k, w, 0.0)
        store(Reflector, v, t < k)
        Reflector -= N * PARTS
        store_entry(own, BETAS, beta, t == k - 1)
        x = _publish(own, t, k - 1, v, w, row, REDUCED)
        m = reflected(m, at, parts, V, V)
    return m


@gluon.jit(do_not_specialize=["top"])
def _eliminate_alone(
    Work: gl.tensor,
    D: gl.tensor,
    E: gl.tensor,
    top: gl.tensor,
    N: gl.tensor,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    STOP: gl.constexpr,
    REDUCED: gl.constexpr,
    COMPLEX: gl.constexpr,
    CHAINED: gl.constexpr = False,
) -> None:
    """Eliminates rows `top` to STOP + 1, where `top` <= ROWS. Rows from SIZE on are a strip."""
    follow(CHAINED)
    PARTS: gl.constexpr = 1 + COMPLEX
    b, thread = gl.program_id(0).to(gl.int64), held(thread_index())
    A, first = Work + b * N * N * PARTS, thread & (SIZE - 1)
    at = lay_out(Work.dtype.element_ty, COMPLEX, first, max(SIZE, ROWS), LINES + 64 * (ROWS > SIZE))
    parts, t = find_parts(at, REDUCED), _owned(first, SIZE, ROWS)
    rows, columns = by_row(row_offsets(SIZE)), by_column(column_offsets(SIZE))
    lower = (rows < ROWS) & (columns // 64 <= rows // 64)

    if ROWS > SIZE:
        load_strip(at, A, N, top, SIZE, LINES)
    i, j = indices(SIZE)
    m = load_tile(A + (i * N + j) * PARTS, lower & (i < top), COMPLEX)
    row = load(A + (top * N + t) * PARTS, at.zero, t < top)
    _publish(moved(at, t - first), t, top, at.zero, at.zero, row, REDUCED)
    for LIVE in gl.static_range(ROWS, STOP, -64):
        m = _eliminate_block(m, at, parts, thread, A, N, gl.minimum(top, LIVE), LIVE, REDUCED)

    t = _owned(held(first), SIZE, ROWS)
    row, done = load_entry(moved(at, t - first), ROW), (t >= STOP) & (t < top)
    store(D + (b * N + t), real_part(row), done)
    store(E + (b * N + t) * PARTS, load_entry(moved(at, t - first), BETAS), done)
    if STOP > 0:
        i, j = indices(SIZE)
        store_tile(A + (i * N + j) * PARTS, m, lower & (rows < STOP))
        store(A + (STOP * N + t) * PARTS, row, t < STOP)


def solo_capacity(schedule: Schedule, batch: int) -> int:
    """The highest row that one program should eliminate. A strip is slower than a team, but takes one processor."""
    hardware = schedule.hardware
    if schedule.storage.itemsize > 4:
        return 128
    return 320 if 2 * batch > hardware.processors and hardware.shared_memory > 150 * 1024 else 256


def reduce_solo(schedule: Schedule, batch: Batch, top: int) -> None:
    """Eliminates rows `top` to 1. Each launch holds less than the last, and so runs faster or more at a time."""
    for size, rows, stop in ((256, 320, 128), (128, 128, 64), (128, 64, 0)):
        if top > stop:
            warps = min(size * schedule.storage.itemsize // 128, 4 if schedule.complex and not stop else 8)
            schedule.launch(
                _eliminate_alone,
                batch.size,
                *(batch.work, batch.diagonal, batch.betas, top, batch.padded),
                SIZE=size,
                ROWS=min(rows, -(-top // 64) * 64),
                STOP=stop,
                REDUCED=batch.reduced,
                COMPLEX=schedule.complex,
                num_warps=warps,
                # Given no limit, the ptxas of CUDA 13 settles for 128 registers and spills half of the tile.
                maxnreg=168 if warps == 4 and not schedule.double else 255,
            )
            top = stop
