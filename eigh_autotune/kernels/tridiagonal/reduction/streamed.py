"""Tridiagonalisation of the rows that do not fit on the chip: two launches a row, over the matrix in memory.

`_sweep` multiplies each tile of the lower triangle by x, and `_reflect` adds up the tiles' parts and makes the
reflector (see `reflector.py`). Memory sets the pace, so a sweep only reads: the tiles lag by up to DELAY reflectors,
for which `_reflect` corrects, and then `_catch_up` applies them all in one product.

At step k, row k of `Work` is up to date. It is replaced by its reflector v, as in the reductions that take over once
the rest fits. The reflectors that the tiles lack are the `lag` rows below it, and `W` has their w.
"""

from functools import partial

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    expanded,
    from_parts,
    inner,
    is_complex,
    load,
    part_range,
    plus,
    promoted,
    real_part,
    select,
    store,
    summed,
    times,
    times_i,
    to_parts,
)
from eigh_autotune.kernels.common.numbers import by_width, magnitude, scale_pair, tile_count, tile_position, tiles
from eigh_autotune.kernels.common.split import SCALE, accumulate, split, transposed
from eigh_autotune.kernels.runtime.chain import follow, let_follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.reflector import caught_up, extend, reflector

TILE = tl.constexpr(64)
LINES = tl.constexpr(32)  # Pairs of vectors that a sweep multiplies by x: each (v, w) that the tiles lack, and (x, a).
DELAY = tl.constexpr(LINES.value - 1)
BLOCKS, FORMS = tl.constexpr(64), tl.constexpr(4096)  # Blocks' lines, and tiles' terms of x'A x, added at a time.


