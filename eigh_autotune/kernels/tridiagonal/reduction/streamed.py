"""Tridiagonalisation of the rows that do not fit on the chip: two launches a row, over the matrix in memory.

`_sweep` applies the previous reflector to each tile of the lower triangle and multiplies it by x in the same pass;
`_reflect` adds up the tiles' parts and makes the next reflector (see `reflector.py`). Row k of `Work` ends up
holding its reflector, as in the resident reduction, which takes over as soon as the rest fits.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import tile_position
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.reflector import extend, reflector

TILE = tl.constexpr(64)
SUMS = tl.constexpr(2048)


@triton.jit(do_not_specialize=["k", "top", "stop"])
def _sweep(
    Work: tl.tensor,
    Row: tl.tensor,
    row_stride: tl.tensor,
    V: tl.tensor,
    W: tl.tensor,
    Parts: tl.tensor,
    Forms: tl.tensor,
    k: tl.tensor,
    top: tl.tensor,
    stop: tl.tensor,
    N: tl.tensor,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    # Going back and forth starts each sweep on the tiles that the last one left in the cache.
    member = tl.where(k % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))
    b = tl.where(k % 2 == 0, tl.program_id(1), tl.num_programs(1) - 1 - tl.program_id(1)).to(tl.int64)
    A, Row, V, W = Work + b * N * N, Row + b * row_stride, V + b * N, W + b * N
    bi, bj = tile_position(member)
    t = tl.arange(0, TILE)
    i, j = bi * TILE + t, bj * TILE + t
    pending = k < top

    vj = tl.load(V + j, pending, 0.0)
    m = tl.load(A + i[:, None] * N + j[None, :])
    m += tl.load(V + i, pending, 0.0)[:, None] * tl.load(W + j, pending, 0.0)[None, :]
    m += tl.load(W + i, pending, 0.0)[:, None] * vj[None, :]
    tl.store(A + i[:, None] * N + j[None, :], m, pending & (i < k)[:, None])
    if (k == stop) & (bi ^ bj == 1):  # The next reduction's diagonal tiles are twice as wide, and need both triangles.
        tl.store(A + j[None, :] * N + i[:, None], m)
    row_j = tl.load(Row + j)
    tl.store(A + (k + 1) * N + j, vj, pending & (bi == bj) & (j <= k))
    tl.store(A + k * N + j, row_j, pending & (bi == bj) & (j < k))

    xi, xj = tl.where(i < k - 1, tl.load(Row + i), 0.0), tl.where(j < k - 1, row_j, 0.0)
    blocks = N // TILE
    Parts += b * blocks * N
    down = tl.sum(m * xi[:, None], 0)
    tl.store(Parts + bj * N + i, tl.sum(m * xj[None, :], 1))
    tl.store(Parts + bi * N + j, down, bi != bj)
    tl.store(Forms + b * blocks * blocks + member, tl.sum(down * xj) * tl.where(bi == bj, 1.0, 2.0))


@triton.jit(do_not_specialize=["k"])
def _reflect(
    Work: tl.tensor,
    Row: tl.tensor,
    row_stride: tl.tensor,
    V: tl.tensor,
    W: tl.tensor,
    Parts: tl.tensor,
    Forms: tl.tensor,
    NextRow: tl.tensor,
    D: tl.tensor,
    E: tl.tensor,
    k: tl.tensor,
    N: tl.tensor,
    CHAINED: tl.constexpr = False,
) -> None:
    """One block of v, w and the next row. Every program finds the scalars for itself."""
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    Above, Row = Work + b * N * N + (k - 1) * N, Row + b * row_stride
    Parts, Forms = Parts + b * (N // TILE) * N, Forms + b * (N // TILE) * (N // TILE)
    blocks = k // TILE + 1
    tiles = blocks * (blocks + 1) // 2
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real: tl.constexpr = Work.dtype.element_ty

    xx, ax, xax = tl.zeros([SUMS], real), tl.zeros([SUMS], real), tl.zeros([SUMS], real)
    for first in range(0, tl.maximum(k, tiles), SUMS):
        s = first + tl.arange(0, SUMS)
        x = tl.load(Row + s, s < k - 1, 0.0)
        xx += x * x
        ax += x * tl.load(Above + s, s < k - 1, 0.0)
        xax += tl.load(Forms + s, s < tiles, 0.0)
    y = tl.zeros([64, TILE], real)
    for first in range(0, blocks, 64):
        part = first + tl.arange(0, 64)[:, None]
        y += tl.load(Parts + part * N + i[None, :], part < blocks, 0.0)

    beta, step = reflector(tl.load(Row + k - 1), tl.sum(xx), tl.sum(xax), tl.sum(ax), tl.load(Above + k - 1))
    xi, ai = tl.load(Row + i, i < k - 1, 0.0), tl.load(Above + i, i < k, 0.0)
    v, w, row = extend(step, xi, tl.where(i < k, tl.sum(y, 0), 0.0), ai, i == k - 1)
    at = b * N + i
    tl.store(V + at, v)
    tl.store(W + at, w)
    tl.store(NextRow + at, row)
    tl.store(D + at, row, i == k - 1)
    tl.store(E + at, beta, i == k - 1)


def reduce_streamed(schedule: Schedule, batch: Batch, stop: int) -> None:
    """Eliminates rows n - 1 to `stop` + 1."""
    top, size, padded = batch.n - 1, batch.size, batch.padded
    if top <= stop:
        return
    v, w, *rows = (schedule.reserve(schedule.storage, size, padded) for _ in range(4))
    parts = schedule.reserve(schedule.storage, size, padded // TILE.value, padded)
    forms = schedule.reserve(schedule.storage, size, (padded // TILE.value) ** 2)
    row, stride = batch.work.at(top * padded), padded * padded
    for k in range(top, stop - 1, -1):
        blocks = k // TILE.value + 1
        shared = (batch.work, row, stride, v, w, parts, forms)
        schedule.launch(_sweep, (blocks * (blocks + 1) // 2, size), *shared, k, top, stop, padded)
        if k > stop:
            row, stride = rows[k % 2], padded
            results = (row, batch.diagonal, batch.subdiagonal)
            schedule.launch(_reflect, (blocks, size), *shared, *results, k, padded, num_warps=8)
