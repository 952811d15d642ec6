"""Products with one matrix Q on both sides. Each FORM gives an exactly symmetric result:

    "congruence"   Q' X Q                    X is given by one triangle, and Q is upper triangular
    "function"     Q middle(Q' X Q) Q'       `middle.py` has both rules
    "eigh"         Q middle(Q' X) Q'

A matrix that fits a tile takes one launch. A larger one takes a launch for each product, and one for X's other triangle
or the middle. They pass their results back and forth between the output and one array of workspace.
"""

from typing import Literal

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import tile_position
from eigh_autotune.kernels.dense.middle import middle
from eigh_autotune.kernels.dense.product import product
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
from eigh_autotune.kernels.runtime.schedule import Parameter, Schedule

MIRRORED = 32  # The width of a tile in the launch that is no product.

Form = Literal["congruence", "function", "eigh"]


@triton.jit(do_not_specialize=["upper", "batch"])
def _whole(
    Q: tl.tensor,
    q_step: tl.tensor,
    X: tl.tensor,
    x_step: tl.tensor,
    upper: tl.tensor,
    Out: tl.tensor,
    W: tl.tensor,
    F: tl.tensor,
    Slope: tl.tensor,
    Size: tl.tensor,
    n: tl.tensor,
    batch: tl.tensor,
    FORM: tl.constexpr,
    Q_BY_COLUMNS: tl.constexpr,
    X_BY_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, i, j = place(tl.program_id(0), batch, WIDTH)
    b = b.to(tl.int64)
    q, X = load_tile(Q + b * q_step, i, j, n, n, Q_BY_COLUMNS), X + b * x_step
    x = load_mirrored(X, i, j, n, upper) if FORM == "congruence" else load_tile(X, i, j, n, n, X_BY_COLUMNS)
    x = multiply(flip(q), x)
    if FORM != "eigh":
        x = multiply(x, q)
    if FORM != "congruence":
        x = middle(x, flip(x), (W, F, Slope, Size), b * n, i, j, n, FORM)
        x = multiply(multiply(q, x), flip(q))
    store_tile(Out + b * n * n, i, j, n, n, tl.where(i <= j, x, flip(x)))


@triton.jit(do_not_specialize=["upper", "tiles"])
def _symmetrise(
    X: tl.tensor,
    x_step: tl.tensor,
    upper: tl.tensor,
    Out: tl.tensor,
    W: tl.tensor,
    F: tl.tensor,
    Slope: tl.tensor,
    Size: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, k = (tl.program_id(0) // tiles).to(tl.int64), tl.arange(0, WIDTH)
    across, down = tile_position(tl.program_id(0) % tiles)
    X, i, j = X + b * x_step, down * WIDTH + k[:, None], across * WIDTH + k[None, :]
    if FORM == "congruence":
        x = load_mirrored(X, i, j, n, upper)
    else:
        x = middle(load_tile(X, i, j, n, n), load_tile(X, j, i, n, n), (W, F, Slope, Size), b * n, i, j, n, FORM)
    store_mirrored(Out + b * n * n, i, j, n, x, down == across)


def sandwich(
    schedule: Schedule,
    batch: int,
    form: Form,
    q: Matrices,
    x: Matrices,
    out: Matrices,
    lines: tuple[Parameter, ...] = (),
    upper: bool = False,
) -> None:
    """`lines` are those that the form's middle takes."""
    four: list[Parameter | int] = [*lines, *[0] * (4 - len(lines))]
    n, triangle = q.rows, int(upper != x.by_columns)
    if form != "eigh" and not x.by_columns:  # Its transpose will do, and tensor cores read a second factor by columns.
        x = x.T
    if n <= WIDEST:
        settings = whole(n)
        arguments = (q.data, q.step, x.data, x.step, triangle, out.data, *four, n, batch)
        layouts = {"Q_BY_COLUMNS": q.by_columns, "X_BY_COLUMNS": x.by_columns}
        schedule.launch(_whole, programs(batch, settings["WIDTH"]), *arguments, FORM=form, **layouts, **settings)
        return

    between, across = Matrices.reserve(schedule, batch, n), triton.cdiv(n, MIRRORED)
    if form == "function":
        product(schedule, batch, q.T, x, out)
        x = out.T
    if form == "congruence":
        q = q.T
    else:
        product(schedule, batch, q.T, x, between)
        x = between
    tiles = across * (across + 1) // 2
    schedule.launch(
        _symmetrise, batch * tiles, x.data, x.step, triangle, out.data, *four, n, tiles, FORM=form, WIDTH=MIRRORED
    )
    product(schedule, batch, q, out.T, between)
    product(schedule, batch, q, between.T, out, symmetric=True)
