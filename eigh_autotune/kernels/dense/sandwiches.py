"""Products with one matrix Q on both sides. Each FORM gives an exactly symmetric result:

    "congruence"   Q' X Q                    X is given by one triangle, and Q is upper triangular
    "function"     Q middle(Q' X Q) Q'       `middle.py` has both rules
    "eigh"         Q middle(Q' X) Q'

A matrix that fits a tile takes one launch. A larger one takes a launch for each product, and others to prepare factors.
They keep one array of workspace, or three padded ones if the factors are fp16 parts (`parts.py`).
"""

from typing import Literal

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import tile_position
from eigh_autotune.kernels.common.split import SCALE, split, transposed
from eigh_autotune.kernels.dense.middle import differences, middle
from eigh_autotune.kernels.dense.parts import Parts, split_factors, store_left, times_vectors
from eigh_autotune.kernels.dense.product import InParts, product
from eigh_autotune.kernels.dense.tiles import (
    TINY,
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

MIRRORED = 32  # The width of a tile in the launch that fills in X's other triangle.
WIDEST_IN_PARTS = tl.constexpr(128)  # Q's fp16 parts take half the room of TF32's, so a wide tile holds a whole matrix.
STRIP = tl.constexpr(32)  # Rows of such a tile whose divided differences are found at once.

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
    lines, Out = (W, F, Slope, Size), Out + b * n * n
    if WIDTH == WIDEST_IN_PARTS:
        if FORM == "function":  # A whole tile's fp64 lines would spill, so the differences wait in the output.
            for top in range(0, n, STRIP):
                rows = top + tl.arange(0, STRIP)[:, None]
                store_tile(Out, rows, j, n, n, differences(lines, b * n, rows, j, n))
            tl.debug_barrier()
        vectors = split(q * SCALE)
        x = times_vectors(x.T, vectors).T
        if FORM == "function":
            x = times_vectors(x, vectors)
            x = middle(x, x.T, lines, b * n, i, j, n, "mean") * load_tile(Out, i, j, n, n)
        else:
            x = middle(x, x.T, lines, b * n, i, j, n, FORM)
        x = times_vectors(times_vectors(x, transposed(vectors)).T, transposed(vectors))
    else:
        x = multiply(flip(q), x)
        if FORM != "eigh":
            x = multiply(x, q)
        if FORM != "congruence":
            x = middle(x, flip(x), lines, b * n, i, j, n, FORM)
            x = multiply(multiply(q, x), flip(q))
    if WIDTH == TINY:  # Threads that share a sum each round it in their own way, so one copy must serve both places.
        tl.store(Out + (i * n + j), x, (i <= j) & (j < n))
        tl.debug_barrier()
        tl.store(Out + (j * n + i), tl.load(Out + (i * n + j), (i < j) & (j < n)), (i < j) & (j < n))
    else:
        store_tile(Out, i, j, n, n, tl.where(i <= j, x, flip(x)))


@triton.jit(do_not_specialize=["upper", "tiles"])
def _symmetrise(
    X: tl.tensor,
    x_step: tl.tensor,
    upper: tl.tensor,
    Out: tl.tensor,
    Scales: tl.tensor,
    side: tl.tensor,
    W: tl.tensor,
    F: tl.tensor,
    Slope: tl.tensor,
    Size: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    Weights: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Mirrors a congruence's X, and for any other FORM writes the middle. An fp32 `Out` may be X itself.

    Beside a "mean" in fp16 parts, it writes the upper tiles of the divided differences to `Weights`.
    """
    follow(CHAINED)
    b, k = (tl.program_id(0) // tiles).to(tl.int64), tl.arange(0, WIDTH)
    across, down = tile_position(tl.program_id(0) % tiles)
    top, edge = down * WIDTH, across * WIDTH
    X, i, j = X + b * x_step, top + k[:, None], edge + k[None, :]
    if FORM == "congruence":
        x = load_mirrored(X, i, j, n, upper)
    else:
        x = middle(load_tile(X, i, j, n, n), load_tile(X, j, i, n, n), (W, F, Slope, Size), b * n, i, j, n, FORM)
    if Out.dtype.element_ty == tl.float32:
        tl.debug_barrier()
        store_mirrored(Out + b * n * n, i, j, n, x, down == across)
    else:
        store_left(Out, Scales, b, top, edge, side, x, WIDTH)
        if down != across:
            store_left(Out, Scales, b, edge, top, side, x.T, WIDTH)
        if FORM == "mean":
            store_tile(Weights + b * n * n, i, j, n, n, differences((W, F, Slope, Size), b * n, i, j, n))


def _four(lines: tuple[Parameter, ...]) -> list[Parameter | int]:
    return [*lines, *[0] * (4 - len(lines))]


def _symmetric(
    schedule: Schedule,
    batch: int,
    form: str,
    x: Matrices,
    out: Matrices | Parts,
    lines: tuple[Parameter, ...] = (),
    triangle: int = 0,
    weights: Matrices | None = None,
) -> None:
    scales, side, width = (out.scales, out.side, out.depth) if isinstance(out, Parts) else (0, 0, MIRRORED)
    across = triton.cdiv(side or x.rows, width)
    tiles = across * (across + 1) // 2
    arguments = (
        x.data,
        x.step,
        triangle,
        out.data,
        scales,
        side,
        *_four(lines),
        x.rows,
        tiles,
        weights.data if weights else 0,
    )
    schedule.launch(_symmetrise, batch * tiles, *arguments, FORM=form, WIDTH=width, num_warps=width // 8)


def _in_parts(
    schedule: Schedule, batch: int, form: Form, q: Matrices, x: Matrices, out: Matrices, lines: tuple[Parameter, ...]
) -> None:
    parts = InParts(schedule, batch, q.rows)
    vectors, left, between = parts.reserve(scaled=False), parts.reserve(), parts.reserve()
    split_factors(schedule, batch, q, right=vectors)
    if form == "function":
        _symmetric(schedule, batch, "mean", x, left, lines, weights=out)
        parts.product(left, vectors, between.T)
        parts.product(between, vectors, left, symmetric=True, weights=out)
    else:
        split_factors(schedule, batch, x.T, left)
        parts.product(left, vectors, out.T)
        _symmetric(schedule, batch, form, out, left, lines)
    parts.product(left, vectors.T, between.T)
    parts.product(between, vectors.T, out, symmetric=True)


def sandwich(
    schedule: Schedule,
    batch: int,
    form: Form,
    q: Matrices,
    x: Matrices,
    out: Matrices,
    lines: tuple[Parameter, ...] = (),
    upper: bool = False,
    in_parts: bool = False,
) -> None:
    """`lines` are those that the form's middle takes.

    To go `in_parts`, Q must be orthonormal, and the middle must weigh no pair of values far above either alone.
    Such entries would swamp the others of their rows, which matter if Q has blocks. The form "eigh" needs it.
    """
    n, triangle = q.rows, int(upper != x.by_columns)
    if form != "eigh" and not x.by_columns:  # Its transpose will do, and tensor cores read a second factor by columns.
        x = x.T
    if n <= (WIDEST_IN_PARTS.value if in_parts and schedule.hardware.wide_tiles else WIDEST):
        settings = whole(n) if n <= WIDEST else {"WIDTH": WIDEST_IN_PARTS.value, "num_warps": 8}
        arguments = (q.data, q.step, x.data, x.step, triangle, out.data, *_four(lines), n, batch)
        layouts = {"Q_BY_COLUMNS": q.by_columns, "X_BY_COLUMNS": x.by_columns}
        schedule.launch(_whole, programs(batch, settings["WIDTH"]), *arguments, FORM=form, **layouts, **settings)
    elif in_parts:
        _in_parts(schedule, batch, form, q, x, out, lines)
    else:
        between = Matrices.reserve(schedule, batch, n)
        steps = [(form, x, q.T)] if form == "congruence" else [("mean", x, q.T), (form, out, q)]
        for rule, source, left in steps:
            _symmetric(schedule, batch, rule, source, out, lines, triangle)
            product(schedule, batch, left, out.T, between)
            product(schedule, batch, left, between.T, out, symmetric=True)
