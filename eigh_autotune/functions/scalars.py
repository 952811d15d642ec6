"""Scalar functions, with their divided differences: L[i, j] = (f(w_i) - f(w_j)) / (w_i - w_j), or f' at a tie.

Near a tie that quotient cancels. Single precision has digits to spare in double, and needs only f and its slope. Double
precision needs the closed forms here, which take (..., n) and give (..., n, n).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.routines.derivatives import gaps


class Scalar(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    differences: Callable[[Tensor], Tensor]
    is_mild: bool = False  # No divided difference is far above the slope at the larger of its two values.


def power(p: float) -> Scalar:
    """Values may be negative only if p is whole."""
    if p == 0:
        return Scalar(torch.ones_like, torch.zeros_like, lambda w: torch.zeros_like(gaps(w)))
    return Scalar(lambda w: w**p, lambda w: p * w ** (p - 1), lambda w: _of_power(w, p), 0.01 <= p <= 1)


def of_clamp(w: Tensor, clamped: Tensor) -> Tensor:
    apart = gaps(w)
    return (gaps(clamped) / apart).where(apart != 0, (clamped == w).unsqueeze(-1).to(w.dtype))


def _of_exp(w: Tensor) -> Tensor:
    low, high = _ordered(w)
    apart = high - low
    return high.exp() * (-(-apart).expm1() / apart).where(apart != 0, 1)


def _of_log(w: Tensor) -> Tensor:
    low, high = _ordered(w)
    return (_log_ratio(low, high) / (high - low)).where(high != low, 1 / low)


def _of_power(w: Tensor, p: float) -> Tensor:
    low, high = _ordered(w.abs())
    # The larger power times a share of it. Each factor stays in range if the result does.
    share = -(-abs(p) * _log_ratio(low, high)).expm1()
    apart = high ** (p - 1) * share * (high / (high - low)) if p > 0 else -(low**p) * (share / (high - low))
    positive = apart.where(high != low, p * low ** (p - 1))
    if p != math.floor(p):
        return positive
    is_negative = w < 0
    same_sign = positive if p % 2 else positive.where(~is_negative.unsqueeze(-1), -positive)
    return same_sign.where(is_negative.unsqueeze(-1) == is_negative.unsqueeze(-2), gaps(w**p) / gaps(w))


def _ordered(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.unsqueeze(-1).minimum(x.unsqueeze(-2)), x.unsqueeze(-1).maximum(x.unsqueeze(-2))


def _log_ratio(low: Tensor, high: Tensor) -> Tensor:
    excess = (high - low) / low
    return excess.log1p().where(excess.isfinite(), high.log() - low.log())


LOG = Scalar(torch.log, torch.reciprocal, _of_log, True)
EXP = Scalar(torch.exp, torch.exp, _of_exp)
SAME = Scalar(torch.clone, torch.ones_like, lambda w: torch.ones_like(gaps(w)), True)
