"""Tridiagonalisation with the matrix held in registers, so that its O(n^3) traffic never reaches memory.

The lower triangle is cut into TILE x TILE tiles, one program each; the programs of a matrix are a team. A team
eliminates the last block of rows (see `reflector.py`), so the next launch fits more matrices on the chip. Row k of
`Work` is replaced by its reflector.

A step is a chain of delays with one exchange in it. To shorten the chain, the tiles lag one reflector behind: they
multiply x by their stale contents, send the products, and catch up while the messages travel. Receivers correct what
they get by the reflector (v, w) that the tiles lacked, as LAPACK's blocked reduction does. `messages.py` lists
what they send, `exchange.py` works it out, and `teams.py` shares the batch among teams.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from eigh_autotune.kernels.common.clearing import cleared
from eigh_autotune.kernels.common.field import real_part
from eigh_autotune.kernels.common.numbers import by_width, tile_count, tile_position, tiles
from eigh_autotune.kernels.common.parameters import FAILED
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.exchange import (
    BETAS,
    LINES,
    ROW,
    VI,
    VJ,
    advance,
    multiply_and_send,
    publish,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.mailbox import BOXES, FIRST_TURN, PATIENCE, open_box, word
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.messages import (
    BOUNDS,
    SMALL_TEAM,
    TILE,
    Member,
    box_words,
    own_lines,
    receive,
    send_row,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.stowage import AHEAD, NEEDED, stowed, stowed_reflected, whole
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tallies import KEPT, TALLIED_ORDER, forget
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.teams import share_out
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.threads import clock, held, held_one, load, store, thread_index
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.tiles import (
    indices,
    lay_out,
    load_entry,
    load_tile,
    store_tile,
)
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.updates import find_parts


@gluon.jit(do_not_specialize=["top", "floor", "first", "end", "teams"])
def _eliminate(
    Work: gl.tensor,
    D: gl.tensor,
    E: gl.tensor,
    Status: gl.tensor,
    Mail: gl.tensor,
    top: gl.tensor,
    floor: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    teams: gl.tensor,
    N: gl.tensor,
    BOUND: gl.constexpr,
    REDUCED: gl.constexpr,
    TALLIED: gl.constexpr,
    COMPLEX: gl.constexpr,
) -> None:
    """Eliminates the rows from `top` down to just above the next multiple of TILE, or `floor`.

    i names rows, j columns. Programs past the first `teams` teams are those that `Rounds` has go ahead.
    """
    PARTS: gl.constexpr = 1 + COMPLEX
    real: gl.constexpr = Work.dtype.element_ty
    t, one, part = held(thread_index() & (TILE - 1)), held_one(), thread_index() // TILE if COMPLEX else 0
    # Four lines hold KEPT bytes of each part.
    at = lay_out(real, COMPLEX, t, TILE, LINES + 8 * BOXES * TALLIED, by_width(real, 0, AHEAD * COMPLEX))
    parts, zero = find_parts(at, REDUCED), at.zero
    blocks, program, team = gl.cdiv(top, TILE), gl.program_id(0), 0
    if program >= teams * tile_count(blocks):
        program, team = program - teams * tile_count(blocks), teams
        teams = (gl.num_programs(0) - teams * tile_count(blocks)) // tile_count(blocks - 1)
        blocks, top, first, end = blocks - 1, (blocks - 1) * TILE, 0, teams
    index = program // tile_count(blocks)
    bi, bj = tile_position(program % tile_count(blocks))
    team, base, last = (team + index) * PARTS + part, (blocks - 1) * TILE, bi == blocks - 1
    stop = gl.maximum(base, floor)
    own = Member(t, bi, bj, blocks, own_lines(t, blocks, BOUND), part)
    turn, patience = gl.to_tensor(FIRST_TURN), gl.to_tensor(PATIENCE)
    copies = at.entry + 4 * t + LINES * at.line + part * 2 * BOXES * KEPT  # Of each box's tallies, on both sides.
    if TALLIED:
        forget(copies, 2 * BOXES)

    for b in range(first + index, end, teams):
        A = Work + N.to(gl.int64) * N * b * PARTS
        i, j = indices(TILE)
        i, j = bi * TILE + i, bj * TILE + j
        m = stowed(load_tile(A + (i * N + j) * PARTS, (i < top) & (j < N), COMPLEX), at)
        alpha_i, alpha_j = top - 1 - bi * TILE, top - 1 - bj * TILE
        row_i = load(word(A, (top * N + bi * TILE) * PARTS, t * PARTS), zero, t <= alpha_i)
        row_j = load(word(A, (top * N + bj * TILE) * PARTS, t * PARTS), zero, t <= alpha_j)
        if last:
            box, tag = open_box(team, turn, one, box_words(BOUND), Mail.dtype.element_ty)
            send_row(Mail, box, tag, alpha_i, m, at, own, BOUND)
        tl.debug_barrier()  # The last matrix's lines have been read.
        publish(at, t, (alpha_i, alpha_j), (zero, zero, row_i), (zero, zero, row_j), REDUCED)

        for k in range(top, stop, -1):
            alpha_i, alpha_j = k - 1 - bi * TILE, k - 1 - bj * TILE
            box, tag = open_box(team, turn, one, box_words(BOUND), Mail.dtype.element_ty)
            turn += 1
            multiply_and_send(Mail, box, tag, m, at, own, alpha_i, BOUND, TALLIED)
            sent = clock()
            if k < top:  # At first there is no lag. The branch also keeps this work behind the sends.
                m = stowed_reflected(m, at, parts, VI, VJ)
            if last & (k - 1 > stop):
                next_box, next_tag = open_box(team, turn, one, box_words(BOUND), Mail.dtype.element_ty)
                send_row(Mail, next_box, next_tag, alpha_i - 1, m, at, own, BOUND)

            tallies = copies + 2 * KEPT * (turn & BOXES - 1) if TALLIED else None
            got, patience = receive(Mail, box, tag, own, k - 1 - base, sent, patience, tallies, BOUND)
            new_i, new_j = advance(at, own, got, (alpha_i, alpha_j), BOUND)
            store(word(A, (k * N + bj * TILE) * PARTS, t * PARTS), new_j[0], last & (t <= alpha_j))
            publish(at, t, (alpha_i - 1, alpha_j - 1), new_i, new_j, REDUCED)

        i, j = indices(TILE)
        i, j = bi * TILE + i, bj * TILE + j
        store_tile(A + (i * N + j) * PARTS, whole(stowed_reflected(m, at, parts, VI, VJ), at), i < stop)
        row, column = load_entry(at, ROW), bj * TILE + t
        store(word(A, stop * N * PARTS, column * PARTS), row, last & (column < stop))
        done = last & (column >= stop) & (column < top)
        store(word(D, b * N, column), real_part(row), done)
        store(word(E, b * N * PARTS, column * PARTS), load_entry(at, BETAS), done)
        store(Status + b, gl.to_tensor(FAILED), patience == 0)


def capacity(schedule: Schedule, occupancy: int) -> int:
    """The highest row that can be eliminated with this many tiles on each processor."""
    slots = occupancy * schedule.hardware.processors
    if schedule.double and schedule.complex and schedule.hardware.shared_memory < NEEDED:
        slots = min(slots, 1)  # That one is a lone program's.
    return TILE.value * max(blocks for blocks in range(BOUNDS.value[-1] + 1) if tiles(blocks) <= slots)


def reduce_resident(schedule: Schedule, batch: Batch, top: int, stop: int, occupancy: int) -> None:
    """Eliminates rows `top` to `stop` + 1, with up to `occupancy` tiles on each processor."""
    if top <= stop:
        return
    processors, tile = schedule.hardware.processors, TILE.value
    slots = occupancy * processors
    can_tally = not schedule.double and batch.n <= TALLIED_ORDER and schedule.hardware.shared_memory > 128 * 1024
    launches, words = [], 0
    for rounds in share_out(batch.size, triton.cdiv(top, tile), stop // tile + 1, slots, SMALL_TEAM.value):
        bound = min(bound for bound in BOUNDS.value if bound >= rounds.blocks)
        launches.append((rounds, bound, words))
        words += BOXES.value * (rounds.teams + rounds.ahead) * box_words(bound) * (1 + schedule.complex)
    mail = cleared(schedule, schedule.word, words)
    for rounds, bound, offset in launches:
        fullest = min(batch.whole, slots // tiles(rounds.blocks)) * tiles(rounds.blocks)
        schedule.launch(
            _eliminate,
            rounds.programs,
            *(batch.work, batch.diagonal, batch.betas, batch.status, mail.at(offset)),
            *(min(top, rounds.blocks * tile), stop),
            *(rounds.matrices.start, rounds.matrices.stop, rounds.teams, batch.padded),
            BOUND=bound,
            REDUCED=batch.reduced,
            TALLIED=can_tally and bound > SMALL_TEAM.value,  # Smaller teams gain nothing.
            COMPLEX=schedule.complex,
            launch_cooperative_grid=True,  # The driver refuses programs that it cannot hold all at once.
            num_warps=min(schedule.storage.itemsize, 8),
            maxnreg=168 if fullest > 2 * processors else 255,
        )
