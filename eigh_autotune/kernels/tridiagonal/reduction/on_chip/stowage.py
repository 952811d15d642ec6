"""Keeps the imaginary part of a complex128 tile (`tiles.py`) in shared memory: the real part fills half the registers.

Such a tile is carried from step to step `stowed`, and a step takes the part through the registers a quarter at a time.
Tiles of other types stay whole.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, inner, plus
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    count,
    keep_order,
    load,
    store,
    thread_index,
    viewed,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    dots,
    halves,
    load_columns,
    load_rows,
    moved,
    store_shares,
    together,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import (
    from_pieces,
    in_complex128,
    is_complex128,
    reflected,
    to_pieces,
)

# Bytes ahead of the lines. The part runs on into the first four of those, which only reduced precision uses.
AHEAD = gl.constexpr((128 - 8) * 1024)
NEEDED = 224 * 1024  # With the lines and the shares. No card before sm_90 has that much.
is_stowed = is_complex128


@gluon.jit
def _entries(at: Place) -> gl.tensor:
    """A row of each piece (`updates.py`) is 16 bytes, and those of neighbouring threads lie side by side."""
    return at.start - AHEAD + 16 * thread_index() + from_pieces(viewed((count(64) >> 1) * 4096, [4, 2, 2, 2, 2]))


@gluon.jit
def _load(entries: gl.tensor, at: Place) -> gl.tensor:
    return from_pieces(load(to_pieces(entries), at.zero[0], True, 2))


@gluon.jit
def _store(entries: gl.tensor, part: gl.tensor) -> None:
    store(to_pieces(entries), to_pieces(part), True, 2)


@gluon.jit
def stowed(m: Number, at: Place) -> Number:
    if is_stowed(at.zero):
        _store(_entries(at), m[1])
        return m[0]
    else:
        return m


@gluon.jit
def whole(m: Number, at: Place) -> Number:
    if is_stowed(at.zero):
        return m, _load(_entries(at), at)
    else:
        return m


@gluon.jit
def _quarter(m: gl.tensor, at: Place, ROW: gl.constexpr, COLUMN: gl.constexpr) -> tuple[Number, gl.tensor, Place]:
    """With where its imaginary part lies, and its place in the lines."""
    entries = halves(halves(_entries(at), 0)[ROW], 1)[COLUMN]
    both = halves(halves(m, 0)[ROW], 1)[COLUMN], _load(entries, at)
    return both, entries, moved(at, 0, 64 * ROW, 64 * COLUMN)


@gluon.jit
def multiply_stowed(m: gl.tensor, at: Place, XI: gl.constexpr, XJ: gl.constexpr, BOTH_WAYS: gl.constexpr) -> gl.tensor:
    """Stores the shares of its products with the lines XJ and, if BOTH_WAYS, XI. Returns the thread's term of x'A x."""
    run, form = count(4), at.zero[0]
    upper: gl.tuple = ()
    for row in gl.static_range(2):
        for column in gl.static_range(2):
            keep_order()
            both, _, here = _quarter(m, at, row, column)
            more = dots(both, load_columns(here, XJ, 64), 1)
            across = more if column == 0 else plus(across, more)  # type: ignore[has-type]  # noqa: F821
            keep_order()
            x = load_rows(here, XI, 64)
            if BOTH_WAYS and row == 0:
                upper += (dots(both, x, 0),)
            elif BOTH_WAYS:
                store_shares(here.down, run, plus(upper[column], dots(both, x, 0)), 64)
        store_shares(here.across, run, across, 64)
        form += gl.sum(inner(across, x), 0)
    return form


@gluon.jit
def stowed_reflected(m: Number, at: Place, parts: gl.tuple, VI: gl.constexpr, VJ: gl.constexpr) -> Number:
    if is_stowed(at.zero):
        done: gl.tuple = ()
        for quarter in gl.static_range(4):
            both, entries, here = _quarter(m, at, quarter // 2, quarter % 2)
            real, imaginary = in_complex128(both, here, VI, VJ, False)
            _store(entries, imaginary)
            done += (real,)
        return together(together(done[0], done[1], 1), together(done[2], done[3], 1), 0)
    else:
        return reflected(m, at, parts, VI, VJ)
