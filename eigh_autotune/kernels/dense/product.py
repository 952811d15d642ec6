"""C = A diag(f) B for a batch, a tile of C to a program.

A symmetric C is computed in its upper triangle alone, and a triangular factor's zeros are skipped. Factors are
fp32 matrices, multiplied in TF32 parts, or else the fp16 parts of `parts.py`.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import tile_position
from eigh_autotune.kernels.common.split import accumulate
from eigh_autotune.kernels.dense.parts import Parts, load_parts, scales_of, split_factors, store_left
from eigh_autotune.kernels.dense.tiles import (
    WIDEST,
    Matrices,
    as_column,
    as_row,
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

DEPTH = 32  # Terms that the tensor cores sum by themselves.
WIDE = {"WIDTH": 128, "PARTS": 2, "DEPTH": 32, "num_warps": 4, "num_stages": 4}
ALWAYS_WIDE = 256  # Above this size, wide tiles repay their padding.
WIDE_IN_PARTS = {"WIDTH": 128, "PARTS": 1, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
NARROW_IN_PARTS = {"WIDTH": 64, "PARTS": 1, "DEPTH": 64, "num_warps": 4}
ASSEMBLED_IN_PARTS = 256  # Above this size, fp16 parts repay the pass over memory that makes them.


@triton.jit
def _weights(At: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor, on_diagonal: tl.tensor) -> tl.tensor:
    """A tile of the symmetric matrix whose upper triangle is given."""
    return load_mirrored(At, i, j, n, 1) if on_diagonal else load_tile(At, i, j, n, n)


@triton.jit(do_not_specialize=["batch", "tiles"])
def _product(
    A: tl.tensor,
    a_step: tl.tensor,
    B: tl.tensor,
    b_step: tl.tensor,
    C: tl.tensor,
    F: tl.tensor,
    Scales: tl.tensor,
    Weights: tl.tensor,
    side: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    terms: tl.tensor,
    batch: tl.tensor,
    tiles: tl.tensor,
    A_BY_COLUMNS: tl.constexpr,
    B_BY_COLUMNS: tl.constexpr,
    C_BY_COLUMNS: tl.constexpr,
    A_LOWER: tl.constexpr,
    B_LOWER: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WEIGHTED: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One of the PARTS, side by side, of a square tile. In fp16, F holds the scales of A, and Scales those of C."""
    follow(CHAINED)
    square, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    b, i, _ = place(square // tiles, batch, WIDTH)
    b, member = b.to(tl.int64), square % tiles
    if SYMMETRIC:
        across, down = tile_position(member)
    else:
        down, across = member // tl.cdiv(columns, WIDTH), member % tl.cdiv(columns, WIDTH)
    top, edge = down * WIDTH, across * WIDTH + part * (WIDTH // PARTS)
    i, j = top + i, as_row(edge + tl.arange(0, WIDTH // PARTS), b)
    A, B = A + b * a_step, B + b * b_step
    total = tl.zeros((b + i + j).shape, tl.float32)
    end = tl.minimum(terms, top + WIDTH) if A_LOWER else terms
    for first in range(edge if B_LOWER else 0, end, DEPTH):
        if A.dtype.element_ty == tl.float16:
            scale = tl.load(scales_of(F, b, first, side, DEPTH) + i)
            left = load_parts(A, b, top, first, side, WIDTH, DEPTH)
            right = load_parts(B, b, first, edge, side, DEPTH, WIDTH // PARTS, B_BY_COLUMNS)
            total += accumulate(left, right, tl.zeros_like(total)) * scale
        else:
            k = first + tl.arange(0, DEPTH)
            left = load_tile(A, i, as_row(k, b), rows, terms, A_BY_COLUMNS)
            if WEIGHTED:
                left *= tl.load(F + b * terms + as_row(k, b), as_row(k, b) < terms, 0.0)
            total += multiply(left, load_tile(B, as_column(k, b), j, terms, columns, B_BY_COLUMNS))
    if C.dtype.element_ty == tl.float16:
        if SYMMETRIC:
            total *= _weights(Weights + b * rows * rows, i, j, rows, down == across)
            if down != across:
                store_left(C, Scales, b, top, edge, side, total, DEPTH)
        store_left(C, Scales, b, edge, top, side, total.T, DEPTH)
    elif SYMMETRIC:
        store_mirrored(C + b * rows * columns, i, j, rows, total, down == across)
    elif C_BY_COLUMNS:
        store_tile(C + b * rows * columns, j, i, columns, rows, total)
    else:
        store_tile(C + b * rows * columns, i, j, rows, columns, total)


def _takes_wide_tiles(schedule: Schedule, rows: int, columns: int) -> bool:
    longer, shorter = max(rows, columns), min(rows, columns)
    fills_them = longer > ALWAYS_WIDE or -longer % (2 * WIDEST) < WIDEST
    return shorter > WIDEST and fills_them and schedule.hardware.wide_tiles


def _tiling(schedule: Schedule, c: Matrices) -> dict[str, int]:
    if _takes_wide_tiles(schedule, c.rows, c.columns):
        return WIDE
    tiling = whole(min(max(c.rows, c.columns), WIDEST))
    stages = schedule.hardware.stages() if tiling["WIDTH"] == WIDEST else 1
    return tiling | {"PARTS": 1, "DEPTH": min(tiling["WIDTH"], DEPTH), "num_stages": stages}


def _grid(batch: int, rows: int, columns: int, symmetric: bool, tiling: dict[str, int]) -> tuple[int, int]:
    """The programs, and the tiles of one matrix."""
    down, across = triton.cdiv(rows, tiling["WIDTH"]), triton.cdiv(columns, tiling["WIDTH"])
    tiles = down * (down + 1) // 2 if symmetric else down * across
    return programs(batch, tiling["WIDTH"]) * tiles * tiling["PARTS"], tiles


def product(
    schedule: Schedule,
    batch: int,
    a: Matrices,
    b: Matrices,
    c: Matrices,
    symmetric: bool = False,
    f: Parameter | None = None,
) -> None:
    tiling = _tiling(schedule, c)
    grid, tiles = _grid(batch, c.rows, c.columns, symmetric, tiling)
    schedule.launch(
        _product,
        grid,
        *(a.data, a.step, b.data, b.step, c.data, f or 0, 0, 0, 0),
        *(c.rows, c.columns, a.columns, batch, tiles),
        A_BY_COLUMNS=a.by_columns,
        B_BY_COLUMNS=b.by_columns,
        C_BY_COLUMNS=c.by_columns,
        A_LOWER=a.triangle == "lower",
        B_LOWER=b.triangle == "lower",
        SYMMETRIC=symmetric,
        WEIGHTED=f is not None,
        **tiling,
    )


class InParts:
    """Products of n x n matrices in fp16 parts."""

    def __init__(self, schedule: Schedule, batch: int, n: int) -> None:
        self.schedule, self.batch, self.n = schedule, batch, n
        narrow = NARROW_IN_PARTS | {"num_stages": schedule.hardware.stages()}
        self.tiling = WIDE_IN_PARTS if _takes_wide_tiles(schedule, n, n) else narrow

    def reserve(self, scaled: bool = True) -> Parts:
        return Parts.reserve(self.schedule, self.batch, self.n, self.tiling, scaled)

    def product(
        self, a: Parts, b: Parts, c: Matrices | Parts, symmetric: bool = False, weights: Matrices | None = None
    ) -> None:
        """`a` is stored by rows. Parts `c` are stored by columns, so that the transpose can be the next `a`.

        Symmetric parts are multiplied, entry by entry, by the `weights` of their upper triangle.
        """
        grid, tiles = _grid(self.batch, self.n, self.n, symmetric, self.tiling)
        self.schedule.launch(
            _product,
            grid,
            *(a.data, 0, b.data, 0, c.data, a.scales, c.scales if isinstance(c, Parts) else 0),
            *(weights.data if weights else 0, a.side),
            *(self.n, self.n, self.n, self.batch, tiles),
            B_BY_COLUMNS=b.by_columns,
            C_BY_COLUMNS=c.by_columns,
            SYMMETRIC=symmetric,
            **dict.fromkeys(("A_BY_COLUMNS", "A_LOWER", "B_LOWER", "WEIGHTED"), False),
            **self.tiling,
        )


def assemble(schedule: Schedule, batch: int, q: Matrices, f: Parameter, out: Matrices) -> None:
    """Q diag(f) Q', for orthonormal Q."""
    if q.rows == q.columns > ASSEMBLED_IN_PARTS:
        parts = InParts(schedule, batch, q.rows)
        weighted, vectors = parts.reserve(), parts.reserve(scaled=False)
        split_factors(schedule, batch, q, weighted, vectors, f)
        parts.product(weighted, vectors.T, out, symmetric=True)
    else:
        product(schedule, batch, q, q.T, out, symmetric=True, f=f)
