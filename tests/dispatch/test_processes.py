"""First use as real processes meet it: one after another, side by side, and killed."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from stand_ins import assert_solves, make_plan, shape, store

from eigh_autotune.dispatch import first_use, select
from eigh_autotune.foundation import settings
from eigh_autotune.solvers.torch_eigh import Torch

PROGRAM = """
import json, sys, torch, eigh_autotune
a = torch.randn(6, 3, 3, generator=torch.Generator().manual_seed(0))
a = a + a.mT
values = eigh_autotune.eigh(a.to(sys.argv[1])).eigenvalues.cpu()
torch.testing.assert_close(values, torch.linalg.eigvalsh(a), rtol=0, atol=1e-4)
print(json.dumps({"optuna": "optuna" in sys.modules, "values": values.tolist()}))
"""


def test_a_first_process_tunes_and_a_second_replays_without_optuna(device):
    def run():
        budget = "" if device.type == "cpu" else "60"  # The default, unless other tests may be sharing the card.
        environment = os.environ | {"EIGH_AUTOTUNE_BUDGET": budget, "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-c", program, str(device)], env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), [line for line in done.stderr.splitlines() if "autotune" in line]

    # Shipped plans would make the search needless.
    program = f"from eigh_autotune.plans.store import Store; Store.shipped = Store.shipped / 'none'\n{PROGRAM}"
    first, lines = run()
    (stored,) = store.listing(("cache",))
    assert first["optuna"]
    assert [line.split()[1] for line in lines] == ["tuning", "chose"]
    assert str(stored.path) in lines[1]
    assert not stored.plan.cut_short
    assert run() == ({"optuna": False, "values": first["values"]}, [])


@pytest.fixture(scope="module")
def processes():
    """Children of a server that has imported torch, so that each starts at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["eigh_autotune.dispatch.select", "eigh_autotune.tuning.search", "pytest"])
    return context


def miss_together(cache, barrier, results):
    select.reset()
    settings.configure(cache=cache, budget=0.3)
    search, searched = first_use.run, []
    first_use.run = lambda *call, **options: searched.append(search(*call, **options))
    barrier.wait(60)
    executor = select.executor(shape())
    assert_solves(executor, shape())
    results.put((len(searched), executor.solver, select.explain(shape()).plan))


def test_eight_processes_make_one_search_and_all_use_its_plan(processes):
    barrier, results = processes.Barrier(8), processes.Queue()
    arguments = settings.current().cache, barrier, results
    children = [processes.Process(target=miss_together, args=arguments, daemon=True) for _ in range(8)]
    for child in children:
        child.start()
    searches, solvers, plans = zip(*(results.get(timeout=120) for _ in children), strict=True)
    (stored,) = store.listing(("cache",))
    assert sum(searches) == 1
    assert set(solvers) == {stored.plan.build()}
    assert all(plan == stored.plan for plan in plans)


def die_while_tuning(cache, during):
    from eigh_autotune.measure.trials import Bench

    def die(*arguments):
        os.kill(os.getpid(), signal.SIGKILL)

    settings.configure(cache=cache, budget=0.3)
    setattr(*{"search": (Bench, "errors"), "write": (Path, "replace")}[during], die)
    select.tune(shape(), force=True)


@pytest.mark.parametrize("during", ["search", "write"])
def test_a_killed_process_loses_no_plan_and_frees_its_lock(processes, during):
    path = store.write(plan := make_plan(shape(), Torch(chunk=3)))
    child = processes.Process(target=die_while_tuning, args=(settings.current().cache, during), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == -signal.SIGKILL
    assert store.listing(("cache",)) == [(plan, "cache", path)]
    with store.lock(plan.key, timeout=0):
        assert_solves(select.executor(shape()), shape())
    assert select.tune(shape(), force=True) == store.read(path) != plan
