"""Takes the band to a tridiagonal matrix, by a chain of programs that hold it in registers.

A sweep cuts row k back to one entry. Its reflector makes a bulge in the next block of the band, the next reflector cuts
back the bulge's last row, and so on to the matrix's corner. Program j makes reflector j of each sweep. It holds the
`block` on the diagonal that this acts on, and the `bulge` to the right of that.

After a sweep every block moves by one row and column. An index keeps its place modulo the block's size, so the one that
comes just replaces the one that goes. A program passes its reflector on, and passes back the row that goes. Only that
row's beta bears on the next reflector, so it is sent ahead of the rest.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    inner,
    minus,
    negative,
    plus,
    real_part,
    select,
    summed,
    times,
)
from eigh_autotune.kernels.common.numbers import tile_count
from eigh_autotune.kernels.common.parameters import FAILED
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH
from eigh_autotune.kernels.tridiagonal.reduction.banded.lines import (
    across,
    box_of,
    down,
    plus_outer,
    read,
    receive,
    send,
    write,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.mailbox import PATIENCE
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import (
    IMAGINARY,
    count,
    held,
    lane_sum,
    load,
    shared_memory,
    spread,
    store,
    thread_index,
    word_bytes,
    zero_of,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import dots
from eigh_autotune.kernels.tridiagonal.reduction.reflector import reflect

# The lines of a box: the reflector of the program before, and the next one's beta and row.
REFLECTOR, BETA, ROW, BOX = (gl.constexpr(line * WIDTH.value) for line in range(4))


@gluon.jit
def _band(
    A: gl.tensor, Edge: gl.tensor, i: gl.tensor, j: gl.tensor, N: gl.tensor, zero: Number, SIZE: gl.constexpr
) -> Number:
    """Entries on either side of the diagonal, with 0 outside the band or the matrix."""
    PARTS: gl.constexpr = WIDTH // SIZE
    row, column = gl.maximum(i, j), gl.minimum(i, j)
    at = gl.where(row - column == SIZE, Edge + column * PARTS, A + (row * N + column) * PARTS)
    entries = load(at, zero, (column >= 0) & (row < N) & (row - column <= SIZE))
    return select(i < j, conjugate(entries), entries)


@gluon.jit
def _with_row(m: Number, chosen: gl.tensor, row: Number) -> Number:
    """Fills a row of zeros. Multiply-adds are quicker than selections."""
    return plus(m, times(down(chosen.to(real_part(m).dtype), m), across(row, m)))


@gluon.jit(do_not_specialize=["first"])
def chase(
    first: gl.tensor,
    Work: gl.tensor,
    Edge: gl.tensor,
    Reflectors: gl.tensor,
    D: gl.tensor,
    E: gl.tensor,
    Mail: gl.tensor,
    Status: gl.tensor,
    N: gl.tensor,
    VECTORS: gl.constexpr,
    COMPLEX: gl.constexpr,
) -> None:
    """With VECTORS, it keeps the reflectors for `diamonds.py`."""
    PARTS: gl.constexpr = 1 + COMPLEX
    SIZE: gl.constexpr = WIDTH // PARTS
    WARPS: gl.constexpr = gl.num_warps()
    LANES: gl.constexpr = 2 * WARPS  # In a row of threads.
    SHAPE: gl.constexpr = [SIZE // 16, SIZE // LANES]
    real: gl.constexpr = Work.dtype.element_ty
    zero, thread = zero_of(real, COMPLEX), held(thread_index())
    LINE: gl.constexpr = (SIZE + IMAGINARY * COMPLEX) * word_bytes(zero)
    x_line = shared_memory((2 + WARPS) * LINE)
    y_line, shares = x_line + LINE, x_line + 2 * LINE
    r, c = thread // LANES * SHAPE[0] + count(SHAPE[0]), thread % LANES * SHAPE[1] + count(SHAPE[1])
    b, own, team = (first + gl.program_id(1)).to(gl.int64), gl.program_id(0), gl.num_programs(0)
    A, Boxes, diamonds = Work + b * N * N * PARTS, Mail + (b * team + own) * 2 * BOX, tile_count(team)
    Edge, Reflectors = Edge + b * N * PARTS, Reflectors + b * diamonds * SIZE * WIDTH

    # The index at each place, for the first sweep.
    i = spread(N - 2 - own * SIZE - (N - 2 - r & SIZE - 1), [SHAPE[0], 1], SHAPE)
    j = spread(N - 2 - own * SIZE - (N - 2 - c & SIZE - 1), [1, SHAPE[1]], SHAPE)
    block, bulge = _band(A, Edge, i, j, N, zero, SIZE), _band(A, Edge, i, j + SIZE, N, zero, SIZE)
    store(D + b * N + N - 1, load(A + (N * N - 1) * PARTS, real_part(zero)), own == 0)
    if VECTORS:  # The last diamonds lack a sweep.
        store(Reflectors + ((diamonds - own) * SIZE - 1) * WIDTH + thread, real_part(zero), thread < WIDTH)

    patience, came = gl.to_tensor(PATIENCE), -1
    for k in range(N - 1, own * SIZE, -1):
        Box, tag = box_of(Boxes, k, BOX)
        Last, last_tag = box_of(Boxes, k + 1, BOX)
        goes, had_next = k - 1 & SIZE - 1, (came >= 0) & (k >= (own + 1) * SIZE)
        ahead, behind = (Box + REFLECTOR, c, tag, own > 0), (Last + BETA, k * 0, last_tag, had_next)
        u, beta, patience = receive(ahead, behind, zero, patience)
        bulge = _with_row(bulge, r == came, select(c == came, beta, 0.0))

        # The row to cut back is the bulge's column that goes. For the first program that is the one that came.
        source = k - (own > 0) & SIZE - 1
        is_source, bent = (c == source).to(real), negative(lane_sum(dots(bulge, u, 1), LANES))
        x = plus(dots(bulge, is_source, 1), times(bent, conjugate(summed(times(u, is_source), 0))))
        write(x_line, r, x, thread % LANES == source // SHAPE[1])
        tl.debug_barrier()
        x_rows, x_columns = read(x_line, r, zero), select(c == goes, 0.0, read(x_line, c, zero))
        beta, scale, v_last = reflect(read(x_line, goes, zero), lane_sum(gl.sum(inner(x_columns, x_columns), 0), LANES))
        v_rows = select(r == goes, v_last, times(x_rows, scale))
        v_columns = select(c == goes, v_last, times(x_columns, scale))
        send(Box + 2 * BOX + REFLECTOR, c, v_columns, tag, (thread < LANES) & (k > (own + 1) * SIZE))
        send(Box - 2 * BOX + BETA, k * 0, conjugate(beta), tag, (thread == 32) & (own > 0))

        # The products of both tiles with v. The block is whole once the rest of the next program's row is here.
        bulge = plus_outer(bulge, bent, u)
        write(shares + thread // 32 * LINE, c, lane_sum(dots(bulge, v_rows, 0), 32, LANES), thread % 32 < LANES)
        by_row, by_column, patience = receive(
            (Last + ROW, r, last_tag, had_next), (Last + ROW, c, last_tag, had_next), zero, patience
        )
        block = _with_row(block, r == came, by_column)
        is_new = across((c == came).to(real), block)
        block = plus(block, times(down(select(r == came, 0.0, conjugate(by_row)), block), is_new))
        y_rows = lane_sum(dots(block, v_columns, 1), LANES)
        write(y_line, r, y_rows, thread % LANES == 0)
        tl.debug_barrier()

        # The row that goes is worked out and sent ahead of the updates.
        weights = read(shares, c, zero)
        for warp in gl.static_range(1, WARPS):
            weights = plus(weights, read(shares + warp * LINE, c, zero))
        is_last, has_row = (r == goes).to(real), thread // LANES == goes // SHAPE[0]
        row = minus(dots(bulge, is_last, 0), times(conjugate(v_last), weights))
        y_columns = read(y_line, c, zero)
        half = 0.5 * lane_sum(gl.sum(inner(v_columns, y_columns), 0), LANES)
        w_rows, w_columns = minus(times(v_rows, half), y_rows), minus(times(v_columns, half), y_columns)
        corner = gl.sum(dots(real_part(block), is_last, 0) * (c == goes).to(real), 0)
        corner += 2 * inner(v_last, summed(times(w_rows, is_last), 0))
        has_corner = has_row & (thread % LANES == goes // SHAPE[1])
        send(Box - 2 * BOX + ROW, c, select(c == goes, corner, row), tag, has_row & (own > 0))

        # The block's column that goes becomes the bulge's, and leaves room for what comes.
        block = plus_outer(plus_outer(block, v_rows, w_columns), w_rows, v_columns)
        old_row, old_column = down(r == goes, block), across(c == goes, block)
        bulge = select(old_row, 0.0, select(old_column, block, plus_outer(bulge, negative(v_rows), weights)))
        block = select(old_row | old_column, 0.0, block)
        if own == 0:
            store(D + b * N + k - 1, corner, has_corner)
            store(E + (b * N + k - 1) * PARTS, beta, has_corner)
        if VECTORS:
            group = (k - 1) // SIZE
            sweep = (tile_count(group) + group - own) * SIZE + goes
            store(Reflectors + sweep * WIDTH + c * PARTS, v_columns, thread >= 15 * LANES)
        came = goes
    store(Status + b, gl.to_tensor(FAILED), patience == 0)
