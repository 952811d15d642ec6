"""Messages between the programs of one launch, through global memory and without fences.

The lowest bit of each word is a tag, so a word is its own ready flag. A team has four boxes and uses them in turn;
the tag flips with each round of them. Each program hears from all the others in every turn, so it may write to this
turn's box and the next without overwriting one that is still being read. Boxes start as zeros, and the first tag is 1.

Gluon's loops are meant to be the same for all threads, but a shared verdict on each poll would put a reduction and
two barriers into the one path that sets the speed. So warps poll by themselves, on scalars derived from
`thread_index`, and `gathered` turns what they got into a tensor again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.numbers import by_width, real_type, word_type

BOXES = gl.constexpr(4)
FIRST_TURN = gl.constexpr(4)
PATIENCE = gl.constexpr(1 << 23)  # Polls before a thread gives up: some seconds.


@gluon.constexpr_function
def _typed(text: str, dtype: gl.dtype) -> str:
    """Fills in PTX's name for a word (%W) and for the register that holds one (%R)."""
    wide = dtype.primitive_bitwidth == 64
    return text.replace("%W", "b64" if wide else "b32").replace("%R", "l" if wide else "r")


@gluon.jit
def thread_index() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)


@gluon.jit
def gathered(own: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Each thread's own scalar as one tensor, laid out like `index`, which has one entry per thread."""
    bits = own.to(word_type(own.dtype), bitcast=True)
    move: gl.constexpr = _typed("mov.%W $0, $1;", own.dtype)
    bits = gl.inline_asm_elementwise(move, _typed("=%R,%R,r", own.dtype), [bits, index], bits.dtype, False, 1)
    return bits.to(own.dtype, bitcast=True)


@gluon.jit
def open_box(
    team: gl.tensor, turn: gl.tensor, WORDS: gl.constexpr, tag_type: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Where this turn's box starts, and its tag."""
    return (team * BOXES + (turn & (BOXES - 1))) * WORDS, (turn >> 2 & 1).to(tag_type)


@gluon.jit
def word(Words: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Words + index in one instruction. Left to itself, the compiler spreads the sum over several in 64 bits."""
    add: gl.constexpr = by_width(Words.dtype.element_ty, "mad.wide.u32 $0, $2, 4, $1;", "mad.wide.u32 $0, $2, 8, $1;")
    return gl.inline_asm_elementwise(add, "=l,l,r", [Words.to(gl.int64), index], gl.int64, True, 1).to(Words.dtype)


@gluon.constexpr_function
def _store(run: int, dtype: gl.dtype) -> tuple[str, str]:
    """Operands come `run` at a time: unused results, addresses, words, masks."""
    words = ", ".join(f"${2 * run + word}" for word in range(run))
    store = f".v{run}.%W [${run}], {{{words}}}" if run > 1 else f".%W [$1], {words}"
    text = f"{{ .reg .pred p; setp.ne.b32 p, ${3 * run}, 0; @p st.relaxed.gpu.global{store}; }}"
    return _typed(text, dtype), _typed(",".join(kind for kind in ("=r", "l", "%R", "r") for _ in range(run)), dtype)


@gluon.jit
def send(address: gl.tensor, value: gl.tensor, tag: gl.tensor, mask: gl.tensor, RUN: gl.constexpr = 1) -> None:
    """A thread's words go in aligned runs of RUN, which share their mask."""
    bits = (value.to(tag.dtype, bitcast=True) & -2) | tag
    store: gl.constexpr = _store(RUN, tag.dtype)
    gl.inline_asm_elementwise(store[0], store[1], [address, bits, mask.to(gl.int32)], gl.int32, False, RUN)


@gluon.jit
def poll(address: gl.tensor, tag: gl.tensor, mask: gl.tensor, late: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The value, or 0 where masked, and `late` with its lowest bit set if the word has not arrived."""
    load: gl.constexpr = _typed(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.%W $0, $2; @p ld.relaxed.gpu.global.%W $0, [$1]; }", tag.dtype
    )
    arguments = (address, tag, gl.to_tensor(mask).to(gl.int32))
    bits = gl.inline_asm_elementwise(load, _typed("=%R,l,%R,r", tag.dtype), arguments, tag.dtype, False, 1) ^ tag
    return bits.to(real_type(tag.dtype), bitcast=True), late | bits


@gluon.jit
def is_warp_waiting(late: gl.tensor) -> gl.tensor:
    """Whether any thread of this warp lacks a word."""
    vote: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
    return gl.inline_asm_elementwise(vote, "=r,r", [(late & 1).to(gl.int32)], gl.int32, False, 1) != 0
