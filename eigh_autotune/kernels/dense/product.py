"""C = A diag(f) B for a batch, a tile of C to a program.

A symmetric C is computed in its upper triangle alone, and a triangular factor's zeros are skipped.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import tile_position
from eigh_autotune.kernels.dense.tiles import (
    WIDEST,
    Matrices,
    as_column,
    as_row,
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

DEPTH = 32  # Terms that the tensor cores sum by themselves.
WIDE = {"WIDTH": 128, "PARTS": 2, "DEPTH": 32, "num_warps": 4, "num_stages": 4}
ALWAYS_WIDE = 256  # Above this size, wide tiles repay their padding.


@triton.jit(do_not_specialize=["batch", "tiles"])
def _product(
    A: tl.tensor,
    a_step: tl.tensor,
    B: tl.tensor,
    b_step: tl.tensor,
    C: tl.tensor,
    F: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
    batch: tl.tensor,
    tiles: tl.tensor,
    A_BY_COLUMNS: tl.constexpr,
    B_BY_COLUMNS: tl.constexpr,
    A_LOWER: tl.constexpr,
    B_LOWER: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WEIGHTED: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One of the PARTS, side by side, of a square tile."""
    follow(CHAINED)
    square, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    b, i, _ = place(square // tiles, batch, WIDTH)
    b, member = b.to(tl.int64), square % tiles
    if SYMMETRIC:
        across, down = tile_position(member)
    else:
        down, across = member // tl.cdiv(columns, WIDTH), member % tl.cdiv(columns, WIDTH)
    edge = across * WIDTH + part * (WIDTH // PARTS)
    i, j = down * WIDTH + i, as_row(edge + tl.arange(0, WIDTH // PARTS), b)
    A, B = A + b * a_step, B + b * b_step
    total = tl.zeros((b + i + j).shape, tl.float32)
    end = tl.minimum(terms, (down + 1) * WIDTH) if A_LOWER else terms
    for first in range(edge if B_LOWER else 0, end, DEPTH):
        k = first + tl.arange(0, DEPTH)
        left = load_tile(A, i, as_row(k, b), rows, terms, A_BY_COLUMNS)
        if WEIGHTED:
            left *= tl.load(F + b * terms + as_row(k, b), as_row(k, b) < terms, 0.0)
        total += multiply(left, load_tile(B, as_column(k, b), j, terms, columns, B_BY_COLUMNS))
    if SYMMETRIC:
        store_mirrored(C + b * rows * columns, i, j, rows, total, down == across)
    else:
        store_tile(C + b * rows * columns, i, j, rows, columns, total)


def _tiling(schedule: Schedule, c: Matrices) -> dict[str, int]:
    longer, shorter = max(c.rows, c.columns), min(c.rows, c.columns)
    fills_wide_tiles = longer > ALWAYS_WIDE or -longer % (2 * WIDEST) < WIDEST
    if shorter > WIDEST and fills_wide_tiles and schedule.hardware.wide_tiles:
        return WIDE
    tiling = whole(min(longer, WIDEST))
    stages = schedule.hardware.stages() if tiling["WIDTH"] == WIDEST else 1
    return tiling | {"PARTS": 1, "DEPTH": min(tiling["WIDTH"], DEPTH), "num_stages": stages}


def product(
    schedule: Schedule,
    batch: int,
    a: Matrices,
    b: Matrices,
    c: Matrices,
    symmetric: bool = False,
    f: Parameter | None = None,
) -> None:
    """`c` is stored by rows."""
    tiling = _tiling(schedule, c)
    width = tiling["WIDTH"]
    down, across = triton.cdiv(c.rows, width), triton.cdiv(c.columns, width)
    tiles = down * (down + 1) // 2 if symmetric else down * across
    schedule.launch(
        _product,
        programs(batch, width) * tiles * tiling["PARTS"],
        *(a.data, a.step, b.data, b.step, c.data, f or 0),
        *(c.rows, c.columns, a.columns, batch, tiles),
        A_BY_COLUMNS=a.by_columns,
        B_BY_COLUMNS=b.by_columns,
        A_LOWER=a.triangle == "lower",
        B_LOWER=b.triangle == "lower",
        SYMMETRIC=symmetric,
        WEIGHTED=f is not None,
        **tiling,
    )
