"""Jacobi's method in one kernel launch, from the caller's triangle to sorted results."""

from typing import TYPE_CHECKING, Literal, Self

import torch
from pydantic import Field

from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.base import KernelSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

WARP = 32
TINY = 8  # Up to here it beats the other solvers, and a thread's registers hold a matrix.
TINY_IN_COMPLEX128 = 5  # The most that they hold with its vectors.


class Jacobi(KernelSolver):
    """For many small matrices on a GPU: n up to 32, and at its best up to 8."""

    name: Literal["jacobi"] = "jacobi"
    sweeps: int = Field(default=30, ge=1, le=64)  # A cap: a program stops when its matrices have converged.
    packing: Literal["thread", "warp", "block"] = "warp"  # What holds one matrix; narrow ones share a warp.
    warps: Literal[1, 2, 4] = 1  # In a program.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        return 0 if problem.n <= TINY else super().preference(problem)

    def takes(self, problem: Problem) -> bool:
        """Outside a thread, each column needs a lane."""
        return problem.n <= (_in_a_thread(problem) if self.packing == "thread" else WARP) and super().takes(problem)

    def other_sizes(self, problem: Problem) -> list[int]:
        """Up to n = 4 it compiles in a moment."""
        return [*range(5, _in_a_thread(problem) + 1)] if self.packing == "thread" and problem.n > 4 else []

    @classmethod
    def default(cls, problem: Problem) -> Self:
        return cls(packing="thread", warps=2) if problem.n <= _in_a_thread(problem) else cls()

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        """The cap on sweeps is not drawn: a lower one saves nothing on a matrix that converges."""
        packings = ["thread", "warp"] if problem.n <= _in_a_thread(problem) else ["warp", "block"]
        return cls.model_validate(
            {
                "packing": trial.suggest_categorical("packing", packings),
                "warps": trial.suggest_categorical("warps", [1, 2, 4]),
            }
        )

    def schedule(self, problem: Problem, hardware: Hardware, size: int | None = None) -> Schedule:
        from eigh_autotune.kernels.common.parameters import Call
        from eigh_autotune.kernels.jacobi.by_thread import jacobi_thread
        from eigh_autotune.kernels.jacobi.by_tile import jacobi_tile

        schedule, size = Schedule(problem.dtype, hardware), size or problem.batch
        if self.packing == "thread":
            block = WARP * self.warps
            kernel, sizes, shape = jacobi_thread, [], {"N": problem.n}
        else:
            width = max(1 << (problem.n - 1).bit_length(), 2)
            block = WARP * self.warps // width if self.packing == "warp" else 1
            kernel, sizes, shape = jacobi_tile, [problem.n], {"WIDTH": width}
        schedule.launch(
            kernel,
            -(-size // block),
            *Call.declare(schedule),
            size,
            self.sweeps,
            *sizes,
            **shape,
            BLOCK=block,
            VECTORS=problem.vectors,
            COMPLEX=problem.dtype.is_complex,
            num_warps=self.warps,
        )
        return schedule


def _in_a_thread(problem: Problem) -> int:
    return TINY_IN_COMPLEX128 if problem.dtype == torch.complex128 and problem.vectors else TINY
