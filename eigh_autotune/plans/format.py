"""A plan: the solver that won a search for one key, and the evidence. These models are the file format.

Plans that people have stored must open in every later release. So knobs are kept as plain JSON beside the solver's
name and revision, and are checked against the solver only when a plan is to be run.
"""

import json
import math
import re
from collections.abc import Container
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, JsonValue, ValidationError

from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import BY_NAME, Solver
from eigh_autotune.solvers.preference import defaults

FORMAT = 1
WORTH_BORROWING = 1.05

Count = Annotated[int, Field(ge=1, lt=2**63)]
Figure = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(lambda value: float(f"{value:.4g}"))]
Milliseconds = Annotated[Figure, Field(gt=0)]


class PlanError(ValueError):
    """A file that holds no plan that can be run."""


class ForeignPlanError(PlanError):
    """A plan that may well be sound, but for another release or another key. Its file is left alone."""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Device(Record):
    """A kind of device. Two cards of one kind share their plans."""

    type: Literal["cpu", "cuda"]
    name: str
    capability: str | None = None
    """A GPU's compute capability, such as "9.0"."""
    processors: Count
    """A GPU's multiprocessors, or the threads that torch may use on a CPU."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type == "cpu":
            cpu = torch.cpu.get_capabilities()
            return cls(type="cpu", name=cpu.get("cpu_name") or cpu["architecture"], processors=torch.get_num_threads())
        card = torch.cuda.get_device_properties(device)
        capability = f"{card.major}.{card.minor}"
        return cls(type="cuda", name=card.name, capability=capability, processors=card.multi_processor_count)

    @property
    def folder(self) -> str:
        """Such as `nvidia-h200-sm90-132` or `amd-epyc-16-threads`."""
        size = (
            f"sm{self.capability.replace('.', '')} {self.processors}"
            if self.capability
            else f"{self.processors} threads"
        )
        return "-".join(re.findall("[a-z0-9]+", f"{self.name} {size}".lower()))

    def __str__(self) -> str:
        return (
            self.name if self.type == "cuda" else f"{self.name} ({self.processors} thread{'s' * (self.processors > 1)})"
        )


class Key(Record):
    """The problems that one plan serves."""

    device: Device
    dtype: Literal["float32", "float64", "complex64", "complex128"]
    n: Count
    batch: Count
    """A power of two: the plan serves batches above half of it and up to it."""
    vectors: bool
    accuracy: Accuracy

    @classmethod
    def of(cls, problem: Problem, device: Device | None = None) -> Self:
        """On the problem's own device, unless another kind is given."""
        return cls.model_validate(
            problem._asdict()
            | {
                "device": device or Device.of(problem.device),
                "dtype": str(problem.dtype).removeprefix("torch."),
                "batch": 1 << (problem.batch - 1).bit_length(),
            }
        )

    def problem(self, device: torch.device, batch: int) -> Problem:
        return Problem(device, getattr(torch, self.dtype), batch, self.n, self.vectors, self.accuracy)

    def pattern(self, n: int | str = "*", batch: int | str = "*") -> str:
        """The start of the file names for this kind of problem."""
        return f"{self.dtype}-n{n}-b{batch}-{'vectors' if self.vectors else 'values'}-{self.accuracy}"

    @property
    def stem(self) -> str:
        return self.pattern(self.n, self.batch)


class Choice(Record):
    """A solver and its knobs."""

    solver: str
    revision: Count
    """The revision of the solver, which fixes what its knobs mean."""
    knobs: dict[str, JsonValue]

    @staticmethod
    def of(solver: Solver) -> "Choice":
        knobs = solver.model_dump(mode="json", exclude={"name"})
        return Choice(solver=solver.name, revision=solver.revision, knobs=knobs)

    def build(self) -> Solver:
        """The solver, with every knob checked against its bounds."""
        kind = BY_NAME.get(self.solver)
        if kind is None:
            raise ForeignPlanError(f"this release has no solver {self.solver!r}")
        if self.revision != kind.revision:
            raise ForeignPlanError(f"it is for revision {self.revision} of {self.solver}, not {kind.revision}")
        try:
            return kind.model_validate(self.knobs)
        except ValidationError as error:
            stray = [name for name in self.knobs if name not in kind.model_fields]
            fault = f"{stray[0][:80]}: {self.solver} has no such knob" if stray else _first_fault(error)
            raise PlanError(f'knob {fault}. If you changed "solver", set "knobs" to {{}} for its defaults') from None

    @property
    def label(self) -> str:
        """With every knob, so that it tells any two choices apart."""
        return self._label(self.knobs)

    def label_at(self, problem: Problem) -> str:
        """For people to read: with only the knobs that act on the problem."""
        try:
            return self._label(self.build().acting_knobs(problem))
        except PlanError:  # A trial may be another release's.
            return self.label

    def _label(self, names: Container[str]) -> str:
        knobs = ", ".join(f"{name}={value}" for name, value in self.knobs.items() if name in names)
        return f"{self.solver}({knobs})" if knobs else self.solver


class Ratios(Record):
    """The worst scaled errors over the probe matrices; 0 where one does not apply."""

    residual: Figure
    orthogonality: Figure
    value: Figure
    reconstruction: Figure


class Trial(Choice):
    """One candidate of a search."""

    outcome: Literal["timed", "dropped", "inaccurate", "failed"]
    """Timed on the whole batch; dropped as too slow on a part of it; rejected by the accuracy gate; or raised."""
    milliseconds: Milliseconds | None = None
    """Measured on the plan's whole batch, and absent otherwise."""
    errors: Ratios | None = None
    """Present if the candidate went through the gate and passed."""
    reason: str | None = None


