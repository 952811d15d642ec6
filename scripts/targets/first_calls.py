"""Sections that time first calls, most of them in processes of their own."""

import json
import os
import random
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import torch
from targets.shared import Options, Rows, in_turns, matrices, shape, shrunk

from eigh_autotune import explain
from eigh_autotune.execution.executor import Executor
from eigh_autotune.foundation import settings
from eigh_autotune.plans.store import Store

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


NO_PLANS = """
from eigh_autotune.plans.store import Store
Store.shipped = Store.shipped / "none"
"""

MANY_SHAPES = """
import json, sys, torch, eigh_autotune
from eigh_autotune.measure import clock
from eigh_autotune.plans.store import Store

inputs = [torch.randn(batch, n, n, dtype=torch.float64, device=sys.argv[2]) for batch, n in json.loads(sys.argv[1])]
times = sorted(clock.seconds(lambda: eigh_autotune.eigh(a), a.device) for a in inputs)
searches, slowest = len(Store.current().listing(("cache",))), [round(each, 1) for each in times[:-13:-1]]
print(json.dumps(dict(seconds=sum(times), median=times[40], slowest=slowest, searches=searches)))
"""

LAPLACIANS = """
import json, sys, time, torch, eigh_autotune

torch.manual_seed(int(sys.argv[1]))
edges = [(torch.rand(n, n) < 4 / n).tril(-1).float() for n in torch.randint(5, 121, (1500,)).tolist()]
laplacians = [(half + half.T).sum(0).diag() - half - half.T for half in edges]
facts = {}
for name, solve in ("torch_seconds", torch.linalg.eigh), ("seconds", eigh_autotune.eigh):
    began = time.perf_counter()
    for a in laplacians:
        solve(a)
    facts[name] = time.perf_counter() - began
print(json.dumps(facts))
"""

PEAK_MEMORY = """
import json, resource, torch, eigh_autotune

a = torch.randn(20000, 32, 32)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
eigh_autotune.eigh(a)
print(json.dumps(dict(memory=1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / a.nbytes)))
"""


def in_new_process(folder: str, program: str, *arguments: object, **variables: str) -> dict[str, Any]:
    """With default settings, and both caches in `folder`."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, env=environment(folder) | variables, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def environment(folder: str) -> dict[str, str]:
    others = {name: value for name, value in os.environ.items() if not name.startswith("EIGH_AUTOTUNE_")}
    return others | {"TRITON_CACHE_DIR": f"{folder}/triton", "EIGH_AUTOTUNE_CACHE": f"{folder}/plans"}


def first_call(options: Options) -> Rows:
    """A process's first call at 640x512: with all caches empty, with them filled, and after `eigh-tune warm`."""
    batch, n = shrunk(options, 640, 512)
    call = (FIRST_CALL, batch, n, "float32", options.device)
    with tempfile.TemporaryDirectory() as folder:
        yield {"cached": "nothing", **in_new_process(folder, *call)}
        yield {"cached": "kernels", **in_new_process(folder, *call, EIGH_AUTOTUNE_CACHE=f"{folder}/other")}
        yield {"cached": "kernels+verdict", **in_new_process(folder, *call)}
    if options.device.type == "cuda":
        with tempfile.TemporaryDirectory() as folder:
            name = torch.cuda.get_device_name(options.device)
            warm = [sys.executable, "-m", "eigh_autotune", "warm", "--gpu", name, "--shape", f"{batch}x{n}"]
            subprocess.run(warm, env=environment(folder) | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
            yield {"cached": "warm-with-no-gpu", **in_new_process(folder, *call)}


def first_large_call(options: Options) -> Rows:
    """A process's first call at 1x16384, with all caches empty."""
    with tempfile.TemporaryDirectory() as folder:
        yield in_new_process(folder, FIRST_CALL, *shrunk(options, 1, 16384), "float32", options.device)


def first_use(options: Options) -> Rows:
    """A search at 48x200 in float64, as on a card with no shipped plans and all caches empty; then a second process."""
    with tempfile.TemporaryDirectory() as folder:
        for process in "first", "second":
            facts = in_new_process(folder, NO_PLANS + FIRST_CALL, *shrunk(options, 48, 200), "float64", options.device)
            yield {"process": process, **facts}


def many_shapes(options: Options, preamble: str = "") -> Rows:
    """80 float64 shapes with n from 6 to 400 and batches up to 256, all caches empty."""
    draw = random.Random(options.seed)
    shapes = [shrunk(options, round(256 ** draw.random()), draw.randint(6, 400)) for _ in range(80)]
    with tempfile.TemporaryDirectory() as folder:
        yield in_new_process(folder, preamble + MANY_SHAPES, json.dumps(shapes), options.device)


def many_shapes_unplanned(options: Options) -> Rows:
    """The same on a card with no shipped plans."""
    return many_shapes(options, NO_PLANS)


def cpu_program(options: Options) -> Rows:
    """1500 graph Laplacians of order 5 to 120 on the CPU, one at a time; and the peak memory at 20000x32."""
    with tempfile.TemporaryDirectory() as folder:
        yield in_new_process(folder, LAPLACIANS, options.seed)
        yield in_new_process(folder, PEAK_MEMORY, EIGH_AUTOTUNE_MODE="replay")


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
