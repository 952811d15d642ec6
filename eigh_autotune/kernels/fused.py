"""The whole tridiagonal solver in one launch, for matrices that fit one program.

The steps are those of the other modules. The matrix stays in registers during the reduction, which also accumulates
its reflectors into a basis; the merges' factors are then applied to that basis, so no back-transformation is left.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.conditioning import arrange, entries, restored, store_values
from eigh_autotune.kernels.eigenvalues import LEAF, merge_leaf, tear
from eigh_autotune.kernels.eigenvectors import apply_leaf
from eigh_autotune.kernels.numbers import magnitude, scale_pair
from eigh_autotune.kernels.reflector import extend, reflector
from eigh_autotune.kernels.schedule import Schedule
from eigh_autotune.kernels.split import SCALE
from eigh_autotune.kernels.tables import FIELDS, VALUE, levels, reals

LARGEST = LEAF.value
LINES = tl.constexpr(5)  # Scratch ahead of the tables: order, kept, diagonal, subdiagonal and coupling.


@triton.jit
def _pick(x: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, x, 0.0), 0)


@triton.jit
def _reduce(
    m: tl.tensor, basis: tl.tensor, D: tl.tensor, E: tl.tensor, count: tl.tensor, VECTORS: tl.constexpr
) -> tl.tensor:
    """Stores the tridiagonal matrix, and returns the rows of `basis` reflected."""
    i = tl.arange(0, m.shape[0])
    row = _pick(m, i[:, None] == count - 1)
    d, e = row, tl.zeros_like(row)
    for k in range(count - 1, 0, -1):
        at_alpha = i == k - 1
        x = tl.where(i < k - 1, row, 0.0)
        y, a = tl.sum(m * x[:, None], 0), _pick(m, i[:, None] == k - 1)
        beta, step = reflector(_pick(row, at_alpha), tl.sum(x * x), tl.sum(x * y), tl.sum(x * a), _pick(a, at_alpha))
        v, w, row = extend(step, x, y, a, at_alpha)
        m = m - v[:, None] * w[None, :] - w[:, None] * v[None, :]
        if VECTORS:
            basis -= v[:, None] * tl.sum(basis * v[:, None], 0)[None, :]
        d, e = tl.where(at_alpha, row, d), tl.where(at_alpha, beta, e)
    tl.store(D + i, d)
    tl.store(E + i, e)
    return basis


@triton.jit(do_not_specialize=["n"])
def _solve(
    Matrices: tl.tensor,
    upper: tl.tensor,
    Values: tl.tensor,
    Vectors: tl.tensor,
    Info: tl.tensor,
    Scratch: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    LEVELS: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    A, Order = Matrices + b * n * n, Scratch + b * (LINES + (LEVELS + 1) * FIELDS) * N
    Kept, Table = reals(Order) + N, Order + LINES * N
    D, E, Coupling = Kept + N, Kept + 2 * N, Kept + 3 * N
    i = tl.arange(0, N)
    rows, columns = i[:, None], i[None, :]

    m = entries(A, upper, n, rows, columns, (rows < n) & (columns < n))
    diagonal = tl.load(A + i * (n + 1), i < n, 0.0)
    position, count, status, largest = arrange(tl.max(tl.where(rows == columns, 0, magnitude(m)), 0), diagonal, i)
    if count < n:
        tl.store(Order + position, i)
        tl.store(Kept + position, diagonal)
        tl.debug_barrier()
        order = tl.load(Order + i).to(tl.int32)
        m = entries(A, upper, n, order[:, None], order[None, :], (rows < count) & (columns < count))

    own_row = rows == position[None, :]
    basis = _reduce(m * scale_pair(largest)[0], tl.where(own_row, SCALE, 0.0).to(m.dtype), D, E, count, VECTORS)
    tl.debug_barrier()
    centre, step = tear(Table, Coupling, D, E, N, i, count)
    tl.debug_barrier()
    merge_leaf(Table, Coupling, N, i, LEVELS)
    scaled = centre + step * tl.load(Table + (LEVELS * FIELDS + VALUE) * N + i).to(tl.float64)
    place = store_values(Values + b * n, Kept, scaled, i, n, count, status, largest)
    tl.store(Info + b, status)
    if VECTORS:
        vectors = apply_leaf(Table, N, i, basis, LEVELS) * (1.0 / SCALE)
        vectors = restored(vectors, (rows < count) & (position < count)[None, :], own_row, status)
        tl.store(Vectors + b * n * n + (place[:, None] * n + columns), vectors, (rows < n) & (columns < n))


def solve_fused(schedule: Schedule, size: int, n: int, vectors: bool, warps: int) -> None:
    padded = max(16, triton.next_power_of_2(n))  # Tensor cores take nothing smaller.
    top = levels(padded)
    scratch = schedule.reserve(schedule.word, size, LINES.value + (top + 1) * FIELDS.value, padded)
    schedule.launch(
        _solve,
        size,
        *(schedule.matrices, schedule.upper, schedule.values, schedule.vectors, schedule.info, scratch, n),
        N=padded,
        LEVELS=top,
        VECTORS=vectors,
        num_warps=warps,
    )
