"""Measures what `eigh-tune bench` does not, section by section.

    python scripts/measure_targets.py diagonal dispatch edges scaling [--json FILE]
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python scripts/measure_targets.py memcheck-cases

Only `first-use` and `search` tune, and they save nothing; the other sections run the plans in force. Run
`memcheck-cases` once without the sanitizer first, so that its kernels are compiled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from eigh_autotune import accuracy, configure, eigh, explain
from eigh_autotune.dispatch import select
from eigh_autotune.execution.executor import Executor
from eigh_autotune.execution.runners import outputs
from eigh_autotune.families import STRUCTURED, generate
from eigh_autotune.foundation import settings
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.measure import clock
from eigh_autotune.plans.store import Store, listing_of
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers import Jacobi, Tridiagonal

Rows = Iterator[dict[str, Any]]
Options = argparse.Namespace

# A process of its own: the seconds of its first call, with CUDA started, and where the plan came from.
FIRST_CALL = """
import json, sys, torch, eigh_autotune
from eigh_autotune.measure import clock

batch, n, dtype, device = sys.argv[1:]
a = torch.randn(int(batch), int(n), int(n), dtype=getattr(torch, dtype), device=device)  # Loads nothing for the proof.
seconds = clock.seconds(lambda: eigh_autotune.eigh(a), a.device)
optuna, used = "optuna" in sys.modules, eigh_autotune.explain(a)
facts = dict(seconds=seconds, solver=used.solver.name, source=used.source, borrowed=used.borrowed, optuna=optuna)
if used.source == "cache":
    facts |= dict(trials=len(used.plan.trials), cut_short=used.plan.cut_short)
print(json.dumps(facts))
"""


def in_turns(calls: list[Callable[[], object]], device: torch.device, allowance: float = 0.15) -> list[float]:
    """The median seconds of each call, warm. They take turns, forwards and backwards, so that drift hits all alike."""
    turns: list[tuple[Callable[[], object], list[float]]] = [(call, []) for call in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + allowance
    while len(turns[0][1]) < 3 or time.perf_counter() < deadline:
        for call, samples in turns[:: -1 if len(turns[0][1]) % 2 else 1]:
            samples.append(clock.seconds(call, device))
    return [median(samples) for _, samples in turns]


def matrices(options: Options, batch: int, n: int, family: str = "dense(0)") -> torch.Tensor:
    return generate(family, *shrunk(options, batch, n), device=options.device)


def shrunk(options: Options, batch: int, n: int) -> tuple[int, int]:
    return (min(batch, 4), n // 64 + 2 + n % 2) if options.small else (batch, n)


def shape(a: torch.Tensor) -> str:
    return "x".join(map(str, a.shape[:-1]))


def diagonal(options: Options) -> Rows:
    """An exactly diagonal matrix through `eigh`, and what the shortcut costs dense input."""
    a = matrices(options, 1, 4096).diagonal(0, 1, 2).diag_embed()
    used = explain(a)
    (seconds,) = in_turns([partial(eigh, a)], a.device)
    yield {"diagonal": shape(a), "ms": 1e3 * seconds, "shortcut": used.diagonal_shortcut, "source": used.source}
    a = matrices(options, 640, 512, "dense(2)")
    used = explain(a)
    calls = [partial(Executor(used.solver, used.problem, shortcut), a) for shortcut in (False, True)]
    plain, looking = in_turns(calls, a.device, 0.5)
    yield {
        "dense": shape(a),
        "ms": 1e3 * plain,
        "with_shortcut_ms": 1e3 * looking,
        "cost_%": 100 * (looking / plain - 1),
    }


def dispatch_cost(options: Options) -> Rows:
    """What `eigh` adds to its executor, with a warm plan."""
    batch = matrices(options, 20, 32)
    for public, inner in (batch, batch), (batch[0], batch[:1]):
        executor = select.executor(explain(inner).problem)
        whole, bare = in_turns([partial(eigh, public), partial(executor, inner)], batch.device, 0.3)
        times = {"eigh_us": 1e6 * whole, "executor_us": 1e6 * bare, "added_us": 1e6 * (whole - bare)}
        yield {"input": f"{public.ndim}-D", "shape": shape(inner), "solver": executor.solver.name, **times}


def edges(options: Options) -> Rows:
    """One row past a tile's edge against the size below."""
    for n, large in (128, 1024), (256, 256), (512, 128), (1024, 60):
        for batch in 4, large:
            below, past = matrices(options, batch, n), matrices(options, batch, n + 1)
            low, high = in_turns([partial(eigh, below), partial(eigh, past)], past.device, 0.05)
            yield {"shape": shape(past), "ms": 1e3 * high, "below_ms": 1e3 * low, "ratio": high / low}


