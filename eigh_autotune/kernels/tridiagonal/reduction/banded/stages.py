"""The launches of the two stages."""

from functools import partial
from typing import Any

import triton

from eigh_autotune.kernels.common.clearing import cleared
from eigh_autotune.kernels.common.numbers import tiles
from eigh_autotune.kernels.common.split import part_type
from eigh_autotune.kernels.runtime.schedule import Buffer, Parameter, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.banded import trailing
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH, diagonals
from eigh_autotune.kernels.tridiagonal.reduction.banded.chase import BOX, chase
from eigh_autotune.kernels.tridiagonal.reduction.banded.panel import LANES, SPAN, reflect_panel

MOST_SHARES = 8  # Programs that may share a block of A V, so that a small matrix fills the chip too.
PANEL = {"num_warps": 8, "maxnreg": 255}
CROWDED = 128  # Registers of a thread in the chase, if the chip holds its programs no other way.


def fits(schedule: Schedule, padded: int) -> bool:
    """Whether the chip holds each team."""
    holds_the_band = padded // diagonals(schedule) <= _room(schedule, _chasing_warps(schedule), CROWDED)
    return holds_the_band and _panel_team(schedule, padded) <= _room(schedule, *PANEL.values())


def _room(schedule: Schedule, warps: int, registers: int) -> int:
    """The programs that the chip holds at once."""
    return 65536 // (32 * warps * registers) * schedule.hardware.processors


def _launch_teams(
    schedule: Schedule, kernel: Any, team: int, size: int, *arguments: Buffer | Parameter | int, **settings: int
) -> None:
    """A team for each of `size` matrices, as many at a time as the chip holds. The kernel is told the first."""
    at_once = _room(schedule, settings["num_warps"], settings["maxnreg"]) // team
    for first in range(0, size, at_once):
        grid = (team, min(at_once, size - first))
        schedule.launch(kernel, grid, first, *arguments, launch_cooperative_grid=True, **settings)


def _chasing_warps(schedule: Schedule) -> int:
    """So that a thread has at most 64 registers of the band."""
    return 8 if schedule.double and not schedule.complex else 4


def _panel_team(schedule: Schedule, columns: int) -> int:
    return int(triton.cdiv(columns * (1 + schedule.complex), SPAN.value))


def reduce_to_band(schedule: Schedule, batch: Batch, edge: Buffer) -> None:
    """Leaves the band in `batch.work`, but for its outermost diagonal, which is in `edge`."""
    size, padded, step, width = batch.size, batch.padded, diagonals(schedule), WIDTH.value
    team = max(triton.next_power_of_2(_panel_team(schedule, padded - step)), LANES.value)
    gram = schedule.reserve(schedule.storage, size, step, step)
    mail = cleared(schedule, schedule.word, size * 2 * (team + 1) * width)
    for top in range(padded - step, 0, -step):
        arguments = (batch.work, gram, edge, mail, batch.status, top, padded)
        settings = {"TEAM": team, "COMPLEX": schedule.complex, **PANEL}
        _launch_teams(schedule, reflect_panel, _panel_team(schedule, top), size, *arguments, **settings)
        with schedule.scratch():
            _apply_panel(schedule, batch, gram, top)


def _apply_panel(schedule: Schedule, batch: Batch, gram: Buffer, top: int) -> None:
    size, width, parts = batch.size, WIDTH.value, 1 + schedule.complex
    rows, depth = 128 if schedule.storage.itemsize == 4 else 64, 128 // schedule.real.itemsize
    blocks = triton.cdiv(top, rows)
    shares = min(max(256 * schedule.hardware.processors // (blocks * rows), 1), MOST_SHARES)
    span, length = triton.cdiv(blocks, shares) * rows, blocks * rows * parts
    shares = triton.cdiv(top, span)
    pairs = schedule.reserve(schedule.real, size, 2, length, width).view(part_type(schedule.real))
    small = schedule.reserve(schedule.real, size, 2, width, width)
    products = schedule.reserve(schedule.real, size, shares, length, width)
    forms = schedule.reserve(schedule.real, size, shares * blocks, width, width)

    launch, scale = partial(schedule.launch, COMPLEX=schedule.complex), (batch.norm, batch.largest)
    piped = {"ROWS": rows, "num_warps": schedule.product_warps(), "num_stages": schedule.hardware.stages()}
    sizes, tall, warps = (length, batch.padded), (length // width, size), schedule.product_warps(4 << schedule.double)
    launch(trailing.gather, tall, batch.work, pairs, top, *sizes)
    arguments = (batch.work, pairs, products, forms, *scale, top, span, *sizes)
    launch(trailing.multiply, (blocks * shares, size), *arguments, STEP=depth, **piped)
    launch(trailing.add_forms, (width + 1, size), forms, gram, small, blocks * shares, num_warps=warps)
    schedule.launch(trailing.combine, tall, pairs, products, small, shares, length, num_warps=warps)
    grid = (tiles(blocks) * rows * parts // (2 * depth), size)
    launch(trailing.update, grid, batch.work, pairs, *scale, top, *sizes, DEPTH=depth, **piped)


def chase_bulges(schedule: Schedule, batch: Batch, edge: Buffer, vectors: bool) -> None:
    """The reflectors wait in the caller's vectors, of which they fill about half."""
    team, warps = batch.padded // diagonals(schedule), _chasing_warps(schedule)
    mail = cleared(schedule, schedule.word, batch.size * team * 2 * BOX.value)
    _launch_teams(
        *(schedule, chase, team, batch.size),
        *(batch.work, edge, batch.call.vectors, batch.diagonal, batch.betas, mail, batch.status, batch.padded),
        VECTORS=vectors,
        COMPLEX=schedule.complex,
        num_warps=warps,
        maxnreg=255 if batch.whole * team <= _room(schedule, warps, 255) else CROWDED,
    )
