"""The update m + v w' + w v' of a tile (`tiles.py`), from v and w in shared memory.

At full precision that is two FMAs an entry. At reduced precision v and w are each a high and a low bf16 part, so that
the update is one product of depth 8, and the tile is the accumulator of the tensor cores. They round each step towards
zero, which over n steps shrinks the matrix by up to n eps.

In complex128, each part's update is one product of depth 4, which the tensor cores make at full precision.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, conjugate, fma, is_complex, real_part
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    IMAGINARY,
    count,
    held,
    load,
    spread,
    thread_index,
    viewed,
    word_bytes,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    Place,
    by_column,
    by_row,
    load_columns,
    load_rows,
    row_offsets,
    store_entry,
)

ROW_PARTS, COLUMN_PARTS = gl.constexpr(0), gl.constexpr(2)  # Two lines each: pairs of high parts, and of low parts.
FIRST_FREE = gl.constexpr(4)

# A lane holds a 2 x 2 piece of a 16 x 8 block. With k = lane % 4, it brings pair k of its two rows, and pair k of
# column lane // 4.
_MMA = gl.constexpr(
    "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {$0, $1, $2, $3}, {$8, $10}, {$12}, {$4, $5, $6, $7};"
)
_OPERANDS = gl.constexpr(",".join(["=f"] * 4 + ["f"] * 4 + ["r"] * 8))
# The same with term k in place of pair k. The form for one row at a time is half as fast, and needs no sm_90.
_WIDE_MMA = gl.constexpr(
    "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {$0, $1, $2, $3}, {$8, $10}, {$12}, {$4, $5, $6, $7};"
)
_ROW_MMA = gl.constexpr("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {$0, $1}, {$4}, {$6}, {$2, $3};")
_WIDE_OPERANDS, _ROW_OPERANDS = (gl.constexpr(",".join(["=d"] * run + ["d"] * 3 * run)) for run in (4, 2))


@gluon.jit
def _pair(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", [a, b], gl.int32, True, 1)


@gluon.jit
def _store_pair(at: Place, PARTS: gl.constexpr, a: gl.tensor, b: gl.tensor) -> None:
    high = _pair(a, b)
    store_entry(at, PARTS, high)
    rest_a, rest_b = a - (high & -65536).to(a.dtype, bitcast=True), b - (high << 16).to(b.dtype, bitcast=True)
    store_entry(at, PARTS + 1, _pair(rest_a, rest_b))


@gluon.jit
def store_parts(at: Place, vi: gl.tensor, wi: gl.tensor, vj: gl.tensor, wj: gl.tensor) -> None:
    """From this thread's entries of v and w, among the tile's rows (i) and its columns (j)."""
    _store_pair(at, ROW_PARTS, vi, wi)
    _store_pair(at, COLUMN_PARTS, wj, vj)


@gluon.jit
def find_parts(at: Place, REDUCED: gl.constexpr) -> gl.tuple:
    """Where this thread's operands start. Bit 0 of k picks the rows' part and bit 1 the columns': all four terms."""
    if REDUCED:
        thread = thread_index()
        column = at.column - 16 * (thread & 3) + 8 * (thread >> 2 & 7)
        return held(at.row + (ROW_PARTS + (thread & 1)) * at.line), held(
            column + (COLUMN_PARTS + (thread >> 1 & 1)) * at.line
        )
    else:
        return ()


@gluon.jit
def moved_parts(parts: gl.tuple, rows: gl.constexpr, columns: gl.constexpr) -> gl.tuple:
    """For a tile that starts at a later row and column."""
    return () if len(parts) == 0 else (parts[0] + 4 * rows, parts[1] + 4 * columns)