@triton.jit
def _tile_of(backwards: tl.tensor, first: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's matrix, the number of its tile, and that tile's block row and column. Tiles start at `first`."""
    member = tl.where(backwards, tl.num_programs(0) - 1 - tl.program_id(0), tl.maximum(tl.program_id(0) - first, 0))
    b = tl.where(backwards, tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(1))
    bi, bj = tile_position(member)
    return b.to(tl.int64), member, bi, bj


@triton.jit
def _tile(Rows: tl.tensor, i: tl.tensor, block: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """Where a block of each of the rows i lies."""
    return Rows + (i[:, None] * N * (1 + COMPLEX) + part_range(block * TILE, TILE, COMPLEX)[None, :])


@triton.jit
def _block_of(Rows: tl.tensor, mask: tl.tensor, block: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    at = Rows[:, None] + part_range(block * TILE, TILE, COMPLEX)[None, :]
    return from_parts(tl.load(at, mask[:, None], 0.0, cache_modifier=".cg"), COMPLEX)


@triton.jit
def _lacking(
    A: tl.tensor, W: tl.tensor, p: tl.tensor, k: tl.tensor, lag: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of v and of w for each reflector p < `lag` that the tiles lack."""
    return A + (k + lag - p) * N * (1 + COMPLEX), W + p * N * (1 + COMPLEX)


@triton.jit
def _both_summed(a: Number, b: Number, AXIS: tl.constexpr) -> tuple[Number, Number]:
    """In one exchange between warps. A small launch spends most of its time on those."""
    if is_complex(a):
        real, imaginary = tl.split(tl.sum(tl.join(tl.join(a[0], b[0]), tl.join(a[1], b[1])), AXIS))
        reals, imaginaries = tl.split(real), tl.split(imaginary)
        return (reals[0], imaginaries[0]), (reals[1], imaginaries[1])
    else:
        return tl.split(tl.sum(tl.join(a, b), AXIS))


@triton.jit
def _store_line(Line: tl.tensor, x: Number) -> None:
    parts = to_parts(x)
    tl.store(Line + tl.arange(0, parts.shape[0]), parts)


@triton.jit
def _multiply_lines(
    A: tl.tensor,
    W: tl.tensor,
    Dots: tl.tensor,
    Singles: tl.tensor,
    k: tl.tensor,
    lag: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 + COMPLEX
    block, q = tl.program_id(0), tl.arange(0, 2 * LINES)
    j, p, is_own = block * TILE + tl.arange(0, TILE), q // 2, q // 2 == DELAY
    Vs, Ws = _lacking(A, W, p, k, lag, N, COMPLEX)
    Rows = tl.where(is_own, A + (k - q % 2) * N * PARTS, tl.where(q % 2 == 0, Vs, Ws))
    lines, x = _block_of(Rows, is_own | (p < lag), block, COMPLEX), load(A + (k * N + j) * PARTS, j < k - 1, COMPLEX)
    _store_line(Dots + block * 2 * LINES * PARTS, summed(times(conjugate(lines), expanded(x, 0)), 1))
    if block == 0:  # Copies of alpha and of a's diagonal entry, which one program of `_reflect` overwrites.
        both = tl.arange(0, 2)
        _store_line(Singles, load(A + ((k - both) * N + k - 1) * PARTS, both < 2, COMPLEX))


@triton.jit(do_not_specialize=["k", "lag"])
def _sweep(
    Work: tl.tensor,
    W: tl.tensor,
    Parts: tl.tensor,
    Dots: tl.tensor,
    Forms: tl.tensor,
    Singles: tl.tensor,
    k: tl.tensor,
    lag: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """A tile's parts of A x and x'A x. The first programs each take a block of the LINES' products instead.

    `_reflect` writes no row above k, so the first tiles are read while it is still at work.
    """
    if lag == 0:
        follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    # Going back and forth starts each sweep on the tiles that the last one left in the cache.
    b, member, bi, bj = _tile_of(k % 2 == 1, tl.cdiv(k, TILE))
    A, W, blocks = Work + b * N * N * PARTS, W + b * LINES * N * PARTS, N // TILE
    if tl.program_id(0) < tl.cdiv(k, TILE):
        follow(CHAINED)
        let_follow(CHAINED)
        _multiply_lines(A, W, Dots + b * blocks * 2 * LINES * PARTS, Singles + 2 * b * PARTS, k, lag, N, COMPLEX)
    else:
        i, j = bi * TILE + tl.arange(0, TILE), bj * TILE + tl.arange(0, TILE)
        m = from_parts(tl.load(_tile(A, i, bj, N, COMPLEX), (i < k)[:, None], 0.0, cache_modifier=".cg"), COMPLEX)
        follow(CHAINED)
        let_follow(CHAINED)
        xi, xj = load(A + (k * N + i) * PARTS, i < k - 1, COMPLEX), load(A + (k * N + j) * PARTS, j < k - 1, COMPLEX)
        down, Parts = summed(times(m, expanded(xi, 1)), 0), Parts + b * blocks * N * PARTS
        _store_line(Parts + (bi * N + bj * TILE) * PARTS, down)
        tl.store(Forms + b * blocks * blocks + member, tl.sum(inner(down, xj)) * tl.where(bi == bj, 1.0, 2.0))
        if bi != bj:
            _store_line(Parts + (bj * N + bi * TILE) * PARTS, summed(times(conjugate(m), expanded(xj, 0)), 1))


@triton.jit
def _lines(Lines: tl.tensor, block: tl.tensor, blocks: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A line of SIZE words from each block."""
    return tl.load(Lines + (block[:, None] * stride + tl.arange(0, SIZE)[None, :]), (block < blocks)[:, None], 0.0)


@triton.jit
def _in_pairs(x: Number) -> tuple[Number, Number]:
    """The entries at even places, and those at odd ones."""
    if is_complex(x):
        real, imaginary = _in_pairs(x[0]), _in_pairs(x[1])
        return (real[0], imaginary[0]), (real[1], imaginary[1])
    else:
        return from_parts(x, True)


@triton.jit(do_not_specialize=["k", "lag"])
def _reflect(
    Work: tl.tensor,
    W: tl.tensor,
    Parts: tl.tensor,
    Dots: tl.tensor,
    Forms: tl.tensor,
    Singles: tl.tensor,
    D: tl.tensor,
    E: tl.tensor,
    k: tl.tensor,
    lag: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One block of v, w and the next row. Every program finds the scalars for itself.

    The earlier reflectors are read while `_sweep` is still at work, since that has waited for them.
    """
    PARTS: tl.constexpr = 1 + COMPLEX
    b, block, blocks, room = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0), N // TILE
    A, W, Parts = Work + b * N * N * PARTS, W + b * LINES * N * PARTS, Parts + (b * room * N + block * TILE) * PARTS
    Dots, Forms, Singles = Dots + b * room * 2 * LINES * PARTS, Forms + b * room * room, Singles + 2 * b * PARTS
    i, p = block * TILE + tl.arange(0, TILE), tl.arange(0, LINES)

    Vs, Ws = _lacking(A, W, p, k, lag, N, COMPLEX)
    vs, ws = _block_of(Vs, p < lag, block, COMPLEX), _block_of(Ws, p < lag, block, COMPLEX)
    follow(CHAINED)
    let_follow(CHAINED)
    Row, Above = A + (k * N + i) * PARTS, A + ((k - 1) * N + i) * PARTS
    x, a = load(Row, i < k - 1, COMPLEX), load(Above, i < k, COMPLEX)
    alpha, corner = load(Singles, k > 0, COMPLEX), tl.load(Singles + PARTS)
    v_alpha, w_alpha = load(Vs + (k - 1) * PARTS, p < lag, COMPLEX), load(Ws + (k - 1) * PARTS, p < lag, COMPLEX)

    # One loop, so that all its loads wait together.
    real: tl.constexpr = Work.dtype.element_ty
    sums, xax, count = tl.zeros([TILE * PARTS, 2], real), tl.zeros([], real), tile_count(blocks)
    for turn in tl.range(tl.maximum(tl.cdiv(blocks, BLOCKS), tl.cdiv(count, FORMS)), num_stages=1, disable_licm=True):
        some, members = tl.arange(0, BLOCKS) + turn * BLOCKS, tl.arange(0, FORMS) + turn * FORMS
        ys = _lines(Parts, some, blocks, N * PARTS, TILE * PARTS)
        dots = _lines(Dots, some, blocks, 2 * LINES * PARTS, 2 * LINES * PARTS)
        forms = tl.load(Forms + members, members < count, 0.0)
        sums, xax = sums + tl.sum(tl.join(ys, dots), 0), xax + tl.sum(forms)
    y, products = tl.split(sums)
    vx, wx = _in_pairs(from_parts(products, COMPLEX))

    nothing = promoted(tl.zeros([], real), COMPLEX)
    ax, more = caught_up(select(p == DELAY, wx, 0.0), nothing, v_alpha, w_alpha, (vx, wx, v_alpha, w_alpha))
    ax, more_corner = _both_summed(ax, more, 0)
    xx, more_xax = _both_summed(tl.where(p == DELAY, real_part(vx), 0.0), tl.where(p < lag, inner(vx, wx), 0.0), 0)
    beta, step = reflector(alpha, xx, xax + 2 * more_xax, ax, corner + real_part(more_corner))

    lags = expanded(vx, 1), expanded(wx, 1), expanded(v_alpha, 1), expanded(w_alpha, 1)
    more_y, more_a = caught_up(nothing, nothing, vs, ws, lags)
    more_y, more_a = _both_summed(more_y, more_a, 0)
    v, w, row = extend(step, x, plus(from_parts(y, COMPLEX), more_y), plus(a, more_a), i == k - 1)
    store(Row, v, i < k)
    store(Above, row, i < k)
    store(W + (lag * N + i) * PARTS, select(i < k, w, 0.0), None)
    tl.store(D + b * N + i, real_part(row), i == k - 1)
    store(E + (b * N + i) * PARTS, beta, i == k - 1)


@triton.jit
def _live(Rows: tl.tensor, mask: tl.tensor, k: tl.tensor, block: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """A block of each row, with zeros from entry k on, where a large entry would spoil the scale."""
    part = part_range(block * TILE, TILE, COMPLEX)[None, :]
    return tl.where(part < k * (1 + COMPLEX), tl.load(Rows + part, mask, 0.0), 0.0)


@triton.jit
def _in_range(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x as an operand of `split.py`, and the scale that undoes that. fp64 has the range already."""
    if x.dtype == tl.float64:
        return x, tl.full([], 1, x.dtype)
    else:
        down, up = scale_pair(tl.max(magnitude(x)))
        return x * down * SCALE, up * (1.0 / SCALE)


@triton.jit
def _add_outer(left: Number, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the sum over the rows of conjugate(left[i]) right[j]. `right` and `total` are as memory holds them."""
    if is_complex(left):
        turned = to_parts(times_i(from_parts(right, True)))
        return _add_outer(left[1] * -1.0, turned, _add_outer(left[0], right, total))
    else:
        return accumulate(transposed(split(left)), split(right), total)


@triton.jit(do_not_specialize=["k", "lag", "is_last"])
def _catch_up(
    Work: tl.tensor,
    W: tl.tensor,
    k: tl.tensor,
    lag: tl.tensor,
    is_last: tl.tensor,
    N: tl.tensor,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, _, bi, bj = _tile_of(k % 2 == 0, 0)
    A, W = Work + b * N * N * (1 + COMPLEX), W + b * LINES * N * (1 + COMPLEX)
    i, j = bi * TILE + tl.arange(0, TILE), bj * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE * (1 + COMPLEX)], Work.dtype.element_ty)
    DEPTH: tl.constexpr = by_width(total.dtype, 32, 16)
    for first in tl.range(0, 2 * LINES, DEPTH, num_stages=2):  # v' w, and then w' v.
        p, is_v = (first + tl.arange(0, DEPTH)) % LINES, first + tl.arange(0, DEPTH) < LINES
        Vs, Ws = _lacking(A, W, p, k, lag, N, COMPLEX)
        Left, Right = tl.where(is_v, Vs, Ws)[:, None], tl.where(is_v, Ws, Vs)[:, None]
        left, left_scale = _in_range(_live(Left, (p < lag)[:, None], k, bi, COMPLEX))
        right, right_scale = _in_range(_live(Right, (p < lag)[:, None], k, bj, COMPLEX))
        if total.dtype == tl.float64:
            total = _add_outer(from_parts(left, COMPLEX), right, total)
        else:
            total += _add_outer(from_parts(left, COMPLEX), right, tl.zeros_like(total)) * (left_scale * right_scale)
    Tile = _tile(A, i, bj, N, COMPLEX)
    m = tl.load(Tile) + total
    tl.store(Tile, m, (i < k)[:, None])
    if (is_last != 0) & (bi ^ bj == 1):  # The next reduction's diagonal tiles are twice as wide, and whole.
        store(A + (j[None, :] * N + i[:, None]) * (1 + COMPLEX), conjugate(from_parts(m, COMPLEX)), None)


def reduce_streamed(schedule: Schedule, batch: Batch, stop: int) -> None:
    """Eliminates rows n - 1 to `stop` + 1."""
    top, size, padded, room = batch.n - 1, batch.size, batch.padded, batch.padded // TILE.value
    if top <= stop:
        return
    w, parts = (schedule.reserve(schedule.storage, size, rows, padded) for rows in (LINES.value, room))
    dots, singles = (schedule.reserve(schedule.storage, size, entries) for entries in (room * 2 * LINES.value, 2))
    shared = (batch.work, w, parts, dots, schedule.reserve(schedule.real, size, room, room), singles)
    launch, width = partial(schedule.launch, COMPLEX=schedule.complex), schedule.storage.itemsize
    # Two programs fit a processor: a sweep's, or one of each.
    sweeping = {"num_warps": 8, "maxnreg": 128} if width == 16 else {"num_warps": 4}
    reflecting = {"num_warps": 8, "maxnreg": 128 if width == 4 else None}
    lag = 0
    for k in range(top, stop - 1, -1):
        blocks = triton.cdiv(k, TILE.value)
        if k and (k == stop or lag == DELAY.value):
            warps = schedule.product_warps(4 << schedule.complex)
            launch(_catch_up, (tiles(blocks), size), batch.work, w, k, lag, int(k == stop), padded, num_warps=warps)
            lag = 0
        if k > stop:
            launch(_sweep, (blocks + tiles(blocks), size), *shared, k, lag, padded, **sweeping)
            launch(_reflect, (blocks, size), *shared, batch.diagonal, batch.betas, k, lag, padded, **reflecting)
            lag += 1
