"""Eigenvectors of tridiagonal matrices: the product of the merges' block-diagonal factors U.

The factors are never stored. Each tile is made from the tables (`tables.py`) just before it is multiplied. Between
levels, eigenvector j is row j of a split array (`split.py`) as wide as its group.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import Number, each
from eigh_autotune.kernels.common.numbers import divide, real_type, word_type
from eigh_autotune.kernels.common.split import (
    SCALE,
    accumulate,
    load_split,
    part_type,
    product,
    row_start,
    split,
    store_split,
)
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.releases import SPLITS_TWICE
from eigh_autotune.kernels.runtime.schedule import Buffer, Queue, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.values.eigenvalues import LEAF, LEAF_LEVELS
from eigh_autotune.kernels.tridiagonal.values.tables import (
    CAUCHY,
    FIELDS,
    NORM,
    ROOT,
    levels,
    load_pairs_for_tile,
    reals,
)
from eigh_autotune.kernels.tridiagonal.vectors.coarse import is_served

RUN = tl.constexpr(256)  # Poles that the tensor cores sum by themselves; see `accumulate`.


@triton.jit
def load_roots(Level: tl.tensor, N: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, ...]:
    origin, offset = load_pairs_for_tile(Level + ROOT * N, j)
    norm = tl.load(reals(Level) + NORM * N + j) * (1.0 / SCALE)
    return origin, offset * norm, norm


@triton.jit
def factor_tile(Level: tl.tensor, N: tl.tensor, roots: tl.tuple, k: tl.tensor) -> tl.tensor:
    """SCALE U', with a row for each root and a column for each pole k."""
    origin, offset, norm = roots
    pole, z = load_pairs_for_tile(Level + CAUCHY * N, k)
    gap = (pole.expand_dims(-2) - origin.expand_dims(-1)).to(z.dtype)
    return divide(z.expand_dims(-2), gap * norm.expand_dims(-1) - offset.expand_dims(-1))


@triton.jit
def level_factor(Table: tl.tensor, N: tl.tensor, k: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The `factor_tile` of the rows k, which hold whole groups of that level."""
    Level = Table + level * FIELDS * N
    same_group = (k.expand_dims(-1) ^ k.expand_dims(-2)) >> level < 2
    return tl.where(same_group, factor_tile(Level, N, load_roots(Level, N, k), k), 0.0)


@triton.jit
def _combined(vectors: tl.tensor, factor: tl.tuple) -> tl.tensor:
    return product(factor, split(vectors))


@triton.jit
def apply_levels(
    Table: tl.tensor, N: tl.tensor, k: tl.tensor, vectors: Number, FIRST: tl.constexpr, END: tl.constexpr
) -> Number:
    """Takes a basis for the rows k, one vector in each row of `vectors`, to the eigenvectors of their group."""
    for level in tl.range(FIRST, END, num_stages=1):
        vectors = each(_combined, vectors, (split(level_factor(Table, N, k, level)),))
    return vectors


@triton.jit
def _leaves(Tables: tl.tensor, stride: tl.tensor, Out: tl.tensor, N: tl.tensor, CHAINED: tl.constexpr = False) -> None:
    """The first four levels stay within blocks of 16 rows, and are multiplied as such."""
    follow(CHAINED)
    b, first, k = tl.program_id(1).to(tl.int64), tl.program_id(0) * LEAF, tl.arange(0, LEAF)
    Table, rows = Tables + b * stride, first + k
    block, i = tl.arange(0, LEAF // 16)[:, None], tl.arange(0, 16)[None, :]
    identity = tl.where(i[:, :, None] == i[:, None, :], SCALE, 0.0).to(real_type(Tables.dtype.element_ty))
    blocks = apply_levels(Table, N, first + 16 * block + i, identity.broadcast_to(LEAF // 16, 16, 16), 0, 4)
    vectors = tl.where(block[:, :, None, None] == block[None, None, :, :], blocks[:, :, None, :], 0.0)
    vectors = apply_levels(Table, N, rows, vectors.reshape(LEAF, LEAF), 4, LEAF_LEVELS)
    store_split(row_start(Out, b * N, LEAF), rows, k, LEAF, split(vectors), None)


@triton.jit
def _completed(total: tl.tensor) -> tl.tensor:
    """The same values, read once so that the asynchronous products behind them must finish.

    A product still in flight would see its left operand overwritten by the next tile of U.
    """
    return total.to(word_type(total.dtype), bitcast=True).to(total.dtype, bitcast=True)


@triton.jit
def _beside_products(roots: tl.tuple, POLES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The same roots. Adding an empty product moves them, and all that is made from them, to the layout of products."""
    origin, offset, norm = roots
    empty = tl.dot(tl.zeros([offset.shape[0], 16], tl.float16), tl.zeros([16, POLES], tl.float16))
    return origin, offset + tl.sum(empty, 1), norm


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
    COARSE: tl.constexpr,
) -> tl.tensor:
    """What the poles from `first` to `end` add to a tile."""
    total = tl.zeros([roots[0].shape[0], entries.shape[0]], roots[1].dtype)
    for first_pole in range(first, end, POLES):
        k = first_pole + tl.arange(0, POLES)
        factor = split(factor_tile(Level, N, roots, k), COARSE)
        total = _completed(accumulate(factor, load_split(Children, k, entries, half, COARSE), total))
    return total


