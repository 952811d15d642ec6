"""Applies a panel's reflectors to both sides of the rows below it, on tensor cores.

With the reflectors as the columns of V, and T the inverse of the unit lower triangle of V'V, that is A + V W' + W V',
where W = V T'(V'A V) T / 2 - A V T. `Pairs` holds V and then W, split (`split.py`) and `embedded`, with `length` rows
each. Only the lower triangle of A is kept, and the whole of each tile on its diagonal.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import conjugate, from_parts, part_range, to_parts, transpose
from eigh_autotune.kernels.common.numbers import by_width, magnitude, scale_pair, tile_position
from eigh_autotune.kernels.common.split import (
    SCALE,
    accumulate,
    add_product,
    load_split,
    product,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.common.triangle import invert
from eigh_autotune.kernels.runtime.chain import follow, let_follow
from eigh_autotune.kernels.tridiagonal.conditioning import SLACK
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH, embedded

# Entries are at most the norm, and so need none of the headroom of products. Without this, equal entries that are
# far below the norm would all lose the same bits to fp16's underflow, and n of them would move an eigenvalue.
BOOST = tl.constexpr(32.0)


@triton.jit
def _gain(Norm: tl.tensor, Largest: tl.tensor, b: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A factor that brings the matrix's norm in range for `split.py`, and its inverse. fp64 has the range already."""
    if Norm.dtype.element_ty == tl.float64:
        return 1.0, 1.0
    else:
        # The input's norm may have overflowed, or be that of a decoupled row.
        norm = tl.minimum(tl.load(Norm + b) * scale_pair(tl.load(Largest + b))[0], N * 2.0 ** (SLACK + 1))
        down, up = scale_pair(magnitude(tl.maximum(norm, 1.0)))
        return down * (SCALE / 8), up * (8 / SCALE)


