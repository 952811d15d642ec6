"""Sums of fp32 messages that the memory system adds up, so that a large team polls two words in place of many.

Floats would add in any order and give other bits each time, so a tally is in fixed point. One word cannot span the
range of A x, since x is not normalised: a term goes to the tally's wide word, or if it is small to its fine one. The
lowest bits count the terms. Words are never cleared: each receiver keeps what it last read, and takes the difference.

`Words` is a thread's wide word in a box (`mailbox.py`), and `last` its copy in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import count, load, store
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import pick

APART = gl.constexpr(1024)  # Bytes from a wide word to its fine word.
KEPT = gl.constexpr(2048)  # Bytes for a copy of a block's tallies.
COUNT_BITS = gl.constexpr(5)
TALLIED_ORDER = 1 << 13
# Units. Entries are below 2^4 (`conditioning.py`), so up to that order no sum reaches 2^34.
WIDE, FINE = gl.constexpr(2.0**-24), gl.constexpr(2.0**-54)
SMALL = gl.constexpr(0.5)  # 31 such terms fit the fine word, and a larger one loses no bit in the wide word.


@gluon.jit
def add_term(Words: gl.tensor, term: gl.tensor) -> None:
    small = gl.abs(term) < SMALL
    scaled = term * gl.where(small, 1 / FINE, 1 / WIDE)
    units = gl.inline_asm_elementwise("cvt.rni.s64.f32 $0, $1;", "=l,f", [scaled], gl.int64, True, 1)
    operands = [Words.to(gl.int64) + gl.where(small, APART, 0), units << COUNT_BITS | 1]
    gl.inline_asm_elementwise("red.relaxed.gpu.global.add.u64 [$1], $2;", "=r,l,l", operands, gl.int32, False, 1)


@gluon.jit
def read_tally(Words: gl.tensor) -> gl.tensor:
    """Both words, from a box or from shared memory."""
    offsets = APART * count(2)
    return load(Words + (offsets // 4 if Words.dtype.is_ptr() else offsets), gl.full([], 0, gl.int64))


@gluon.jit
def terms_in(words: gl.tensor) -> gl.tensor:
    """Only the lowest COUNT_BITS mean anything."""
    return gl.sum(words.to(gl.int32), 0)


@gluon.jit
def is_short(words: gl.tensor, terms: gl.tensor) -> gl.tensor:
    """1 until that many terms have come, and then 0."""
    return gl.minimum((terms_in(words) - terms) & (1 << COUNT_BITS) - 1, 1)


@gluon.jit
def forget(last: gl.tensor, COPIES: gl.constexpr) -> None:
    """Makes copies of tallies to which nothing has been added."""
    store(last + APART * count(2 * COPIES), gl.full([], 0, gl.int64))


@gluon.jit
def settle(words: gl.tensor, last: gl.tensor) -> gl.tensor:
    """The sum of the terms that have come since the last time."""
    sums = ((words - read_tally(last)) >> COUNT_BITS).to(gl.float32)
    store(last + APART * count(2), words)
    return pick(sums, 0) * WIDE + pick(sums, 1) * FINE