@gluon.jit
def to_pieces(m: gl.tensor) -> gl.tensor:
    """A piece is two neighbouring rows and two columns that are 2 apart. It takes four consecutive registers."""
    ROWS: gl.constexpr = m.shape[0]
    RUNS: gl.constexpr = m.shape[1] // 4
    return viewed(m.reshape([ROWS // 2, 2, RUNS, 2, 2]).permute(0, 2, 4, 1, 3), [ROWS // 2, RUNS, 2, 2, 2])


@gluon.jit
def from_pieces(pieces: gl.tensor) -> gl.tensor:
    return viewed(pieces.permute(0, 3, 1, 4, 2), [2 * pieces.shape[0], 4 * pieces.shape[1]])


@gluon.jit
def _on_tensor_cores(
    m: gl.tensor, rows: gl.tensor, columns: gl.tensor, sign: gl.tensor = None, BY_ROWS: gl.constexpr = False
) -> gl.tensor:
    """Adds the product of the operands that start at these addresses."""
    ROWS: gl.constexpr = m.shape[0]
    RUNS: gl.constexpr = m.shape[1] // 4
    PIECES: gl.constexpr = [ROWS // 2, RUNS, 2, 2, 2]
    WIDTH: gl.constexpr = word_bytes(m)
    zero, c = gl.full([], 0, gl.int32 if WIDTH == 4 else gl.float64), count(2 * RUNS)
    a = load(rows + WIDTH * row_offsets(16 * ROWS), zero, RUN=16 // WIDTH)
    b = load(columns + WIDTH * ((c >> 1) * 8 * gl.num_warps() + (c & 1)), zero, RUN=2)
    if sign is not None:
        b *= sign
    operands = [to_pieces(m), spread(a, [ROWS // 2, 1, 1, 2, 1], PIECES), spread(b, [1, RUNS, 2, 1, 1], PIECES)]
    if WIDTH == 4:
        return from_pieces(gl.inline_asm_elementwise(_MMA, _OPERANDS, operands, m.dtype, True, 4))
    elif BY_ROWS:
        return from_pieces(gl.inline_asm_elementwise(_ROW_MMA, _ROW_OPERANDS, operands, m.dtype, True, 2))
    else:
        return from_pieces(gl.inline_asm_elementwise(_WIDE_MMA, _WIDE_OPERANDS, operands, m.dtype, True, 4))


@gluon.constexpr_function
def is_complex128(x: Number) -> bool:
    return is_complex(x) and word_bytes(x) == 8


@gluon.jit
def in_complex128(m: gl.tuple, at: Place, VI: gl.constexpr, VJ: gl.constexpr, BY_ROWS: gl.constexpr) -> gl.tuple:
    """Bit 1 of k picks v or w for the rows, and the other for the columns. Bit 0 picks the rows' part."""
    thread = thread_index()
    which, part = (thread >> 1 & 1) * at.line, (thread & 1) * 8 * IMAGINARY
    rows = at.row + VI * at.line + which + part
    columns = at.column - 32 * (thread & 3) + 16 * (thread >> 2 & 7) + (VJ + 1) * at.line - which
    sign = gl.where(part == 0, 1.0, -1.0).to(gl.float64)
    real = _on_tensor_cores(m[0], rows, columns + part, None, BY_ROWS)
    return real, _on_tensor_cores(m[1], rows, columns + 8 * IMAGINARY - part, sign, BY_ROWS)


@gluon.jit
def reflected(m: Number, at: Place, parts: gl.tuple, VI: gl.constexpr, VJ: gl.constexpr) -> Number:
    """From the parts if there are any, else from the lines of v at VI and VJ, each followed by that of w."""
    if is_complex128(m):
        return in_complex128(m, at, VI, VJ, True)
    elif len(parts) == 0:
        SIZE: gl.constexpr = 16 * real_part(m).shape[0]
        vi, wj = by_row(conjugate(load_rows(at, VI, SIZE))), by_column(load_columns(at, VJ + 1, SIZE))
        wi, vj = by_row(conjugate(load_rows(at, VI + 1, SIZE))), by_column(load_columns(at, VJ, SIZE))
        return fma(wi, vj, fma(vi, wj, m))
    else:
        return _on_tensor_cores(m, parts[0], parts[1])
