"""Time, accuracy and memory of one case through the public functions, beside the baseline."""

import math
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import eigh_autotune
from eigh_autotune import accuracy, families
from eigh_autotune.benchmark import tasks
from eigh_autotune.benchmark.suites import Case
from eigh_autotune.dispatch import select
from eigh_autotune.foundation import native
from eigh_autotune.measure import baseline, clock
from eigh_autotune.plans.format import Choice
from eigh_autotune.problem import Accuracy
from eigh_autotune.solvers import BY_NAME

VALUE_SAMPLE = 2**20  # Entries of input whose exact results are worked out, which costs more than the case itself.
MOST_EXCESS = 5


class Workload:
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


class TaskWorkload(Workload):
    """A task on the tuned plan, against its form in torch around the best library routine."""

    def __init__(self, case: Case, device: torch.device, tier: Accuracy) -> None:
        super().__init__(case, device, tier)
        self.task = tasks.TASKS[case.task or ""]
        self.pairs = [tasks.inputs(a) for a in self.inputs]

    def supports(self, solver: str | None) -> bool:
        return solver is None

    def reference(self) -> dict[str, Any]:
        fields = super().reference()
        routine = baseline.routines(self.groups[0])[fields["baseline"]]

        def solve(a: Tensor) -> tuple[Tensor, Tensor]:
            result: Any = routine(a)
            w, q = map(torch.cat, zip(*result, strict=True)) if isinstance(result, list) else result[:2]
            return w, q

        seconds = clock.median_seconds(lambda pair: self.task.by_hand(solve, *pair), self.pairs, self.device)
        return fields | {"baseline_milliseconds": 1e3 * seconds}

    def measure(self, solver: str | None) -> dict[str, Any]:
        def call(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            return self.task.ours(*pair, accuracy=self.tier)

        first_call = clock.seconds(partial(call, self.pairs[0]), self.device)
        seconds = clock.median_seconds(call, self.pairs, self.device)
        results, peak = _with_peak_memory(call, self.pairs[0], self.device)
        excess = self._against_lapack(results)
        is_sound = excess <= (MOST_EXCESS if self.tier == "full" else math.inf)
        return {
            "solvers": (Choice.of(select.executor(self.groups[0]).solver),),
            "first_call_seconds": first_call,
            "milliseconds": 1e3 * seconds,
            "errors": {"lapack": excess},
            "memory": None if peak is None else peak / self.groups[0].input_bytes,
            "fault": None if is_sound else f"the error is {excess:.3g} times that of LAPACK",
        }

    def _against_lapack(self, results: tuple[Tensor, ...]) -> float:
        """Our worst error on the first matrices, over that of the form in torch on a CPU in the same dtype.

        Double precision has no wider dtype to be judged by, and is only seen to be finite.
        """
        count = min(max(VALUE_SAMPLE // self.groups[0].n ** 2, 1), 4096, len(results[0]))
        pair = [each[:count].cpu() for each in self.pairs[0]]
        if torch.finfo(self.case.dtype).bits == 64:
            return 0.0 if all(each.isfinite().all() for each in results) else math.nan
        theirs = self.task.by_hand(native.eigh, *pair)
        exact = self.task.by_hand(native.eigh, *map(accuracy.widen, pair))
        floor = torch.finfo(self.case.dtype).eps
        ratios = [
            (ours[:count].detach().cpu() - truth).norm()
            / (lapack - truth).nan_to_num().norm().clamp(floor * truth.norm())
            for ours, lapack, truth in zip(results, theirs, exact, strict=True)
        ]
        return float(torch.stack(ratios).max())


def _with_peak_memory(call: Callable[[Any], Any], argument: Any, device: torch.device) -> tuple[Any, int | None]:
    """The result, and the most bytes that the call held. Only a GPU's allocator keeps that count."""
    if device.type != "cuda":
        return call(argument), None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    return call(argument), torch.cuda.max_memory_allocated(device) - before
