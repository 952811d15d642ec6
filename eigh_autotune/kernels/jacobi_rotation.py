"""The plane rotation that both Jacobi kernels apply.

For a pair (p, q) with coupling b = A[p, q], the rotation by the angle of tangent t, |t| <= 1, that zeroes b moves
A[p, p] by -t b and A[q, q] by +t b. It is applied in Rutishauser's form, as a correction to each entry, so its
departure from orthogonality shrinks with the square of the angle and approximate divisions and roots are enough.

A coupling below the tolerance is dropped and its rotation is exactly the identity. So a matrix that has converged keeps
its bits while others in the same program go on, and a decoupled row keeps its one-hot vector.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.numbers import by_width, divide, is_finite, scale_pair
from eigh_autotune.problem import Info

SOLVED = tl.constexpr(Info.SOLVED.value)
NOT_FINITE = tl.constexpr(Info.NOT_FINITE.value)
FAILED = tl.constexpr(Info.FAILED.value)


@triton.jit
def scaling(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`scale_pair` of the coupled rows' largest `magnitude`, and the tolerance: eps / 4 of that entry once scaled.

    If those rows are not finite it is Inf or NaN, which no coupling exceeds, so the matrix holds up no neighbour.
    """
    down, up = scale_pair(largest)
    return down, up, largest.to(down.dtype, bitcast=True) * down * by_width(down.dtype, 2.0**-25, 2.0**-54)


@triton.jit
def rotation(gap: tl.tensor, coupling: tl.tensor, tolerance: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The move of A[q, q], the sine and the tangent of half the angle, for gap = A[q, q] - A[p, p].

    Those of p are the negatives.
    """
    half = 0.5 * tl.abs(gap)
    tangent = divide(coupling, half + tl.sqrt(half * half + coupling * coupling))
    tangent = tl.where(tl.abs(coupling) > tolerance, tl.where(gap < 0, -tangent, tangent), 0.0)
    cosine = tl.rsqrt(1.0 + tangent * tangent)
    sine = tangent * cosine
    return tangent * coupling, sine, divide(sine, 1.0 + cosine)


@triton.jit
def turn(own: tl.tensor, partner: tl.tensor, sine: tl.tensor, half_tangent: tl.tensor) -> tl.tensor:
    """cosine * own + sine * partner. The fused operations are spelled out so that every copy rounds alike."""
    return tl.fma(sine, tl.fma(-half_tangent, own, partner), own)


@triton.jit
def outcome(largest: tl.tensor, unfinished: tl.tensor) -> tl.tensor:
    """The `Info` of a matrix, from the largest `magnitude` of all that was read."""
    return tl.where(is_finite(largest), tl.where(unfinished, FAILED, SOLVED), NOT_FINITE)


@triton.jit
def publish(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """A result as it is stored: NaN if the input was not finite."""
    return tl.where(is_finite(largest), x, float("nan"))
