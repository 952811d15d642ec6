"""Takes the band to a tridiagonal matrix, by a chain of programs that hold it in registers.

A sweep cuts row k back to one entry. Its reflector makes a bulge in the next block of the band, the next reflector cuts
back the bulge's last row, and so on to the matrix's corner. Program j makes reflector j of each sweep. It holds the
diagonal block that the reflector acts on, and the block of the same columns in the rows after it.

After a sweep every block moves by one row and column. An index keeps its place modulo the block's size, so the one that
comes just replaces the one that goes. A program passes its reflector on, and passes back the column that goes.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    Number,
    conjugate,
    expanded,
    fma,
    from_parts,
    inner,
    is_complex,
    load,
    minus,
    real_part,
    select,
    store,
    summed,
    times,
    to_parts,
    transpose,
)
from eigh_autotune.kernels.common.parameters import FAILED
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH
from eigh_autotune.kernels.tridiagonal.reduction.banded.post import receive, send
from eigh_autotune.kernels.tridiagonal.reduction.reflector import reflect

BOX = tl.constexpr(2 * WIDTH.value)  # Two lines. A program has a box for each neighbour.


@triton.jit
def _band(A: tl.tensor, Edge: tl.tensor, i: tl.tensor, j: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    """Entries on or below the diagonal, with 0 outside the band or the matrix."""
    PARTS: tl.constexpr = 1 + COMPLEX
    at = tl.where(i - j == WIDTH // PARTS, Edge + j * PARTS, A + (i * N + j) * PARTS)
    return load(at, (j >= 0) & (i < N) & (i - j <= WIDTH // PARTS), COMPLEX)


@triton.jit
def _places(box: tl.tensor) -> tl.tensor:
    return box * BOX + 2 * tl.arange(0, WIDTH)[:, None] + tl.arange(0, 2)[None, :]


@triton.jit
def _send_lines(Mail: tl.tensor, box: tl.tensor, a: Number, b: Number, tag: tl.tensor) -> None:
    send(Mail, _places(box), tl.join(to_parts(a), to_parts(b)), tag)


@triton.jit
def _receive_lines(
    Mail: tl.tensor, box: tl.tensor, is_sent: tl.tensor, tag: tl.tensor, is_heard: tl.tensor, like: Number
) -> tuple[Number, Number, tl.tensor]:
    places = _places(box)
    lines, is_heard = receive(Mail, places, is_sent & (places >= 0), tag, is_heard, real_part(like).dtype)
    a, b = tl.split(lines)
    return from_parts(a, is_complex(like)), from_parts(b, is_complex(like)), is_heard


@triton.jit(do_not_specialize=["first"])
def chase(
    first: tl.tensor,
    Work: tl.tensor,
    Edge: tl.tensor,
    Reflectors: tl.tensor,
    D: tl.tensor,
    E: tl.tensor,
    Mail: tl.tensor,
    Status: tl.tensor,
    N: tl.tensor,
    VECTORS: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """With VECTORS, it keeps the reflectors for `diamonds.py`."""
    PARTS: tl.constexpr = 1 + COMPLEX
    SIZE: tl.constexpr = WIDTH // PARTS
    b, own, team = (first + tl.program_id(1)).to(tl.int64), tl.program_id(0), tl.num_programs(0)
    A, Edge, t = Work + b * N * N * PARTS, Edge + b * N * PARTS, tl.arange(0, SIZE)
    box, line = 2 * ((first + tl.program_id(1)) * team + own), tl.arange(0, WIDTH)
    Reflectors += b * (team * (team + 1) // 2) * SIZE * WIDTH

    index = N - 2 - own * SIZE - (N - 2 - t & SIZE - 1)
    i, j = index[:, None], index[None, :]
    block = _band(A, Edge, tl.maximum(i, j), tl.minimum(i, j), N, COMPLEX)
    block, after = select(i < j, conjugate(block), block), _band(A, Edge, i + SIZE, j, N, COMPLEX)
    tl.store(D + b * N + N - 1, tl.load(A + (N * N - 1) * PARTS), own == 0)
    if VECTORS:  # The last diamonds lack a sweep.
        tl.store(Reflectors + ((team * (team + 1) // 2 - own) * SIZE - 1) * WIDTH + line, 0.0)

    is_heard = N > 0
    for k in range(N - 1, own * SIZE, -1):
        pivot = k - 1
        goes = t == pivot % SIZE
        u, weights, is_heard = _receive_lines(Mail, box, own > 0, k, is_heard, block)
        weights = select((own == 0) & (t == (pivot + 1) % SIZE), 1.0, weights)
        row, y = summed(times(expanded(weights, 1), after), 0), summed(times(expanded(u, 1), after), 0)
        x = select(goes, 0.0, row)
        beta, scale, v_last = reflect(summed(select(goes, row, 0.0)), tl.sum(inner(x, x)))
        v = select(goes, v_last, times(x, scale))
        has_next = k > (own + 1) * SIZE
        if has_next:  # With the weights that give the next program its row.
            weights = times(v, times(conjugate(v_last), -1.0))
            _send_lines(Mail, box + 2, v, select(goes, 1.0 - inner(v_last, v_last), weights), k)
        if VECTORS:
            group = pivot // SIZE
            diamond = group * (group + 1) // 2 + group - own
            tl.store(Reflectors + (diamond * SIZE + pivot % SIZE) * WIDTH + line, to_parts(v))

        after = minus(after, times(expanded(conjugate(u), 1), expanded(y, 0)))
        after = minus(after, times(expanded(summed(times(after, expanded(conjugate(v), 0)), 1), 1), expanded(v, 0)))
        y = summed(times(expanded(v, 1), block), 0)
        w = minus(times(v, 0.5 * tl.sum(inner(v, y))), y)
        block = fma(expanded(conjugate(w), 1), expanded(v, 0), fma(expanded(conjugate(v), 1), expanded(w, 0), block))
        row = summed(select(goes[:, None], block, 0.0), 0)
        corner = tl.sum(tl.where(goes, real_part(row), 0.0))
        if own > 0:
            column = select(goes, beta, summed(select(goes[None, :], after, 0.0), 1))
            _send_lines(Mail, box - 1, column, select(goes, corner, column), k)
        else:
            tl.store(D + b * N + pivot, corner)
            store(E + (b * N + pivot) * PARTS, beta, None)

        # The two lines differ where they cross the diagonal: one has the next program's beta, and one its corner.
        with_beta, column, is_heard = _receive_lines(Mail, box + 1, has_next, k, is_heard, block)
        block = select(goes[None, :], expanded(column, 1), select(goes[:, None], expanded(conjugate(column), 0), block))
        after = select(goes[:, None], expanded(select(goes, with_beta, row), 0), select(goes[None, :], 0.0, after))
    tl.store(Status + b, FAILED, ~is_heard)
