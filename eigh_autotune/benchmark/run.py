"""The cases of the benchmark: time, accuracy and memory through the public functions, beside the baseline."""

import os
import statistics
import tempfile
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import eigh_autotune
from eigh_autotune import accuracy, families
from eigh_autotune.benchmark.suites import Case
from eigh_autotune.dispatch import select
from eigh_autotune.foundation import native, settings
from eigh_autotune.measure import baseline, clock
from eigh_autotune.measure.baseline import Entrant
from eigh_autotune.plans.format import Choice, Device, Record
from eigh_autotune.problem import Accuracy
from eigh_autotune.solvers import BY_NAME
from eigh_autotune.tuning.worker import Worker, WorkerError

VALUE_SAMPLE = 2**20  # Entries of input whose exact eigenvalues are worked out, which costs more than the case itself.

# What the process for a first use imports while it waits for its turn. Importing them touches no device.
MODULES = (
    __name__,
    "eigh_autotune.tuning.search",
    "eigh_autotune.kernels.runtime.launcher",
    "nvmath.bindings.cusolverDn",
)


class Row(Record):
    """One case with one solver. A row that was not measured has `skipped` or `fault`, and no figures of its own."""

    suite: str
    shape: str
    family: str
    dtype: str
    vectors: bool
    requested: str | None = None  # The solver that was forced; None for the tuned plan.
    solvers: tuple[Choice, ...] = ()  # What ran: one for each batch.
    first_call_seconds: float | None = None  # Tuning and compilation included.
    milliseconds: float | None = None
    baseline: str | None = None
    baseline_milliseconds: float | None = None
    entrants: tuple[Entrant, ...] = ()
    speedup: float | None = None
    loop_milliseconds: float | None = None  # For a list: `torch.linalg.eigh` on one matrix after another.
    errors: dict[str, float] = {}  # noqa: RUF012  (pydantic copies it)
    fallbacks: int | None = None  # Matrices solved again in one call.
    memory: float | None = None  # Peak GPU memory of a call, outputs included, as a multiple of the input.
    skipped: str | None = None
    fault: str | None = None  # The call raised, or its result broke the accuracy promise.


class Mean(Record):
    suite: str
    requested: str | None
    cases: int
    geometric_mean: float
    lowest: float


class Results(Record):
    """What `--json` writes."""

    device: Device
    versions: dict[str, str]
    accuracy: Accuracy
    rows: list[Row]
    means: list[Mean]


def means(rows: Sequence[Row]) -> list[Mean]:
    """The speed-ups of each suite and forced solver, over the cases that ran soundly."""
    groups: dict[tuple[str, str | None], list[float]] = {}
    for row in rows:
        if row.speedup is not None and row.fault is None:
            groups.setdefault((row.suite, row.requested), []).append(row.speedup)
    return [
        Mean(
            suite=suite,
            requested=solver,
            cases=len(all_),
            geometric_mean=statistics.geometric_mean(all_),
            lowest=min(all_),
        )
        for (suite, solver), all_ in groups.items()
    ]


def run_all(
    cases: Sequence[tuple[str, Case]], device: torch.device, tier: Accuracy, solvers: Sequence[str | None]
) -> Generator[list[Row], None, None]:
    """The rows of each suite's case in turn. Those of the `random` suite each get a process of their own."""
    with ExitStack() as stack:
        waiting = [stack.enter_context(Worker(MODULES)) for suite, _ in cases if suite == "random"]
        for suite, case in cases:
            if suite == "random":
                for worker in waiting[: 1 + _has_cores_to_spare(device)]:
                    worker.launch()
                yield run_as_first_use(waiting.pop(0), suite, case, device, tier, solvers)
            else:
                yield run(suite, case, device, tier, solvers)
                if device.type == "cuda":
                    torch.cuda.empty_cache()


def _has_cores_to_spare(device: torch.device) -> bool:
    """Whether the next process can start beside a case and leave its times alone."""
    return device.type == "cuda" and (os.cpu_count() or 1) >= 4


def run(suite: str, case: Case, device: torch.device, tier: Accuracy, solvers: Sequence[str | None]) -> list[Row]:
    """A row for each solver, None standing for the tuned plan, against one measurement of the baseline."""
    rows = []
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        work = _Workload(case, device, tier)
        reference = work.reference()
    except RuntimeError as error:
        return [_row(suite, case, fault=f"{type(error).__name__}: {error}")]
    for solver in solvers:
        fields: dict[str, Any] = {"requested": solver}
        if not work.supports(solver):
            fields["skipped"] = "not supported"
        else:
            fields |= reference
            try:
                fields |= work.measure(solver)
                fields["speedup"] = fields["baseline_milliseconds"] / fields["milliseconds"]
            except Exception as error:  # One case must not cost the rest of the run.
                fields["fault"] = f"{type(error).__name__}: {error}"
        rows.append(_row(suite, case, **fields))
    return rows


