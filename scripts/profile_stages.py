"""Prints the GPU time of each stage of a kernel solver, or of each launch.

python scripts/profile_stages.py 640x512 60x1024 [--dtype float64] [--launches]
"""

import argparse
from collections import defaultdict
from statistics import median

import torch

from eigh_autotune.execution import Executor
from eigh_autotune.families import generate
from eigh_autotune.kernels.schedule import Hardware
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Tridiagonal

RUNS = 3


def launch_times(solver: KernelSolver, a: torch.Tensor) -> list[tuple[str, str, float]]:
    """Stage, kernel and median milliseconds of each launch. The batch must fit one slice."""
    problem = Problem(a.device, a.dtype, len(a), a.shape[-1])
    solver = solver.model_copy(update={"overlap": False})  # So that launches run in order and alone.
    launches = solver.schedule(problem, Hardware.of(a.device)).launches
    run = Executor(solver, problem)
    run(a)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(RUNS):
            run(a)
    names = {launch.kernel.__name__ for launch in launches}
    events = sorted((event for event in profile.events() if event.name in names), key=lambda e: e.time_range.start)
    times = [event.device_time / 1000 for event in events]
    if len(times) != RUNS * len(launches):
        raise SystemExit(f"Expected {RUNS * len(launches)} launches and saw {len(times)}: try a smaller batch.")
    return [
        (launch.stage, launch.settings.get("STEP", launch.kernel.__name__), median(times[index :: len(launches)]))
        for index, launch in enumerate(launches)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", metavar="BATCHxN")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--launches", action="store_true", help="list every launch")
    options = parser.parse_args()
    for shape in options.shapes:
        batch, n = map(int, shape.lower().split("x"))
        a = generate("dense(2)", batch, n, dtype=getattr(torch, options.dtype), device="cuda")
        stages: dict[str, float] = defaultdict(float)
        for stage, kernel, time in launch_times(Tridiagonal.default(Problem(a.device, a.dtype, batch, n)), a):
            stages[stage] += time
            if options.launches:
                print(f"  {stage:20} {kernel:12} {time:8.3f}")
        print(
            shape,
            *(f"{stage} {time:.3f}" for stage, time in stages.items()),
            f"all {sum(stages.values()):.3f} ms",
            sep=" | ",
        )


if __name__ == "__main__":
    main()
