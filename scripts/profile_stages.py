"""Prints the GPU time of each stage of the tridiagonal solver beside its floor, or of each launch.

python scripts/profile_stages.py 640x512 60x1024 [--dtype float64] [--accuracy fast] [--launches]

A floor is the longer of a stage's least arithmetic and its least memory traffic, at the rates that a large matrix
product and a large copy reach on this card.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from statistics import median

import torch

from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.measure import clock
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Tridiagonal
from eigh_autotune.solvers.tridiagonal import ADAPTIVE

RUNS = 3
GPU = torch.device("cuda", 0)
SIDE = 8192  # Of the matrices that the card's rates are measured on.


def launch_times(solver: KernelSolver, problem: Problem, a: torch.Tensor) -> list[tuple[str, str, float]]:
    """Stage, kernel and median milliseconds of each launch. The batch must fit one slice."""
    solver = solver.model_copy(update={"overlap": False})  # So that launches run in order and alone.
    launches = solver.schedule(problem, Hardware.of(a.device)).launches
    run = Executor(solver, problem)
    run(a)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(RUNS):
            run(a)
    names = {launch.kernel.__name__ for launch in launches}
    spans = sorted((event.time_range.end, event.time_range.start) for event in profile.events() if event.name in names)
    if len(spans) != RUNS * len(launches):
        raise SystemExit(f"Expected {RUNS * len(launches)} launches and saw {len(spans)}: try a smaller batch.")
    # A launch may start early and wait for the one ahead.
    times = [(end - max(start, ahead)) / 1000 for (ahead, _), (end, start) in pairwise([(0, 0), *spans])]
    return [
        (launch.stage, launch.settings.get("STEP", launch.kernel.__name__), median(times[index :: len(launches)]))
        for index, launch in enumerate(launches)
    ]


@cache
def seconds_of(operation: Callable[..., object], dtype: torch.dtype) -> float:
    a = torch.randn(SIDE, SIDE, dtype=dtype, device=GPU)
    return clock.median_seconds(lambda x: operation(x, x), [a], GPU)


def floors(problem: Problem) -> dict[str, float]:
    """Milliseconds. An fp32 product on tensor cores is three of fp16, or one if coarse. A division is eight FMAs."""
    n, dtype = problem.n, problem.dtype
    entry = seconds_of(torch.add, torch.float64) / (16 * SIDE**2) * dtype.itemsize  # Read or written.
    plain = seconds_of(torch.mm, dtype) / SIDE**3  # A multiplication and an addition.
    tensor = 3 * seconds_of(torch.mm, torch.float16) / SIDE**3 if dtype == torch.float32 else plain
    coarse = Tridiagonal.default(problem).precision == ADAPTIVE
    tensor, stored = (tensor / 3, entry / 2) if coarse else (tensor, entry)
    each = {
        "conditioning": n**2 * entry,
        "reduction": max(2 / 3 * n**3 * plain, n**2 * entry),
        "band": max(2 / 3 * n**3 * tensor, n**3 / (3 * 64) * entry),  # The triangle, read and written for each panel.
        "chase": 7 / 2 * 64 * n**2 * plain,  # Seven passes over a block, for each reflector.
        "diamonds": n**3 * tensor,
        "eigenvalues": 5 * 2 * n**2 * 8 * plain,  # Five passes over each pair of a root and a pole, on all levels.
        "eigenvectors": max(2 / 3 * n**3 * tensor, n**2 * stored),
        "back-transformation": max(n**3 * tensor, n**2 * (entry / 2 + 2 * stored)),
        "orthogonality": max(n**3 * tensor, n**2 * (stored + entry)),
    }
    return {stage: 1e3 * problem.batch * seconds for stage, seconds in each.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", metavar="BATCHxN")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--accuracy", choices=["full", "fast"], default="full")
    parser.add_argument("--launches", action="store_true", help="list every launch")
    options = parser.parse_args()
    for shape in options.shapes:
        batch, n = map(int, shape.lower().split("x"))
        problem = Problem(GPU, getattr(torch, options.dtype), batch, n, accuracy=options.accuracy)
        a = generate("dense(2)", batch, n, dtype=problem.dtype, device=GPU)
        stages: dict[str, float] = defaultdict(float)
        for stage, kernel, time in launch_times(Tridiagonal.default(problem), problem, a):
            stages[stage] += time
            if options.launches:
                print(f"  {stage:20} {kernel:16} {time:8.3f}")
        least = floors(problem)
        print(f"{shape}: {sum(stages.values()):.3f} ms")
        for stage, time in stages.items():
            print(f"  {stage:20} {time:8.3f}" + (f"   floor {least[stage]:.3f}" if stage in least else ""))


if __name__ == "__main__":
    main()
