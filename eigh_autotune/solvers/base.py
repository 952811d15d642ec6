"""What every solver declares, and the two ways in which one can run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from pydantic import BaseModel, ConfigDict

from eigh_autotune.foundation import imports
from eigh_autotune.foundation.failures import Failure, blame_kernels
from eigh_autotune.problem import Problem, Solution

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

    from eigh_autotune.kernels.runtime.launcher import Launcher
    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule


class Solver(BaseModel, ABC):
    """One method with its knobs set. The fields are the knobs, each bounded to the values that are safe to run."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    revision: ClassVar[int] = 1  # Changes only when the knobs change meaning.
    capturable: ClassVar[bool] = False  # Runs inside a CUDA graph capture.
    long_shot: ClassVar[bool] = False  # Usually far behind, so a search turns to it after it has moved others' knobs.
    library: ClassVar[int | None] = None  # For a vendor's routine, its turn among the baselines, likely winner first.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        """Its place where nothing has been measured, lowest first. Those with none follow as in `SOLVERS`."""
        return math.inf

    @abstractmethod
    def supports(self, problem: Problem) -> bool:
        """Whether these knobs can solve the problem on this machine. Cheap: compiles and launches nothing."""

    @abstractmethod
    def memory(self, problem: Problem) -> int:
        """Bytes of workspace for the whole batch in one go, beyond the input and the outputs."""

    def may_be_borrowed(self, problem: Problem) -> bool:
        """Whether a win at another shape is reason enough to run it on this problem."""
        return True

    def beats_torch(self, problem: Problem) -> bool:
        """Whether it is sure to be faster than torch's own kernel, without a measurement. `patch()` asks."""
        return False

    def acting_knobs(self, problem: Problem) -> list[str]:
        """The knobs that can change how this setting solves the problem. Messages show only these."""
        return [knob for knob in type(self).model_fields if knob != "name"]

    @classmethod
    def default(cls, problem: Problem) -> Self:
        """The best guess without a search. Also what `solver="name"` runs."""
        return cls.model_validate({})

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        """Draws the knobs that matter for this problem, each under its field's name."""
        return cls.default(problem)


class TensorSolver(Solver):
    """A solver made of tensor operations and library calls. It sees conditioned input only."""

    scales_itself: ClassVar[bool] = False  # Then it may be spared the scaling of its input.

    def needs_check(self, problem: Problem) -> bool:
        """Whether accuracy depends on the data, so that each result must be checked."""
        return True

    def bare(self, problem: Problem) -> Callable[[torch.Tensor], object]:
        """The method with none of our conditioning or checks, as a baseline. It takes parts of the problem too."""
        return lambda a: self.solve(a, problem._replace(batch=a.shape[0], n=a.shape[1]))

    @abstractmethod
    def solve(self, a: torch.Tensor, problem: Problem) -> Solution:
        """Solves `a`: (problem.batch, n, n), contiguous, finite, both triangles filled, entries scaled to about 1.

        `a` must be left unchanged. A matrix that does not converge gets `Info.FAILED` and raises nothing.
        """


class KernelSolver(Solver):
    """A solver made of our own GPU kernels. They read the caller's triangle and condition it as they go."""

    capturable: ClassVar[bool] = True

    def takes(self, problem: Problem) -> bool:
        """Whether these knobs can solve the problem on some card."""
        return problem.device.type == "cuda"

    def beats_torch(self, problem: Problem) -> bool:
        return True

    def supports(self, problem: Problem) -> bool:
        return self.takes(problem) and runs_kernels(problem.device)

    def other_sizes(self, problem: Problem) -> list[int]:
        """Where a single slow compilation serves this n, the nearby sizes that need one of their own."""
        return []

    def largest_batch(self, problem: Problem) -> int:
        """The most matrices that one schedule can take. Kernels index them with 32 bits."""
        return (2**31 - 1) // problem.n**2

    def memory(self, problem: Problem, size: int | None = None) -> int:
        return _schedule_for(lambda card: self.schedule(problem, card, size), problem.device).workspace

    def launcher(self, problem: Problem, size: int | None = None) -> "Launcher":
        return load_kernels(lambda card: self.schedule(problem, card, size), problem.device)

    @abstractmethod
    def schedule(self, problem: Problem, hardware: "Hardware", size: int | None = None) -> "Schedule":
        """The launches that solve the problem, or `size` of its matrices, on hardware that need not be attached.

        Every `size` must give the same kernels, so that one proof covers all slices, and a matrix the same bits.
        """


def runs_kernels(gpu: torch.device) -> bool:
    is_nvidia = torch.version.hip is None
    return is_nvidia and find_spec("triton") is not None and torch.cuda.get_device_capability(gpu) >= (8, 0)


def load_kernels(schedule: Callable[["Hardware"], "Schedule"], gpu: torch.device) -> "Launcher":
    """A schedule, compiled and loaded. Raises `KernelError` if that cannot be done."""
    launches = _schedule_for(schedule, gpu)
    try:
        imports.load("eigh_autotune.kernels.runtime.launcher")
        from eigh_autotune.kernels.runtime.launcher import Launcher

        return Launcher(launches, gpu)
    except Exception as error:
        blame_kernels(Failure.COMPILING, error)


def _schedule_for(schedule: Callable[["Hardware"], "Schedule"], gpu: torch.device) -> "Schedule":
    """This imports the kernels, which a Triton that we have never seen may refuse."""
    try:
        imports.load_triton()
        from eigh_autotune.kernels.runtime.schedule import Hardware

        return schedule(Hardware.of(gpu))
    except Exception as error:
        blame_kernels(Failure.COMPILING, error)
