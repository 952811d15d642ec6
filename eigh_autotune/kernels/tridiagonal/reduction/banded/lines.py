"""Vectors among the threads of a program (see `threads.py`) and among the programs of a team (see `mailbox.py`).

Threads form 16 rows, and each holds a small tile. A vector lies in a thread by row or by column, and passes from one
form to the other through a line of shared memory or of a message.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, conjugate, fma, is_complex, real_part, times
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.mailbox import poll, tagged
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import in_any_lane, load, spread, store, word_bytes


@gluon.constexpr_function
def _run(places: gl.tensor, x: Number, most: int = 4) -> int:
    return int(min(16 // word_bytes(x), places.shape[-1] if places.shape else 1, most))


@gluon.jit
def down(x: Number, m: Number) -> Number:
    """A value for each row of m, for each of its entries."""
    return spread(x, [real_part(m).shape[0], 1], real_part(m).shape)


@gluon.jit
def across(x: Number, m: Number) -> Number:
    return spread(x, [1, real_part(m).shape[1]], real_part(m).shape)


@gluon.jit
def plus_outer(m: Number, a: Number, b: Number) -> Number:
    """m + conjugate(a) b, for a by row and b by column."""
    return fma(down(conjugate(a), m), across(b, m), m)


@gluon.jit
def read(line: gl.tensor, places: gl.tensor, zero: Number, RUN: gl.constexpr = 4) -> Number:
    """From shared memory. The places come in aligned runs."""
    return load(line + word_bytes(zero) * places, zero, True, _run(places, zero, RUN))


@gluon.jit
def write(line: gl.tensor, places: gl.tensor, x: Number, mask: gl.tensor, RUN: gl.constexpr = 4) -> None:
    store(line + word_bytes(x) * places, x, mask, _run(places, x, RUN))


@gluon.jit
def send(Line: gl.tensor, places: gl.tensor, x: Number, tag: gl.tensor, mask: gl.tensor) -> None:
    """A message's line has WIDTH words, with any imaginary parts in its second half.

    The tag takes a number's last bit. Cutting that off would shrink the matrix a little in each step, so it is rounded.
    """
    if is_complex(x):
        send(Line, places, x[0], tag, mask)
        send(Line + WIDTH // 2, places, x[1], tag, mask)
    else:
        bits = x.to(tag.dtype, bitcast=True)
        store(Line + places, tagged(bits + (bits >> 1 & 1), tag), mask, _run(places, x))


@gluon.jit
def _either(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a | b


@gluon.jit
def _look(source: gl.tuple, zero: Number, late: gl.tensor) -> tuple[Number, gl.tensor]:
    """As `poll`, for runs of numbers."""
    Line, places, tag, mask = source
    if is_complex(zero):
        real, late = _look(source, zero[0], late)
        imaginary, late = _look((Line + WIDTH // 2, places, tag, mask), zero[1], late)
        return (real, imaginary), late
    else:
        x, late = poll(Line + places, tag, mask, late, _run(places, zero))
        for _ in gl.static_range(len(places.shape)):
            late = gl.reduce(late, 0, _either)
        return x, late


@gluon.jit
def receive(one: gl.tuple, other: gl.tuple, zero: Number, patience: gl.tensor) -> tuple[Number, Number, gl.tensor]:
    """Waits for two sources: each a line, places in it, a tag, and a mask. Once out of patience it waits no more."""
    a, b = times(zero, one[1].to(real_part(zero).dtype)), times(zero, other[1].to(real_part(zero).dtype))
    polls, waiting = 0, True
    while waiting:
        a, late = _look(one, zero, one[2] * 0)
        b, late = _look(other, zero, late)
        polls += 1
        waiting = in_any_lane(late & 1 != 0) & (polls < patience)
    return a, b, gl.where(polls < patience, patience, 0)


@gluon.jit
def box_of(Boxes: gl.tensor, turn: gl.tensor, WORDS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """One of two boxes, and its tag. Turns count down from one below a multiple of four, so the first tags are 1."""
    return Boxes + (turn & 1) * WORDS, (turn >> 1 & 1).to(Boxes.dtype.element_ty)
