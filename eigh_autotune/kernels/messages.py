"""What the tiles of a team send each other in one step of the resident reduction, and where it lies.

A box (see `mailbox.py`) is a list of lines of TILE words. Block i has BOUND + 1 lines: its part of A x from each
block column, then its part of the row a. The scalar lines follow. Each is cut into groups of 16 words, and a scalar
is the sum of its groups over those lines; the last group holds single words instead.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.mailbox import is_warp_waiting, poll, send, thread_index, word
from eigh_autotune.kernels.numbers import by_width, real_type
from eigh_autotune.kernels.tiles import by_thread_row, pick

TILE = gl.constexpr(128)
# Groups 0 to 2 hold x'A x, a word for each tile. These have a word for each block: x'x, v'x, w'x and a'x.
XX, VX, WX, AX = (gl.constexpr(group) for group in range(3, 7))
SINGLES = gl.constexpr(7)  # The entries of x, v, w and a at alpha.


@gluon.constexpr_function
def _scalar_lines(bound: int) -> int:
    return -(-bound * (bound + 1) // 96)


@gluon.constexpr_function
def box_words(bound: int) -> int:
    return (bound * (bound + 1) + _scalar_lines(bound)) * 128


@gluon.jit
def send_row(
    line: gl.tensor, tag: gl.tensor, row: gl.tensor, m: gl.tensor, FIRST: gl.constexpr = 0, COUNT: gl.constexpr = 8
) -> None:
    """Registers cannot be indexed, so branches find the row among the eight of each thread."""
    if COUNT == 1:
        entries = pick(by_thread_row(m), FIRST)
        layout: gl.constexpr = entries.type.layout
        owner = gl.arange(0, 16, gl.SliceLayout(1, layout))[:, None] == (row >> 2 & 15)
        columns = gl.arange(0, TILE, gl.SliceLayout(0, layout))[None, :]
        send(line + columns, entries, tag, owner, by_width(m.dtype, 4, 2))
    elif row & (64 if COUNT == 8 else COUNT // 2) == 0:
        send_row(line, tag, row, m, FIRST, COUNT // 2)
    else:
        send_row(line, tag, row, m, FIRST + COUNT // 2, COUNT // 2)


@gluon.jit
def _poll_block(
    lines: gl.tensor, blocks: gl.tensor, tag: gl.tensor, late: gl.tensor, BOUND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This thread's entries of A x and of a."""
    a, late = poll(lines + BOUND * TILE, tag, True, late)
    y, late = poll(lines, tag, True, late)
    for j in gl.static_range(1, BOUND):
        part, late = poll(lines + j * TILE, tag, True if j < 2 or (BOUND > 4 and 2 * j <= BOUND) else j < blocks, late)
        y += part
    return y, a, late


@gluon.jit
def own_words(bi: gl.tensor, bj: gl.tensor, blocks: gl.tensor, BOUND: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Where this thread polls in a box: in blocks i and j, and in how many scalar lines. One thread takes a's entry at
    alpha, which comes with the row a and moves with each step."""
    t = thread_index() & (TILE - 1)
    group = t >> 4
    forms, sums = gl.cdiv(blocks * (blocks + 1) // 2 - t, 48), gl.cdiv(blocks - (t & 15), 16)
    lines = gl.where(group < XX, forms, gl.where(group < SINGLES, sums, (t & 15 < 4).to(gl.int32)))
    moving = t == 16 * SINGLES + 3
    scalar = gl.where(moving, (blocks * (BOUND + 1) - 1) * TILE, BOUND * (BOUND + 1) * TILE + t)
    return bi * (BOUND + 1) * TILE + t, bj * (BOUND + 1) * TILE + t, scalar, moving.to(gl.int32), lines


@gluon.jit
def receive(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    own: gl.tuple,
    blocks: gl.tensor,
    edge: gl.tensor,
    patience: gl.tensor,
    BOUND: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """Waits for this thread's words: (yi, ai, yj, aj, scalar part). Once out of patience it never waits again."""
    in_i, in_j, in_scalars, moving, lines = own
    Bi, Bj, Scalars = word(Mail, box + in_i), word(Mail, box + in_j), word(Mail, box + in_scalars + moving * edge)
    zero = (tag * 0).to(real_type(tag.dtype))
    yi, ai, yj, aj, scalar = zero, zero, zero, zero, zero
    polls, waiting = 0, True
    while waiting:
        yi, ai, late = _poll_block(Bi, blocks, tag, tag * 0, BOUND)
        yj, aj, late = _poll_block(Bj, blocks, tag, late, BOUND)
        scalar, late = poll(Scalars, tag, lines > 0, late)
        for line in gl.static_range(1, _scalar_lines(BOUND)):
            part, late = poll(Scalars + line * TILE, tag, line < lines, late)
            scalar += part
        polls += 1
        waiting = is_warp_waiting(late) & (polls < patience)
    return (yi, ai, yj, aj, scalar), gl.where(polls < patience, patience, 0)