def run_as_first_use(
    worker: Worker, suite: str, case: Case, device: torch.device, tier: Accuracy, solvers: Sequence[str | None]
) -> list[Row]:
    """The same with an empty plan cache, as the only call of a new worker."""
    with tempfile.TemporaryDirectory() as cache:
        try:
            return worker.last_call(_run_with_cache, cache, suite, case, device, tier, solvers)
        except WorkerError as error:
            return [_row(suite, case, fault=str(error))]


def _row(suite: str, case: Case, **fields: Any) -> Row:
    dtype = str(case.dtype).removeprefix("torch.")
    return Row(suite=suite, shape=str(case), family=case.family, dtype=dtype, vectors=case.vectors, **fields)


def _run_with_cache(cache: str, *arguments: Any) -> list[Row]:
    with settings.configure(cache=cache):
        return run(*arguments)


class _Workload:
    """The matrices of a case: a batch for each of its shapes."""

    def __init__(self, case: Case, device: torch.device, tier: Accuracy) -> None:
        self.device, self.tier, self.is_list = device, tier, len(case.shapes) > 1
        self.groups = case.problems(device, tier)
        self.batches = [
            families.generate(case.family, *shape, dtype=case.dtype, device=device) for shape in case.shapes
        ]
        self.case = case
        # A list is larger than any cache by itself.
        self.inputs: list[Any] = (
            [[a for batch in self.batches for a in batch]] if self.is_list else clock.rotated(self.batches[0])
        )
        self.function: Callable[..., Any] = (
            eigh_autotune.eigh_many if self.is_list else eigh_autotune.eigh if case.vectors else eigh_autotune.eigvalsh
        )

    def supports(self, solver: str | None) -> bool:
        return solver is None or all(BY_NAME[solver].default(each).supports(each) for each in self.groups)

    def reference(self) -> dict[str, Any]:
        """The baseline's fields of a row. For a list it is the sum over the sizes, each by its own best routine."""
        allowance = clock.ALLOWANCE / len(self.groups)
        races = [
            baseline.race(baseline.routines(problem), [batch] if self.is_list else self.inputs, allowance=allowance)
            for problem, batch in zip(self.groups, self.batches, strict=True)
        ]
        times, names = zip(*map(baseline.winner, races), strict=True)
        fields = {
            "baseline": "+".join(dict.fromkeys(names)),
            "baseline_milliseconds": sum(times),
            "entrants": tuple(entrant for race in races for entrant in race),
        }
        if self.is_list:
            loop = clock.median_seconds(lambda all_: [native.eigh(a) for a in all_], self.inputs, self.device)
            fields["loop_milliseconds"] = 1e3 * loop
        return fields

    def measure(self, solver: str | None) -> dict[str, Any]:
        call = partial(self.function, accuracy=self.tier, solver=solver)
        first_call = clock.seconds(partial(call, self.inputs[0]), self.device)
        seconds = clock.median_seconds(call, self.inputs, self.device)

        problems = self.case.calls(self.device, self.tier, None if solver else select.has_kernel)
        executors = [select.executor(problem, solver) for problem in dict.fromkeys(problems)]
        before = sum(each.fallbacks for each in executors)
        result, peak = _with_peak_memory(call, self.inputs[0], self.device)
        fallbacks = sum(each.fallbacks for each in executors) - before

        errors = self._errors(result)
        breaches = (
            each.excess(accuracy.promise(group.n, self.tier, self.device))
            for each, group in zip(errors, self.groups, strict=True)
        )
        worst = accuracy.Errors.worst(errors)
        names = ("value",) if not self.groups[0].vectors else ("residual", "orthogonality", "reconstruction")
        return {
            "solvers": tuple(Choice.of(each.solver) for each in executors),
            "first_call_seconds": first_call,
            "milliseconds": 1e3 * seconds,
            "errors": {
                name: figure for name, figure in zip(accuracy.Errors._fields, worst, strict=True) if name in names
            },
            "fallbacks": fallbacks,
            "memory": None if peak is None else peak / sum(group.input_bytes for group in self.groups),
            "fault": next(filter(None, breaches), None),
        }

    def _errors(self, result: Any) -> list[accuracy.Errors]:
        """For each batch. Every eigenvector is judged; bare eigenvalues are, on the batch's first matrices."""
        if self.is_list:
            pairs = iter(result)
            stacked = (map(torch.stack, zip(*islice(pairs, len(a)), strict=True)) for a in self.batches)
            return [accuracy.measure(a, *pair) for a, pair in zip(self.batches, stacked, strict=True)]
        (a,) = self.batches
        if not isinstance(result, Tensor):
            return [accuracy.measure(a, *result)]
        sample = a[: min(max(VALUE_SAMPLE // a[0].numel(), 1), 4096)]
        return [accuracy.measure(sample, result[: len(sample)], None, accuracy.exact_values(sample))]


def _with_peak_memory(call: Callable[[Any], Any], argument: Any, device: torch.device) -> tuple[Any, int | None]:
    """The result, and the most bytes that the call held. Only a GPU's allocator keeps that count."""
    if device.type != "cuda":
        return call(argument), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return call(argument), torch.cuda.max_memory_allocated(device) - before
