"""Our own solver: Householder reduction, divide and conquer, and back-transformation."""

from typing import TYPE_CHECKING, Literal, Self, get_args

import torch

from eigh_autotune.problem import Problem
from eigh_autotune.solvers.base import KernelSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

    from eigh_autotune.kernels.schedule import Hardware, Schedule

FUSED = 64  # Up to here a matrix fits one program. Larger ones are padded to a multiple of it.
LARGEST = 8192


class Tridiagonal(KernelSolver):
    """The fastest choice on a GPU for all but tiny matrices. Every setting of its knobs is at full accuracy."""

    name: Literal["tridiagonal"] = "tridiagonal"
    warps: Literal[1, 2, 4, 8] = 4  # Per matrix, in the single launch for n <= 64.
    occupancy: Literal[2, 3] = 3  # The most tiles of the reduction on one processor. fp64 has room for one.
    overlap: bool = True  # Prepare the back-transformation beside the search for eigenvalues.
    slab: Literal[64, 128] = 128  # Eigenvectors per program in the back-transformation.
    chunk: Literal[32, 64] = 64  # Entries of each that it takes at a time.

    def supports(self, problem: Problem) -> bool:
        return problem.n <= LARGEST and super().supports(problem)

    @classmethod
    def default(cls, problem: Problem) -> Self:
        """Work is spread thin while there is too little of it to fill a card."""
        if problem.n > FUSED:
            return cls(slab=128 if problem.batch * problem.n >= 12288 else 64)
        if problem.n <= 16:
            return cls(warps=1)
        if problem.n <= 32:
            return cls(warps=4 if problem.batch <= 256 else 1)
        return cls(warps=4 if problem.batch <= 256 or problem.dtype == torch.float64 else 2)

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        n, vectors = problem.n, problem.vectors
        matters = {
            "warps": n <= FUSED,
            "occupancy": n > 257 and problem.dtype == torch.float32,
            "slab": n > FUSED and vectors,
            "overlap": n > FUSED and vectors,
            "chunk": n > FUSED and vectors,
        }
        drawn = {
            knob: trial.suggest_categorical(knob, get_args(cls.model_fields[knob].annotation) or (False, True))
            for knob in matters
            if matters[knob]
        }
        return cls.model_validate(dict(cls.default(problem)) | drawn)

    def schedule(self, problem: Problem, hardware: "Hardware") -> "Schedule":
        from eigh_autotune.kernels import back_transform, conditioning, eigenvalues, eigenvectors, fused, reduction
        from eigh_autotune.kernels.schedule import Lane, Schedule
        from eigh_autotune.kernels.state import Batch

        schedule, n = Schedule(problem.dtype, hardware), problem.n
        if n <= FUSED:
            fused.solve_fused(schedule, problem.batch, n, problem.vectors, self.warps)
            return schedule

        batch = Batch(schedule, problem.batch, n, -(-n // FUSED) * FUSED)
        with schedule.stage("conditioning"):
            conditioning.condition(schedule, batch)
        with schedule.stage("reduction"):
            reduction.reduce(schedule, batch, self.occupancy)
        if problem.vectors:
            with schedule.stage("back-transformation", Lane.SIDE if self.overlap else Lane.MAIN):
                panels = back_transform.factor_panels(schedule, batch)
        with schedule.stage("eigenvalues"):
            tables, stride = eigenvalues.find_values(schedule, batch)
        if problem.vectors:
            with schedule.stage("eigenvectors", Lane.JOINED):
                eigenvectors.find_vectors(schedule, batch, tables, stride)
            with schedule.stage("back-transformation"):
                back_transform.apply_panels(schedule, batch, panels, self.slab, self.chunk)
        return schedule
