"""A square tile of a matrix in the registers of one program (see `threads.py`), and its products with vectors.

Threads form 16 rows of 2 * warps columns, and a warp is 8 rows of 4, as the tensor cores take it. Each thread holds
runs of four entries both ways, so that operands load 16 bytes at a time. Vectors are lines in shared memory, and thread
t owns entry t of each. A thread's share of a product goes through shared memory to the owner, which costs fewer
instructions than shuffles.

A complex tile has 8 warps, and its lines hold the real parts and then the imaginary ones. Its rows are the matrix's
columns, so a product along them conjugates it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, conjugate, is_complex, real_part, summed, times_i
from eigh_autotune.kernels.common.numbers import by_width, word_type
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    IMAGINARY,
    count,
    held,
    held_one,
    load,
    load_by_warp,
    shared_memory,
    spread,
    store,
    thread_index,
    viewed,
    word_bytes,
    zero_of,
)


class Place(NamedTuple):
    """A thread's addresses, each in the first line of its kind. All that it reaches is at fixed distances."""

    zero: Number  # In the tile's type.
    line: gl.tensor  # Bytes from one line to the next.
    start: gl.tensor
    entry: gl.tensor
    row: gl.tensor
    column: gl.tensor
    across: gl.tensor
    down: gl.tensor
    shares: gl.tensor


@gluon.jit
def thread_position() -> tuple[gl.tensor, gl.tensor]:
    """This thread's row and column among the threads."""
    thread = thread_index()
    warp = thread >> 5
    return (thread >> 2 & 7) + warp // (gl.num_warps() // 2) * 8, (thread & 3) + warp % (gl.num_warps() // 2) * 4


@gluon.jit
def _share(index: gl.tensor, line: gl.tensor) -> gl.tensor:
    """Where a line of shares starts: 16 for the columns' sums, and then those for the rows'."""
    return index * line + (index & 2) * 16


@gluon.jit
def lay_out(
    real: gl.constexpr,
    COMPLEX: gl.constexpr,
    t: gl.tensor,
    ENTRIES: gl.constexpr,
    LINES: gl.constexpr,
    AHEAD: gl.constexpr = 0,
) -> Place:
    """Takes shared memory for that many lines and for the shares, with AHEAD bytes in front of them.

    Gaps keep a warp's accesses in different banks.
    """
    WIDTH: gl.constexpr = by_width(real, 4, 8)
    LINE: gl.constexpr = (ENTRIES + IMAGINARY * COMPLEX) * WIDTH + by_width(real, 64, 144)
    start = shared_memory(AHEAD + (LINES + 16 + 2 * gl.num_warps()) * LINE) + AHEAD
    shares = start + LINES * LINE
    row, column = thread_position()
    own = _share(t >> 3 & 3, LINE) + 4 * (t & -32) + 16 * (t & 7) if WIDTH == 4 else WIDTH * t  # For `load_by_warp`.
    return Place(
        zero_of(real, COMPLEX),
        gl.to_tensor(LINE),
        start,
        held(start + WIDTH * t),
        held(start + 4 * WIDTH * row),
        held(start + 4 * WIDTH * column),
        held(shares + _share(16 + column, LINE) + 4 * WIDTH * row),
        held(shares + _share(row, LINE) + 4 * WIDTH * column),
        held(shares + own),
    )


@gluon.jit
def moved(at: Place, entries: gl.tensor, rows: gl.tensor = 0, columns: gl.tensor = 0) -> Place:
    """The place of a thread that owns a later entry of each line, or whose tile starts at a later row and column."""
    WIDTH: gl.constexpr = word_bytes(at.zero)
    e, i, j = WIDTH * entries, WIDTH * rows, WIDTH * columns
    zero, line, start, entry, row, column, across, down, shares = at
    return Place(zero, line, start, entry + e, row + i, column + j, across + i, down + j, shares + e)


@gluon.jit
def of_part(at: Place, part: gl.tensor) -> Place:
    """The place of the real numbers that are the real parts in each line, if `part` is 0, or the imaginary ones."""
    if is_complex(at.zero):
        _, line, start, entry, row, column, across, down, shares = moved(at, IMAGINARY * part)
        return Place(at.zero[0], line, start + (entry - at.entry), entry, row, column, across, down, shares)
    else:
        return at


