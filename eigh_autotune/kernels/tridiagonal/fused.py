"""The whole tridiagonal solver in one launch, for matrices that fit one program.

The steps are those of the other modules. The matrix stays in registers during the reduction, which also accumulates
its reflectors into a basis; the merges' factors are then applied to that basis, so no back-transformation is left.
The tile's rows are the matrix's columns. A complex matrix reduces to a tridiagonal one whose phases go to the basis.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    expanded,
    fma,
    inner,
    is_complex,
    minus,
    promoted,
    real_part,
    select,
    size,
    store,
    summed,
    times,
)
from eigh_autotune.kernels.common.numbers import scale_pair
from eigh_autotune.kernels.common.parameters import Call
from eigh_autotune.kernels.common.split import SCALE
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.conditioning import arrange, entries, restored, store_values
from eigh_autotune.kernels.tridiagonal.reduction.phases import made_real
from eigh_autotune.kernels.tridiagonal.reduction.reflector import extend, reflector
from eigh_autotune.kernels.tridiagonal.values.eigenvalues import merge_leaf, tear
from eigh_autotune.kernels.tridiagonal.values.tables import FIELDS, VALUE, levels, reals
from eigh_autotune.kernels.tridiagonal.vectors.eigenvectors import apply_levels

LINES = tl.constexpr(5)  # Scratch ahead of the tables: order, kept, diagonal, subdiagonal and coupling.
REGISTERS = {64: 96, 128: 128}  # By bytes in a row: the smallest matrices gain more from occupancy than they spill.


@triton.jit
def _add(a: tl.tensor, b: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, ...]:
    return a + x, b + y, c + z


@triton.jit
def _column_sums(a: Number, b: Number, c: Number) -> tuple[Number, ...]:
    if is_complex(a):
        x, y = tl.reduce((a[0], b[0], c[0]), 0, _add), tl.reduce((a[1], b[1], c[1]), 0, _add)
        return (x[0], y[0]), (x[1], y[1]), (x[2], y[2])
    else:
        return tl.reduce((a, b, c), 0, _add)


@triton.jit
def _pick(x: Number, chosen: tl.tensor) -> Number:
    return summed(select(chosen, x, 0.0), 0)


@triton.jit
def _reduce(m: Number, basis: Number, D: tl.tensor, E: tl.tensor, count: tl.tensor) -> Number:
    """Stores the tridiagonal matrix, and returns the rows of `basis` reflected."""
    i = tl.arange(0, real_part(m).shape[0])
    row = _pick(m, i[:, None] == count - 1)
    d = real_part(row)
    e = promoted(tl.zeros_like(d), is_complex(m))
    previous = expanded(e, 1)
    for k in range(count - 1, 0, -1):
        at_alpha = i == k - 1
        x = select(i < k - 1, row, 0.0)
        # The basis lags one reflector behind, so that one exchange between warps serves all three sums. The last
        # reflector has an empty x and changes nothing.
        y, a, weights = _column_sums(
            times(m, expanded(x, 1)), times(m, at_alpha.to(d.dtype)[:, None]), times(basis, previous)
        )
        basis = minus(basis, times(conjugate(previous), expanded(weights, 0)))
        alpha, xx, xax = _pick(row, at_alpha), tl.sum(inner(x, x)), tl.sum(inner(x, y))
        beta, step = reflector(alpha, xx, xax, summed(times(x, conjugate(a))), _pick(real_part(a), at_alpha))
        v, w, row = extend(step, x, y, a, at_alpha)
        previous = expanded(v, 1)
        m = fma(conjugate(previous), expanded(w, 0), m)
        m = fma(conjugate(expanded(w, 1)), expanded(v, 0), m)
        d, e = tl.where(at_alpha, real_part(row), d), select(at_alpha, beta, e)
    if is_complex(m):
        e, phases = made_real(e)
        basis = times(expanded(phases, 1), basis)
    tl.store(D + i, d)
    tl.store(E + i, e)
    return basis


@triton.jit
def _solve_one(
    A: tl.tensor,
    upper: tl.tensor,
    Values: tl.tensor,
    Vectors: tl.tensor,
    Info: tl.tensor,
    Order: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    LEVELS: tl.constexpr,
    VECTORS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    Kept, Table = reals(Order) + N, Order + LINES * N
    D, E, Coupling = Kept + N, Kept + 2 * N, Kept + 3 * N
    i = tl.arange(0, N)
    rows, columns = i[:, None], i[None, :]

    m = entries(A, upper, n, rows, columns, (rows < n) & (columns < n), COMPLEX)
    diagonal = tl.load(A + i * (n + 1) * (1 + COMPLEX), i < n, 0.0)
    position, count, status, largest = arrange(tl.max(tl.where(rows == columns, 0, size(m)), 0), diagonal, i)
    tl.store(Info, status)  # Early, so that the host can go on.
    if count < n:
        tl.store(Order + position, i)
        tl.store(Kept + position, diagonal)
        tl.debug_barrier()
        order = tl.load(Order + i).to(tl.int32)
        m = entries(A, upper, n, order[:, None], order[None, :], (rows < count) & (columns < count), COMPLEX)

    own_row = rows == position[None, :]
    m = times(m, scale_pair(largest)[0])
    basis = _reduce(m, promoted(tl.where(own_row, SCALE, 0.0).to(diagonal.dtype), COMPLEX), D, E, count)
    tl.debug_barrier()
    centre, step = tear(Table, Coupling, D, E, N, i, count)
    tl.debug_barrier()
    merge_leaf(Table, Coupling, N, i, LEVELS)
    scaled = centre + step * tl.load(Table + (LEVELS * FIELDS + VALUE) * N + i).to(tl.float64)
    place = store_values(Values, Kept, scaled, i, n, count, status, largest)
    if VECTORS:
        vectors = times(apply_levels(Table, N, i, basis, 0, LEVELS), 1.0 / SCALE)
        vectors = restored(vectors, (rows < count) & (position < count)[None, :], own_row, status)
        store(Vectors + (place[:, None] * n + columns) * (1 + COMPLEX), vectors, (rows < n) & (columns < n))


@triton.jit(do_not_specialize=["batch", "n"])
def _solve(
    Matrices: tl.tensor,
    upper: tl.tensor,
    Values: tl.tensor,
    Vectors: tl.tensor,
    Info: tl.tensor,
    Scratch: tl.tensor,
    batch: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    LEVELS: tl.constexpr,
    VECTORS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    Scratch += tl.program_id(0).to(tl.int64) * (LINES + (LEVELS + 1) * FIELDS) * N
    for b in tl.range(tl.program_id(0), batch, tl.num_programs(0), num_stages=1, disable_licm=True):
        at = b * n
        start = at * n * (1 + COMPLEX)
        arrays = Matrices + start, upper, Values + at, Vectors + start, Info + b, Scratch
        _solve_one(*arrays, n, N, LEVELS, VECTORS, COMPLEX)
        tl.debug_barrier()


def solve_fused(schedule: Schedule, batch: int, n: int, vectors: bool, warps: int) -> None:
    padded = max(16, triton.next_power_of_2(n))  # Tensor cores take nothing smaller.
    top = levels(padded)
    words = (LINES.value + (top + 1) * FIELDS.value) * padded
    # Padding makes the scratch of a tiny matrix many times its size, so programs take several matrices in turn.
    programs = min(batch, max(batch * n**3 // 16**3, n * schedule.hardware.processors, 1))
    schedule.launch(
        _solve,
        programs,
        *Call.declare(schedule),
        *(schedule.reserve(schedule.word, programs, words), batch, n),
        N=padded,
        LEVELS=top,
        VECTORS=vectors,
        COMPLEX=schedule.complex,
        num_warps=schedule.product_warps(warps),
        maxnreg=REGISTERS.get(padded * schedule.storage.itemsize * warps),
    )
