"""From the caller's triangle to a scaled, padded matrix, and from its eigenpairs back to the caller's.

A row with no entry off the diagonal is decoupled. Such rows are moved behind the `count` coupled ones and treated as
padding; their eigenpairs come from the input, exactly. The scale is a power of two taken from the coupled rows. A
matrix that is not finite has no coupled rows, so no later stage meets NaN, and its outputs are NaN.

Most matrices are read once: they are copied as they are surveyed, with a scale guessed from the diagonal.
The copy's rows are the matrix's columns, which matters only if it is complex.
"""

from functools import partial

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    from_parts,
    is_complex,
    part_range,
    select,
    size,
    times,
    to_parts,
    transpose,
)
from eigh_autotune.kernels.common.numbers import by_width, is_finite, magnitude, scale_pair
from eigh_autotune.kernels.common.parameters import NOT_FINITE, SOLVED
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.releases import WARPS_RUN_DOWN
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch

TILE = tl.constexpr(64)
MIRRORED = tl.constexpr(2)  # The reductions want both triangles of diagonal blocks this many tiles wide.
SAMPLES = tl.constexpr(32)
SLACK = tl.constexpr(3)  # Powers of two by which the largest entry may exceed the guess.


@triton.jit
def _read_tile(
    A: tl.tensor, upper: tl.tensor, n: tl.tensor, first_i: tl.tensor, first_j: tl.tensor, COMPLEX: tl.constexpr
) -> Number:
    """The `entries` of consecutive rows and columns, and 0 past n. Memory is read along its rows in either triangle."""
    down, along = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    is_direct = (first_i < first_j) == (upper != 0)
    i = tl.where(is_direct, first_i, first_j) + down
    part = part_range(tl.where(is_direct, first_j, first_i), TILE, COMPLEX)[None, :]
    j = part // (1 + COMPLEX)
    is_read = (i < n) & (j < n) & tl.where(upper != 0, i <= j, i >= j)
    if COMPLEX:
        is_read &= part != 2 * i + 1
    m = conjugate(from_parts(tl.load(A + (i * n * (1 + COMPLEX) + part), is_read, 0.0), COMPLEX))
    if (first_i == first_j) | ~is_direct:
        m = select((first_i + down < first_j + along) == (upper != 0), m, conjugate(transpose(m)))
    return m


@triton.jit
def entries(
    A: tl.tensor,
    upper: tl.tensor,
    n: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    mask: tl.tensor,
    COMPLEX: tl.constexpr,
) -> Number:
    """A tile of A[j, i] from the triangle that is read, or 0 where masked."""
    is_mirrored = (i < j) == (upper != 0)
    at = A + tl.where(is_mirrored, i * n + j, j * n + i) * (1 + COMPLEX)
    if COMPLEX:
        imaginary = _scattered(at + 1, mask & (i != j))
        return _scattered(at, mask), tl.where(is_mirrored, -imaginary, imaginary)
    else:
        return _scattered(at, mask)


@triton.jit
def _scattered(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at.T, mask.T, 0.0).T if WARPS_RUN_DOWN else tl.load(at, mask, 0.0)


