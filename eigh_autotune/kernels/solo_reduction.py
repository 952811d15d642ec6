"""Tridiagonalisation of the last rows, once a whole matrix fits the registers of one program and needs no messages.

The program holds the 64 x 64 blocks of the lower triangle, within a tile (`tiles.py`) whose other entries the compiler
never makes. Blocks on the diagonal are whole. Row k of `Work` is replaced by its reflector (see `reflector.py`).
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.chain import follow
from eigh_autotune.kernels.numbers import by_width
from eigh_autotune.kernels.reflector import extend, reflector
from eigh_autotune.kernels.schedule import Schedule
from eigh_autotune.kernels.state import Batch
from eigh_autotune.kernels.threads import count, held, lane_sum, load, store, thread_index, viewed
from eigh_autotune.kernels.tiles import (
    LINE,
    Place,
    add_shares,
    by_column,
    by_row,
    column_offsets,
    indices,
    lay_out,
    load_columns,
    load_entry,
    load_line,
    load_rows,
    load_tile,
    only,
    pick,
    row_offsets,
    store_entry,
    store_shares,
    store_tile,
    total,
)
from eigh_autotune.kernels.updates import FIRST_FREE, find_parts, reflected, store_parts

# Lines in shared memory. ROW is x, then alpha, then the diagonal so far. ABOVE is the row a.
X, V, W, ROW, BETAS, ABOVE, TERMS, LINES = (gl.constexpr(FIRST_FREE.value + k) for k in range(8))


@gluon.jit
def _publish(at: Place, t: gl.tensor, k: gl.tensor, row: gl.tensor) -> gl.tensor:
    """Takes this thread's entry of row k, and returns that of x."""
    x = gl.where(t < k - 1, row, 0.0)
    store_entry(at, X, x)
    store_entry(at, ROW, row, t <= k)
    tl.debug_barrier()
    return x