@gluon.jit
def row_offsets(SIZE: gl.constexpr) -> gl.tensor:
    """A thread's rows, counted from its first."""
    r = count(SIZE // 16)
    return (r >> 2) * 64 + (r & 3)


@gluon.jit
def column_offsets(SIZE: gl.constexpr) -> gl.tensor:
    c = count(SIZE // (2 * gl.num_warps()))
    return (c >> 2) * 8 * gl.num_warps() + (c & 3)


@gluon.jit
def by_row(x: Number) -> Number:
    """A value for each of a thread's rows, for each of its entries."""
    ROWS: gl.constexpr = real_part(x).shape[0]
    return spread(x, [ROWS, 1], [ROWS, ROWS * 8 // gl.num_warps()])


@gluon.jit
def by_column(x: Number) -> Number:
    COLUMNS: gl.constexpr = real_part(x).shape[0]
    return spread(x, [1, COLUMNS], [COLUMNS * gl.num_warps() // 8, COLUMNS])


@gluon.jit
def total(terms: Number, AXIS: gl.constexpr) -> Number:
    LEFT: gl.constexpr = real_part(terms).shape[1 - AXIS]
    return viewed(summed(terms, AXIS), [LEFT])


@gluon.constexpr_function
def _doubled(shape: list[int], axis: int) -> list[int]:
    return [size * (1 + (index == axis)) for index, size in enumerate(shape)]


@gluon.jit
def halves(x: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    """Of a matrix."""
    ROWS: gl.constexpr = x.shape[0] // (2 - AXIS)
    COLUMNS: gl.constexpr = x.shape[1] // (1 + AXIS)
    pairs = x.reshape([ROWS, 2, COLUMNS] if AXIS else [1, 2, ROWS * COLUMNS]).permute(0, 2, 1)
    first, second = gl.split(viewed(pairs, [ROWS, COLUMNS, 2]))
    return viewed(first, [ROWS, COLUMNS]), viewed(second, [ROWS, COLUMNS])


@gluon.jit
def together(first: gl.tensor, second: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """The matrix or the vector that has these `halves`."""
    OUTER: gl.constexpr = first.shape[0] if AXIS else 1
    pairs = gl.join(first, second).reshape([OUTER, first.numel // OUTER, 2])
    return viewed(pairs.permute(0, 2, 1), _doubled(first.shape, AXIS))


@gluon.jit
def _slices(x: gl.tensor, AXIS: gl.constexpr) -> gl.tuple:
    """The rows or the columns of x, in order."""
    if AXIS == 0:
        return _slices(x.permute(1, 0), 1)
    elif x.shape[1] == 1:
        return (viewed(x, [x.shape[0]]),)
    else:
        left, right = halves(x, 1)
        return _slices(left, 1) + _slices(right, 1)


@gluon.jit
def _each(x: gl.tensor) -> gl.tuple:
    """The entries of x, as scalars."""
    if x.shape[0] == 1:
        return (gl.sum(x, 0),)
    else:
        left, right = gl.split(viewed(x.reshape([2, x.shape[0] // 2]).permute(1, 0), [x.shape[0] // 2, 2]))
        return _each(viewed(left, left.shape)) + _each(viewed(right, right.shape))


@gluon.jit
def dots(m: Number, x: Number, AXIS: gl.constexpr, low: gl.tensor = None, high: gl.tensor = None) -> Number:
    """The sums of m times a vector along an axis, each as one chain of FMAs.

    With bounds, a sum takes `only` the blocks of 64 from its `low` to below its `high`. From Triton 3.8 on, `gl.sum`
    adds in a tree, which leaves half of the products unfused and needs more registers.
    """
    if is_complex(x):
        turned = times_i(x) if AXIS == 0 else conjugate(times_i(conjugate(x)))
        real, imaginary = _chains(m[0], x[0], AXIS, low, high), _chains(m[0], x[1], AXIS, low, high)
        return _chains(m[1], turned[0], AXIS, low, high, real), _chains(m[1], turned[1], AXIS, low, high, imaginary)
    elif is_complex(m):
        return conjugate((_chains(m[0], x, AXIS, low, high), _chains(m[1], x, AXIS, low, high)), AXIS == 1)
    else:
        return _chains(m, x, AXIS, low, high)


@gluon.jit
def _chains(
    m: gl.tensor, x: gl.tensor, AXIS: gl.constexpr, low: gl.tensor, high: gl.tensor, first: gl.tensor = None
) -> gl.tensor:
    lines, factors = _slices(m, AXIS), _each(x)
    sums = only(lines[0], False) if first is None else first
    for k in gl.static_range(len(lines)):
        more = gl.fma(lines[k], factors[k], sums)
        if low is None:
            sums = more
        else:
            block = k // 4 if AXIS == 0 else k // 4 * gl.num_warps() // 8
            sums = gl.where((low <= block) & (block < high), more, sums)
    return sums


@gluon.jit
def load_entry(at: Place, WHICH: gl.constexpr) -> Number:
    return load(at.entry + WHICH * at.line, at.zero)


@gluon.jit
def store_entry(at: Place, WHICH: gl.constexpr, x: Number, mask: gl.tensor = True) -> None:
    store(at.entry + WHICH * at.line, x, mask)


@gluon.jit
def load_line(at: Place, first: gl.tensor, WHICH: gl.constexpr, offsets: gl.tensor) -> Number:
    """Entries of a line, in runs of four."""
    WIDTH: gl.constexpr = word_bytes(at.zero)
    return load(first + (WHICH * at.line + WIDTH * offsets), at.zero, True, 16 // WIDTH)


@gluon.jit
def load_rows(at: Place, WHICH: gl.constexpr, SIZE: gl.constexpr) -> Number:
    return load_line(at, at.row, WHICH, row_offsets(SIZE))


@gluon.jit
def load_columns(at: Place, WHICH: gl.constexpr, SIZE: gl.constexpr) -> Number:
    return load_line(at, at.column, WHICH, column_offsets(SIZE))


@gluon.jit
def store_shares(first: gl.tensor, offsets: gl.tensor, shares: Number, ENTRIES: gl.constexpr) -> None:
    """Those of the first ENTRIES rows, at `Place.across`, or columns, at `Place.down`."""
    WIDTH: gl.constexpr = word_bytes(shares)
    store(first + WIDTH * offsets, shares, offsets < ENTRIES, 16 // WIDTH)


@gluon.jit
def add_shares(at: Place, ACROSS: gl.constexpr) -> Number:
    """This thread's entry of the row sums, or of the column sums."""
    if is_complex(at.zero):
        return add_shares(of_part(at, 0), ACROSS), add_shares(of_part(at, 1), ACROSS)
    else:
        SHARES: gl.constexpr = 2 * gl.num_warps() if ACROSS else 16
        lines = at.shares + _share(count(SHARES) + (16 if ACROSS else 0), at.line)
        shares = load_by_warp(lines) if word_bytes(at.zero) == 4 else load(lines, at.zero)
        return gl.sum(gl.sum(viewed(shares, [SHARES // 4, 4]), 1), 0)  # In fours, for a shorter chain of sums.


@gluon.jit
def spare_words(at: Place) -> gl.tensor:
    """Four words among the shares that only this thread's warp reads, and so are free once it has."""
    return at.shares + (4 * count(4) if word_bytes(at.zero) == 4 else _share(count(4), at.line))


@gluon.jit
def indices(SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The row and the column of each of a thread's entries. Each call is fresh, or addresses would outlive loops."""
    row, column = thread_position()
    return by_row(held(4 * row) + row_offsets(SIZE)), by_column(held(4 * column) + column_offsets(SIZE))


@gluon.jit
def _by_part(x: gl.tensor) -> gl.tensor:
    """A value for each entry, for each of its parts. Of a run's addresses, only the first counts."""
    return spread(x, [x.shape[0], x.shape[1], 1], [x.shape[0], x.shape[1], 2])


@gluon.jit
def load_tile(Entries: gl.tensor, mask: gl.tensor, COMPLEX: gl.constexpr) -> Number:
    """A wide load ties its values to consecutive registers, where they would share banks with their operands.

    Multiplying by a 1 that the compiler cannot see lets it place them freely.
    """
    if COMPLEX:
        return viewed(gl.split(load_tile(_by_part(Entries), _by_part(mask), False)), Entries.shape)
    else:
        zero = gl.full([], 0, Entries.dtype.element_ty)
        return load(Entries, zero, mask, by_width(zero.dtype, 4, 2)) * held_one().to(zero.dtype)


@gluon.jit
def store_tile(Entries: gl.tensor, m: Number, mask: gl.tensor) -> None:
    if is_complex(m):
        Parts = _by_part(Entries)
        store_tile(Parts, viewed(gl.join(m[0], m[1]), Parts.shape), _by_part(mask))
    else:
        store(Entries, m, mask, by_width(m.dtype, 4, 2))


@gluon.jit
def only(x: Number, chosen: gl.tensor) -> Number:
    """-0 elsewhere. Adding that changes nothing, so where `chosen` is known when compiling, the rest costs nothing."""
    if is_complex(x):
        return only(x[0], chosen), only(x[1], chosen)
    else:
        nothing = gl.full([], 1, word_type(x.dtype)) << (x.dtype.primitive_bitwidth - 1)
        return gl.where(chosen, x, nothing.to(x.dtype, bitcast=True))


@gluon.jit
def pick(x: Number, FIRST: gl.constexpr, COUNT: gl.constexpr = 1) -> Number:
    """Sums a few of the entries."""
    index = count(real_part(x).shape[0])
    return summed(only(x, (index >= FIRST) & (index < FIRST + COUNT)), 0)
