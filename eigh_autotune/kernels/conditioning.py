"""From the caller's triangle to a scaled, padded matrix, and from its eigenpairs back to the caller's.

A row with no entry off the diagonal is decoupled. Such rows are moved behind the `count` coupled ones and treated as
padding; their eigenpairs come from the input, exactly. The scale is a power of two taken from the coupled rows. A
matrix that is not finite has no coupled rows, so no later stage meets NaN, and its outputs are NaN.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.chain import follow
from eigh_autotune.kernels.numbers import is_finite, magnitude, scale_pair, word_type
from eigh_autotune.kernels.schedule import Schedule
from eigh_autotune.kernels.state import NOT_FINITE, SOLVED, Batch

STRIP = tl.constexpr(32)
TILE = tl.constexpr(64)
MIRRORED = tl.constexpr(128)  # The reductions want both triangles of their diagonal tiles.


@triton.jit
def entries(A: tl.tensor, upper: tl.tensor, n: tl.tensor, i: tl.tensor, j: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile of A[i, j] from the triangle that is read, or 0 where masked."""
    at = tl.where((i < j) == (upper != 0), i * n + j, j * n + i)
    # The hint lays a warp along a row. It cannot widen the loads, since nothing is known of their alignment.
    return tl.load(A + tl.max_contiguous(at, [1, j.shape[1]]), mask, 0.0)


@triton.jit
def arrange(reach: tl.tensor, diagonal: tl.tensor, i: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's position, then count, status and largest. `reach` is a row's largest `magnitude` off the diagonal."""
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
def restored(vectors: tl.tensor, coupled: tl.tensor, own_row: tl.tensor, status: tl.tensor) -> tl.tensor:
    """Exact zeros and ones wherever the vector or the entry belongs to a decoupled row."""
    return tl.where(status == SOLVED, tl.where(coupled, vectors, tl.where(own_row, 1.0, 0.0)), float("nan"))


@triton.jit
def _largest_along(
    A: tl.tensor, n: tl.tensor, first: tl.tensor, before: tl.tensor, ALONG_ROWS: tl.constexpr
) -> tl.tensor:
    """For a strip of rows or of columns, the largest entry before the diagonal or after it."""
    i = first + tl.arange(0, STRIP)[:, None]
    largest = tl.zeros([STRIP, 128], word_type(A.dtype.element_ty))
    for start in range(tl.where(before, 0, first), tl.where(before, first + STRIP, n), 128):
        j = start + tl.arange(0, 128)[None, :]
        mask = (i < n) & (j < n) & tl.where(before, j < i, j > i)
        largest = tl.maximum(largest, magnitude(tl.load(A + (i * n + j if ALONG_ROWS else j * n + i), mask, 0.0)))
    return tl.max(largest, 1)


@triton.jit(do_not_specialize=["n"])
def _survey(
    Matrices: tl.tensor, upper: tl.tensor, Reach: tl.tensor, n: tl.tensor, N: tl.tensor, CHAINED: tl.constexpr = False
) -> None:
    follow(CHAINED)
    b, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * STRIP
    A = Matrices + b * n * n
    reach = tl.maximum(_largest_along(A, n, first, upper == 0, True), _largest_along(A, n, first, upper != 0, False))
    tl.store(Reach + b * N + first + tl.arange(0, STRIP), reach)


@triton.jit(do_not_specialize=["n"])
def _arrange(
    Matrices: tl.tensor,
    Reach: tl.tensor,
    Order: tl.tensor,
    Kept: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Largest: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    diagonal = tl.load(Matrices + b * n * n + i * (n + 1), i < n, 0.0)
    position, count, status, largest = arrange(tl.load(Reach + b * N + i, i < n, 0), diagonal, i)
    tl.store(Order + b * N + position, i, i < N)
    tl.store(Kept + b * N + position, diagonal, i < N)
    tl.store(Count + b, count)
    tl.store(Status + b, status)
    tl.store(Largest + b, largest)


@triton.jit(do_not_specialize=["n"])
def _pack(
    Matrices: tl.tensor,
    upper: tl.tensor,
    Order: tl.tensor,
    Count: tl.tensor,
    Largest: tl.tensor,
    Work: tl.tensor,
    D: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    first_i, first_j = tl.program_id(0) // (N // TILE) * TILE, tl.program_id(0) % (N // TILE) * TILE
    if first_j // MIRRORED <= first_i // MIRRORED:
        i, j = first_i + tl.arange(0, TILE)[:, None], first_j + tl.arange(0, TILE)[None, :]
        count, down = tl.load(Count + b), scale_pair(tl.load(Largest + b))[0]
        A, Order = Matrices + b * n * n, Order + b * N
        m = entries(A, upper, n, tl.load(Order + i), tl.load(Order + j), (i < count) & (j < count))
        tl.store(Work + b * N * N + (i * N + j), m * down)
        if tl.program_id(0) == 0:  # The reduction writes every diagonal entry but the last.
            tl.store(D + b * N + n - 1, tl.load(A + n * n - 1, count == n, 0.0) * down)


def condition(schedule: Schedule, batch: Batch) -> None:
    """Fills `batch.work` and the facts about each matrix."""
    size, n, padded = batch.size, batch.n, batch.padded
    reach = schedule.reserve(schedule.word, size, padded)
    source = (schedule.matrices, schedule.upper)
    schedule.launch(_survey, (triton.cdiv(n, STRIP.value), size), *source, reach, n, padded)
    facts = (batch.order, batch.kept, batch.count, batch.status, batch.largest)
    schedule.launch(_arrange, size, schedule.matrices, reach, *facts, n, padded, **batch.whole_row)
    schedule.launch(
        _pack,
        ((padded // TILE.value) ** 2, size),
        *(*source, batch.order, batch.count, batch.largest, batch.work, batch.diagonal, n, padded),
        num_warps=8,
    )
