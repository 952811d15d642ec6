"""A few eigenvectors of each matrix, in time that grows as n^2.

The merges' factors are applied from the last to the first, to the chosen vectors alone. The reflectors are then applied
one by one, since gathering them into panels would cost more than using them. That is a chain of n steps in one warp, so
it takes a large batch to fill the chip.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    expanded,
    from_parts,
    is_complex,
    load,
    minus,
    part_range,
    real_part,
    store,
    summed,
    times,
)
from eigh_autotune.kernels.common.split import SCALE, add_product, product, split
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.conditioning import restored
from eigh_autotune.kernels.tridiagonal.values.eigenvalues import LEAF, LEAF_LEVELS
from eigh_autotune.kernels.tridiagonal.values.tables import FIELDS, levels
from eigh_autotune.kernels.tridiagonal.vectors.eigenvectors import factor_tile, level_factor, load_roots

SLAB = tl.constexpr(16)
WARP_BYTES = 8192  # Of vectors, in a warp's registers.


@triton.jit
def _pairs_at(Place: tl.tensor, places: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The eigenpairs that go to these places in the output."""
    found = tl.zeros_like(places)
    for first in range(0, n, LEAF):
        j = (first + tl.arange(0, LEAF))[None, :]
        found = tl.maximum(found, tl.max(tl.where(tl.load(Place + j, j < n, -1) == places[:, None], j, 0), 1))
    return found


@triton.jit
def _through_leaf(
    Table: tl.tensor, N: tl.tensor, k: tl.tensor, z: tl.tensor, ABOVE: tl.constexpr, LAST: tl.constexpr
) -> tl.tensor:
    for done in tl.range(ABOVE - LAST, num_stages=1):
        z = product(split(z), split(level_factor(Table, N, k, ABOVE - 1 - done)))
    return z


