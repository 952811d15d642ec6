"""Jacobi's method with a lane per column, for n up to 32.

A program holds BLOCK matrices as one [BLOCK, WIDTH, WIDTH] tile, zero past n, with the diagonal kept apart. In round k
of a sweep, index i meets (k - i) mod n, so every pair meets once in n rounds. Columns are rotated by a shuffle between
lanes, and rows as the columns of the adjoint: J' A J = (A J)' J.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    adjoint,
    conjugate,
    each,
    expanded,
    gathered,
    load,
    plus,
    promoted,
    real_part,
    select,
    size,
    store,
    summed,
    times,
)
from eigh_autotune.kernels.jacobi.rotation import excess, floor_at, outcome, publish, rotation, scaling, turn

# Sweeps before the floor rises to that of the largest entry. A wide, steeply graded indefinite matrix settles its
# scales one after another, and could otherwise use up the cap.
PATIENCE = tl.constexpr(20)


@triton.jit(do_not_specialize=["upper", "batch", "sweeps", "n"])
def jacobi_tile(
    matrices: tl.tensor,
    upper: tl.tensor,
    values: tl.tensor,
    vectors: tl.tensor,
    info: tl.tensor,
    batch: tl.tensor,
    sweeps: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTORS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    matrix = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.arange(0, WIDTH)
    row, column = index[None, :, None], index[None, None, :]
    present = (matrix[:, None] < batch) & (index[None, :] < n)
    inside = present[:, None, :] & (row < n)

    STEP: tl.constexpr = 1 + COMPLEX
    start = matrix[:, None] * n * n * STEP
    named = tl.where(upper != 0, row < column, row > column)
    triangle = load(matrices + start[:, :, None] + (row * n + column) * STEP, inside & named, COMPLEX)
    given = tl.load(matrices + start + index[None, :] * (n + 1) * STEP, present, other=0.0)
    a = plus(triangle, adjoint(triangle))

    beside = tl.max(size(a), 1)
    coupled, whole = beside != 0, tl.maximum(beside, size(given))
    largest = tl.max(whole, 1)
    largest_coupled = tl.max(tl.where(coupled, whole, 0), 1)
    down, up = scaling(largest_coupled)
    floor = floor_at(tl.min(tl.where(coupled, size(given), largest_coupled[:, None]), 1), largest, down)
    a = times(a, down[:, None, None])
    diagonal = tl.where(coupled, given * down[:, None], 0.0)
    basis = promoted(tl.broadcast_to((row == column).to(down.dtype), inside.shape), COMPLEX)

    unfinished, done = _exceeds(a, diagonal, floor), 0
    while (done < sweeps) & (tl.max(unfinished.to(tl.int32)) > 0):
        for k in range(n):
            partner = tl.where(index < n, k - index + tl.where(index > k, n, 0), index)
            a, diagonal, basis = _round(a, diagonal, basis, partner, floor)
        done += 1
        floor = tl.where(done < PATIENCE, floor, floor_at(largest_coupled, largest, down))
        unfinished = _exceeds(a, diagonal, floor)

    # An idle rotation can turn -0 into +0. Adding zero does so always, whatever the neighbours needed.
    spectrum = publish(tl.where(coupled, diagonal * up[:, None] + 0.0, given), largest[:, None])
    others, own = spectrum[:, :, None], spectrum[:, None, :]
    precedes = tl.where(row < column, ~(others > own), others < own)  # Stable, and keeps NaNs in their order.
    rank = tl.sum((precedes & (row < n)).to(tl.int32), 1)

    tl.store(info + matrix, outcome(largest, unfinished), matrix < batch)
    tl.store(values + matrix[:, None] * n + rank, spectrum, present)
    if VECTORS:
        targets = vectors + (start + rank * n * STEP)[:, None, :] + row * STEP
        store(targets, each(_publish_vectors, basis, (largest,)), inside)


@triton.jit
def _publish_vectors(basis: tl.tensor, largest: tl.tensor) -> tl.tensor:
    return publish(basis + 0.0, largest[:, None, None])


@triton.jit
def _exceeds(a: Number, diagonal: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(excess(diagonal[:, :, None], diagonal[:, None, :], a), 1), 1) > floor


@triton.jit
def _round(
    a: Number, diagonal: tl.tensor, basis: Number, partner: tl.tensor, floor: tl.tensor
) -> tuple[Number, tl.tensor, Number]:
    index = tl.arange(0, partner.shape[0])
    pivots = index[None, :, None] == partner[None, None, :]
    partners = tl.broadcast_to(partner[None, :], diagonal.shape)
    # Rounding leaves the tile slightly unsymmetric, and both lanes of a pair must find the very same angle.
    coupling = summed(select(pivots, a, 0.0), 1)
    coupling = times(0.5, plus(coupling, conjugate(gathered(coupling, partners, 1))))
    side = tl.where(index > partner, 1.0, -1.0)[None, :]
    opposite = tl.gather(diagonal, partners, 1)
    counts = excess(diagonal, opposite, coupling) > floor[:, None]
    move, sine, half_tangent = rotation(side * (diagonal - opposite), coupling, counts)

    sine, half_tangent = expanded(times(side, sine), 1), expanded(times(side, half_tangent), 1)
    columns = tl.broadcast_to(partner[None, None, :], real_part(a).shape)
    a = select(pivots, 0.0, a)
    a = adjoint(turn(a, gathered(a, columns, 2), sine, half_tangent))
    a = turn(a, gathered(a, columns, 2), sine, half_tangent)
    return a, diagonal + side * move, turn(basis, gathered(basis, columns, 2), sine, half_tangent)
