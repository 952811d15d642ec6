"""Eigenvectors of tridiagonal matrices: the product of the merges' block-diagonal factors U.

The factors are never stored. Each tile is made from the tables (`tables.py`) just before it is multiplied. Between
levels, eigenvector j is row j of a split array (`split.py`) as wide as its group.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.eigenvalues import LEAF, LEAF_LEVELS
from eigh_autotune.kernels.numbers import divide, real_type, word_type
from eigh_autotune.kernels.schedule import Buffer, Schedule
from eigh_autotune.kernels.split import SCALE, accumulate, load_split, part_type, product, row_start, split, store_split
from eigh_autotune.kernels.state import Batch
from eigh_autotune.kernels.tables import CAUCHY, FIELDS, NORM, ROOT, levels, load_pair, reals

RUN = tl.constexpr(256)  # Poles that the tensor cores sum by themselves; see `accumulate`.


@triton.jit
def _roots(Level: tl.tensor, N: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, ...]:
    origin, offset = load_pair(Level + ROOT * N, j)
    norm = tl.load(reals(Level) + NORM * N + j) * (1.0 / SCALE)
    return origin, offset * norm, norm


@triton.jit
def _factor_tile(Level: tl.tensor, N: tl.tensor, roots: tl.tuple, k: tl.tensor) -> tl.tensor:
    """SCALE U', with a row for each root and a column for each pole k."""
    origin, offset, norm = roots
    pole, z = load_pair(Level + CAUCHY * N, k)
    gap = (pole[None, :] - origin[:, None]).to(z.dtype)
    return divide(z[None, :], gap * norm[:, None] - offset[:, None])


@triton.jit
def apply_leaf(Table: tl.tensor, N: tl.tensor, k: tl.tensor, vectors: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Takes a basis for the rows k, one vector in each row of `vectors`, to the eigenvectors of their group."""
    for level in tl.range(LEVELS, num_stages=1):
        Level = Table + level * FIELDS * N
        same_group = (k[:, None] ^ k[None, :]) >> level < 2
        factor = tl.where(same_group, _factor_tile(Level, N, _roots(Level, N, k), k), 0.0)
        vectors = product(split(factor), split(vectors))
    return vectors


@triton.jit
def _leaves(Tables: tl.tensor, stride: tl.tensor, Out: tl.tensor, N: tl.tensor) -> None:
    b, k = tl.program_id(1).to(tl.int64), tl.arange(0, LEAF)
    rows = tl.program_id(0) * LEAF + k
    identity = tl.where(k[:, None] == k[None, :], SCALE, 0.0).to(real_type(Tables.dtype.element_ty))
    vectors = apply_leaf(Tables + b * stride, N, rows, identity, LEAF_LEVELS)
    store_split(row_start(Out, b * N, LEAF), rows, k, LEAF, split(vectors), None)


@triton.jit
def _completed(total: tl.tensor) -> tl.tensor:
    """The same values, read once so that the asynchronous products behind them must finish.

    A product still in flight would see its left operand overwritten by the next tile of U.
    """
    return total.to(word_type(total.dtype), bitcast=True).to(total.dtype, bitcast=True)


@triton.jit
def _sum_over(
    Level: tl.tensor,
    Children: tl.tensor,
    N: tl.tensor,
    half: tl.tensor,
    roots: tl.tuple,
    entries: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    POLES: tl.constexpr,
) -> tl.tensor:
    """What the poles from `first` to `end` add to a tile."""
    total = tl.zeros([roots[0].shape[0], entries.shape[0]], roots[1].dtype)
    for first_pole in range(first, end, POLES):
        k = first_pole + tl.arange(0, POLES)
        factor = split(_factor_tile(Level, N, roots, k))
        total = _completed(accumulate(factor, load_split(Children, k, entries, half), total))
    return total


@triton.jit
def _merge(
    Levels: tl.tensor,
    stride: tl.tensor,
    Children: tl.tensor,
    Out: tl.tensor,
    N: tl.tensor,
    half: tl.tensor,
    VECTORS: tl.constexpr,
    ENTRIES: tl.constexpr,
    POLES: tl.constexpr,
    IN_RUNS: tl.constexpr,
) -> None:
    """One tile of a group's eigenvectors. Its entries lie in one child, whose poles it sums over."""
    b, width = tl.program_id(1).to(tl.int64), tl.multiple_of(tl.minimum(2 * half, N), LEAF)
    first_entry = tl.program_id(0) // (width // VECTORS) * ENTRIES
    start = tl.multiple_of(first_entry & -(2 * half), LEAF)
    child = tl.multiple_of(first_entry & -half, LEAF)
    first_vector = start + tl.program_id(0) % (width // VECTORS) * VECTORS
    if first_vector < N:
        Level, Children = Levels + b * stride, row_start(Children, b * N, half)
        i, j = first_entry + tl.arange(0, ENTRIES), first_vector + tl.arange(0, VECTORS)
        roots = _roots(Level, N, j)
        total = tl.zeros([VECTORS, ENTRIES], real_type(Levels.dtype.element_ty))
        end = tl.minimum(child + half, N)
        if IN_RUNS:
            for first in range(child, end, RUN):
                total += _sum_over(
                    Level, Children, N, half, roots, i - child, first, tl.minimum(first + RUN, end), POLES
                )
        else:
            total = _sum_over(Level, Children, N, half, roots, i - child, child, end, POLES)
        vectors = split(total * (1.0 / SCALE))
        store_split(row_start(Out, b * N, width), j, i - start, width, vectors, (i < N)[None, :])


def find_vectors(schedule: Schedule, batch: Batch, tables: Buffer, stride: int) -> None:
    """Leaves the eigenvectors in `batch.work`, split."""
    size, padded, top = batch.size, batch.padded, levels(batch.padded)
    part = part_type(schedule.dtype)
    # The levels take turns with two arrays, so that the last one writes to `work`.
    arrays = (batch.work.view(part), schedule.reserve(schedule.dtype, size, padded, 1 << top - 1).view(part))
    first = LEAF_LEVELS.value
    leaves = (tables, stride, arrays[(top - first) % 2], padded)
    schedule.launch(
        _leaves,
        (padded // LEAF.value, size),
        *leaves,
        num_warps=schedule.product_warps(),
        maxnreg=128 if part == torch.float16 else None,
    )
    for level in range(first, top):
        half = 1 << level
        tile = min(half, 128)  # Wide tiles share the cost of making U.
        schedule.launch(
            _merge,
            (triton.cdiv(padded, tile) * min(2 * half, padded) // LEAF.value, size),
            *(tables.at(level * FIELDS.value * padded), stride),
            *(arrays[(top - level) % 2], arrays[(top - level - 1) % 2], padded, half),
            VECTORS=LEAF.value,
            ENTRIES=tile,
            IN_RUNS=half > RUN.value and part == torch.float16,
            POLES=128 // schedule.dtype.itemsize,
            num_warps=schedule.product_warps(),
            num_stages=schedule.hardware.stages(deep=True),
        )
