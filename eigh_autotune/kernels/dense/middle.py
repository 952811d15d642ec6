"""What stands between the eigenvectors in a derivative, Q M Q', entry by entry.

`routines/derivatives.py` defines both rules in torch.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import divide

ROUNDING = tl.constexpr(2.0**-51)


@triton.jit
def _pair(Line: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(Line + i, i < n, 0.0).to(tl.float64), tl.load(Line + j, j < n, 0.0).to(tl.float64)


@triton.jit
def differences(Lines: tl.tuple, start: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The divided differences of f. The lines are w, and in fp64 f, its slope and the size of its rounding."""
    w_i, w_j = _pair(Lines[0] + start, i, j, n)
    f_i, f_j = _pair(Lines[1] + start, i, j, n)
    slope_i, slope_j = _pair(Lines[2] + start, i, j, n)
    size_i, size_j = _pair(Lines[3] + start, i, j, n)
    gap, rise, mean = w_i - w_j, f_i - f_j, 0.5 * slope_i + 0.5 * slope_j
    agrees = tl.abs(mean * gap - rise) <= ROUNDING * tl.abs(size_i) + ROUNDING * tl.abs(size_j)
    return tl.where((gap == 0) | agrees, mean, divide(rise, gap)).to(tl.float32)


@triton.jit
def _over_gaps(x: tl.tensor, Lines: tl.tuple, start: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tl.tensor:
    """x over the gaps in the first line, with the second line as its diagonal."""
    W, Diagonal = Lines[0] + start, Lines[1] + start
    gap = tl.load(W + j, j < n, 0.0) - tl.load(W + i, i < n, 0.0)
    return tl.where(i == j, tl.load(Diagonal + i, i < n, 0.0), x / gap)


@triton.jit
def middle(
    x: tl.tensor,
    mirror: tl.tensor,
    Lines: tl.tuple,
    start: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    n: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A tile of M, from those of Q' X Q or Q' X and of its transpose. The matrix's lines begin at `start`.

    The FORM "mean" is the symmetric part alone.
    """
    if FORM == "eigh":
        both = _over_gaps(0.5 * x - 0.5 * mirror, Lines, start, i, j, n)
    else:
        both = 0.5 * x + 0.5 * mirror
        if FORM == "function":
            both *= differences(Lines, start, i, j, n)
    return tl.where((i < n) & (j < n), both, 0.0)
