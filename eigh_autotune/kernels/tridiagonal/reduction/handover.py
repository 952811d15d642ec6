"""Householder tridiagonalisation, from the last row up. The less of the matrix is left, the closer it is kept."""

from collections.abc import Callable, Iterator

from eigh_autotune.kernels.common.numbers import tiles
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.banded import stages
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.messages import TILE
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.resident import capacity, reduce_resident
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.solo import reduce_solo, solo_capacity
from eigh_autotune.kernels.tridiagonal.reduction.phases import take_phases
from eigh_autotune.kernels.tridiagonal.reduction.streamed import reduce_streamed

Guests = Callable[[int], int]  # The programs for each matrix that could start on the reflectors above a row.
STREAMED_ROWS = 1400  # For one matrix, so many cost as much as going through a band.
LAST_SHARE = 4  # The last rows, 1 in so many, take long enough to hide the guests.


def reduce(schedule: Schedule, batch: Batch, occupancy: int, guests: Guests | None) -> Iterator[int]:
    """Fills `batch.diagonal` and `batch.subdiagonal`, and leaves reflector k in row k of `batch.work`.

    Yields rows above which the reflectors are final: the lull, if the chip has room for the guests, and then 0.
    """
    occupancy = min(occupancy, _most_tiles(schedule))
    top = min(batch.n - 1, capacity(schedule, occupancy))
    in_one_program = min(top, solo_capacity(schedule, batch.whole))
    reduce_streamed(schedule, batch, top)
    if guests and (lull := _lull(schedule, batch, top, in_one_program, guests)):
        reduce_resident(schedule, batch, top, lull, occupancy)
        top = lull
        yield lull
    reduce_resident(schedule, batch, top, in_one_program, occupancy)
    reduce_solo(schedule, batch, in_one_program)
    if schedule.complex:
        take_phases(schedule, batch)
    yield 0


def reduce_in_two_stages(schedule: Schedule, batch: Batch, vectors: bool) -> Iterator[int]:
    """As `reduce`, but the reflectors in `batch.work` only leave a band."""
    edge = schedule.reserve(schedule.storage, batch.size, batch.padded)
    with schedule.stage("band"):
        stages.reduce_to_band(schedule, batch, edge)
    with schedule.stage("chase"):
        stages.chase_bulges(schedule, batch, edge, vectors)
        if schedule.complex:
            take_phases(schedule, batch)
    yield 0


def is_band_quicker(schedule: Schedule, batch: int, n: int, vectors: bool) -> bool:
    """A band has longer chains of steps, which a few matrices share, and it doubles the back-transformation."""
    streamed = n - 1 - capacity(schedule, _most_tiles(schedule))
    return streamed * min(batch, 4) * (1 if vectors else 2) > STREAMED_ROWS


def _most_tiles(schedule: Schedule) -> int:
    return 3 if schedule.storage.itemsize == 4 else 1


def _lull(schedule: Schedule, batch: Batch, top: int, in_one_program: int, guests: Guests) -> int | None:
    """The first of the last rows at which each program of the reduction, and each guest, can have a processor."""
    team = range(min(top, batch.n // LAST_SHARE) // TILE.value, in_one_program // TILE.value, -1)
    for row, programs in [*((blocks * TILE.value, tiles(blocks)) for blocks in team), (in_one_program, 1)]:
        if guests(row) and batch.whole * (programs + guests(row)) <= schedule.hardware.processors:
            return row
    return None
