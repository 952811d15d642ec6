import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ahead_of_time import PROBLEM, Local, tune
from stand_ins import store

from eigh_autotune import SDC, BlockJacobi
from eigh_autotune.foundation import settings
from eigh_autotune.measure.trials import Bench
from eigh_autotune.plans.format import Key
from eigh_autotune.plans.store import listing_of
from eigh_autotune.tuning import offline
from eigh_autotune.tuning.worker import Worker, WorkerError, WorkerLost


class Treacherous(Bench):
    def time(self, problem, solver, limit):
        if solver.name == "sdc":
            os.kill(os.getpid(), signal.SIGKILL)
        if solver.name == "block_jacobi":
            raise torch.OutOfMemoryError("tried to allocate too much")
        return super().time(problem, solver, limit)


def test_a_worker_outlives_an_error_and_is_killed_for_a_hang():
    with Worker() as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerError, match="ValueError: invalid literal"):
            worker.call(int, "x")
        assert worker.call(os.getpid) == first != os.getpid()
        with pytest.raises(WorkerLost, match=r"no answer within 0\.1 s"):
            worker.call(time.sleep, 1000, timeout=0.1)
        with pytest.raises(ProcessLookupError):
            os.kill(first, 0)


def spoil_the_device():
    sys.modules[Worker.__module__]._device_is_usable = lambda: False
    return os.getpid()


def is_imported(module):
    return module in sys.modules


def test_a_worker_imports_what_it_can_ahead_and_only_its_last_call_may_spoil_the_device():
    with Worker(["no_such_module", "tabnanny"]) as worker:
        worker.launch()
        assert worker.call(is_imported, "tabnanny")
        with pytest.raises(WorkerLost, match="a kernel faulted"):
            worker.call(spoil_the_device)
        last = worker.last_call(spoil_the_device)
        with pytest.raises(ProcessLookupError):
            os.kill(last, 0)


def test_a_crash_and_a_lack_of_memory_cost_one_trial_each(tmp_path):
    with Worker() as worker:
        (outcome,) = tune(tmp_path, offline.RemoteBench(worker, kind=Treacherous))
    reasons = {trial.solver: trial.reason for trial in outcome.plan.trials if trial.outcome == "failed"}
    assert "crashed" in reasons["sdc"]
    assert "OutOfMemoryError" in reasons["block_jacobi"]
    assert [stored.plan for stored in listing_of(tmp_path)] == [outcome.plan]


def test_time_lost_to_a_hang_is_given_back(tmp_path, monkeypatch):
    class Hanging(Local):
        def time(self, problem, solver, limit):
            if solver.name == "sdc":
                self.seconds_lost += 300
                raise WorkerLost("no answer within 300 s")
            return super().time(problem, solver, limit)

    bench, monotonic = Hanging(), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + bench.seconds_lost)
    (outcome,) = tune(tmp_path, bench)
    assert bench.seconds_lost == 300
    assert BlockJacobi.default(PROBLEM) in bench.timed
    assert not outcome.plan.cut_short


@pytest.mark.parametrize("torn", [b"", b'{"op_code":4,"wor', b"\0\0\0\0\n"])
def test_a_rerun_resumes_from_the_journal(tmp_path, torn):
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path, Local(interrupt_at="block_jacobi"))
    (journal,) = tmp_path.glob("*/*.journal")
    journal.write_bytes(journal.read_bytes() + torn)
    journal.with_suffix(".journal.lock").touch()

    bench = Local()
    (outcome,) = tune(tmp_path, bench)
    assert SDC.default(PROBLEM) not in bench.timed
    assert {"sdc", "block_jacobi"} <= {trial.solver for trial in outcome.plan.trials}
    assert [path.suffix for path in tmp_path.glob("*/*")] == [".json"]


def test_a_finished_plan_is_kept_unless_forced_and_a_short_one_goes_on(tmp_path):
    tiny = [PROBLEM._replace(n=4)]  # Two solvers are likely winners here, and the budget allows one.
    (short,) = tune(tmp_path, Local(), tiny, budget=1e-6)
    assert short.plan.cut_short
    (finished,) = tune(tmp_path, Local(), tiny)
    assert (finished.status, finished.plan.cut_short) == ("tuned", False)

    bench = Local()
    assert tune(tmp_path, bench, tiny) == [finished._replace(status="kept")]
    assert bench.timed == []
    assert tune(tmp_path, bench, tiny, force=True)[0].plan.created > finished.plan.created


def test_a_key_that_another_process_holds_is_left_to_it(tmp_path):
    other = PROBLEM._replace(n=5)
    outcomes = offline.tune_all([PROBLEM, other], lambda _: 1e-6, tmp_path, Local())
    with settings.configure(cache=tmp_path):
        held = store.lock(Key.of(PROBLEM), 0)
        held.__enter__()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(next, outcomes).result().problem == other
    (theirs,) = tune(tmp_path / "elsewhere", Local(), budget=1e-6)
    store.write(theirs.plan, tmp_path)
    held.__exit__(None, None, None)
    assert list(outcomes) == [theirs._replace(status="kept")]


def test_a_search_with_no_survivor_does_not_stop_the_next(tmp_path):
    class Failing(Local):
        def fit(self, problem, solver, limit):
            if problem == PROBLEM:
                raise MemoryError
            return super().fit(problem, solver, limit)

    failed, tuned = tune(tmp_path, Failing(), [PROBLEM, PROBLEM._replace(n=5)], budget=1e-6)
    assert (failed.status, tuned.status) == ("failed", "tuned")
    assert "MemoryError" in failed.reason


def test_ctrl_c_keeps_finished_plans(tmp_path):
    shapes = ["--shape=8x12", *(f"--shape=4x{n}" for n in range(200, 220))]
    command = [sys.executable, "-m", "eigh_autotune", "--device=cpu", "--budget=60", f"--out={tmp_path}", *shapes]
    like_a_terminal = {"process_group": 0, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **like_a_terminal) as job:
        next(line for line in job.stderr if line.startswith("[1/21]"))
        os.killpg(job.pid, signal.SIGINT)
        table, rest = job.communicate(timeout=60)  # The pipes close only when the worker has gone too.
    assert job.returncode == 130
    assert "8x12" in table
    assert "resumes" in rest
    assert "Traceback" not in rest
    assert 12 in [stored.plan.key.n for stored in listing_of(tmp_path)]
