"""Measures the shipped plans for the attached GPU.

    python scripts/regenerate_plans.py                             # into plans/, up to 20 s a key
    python scripts/regenerate_plans.py --out DIR --seconds 600     # elsewhere, and within ten minutes

The most important keys come first and each plan is saved as it is found, so a run may be stopped at any time. Another
run goes on from there; after a change to the kernels, add --force.
"""

import math
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer

from eigh_autotune.benchmark.suites import SUITES
from eigh_autotune.cli import options, output, tune
from eigh_autotune.dispatch import foresight
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.tuning.offline import one_per_key

# A plan serves shapes within 1.5x in n and 4x in batch, and the largest all larger batches. So these leave no gap.
SIZES = [2**power for power in range(1, 14)]
BATCHES = [4 * 16**power for power in range(6)]
LARGEST_INPUT = 2**30
SUITE_WEIGHT = 3  # Under --seconds, a suite's key gets this many times the share of a grid's.
SHORTEST_BUDGET = 0.5


def of_suite(name: str, device: torch.device, accuracy: Accuracy = "full") -> list[Problem]:
    return [problem for case in SUITES[name] for problem in case.calls(device, accuracy)]


def grid(device: torch.device, dtype: torch.dtype, vectors: bool) -> Iterator[Problem]:
    for n in (n for n in SIZES if foresight.has_kernel(Problem(foresight.ANY_GPU, dtype, 1, n))):
        problems = [Problem(device, dtype, batch, n, vectors) for batch in BATCHES]
        yield from [each for each in problems if each.input_bytes <= LARGEST_INPUT] or [problems[0]._replace(batch=1)]


def weighted_problems(device: torch.device) -> dict[Problem, int]:
    """One problem for each key to ship, the most important first."""
    contest = of_suite("contest", device)
    variants = [*of_suite("contest", device, "fast"), *(problem._replace(vectors=False) for problem in contest)]
    suites = [
        *sorted(contest + variants, key=lambda problem: problem.n),  # Neighbours share their probe matrices.
        *of_suite("wide", device),
        *of_suite("optimizer", device),
        *of_suite("complex", device),
    ]
    kinds = product(options.DTYPES, (True, False))
    grids = sorted((each for kind in kinds for each in grid(device, *kind)), key=lambda each: (each.n, str(each.dtype)))
    return {problem: SUITE_WEIGHT if problem in suites else 1 for problem in one_per_key(suites + grids)}


def main(
    folder: Annotated[
        Path, typer.Option("--out", file_okay=False, help="Where the card's folder goes.")
    ] = Store.shipped,
    budget: Annotated[float, typer.Option(min=SHORTEST_BUDGET, help="The most seconds for one key.")] = 20.0,
    seconds: Annotated[
        float, typer.Option(min=1, help="Share this time among the keys, and stop when it is up.")
    ] = math.inf,
    limit: Annotated[int | None, typer.Option(min=1, help="Take only this many of the most important keys.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Search afresh even where a plan exists.")] = False,
    gpu: options.Gpu = None,
    device_name: options.DeviceName = None,
) -> None:
    """Measure the shipped plans for the attached GPU."""
    deadline = time.monotonic() + seconds
    device = options.choose_device(gpu, device_name)
    if device.type == "cpu" and device_name is None:
        output.fail("shipped plans are for GPUs, and none is attached")
    waiting = dict(list(weighted_problems(device).items())[:limit])

    def share(problem: Problem) -> float:
        total = sum(waiting.values())
        return min(budget, max((deadline - time.monotonic()) * waiting.pop(problem) / total, SHORTEST_BUDGET))

    pace = f"up to {budget:g} s each" + f" and {seconds:g} s in all" * math.isfinite(seconds)
    tune.run(list(waiting), share, folder.absolute(), force, pace=pace, is_over=lambda: time.monotonic() > deadline)


if __name__ == "__main__":
    typer.run(main)
