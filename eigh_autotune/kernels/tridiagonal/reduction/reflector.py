"""One step of Householder tridiagonalisation, from sums that can all be taken at once.

Rows are eliminated from the last one up. At row k, let alpha be its subdiagonal entry, x the entries left of alpha,
and a the row above. The reflector H = I - v v' has v = scale (x + (alpha - beta) e), with e the unit vector at
alpha, so A v = scale (A x + (alpha - beta) a). A x, x'x and x'A x do not depend on beta or scale: one pass over the
matrix and one exchange serve a whole step. Then H A H = A + v w' + w v', with w = (v'A v / 2) v - A v.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import inverse_root

# Entries are scaled to about 1. An x'x below this is far under rounding error, and x is dropped. Reflecting such noise
# would only make runs of nearly parallel reflectors, which cost the back-transformation accuracy.
NEGLIGIBLE = tl.constexpr(2.0**-58)
NEGLIGIBLE_FP64 = tl.constexpr(2.0**-116)


@triton.jit
def reflector(
    alpha: tl.tensor, xx: tl.tensor, xax: tl.tensor, ax: tl.tensor, corner: tl.tensor
) -> tuple[tl.tensor, tl.tuple]:
    """The new subdiagonal entry beta, and what `extend` needs. `ax` is a'x, and `corner` a's diagonal entry."""
    live = xx > (NEGLIGIBLE_FP64 if xx.dtype == tl.float64 else NEGLIGIBLE)
    norm = tl.sqrt(alpha * alpha + xx)
    beta = tl.where(alpha < 0, norm, -norm)
    gamma = alpha - beta
    scale = tl.where(live, inverse_root(0.5 * (gamma * gamma + xx)), 0.0)  # v'v = 2 whatever the error in beta.
    v_last = gamma * scale
    av_last = ax * scale + v_last * corner
    half = 0.5 * ((xax * scale + v_last * ax) * scale + v_last * av_last)
    return tl.where(live, beta, alpha), (scale, half, v_last, half * v_last - av_last)


@triton.jit
def extend(
    step: tl.tuple, x: tl.tensor, y: tl.tensor, a: tl.tensor, at_alpha: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Entries of v, of w and of the updated row a, from the same entries of x, y = A x and a."""
    scale, half, v_last, w_last = step
    v = tl.where(at_alpha, v_last, x * scale)
    w = half * v - (y * scale + v_last * a)
    return v, w, a + v_last * w + w_last * v
