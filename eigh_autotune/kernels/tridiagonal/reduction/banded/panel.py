"""Cuts a panel of rows back to the band, one reflector after another, by a team that holds the panel in registers.

Each program has SPAN real numbers of each row; the first has those beside the band. A step needs the products of every
row with x (see `reflector.py`), and alpha's column: one exchange, in which a warp hears only of its own rows. A row
that is finished keeps its x, so its product gives an entry of V'V.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    fma,
    negative,
    real_part,
    select,
    times,
)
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
    count,
    held,
    lane_sum,
    shared_memory,
    spread,
    store,
    thread_index,
    word_bytes,
    zero_of,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import dots, load_tile, only, store_tile, total
from eigh_autotune.kernels.tridiagonal.reduction.reflector import reflect

SPAN = gl.constexpr(256)
LANES = gl.constexpr(16)  # In a row of threads.


@gluon.jit
def _receive(
    Box: gl.tensor, r: gl.tensor, lane: gl.tensor, zero: Number, tag: gl.tensor, patience: gl.tensor, TEAM: gl.constexpr
) -> tuple[Number, Number, gl.tensor]:
    """The products and alpha's column, by row. A box has a line for each program, and then one for the column."""
    SHAPE: gl.constexpr = [TEAM // LANES, r.shape[0]]
    sender = spread(lane + LANES * count(SHAPE[0]), [SHAPE[0], 1], SHAPE)
    places = sender * WIDTH + spread(r, [1, SHAPE[1]], SHAPE)
    sources = (Box, places, tag, sender < gl.num_programs(0)), (Box + TEAM * WIDTH, r, tag, gl.to_tensor(True))
    terms, column, patience = receive(sources[0], sources[1], zero, patience)
    return lane_sum(total(terms, 0), LANES), column, patience


@gluon.jit
def _weights(products: Number, column: Number, scale: gl.tensor, v_last: Number) -> Number:
    """Rows' products with v.

    Every thread updates its own copy of the next row. Where that row cancels to noise, a copy that was rounded
    otherwise would be another vector altogether, so the compiler gets no choice of what to fuse.
    """
    return fma(column, v_last, times(products, scale))


@gluon.jit
def _entries(
    Panel: gl.tensor, r: gl.tensor, c: gl.tensor, N: gl.tensor, top: gl.tensor, PARTS: gl.constexpr
) -> gl.tuple:
    """Where a thread's entries lie, and which of them exist."""
    SHAPE: gl.constexpr = [r.shape[0], c.shape[0]]
    j = spread(top - (gl.program_id(0) + 1) * (SPAN // PARTS) + c, [1, SHAPE[1]], SHAPE)
    return Panel + (spread(r, [SHAPE[0], 1], SHAPE) * N + j) * PARTS, j >= 0


@gluon.jit(do_not_specialize=["first"])
def reflect_panel(
    first: gl.tensor,
    Work: gl.tensor,
    Gram: gl.tensor,
    Edge: gl.tensor,
    Mail: gl.tensor,
    Status: gl.tensor,
    top: gl.tensor,
    N: gl.tensor,
    TEAM: gl.constexpr,
    COMPLEX: gl.constexpr,
) -> None:
    """The panel starts at row `top`. A reflector's last entry takes the place of beta, which goes to `Edge`.

    A panel ends on the tag that its boxes start with, so the next one can use them.
    """
    PARTS: gl.constexpr = 1 + COMPLEX
    SIZE: gl.constexpr = WIDTH // PARTS
    RUN: gl.constexpr = SIZE // LANES
    zero, thread = zero_of(Work.dtype.element_ty, COMPLEX), held(thread_index())
    LINE: gl.constexpr = SPAN * word_bytes(zero)
    lines, lane, own = shared_memory(4 * LINE), thread % LANES, gl.program_id(0)
    b, each = (first + gl.program_id(1)).to(gl.int64), count(SPAN // WIDTH * RUN)
    r, c = thread // LANES * RUN + count(RUN), each // RUN * SIZE + lane * RUN + each % RUN
    # The row whose alpha a column holds, if any. Only a thread's last columns can.
    can_pivot, pivot_of = each >= each.shape[0] - RUN, gl.where(own == 0, lane * RUN + each % RUN, -1)
    Panel = Work + (b * N + top) * N * PARTS
    Entries, inside = _entries(Panel, r, c, N, top, PARTS)
    m = load_tile(Entries, inside, COMPLEX)
    write(lines, across(c, m), m, down(r == SIZE - 1, m), RUN)
    tl.debug_barrier()
    x, patience = read(lines, c, zero, RUN), gl.to_tensor(PATIENCE)
    scales = r.to(real_part(zero).dtype)
    lasts = times(zero, scales)
    for row in range(SIZE - 1, -1, -1):
        Box, tag = box_of(Mail + 2 * b * (TEAM + 1) * WIDTH, row, (TEAM + 1) * WIDTH)
        x, at_alpha = select(can_pivot & (pivot_of >= row), 0.0, x), can_pivot & (pivot_of == row)
        send(Box + own * WIDTH, r, lane_sum(dots(m, x, 1), LANES), tag, lane == 0)
        column = conjugate(total(only(m, across(at_alpha, m)), 1))
        send(Box + TEAM * WIDTH, r, column, tag, (own == 0) & (lane == row // RUN))
        ahead, next_row = lines + row % 2 * 2 * LINE, gl.maximum(row - 1, 0)
        write(ahead, across(c, m), m, down(r == next_row, m), RUN)

        products, column, patience = _receive(Box, r, lane, zero, tag, patience, TEAM)
        write(ahead + LINE, r, products, lane == 0)
        write(ahead + LINE, SIZE + r, column, lane == 0)
        tl.debug_barrier()
        alpha, xx = conjugate(read(ahead + LINE, SIZE + row, zero)), read(ahead + LINE, row, real_part(zero))
        beta, scale, v_last = reflect(alpha, xx)
        v, weights = select(at_alpha, v_last, times(x, scale)), _weights(products, column, scale, v_last)
        m = plus_outer(m, select(r < row, negative(weights), 0.0), v)
        weight = _weights(read(ahead + LINE, next_row, zero), read(ahead + LINE, SIZE + next_row, zero), scale, v_last)
        x = fma(conjugate(negative(weight)), v, read(ahead, c, zero, RUN))
        scales, lasts = gl.where(r == row, scale, scales), select(r == row, v_last, lasts)
        if own == gl.num_programs(0) - 1:
            store(
                Gram + ((b * SIZE + r) * SIZE + row) * PARTS,
                select(r > row, times(conjugate(weights), scales), 0.0),
                lane == 0,
            )
            store(Edge + (b * N + top - SIZE + row) * PARTS, beta, thread == 0)

    pivots, rows = across(gl.where(can_pivot, pivot_of, -1), m), down(r, m)
    m = select(pivots > rows, m, select(pivots == rows, down(lasts, m), times(m, down(scales, m))))
    Entries, inside = _entries(Panel, held(r), c, N, top, PARTS)
    store_tile(Entries, m, inside)
    store(Status + b, gl.to_tensor(FAILED), patience == 0)