class Baseline(Record):
    """The fastest vendor routine, called bare with its default settings."""

    solver: str
    milliseconds: Milliseconds


class Plan(Choice):
    """How to solve the problems of one key, as measured on the device that the key names."""

    format: Literal[1]
    key: Key
    diagonal_shortcut: bool
    batch: Count
    """The batch of every time in this plan. Below the key's range if memory or the budget was short."""
    milliseconds: Milliseconds
    """Median wall time of one call on dense input, host overhead included."""
    errors: Ratios
    baseline: Baseline | None = None
    """Absent where measuring it would have broken the budget."""
    cut_short: bool
    """The search left likely candidates or their knobs untried. `tune` and `eigh-tune` go on with it."""
    provisional: bool = False
    """A likely solver was not even timed, so the next process goes on with the search by itself."""
    search_seconds: Figure
    created: AwareDatetime
    versions: dict[str, str]
    """The libraries that it was measured with."""
    trials: tuple[Trial, ...] = ()
    """Every candidate, in the order tried."""

    @property
    def speedup(self) -> float | None:
        return None if self.baseline is None else self.baseline.milliseconds / self.milliseconds

    @property
    def gain(self) -> float:
        """How many times faster it is than the search's first candidate; infinite if that was not timed."""
        return ((self.trials[0].milliseconds if self.trials else None) or math.inf) / self.milliseconds

    @property
    def runners_up(self) -> list[Trial]:
        """The other candidates that were timed and not rejected, fastest first."""
        others = (trial for trial in self.trials if trial.outcome == "timed" and trial.label != self.label)
        return sorted(others, key=lambda trial: trial.milliseconds or 0.0)

    @property
    def rejected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.outcome != "timed"]

    @property
    def is_stale(self) -> bool:
        """Whether it was measured with other libraries than those installed."""
        installed = versions(self.key.device.type)
        return any(self.versions.get(name) != installed.get(name) for name in ("torch", "triton"))

    @property
    def is_edited(self) -> bool:
        """Whether its solver and knobs are none that the search put through the gate."""
        passed = [(trial.solver, trial.knobs) for trial in self.trials if trial.errors]
        return bool(self.trials) and (self.solver, self.knobs) not in passed

    @property
    def is_whole(self) -> bool:
        """Whether it was measured on a batch of its key's range, and not on a slice."""
        return self.batch <= self.key.batch < 2 * self.batch

    def problem(self, device: torch.device) -> Problem:
        """A problem of this key: the one that was measured, unless that was a slice."""
        return self.key.problem(device, self.batch if self.is_whole else self.key.batch)

    def shown(self, choice: Choice) -> str:
        """The label of this plan or of one of its trials, with the knobs that act at its shape."""
        return choice.label_at(self.problem(torch.device(self.key.device.type)))

    def adapted(self, problem: Problem) -> Solver:
        """The solver for a problem of this or a nearby key.

        Defaults follow the shape, so a borrower takes only the knobs that the search moved away from theirs. It leaves
        even those if they gained little, since other knobs can cost it seconds of compilation.
        """
        solver = self.build()
        if self.key != Key.of(problem, self.key.device):
            there = solver.default(self.problem(problem.device)).model_dump()
            moved = {name: value for name, value in solver.model_dump().items() if value != there[name]}
            if self.gain < WORTH_BORROWING and not self.is_edited:
                moved = {}
            with suppress(ValidationError):
                solver = solver.model_validate(solver.default(problem).model_dump() | moved)
        return solver

    def solver_for(self, problem: Problem) -> Solver | None:
        """The same, or None if it does not support the problem."""
        solver = self.adapted(problem)
        return solver if solver.supports(problem) else None

    def unmet(self, problem: Problem) -> list[str]:
        """The likely solvers that support the problem and that the search never tried, such as a later release's."""
        if not self.trials or self.is_edited:  # It is somebody's choice, and no search's.
            return []
        passed_over = {trial.solver for trial in self.trials} | {name for name in BY_NAME if BY_NAME[name].long_shot}
        return [solver.name for solver in defaults(problem, without=passed_over)]

    def to_json(self) -> str:
        """One field a line, then one trial a line."""
        fields: dict[str, Any] = {"format": self.format, "key": None} | self.model_dump(mode="json")
        lines = [f'  "{name}": {json.dumps(value)},' for name, value in fields.items() if name != "trials"]
        trials = [{name: value for name, value in trial.items() if value is not None} for trial in fields["trials"]]
        rows = ",\n".join(f"    {json.dumps(trial)}" for trial in trials)
        return "\n".join(["{", *lines, '  "trials": [', rows, "  ]", "}", ""])

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Bytes may be UTF-8, -16 or -32, with or without a byte order mark."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            pass_on(error)
            raise PlanError(f"not JSON: {error}") from None
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise ForeignPlanError(f"it has format {fields['format']}, and this release reads up to {FORMAT}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise PlanError(_first_fault(error)) from None


@cache
def versions(device_type: str) -> dict[str, str]:
    """The installed libraries that a plan for this type of device depends on. Imports none of them."""
    found = {"torch": torch.__version__.partition("+")[0]}
    if device_type == "cuda":
        found["cuda"] = str(torch.version.cuda)
    for name in ("triton", "nvmath-python", "eigh-autotune") if device_type == "cuda" else ("eigh-autotune",):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def describe(problem: Problem) -> str:
    """Such as `640x512 float32 on NVIDIA H200`."""
    key = Key.of(problem)
    notes = "" if key.vectors else ", values only", "" if key.accuracy == "full" else f", {key.accuracy} accuracy"
    return f"{problem.batch}x{key.n} {key.dtype}{''.join(notes)} on {key.device}"


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc']))[:80] or 'the file'}: {fault['msg']}"