@triton.jit
def arrange(reach: tl.tensor, diagonal: tl.tensor, i: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's position, then count, status and largest.

    `reach` is 0 for a decoupled row. Its maximum is the largest `magnitude` off the diagonal.
    """
    bits = tl.maximum(reach, magnitude(diagonal))
    finite = is_finite(tl.max(bits))
    coupled = (reach > 0) & finite
    before = tl.cumsum(coupled.to(tl.int32), 0)
    count = tl.sum(coupled.to(tl.int32))
    position = tl.where(coupled, before - 1, count + i - before)
    return position, count, tl.where(finite, SOLVED, NOT_FINITE), tl.max(tl.where(coupled, bits, 0))


@triton.jit
def store_values(
    Values: tl.tensor,
    Kept: tl.tensor,
    scaled: tl.tensor,
    i: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    status: tl.tensor,
    largest: tl.tensor,
) -> tl.tensor:
    """Merges the coupled rows' ascending eigenvalues with the kept ones. Returns the place of each."""
    value = (scaled * scale_pair(largest)[1]).to(Values.dtype.element_ty)
    place = i
    if (count < n) & (status == SOLVED):
        tl.store(Kept + i, value, i < count)
        tl.debug_barrier()
        value = tl.load(Kept + i, i < n, 0.0)
        place = tl.zeros_like(i)
        for j in range(n):
            other = tl.load(Kept + j)
            place += ((other < value) | ((other == value) & (j < i))).to(tl.int32)
    tl.store(Values + place, tl.where(status == SOLVED, value, float("nan")), i < n)
    return place


@triton.jit
def restored(vectors: Number, coupled: tl.tensor, own_row: tl.tensor, status: tl.tensor) -> Number:
    """Exact zeros and ones wherever the vector or the entry belongs to a decoupled row."""
    return select(status == SOLVED, select(coupled, vectors, tl.where(own_row, 1.0, 0.0)), float("nan"))


@triton.jit
def _guess(A: tl.tensor, n: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """The largest `magnitude` among some entries spread along the diagonal."""
    return tl.max(magnitude(tl.load(A + tl.arange(0, SAMPLES) * (n - 1) // (SAMPLES - 1) * (n + 1) * (1 + COMPLEX))))


@triton.jit
def _store_tile(Work: tl.tensor, b: tl.tensor, i: tl.tensor, first_j: tl.tensor, N: tl.tensor, m: Number) -> None:
    PARTS: tl.constexpr = 1 + is_complex(m)
    parts = part_range(first_j, TILE, is_complex(m))[None, :]
    tl.store(Work + b * N * N * PARTS + (i * N * PARTS + parts), to_parts(m))


@triton.jit(do_not_specialize=["n"])
def _survey(
    Matrices: tl.tensor,
    upper: tl.tensor,
    Sums: tl.tensor,
    Peaks: tl.tensor,
    Work: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Copies a tile. Off the diagonal, it notes the largest entry, and its part of each row's sum of magnitudes."""
    follow(CHAINED)
    b, tiles = tl.program_id(1).to(tl.int64), N // TILE
    row, column = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if column // MIRRORED <= row // MIRRORED:
        A, Sums = Matrices + b * n * n * (1 + COMPLEX), Sums + b * tiles * N
        i, j = row * TILE + tl.arange(0, TILE)[:, None], column * TILE + tl.arange(0, TILE)[None, :]
        m = _read_tile(A, upper, n, row * TILE, column * TILE, COMPLEX)
        _store_tile(Work, b, i, column * TILE, N, times(m, scale_pair(_guess(A, n, COMPLEX))[0]))
        sizes = tl.where(i == j, 0.0, size(m).to(Sums.dtype.element_ty, bitcast=True) if COMPLEX else tl.abs(m))
        tl.store(Peaks + (b * tiles + row) * tiles + column, tl.max(magnitude(sizes)))
        tl.store(Sums + column * N + i, tl.sum(sizes, 1, keep_dims=True))
        if column // MIRRORED < row // MIRRORED:
            tl.store(Sums + row * N + j, tl.sum(sizes, 0, keep_dims=True))


@triton.jit(do_not_specialize=["n"])
def _arrange(
    Matrices: tl.tensor,
    Sums: tl.tensor,
    Peaks: tl.tensor,
    Order: tl.tensor,
    Kept: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Largest: tl.tensor,
    Norm: tl.tensor,
    D: tl.tensor,
    Again: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, i, tiles = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), N // TILE
    A = Matrices + b * n * n * (1 + COMPLEX)
    diagonal = tl.load(A + i * (n + 1) * (1 + COMPLEX), i < n, 0.0)
    sums, peaks = tl.zeros_like(diagonal), tl.zeros([BLOCK], Peaks.dtype.element_ty)
    for tile in tl.range(tiles, loop_unroll_factor=4):
        sums += tl.load(Sums + (b * tiles + tile) * N + i, i < n, 0.0)
        peaks = tl.maximum(peaks, tl.load(Peaks + (b * tiles + tile) * tiles + i, i <= tile, 0))
    position, count, status, largest = arrange(tl.where(sums == 0, 0, tl.max(peaks)), diagonal, i)
    guess = _guess(A, n, COMPLEX)
    largest = tl.where(
        (count == n) & (largest - guess < by_width(guess.dtype, SLACK << 23, SLACK << 52)), guess, largest
    )
    tl.store(Order + b * N + position, i, i < N)
    tl.store(Kept + b * N + position, diagonal, i < N)
    tl.store(Count + b, count)
    tl.store(Status + b, status)
    tl.store(Largest + b, largest)
    tl.store(Again + b, ((count < n) | (largest != guess)).to(tl.int32))
    tl.store(Norm + b, tl.max(sums + tl.abs(diagonal)))
    # The reduction writes every diagonal entry but the last.
    tl.store(D + b * N + i, tl.where(count == n, diagonal * scale_pair(largest)[0], 0.0), i == n - 1)


@triton.jit(do_not_specialize=["n"])
def _copy_again(
    Matrices: tl.tensor,
    upper: tl.tensor,
    Order: tl.tensor,
    Count: tl.tensor,
    Largest: tl.tensor,
    Again: tl.tensor,
    Work: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """A row of tiles, if the survey had the wrong order or scale."""
    follow(CHAINED)
    b, row = tl.program_id(1).to(tl.int64), tl.num_programs(0) - 1 - tl.program_id(0)
    A, Order = Matrices + b * n * n * (1 + COMPLEX), Order + b * N
    count, largest = tl.load(Count + b), tl.load(Largest + b)
    if tl.load(Again + b) != 0:
        i = row * TILE + tl.arange(0, TILE)[:, None]
        for first in range(0, tl.minimum((row // MIRRORED + 1) * MIRRORED * TILE, N), TILE):
            j = first + tl.arange(0, TILE)[None, :]
            m = entries(A, upper, n, tl.load(Order + i), tl.load(Order + j), (i < count) & (j < count), COMPLEX)
            _store_tile(Work, b, i, first, N, times(m, scale_pair(largest)[0]))


def condition(schedule: Schedule, batch: Batch) -> None:
    """Fills `batch.work` and the facts about each matrix."""
    count, tiles, sizes = batch.size, batch.padded // TILE.value, (batch.n, batch.padded)
    sums = schedule.reserve(schedule.real, count, tiles, batch.padded)
    peaks = schedule.reserve(schedule.word, count, tiles**2)
    source, launch = (batch.call.matrices, batch.call.upper), partial(schedule.launch, COMPLEX=schedule.complex)
    launch(_survey, (tiles**2, count), *source, sums, peaks, batch.work, *sizes, num_warps=8 if schedule.complex else 4)
    again = schedule.reserve(torch.int32, count)
    facts = (batch.order, batch.kept, batch.count, batch.status, batch.largest, batch.norm)
    launch(_arrange, count, batch.call.matrices, sums, peaks, *facts, batch.diagonal, again, *sizes, **batch.whole_row)
    facts_used = (batch.order, batch.count, batch.largest, again)
    launch(_copy_again, (tiles, count), *source, *facts_used, batch.work, *sizes, num_warps=8)