@triton.jit
def _merge(
    Levels: tl.tensor,
    stride: tl.tensor,
    Children: tl.tensor,
    Out: tl.tensor,
    N: tl.tensor,
    half: tl.tensor,
    Coarse: tl.tensor,
    VECTORS: tl.constexpr,
    ENTRIES: tl.constexpr,
    POLES: tl.constexpr,
    IN_RUNS: tl.constexpr,
    ADAPTIVE: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One tile of a group's eigenvectors. Its entries lie in one child, whose poles it sums over."""
    follow(CHAINED)
    b, width = tl.program_id(1).to(tl.int64), tl.multiple_of(tl.minimum(2 * half, N), LEAF)
    first_entry = tl.program_id(0) // (width // VECTORS) * ENTRIES
    start = tl.multiple_of(first_entry & -(2 * half), LEAF)
    child = tl.multiple_of(first_entry & -half, LEAF)
    first_vector = start + tl.program_id(0) % (width // VECTORS) * VECTORS
    if first_vector < N:
        Level, Children = Levels + b * stride, row_start(Children, b * N, half)
        i, j = first_entry + tl.arange(0, ENTRIES), first_vector + tl.arange(0, VECTORS)
        roots = load_roots(Level, N, j)
        if SPLITS_TWICE and Levels.dtype.element_ty == tl.int32:
            roots = _beside_products(roots, POLES)
        end = tl.minimum(child + half, N)
        for COARSE in tl.static_range(1 + ADAPTIVE):
            if is_served(Coarse, b, COARSE, ADAPTIVE):
                if IN_RUNS:
                    total = tl.zeros([VECTORS, ENTRIES], real_type(Levels.dtype.element_ty))
                    for first in range(child, end, RUN):
                        last = tl.minimum(first + RUN, end)
                        total += _sum_over(Level, Children, N, half, roots, i - child, first, last, POLES, COARSE)
                else:
                    total = _sum_over(Level, Children, N, half, roots, i - child, child, end, POLES, COARSE)
                vectors = split(total * (1.0 / SCALE), COARSE)
                store_split(row_start(Out, b * N, width), j, i - start, width, vectors, (i < N)[None, :])


def merges(schedule: Schedule, batch: Batch, tables: Buffer, stride: int) -> Iterator[tuple[Buffer, int]]:
    """After each level of merges, yields the split vectors and the size of their groups.

    The last are in `work`, unless that is to hold complex ones. The side queue reads `work`, so only the leaves can run
    beside it, and only if they write to the other array. That array's room is free once the last have been read.
    """
    with schedule.scratch():
        for vectors, size in _merges(schedule, batch, tables, stride):
            if size < batch.padded:
                yield vectors, size
    yield vectors, size


def _merges(schedule: Schedule, batch: Batch, tables: Buffer, stride: int) -> Iterator[tuple[Buffer, int]]:
    size, padded, top = batch.size, batch.padded, levels(batch.padded)
    part = part_type(schedule.real)
    other = schedule.reserve(schedule.real, size, padded, padded if schedule.complex else 1 << top - 1).view(part)
    arrays = (other, batch.parts) if schedule.complex else (batch.parts, other)  # The levels take turns with them.
    first = LEAF_LEVELS.value
    leaves = (tables, stride, arrays[(top - first) % 2], padded)
    with schedule.stage("eigenvectors", Queue.MAIN if arrays[(top - first) % 2] == other else Queue.JOINED):
        schedule.launch(
            _leaves,
            (padded // LEAF.value, size),
            *leaves,
            num_warps=schedule.product_warps(),
            maxnreg=128 if part == torch.float16 else None,
        )
    if top == first:
        yield arrays[0], padded
    for level in range(first, top):
        half = 1 << level
        tile = min(half, 128)  # Wide tiles share the cost of making U.
        in_runs = half > RUN.value and part == torch.float16 and not batch.reduced
        lean = tile == 128 and part == torch.float16 and not in_runs  # Four programs then fit on a processor.
        schedule.launch(
            _merge,
            (triton.cdiv(padded, tile) * min(2 * half, padded) // LEAF.value, size),
            *(tables.at(level * FIELDS.value * padded), stride),
            *(arrays[(top - level) % 2], arrays[(top - level - 1) % 2], padded, half, batch.coarse),
            VECTORS=LEAF.value,
            ENTRIES=tile,
            IN_RUNS=in_runs,
            ADAPTIVE=batch.adaptive,
            POLES=128 // schedule.real.itemsize,
            num_warps=schedule.product_warps(),
            num_stages=schedule.hardware.stages(deep=not lean),
            maxnreg=128 if lean else None,
        )
        yield arrays[(top - level - 1) % 2], min(2 * half, padded)