@triton.jit
def _mirrored(tile: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    return to_parts(conjugate(transpose(from_parts(tile, COMPLEX))))


@triton.jit
def gather(
    Work: tl.tensor,
    Pairs: tl.tensor,
    top: tl.tensor,
    length: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """WIDTH rows of V, from the panel that starts at row `top`."""
    follow(CHAINED)
    let_follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    SIZE: tl.constexpr = WIDTH // PARTS
    b, i, q = tl.program_id(1).to(tl.int64), tl.arange(0, SIZE)[:, None], tl.arange(0, WIDTH)
    Panel, parts = Work + (b * N + top) * N * PARTS, tl.program_id(0) * WIDTH + q
    rows = tl.load(Panel + (i * N * PARTS + parts[None, :]), parts[None, :] < top * PARTS, 0.0)
    v = _mirrored(tl.where(parts[None, :] < (top - SIZE + i + 1) * PARTS, rows * SCALE, 0.0), COMPLEX)
    store_split(row_start(Pairs, 2 * b * length, WIDTH), parts, q, WIDTH, split(embedded(v, COMPLEX)), None)


@triton.jit
def multiply(
    Work: tl.tensor,
    Pairs: tl.tensor,
    Shares: tl.tensor,
    Forms: tl.tensor,
    Norm: tl.tensor,
    Largest: tl.tensor,
    top: tl.tensor,
    span: tl.tensor,
    length: tl.tensor,
    N: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """What a span of columns adds to a block of A V, and to V'A V."""
    follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    boost: tl.constexpr = by_width(Work.dtype.element_ty, BOOST, 1.0)
    b, blocks = tl.program_id(1).to(tl.int64), tl.cdiv(top, ROWS)
    A, V = Work + b * N * N * PARTS, row_start(Pairs, 2 * b * length, WIDTH)
    gain = _gain(Norm, Largest, b, N)[0] * boost
    start, begin = tl.program_id(0) % blocks * ROWS, tl.program_id(0) // blocks * span
    i, q, end = start + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH), tl.minimum(begin + span, top)
    total = tl.zeros([ROWS, WIDTH], Work.dtype.element_ty)
    for first in range(begin, tl.minimum(end, start + ROWS), STEP):
        parts = part_range(first, STEP, COMPLEX)
        m = tl.load(A + (tl.minimum(i, top - 1) * N * PARTS + parts[None, :]))
        total = add_product(split(m * gain), load_split(V, parts, q, WIDTH), total)
    for first in range(tl.maximum(begin, start + ROWS), end, STEP):
        mirror = tl.load(
            A + ((first + tl.arange(0, STEP))[:, None] * N * PARTS + part_range(start, ROWS, COMPLEX)[None, :])
        )
        total = add_product(
            split(_mirrored(mirror, COMPLEX) * gain), load_split(V, part_range(first, STEP, COMPLEX), q, WIDTH), total
        )
    let_follow(CHAINED)
    y = embedded(tl.where(i < top, total * (1.0 / (SCALE * boost)), 0.0), COMPLEX)
    own = b * tl.num_programs(0) + tl.program_id(0)
    tl.store(Shares + own * ROWS * PARTS * WIDTH + (tl.arange(0, ROWS * PARTS)[:, None] * WIDTH + q[None, :]), y)
    form = product(transposed(load_split(V, part_range(start, ROWS, COMPLEX), q, WIDTH)), split(y))
    tl.store(Forms + own * WIDTH * WIDTH + (q[:, None] * WIDTH + q[None, :]), form)


@triton.jit(do_not_specialize=["count"])
def add_forms(
    Forms: tl.tensor,
    Gram: tl.tensor,
    Small: tl.tensor,
    count: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """A row of V'A V. One more program makes T, and stores it after those rows."""
    follow(CHAINED)
    let_follow(CHAINED)
    b, row, q = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.arange(0, WIDTH)
    Small += (2 * b * WIDTH + row) * WIDTH
    if row < WIDTH:
        total = tl.zeros([WIDTH, WIDTH], Forms.dtype.element_ty)
        for first in range(0, count, WIDTH):
            some = first + q[:, None]
            total += tl.load(Forms + ((b * count + some) * WIDTH + row) * WIDTH + q[None, :], some < count, 0.0)
        tl.store(Small + q, tl.sum(total, 0))
    else:
        ROWS: tl.constexpr = WIDTH // (1 + COMPLEX)
        gram = embedded(tl.load(Gram + (b * ROWS + tl.arange(0, ROWS)[:, None]) * WIDTH + q[None, :]), COMPLEX)
        tl.store(Small + (q[:, None] * WIDTH + q[None, :]), invert(gram * SCALE, False))


@triton.jit(do_not_specialize=["shares"])
def combine(
    Pairs: tl.tensor,
    Shares: tl.tensor,
    Small: tl.tensor,
    shares: tl.tensor,
    length: tl.tensor,
    CHAINED: tl.constexpr = False,
) -> None:
    """WIDTH rows of W."""
    follow(CHAINED)
    let_follow(CHAINED)
    b, q = tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    V, rows, square = (
        row_start(Pairs, 2 * b * length, WIDTH),
        tl.program_id(0) * WIDTH + q,
        q[:, None] * WIDTH + q[None, :],
    )
    Small += 2 * b * WIDTH * WIDTH
    y = tl.zeros([WIDTH, WIDTH], Shares.dtype.element_ty)
    for share in range(shares):
        y += tl.load(Shares + ((b * shares + share) * tl.num_programs(0) + tl.program_id(0)) * WIDTH * WIDTH + square)
    inverse = split(tl.load(Small + WIDTH * WIDTH + square))
    weights = split(product(load_split(V, rows, q, WIDTH), transposed(inverse)))
    w = product(split(0.5 * product(weights, split(tl.load(Small + square))) - y), inverse)
    store_split(V, length + rows, q, WIDTH, split(w), None)


@triton.jit
def update(
    Work: tl.tensor,
    Pairs: tl.tensor,
    Norm: tl.tensor,
    Largest: tl.tensor,
    top: tl.tensor,
    length: tl.tensor,
    N: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """A piece of a tile."""
    follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    COLUMNS: tl.constexpr = 2 * DEPTH
    PIECES: tl.constexpr = ROWS * PARTS // COLUMNS
    b, piece = tl.program_id(1).to(tl.int64), tl.num_programs(0) - 1 - tl.program_id(0)
    bi, bj = tile_position(piece // PIECES)
    i, parts = bi * ROWS + tl.arange(0, ROWS), (bj * PIECES + piece % PIECES) * COLUMNS + tl.arange(0, COLUMNS)
    V, total = row_start(Pairs, 2 * b * length, WIDTH), tl.zeros([ROWS, COLUMNS], Work.dtype.element_ty)
    for step in range(2 * WIDTH // DEPTH):  # V W' and W V' in turns.
        q, left = step // 2 * DEPTH + tl.arange(0, DEPTH), step % 2 * length
        right = transposed(load_split(V, length - left + parts, q, WIDTH))
        total = accumulate(load_split(V, left + i * PARTS, q, WIDTH), right, total)
    Tile = Work + b * N * N * PARTS + (i[:, None] * N * PARTS + parts[None, :])
    inside = (i < top)[:, None] & (parts < top * PARTS)[None, :]
    tl.store(Tile, tl.load(Tile, inside) + total * (_gain(Norm, Largest, b, N)[1] * (1.0 / SCALE)), inside)