def scaling(options: Options) -> Rows:
    """Ten times the batch: the time, and the memory beyond input and outputs."""
    for batch, n in (100_000, 3), (2048, 32), (512, 128), (256, 512), (16, 1024):
        one = matrices(options, batch, n)
        ten = one.repeat(10, 1, 1)
        low, high = in_turns([partial(eigh, one), partial(eigh, ten)], one.device, 0.05)
        row = {"shape": shape(one), "ms": 1e3 * low, "tenfold_ms": 1e3 * high, "ratio": high / low}
        if one.is_cuda:
            row |= {"workspace_MiB": workspace(one) >> 20, "tenfold_MiB": workspace(ten) >> 20}
        yield row


def workspace(a: torch.Tensor) -> int:
    torch.cuda.reset_peak_memory_stats(a.device)
    _results = eigh(a)
    return torch.cuda.max_memory_allocated(a.device) - torch.cuda.memory_allocated(a.device)


def in_new_process(options: Options, batch: int, n: int, dtype: str, **variables: str) -> dict[str, Any]:
    batch, n = shrunk(options, batch, n)
    command = [sys.executable, "-c", FIRST_CALL, str(batch), str(n), dtype, str(options.device)]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return {"shape": f"{batch}x{n}", "dtype": dtype, **json.loads(done.stdout.splitlines()[-1])}


def first_call(options: Options) -> Rows:
    """The first call of a process: with all caches empty, with its kernels compiled, and with them proven too."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"TRITON_CACHE_DIR": f"{folder}/triton", "EIGH_AUTOTUNE_MODE": "replay"}
        for state, cache in ("nothing", "first"), ("kernels", "second"), ("kernels+verdict", "second"):
            facts = in_new_process(options, 640, 512, "float32", EIGH_AUTOTUNE_CACHE=f"{folder}/{cache}", **variables)
            yield {"cached": state, **facts}


def first_use(options: Options) -> Rows:
    """A shape far from every shipped plan, with all caches empty; then a second process."""
    with tempfile.TemporaryDirectory() as kernels, tempfile.TemporaryDirectory() as cache:
        variables = {"TRITON_CACHE_DIR": kernels, "EIGH_AUTOTUNE_CACHE": cache, "EIGH_AUTOTUNE_MODE": "tune"}
        for process in "first", "second":
            facts = in_new_process(options, 48, 200, "float64", **variables)
            yield {"process": process, **facts, "plans_written": len(listing_of(Path(cache), "cache"))}


def search_quality(options: Options) -> Rows:
    """A first-use search against one with ten times its budget, on shapes between the shipped ones."""
    from eigh_autotune.tuning.search import search

    budget = settings.current().budget_for(options.device)
    for batch, n in [(10, 300), (100, 48), (24, 100), (300, 12), (3, 700)][: options.limit]:
        a = matrices(options, batch, n)
        problem = explain(a).problem
        plans = [
            search(problem, factor * budget, seeds=Store.current().seeds(problem), insist=False) for factor in (1, 10)
        ]
        times = in_turns(
            [partial(Executor(plan.build(), problem, plan.diagonal_shortcut), a) for plan in plans], a.device
        )
        row = {"shape": shape(a), "ratio": times[0] / times[1], "same_winner": plans[0].label == plans[1].label}
        for name, plan, seconds in zip(("short", "long"), plans, times, strict=True):
            facts = {"ms": 1e3 * seconds, "searched_s": plan.search_seconds, "trials": len(plan.trials)}
            row |= {f"{name}_{key}": value for key, value in (facts | {"cut": plan.cut_short}).items()}
        yield row


def structured(options: Options) -> Rows:
    """The worst figures of `tridiagonal` on the families with many equal entries, over a spread of sizes."""
    for dtype in torch.float32, torch.float64:
        worst = []
        for size in [*range(65, 260, 15), *range(260, 2100, 122), 2100]:
            _, n = shrunk(options, 1, size)
            a = torch.cat([generate(name, 1, n, dtype=dtype, device=options.device) for name in STRUCTURED])
            result = eigh(a, solver="tridiagonal" if a.is_cuda else None)
            worst.append(accuracy.measure(a, *result))
        errors = accuracy.Errors(*map(max, zip(*worst, strict=True)))
        yield {
            "dtype": str(dtype),
            "sizes": len(worst),
            "residual": errors.residual,
            "orthogonality": errors.orthogonality,
        }


def memcheck_cases(options: Options) -> Rows:
    """Every kernel on small, awkward input. All else is done on the CPU, to spare the sanitizer torch's kernels."""
    from eigh_autotune.kernels.runtime.launcher import Launcher

    device, families = options.device, ("dense(0)", "scattered", "dense(0)")
    if device.type != "cuda":
        raise RuntimeError("these cases need a GPU")
    card = Hardware.of(device)
    few = card._replace(processors=3)  # So that the first rows do not fit on the chip, and are streamed.
    cases = []
    for dtype, streamed in (torch.float32, 389), (torch.float64, 261):
        for solver, n, vectors, hardware in [
            (Jacobi(packing="thread"), 3, True, card),
            (Jacobi(packing="warp"), 7, True, card),
            (Jacobi(packing="block", warps=4), 19, False, card),
            (None, 13, False, card),
            (None, 33, True, card),
            (None, 67, True, card),
            (None, streamed, True, few),
        ]:
            problem = Problem(device, dtype, len(families), n, vectors)
            solver = solver or Tridiagonal.default(problem)
            cases.append((solver, problem, solver.schedule(problem, hardware)))
    problem = Problem(device, torch.float32, len(families), 1029, accuracy="fast")  # Large teams, and coarse matrices.
    solver = Tridiagonal.default(problem)
    cases.append((solver, problem, solver.schedule(problem, card)))
    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(lambda case: Launcher(case[-1], device), cases))

    for index, ((solver, problem, schedule), program) in enumerate(zip(cases, programs, strict=True)):
        a = torch.cat([generate(family, 1, problem.n, dtype=problem.dtype) for family in families])
        a[-1, 0, -1] = a[-1, -1, 0] = torch.nan
        unaligned = torch.cat([a.new_zeros(1), a.flatten()]).to(device)[1:].view_as(a)
        solution = outputs(unaligned, problem.vectors)
        program(unaligned, index % 2 == 1, *solution)
        values, vectors, info = (None if part is None else part.cpu() for part in solution)
        errors = accuracy.measure(
            a[:-1], values[:-1], None if vectors is None else vectors[:-1], accuracy.exact_values(a[:-1])
        )
        fault = errors.excess(accuracy.promise(problem.n, problem.accuracy))
        if info.tolist() != [Info.SOLVED, Info.SOLVED, Info.NOT_FINITE]:
            fault = f"info is {info.tolist()}"
        dtype = str(problem.dtype).removeprefix("torch.")
        yield {
            "solver": solver.name,
            "shape": shape(a),
            "dtype": dtype,
            "launches": len(schedule.launches),
            "fault": fault,
        }


