"""Runs the cases of the benchmark, and gives their rows."""

import os
import statistics
import tempfile
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from eigh_autotune.benchmark.suites import Case
from eigh_autotune.benchmark.workloads import TaskWorkload, Workload
from eigh_autotune.foundation import settings
from eigh_autotune.measure.baseline import Entrant
from eigh_autotune.plans.format import Choice, Device, Record
from eigh_autotune.problem import Accuracy
from eigh_autotune.tuning.worker import Worker, WorkerError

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
    task: str | None = None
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
        work = (TaskWorkload if case.task else Workload)(case, device, tier)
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
    return Row(
        suite=suite, shape=str(case), family=case.family, dtype=dtype, vectors=case.vectors, task=case.task, **fields
    )


def _run_with_cache(cache: str, *arguments: Any) -> list[Row]:
    with settings.configure(cache=cache):
        return run(*arguments)
