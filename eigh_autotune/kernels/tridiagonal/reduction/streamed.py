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
from eigh_autotune.kernels.common.numbers import by_width, magnitude, scale_pair, tile_position
from eigh_autotune.kernels.common.split import SCALE, accumulate, split, transposed
from eigh_autotune.kernels.runtime.chain import follow, let_follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.reflector import caught_up, extend, reflector

TILE = tl.constexpr(64)
DELAY = tl.constexpr(32)
BLOCKS, FORMS = tl.constexpr(64), tl.constexpr(4096)  # Blocks' lines, and tiles' terms of x'A x, added at a time.


@triton.jit
def _tile_of(backwards: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's matrix, the number of its tile, and that tile's block row and column."""
    member = tl.where(backwards, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
    b = tl.where(backwards, tl.num_programs(1) - 1 - tl.program_id(1), tl.program_id(1))
    bi, bj = tile_position(member)
    return b.to(tl.int64), member, bi, bj


@triton.jit
def _tile(Rows: tl.tensor, i: tl.tensor, block: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """Where a block of each of the rows i lies."""
    return Rows + (i[:, None] * N * (1 + COMPLEX) + part_range(block * TILE, TILE, COMPLEX)[None, :])


@triton.jit
def _lacking(
    A: tl.tensor, W: tl.tensor, k: tl.tensor, lag: tl.tensor, block: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr
) -> tuple[Number, Number]:
    """A block of each v and w that the tiles lack, as rows. Entries from k on mean nothing, and are finite."""
    p = tl.arange(0, DELAY)
    v = tl.load(_tile(A, k + lag - p, block, N, COMPLEX), (p < lag)[:, None], 0.0)
    return from_parts(v, COMPLEX), from_parts(tl.load(_tile(W, p, block, N, COMPLEX), (p < lag)[:, None], 0.0), COMPLEX)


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
    """A tile's parts of A x and x'A x. One on the diagonal adds its block's of x'x, and of each v'x and w'x.

    `_reflect` writes no row above k, so the first tiles are read while it is still at work.
    """
    if lag == 0:
        follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    # Going back and forth starts each sweep on the tiles that the last one left in the cache.
    b, member, bi, bj = _tile_of(k % 2 == 1)
    A, blocks = Work + b * N * N * PARTS, N // TILE
    i, j = bi * TILE + tl.arange(0, TILE), bj * TILE + tl.arange(0, TILE)
    m = from_parts(tl.load(_tile(A, i, bj, N, COMPLEX), (i < k)[:, None], 0.0, cache_modifier=".cg"), COMPLEX)
    follow(CHAINED)
    let_follow(CHAINED)
    xi, xj = load(A + (k * N + i) * PARTS, i < k - 1, COMPLEX), load(A + (k * N + j) * PARTS, j < k - 1, COMPLEX)
    down = summed(times(m, expanded(xi, 1)), 0)
    Parts, Forms = Parts + b * blocks * N * PARTS, Forms + b * blocks * (blocks + 1)
    store(Parts + (bi * N + j) * PARTS, down, None)
    tl.store(Forms + blocks + member, tl.sum(inner(down, xj)) * tl.where(bi == bj, 1.0, 2.0))
    if bi != bj:
        store(Parts + (bj * N + i) * PARTS, summed(times(conjugate(m), expanded(xj, 0)), 1), None)
    else:
        v, w = _lacking(A, W + b * DELAY * N * PARTS, k, lag, bj, N, COMPLEX)
        Own = Dots + ((b * blocks + bj) * 2 * DELAY + tl.arange(0, DELAY)) * PARTS
        store(Own, summed(times(conjugate(v), expanded(xj, 0)), 1), None)
        store(Own + DELAY * PARTS, summed(times(conjugate(w), expanded(xj, 0)), 1), None)
        tl.store(Forms + bj, tl.sum(inner(xj, xj)))
        if member == 0:  # Copies of alpha and of a's diagonal entry, which one program of `_reflect` overwrites.
            both = tl.arange(0, 2)
            entries = load(A + ((k - both) * N + k - 1) * PARTS, both < 2, COMPLEX)
            store(Singles + (2 * b + both) * PARTS, entries, None)


@triton.jit
def _lines(Lines: tl.tensor, block: tl.tensor, blocks: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A line of SIZE words from each block."""
    return tl.load(Lines + (block[:, None] * stride + tl.arange(0, SIZE)[None, :]), (block < blocks)[:, None], 0.0)


@triton.jit
def _entries(row: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    return summed(from_parts(row, COMPLEX), 0)


@triton.jit
def _corrected(y: Number, a: Number, v: Number, w: Number, lags: tl.tuple) -> tuple[Number, Number]:
    """`caught_up` for all the reflectors that lie along the first axis of the other arguments."""
    zero = promoted(tl.zeros_like(real_part(v)), is_complex(v))
    more_y, more_a = caught_up(zero, zero, v, w, lags)
    return plus(y, summed(more_y, 0)), plus(a, summed(more_a, 0))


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
    """One block of v, w and the next row. Every program finds the scalars for itself."""
    follow(CHAINED)
    let_follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    b, block, blocks, room = tl.program_id(1).to(tl.int64), tl.program_id(0), tl.num_programs(0), N // TILE
    A, W, Parts = Work + b * N * N * PARTS, W + b * DELAY * N * PARTS, Parts + b * room * N * PARTS
    Dots, Forms, Singles = Dots + b * room * 2 * DELAY * PARTS, Forms + b * room * (room + 1), Singles + 2 * b * PARTS
    i, p = block * TILE + tl.arange(0, TILE), tl.arange(0, DELAY)

    Row, Above = A + (k * N + i) * PARTS, A + ((k - 1) * N + i) * PARTS
    x, a = load(Row, i < k - 1, COMPLEX), load(Above, i < k, COMPLEX)
    alpha, corner = load(Singles, k > 0, COMPLEX), load(Singles + PARTS, k > 0, COMPLEX)
    vs, ws = _lacking(A, W, k, lag, block, N, COMPLEX)
    v_alpha = load(A + ((k + lag - p) * N + k - 1) * PARTS, p < lag, COMPLEX)
    w_alpha = load(W + (p * N + k - 1) * PARTS, p < lag, COMPLEX)

    # One loop, so that all its loads wait together.
    real: tl.constexpr = Work.dtype.element_ty
    y, ax = tl.zeros([1, TILE * PARTS], real), tl.zeros([1, PARTS], real)
    vx, wx = tl.zeros([1, DELAY * PARTS], real), tl.zeros([1, DELAY * PARTS], real)
    xx, xax, tiles = tl.zeros([], real), tl.zeros([], real), blocks * (blocks + 1) // 2
    for turn in tl.range(tl.maximum(tl.cdiv(blocks, BLOCKS), tl.cdiv(tiles, FORMS)), num_stages=1, disable_licm=True):
        some, members = tl.arange(0, BLOCKS) + turn * BLOCKS, tl.arange(0, FORMS) + turn * FORMS
        ys = _lines(Parts + block * TILE * PARTS, some, blocks, N * PARTS, TILE * PARTS)
        axs = _lines(Parts + (k - 1) * PARTS, some, blocks, N * PARTS, PARTS)
        vxs = _lines(Dots, some, blocks, 2 * DELAY * PARTS, DELAY * PARTS)
        wxs = _lines(Dots + DELAY * PARTS, some, blocks, 2 * DELAY * PARTS, DELAY * PARTS)
        squares, forms = (
            tl.load(Forms + some, some < blocks, 0.0),
            tl.load(Forms + room + members, members < tiles, 0.0),
        )
        y, ax = y + tl.sum(ys, 0, keep_dims=True), ax + tl.sum(axs, 0, keep_dims=True)
        vx, wx = vx + tl.sum(vxs, 0, keep_dims=True), wx + tl.sum(wxs, 0, keep_dims=True)
        xx, xax = xx + tl.sum(squares), xax + tl.sum(forms)
    y, ax = _entries(y, COMPLEX), summed(_entries(ax, COMPLEX))
    vx, wx = _entries(vx, COMPLEX), _entries(wx, COMPLEX)
    xax += 2 * tl.sum(inner(vx, wx))

    ax, corner = _corrected(ax, corner, v_alpha, w_alpha, (vx, wx, v_alpha, w_alpha))
    y, a = _corrected(y, a, vs, ws, (expanded(vx, 1), expanded(wx, 1), expanded(v_alpha, 1), expanded(w_alpha, 1)))
    beta, step = reflector(alpha, xx, xax, ax, real_part(corner))
    v, w, row = extend(step, x, y, a, i == k - 1)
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
    b, _, bi, bj = _tile_of(k % 2 == 0)
    A, W = Work + b * N * N * (1 + COMPLEX), W + b * DELAY * N * (1 + COMPLEX)
    i, j = bi * TILE + tl.arange(0, TILE), bj * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE, TILE * (1 + COMPLEX)], Work.dtype.element_ty)
    DEPTH: tl.constexpr = by_width(total.dtype, 32, 16)
    for first in tl.range(0, 2 * DELAY, DEPTH, num_stages=2):  # v' w, and then w' v.
        p, is_v = (first + tl.arange(0, DEPTH)) % DELAY, first + tl.arange(0, DEPTH) < DELAY
        Vs, Ws = A + (k + lag - p) * N * (1 + COMPLEX), W + p * N * (1 + COMPLEX)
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
    w, parts = (schedule.reserve(schedule.storage, size, rows, padded) for rows in (DELAY.value, room))
    dots, singles = (schedule.reserve(schedule.storage, size, entries) for entries in (room * 2 * DELAY.value, 2))
    shared = (batch.work, w, parts, dots, schedule.reserve(schedule.real, size, room, room + 1), singles)
    launch, warps = partial(schedule.launch, COMPLEX=schedule.complex), 8 if schedule.storage.itemsize == 16 else 4
    lean = {"num_warps": 8, "maxnreg": 128 if schedule.storage.itemsize == 4 else None}  # Leaves room for a sweep.
    lag = 0
    for k in range(top, stop - 1, -1):
        blocks = triton.cdiv(k, TILE.value)
        tiles = (blocks * (blocks + 1) // 2, size)
        if k and (k == stop or lag == DELAY.value):
            launch(
                _catch_up,
                tiles,
                batch.work,
                w,
                k,
                lag,
                int(k == stop),
                padded,
                num_warps=schedule.product_warps(4 << schedule.complex),
            )
            lag = 0
        if k > stop:
            launch(_sweep, tiles, *shared, k, lag, padded, num_warps=warps)
            launch(_reflect, (blocks, size), *shared, batch.diagonal, batch.betas, k, lag, padded, **lean)
            lag += 1
