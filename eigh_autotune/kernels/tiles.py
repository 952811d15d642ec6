"""A square tile of a matrix in the registers of one program, and its products with vectors in shared memory.

Threads form 16 rows of 2 * warps columns. Each holds runs of four entries both ways, so that operands load 16 bytes at
a time. A thread's share of a product goes through shared memory to the thread that owns that entry of the result,
which costs fewer instructions than shuffles. Reshapes here only give registers new names.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.numbers import word_type


@gluon.constexpr_function
def tile_layout(warps: int, size: int) -> gl.DistributedLinearLayout:
    """A 16-byte load from shared memory costs half if lanes 1 or 2 apart read the same address: so rows and columns
    each get one of the two lowest bits of the lane."""
    wide = warps == 8
    registers = [[0, 1], [0, 2], [1, 0], [2, 0]]
    registers += [[0, step] for step in (32, 64, 128) if 8 * warps <= step < size]
    registers += [[step, 0] for step in (64, 128) if step < size]
    lanes = [[4, 0], [0, 4], [0, 8], [0, 16], [8, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32]] * wide + [[16, 0], [32, 0]], [], [size, size])


@gluon.constexpr_function
def line_layout(warps: int, each: int = 1) -> gl.BlockedLayout:
    return gl.BlockedLayout([each], [32], [warps], [0])


@gluon.jit
def shared(dtype: gl.constexpr, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """Each array is an allocation of its own, so that the compiler puts no barrier between stores to two of them."""
    order: gl.constexpr = [0] if len(shape) == 1 else [1, 0]
    return gl.allocate_shared_memory(dtype, shape, gl.SwizzledSharedLayout(1, 1, 1, order))


@gluon.jit
def shared_shares(dtype: gl.constexpr, SIZE: gl.constexpr) -> tuple[gl.shared_memory_descriptor, ...]:
    """Room for `across_shares` and `down_shares`, swizzled so that neighbouring lanes write to different banks."""
    across = gl.allocate_shared_memory(dtype, [2 * gl.num_warps(), SIZE], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    return across, gl.allocate_shared_memory(dtype, [16, SIZE], gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))


@gluon.jit
def indices(SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = tile_layout(gl.num_warps(), SIZE)
    return gl.arange(0, SIZE, gl.SliceLayout(1, layout))[:, None], gl.arange(0, SIZE, gl.SliceLayout(0, layout))[
        None, :
    ]


@gluon.jit
def by_row(Line: gl.shared_memory_descriptor) -> gl.tensor:
    return Line.load(gl.SliceLayout(1, tile_layout(gl.num_warps(), Line.shape[0])))[:, None]


@gluon.jit
def by_column(Line: gl.shared_memory_descriptor) -> gl.tensor:
    return Line.load(gl.SliceLayout(0, tile_layout(gl.num_warps(), Line.shape[0])))[None, :]


@gluon.jit
def load_tile(Entries: gl.tensor, mask: gl.tensor, positive: gl.tensor) -> gl.tensor:
    """A wide load ties its values to consecutive registers, where they would share banks with their operands.

    Multiplying by a 1 that the compiler cannot see, made from any positive integer, lets it place them freely.
    """
    return gl.load(Entries, mask, 0.0) * gl.minimum(positive, 1).to(Entries.dtype.element_ty)


@gluon.jit
def only(x: gl.tensor, chosen: gl.tensor) -> gl.tensor:
    """-0 elsewhere. Adding that changes nothing, so where `chosen` is known when compiling, the rest costs nothing."""
    nothing = gl.full([], 1, word_type(x.dtype)) << (x.dtype.primitive_bitwidth - 1)
    return gl.where(chosen, x, nothing.to(x.dtype, bitcast=True))


@gluon.jit
def pick(x: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr = 1) -> gl.tensor:
    """Sums a few of the eight entries along the last axis, which lie in one thread."""
    layout: gl.constexpr = x.type.layout
    if len(x.shape) == 1:
        index = gl.arange(0, 8, layout)
    else:
        index = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(0, layout)))[None, :][None, :, :]
    return gl.sum(only(x, (index >= FIRST) & (index < FIRST + COUNT)), len(x.shape) - 1)


@gluon.jit
def by_thread_row(m: gl.tensor) -> gl.tensor:
    """[row of threads, column, row within the thread]."""
    HEIGHT: gl.constexpr = m.shape[0]
    WIDTH: gl.constexpr = m.shape[1]
    return m.reshape([HEIGHT // 64, 16, 4, WIDTH]).permute(1, 3, 0, 2).reshape([16, WIDTH, HEIGHT // 16])


@gluon.jit
def down_shares(terms: gl.tensor) -> gl.tensor:
    """Each thread's part of the column sums: [row of threads, column]."""
    return gl.sum(by_thread_row(terms), 2)


@gluon.jit
def across_shares(terms: gl.tensor) -> gl.tensor:
    """Each thread's part of the row sums: [column of threads, row]."""
    SIZE: gl.constexpr = terms.shape[0]
    THREADS: gl.constexpr = 2 * gl.num_warps()
    terms = terms.reshape([SIZE, SIZE // (4 * THREADS), THREADS, 4]).permute(2, 0, 1, 3)
    return gl.sum(terms.reshape([THREADS, SIZE, SIZE // THREADS]), 2)


@gluon.jit
def add_shares(Shares: gl.shared_memory_descriptor) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    NEEDED: gl.constexpr = Shares.shape[1] // 32
    columns: gl.constexpr = gl.BlockedLayout([Shares.shape[0], 1], [1, 32], [WARPS // NEEDED, NEEDED], [1, 0])
    return gl.convert_layout(gl.sum(Shares.load(columns), 0), line_layout(WARPS), assert_trivial=True)


@gluon.jit
def reflected(m: gl.tensor, Vi: gl.tensor, Wi: gl.tensor, Vj: gl.tensor, Wj: gl.tensor) -> gl.tensor:
    """m - v w' - w v', from the entries for its rows (i) and for its columns (j)."""
    return m - by_row(Vi) * by_column(Wj) - by_row(Wi) * by_column(Vj)
