"""Jacobi's method with one thread per matrix, for n up to 8.

A matrix is a tuple of [BLOCK] tensors, one per entry, so it lives in its thread's registers: the lower triangle of A
packed by rows, and the vectors as a tuple of N tuples of N components. Registers cannot be indexed at run time, so
every round rotates the same pairs of seats, (0, 1), (2, 3), ..., and then the indices change seats as the players of a
round-robin tournament do. After a sweep every pair has met once and each index is back in its own seat.
The diagonal is real in a complex matrix too.
"""

# Triton builds tuples by concatenation alone, and their length is no part of a type here.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import conjugate, is_complex, promoted, select, size, times
from eigh_autotune.kernels.common.loads import load_one
from eigh_autotune.kernels.jacobi.rotation import excess, floor_at, outcome, publish, rotation, scaling, turn


@triton.jit(do_not_specialize=["upper", "batch", "sweeps"])
def jacobi_thread(
    matrices: tl.tensor,
    upper: tl.tensor,
    values: tl.tensor,
    vectors: tl.tensor,
    info: tl.tensor,
    batch: tl.tensor,
    sweeps: tl.tensor,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = N * N * (1 + COMPLEX)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    count = tl.minimum(batch - first, BLOCK).to(tl.int32)
    thread = tl.arange(0, BLOCK)
    # Threads past the batch's end repeat its last matrix, and store nothing.
    given = _load_triangle(matrices + first * WORDS + tl.minimum(thread, count - 1) * WORDS, upper, N, COMPLEX)

    coupled, largest_coupled, largest = _survey(given, N)
    down, up = scaling(largest_coupled)
    smallest = largest_coupled
    for i in tl.static_range(N):
        smallest = tl.where(coupled[i], tl.minimum(smallest, size(given[_at(i, i)])), smallest)
    floor = floor_at(smallest, largest, down)
    a = _scale(given, coupled, down, N)
    basis = _identity(down, N, COMPLEX)

    unfinished = _exceeds(a, floor, N)
    while (sweeps > 0) & (tl.max(unfinished.to(tl.int32)) > 0):
        for _ in range(_rounds(N)):
            a, basis = _round(a, basis, floor, N)
        unfinished = _exceeds(a, floor, N)
        sweeps -= 1

    spectrum = ()
    for i in tl.static_range(N):
        # An idle rotation can turn -0 into +0. Adding zero does so always, whatever the neighbours needed.
        spectrum += (tl.where(coupled[i], a[_at(i, i)] * up + 0.0, given[_at(i, i)]),)
    spectrum, basis = _sort(spectrum, basis, N)

    tl.store(info + first + thread, outcome(largest, unfinished), thread < count)
    _store(values + first * N, spectrum, largest, count)
    if VECTORS:
        components = ()
        for i in tl.static_range(N * N):
            entry = basis[i // N][i % N]
            components += (entry[0] + 0.0, entry[1] + 0.0) if COMPLEX else (entry + 0.0,)
        _store(vectors + first * WORDS, components, largest, count)


@triton.constexpr_function
def _at(i: int, j: int) -> int:
    """Where the packed triangle holds A[i, j]."""
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)


@triton.constexpr_function
def _rounds(n: int) -> int:
    return n - 1 + n % 2


@triton.constexpr_function
def _successor(seat: int, n: int) -> int:
    """The seat whose index comes to `seat` next. They move round the ring 0, 2, 4, ..., 3, 1, of odd length."""
    ring = [*range(0, n - 1 + n % 2, 2), *range(n - 3 + n % 2, 0, -2)]
    return ring[(ring.index(seat) + 1) % len(ring)] if seat in ring else seat


@triton.constexpr_function
def _halvings(length: int) -> int:
    return (length - 1).bit_length()


@triton.jit
def _load_triangle(matrix: tl.tensor, upper: tl.tensor, N: tl.constexpr, COMPLEX: tl.constexpr) -> tl.tuple:
    """A warp's matrices are adjacent, so the first loads bring in the cache lines that serve the rest."""
    a = ()
    for i in tl.static_range(N):
        for j in tl.static_range(i + 1):
            at = matrix + (i * N + j) * (1 + COMPLEX) - upper * ((i - j) * (N - 1) * (1 + COMPLEX))
            if COMPLEX and i != j:
                a += ((load_one(at), load_one(at + 1) * (1 - 2 * upper)),)
            else:
                a += (load_one(at),)
    return a


@triton.jit
def _survey(a: tl.tuple, N: tl.constexpr) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """Which rows are coupled, the largest magnitude in those, and the largest of all."""
    zero = tl.zeros_like(size(a[0]))
    coupled, largest_coupled, largest = (), zero, zero
    for i in tl.static_range(N):
        beside = zero
        for j in tl.static_range(N):
            if j != i:
                beside = tl.maximum(beside, size(a[_at(i, j)]))
        row = tl.maximum(beside, size(a[_at(i, i)]))
        coupled += (beside != 0,)
        largest_coupled = tl.maximum(largest_coupled, tl.where(beside != 0, row, 0))
        largest = tl.maximum(largest, row)
    return coupled, largest_coupled, largest


@triton.jit
def _scale(a: tl.tuple, coupled: tl.tuple, down: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """Decoupled rows become zero: on the scale of the others they could overflow."""
    scaled = ()
    for i in tl.static_range(N):
        for j in tl.static_range(i):
            scaled += (times(a[_at(i, j)], down),)
        scaled += (tl.where(coupled[i], a[_at(i, i)] * down, 0.0),)
    return scaled


@triton.jit
def _identity(like: tl.tensor, N: tl.constexpr, COMPLEX: tl.constexpr) -> tl.tuple:
    basis = ()
    for i in tl.static_range(N):
        vector = ()
        for j in tl.static_range(N):
            vector += (promoted(tl.full(like.shape, 1.0 if i == j else 0.0, like.dtype), COMPLEX),)
        basis += (vector,)
    return basis


@triton.jit
def _exceeds(a: tl.tuple, floor: tl.tensor, N: tl.constexpr) -> tl.tensor:
    strongest = tl.zeros_like(floor)
    for i in tl.static_range(N):
        for j in tl.static_range(i):
            strongest = tl.maximum(strongest, excess(a[_at(i, i)], a[_at(j, j)], a[_at(i, j)]))
    return strongest > floor


@triton.jit
def _round(a: tl.tuple, basis: tl.tuple, floor: tl.tensor, N: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """Rotates each pair of seats, then changes seats."""
    for p in tl.static_range(0, N - 1, 2):
        a, basis = _rotate(a, basis, floor, p, p + 1, N)
    seated, vectors = (), ()
    for i in tl.static_range(N):
        vectors += (basis[_successor(i, N)],)
        for j in tl.static_range(i + 1):
            seated += (conjugate(a[_at(_successor(i, N), _successor(j, N))], _successor(i, N) < _successor(j, N)),)
    return seated, vectors


@triton.jit
def _rotate(
    a: tl.tuple, basis: tl.tuple, floor: tl.tensor, P: tl.constexpr, Q: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    first, second, coupling = a[_at(P, P)], a[_at(Q, Q)], a[_at(P, Q)]
    move, sine, half_tangent = rotation(second - first, coupling, excess(first, second, coupling) > floor)
    rotated = ()
    for i in tl.static_range(N):
        for j in tl.static_range(i + 1):
            entry = a[_at(i, j)]
            if i == Q and j == P:
                entry = promoted(tl.zeros_like(first), is_complex(coupling))
            elif i == P and j == P:
                entry -= move
            elif i == Q and j == Q:
                entry += move
            elif i == P or j == P:
                entry = turn(entry, a[_at(Q, i + j - P)], sine, half_tangent, NEGATIVE=True, CONJUGATE=i == P)
            elif i == Q or j == Q:
                entry = turn(entry, a[_at(P, i + j - Q)], sine, half_tangent, CONJUGATE=j == Q)
            rotated += (entry,)
    left, right = (), ()
    for i in tl.static_range(N):
        left += (turn(basis[P][i], basis[Q][i], sine, half_tangent, NEGATIVE=True),)
        right += (turn(basis[Q][i], basis[P][i], sine, half_tangent, CONJUGATE=True),)
    return rotated, basis[:P] + (left, right) + basis[Q + 1 :]


@triton.jit
def _sort(spectrum: tl.tuple, basis: tl.tuple, N: tl.constexpr) -> tuple[tl.tuple, tl.tuple]:
    """The odd-even transposition network. It is stable."""
    for stage in tl.static_range(N):
        for p in tl.static_range(stage % 2, N - 1, 2):
            swap = spectrum[p] > spectrum[p + 1]
            spectrum = spectrum[:p] + _exchange(swap, spectrum[p : p + 1], spectrum[p + 1 : p + 2]) + spectrum[p + 2 :]
            both = _exchange(swap, basis[p], basis[p + 1])
            basis = basis[:p] + (both[:N], both[N:]) + basis[p + 2 :]
    return spectrum, basis


@triton.jit
def _exchange(swap: tl.tensor, left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """left + right, or right + left where `swap` holds."""
    first, second = (), ()
    for i in tl.static_range(len(left)):
        first += (select(swap, right[i], left[i]),)
        second += (select(swap, left[i], right[i]),)
    return first + second


@triton.jit
def _store(target: tl.tensor, entries: tl.tuple, largest: tl.tensor, count: tl.tensor) -> None:
    """Writes each thread's entries in a row. Joined into one tile they pass through shared memory, and coalesce."""
    LENGTH: tl.constexpr = len(entries)
    WIDTH: tl.constexpr = 1 << _halvings(LENGTH)
    parts = ()
    for i in tl.static_range(WIDTH):
        parts += (publish(entries[i % LENGTH], largest),)
    for _ in tl.static_range(_halvings(LENGTH)):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    row, column = tl.arange(0, largest.shape[0])[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(
        target + row * LENGTH + column, parts[0].reshape(largest.shape[0], WIDTH), (row < count) & (column < LENGTH)
    )
