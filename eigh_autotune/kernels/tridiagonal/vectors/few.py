"""A few eigenvectors of each matrix, in time that grows as n^2.

The merges' factors are applied from the last to the first, to the chosen vectors alone. The reflectors are then applied
one by one, since gathering them into panels would cost more than using them. That is a chain of n steps in one warp, so
it takes a large batch to fill the chip.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.split import SCALE, add_product, product, split
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.conditioning import restored
from eigh_autotune.kernels.tridiagonal.values.eigenvalues import LEAF, LEAF_LEVELS
from eigh_autotune.kernels.tridiagonal.values.tables import FIELDS, levels
from eigh_autotune.kernels.tridiagonal.vectors.eigenvectors import factor_tile, load_roots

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
        for done in range(LEAF_LEVELS):
            leaf_level = LEAF_LEVELS - 1 - done
            Leaf, same_group = Table + leaf_level * FIELDS * N, (k[:, None] ^ k[None, :]) >> leaf_level < 2
            z = product(split(z), split(tl.where(same_group, factor_tile(Leaf, N, load_roots(Leaf, N, k), k), 0.0)))
    tl.store(Below + rows + k[None, :], z)


@triton.jit(do_not_specialize=["wanted", "slabs", "n"])
def _reflect(
    Work: tl.tensor,
    Z: tl.tensor,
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
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    chosen, i = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, BLOCK)[None, :]
    rows, count, A = b * slabs * SLAB + chosen, tl.load(Count + b), Work + b * N * N
    z = tl.load(Z + rows * N + i, i < N, 0.0)
    for k in tl.range(1, count, num_stages=4):
        v = tl.where(i < k, tl.load(A + k * N + i, i < (k + 15) // 16 * 16, 0.0), 0.0)
        z -= tl.sum(z * v, 1, keep_dims=True) * v
    pairs = tl.load(Pairs + rows)
    z = restored(z * (1.0 / SCALE), (pairs < count) & (i < count), pairs == i, tl.load(Status + b))
    entries = tl.load(Order + b * N + i, i < n, 0)
    tl.store(Vectors + (b * wanted + chosen) * n + entries, z, (chosen < wanted) & (i < n))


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
    vectors = min(WARP_BYTES // (block * schedule.real.itemsize), SLAB.value // 2)
    schedule.launch(
        _reflect,
        (triton.cdiv(len(chosen), vectors), size),
        *(batch.work, above, pairs, batch.order, batch.count, batch.status, batch.call.vectors),
        *(len(chosen), slabs, batch.n, padded),
        VECTORS=vectors,
        BLOCK=block,
        num_warps=1,
    )