SECTIONS: dict[str, Callable[[Options], Rows]] = {
    "diagonal": diagonal,
    "dispatch": dispatch_cost,
    "edges": edges,
    "scaling": scaling,
    "first-call": first_call,
    "first-use": first_use,
    "search": search_quality,
    "structured": structured,
    "memcheck-cases": memcheck_cases,
}


def measured(name: str, options: Options) -> Rows:
    """A section's rows. An exception ends it with a row that says so."""
    try:
        with configure(mode="replay"):
            yield from SECTIONS[name](options)
    except Exception as error:
        traceback.print_exc(-3)
        yield {"fault": f"{type(error).__name__}: {str(error)[-200:]}"}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:15} {section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="+", type=str.lower, choices=SECTIONS, metavar="SECTION")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--json", type=Path, help="write the rows to this file too, as they come")
    parser.add_argument("--limit", type=int, help="search only this many of the five shapes")
    parser.add_argument("--small", action="store_true", help="shrink the shapes, to try the script out")
    options = parser.parse_args()
    try:
        options.device = explain((1, 2), device=options.device).problem.device
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    rows = []
    for name in options.sections:
        began = time.monotonic()
        for row in measured(name, options):
            shown = {key: f"{value:.4g}" if isinstance(value, float) else value for key, value in row.items()}
            print(name, *(f"{key}={value}" for key, value in shown.items() if value is not None), flush=True)
            rows.append({"section": name, **row})
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1) + "\n")
        print(f"{name} took {time.monotonic() - began:.1f} s", flush=True)
    sys.exit(any(row.get("fault") for row in rows))


if __name__ == "__main__":
    main()
