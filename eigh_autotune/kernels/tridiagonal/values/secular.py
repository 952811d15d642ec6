"""One merge of a tridiagonal divide and conquer without deflation.

The matrix is torn at every off-diagonal entry into 1 x 1 blocks, and aligned blocks are merged in pairs into groups
of 2, 4, 8, ... rows (the last group may be short). A merge is the eigenproblem of diag(p) + |e| z z': the poles p are
the children's eigenvalues, z joins the last row of the left child's eigenvectors to the first row of the right
child's, and e is the entry torn between them. Its eigenvalues are the roots of

    f(x) = 1 + sum_i weight_i / (p_i - x),        weight_i = |e| z_i^2.

Nothing is deflated. The problem is perturbed, far below rounding error, until it is generic:

* Poles are integers, on a grid of 2^31 steps over the spectrum (2^60 in fp64). Their differences are exact, and
  equal poles are pushed one step apart.
* Weights have a floor that couples a pole to the rest by about one step.
* A root is its nearest pole (the origin) plus a float offset, so its distance to every pole is relatively accurate.

Following Gu and Eisenstat, z is recomputed as the vector for which the computed roots are exact; the columns of
U_ij = z_i / ((p_i - root_j) norm_j) are then orthonormal. `roots.py` finds the roots, and `tables.py` lists
what each step leaves for the next.

`row` is a vector of rows, one to a thread or to several (`lanes.py`), and `start` the first row of their group. The
group has `size` rows, of which at most `half` belong to the left child.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.loads import load_one
from eigh_autotune.kernels.common.numbers import divide, square_root
from eigh_autotune.kernels.tridiagonal.values.lanes import lane, over_lanes
from eigh_autotune.kernels.tridiagonal.values.tables import (
    CAUCHY,
    FIELDS,
    FIRST,
    LAST,
    NORM,
    RANK,
    ROOT,
    SECULAR,
    VALUE,
    load_pair,
    reals,
    store_pair,
)


@triton.constexpr_function
def limit(name: str, dtype: tl.dtype) -> float:
    fp32, fp64 = {
        "rounding": (2.0**-24, 2.0**-53),
        "weight": (2.0**-30, 2.0**-59),  # The floor, in grid steps.
        "offset": (2.0**-64, 2.0**-124),  # Below that floor over the largest sum of weights.
        "last step": (2.0**-7, 2.0**-18),  # Convergence is cubic: a relative step this small is final.
        "passes": (40, 64),  # Room to bisect the widest bracket down to the last step.
    }[name]
    return fp64 if dtype.primitive_bitwidth == 64 else fp32


@triton.jit
def torn(Coupling: tl.tensor, start: tl.tensor, size: tl.tensor, half: tl.tensor) -> tl.tensor:
    """The entry between the children; zero where there is no right child."""
    return tl.load(Coupling + start + half, half < size, 0.0)


@triton.jit
def _running_max(group_a: tl.tensor, a: tl.tensor, group_b: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return group_b, tl.where(group_a == group_b, tl.maximum(a, b), b)


@triton.jit
def sort_poles(
    Level: tl.tensor,
    Coupling: tl.tensor,
    N: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    half: tl.tensor,
) -> None:
    """Merges the children's eigenvalues into strictly increasing poles. Takes whole groups."""
    word: tl.constexpr = Level.dtype.element_ty
    Value, Secular = Level + VALUE * N, Level + SECULAR * N
    i = row - start
    live, left = i < size, i < half
    value = tl.load(Value + row, live, 0)
    z = tl.load(reals(Level) + tl.where(left, LAST, FIRST) * N + row, live, 0.0)
    weight = tl.maximum(tl.abs(torn(Coupling, start, size, half)) * z * z, limit("weight", word))

    # Count the sibling's eigenvalues that come first; ties go to the left child.
    sibling = tl.where(left, half, 0)
    bound = tl.where(left, value, value + 1)
    count = tl.zeros_like(i)
    stride = half
    while stride > 0:
        trial = count + stride
        inside = live & (trial <= half) & (sibling + trial <= size)
        other = tl.load(Value + start + sibling + trial - 1, inside, 0)
        count = tl.where(inside & (other < bound), trial, count)
        stride >>= 1
    rank = start + (i & (half - 1)) + count
    tl.store(Level + RANK * N + row, rank, live)
    store_pair(Secular, rank, value, weight, live)
    tl.debug_barrier()

    # Poles increase strictly when pole - i never decreases. The mean of the least such majorant and the greatest such
    # minorant spreads a cluster evenly about its centre.
    pole, weight = load_pair(Secular, tl.where(live, row, start))
    tied = live & (i > 0) & (tl.load(Secular + 2 * row - 2, live & (i > 0), 0) >= pole)
    if tl.max(tied.to(tl.int32)) > 0:
        group = tl.where(live, start, -1)
        up = tl.associative_scan((group, pole - i), 0, _running_max)[1]
        down = -tl.associative_scan((group, i - pole), 0, _running_max, reverse=True)[1]
        tl.debug_barrier()
        store_pair(Secular, row, down + ((up - down) >> 1) + i, weight, live)


