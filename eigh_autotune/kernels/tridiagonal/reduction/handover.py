"""Householder tridiagonalisation, from the last row up. The less of the matrix is left, the closer it is kept."""

from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.resident import capacity, reduce_resident
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.solo import reduce_solo, solo_capacity
from eigh_autotune.kernels.tridiagonal.reduction.phases import take_phases
from eigh_autotune.kernels.tridiagonal.reduction.streamed import reduce_streamed


def reduce(schedule: Schedule, batch: Batch, occupancy: int) -> None:
    """Fills `batch.diagonal` and `batch.subdiagonal`, and leaves reflector k in row k of `batch.work`."""
    if schedule.storage.itemsize > 4:
        occupancy = 1
    on_chip = min(batch.n - 1, capacity(schedule, occupancy))
    in_one_program = min(on_chip, solo_capacity(schedule, batch.whole))
    reduce_streamed(schedule, batch, on_chip)
    reduce_resident(schedule, batch, on_chip, in_one_program, occupancy)
    reduce_solo(schedule, batch, in_one_program)
    if schedule.complex:
        take_phases(schedule, batch)
