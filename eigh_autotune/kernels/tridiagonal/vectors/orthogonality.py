"""Makes the eigenvectors of coarse matrices (`coarse.py`) orthonormal, and writes them to the caller's array.

With the vectors as the rows of Z, let F be the lower triangle of Z Z' - I with its diagonal halved. Then Z - F Z is
orthonormal but for terms in F^2. Z is exact in fp16, so single products suffice, and the triangle halves both of them.
F takes the room of Z's low parts.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.split import (
    SCALE,
    accumulate,
    joined,
    load_split,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.runtime.chain import backwards, follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.vectors.coarse import is_served

TILE = tl.constexpr(128)
DEPTH = tl.constexpr(64)


@triton.jit
def _tile(N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's first row and column. The last rows take longest, and go first."""
    tiles = tl.cdiv(N, TILE)
    return (tiles - 1 - tl.program_id(0) // tiles) * TILE, tl.program_id(0) % tiles * TILE


@triton.jit
def _overlaps(Work: tl.tensor, Coarse: tl.tensor, N: tl.tensor, CHAINED: tl.constexpr = False) -> None:
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    first_i, first_j = _tile(N)
    if (first_j <= first_i) & is_served(Coarse, b, True, True):
        Z, i, j = row_start(Work, b * N, N), first_i + tl.arange(0, TILE), first_j + tl.arange(0, TILE)
        gram = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, N, DEPTH):
            k = first + tl.arange(0, DEPTH)
            others = load_split(Z, tl.minimum(j, N - 1), k, N, True)
            gram = accumulate(load_split(Z, tl.minimum(i, N - 1), k, N, True), transposed(others), gram)
        gram, below = gram * (1.0 / SCALE), i[:, None] - j[None, :]
        excess = tl.where(below > 0, gram, tl.where(below == 0, 0.5 * (gram - SCALE), 0.0))
        store_split(Z + N, i, j, N, split(excess, True), (i < N)[:, None] & (j < N)[None, :])


@triton.jit
def _correct(
    Work: tl.tensor, Coarse: tl.tensor, N: tl.tensor, Vectors: tl.tensor, n: tl.tensor, CHAINED: tl.constexpr = False
) -> None:
    follow(CHAINED)
    b = backwards()
    first_i, first_j = _tile(N)
    if is_served(Coarse, b, True, True):
        Z, i, j = row_start(Work, b * N, N), first_i + tl.arange(0, TILE), first_j + tl.arange(0, TILE)
        rows = tl.minimum(i, N - 1)
        # A last tile may be half as wide. It then reads that half twice.
        columns = tl.max_contiguous(tl.multiple_of(tl.where(j < N, j, j - DEPTH), DEPTH), DEPTH)
        total = tl.zeros([TILE, TILE], tl.float32)
        for first in range(0, tl.minimum(first_i + TILE, N), DEPTH):
            k = first + tl.arange(0, DEPTH)
            total = accumulate(load_split(Z + N, rows, k, N, True), load_split(Z, k, columns, N, True), total)
        z = (joined(load_split(Z, rows, columns, N, True)) - total * (1.0 / SCALE)) * (1.0 / SCALE)
        tl.store(Vectors + b * n * n + (i[:, None] * n + j[None, :]), z, (i < n)[:, None] & (j < n)[None, :])


def restore_orthogonality(schedule: Schedule, batch: Batch) -> None:
    """Takes the split vectors in `batch.work`. A processor holds two programs, so that stores overlap products."""
    grid, arguments = (
        (triton.cdiv(batch.padded, TILE.value) ** 2, batch.size),
        (batch.parts, batch.coarse, batch.padded),
    )
    options = {"num_warps": 8, "num_stages": schedule.hardware.stages(), "maxnreg": 128}
    schedule.launch(_overlaps, grid, *arguments, **options)
    schedule.launch(_correct, grid, *arguments, batch.vectors, batch.n, **options)
