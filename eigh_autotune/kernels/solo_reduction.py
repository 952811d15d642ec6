"""Tridiagonalisation of the last rows, once a whole matrix fits the registers of one program and needs no messages.

The program holds the 64 x 64 blocks of the lower triangle, within a tile (`tiles.py`) whose other entries the compiler
never makes. Blocks on the diagonal are whole. Row k of `Work` is replaced by its reflector (see `reflector.py`).
"""

import torch
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.reflector import extend, reflector
from eigh_autotune.kernels.schedule import Schedule
from eigh_autotune.kernels.state import Batch
from eigh_autotune.kernels.tiles import (
    across_shares,
    add_shares,
    by_column,
    by_row,
    down_shares,
    indices,
    line_layout,
    load_tile,
    only,
    reflected,
    shared,
    shared_shares,
)


@gluon.jit
def _totals(terms: gl.tuple, Sums: gl.tuple) -> gl.tuple:
    """The sum of each of several lines, through one barrier. Every thread adds up the warps' sums for itself."""
    PARTS: gl.constexpr = terms[0].shape[0] // 32
    for index in gl.static_range(len(terms)):
        Sums[index].store(gl.sum(terms[index].reshape([PARTS, 32]), 1))
    return [gl.sum(Sum.load(line_layout(gl.num_warps(), PARTS)), 0) for Sum in Sums]


@gluon.jit
def _store_row(Line: gl.tensor, row: gl.tensor, terms: gl.tensor, ROWS: gl.constexpr) -> None:
    """`terms` is the tile with all its other rows zeroed."""
    shares = down_shares(terms)
    owner = gl.arange(0, 16, gl.SliceLayout(1, shares.type.layout))[:, None] == (row >> 2 & 15)
    j = gl.arange(0, shares.shape[1], gl.SliceLayout(0, shares.type.layout))[None, :]
    gl.store(gl.broadcast(Line + j, owner)[0], shares, owner & (j < ROWS))


@gluon.jit(do_not_specialize=["top"])
def _eliminate_alone(
    Work: gl.tensor,
    D: gl.tensor,
    E: gl.tensor,
    top: gl.tensor,
    N: gl.tensor,
    SIZE: gl.constexpr,
    ROWS: gl.constexpr,
    STOP: gl.constexpr,
) -> None:
    """Eliminates rows `top` to STOP + 1, where `top` <= ROWS <= SIZE."""
    real: gl.constexpr = Work.dtype.element_ty
    b = gl.program_id(0).to(gl.int64)
    A, D, E = Work + b * N * N, D + b * N, E + b * N
    X, V, W = shared(real, [SIZE]), shared(real, [SIZE]), shared(real, [SIZE])
    Across, Down = shared_shares(real, SIZE)
    Sums = [shared(real, [SIZE // 32]) for _ in (0, 1, 2)]
    t = gl.arange(0, SIZE, line_layout(gl.num_warps()))
    i, j = indices(SIZE)
    held = (i < ROWS) & (j // 64 <= i // 64)
    below = held & (j // 64 < i // 64)

    m = load_tile(A + i * N + j, held & (i < top), top)
    row = gl.load(A + top * N + t, t < top, 0.0)
    X.store(gl.where(t < top - 1, row, 0.0))
    gl.store(E + t, row, t == top - 1)
    tl.debug_barrier()  # Or the compiler puts one into every step.
    for k in range(top, STOP, -1):
        # Shared memory takes no masked stores, so the row a and alpha go through the cache, in their own places.
        Above = A + gl.multiple_of((k - 1) * N, 16)
        _store_row(Above, k - 1, only(m * (i == k - 1).to(real), held & (i >= STOP)), ROWS)
        Across.store(across_shares(only(m * by_column(X), below)))
        Down.store(down_shares(only(m * by_row(X), held)))
        tl.debug_barrier()
        a, corner, alpha = gl.load(Above + t, t < ROWS, 0.0), gl.load(Above + k - 1), gl.load(E + k - 1)
        x, y = gl.where(t < k - 1, row, 0.0), add_shares(Across) + add_shares(Down)

        xx, xax, ax = _totals((x * x, x * y, x * a), Sums)
        beta, step = reflector(alpha, xx, xax, ax, corner)
        v, w, row = extend(step, x, y, a, t == k - 1)
        X.store(gl.where(t < k - 2, row, 0.0))
        V.store(v)
        W.store(w)
        gl.store(Above + N + t, v, t < k)
        gl.store(D + t, row, t == k - 1)
        gl.store(E + t, gl.where(t == k - 1, beta, row), (t == k - 1) | (t == k - 2))
        m = reflected(m, V, W, V, W)

    if STOP > 0:
        gl.store(A + i * N + j, m, held & (i < STOP))
        gl.store(A + (STOP * N + t), row, t < STOP)


def solo_capacity(dtype: torch.dtype) -> int:
    """The highest row that one program can eliminate."""
    return 1024 // dtype.itemsize


def reduce_solo(schedule: Schedule, batch: Batch, top: int) -> None:
    """Eliminates rows `top` to 1. Each launch holds less than the last, and so runs faster or more at a time."""
    for size, rows, stop in ((256, 256, 192), (256, 192, 128), (128, 128, 0)):
        if top > stop:
            schedule.launch(
                _eliminate_alone,
                batch.size,
                *(batch.work, batch.diagonal, batch.subdiagonal, top, batch.padded),
                SIZE=size,
                ROWS=rows,
                STOP=stop,
                num_warps=size * schedule.dtype.itemsize // 128,
                **({"maxnreg": 168} if size * schedule.dtype.itemsize == 512 else {}),
            )
            top = stop
