"""Our own solver: Householder reduction, divide and conquer, and back-transformation."""

from typing import TYPE_CHECKING, Literal, Self, get_args

import torch

from eigh_autotune import imports
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.base import KernelSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

    from eigh_autotune.kernels.schedule import Hardware, Schedule

FUSED = 64  # Up to here a matrix fits one program. Larger ones are padded to a multiple of it.
LARGEST = 8192
Precision = Literal["full", "reduced", "graded"]


class Tridiagonal(KernelSolver):
    """The fastest choice on a GPU for all but tiny matrices. `precision` is the only knob that bears on accuracy."""

    name: Literal["tridiagonal"] = "tridiagonal"
    warps: Literal[1, 2, 4, 8] = 4  # Per matrix, in the single launch for n <= 64.
    fused: bool = True  # Keep that launch for eigenvalues alone at n > 32, where the stages may be quicker.
    occupancy: Literal[2, 3] = 3  # The most tiles of the reduction on one processor. fp64 has room for one.
    lanes: Literal[1, 4] = 1  # Threads that share the sums for one eigenvalue.
    overlap: bool = True  # Prepare the back-transformation beside the search for eigenvalues.
    slab: Literal[64, 128] = 128  # Eigenvectors per program in the back-transformation.
    chunk: Literal[32, 64] = 64  # Entries of each that it takes at a time.
    precision: Precision = "full"  # For the `fast` tier: 16 bits where that is quicker, or 11 if a matrix bears it.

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
            rows = problem.batch * n
            # Few small matrices can bear graded precision, and the others pay for the attempt.
            precision = _precisions(problem)[: 3 if n > 256 else 2][-1]
            return cls(slab=128 if rows >= 12288 else 64, lanes=4 if rows <= 65536 else 1, precision=precision)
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
            "lanes": n > FUSED,
            "slab": n > FUSED and vectors,
            "overlap": n > FUSED and vectors,
            "chunk": n > FUSED and vectors,
        }
        drawn = {
            knob: trial.suggest_categorical(knob, get_args(cls.model_fields[knob].annotation) or (False, True))
            for knob in matters
            if matters[knob]
        }
        if len(_precisions(problem)) > 1:
            drawn["precision"] = trial.suggest_categorical("precision", _precisions(problem))
        default = cls.default(problem)
        # Past n = 32, one warp with vectors spills most of them and takes twice as long to compile.
        if drawn.get("fused") is False or (n > 32 and vectors and drawn.get("warps") == 1):
            drawn["warps"] = default.warps
        return cls.model_validate(dict(default) | drawn)

    def schedule(self, problem: Problem, hardware: "Hardware") -> "Schedule":
        imports.load_triton()
        from eigh_autotune.kernels.fused import solve_fused
        from eigh_autotune.kernels.schedule import Schedule

        precision = self.precision if self.precision in _precisions(problem) else _precisions(problem)[-1]
        schedule = Schedule(problem.dtype, hardware, reduced=precision != "full", graded=precision == "graded")
        if self._is_one_launch(problem):
            solve_fused(schedule, problem.batch, problem.n, problem.vectors, self.warps)
        else:
            self._solve_in_stages(schedule, problem)
        return schedule

    def _solve_in_stages(self, schedule: "Schedule", problem: Problem) -> None:
        from eigh_autotune.kernels import conditioning, eigenvalues, eigenvectors, grading, orthogonality, reduction
        from eigh_autotune.kernels.back_transform import BackTransform
        from eigh_autotune.kernels.panels import make_panels, refine_panels
        from eigh_autotune.kernels.schedule import Lane
        from eigh_autotune.kernels.state import Batch

        batch = Batch(schedule, problem.batch, problem.n, -(-problem.n // FUSED) * FUSED)
        with schedule.stage("conditioning"):
            conditioning.condition(schedule, batch)
        with schedule.stage("reduction"):
            reduction.reduce(schedule, batch, self.occupancy)
        with schedule.stage("back-transformation", Lane.SIDE if self.overlap else Lane.MAIN):
            panels = make_panels(schedule, batch) if problem.vectors else None
        with schedule.stage("eigenvalues"):
            tables, stride = eigenvalues.find_values(schedule, batch, self.lanes)
        if panels is None:
            return
        if schedule.graded:
            with schedule.stage("back-transformation", Lane.JOINED):
                grading.grade(schedule, batch)
                refine_panels(schedule, batch, panels)
        back = BackTransform(schedule, batch, panels, self.slab, self.chunk)
        with schedule.stage("eigenvectors", Lane.JOINED):
            for vectors, size in eigenvectors.merges(schedule, batch, tables, stride):
                with schedule.stage("back-transformation"):
                    back.apply(vectors, size)
        if schedule.graded:
            with schedule.stage("orthogonality"):
                orthogonality.restore_orthogonality(schedule, batch)


def _can_unfuse(problem: Problem) -> bool:
    """With vectors, the stages' panels would take many times the memory of so small a matrix."""
    return 32 < problem.n <= FUSED and not problem.vectors


def _precisions(problem: Problem) -> tuple[Precision, ...]:
    """Those that act on a problem. A lower one acts as the last of these."""
    if problem.accuracy != "fast" or problem.dtype != torch.float32 or problem.n <= FUSED:
        return ("full",)
    return ("full", "reduced", "graded") if problem.vectors else ("full", "reduced")
