"""What the tiles of a team send each other in one step of the resident reduction, and where it lies.

A box (see `mailbox.py`) is a list of lines of TILE words. Block i has BOUND + 1 lines: its part of A x from each
block column, then its part of the row a. TALLIED parts (`tallies.py`) share the first four of them. The scalar lines
follow. Each starts with eight groups of words, and a scalar is the sum of its groups over those lines; the last group
holds single words instead.

All words are real. The two halves of a complex tile's threads each send and receive one part, in boxes of their own.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.field import Number, is_complex
from eigh_autotune.kernels.common.numbers import by_width, real_type, tile_count
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.mailbox import BOXES, poll, send, tagged, word
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.stowage import whole
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tallies import (
    KEPT,
    add_term,
    is_short,
    read_tally,
    settle,
    terms_in,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import clock, count, in_any_lane, store, word_bytes
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import Place, by_row, column_offsets, only, total

TILE = gl.constexpr(128)
BOUNDS = gl.constexpr((3, 4, 5, 6, 7, 8, 16, 28))  # A variant of the kernel serves block counts up to its BOUND.
SMALL_TEAM = gl.constexpr(8)  # The variants up to this BOUND all round alike, and so do those above it.
# Groups 0 to 2 hold x'A x, a word for each tile. These have a word for each block: x'x, v'x, w'x and a'x.
XX, VX, WX, AX = (gl.constexpr(group) for group in range(3, 7))
SINGLES = gl.constexpr(7)  # The entries of x, v, w and a at alpha.
FLIGHT = gl.constexpr(64)  # Cycles, for each block, until the messages of a large team have arrived. Tallies take half.


class Member(NamedTuple):
    """A thread of a team."""

    t: gl.tensor  # The entry of each line that it owns.
    bi: gl.tensor  # Its tile's block row and block column.
    bj: gl.tensor
    blocks: gl.tensor
    lines: gl.tensor  # From `own_lines`.
    part: gl.tensor  # 1 if it carries imaginary parts.


@gluon.constexpr_function
def _fewest(bound: int) -> int:
    """Blocks of the smallest team that a variant serves: one that goes ahead of the next smallest."""
    return max(other for other in (2, *BOUNDS.value) if other < bound)


@gluon.constexpr_function
def group_words(bound: int) -> int:
    """A narrow group takes fewer shuffles to add up, and more lines."""
    return 4 if bound <= SMALL_TEAM.value else 16


@gluon.constexpr_function
def _scalar_lines(bound: int) -> int:
    return -(-bound * (bound + 1) // (6 * group_words(bound)))


@gluon.constexpr_function
def box_words(bound: int) -> int:
    return (bound * (bound + 1) + _scalar_lines(bound)) * 128


@gluon.jit
def line(block: gl.tensor, part: gl.tensor, BOUND: gl.constexpr) -> gl.tensor:
    return (block * (BOUND + 1) + part) * TILE


@gluon.jit
def slot(group: gl.tensor, index: gl.tensor, BOUND: gl.constexpr, GROUPS: gl.constexpr = 1) -> gl.tensor:
    """Where a scalar's word lies."""
    WORDS: gl.constexpr = GROUPS * group_words(BOUND)
    return (BOUND * (BOUND + 1) + index // WORDS) * TILE + group * group_words(BOUND) + index % WORDS


@gluon.jit
def send_part(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    part: gl.tuple,
    t: gl.tensor,
    y: gl.tensor,
    BOUND: gl.constexpr,
    TALLIED: gl.constexpr,
) -> None:
    """This thread's entry of A x, for a block row and from a block column."""
    if TALLIED:
        add_term(word(Mail, box + line(part[0], 0, BOUND), 2 * t), y)
    else:
        send(word(Mail, box + line(part[0], part[1], BOUND), t), y, tag)


@gluon.jit
def _send_among(
    Runs: gl.tuple, tag: gl.tensor, row: gl.tensor, m: Number, at: Place, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> None:
    """Registers cannot be indexed, so branches find the row among the eight of each thread."""
    if COUNT == 1:
        entries = total(only(whole(m, at), by_row(count(8) == FIRST)), 0)
        for part in gl.static_range(len(Runs)):
            words = tagged(entries[part] if is_complex(entries) else entries, tag)
            store(Runs[part] + column_offsets(TILE), words, True, by_width(tag.dtype, 4, 2), FIRST)
    elif row & (64 if COUNT == 8 else COUNT // 2) == 0:
        _send_among(Runs, tag, row, m, at, FIRST, COUNT // 2)
    else:
        _send_among(Runs, tag, row, m, at, FIRST + COUNT // 2, COUNT // 2)


@gluon.jit
def send_row(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    row: gl.tensor,
    m: Number,
    at: Place,
    own: Member,
    BOUND: gl.constexpr,
) -> None:
    """Sends a row of the stowed tile as its block of a. The threads that hold it send both parts."""
    WIDTH: gl.constexpr = word_bytes(m)
    APART: gl.constexpr = BOXES * box_words(BOUND)
    start = box - own.part * APART + line(own.bj, BOUND, BOUND)
    if at.row == at.start + WIDTH * (row & 60):
        Runs = word(Mail, start, (at.column - at.start) >> (WIDTH // 4 + 1))
        _send_among((Runs, Runs + APART) if is_complex(at.zero) else (Runs,), tag, row, m, at, 0, 8)


@gluon.jit
def _poll_block(
    Lines: gl.tensor, own: Member, before: gl.tensor, tag: gl.tensor, late: gl.tensor, BOUND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This thread's entries of A x and of a. The first is a tally if `before` counts its earlier terms."""
    a, late = poll(Lines + BOUND * TILE, tag, True, late)
    if before is None:
        y, late = poll(Lines, tag, True, late)
        for j in gl.static_range(1, BOUND):
            part, late = poll(Lines + j * TILE, tag, True if j < _fewest(BOUND) else j < own.blocks, late)
            y += part
    else:
        y = read_tally(word(Lines, 0, own.t))
        late |= is_short(y, before + own.blocks)
    return y, a, late


@gluon.jit
def own_lines(t: gl.tensor, blocks: gl.tensor, BOUND: gl.constexpr) -> gl.tensor:
    """In how many scalar lines thread t has a word."""
    WORDS: gl.constexpr = group_words(BOUND)
    forms, sums = gl.cdiv(tile_count(blocks) - t, 3 * WORDS), gl.cdiv(blocks - t % WORDS, WORDS)
    return gl.where(t < XX * WORDS, forms, gl.where(t < SINGLES * WORDS, sums, (t < SINGLES * WORDS + 4).to(gl.int32)))


@gluon.jit
def receive(
    Mail: gl.tensor,
    box: gl.tensor,
    tag: gl.tensor,
    own: Member,
    edge: gl.tensor,
    sent: gl.tensor,
    patience: gl.tensor,
    last: gl.tensor,
    BOUND: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """Waits for this thread's words: (yi, ai, yj, aj, scalar part). Once out of patience it never waits again.

    `last` is where it keeps this box's two tallies, or None.
    """
    t, bi, bj, blocks, lines, _ = own
    if BOUND > SMALL_TEAM:  # A poll that comes too soon delays the very words that it waits for.
        while clock() - sent < ((FLIGHT if last is None else FLIGHT // 2) * blocks).to(gl.uint32):
            pass
    Bi, Bj = word(Mail, box + line(bi, 0, BOUND), t), word(Mail, box + line(bj, 0, BOUND), t)
    # One thread takes a's entry at alpha, which comes with the row a.
    at = gl.where(t == SINGLES * group_words(BOUND) + 3, line(blocks, -1, BOUND) + edge, line(BOUND, 0, BOUND) + t)
    Scalars = word(Mail, box, at)
    zero = (tag * 0).to(real_type(tag.dtype))
    yi, ai, yj, aj, scalar = zero, zero, zero, zero, zero
    if last is None:
        before: gl.constexpr = (None, None)
    else:
        yi, yj = read_tally(last), read_tally(last + KEPT)
        before = terms_in(yi), terms_in(yj)
    polls, waiting = 0, True
    while waiting:
        scalar, late = poll(Scalars, tag, lines > 0, tag * 0)
        for index in gl.static_range(1, _scalar_lines(BOUND)):
            part, late = poll(Scalars + index * TILE, tag, index < lines, late)
            scalar += part
        yi, ai, late = _poll_block(Bi, own, before[0], tag, late, BOUND)
        yj, aj, late = _poll_block(Bj, own, before[1], tag, late, BOUND)
        polls += 1
        waiting = in_any_lane(late & 1 != 0) & (polls < patience)
    if last is not None:
        yi, yj = settle(yi, last), settle(yj, last + KEPT)
    return (yi, ai, yj, aj, scalar), gl.where(polls < patience, patience, 0)
