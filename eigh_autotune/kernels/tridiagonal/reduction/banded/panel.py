"""Cuts a panel of rows back to the band, one reflector after another, by a team that holds the panel in registers.

Each program has a span of its columns. A step needs the products of every row with x (see `reflector.py`), and alpha's
column: one exchange. A finished row holds its reflector, so its product is an entry of V V'.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    conjugate,
    expanded,
    from_parts,
    minus,
    part_range,
    plus,
    real_part,
    select,
    store,
    summed,
    times,
    to_parts,
    transpose,
)
from eigh_autotune.kernels.common.parameters import FAILED
from eigh_autotune.kernels.common.split import SCALE, row_start, split, store_split
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH, embedded
from eigh_autotune.kernels.tridiagonal.reduction.banded.post import receive, send
from eigh_autotune.kernels.tridiagonal.reduction.reflector import reflect


@triton.jit(do_not_specialize=["first"])
def reflect_panel(
    first: tl.tensor,
    Work: tl.tensor,
    Pairs: tl.tensor,
    Gram: tl.tensor,
    Edge: tl.tensor,
    Mail: tl.tensor,
    Status: tl.tensor,
    top: tl.tensor,
    length: tl.tensor,
    N: tl.tensor,
    SPAN: tl.constexpr,
    TEAM: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """The panel starts at row `top`. A reflector's last entry takes the place of beta, which goes to `Edge`."""
    PARTS: tl.constexpr = 1 + COMPLEX
    ROWS: tl.constexpr = WIDTH // PARTS
    real: tl.constexpr = Work.dtype.element_ty
    b, own, team = (first + tl.program_id(1)).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    i, j, parts = tl.arange(0, ROWS), own * SPAN + tl.arange(0, SPAN), part_range(own * SPAN, SPAN, COMPLEX)[None, :]
    Panel = Work + (b * N + top) * N * PARTS + (i[:, None] * N * PARTS + parts)
    m = from_parts(tl.load(Panel, parts < top * PARTS, 0.0), COMPLEX)
    line, sender, is_heard = tl.arange(0, WIDTH), tl.arange(0, TEAM)[:, None], top > 0
    for row in range(ROWS - 1, -1, -1):
        pivot = top - ROWS + row
        box, tag = ((first + tl.program_id(1)) * 2 + row % 2) * (TEAM + 1) * WIDTH, pivot + 1
        x = select(j < pivot, summed(select(i[:, None] == row, m, 0.0), 0), 0.0)
        send(Mail, box + own * WIDTH + line, to_parts(summed(times(m, expanded(conjugate(x), 0)), 1)), tag)
        if own == team - 1:
            send(Mail, box + team * WIDTH + line, to_parts(summed(select(j[None, :] == pivot, m, 0.0), 1)), tag)
        lines, is_heard = receive(Mail, box + sender * WIDTH + line[None, :], sender <= team, tag, is_heard, real)
        dots, column = tl.split(tl.sum(tl.join(tl.where(sender < team, lines, 0.0), tl.where(sender == team, lines, 0.0)), 0))
        dots, column = from_parts(dots, COMPLEX), from_parts(column, COMPLEX)
        beta, scale, v_last = reflect(summed(select(i == row, column, 0.0)), tl.sum(tl.where(i == row, real_part(dots), 0.0)))
        v = expanded(select(j == pivot, v_last, times(x, scale)), 0)
        weights = plus(times(dots, scale), times(conjugate(v_last), column))
        m = minus(m, times(expanded(select(i < row, weights, 0.0), 1), v))
        m = select((i == row)[:, None] & (j <= pivot)[None, :], v, m)
        if own == 0:
            store(Gram + ((b * ROWS + i) * ROWS + row) * PARTS, select(i > row, weights, 0.0), None)
            store(Edge + (b * N + pivot) * PARTS, beta, None)
    tl.store(Panel, to_parts(m), parts < top * PARTS)
    v = transpose(conjugate(select(j[None, :] <= top - ROWS + i[:, None], m, 0.0)))
    tall = split(embedded(to_parts(v), COMPLEX) * SCALE)
    store_split(row_start(Pairs, 2 * b * length, WIDTH), part_range(own * SPAN, SPAN, COMPLEX), line, WIDTH, tall, None)
    tl.store(Status + b, FAILED, ~is_heard)
