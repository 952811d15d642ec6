"""Our own solver: Householder reduction, divide and conquer, and back-transformation."""

from typing import TYPE_CHECKING, Literal, Self, get_args

import torch

from eigh_autotune.problem import Problem
from eigh_autotune.solvers.base import KernelSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule

FUSED = 64  # Up to here a matrix fits one program. Larger ones are padded to a multiple of it.
LARGEST = 32768
LEVEL_IN_DOUBLE = 16384  # Past this, no chip holds a band in double precision, and the lead over cuSOLVER is not sure.
BANDED = 1024  # Larger matrices can be reduced through a band.
Precision = Literal["full", "reduced", "graded"]
ADAPTIVE: Precision = "graded"  # The name that stored plans have for adaptive precision.


class Tridiagonal(KernelSolver):
    """The fastest choice on a GPU for all but tiny matrices. `precision` is the only knob that bears on accuracy."""

    name: Literal["tridiagonal"] = "tridiagonal"
    warps: Literal[1, 2, 4, 8] = 4  # Per matrix, in the single launch for n <= 64.
    fused: bool = True  # Keep that launch at n > 32 for complex matrices or values alone. The stages may be quicker.
    occupancy: Literal[2, 3] = 3  # The most tiles of the reduction on one processor. Wider entries leave room for one.
    reduction: Literal["by_size", "direct", "banded"] = "by_size"  # Of a large matrix: in one stage, or through a band.
    lanes: Literal[1, 4] = 1  # Threads that share the sums for one eigenvalue.
    overlap: bool = True  # Prepare the back-transformation beside the stages before it.
    slab: Literal[32, 64, 128] = 128  # Eigenvectors per program in the back-transformation.
    chunk: Literal[32, 64] = 64  # Entries of each that it takes at a time.
    precision: Precision = "full"  # For the `fast` tier: 16 bits where that is quicker, or 11 if a matrix bears it.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        return 1

    def takes(self, problem: Problem) -> bool:
        allowed = self.precision == "full" or problem.accuracy == "fast"
        return allowed and problem.n <= LARGEST and super().takes(problem)

    def beats_torch(self, problem: Problem) -> bool:
        return problem.dtype.to_real() == torch.float32 or problem.n <= LEVEL_IN_DOUBLE

    def other_sizes(self, problem: Problem) -> list[int]:
        return [FUSED // 4, FUSED // 2, FUSED] if self._is_one_launch(problem) else []

    def largest_batch(self, problem: Problem) -> int:
        """The stages put the batch on the second axis of their grids."""
        largest = super().largest_batch(problem)
        return largest if self._is_one_launch(problem) else min(largest, 65535)

    def _is_one_launch(self, problem: Problem) -> bool:
        return problem.n <= FUSED and (self.fused or not _can_unfuse(problem))

    def acting_knobs(self, problem: Problem) -> list[str]:
        staged = not self._is_one_launch(problem)
        acts = {
            "warps": not staged,
            "fused": _can_unfuse(problem),
            "occupancy": problem.n > 257 and problem.dtype == torch.float32,
            "reduction": problem.n > BANDED,
            "lanes": staged,
            "slab": staged and problem.vectors,
            "overlap": staged and problem.vectors,
            "chunk": staged and problem.vectors,
            "precision": len(_precisions(problem)) > 1,
        }
        return [knob for knob in acts if acts[knob]]

    @classmethod
    def default(cls, problem: Problem) -> Self:
        """Work is spread thin while there is too little of it to fill a card."""
        n, rows = problem.n, problem.batch * problem.n
        slab = 32 if rows <= 4096 and problem.dtype.is_complex else 64
        staged = {"slab": slab, "lanes": 4 if rows <= 65536 else 1}
        if n > FUSED:
            # Few small matrices can bear adaptive precision, and the others pay for the attempt.
            precision = _precisions(problem)[: 3 if n > 256 else 2][-1]
            wide = 12288 if n <= 4096 else 2112 * problem.dtype.to_real().itemsize  # Rows that repay the widest slab.
            return cls.model_validate(staged | {"slab": 128 if rows >= wide else slab, "precision": precision})
        if _can_unfuse(problem) and problem.vectors:
            return cls.model_validate(staged | {"fused": False, "warps": 8})
        if n <= 16:
            return cls(warps=1)
        # Wider entries need the registers of more warps.
        warps = 4 if problem.batch <= 256 else 1 if n <= 32 else 2
        warps = max(warps, problem.dtype.itemsize // (8 if n <= 32 else 2))
        return cls.model_validate({"warps": warps, "fused": not _can_unfuse(problem)})

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        n, vectors = problem.n, problem.vectors
        choices = {knob: get_args(field.annotation) or (False, True) for knob, field in cls.model_fields.items()}
        choices["precision"] = _precisions(problem)
        if not 2 * BANDED < n <= 8 * BANDED:  # The loser would be far behind, and take long to try.
            choices["reduction"] = ("by_size",)
        drawn = {knob: trial.suggest_categorical(knob, choices[knob]) for knob in cls().acting_knobs(problem)}
        default = cls.default(problem)
        # Past n = 32, so few warps with vectors spill most of them and take twice as long to compile.
        too_few = 2 if problem.dtype == torch.complex128 else 1
        if drawn.get("fused") is False or (n > 32 and vectors and drawn.get("warps", 4) <= too_few):
            drawn["warps"] = default.warps
        return cls.model_validate(dict(default) | drawn)

    def schedule(self, problem: Problem, hardware: "Hardware", size: int | None = None) -> "Schedule":
        from eigh_autotune.kernels.runtime.schedule import Schedule
        from eigh_autotune.kernels.tridiagonal.fused import solve_fused

        schedule = Schedule(problem.dtype, hardware)
        if self._is_one_launch(problem):
            solve_fused(schedule, size or problem.batch, problem.n, problem.vectors, self.warps)
        else:
            self._solve_in_stages(schedule, problem, size or problem.batch)
        return schedule

    def schedule_subset(self, problem: Problem, hardware: "Hardware", size: int, chosen: range) -> "Schedule":
        """For a problem of values alone that takes the stages: all the values, and the chosen vectors."""
        from eigh_autotune.kernels.runtime.schedule import Schedule

        schedule = Schedule(problem.dtype, hardware)
        self._solve_in_stages(schedule, problem, size, chosen)
        return schedule

    def _wants_band(self, schedule: "Schedule", problem: Problem) -> bool:
        from eigh_autotune.kernels.tridiagonal.reduction import handover

        if problem.n <= BANDED or self.reduction == "direct":
            return False
        _, _, batch, n, vectors, _ = problem
        return self.reduction == "banded" or handover.is_band_quicker(schedule, batch, n, vectors)

    def _solve_in_stages(self, schedule: "Schedule", problem: Problem, size: int, chosen: range | None = None) -> None:
        from eigh_autotune.kernels.runtime.schedule import Queue
        from eigh_autotune.kernels.tridiagonal import conditioning
        from eigh_autotune.kernels.tridiagonal.batch import Batch
        from eigh_autotune.kernels.tridiagonal.reduction import handover
        from eigh_autotune.kernels.tridiagonal.reduction.banded import band, stages
        from eigh_autotune.kernels.tridiagonal.values import eigenvalues
        from eigh_autotune.kernels.tridiagonal.vectors import coarse, eigenvectors, few, orthogonality
        from eigh_autotune.kernels.tridiagonal.vectors.back_transform import BackTransform
        from eigh_autotune.kernels.tridiagonal.vectors.panels import PanelMaker

        precision = self.precision if self.precision in _precisions(problem) else _precisions(problem)[-1]
        padded = -(-problem.n // FUSED) * FUSED
        is_banded = not chosen and self._wants_band(schedule, problem) and stages.fits(schedule, padded)
        sizes, adaptive = (size, problem.batch, problem.n, padded), precision == ADAPTIVE and not is_banded
        batch = Batch(schedule, *sizes, reduced=precision != "full", adaptive=adaptive)
        with schedule.stage("conditioning"), schedule.scratch():
            conditioning.condition(schedule, batch)
        panels = PanelMaker(schedule, batch, band.diagonals(schedule) if is_banded else 1) if problem.vectors else None
        with schedule.stage("reduction"), schedule.scratch():
            for row in (
                handover.reduce_in_two_stages(schedule, batch, problem.vectors)
                if is_banded
                else handover.reduce(schedule, batch, self.occupancy, panels.above if panels else None)
            ):
                if panels:
                    with schedule.stage("back-transformation", Queue.SIDE if self.overlap else Queue.MAIN):
                        panels.make(row)
        with schedule.stage("eigenvalues"):
            tables, stride = eigenvalues.find_values(schedule, batch, self.lanes)
        if chosen:
            with schedule.stage("eigenvectors"):
                few.find_vectors(schedule, batch, tables, stride, chosen)
        if panels is None:
            return
        if batch.adaptive:
            with schedule.stage("back-transformation", Queue.JOINED):
                coarse.find_coarse(schedule, batch)
                panels.refine()
        back = BackTransform(schedule, batch, panels, is_banded, self.slab, self.chunk)
        with schedule.stage("eigenvectors", Queue.JOINED):
            for vectors, group in eigenvectors.merges(schedule, batch, tables, stride):
                with schedule.stage("back-transformation"):
                    back.apply(vectors, group)
        if batch.adaptive:
            with schedule.stage("orthogonality"):
                orthogonality.restore_orthogonality(schedule, batch)


def _can_unfuse(problem: Problem) -> bool:
    """With vectors, the stages' panels take many times the memory of so small a matrix. Only complex ones repay it."""
    return 32 < problem.n <= FUSED and (problem.dtype.is_complex or not problem.vectors)


def _precisions(problem: Problem) -> tuple[Precision, ...]:
    """Those that act on a problem. A lower one acts as the last of these."""
    if problem.accuracy != "fast" or problem.dtype != torch.float32 or problem.n <= FUSED:
        return ("full",)
    return ("full", "reduced", ADAPTIVE) if problem.vectors else ("full", "reduced")
