"""The roots of a merge's secular equation. `secular.py` has the equation and the terms used here.

A pass sums over all the poles, narrows a bracket, and steps to the root of a model. In a large group, quick passes over
the near poles come between these, and then two full ones are mostly enough.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import divide
from eigh_autotune.kernels.tridiagonal.values.lanes import lane, over_lanes
from eigh_autotune.kernels.tridiagonal.values.secular import limit, torn
from eigh_autotune.kernels.tridiagonal.values.tables import ROOT, SECULAR, load_pair, store_pair

FREE_PASSES = tl.constexpr(6)
NEAR_PASSES = tl.constexpr(3)


class Run(NamedTuple):
    """Some consecutive poles of a group."""

    Secular: tl.tensor  # The group's first pair.
    first: tl.tensor
    end: tl.tensor
    wrap: tl.tensor  # The group's size, from which they continue at its start; None if they never reach it.


@triton.jit
def _secular_sums(
    poles: Run, origin: tl.tensor, offset: tl.tensor, UNROLL: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Sums of weight s^(1, 2, 3) with s = offset / (pole - root), and the size of the first one's terms."""
    Secular, first, end, wrap = poles
    inverse = divide(1.0, offset)
    s1 = tl.zeros_like(offset)
    s2, s3, magnitude = s1, s1, s1
    Secular += 2 * lane(offset, LANES)
    for k in range(first, end, UNROLL * LANES):
        part = tl.zeros_like(offset)
        for u in tl.static_range(0, UNROLL * LANES, LANES):
            at = k + u // UNROLL * UNROLL
            if wrap is not None:
                at = tl.where(at < wrap, at, at - wrap)
            pole, weight = load_pair(Secular + 2 * at, u % UNROLL)
            s = divide(1.0, (pole - origin).to(offset.dtype) * inverse - 1.0)
            square = s * s * weight
            part += weight * s
            s2 += square
            s3 += square * s
        s1 += part
        magnitude += tl.abs(part)
    return over_lanes(s1, LANES), over_lanes(s2, LANES), over_lanes(s3, LANES), over_lanes(magnitude, LANES)


