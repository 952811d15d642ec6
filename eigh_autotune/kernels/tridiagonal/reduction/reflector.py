"""One step of Householder tridiagonalisation, from sums that can all be taken at once.

Rows are eliminated from the last one up. At row k, let alpha be its subdiagonal entry, x the entries left of alpha,
and a the row above. The reflector H = I - v v' has v = scale (x + (alpha - beta) e), with e the unit vector at
alpha, so A v = scale (A x + (alpha - beta) a). A x, x'x and x'A x do not depend on beta or scale: one pass over the
matrix and one exchange serve a whole step. Then H A H = A + v w' + w v', with w = (v'A v / 2) v - A v.

For a complex matrix, x and a are columns, and ' conjugates. H is Hermitian, and beta is opposite in phase to alpha.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    inner,
    is_complex,
    minus,
    phase,
    plus,
    select,
    times,
)
from eigh_autotune.kernels.common.numbers import inverse_root

# Entries are scaled to about 1. An x'x below this is far under rounding error, and x is dropped. Reflecting such noise
# would only make runs of nearly parallel reflectors, which cost the back-transformation accuracy.
NEGLIGIBLE = tl.constexpr(2.0**-58)
NEGLIGIBLE_FP64 = tl.constexpr(2.0**-116)


@triton.jit
def reflect(alpha: Number, xx: tl.tensor) -> tuple[Number, tl.tensor, Number]:
    """The new subdiagonal entry beta, the scale, and v's entry at alpha."""
    live = xx > (NEGLIGIBLE_FP64 if xx.dtype == tl.float64 else NEGLIGIBLE)
    norm = tl.sqrt(inner(alpha, alpha) + xx)
    beta = times(phase(alpha), -norm) if is_complex(alpha) else tl.where(alpha < 0, norm, -norm)
    gamma = minus(alpha, beta)
    scale = tl.where(live, inverse_root(0.5 * (inner(gamma, gamma) + xx)), 0.0)  # v'v = 2 whatever the error in beta.
    return select(live, beta, alpha), scale, times(gamma, scale)


@triton.jit
def reflector(alpha: Number, xx: tl.tensor, xax: tl.tensor, ax: Number, corner: tl.tensor) -> tuple[Number, tl.tuple]:
    """beta, and what `extend` needs. `ax` is a'x, and `corner` a's diagonal entry."""
    beta, scale, v_last = reflect(alpha, xx)
    av_last = plus(times(ax, scale), times(v_last, corner))
    half = 0.5 * ((xax * scale + inner(v_last, ax)) * scale + inner(v_last, av_last))
    return beta, (scale, half, v_last, minus(times(half, v_last), av_last))


@triton.jit
def extend(step: tl.tuple, x: Number, y: Number, a: Number, at_alpha: tl.tensor) -> tuple[Number, Number, Number]:
    """Entries of v, of w and of the updated row a, from the same entries of x, y = A x and a."""
    scale, half, v_last, w_last = step
    v = select(at_alpha, v_last, times(x, scale))
    w = minus(times(half, v), plus(times(y, scale), times(v_last, a)))
    return v, w, plus(plus(a, times(conjugate(v_last), w)), times(conjugate(w_last), v))


@triton.jit
def caught_up(y: Number, a: Number, v: Number, w: Number, lag: tl.tuple) -> tuple[Number, Number]:
    """Entries of A x and of a as they are after an earlier reflector (v, w), from those of a matrix that lacks it.

    `lag` is v'x, w'x, and the entries of v and w at alpha. x'A x grows by twice the `inner` of the first two.
    """
    vx, wx, v_alpha, w_alpha = lag
    y = plus(plus(y, times(v, wx)), times(w, vx))
    return y, plus(plus(a, times(v, conjugate(w_alpha))), times(w, conjugate(v_alpha)))
