"""Messages between the programs of one launch, through global memory and without fences.

The lowest bit of each word is a tag, so a word is its own ready flag. A team has four boxes and uses them in turn;
the tag flips with each round of them. Each program hears from all the others in every turn, so it may write to this
turn's box and the next without overwriting one that is still being read. Boxes start as zeros, and the first tag is 1.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.numbers import by_width, real_type
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import load, store

BOXES = gl.constexpr(4)
FIRST_TURN = gl.constexpr(4)
PATIENCE = gl.constexpr(1 << 23)  # Polls before a thread gives up: some seconds.


@gluon.jit
def open_box(
    team: gl.tensor, turn: gl.tensor, one: gl.tensor, WORDS: gl.constexpr, tag_type: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where this turn's box starts, and its tag. With a `held` 1, tagging a word takes one instruction and not two."""
    return (team * BOXES + (turn & (BOXES - 1))) * WORDS, (turn >> 2 & one).to(tag_type)


@gluon.jit
def word(Words: gl.tensor, start: gl.tensor, index: gl.tensor = 0) -> gl.tensor:
    """Words + start + index. Left to itself, the compiler adds in 64 bits and spends registers on partial sums."""
    size: gl.constexpr = by_width(Words.dtype.element_ty, "4", "8")
    add: gl.constexpr = "{ .reg .b32 i; add.u32 i, $2, $3; mad.wide.u32 $0, i, " + size + ", $1; }"
    operands = [Words.to(gl.int64), start, gl.to_tensor(index)]
    return gl.inline_asm_elementwise(add, "=l,l,r,r", operands, gl.int64, True, 1).to(Words.dtype)


@gluon.jit
def tagged(value: gl.tensor, tag: gl.tensor) -> gl.tensor:
    return (value.to(tag.dtype, bitcast=True) & -2) | tag


@gluon.jit
def send(address: gl.tensor, value: gl.tensor, tag: gl.tensor, mask: gl.tensor = True) -> None:
    store(address, tagged(value, tag), mask)


@gluon.jit
def poll(
    address: gl.tensor, tag: gl.tensor, mask: gl.tensor, late: gl.tensor, RUN: gl.constexpr = 1
) -> tuple[gl.tensor, gl.tensor]:
    """The value, or 0 where masked, and `late` with its lowest bit set if the word has not arrived."""
    bits = load(address, tag, mask, RUN) ^ tag
    return bits.to(real_type(tag.dtype), bitcast=True), late | bits
