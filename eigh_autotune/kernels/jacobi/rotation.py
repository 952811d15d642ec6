"""The plane rotation that both Jacobi kernels apply.

For a pair (p, q) with coupling b = A[p, q], the rotation by the angle of tangent t, |t| <= 1, that zeroes b moves
A[p, p] by -t b and A[q, q] by +t b. It is applied in Rutishauser's form, as a correction to each entry, so its
departure from orthogonality shrinks with the square of the angle and approximate divisions and roots are enough.

A coupling is dropped if b^2 <= (eps / 4)^2 |A[p, p] A[q, q]| + floor. The first term is on the scale of the pair's own
rows, which gives a graded definite matrix each eigenvalue to a few eps of itself, in any order of rows. The floor is
(eps / 4)^2 times the square of the smallest diagonal entry of the input. Rounding that entry costs as much as any
coupling below it, and it spares a singular matrix the sweeps that would diagonalise its rounding errors.

A complex coupling b = A[q, p] gives its phase to the tangent, and so to the sine s. The vectors p and q become
c p - s q and c q + conjugate(s) p.

The rotation of a dropped coupling is exactly the identity. So a matrix that has converged keeps its bits while others
in the same program go on, and a decoupled row keeps its one-hot vector.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import Number, conjugate, each, fma, inner, negative, select, times
from eigh_autotune.kernels.common.numbers import by_width, divide, is_finite, scale_pair
from eigh_autotune.kernels.common.parameters import FAILED, NOT_FINITE, SOLVED


@triton.constexpr_function
def _tolerance_squared(dtype: tl.dtype) -> object:
    """(eps / 4)^2."""
    return by_width(dtype, 2.0**-50, 2.0**-108)


@triton.jit
def scaling(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The `scale_pair` that brings the coupled rows' largest `magnitude` to about 2^52, or 2^500 in fp64.

    The square of an eigenvalue stays finite, and the squares of small entries get twice the room that they have below
    1. A matrix too small to be raised that far needs less room.
    """
    return scale_pair(largest - by_width(largest.dtype, 52 << 23, 500 << 52))


@triton.jit
def floor_at(entry: tl.tensor, largest: tl.tensor, down: tl.tensor) -> tl.tensor:
    """The floor for an entry of this `magnitude`. Squares above it are normal numbers, as the approximate root needs.

    If `largest` is not finite it is Inf, which no coupling exceeds, so the matrix holds up no neighbour.
    """
    size = entry.to(down.dtype, bitcast=True) * down
    floor = tl.maximum(size * size * _tolerance_squared(down.dtype), by_width(down.dtype, 2.0**-120, 2.0**-1016))
    return tl.where(is_finite(largest), floor, float("inf"))


@triton.jit
def excess(first: tl.tensor, second: tl.tensor, coupling: Number) -> tl.tensor:
    """What must be above the floor for a coupling to count. Exchanging the two diagonal entries changes no bit."""
    return tl.fma(tl.abs(first * second), -_tolerance_squared(first.dtype), inner(coupling, coupling))


@triton.jit
def rotation(gap: tl.tensor, coupling: Number, counts: tl.tensor) -> tuple[tl.tensor, Number, Number]:
    """The move of A[q, q], the sine and the tangent of half the angle, for gap = A[q, q] - A[p, p].

    Those of p are the negatives. All are zero unless the coupling `counts`.
    """
    half = 0.5 * tl.abs(gap)
    tangent = each(divide, coupling, (half + tl.sqrt(tl.fma(half, half, inner(coupling, coupling))),))
    tangent = select(counts, select(gap < 0, negative(tangent), tangent), 0.0)
    cosine = tl.rsqrt(1.0 + inner(tangent, tangent))
    sine = times(tangent, cosine)
    return inner(tangent, coupling), sine, each(divide, sine, (1.0 + cosine,))


@triton.jit
def turn(
    own: Number,
    partner: Number,
    sine: Number,
    half_tangent: Number,
    NEGATIVE: tl.constexpr = False,
    CONJUGATE: tl.constexpr = False,
) -> Number:
    """cosine * own + sine * partner, where the flags may change the sine."""
    if NEGATIVE:
        sine, half_tangent = negative(sine), negative(half_tangent)
    sine, half_tangent = conjugate(sine, CONJUGATE), conjugate(half_tangent, not CONJUGATE)
    return fma(sine, fma(negative(half_tangent), own, partner), own)


@triton.jit
def outcome(largest: tl.tensor, unfinished: tl.tensor) -> tl.tensor:
    """The `Info` of a matrix, from the largest `magnitude` of all that was read."""
    return tl.where(is_finite(largest), tl.where(unfinished, FAILED, SOLVED), NOT_FINITE)


@triton.jit
def publish(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """A result as it is stored: NaN if the input was not finite."""
    return tl.where(is_finite(largest), x, float("nan"))