@triton.jit(do_not_specialize=["level", "start", "slabs", "n"])
def _descend(
    Tables: tl.tensor,
    stride: tl.tensor,
    level: tl.tensor,
    Above: tl.tensor,
    Below: tl.tensor,
    Place: tl.tensor,
    Pairs: tl.tensor,
    start: tl.tensor,
    slabs: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    TOP: tl.constexpr,
    BOTTOM: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """From a tile's weights on the eigenvectors of a level to those on its children's; at the BOTTOM, to entries."""
    follow(CHAINED)
    b, first_pole = tl.program_id(1).to(tl.int64), tl.program_id(0) // slabs * LEAF
    chosen, k = tl.program_id(0) % slabs * SLAB + tl.arange(0, SLAB), first_pole + tl.arange(0, LEAF)
    Table, rows = Tables + b * stride, (b * slabs * SLAB + chosen)[:, None] * N
    Level = Table + level * FIELDS * N
    if TOP:
        pairs = _pairs_at(Place + b * N, start + chosen, n)
        tl.store(Pairs + b * slabs * SLAB + chosen, pairs, first_pole == 0)
        z = factor_tile(Level, N, load_roots(Level, N, pairs), k)
    else:
        z, group = tl.zeros([SLAB, LEAF], Below.dtype.element_ty), first_pole & -(2 << level)
        for first in range(group, tl.minimum(group + (2 << level), N), LEAF):
            j = first + tl.arange(0, LEAF)
            factor = factor_tile(Level, N, load_roots(Level, N, j), k)
            z = add_product(split(tl.load(Above + rows + j[None, :])), split(factor), z)
        z *= 1.0 / SCALE
    if BOTTOM:
        # The last four levels stay within blocks of 16 rows, and are multiplied as such.
        z = _through_leaf(Table, N, k, z, LEAF_LEVELS, 4).reshape(SLAB, LEAF // 16, 16).permute(1, 0, 2)
        z = _through_leaf(Table, N, k.reshape(LEAF // 16, 16), z, 4, 0).permute(1, 0, 2).reshape(SLAB, LEAF)
    tl.store(Below + rows + k[None, :], z)


@triton.jit
def _reflected(z: Number, A: tl.tensor, first: tl.tensor, end: tl.tensor, N: tl.tensor) -> Number:
    """By the reflectors from `first` to below `end`, which reach no further than z does."""
    PARTS: tl.constexpr = 1 + is_complex(z)
    part = part_range(0, real_part(z).shape[1], is_complex(z))[None, :]
    for k in tl.range(first, end, num_stages=4):
        read = tl.load(A + k * N * PARTS + part, part < (k + 15) // 16 * 16 * PARTS, 0.0)
        v = from_parts(tl.where(part < k * PARTS, read, 0.0), is_complex(z))
        z = minus(z, times(expanded(summed(times(z, conjugate(v)), 1), 1), v))
    return z


@triton.jit
def _entries(Rows: tl.tensor, Phases: tl.tensor, i: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    """Of the tridiagonal matrix's vectors."""
    z = tl.load(Rows + i, i < N, 0.0)
    return times(load(Phases + 2 * i, i < N, True), z) if COMPLEX else z


@triton.jit
def _end_to_end(left: Number, right: Number) -> Number:
    if is_complex(left):
        return _end_to_end(left[0], right[0]), _end_to_end(left[1], right[1])
    else:
        return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit(do_not_specialize=["wanted", "slabs", "n"])
def _reflect(
    Work: tl.tensor,
    Z: tl.tensor,
    Phases: tl.tensor,
    Pairs: tl.tensor,
    Order: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    wanted: tl.tensor,
    slabs: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    VECTORS: tl.constexpr,
    BLOCK: tl.constexpr,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    chosen, i = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, BLOCK)[None, :]
    rows, count, A = b * slabs * SLAB + chosen, tl.load(Count + b), Work + b * N * N * (1 + COMPLEX)
    Z, Phases, half = Z + rows * N, Phases + 2 * b * N, tl.arange(0, BLOCK // 2)[None, :]
    left = _reflected(_entries(Z, Phases, half, N, COMPLEX), A, 1, tl.minimum(count, BLOCK // 2), N)
    z = _reflected(_end_to_end(left, _entries(Z, Phases, BLOCK // 2 + half, N, COMPLEX)), A, BLOCK // 2, count, N)
    pairs = tl.load(Pairs + rows)
    z = restored(times(z, 1.0 / SCALE), (pairs < count) & (i < count), pairs == i, tl.load(Status + b))
    entries = tl.load(Order + b * N + i, i < n, 0)
    store(Vectors + ((b * wanted + chosen) * n + entries) * (1 + COMPLEX), z, (chosen < wanted) & (i < n))


def find_vectors(schedule: Schedule, batch: Batch, tables: Buffer, stride: int, chosen: range) -> None:
    """Writes the caller's vectors, (size, len(chosen), n)."""
    size, padded, slabs = batch.size, batch.padded, triton.cdiv(len(chosen), SLAB.value)
    above, below = (schedule.reserve(schedule.real, size, slabs * SLAB.value, padded) for _ in range(2))
    pairs, top = schedule.reserve(torch.int32, size, slabs * SLAB.value), levels(padded) - 1
    for level in range(top, LEAF_LEVELS.value - 1, -1):
        schedule.launch(
            _descend,
            (padded // LEAF.value * slabs, size),
            *(tables, stride, level, above, below, batch.place, pairs, chosen.start, slabs, batch.n, padded),
            TOP=level == top,
            BOTTOM=level == LEAF_LEVELS.value,
            num_warps=schedule.product_warps(),
            num_stages=2,
        )
        above, below = below, above
    block = triton.next_power_of_2(padded)
    vectors = min(WARP_BYTES // (block * schedule.storage.itemsize), SLAB.value // 2)
    schedule.launch(
        _reflect,
        (triton.cdiv(len(chosen), vectors), size),
        *(batch.work, above, batch.betas, pairs, batch.order, batch.count, batch.status, batch.call.vectors),
        *(len(chosen), slabs, batch.n, padded),
        VECTORS=vectors,
        BLOCK=block,
        COMPLEX=schedule.complex,
        num_warps=1,
        maxnreg=168,  # The last stores would take all that they can get.
    )
