"""The launches of the two stages."""

from functools import partial

import triton

from eigh_autotune.kernels.common.clearing import cleared
from eigh_autotune.kernels.common.split import part_type
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.banded import trailing
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH, diagonals
from eigh_autotune.kernels.tridiagonal.reduction.banded.chase import BOX, chase
from eigh_autotune.kernels.tridiagonal.reduction.banded.lines import launch_teams, room
from eigh_autotune.kernels.tridiagonal.reduction.banded.panel import LANES, SPAN, reflect_panel

MOST_SHARES = 8
TUNE = {}


def _chasing(schedule: Schedule) -> int:
    """Warps, so that a thread holds at most 64 registers of the band."""
    return 8 if schedule.double and not schedule.complex else 4


def _span(schedule: Schedule) -> int:
    return int(SPAN.value) // (1 + schedule.complex)


def fits(schedule: Schedule, padded: int) -> bool:
    """Whether the chip holds each team."""
    in_the_chase = padded // diagonals(schedule) <= room(schedule, _chasing(schedule), 128)
    return in_the_chase and triton.cdiv(padded, _span(schedule)) <= room(schedule, 8, 255)


def reduce_to_band(schedule: Schedule, batch: Batch, edge: Buffer) -> None:
    size, padded, step, width, span = batch.size, batch.padded, diagonals(schedule), WIDTH.value, _span(schedule)
    parts, processors, narrow = 1 + schedule.complex, schedule.hardware.processors, schedule.storage.itemsize == 4
    rows, length = TUNE.get("rows", 128 if narrow else 64), triton.cdiv(padded, span) * span * parts
    team = max(triton.next_power_of_2(triton.cdiv(padded - step, span)), LANES.value)
    most = min(
        MOST_SHARES * triton.cdiv(padded, rows), max(TUNE.get("fill", 2) * processors, triton.cdiv(padded, rows))
    )
    pairs = schedule.reserve(schedule.real, size, 2, length, width).view(part_type(schedule.real))
    gram, small = (
        schedule.reserve(schedule.storage, size, step, step),
        schedule.reserve(schedule.real, size, 2, width, width),
    )
    shares, forms = (schedule.reserve(schedule.real, size, most, count, width) for count in (rows * parts, width))
    mail, scale = cleared(schedule, schedule.word, size * 2 * (team + 1) * width), (batch.norm, batch.largest)
    launch, chunk = partial(schedule.launch, COMPLEX=schedule.complex), 128 // schedule.real.itemsize
    for top in range(padded - step, 0, -step):
        blocks = triton.cdiv(top, rows)
        each = triton.cdiv(blocks, min(most // blocks, MOST_SHARES, blocks)) * rows
        count = triton.cdiv(top, each)
        launch_teams(
            *(schedule, reflect_panel, triton.cdiv(top, span), size),
            *(batch.work, gram, edge, mail, batch.status, top, padded),
            TEAM=team,
            COMPLEX=schedule.complex,
            num_warps=8,
            maxnreg=255,
        )
        grid = (blocks * rows * parts // width, size)
        launch(trailing.gather, grid, batch.work, pairs, top, length, padded)
        launch(
            trailing.multiply,
            (blocks * count, size),
            *(batch.work, pairs, shares, forms, *scale, top, each, length, padded),
            ROWS=rows,
            CHUNK=TUNE.get("chunk", chunk),
            num_warps=schedule.product_warps(TUNE.get("mwarps", 4 << schedule.double)),
            num_stages=TUNE.get("mstages", 3),
        )
        launch(
            trailing.add_forms,
            (width + 1, size),
            forms,
            gram,
            small,
            blocks * count,
            num_warps=schedule.product_warps(4 << schedule.double),
        )
        schedule.launch(
            trailing.combine,
            grid,
            pairs,
            shares,
            small,
            count,
            length,
            num_warps=schedule.product_warps(4 << schedule.double),
        )
        columns = TUNE.get("columns", 64)
        launch(
            trailing.update,
            (blocks * (blocks + 1) // 2 * rows * parts // columns, size),
            *(batch.work, pairs, *scale, top, length, padded),
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=TUNE.get("depth", chunk),
            num_warps=schedule.product_warps(TUNE.get("uwarps", 4)),
            num_stages=TUNE.get("ustages", 2),
        )


def chase_bulges(schedule: Schedule, batch: Batch, edge: Buffer, vectors: bool) -> None:
    """The reflectors wait in the caller's vectors, of which they fill about half."""
    team, warps = batch.padded // diagonals(schedule), TUNE.get("cwarps", _chasing(schedule))
    launch_teams(
        *(schedule, chase, team, batch.size),
        *(batch.work, edge, batch.call.vectors, batch.diagonal, batch.betas),
        *(cleared(schedule, schedule.word, batch.size * team * 2 * BOX.value), batch.status, batch.padded),
        VECTORS=vectors,
        COMPLEX=schedule.complex,
        num_warps=warps,
        maxnreg=255 if batch.whole * team <= room(schedule, warps, 255) else 128,
    )
