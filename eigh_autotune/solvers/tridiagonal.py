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
    """The fastest choice on a GPU for all but tiny matrices. `precision` is the only knob that bears on accuracy."""

    name: Literal["tridiagonal"] = "tridiagonal"
    warps: Literal[1, 2, 4, 8] = 4  # Per matrix, in the single launch for n <= 64.
    fused: bool = True  # Keep that launch for eigenvalues alone at n > 32, where the stages may be quicker.
    occupancy: Literal[2, 3] = 3  # The most tiles of the reduction on one processor. fp64 has room for one.
    overlap: bool = True  # Prepare the back-transformation beside the search for eigenvalues.
    slab: Literal[64, 128] = 128  # Eigenvectors per program in the back-transformation.
    chunk: Literal[32, 64] = 64  # Entries of each that it takes at a time.
    precision: Literal["full", "reduced"] = "full"  # About 16 bits where that is quicker: for the `fast` tier alone.

    def supports(self, problem: Problem) -> bool:
        allowed = self.precision == "full" or problem.accuracy == "fast"
        return allowed and problem.n <= LARGEST and super().supports(problem)

    def largest_batch(self, problem: Problem) -> int:
        """The stages put the batch on the second axis of their grids."""
        largest = super().largest_batch(problem)
        return largest if self._is_one_launch(problem) else min(largest, 65535)

    def _is_one_launch(self, problem: Problem) -> bool:
        return problem.n <= FUSED and (self.fused or not _can_unfuse(problem))

    @classmethod
    def default(cls, problem: Problem) -> Self:
        """Work is spread thin while there is too little of it to fill a card."""
        n = problem.n
        if n > FUSED:
            wide = problem.batch * n >= 12288
            # Large teams wait for messages and not for arithmetic, so reduced precision gains them nothing.
            return cls(slab=128 if wide else 64, precision="reduced" if _can_reduce(problem) and n <= 1280 else "full")
        if n <= 16:
            return cls(warps=1)
        if n <= 32:
            return cls(warps=4 if problem.batch <= 256 else 1)
        return cls(warps=4 if problem.batch <= 256 or problem.dtype == torch.float64 else 2, fused=problem.vectors)

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        n, vectors = problem.n, problem.vectors
        matters = {
            "warps": n <= FUSED,
            "fused": _can_unfuse(problem),
            "occupancy": n > 257 and problem.dtype == torch.float32,
            "slab": n > FUSED and vectors,
            "overlap": n > FUSED and vectors,
            "chunk": n > FUSED and vectors,
            "precision": _can_reduce(problem),
        }
        drawn = {
            knob: trial.suggest_categorical(knob, get_args(cls.model_fields[knob].annotation) or (False, True))
            for knob in matters
            if matters[knob]
        }
        default = cls.default(problem)
        # Past n = 32, one warp with vectors spills most of them and takes twice as long to compile.
        if drawn.get("fused") is False or (n > 32 and vectors and drawn.get("warps") == 1):
            drawn["warps"] = default.warps
        return cls.model_validate(dict(default) | drawn)

    def schedule(self, problem: Problem, hardware: "Hardware") -> "Schedule":
        from eigh_autotune.kernels import back_transform, conditioning, eigenvalues, eigenvectors, fused, reduction
        from eigh_autotune.kernels.schedule import Lane, Schedule
        from eigh_autotune.kernels.state import Batch

        n, reduced = problem.n, self.precision == "reduced" and _can_reduce(problem)
        schedule = Schedule(problem.dtype, hardware, reduced)
        if self._is_one_launch(problem):
            fused.solve_fused(schedule, problem.batch, n, problem.vectors, self.warps)
            return schedule

        batch = Batch(schedule, problem.batch, n, -(-n // FUSED) * FUSED)
        with schedule.stage("conditioning"):
            conditioning.condition(schedule, batch)
        with schedule.stage("reduction"):
            reduction.reduce(schedule, batch, self.occupancy)
        if problem.vectors:
            with schedule.stage("back-transformation", Lane.SIDE if self.overlap else Lane.MAIN):
                panels = back_transform.Panels(schedule, batch, self.slab, self.chunk)
        with schedule.stage("eigenvalues"):
            tables, stride = eigenvalues.find_values(schedule, batch)
        if problem.vectors:
            with schedule.stage("eigenvectors", Lane.JOINED):
                for vectors, size in eigenvectors.merges(schedule, batch, tables, stride):
                    with schedule.stage("back-transformation"):
                        panels.apply(vectors, size)
        return schedule


def _can_unfuse(problem: Problem) -> bool:
    """With vectors, the stages' panels would take many times the memory of so small a matrix."""
    return 32 < problem.n <= FUSED and not problem.vectors


def _can_reduce(problem: Problem) -> bool:
    return problem.accuracy == "fast" and problem.dtype == torch.float32 and problem.n > FUSED
