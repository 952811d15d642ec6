"""Our own solver: Householder reduction, divide and conquer, and back-transformation."""

from typing import TYPE_CHECKING, Literal, Self

import torch

from eigh_autotune.problem import Problem
from eigh_autotune.solvers.base import KernelSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

    from eigh_autotune.kernels.schedule import Hardware, Schedule

FUSED = 64  # Up to here a matrix fits one program.
LARGEST = 8192


class Tridiagonal(KernelSolver):
    """The fastest choice on a GPU for all but tiny matrices. Its accuracy does not depend on the data or the knobs.

    Knobs are upper bounds: a card with less shared memory gets smaller tiles.
    """

    name: Literal["tridiagonal"] = "tridiagonal"
    warps: Literal[1, 2, 4, 8] = 4  # Per matrix, in the single launch for n <= 64.
    entries: Literal[128, 256] = 256  # Width of a tile of the merges' products.
    slab: Literal[64, 128] = 128  # Eigenvectors per program in the back-transformation.
    chunk: Literal[32, 64] = 64  # Entries of each that it takes at a time.
    stages: Literal[2, 3] = 3
    registers: int = 255
    solo: int = 256
    fchunk: int = 64
    fstages: int = 2
    occupancy: Literal[2, 3] = 3

    def supports(self, problem: Problem) -> bool:
        return problem.n <= LARGEST and super().supports(problem)

    @classmethod
    def default(cls, problem: Problem) -> Self:
        return cls(warps=1 if problem.n <= 32 else 4)

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        return cls.default(problem)

    def schedule(self, problem: Problem, hardware: "Hardware") -> "Schedule":
        from eigh_autotune.kernels import back_transform, eigenvalues, eigenvectors, fused
        from eigh_autotune.kernels.conditioning import condition
        from eigh_autotune.kernels.resident_reduction import capacity, reduce_resident
        from eigh_autotune.kernels.schedule import Schedule
        from eigh_autotune.kernels.solo_reduction import reduce_solo, solo_capacity
        from eigh_autotune.kernels.state import Batch
        from eigh_autotune.kernels.streamed_reduction import reduce_streamed

        schedule, n = Schedule(problem.dtype, hardware), problem.n
        if n <= FUSED:
            fused.solve_fused(schedule, problem.batch, n, problem.vectors, self.warps, self.registers)
            return schedule

        batch = Batch(schedule, problem.batch, n, -(-n // FUSED) * FUSED)
        with schedule.stage("conditioning"):
            condition(schedule, batch)
        with schedule.stage("reduction"):
            occupancy = 1 if problem.dtype == torch.float64 else self.occupancy
            top = min(n - 1, capacity(occupancy * hardware.processors))
            reduce_streamed(schedule, batch, top)
            alone = min(top, solo_capacity(problem.dtype), self.solo)
            reduce_resident(schedule, batch, top, alone, occupancy)
            reduce_solo(schedule, batch, alone)
        with schedule.stage("eigenvalues"):
            tables, stride = eigenvalues.find_values(schedule, batch)
        if problem.vectors:
            wide = problem.dtype == torch.float64
            with schedule.stage("back-transformation"):
                panels = back_transform.factor_panels(schedule, batch, self.fchunk // (2 if wide else 1), self.fstages)
            with schedule.stage("eigenvectors"):
                eigenvectors.find_vectors(schedule, batch, tables, stride, self.entries // (2 if wide else 1))
            with schedule.stage("back-transformation"):
                back_transform.apply_panels(
                    schedule, batch, panels, 64 if wide else self.slab, self.chunk // (2 if wide else 1), self.stages
                )
        return schedule
