"""W = inverse(L), where B = L L'. A pivot that is not positive and finite gives NaN, which reaches W's last entry.

L is found by block columns from the left, and then W from the right, as the solution of W L = I. That of L W = I would
need no second pass, but leaves generalized problems with far larger residuals. A block is divided by a diagonal one
through that one's inverse and a step of refinement, without which its errors would grow with the condition.

The workspace holds L, and L' in the blocks above the diagonal.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import square_root
from eigh_autotune.kernels.dense.product import DEPTH
from eigh_autotune.kernels.dense.tiles import (
    WIDEST,
    Matrices,
    flip,
    load_mirrored,
    load_tile,
    multiply,
    place,
    programs,
    store_mirrored,
    store_tile,
    whole,
)
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule


@triton.jit
def _scale(pivot: tl.tensor) -> tl.tensor:
    return tl.where((pivot > 0) & (pivot < float("inf")), 1.0 / square_root(pivot), float("nan"))


@triton.jit
def _factor_tile(s: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """L and W of an exactly symmetric tile, which stays so where it is not yet eliminated.

    Each column that elimination clears takes one of the inverse. Multiplying by ones and zeros is exact, and half the
    cost of selecting.
    """
    for k in range(n):
        in_row, in_column = (i == k).to(tl.float32), (j == k).to(tl.float32)
        row = tl.sum(s * in_row, -2, keep_dims=True)
        column = tl.where(i > k, tl.sum(s * in_column, -1, keep_dims=True), 0.0)
        scale = _scale(tl.sum(row * in_column, -1, keep_dims=True))
        s = (s - column * in_column) - (column * scale) * (tl.where(j == k, 1.0, row) * scale)
    scale = _scale(tl.where(i < n, tl.sum(tl.where(i == j, s, 0.0), -1, keep_dims=True), 1.0))
    identity = tl.where(i == j, 1.0, 0.0)
    factor, inverse = flip(tl.where(i <= j, s * scale, 0.0)), tl.where(i > j, s, identity) * scale
    return factor, inverse + multiply(identity - multiply(inverse, factor), inverse)


@triton.jit
def _known_columns(
    Left: tl.tensor,
    L: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    n: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((i + j).shape, tl.float32)
    for first in range(start, end, DEPTH):
        k = first + tl.arange(0, DEPTH)
        total += multiply(load_tile(Left, i, k[None, :], n, n), load_tile(L, k[:, None], j, n, n, True))
    return total


@triton.jit(do_not_specialize=["upper", "batch"])
def _diagonal(
    B: tl.tensor,
    upper: tl.tensor,
    L: tl.tensor,
    W: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    batch: tl.tensor,
    ALONE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """The diagonal blocks that begin at row `first`. If they are ALONE, nobody needs L's."""
    follow(CHAINED)
    b, i, j = place(tl.program_id(0), batch, WIDTH)
    start, rows, columns = b.to(tl.int64) * n * n, first + i, first + j
    s = load_mirrored(B + start, rows, columns, n, upper)
    if not ALONE:
        s -= _known_columns(L + start, L + start, rows, columns, 0, first, n, DEPTH)
        s = tl.where(i >= j, s, flip(s))
    factor, inverse = _factor_tile(s, i, j, tl.minimum(n - first, WIDTH))
    store_tile(W + start, rows, columns, n, n, inverse)
    if not ALONE:
        store_tile(L + start, rows, columns, n, n, factor)


@triton.jit(do_not_specialize=["upper"])
def _block_column(
    B: tl.tensor,
    upper: tl.tensor,
    L: tl.tensor,
    W: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    INVERTING: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One block of L, or of W, under that diagonal block."""
    follow(CHAINED)
    below, k = tl.cdiv(n - first, WIDTH) - 1, tl.arange(0, WIDTH)
    start, top = (tl.program_id(0) // below).to(tl.int64) * n * n, first + (1 + tl.program_id(0) % below) * WIDTH
    L, W, i, j = L + start, W + start, top + k[:, None], first + k[None, :]
    if INVERTING:
        s = -_known_columns(W, L, i, j, first + WIDTH, top + WIDTH, n, DEPTH)
    else:
        s = load_mirrored(B + start, i, j, n, upper) - _known_columns(L, L, i, j, 0, first, n, DEPTH)
    inverse = load_tile(W, first + k[:, None], j, n, n, not INVERTING)
    x = multiply(s, inverse)
    x += multiply(s - multiply(x, load_tile(L, first + k[:, None], j, n, n, not INVERTING)), inverse)
    if INVERTING:
        store_tile(W, i, j, n, n, x)
        store_tile(W, j, i, n, n, tl.zeros_like(x))
    else:
        store_mirrored(L, i, j, n, x, False)


def inverse_factor(schedule: Schedule, batch: int, b: Matrices, upper: bool, w: Matrices) -> None:
    n, alone = b.rows, b.rows <= WIDEST
    arrays = b.data, int(upper != b.by_columns), 0 if alone else Matrices.reserve(schedule, batch, n).data, w.data, n
    settings = whole(min(n, WIDEST)) | {"DEPTH": DEPTH, "num_stages": schedule.hardware.stages()}
    if settings["WIDTH"] < WIDEST:
        settings["num_warps"] = 1  # The steps then need no barrier.

    def under(first: int, inverting: bool) -> None:
        if below := triton.cdiv(n - first, WIDEST) - 1:
            schedule.launch(_block_column, batch * below, *arrays, first, INVERTING=inverting, **settings)

    for first in range(0, n, WIDEST):
        schedule.launch(_diagonal, programs(batch, settings["WIDTH"]), *arrays, first, batch, ALONE=alone, **settings)
        under(first, inverting=False)
    for first in reversed(range(0, n, WIDEST)):
        under(first, inverting=True)