@triton.jit
def _model_step(f: tl.tensor, s2: tl.tensor, s3: tl.tensor, weight: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Root of a model of offset f(origin + t offset), as the factor t and as h = t - 1.

    The origin's term -weight / t is kept exactly. All the others are replaced by a constant and one free pole,
    rest + slope h / (1 - bend h), which matches two derivatives at h = 0. The form in t is accurate for roots near the
    origin, that in h for small steps.
    """
    rounding: tl.constexpr = limit("rounding", f.dtype)
    slope = tl.maximum(s2 - weight, weight * rounding)
    bend = tl.minimum(tl.maximum(divide(s3 + weight, slope), tl.full([], 16 * rounding - 1.0, f.dtype)), 1.0)
    scale = divide(1.0, tl.abs(f) + s2)
    f *= scale
    slope *= scale
    weight *= scale
    rest = f + weight
    a = slope - bend * rest
    b = rest * (1.0 + bend) - slope + weight * bend
    c = weight * (1.0 + bend)
    radical = tl.sqrt(tl.maximum(b * b + 4.0 * a * c, 0.0))
    t = divide(tl.where(b > 0, 2.0 * c, radical - b), tl.where(b > 0, radical + b, 2.0 * a))
    return t, divide(-2.0 * f, f * (1.0 - bend) + weight + slope + radical)


@triton.jit
def _approach(
    near: Run,
    far: tl.tuple,
    root: tl.tuple,
    distance: tl.tensor,
    active: tl.tensor,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Improves `distance` by passes over the near poles alone. One pole stands for all the others.

    `far` is their sums at the distance `last`. The result is only a proposal, so a poor model costs time and no more.
    """
    origin, weight, side, last, low, high = root
    far1, far2, far3 = far
    rounding: tl.constexpr = limit("rounding", distance.dtype)
    bend = tl.maximum(divide(far3, tl.maximum(far2, limit("offset", distance.dtype))), 16 * rounding - 1.0)
    passes = 0
    while (tl.max(active) > 0) & (passes < NEAR_PASSES):
        s1, s2, s3, _ = _secular_sums(near, origin, side * distance, UNROLL, LANES)
        ratio = divide(distance, last)
        s = divide(ratio, 1.0 + bend * (1.0 - ratio))
        f = side * distance + s1 + ratio * far1 + (ratio - 1.0) * s * far2
        t = _model_step(f, s2 + s * s * far2, s3 + s * s * s * far3, weight)[0]
        trusted = (active > 0) & (distance * t > low) & (distance * t < high)
        distance = tl.where(trusted, distance * t, distance)
        active = (trusted & (tl.abs(t - 1.0) > 0.125)).to(tl.int32)
        passes += 1
    return distance


@triton.jit
def find_roots(
    Level: tl.tensor,
    Coupling: tl.tensor,
    N: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    size: tl.tensor,
    half: tl.tensor,
    UNROLL: tl.constexpr,
    LANES: tl.constexpr = 1,
    first: tl.tensor = None,
) -> None:
    """Solves the secular equation for the root above each sorted pole.

    If the rows lie in one large group, from `first` on, the 4 UNROLL poles around them are near.
    """
    real: tl.constexpr = Coupling.dtype.element_ty
    Secular = Level + SECULAR * N
    top = row == start + size - 1
    origin, weight = load_pair(Secular, row)
    next_pole, next_weight = load_pair(Secular, tl.where(top, row, row + 1))
    total_weight = 1.001 * (2.0 * tl.abs(torn(Coupling, start, size, half)) + size * limit("weight", real))

    # Start at the middle of the interval, or at an upper bound for the top root. The sign of f there tells which end
    # is nearer; `distance` from that end stays within (low, high).
    distance = tl.where(top, total_weight, 0.5 * (next_pole - origin).to(real))
    low, high = tl.full(row.shape, limit("offset", real), real), distance
    side = tl.full(row.shape, 1.0, real)
    active = tl.full(row.shape, 1, tl.int32)
    if first is None:
        near = Run(Secular + 2 * start, 0, size, None)
    else:
        before = tl.multiple_of(tl.where(first - start < UNROLL, size, first - start & -UNROLL) - UNROLL, UNROLL)
        near = Run(Secular + 2 * start, before, before + 4 * UNROLL, size)
    passes = 0
    while (tl.max(active) > 0) & (passes < limit("passes", real)):
        s1, s2, s3, magnitude = _secular_sums(near, origin, side * distance, UNROLL, LANES)
        if first is not None:
            far = _secular_sums(
                Run(near.Secular, near.end, near.first + size, size), origin, side * distance, UNROLL, LANES
            )
            s1, s2, s3, magnitude = s1 + far[0], s2 + far[1], s3 + far[2], magnitude + far[3]
        f = side * distance + s1
        flip = (passes == 0) & (f < 0) & ~top
        origin = tl.where(flip, next_pole, origin)
        weight = tl.where(flip, next_weight, weight)
        side = tl.where(flip, -side, side)
        f = tl.where(flip, -f, f)
        s3 = tl.where(flip, -s3, s3)

        low = tl.where(f < 0, distance, low)
        high = tl.where(f < 0, high, distance)
        t, h = _model_step(f, s2, s3, weight)
        trial = distance * t
        # With poles at many scales the model can bounce between the ends of the bracket, so late passes alternate
        # with bisection of its logarithm.
        trusted = (trial > low) & (trial < high) & ((passes < FREE_PASSES) | (passes % 2 == 1))
        trial = tl.where(trusted, trial, tl.sqrt(low) * tl.sqrt(high))
        quiet = tl.abs(f) <= 4 * limit("rounding", real) * (distance + weight + magnitude)
        close = tl.abs(t - 1.0) < limit("last step", real)
        trial = tl.where(close, distance + distance * h, tl.where(quiet, distance, trial))
        last, distance = distance, tl.where(active > 0, trial, distance)
        active = tl.where(close | quiet, 0, active)
        if first is not None and passes < FREE_PASSES:
            sums = (tl.where(flip, -far[0], far[0]), far[1], tl.where(flip, -far[2], far[2]))
            distance = _approach(near, sums, (origin, weight, side, last, low, high), distance, active, UNROLL, LANES)
        passes += 1
    store_pair(Level + ROOT * N, row, origin, side * distance, None)
