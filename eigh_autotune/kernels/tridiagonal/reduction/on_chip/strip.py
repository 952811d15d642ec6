"""64 more rows for a lone program (`solo.py`), kept in shared memory since the registers are full.

The strip continues the tile (`tiles.py`). A step takes it through the registers in
64 x 64 blocks, once: it gets the last reflector only then, just before it is multiplied. Dead rows are left alone.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import count, in_any_lane, load, store, viewed
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    by_column,
    by_row,
    column_offsets,
    dots,
    indices,
    load_columns,
    load_rows,
    moved,
    only,
    store_shares,
    total,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import from_pieces, moved_parts, reflected, to_pieces


@gluon.jit
def strip_entry(at: Place, i: gl.tensor, j: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    """Where an entry lies, if the strip starts at line FIRST. Only the last six bits of its row count.

    Each piece (`updates.py`) is 16 bytes, and those of neighbouring threads are in different banks.
    """
    by_i = ((i & 2) * 16 + (i >> 2 & 15)) * at.line + (i & 1) * 8
    return (at.start + FIRST * at.line + by_i) + ((j & 1) * 16 * at.line + (j & -4) * 4 + (j & 2) * 2)


@gluon.jit
def _pieces(at: Place, FIRST: gl.constexpr) -> gl.tensor:
    """The addresses of this thread's part of the first block."""
    own = at.column - at.start + ((at.row - at.start) >> 4) * at.line
    return own + to_pieces(strip_entry(at, by_row(count(4)), by_column(count(4)), FIRST))


@gluon.jit
def load_strip(at: Place, A: gl.tensor, N: gl.tensor, top: gl.tensor, SIZE: gl.constexpr, FIRST: gl.constexpr) -> None:
    i, j = indices(64)
    blocks: gl.tuple = ()  # All are loaded before any is stored, so that the loads overlap.
    for column in gl.static_range(0, SIZE + 64, 64):
        blocks += (load(A + ((SIZE + i) * N + j) + column, at.zero, SIZE + i < top, 4),)
    for block in gl.static_range(len(blocks)):
        store(_pieces(at, FIRST) + 256 * block, to_pieces(blocks[block]), True, 4)


@gluon.jit
def multiply_strip(
    at: Place, parts: gl.tuple, k: gl.tensor, down: gl.tensor, X: gl.constexpr, V: gl.constexpr, FIRST: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Stores the strip's shares of A x, with the tile's column sums `down`. Returns its terms of x'A x and a'x."""
    BLOCKS: gl.constexpr = down.shape[0] // 4
    run, above = count(4), at.start + 4 * (k - 1 - 64 * BLOCKS)
    live, x_rows = at.row <= above, load_rows(moved(at, 0, 64 * BLOCKS), X, 64)
    left, across = only(x_rows, False), only(x_rows, False)
    if in_any_lane(live):
        for block in gl.static_range(BLOCKS + 1):
            here, entries = moved(at, 0, 64 * BLOCKS, 64 * block), _pieces(at, FIRST) + 256 * block
            m = from_pieces(load(entries, at.zero, True, 4))
            m = reflected(m, here, moved_parts(parts, 64 * BLOCKS, 64 * block), V, V)
            store(entries, to_pieces(m), live, 4)
            left, across = across, across + dots(m, load_columns(here, X, 64), 1)
            if block < BLOCKS:
                so_far = total(only(viewed(down, [BLOCKS, 4]), by_row(run == block)), 0)
                store_shares(here.down, run, so_far + dots(m, x_rows, 0), 64)
        store_shares(here.across, run, across, 64)
    else:
        store_shares(at.down, column_offsets(64 * BLOCKS), down, 64 * BLOCKS)
    return gl.sum((left + across) * x_rows, 0), gl.sum(gl.where(at.row + 4 * run == above, across, 0.0), 0)
