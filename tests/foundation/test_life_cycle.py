"""First calls around forks, signals and the end of the main thread, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks and signals as on Linux")

PRELUDE = """
import atexit, os, signal, sys, threading, time, traceback, torch

torch.set_num_threads(2)

def solve(batch=1, n=10, **options):
    from eigh_autotune import eigh
    values = eigh(torch.ones(batch, n, n), **options).eigenvalues
    assert abs(values[-1, -1].item() - n) < 1e-3

def source(batch=1, n=10):
    from eigh_autotune import explain
    return explain((batch, n), device="cpu").source

def in_child(work):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert (code := os.waitstatus_to_exitcode(os.wait()[1])) == 0, f"the child ended with {code}"

def in_parallel():
    assert torch.ones(1 << 20).add(1).sum() == 1 << 21

class OnImport:
    def __init__(self, act):
        self.act = act
        sys.meta_path.insert(0, self)

    def find_spec(self, name, *rest):
        self.act(name)
"""


def run(program, *folders):
    """What the program printed. It must end by itself, and without a traceback in any thread, hook or child."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([*map(str, folders), *sys.path]),
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
        "EIGH_AUTOTUNE_BUDGET": "5",
    }
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes) as process:
        try:
            printed, errors = process.communicate(timeout=300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0 and "Traceback" not in errors, errors
    return printed.split()


@pytest.mark.parametrize(
    "parent, child", [("solve()", "solve(n=11)"), ("in_parallel()", "solve()"), ("solve()", "in_parallel()")]
)
def test_a_forked_child_and_its_own_child_keep_their_threads(parent, child):
    program = f"""
        import eigh_autotune

        def work():
            {child}
            print(torch.get_num_threads(), flush=True)

        {parent}
        in_child(lambda: (work(), in_child(work)))
        work()
    """
    assert run(program) == ["2", "2", "2"]


def test_a_child_that_imports_the_package_can_fork_with_the_team_it_inherited():
    program = """
        in_parallel()
        in_child(lambda: (__import__("eigh_autotune"), in_child(lambda: print("forked", flush=True))))
    """
    assert run(program) == ["forked"]


def test_a_fork_during_another_threads_first_call():
    program = """
        import eigh_autotune

        importing = threading.Event()
        OnImport(lambda name: name == "optuna.pruners" and (importing.set(), time.sleep(1)))
        thread = threading.Thread(target=solve)
        thread.start()
        assert importing.wait(120)
        in_child(lambda: (solve(n=11), print(source(n=11), flush=True)))
        thread.join()
        print(source())
    """
    assert run(program) == ["cache", "cache"]


def test_a_first_call_imports_nothing_where_a_signal_or_a_fork_could_cut_it(tmp_path):
    (metadata := tmp_path / "eigh_autotune-1.dist-info").mkdir()  # As if installed.
    (metadata / "METADATA").write_text("Name: eigh-autotune\nVersion: 1\n")
    program = """
        import eigh_autotune

        os.environ["TERM"], sys.stderr.isatty = "xterm", lambda: True
        OnImport(lambda name: threading.current_thread() is threading.main_thread() and print(name))
        solve()
        solve(5000, 3)
        print(source(), "rich" in sys.modules)
    """
    assert run(program, tmp_path) == ["cache", "True"]


@pytest.mark.parametrize("solver", ["Jacobi", "Tridiagonal"])
def test_triton_is_imported_where_no_signal_handler_runs(solver):
    pytest.importorskip("triton")
    program = f"""
        import eigh_autotune
        from eigh_autotune.kernels.runtime.schedule import Hardware
        from eigh_autotune.problem import Problem

        threads = set()
        OnImport(lambda name: name.startswith("triton") and threads.add(threading.current_thread()))
        problem = Problem(torch.device("cuda"), torch.float32, 4, 8)
        Hardware.of = lambda device: Hardware(90, 132, 1 << 17)
        eigh_autotune.{solver}().memory(problem)
        print(bool(threads), threading.main_thread() in threads)
    """
    assert run(program) == ["True", "False"]


def test_a_signal_during_an_import_reaches_the_caller_and_the_next_call_tunes():
    program = """
        import eigh_autotune

        def expire(number, frame):
            signal.signal(number, signal.SIG_IGN)
            raise TimeoutError("expired")

        signal.signal(signal.SIGALRM, expire)
        main = threading.get_ident()
        OnImport(lambda name: name == "optuna.storages._cached_storage" and signal.pthread_kill(main, signal.SIGALRM))
        try:
            solve()
        except TimeoutError as error:
            print(error)
        solve()
        print(source())
    """
    assert run(program) == ["expired", "cache"]


@pytest.mark.parametrize(
    "late",
    [
        "threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()",
        "atexit.register(work)",
    ],
)
def test_calls_after_the_main_thread_has_returned(late):
    program = f"""
        import eigh_autotune

        def work():
            solve(8, solver=eigh_autotune.Torch(threads=2))
            plan = eigh_autotune.tune((8, 10), device="cpu")
            print(source(8), any(trial.outcome == "failed" for trial in plan.trials))

        {late}
    """
    assert run(program) == ["cache", "False"]
