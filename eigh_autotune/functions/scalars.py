"""Each function's divided differences over a spectrum: L[i, j] = (f(w_i) - f(w_j)) / (w_i - w_j), or f' at a tie.

Near a tie that quotient cancels, so the named functions have closed forms. All take (..., n) and give (..., n, n).
"""

import math

import torch
from torch import Tensor


def of_clamp(w: Tensor, clamped: Tensor) -> Tensor:
    gaps = _gaps(w)
    return (_gaps(clamped) / gaps).where(gaps != 0, (clamped == w).unsqueeze(-1).to(w.dtype))


def of_exp(w: Tensor) -> Tensor:
    low, high = _ordered(w)
    gaps = high - low
    return high.exp() * (-(-gaps).expm1() / gaps).where(gaps != 0, 1)


def of_log(w: Tensor) -> Tensor:
    low, high = _ordered(w)
    return (_log_ratio(low, high) / (high - low)).where(high != low, 1 / low)


def of_power(w: Tensor, p: float) -> Tensor:
    """Values may be negative only if p is whole."""
    if p == 0:
        return torch.zeros_like(_gaps(w))
    low, high = _ordered(w.abs())
    # The larger power times a share of it. Each factor stays in range if the result does.
    share = -(-abs(p) * _log_ratio(low, high)).expm1()
    apart = high ** (p - 1) * share * (high / (high - low)) if p > 0 else -(low**p) * (share / (high - low))
    positive = apart.where(high != low, p * low ** (p - 1))
    if p != math.floor(p):
        return positive
    is_negative = w < 0
    same_sign = positive if p % 2 else positive.where(~is_negative.unsqueeze(-1), -positive)
    return same_sign.where(is_negative.unsqueeze(-1) == is_negative.unsqueeze(-2), _gaps(w**p) / _gaps(w))


def of_any(w: Tensor, f: Tensor, slope: Tensor) -> Tensor:
    """From f and f'. The mean of two slopes stands in for a quotient that agrees with it to within its own rounding."""
    gaps, mean = _gaps(w), 0.5 * (slope.unsqueeze(-1) + slope.unsqueeze(-2))
    sizes = f.abs().amax(-1, keepdim=True) + (w * slope).abs().nan_to_num(0, 0)
    rounding = 2 * torch.finfo(w.dtype).eps * (sizes.unsqueeze(-1) + sizes.unsqueeze(-2))
    return mean.where((gaps == 0) | ((mean * gaps - _gaps(f)).abs() <= rounding), _gaps(f) / gaps)


def chained(outer: Tensor, inner: Tensor) -> Tensor:
    """Of a composition. Where the inner function is flat, the outer one's slope does not count, even if infinite."""
    return (outer * inner).where(inner != 0, 0)


def _gaps(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) - x.unsqueeze(-2)


def _ordered(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.unsqueeze(-1).minimum(x.unsqueeze(-2)), x.unsqueeze(-1).maximum(x.unsqueeze(-2))


def _log_ratio(low: Tensor, high: Tensor) -> Tensor:
    excess = (high - low) / low
    return excess.log1p().where(excess.isfinite(), high.log() - low.log())