@gluon.jit
def _multiply(m: gl.tensor, at: Place, k: gl.tensor, ROWS: gl.constexpr, STOP: gl.constexpr) -> gl.tensor:
    """Stores the shares of A x and the row a. Returns the warp's terms of x'A x and a'x."""
    SIZE: gl.constexpr = 16 * m.shape[0]
    WIDTH: gl.constexpr = by_width(m.dtype, 4, 8)
    rows, columns = row_offsets(SIZE), column_offsets(SIZE)
    i, j = by_row(rows), by_column(columns)
    below, diagonal = (i < ROWS) & (j // 64 < i // 64), (i < ROWS) & (j // 64 == i // 64)
    x_columns, x_rows = load_columns(at, X, SIZE), load_rows(at, X, SIZE)

    is_above = at.row + WIDTH * rows == at.start + WIDTH * (k - 1)
    a = total(only(m * by_row(is_above.to(m.dtype)), (below | diagonal) & (i >= STOP)), 0)
    owner = at.row == at.start + WIDTH * (k - 1 & 60)
    store(at.column + (ABOVE * LINE + WIDTH * columns), a, owner & (columns < ROWS), 16 // WIDTH)

    terms = m * by_column(x_columns)
    left = total(only(terms, below), 1)
    across = left + total(only(terms, diagonal), 1)
    store_shares(at.across, rows, across, ROWS)
    form, ax = gl.sum(only((left + across) * x_rows, rows < ROWS), 0), gl.sum(only(a * x_columns, columns < ROWS), 0)
    sums = lane_sum(gl.where(count(2) == 0, form, ax))
    store_shares(at.down, columns, total(only(m * by_row(x_rows), below), 0), ROWS - 64)
    return sums


@gluon.jit
def _totals(at: Place, terms: gl.tensor) -> gl.tensor:
    """The sums of the warps' terms. This waits for all the warps, and so for their shares too."""
    WARPS: gl.constexpr = gl.num_warps()
    k = count(4)
    store(at.start + TERMS * LINE + by_width(terms.dtype, 4, 8) * (held(thread_index() >> 5) + WARPS * k), terms, k < 3)
    tl.debug_barrier()
    fours = viewed(load_line(at, at.start, TERMS, count(4 * WARPS)), [WARPS, 4])
    return total(viewed(total(fours, 1), [4, WARPS // 4]), 1)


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
    CHAINED: gl.constexpr = False,
) -> None:
    """Eliminates rows `top` to STOP + 1, where `top` <= ROWS <= SIZE."""
    follow(CHAINED)
    at = lay_out(Work.dtype.element_ty, SIZE, LINES)
    parts, zero = find_parts(at, REDUCED), at.zero
    WIDTH: gl.constexpr = by_width(zero.dtype, 4, 8)
    b, thread = gl.program_id(0).to(gl.int64), held(thread_index())
    A, t = Work + b * N * N, thread & (SIZE - 1)
    rows, columns = by_row(row_offsets(SIZE)), by_column(column_offsets(SIZE))
    lower = (rows < ROWS) & (columns // 64 <= rows // 64)

    i, j = indices(SIZE)
    m = load_tile(A + (i * N + j), lower & (i < top))
    x = _publish(at, t, top, load(A + (top * N + t), zero, t < top))
    Reflector = A + (top * N + t)
    for k in range(top, STOP, -1):
        alpha = load(at.start + ROW * LINE + WIDTH * (k - 1), zero)
        xx = lane_sum(gl.where(thread < SIZE, x * x, 0.0) if 32 * gl.num_warps() > SIZE else x * x)
        sums, which = _multiply(m, at, k, ROWS, STOP), count(4)
        sums = _totals(at, gl.where(which == 0, xx, gl.where(which == 1, pick(sums, 0), pick(sums, 1))))
        corner = load(at.start + ABOVE * LINE + WIDTH * (k - 1), zero)
        a = load_entry(at, ABOVE)
        y = add_shares(at, SIZE, True, t < ROWS if ROWS < SIZE else True)
        if ROWS > 64:
            y += add_shares(at, SIZE, False, t < ROWS - 64)

        beta, step = reflector(alpha, pick(sums, 0), pick(sums, 1), pick(sums, 2), corner)
        v, w, row = extend(step, x, y, a, t == k - 1)
        store(Reflector, v, t < k)
        Reflector -= N
        store_entry(at, BETAS, beta, t == k - 1)
        if REDUCED:
            store_parts(at, v, w, v, w)
        else:
            store_entry(at, V, v)
            store_entry(at, W, w)
        x = _publish(at, t, k - 1, row)
        m = reflected(m, at, parts, V, V)

    row, done = load_entry(at, ROW), (t >= STOP) & (t < top)
    store(D + (b * N + t), row, done)
    store(E + (b * N + t), load_entry(at, BETAS), done)
    if STOP > 0:
        i, j = indices(SIZE)
        store_tile(A + (i * N + j), m, lower & (rows < STOP))
        store(Reflector, row, t < STOP)


def solo_capacity(dtype: torch.dtype) -> int:
    """The highest row that one program can eliminate."""
    return 1024 // dtype.itemsize


def reduce_solo(schedule: Schedule, batch: Batch, top: int) -> None:
    """Eliminates rows `top` to 1. Each launch holds less than the last, and so runs faster or more at a time."""
    for size, rows, stop in ((256, 256, 192), (256, 192, 128), (128, 128, 64), (128, 64, 0)):
        if top > stop:
            schedule.launch(
                _eliminate_alone,
                batch.size,
                *(batch.work, batch.diagonal, batch.subdiagonal, top, batch.padded),
                SIZE=size,
                ROWS=rows,
                STOP=stop,
                REDUCED=schedule.reduced,
                num_warps=size * schedule.dtype.itemsize // 128,
                **({"maxnreg": 168} if size * schedule.dtype.itemsize == 512 else {}),
            )
            top = stop