@triton.jit
def recompute_z(
    Level: tl.tensor,
    Coupling: tl.tensor,
    N: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    half: tl.tensor,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr = 1,
    REDUCED: tl.constexpr = False,
) -> None:
    """z_i^2 is proportional to prod_j (root_j - p_i) / prod_{j != i} (p_j - p_i).

    A far cluster gives thousands of nearly equal ratios near 1, whose rounding errors would all add up. At full
    precision such ratios are multiplied by way of their excess over 1, which keeps its relative accuracy.
    """
    real: tl.constexpr = Coupling.dtype.element_ty
    Secular, Root = Level + SECULAR * N, Level + ROOT * N
    rank = load_one(Level + RANK * N + row)
    pole = load_pair(Secular, rank)[0]
    product = tl.full(row.shape, 1.0, real)
    for k in range(0, size, UNROLL * LANES):
        at = 2 * (start + k + lane(row, LANES))
        poles, roots = Secular + at, Root + at
        growth = tl.zeros_like(product)
        for u in tl.static_range(0, UNROLL * LANES, LANES):
            other = load_one(poles + 2 * u)
            origin, offset = load_pair(roots, u)
            inverse = divide(1.0, (other - pole).to(real))
            excess = ((origin - other).to(real) + offset) * inverse  # The ratio, less 1.
            far = False if REDUCED else tl.abs(excess) < 1 / 16
            growth = tl.where(far, growth + excess + growth * excess, growth)
            product = tl.where(
                far | (other == pole), product, product * (((origin - pole).to(real) + offset) * inverse)
            )
        product += product * growth
    # By interlacing the partial products stay in range, provided this factor comes last.
    origin, offset = load_pair(Root, rank)
    z = tl.sqrt(over_lanes(product, LANES, True) * ((origin - pole).to(real) + offset))

    left = row - start < half
    sign = load_one(reals(Level) + tl.where(left, LAST, FIRST) * N + row)
    negative = (sign < 0) ^ (tl.where(left, torn(Coupling, start, size, half), 0.0) < 0)
    store_pair(Level + CAUCHY * N, row, pole, tl.where(negative, -z, z), None)


@triton.jit
def _column_sums(
    Cauchy: tl.tensor,
    Edge: tl.tensor,
    size: tl.tensor,
    origin: tl.tensor,
    offset: tl.tensor,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Over one child's poles: the column's squared norm, and its product with a row."""
    square = tl.zeros_like(offset)
    product = square
    for k in range(0, size, UNROLL * LANES):
        at = k + lane(offset, LANES)
        poles, edges = Cauchy + 2 * at, Edge + at
        part = tl.zeros_like(offset)
        for u in tl.static_range(0, UNROLL * LANES, LANES):
            pole, z = load_pair(poles, u)
            entry = divide(z, (pole - origin).to(offset.dtype) - offset)
            part += entry * entry
            product += entry * load_one(edges + u)
        square += part
    return over_lanes(square, LANES), over_lanes(product, LANES)


@triton.jit
def normalise(
    Level: tl.tensor,
    N: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    half: tl.tensor,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr = 1,
) -> None:
    """Finds the column norms, and hands eigenvalues and boundary rows to the next level."""
    Next, Cauchy, Edges = Level + FIELDS * N, Level + CAUCHY * N + 2 * start, reals(Level) + start
    origin, offset = load_pair(Level + ROOT * N, row)
    upper, first = _column_sums(Cauchy, Edges + FIRST * N, tl.minimum(half, size), origin, offset, UNROLL, LANES)
    lower, last = _column_sums(Cauchy + 2 * half, Edges + LAST * N + half, size - half, origin, offset, UNROLL, LANES)
    norm = square_root(upper + lower)
    tl.store(reals(Level) + NORM * N + row, norm)
    tl.store(reals(Next) + FIRST * N + row, divide(first, norm))
    tl.store(reals(Next) + LAST * N + row, divide(last, norm))
    nearest = (tl.abs(offset) + 0.5).to(origin.dtype)
    tl.store(Next + VALUE * N + row, origin + tl.where(offset < 0, -nearest, nearest))
