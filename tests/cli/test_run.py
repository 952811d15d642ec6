"""`eigh-tune run`, as a process of its own."""

import re
import signal

import pytest
from commands import invoke
from interface import replay, start_python  # noqa: F401

PROGRAM = """
import multiprocessing, os, sys

assert "torch" not in sys.modules or __name__ != "__main__"
os.environ["OMP_NUM_THREADS"] = "2"
from torch.linalg import eigh
import torch

def solve(n):
    eigh(torch.eye(n))

if __name__ == "__main__":
    import beside, sitecustomize
    print(sys.argv[1:], sitecustomize.mark)
    for _ in range(3):
        eigh(torch.ones(8192, 2, 2))
    torch.linalg.pinv(torch.eye(5).double(), hermitian=True)
    for method, n in ("fork", 6), ("spawn", 7):
        child = multiprocessing.get_context(method).Process(target=solve, args=(n,))
        child.start()
        child.join()
    raise SystemExit(7)
"""


def run(*arguments):
    process = start_python(*arguments)
    printed, errors = process.communicate(timeout=300)
    return process.returncode, printed, errors


def rows(errors):
    return re.findall(r"^ +(\d+)  (\S+(?: itself)?) +(\d+x\d+ \w+)", errors, re.MULTILINE)


def test_a_script_runs_as_under_python_and_each_process_reports(tmp_path, monkeypatch):
    folder = tmp_path / "my work"
    (folder / "site").mkdir(parents=True)
    (folder / "site" / "sitecustomize.py").write_text("mark = 'kept'")
    (folder / "beside.py").touch()
    (folder / "train.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=":")
    given = ["--help", "-M", "--Shape", "a b; $HOME", "--"]
    status, printed, errors = run("-m", "eigh_autotune", "run", folder / "train.py", *given)
    assert (status, printed) == (7, f"{given} kept\n"), errors
    assert rows(errors) == [
        ("1", "torch itself", "1x6 float32"),
        ("1", "torch itself", "1x7 float32"),
        ("3", "jacobi_cpu", "8192x2 float32"),
        ("1", "torch itself", "1x5 float64"),
    ]
    assert "4 calls arrived" in errors and "no call" not in errors


def test_a_module_that_imports_this_package_first_and_then_fails(tmp_path, monkeypatch):
    source = "import eigh_autotune, torch\nfor n in range(1, 24): torch.linalg.eigvalsh(torch.eye(n))\n1 / 0"
    (tmp_path / "job.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    status, _, errors = run("-m", "eigh_autotune", "run", "--accuracy", "FAST", "-m", "job")
    assert status == 1 and "ZeroDivisionError" in errors
    assert "23 calls arrived" in errors and "1x23 float32, values only, fast" in errors and "3 more" in errors


def test_a_program_that_never_calls_is_told_so_and_keeps_its_signals(tmp_path):
    lines = ["import os, signal, sys", "signal.signal(15, lambda *_: sys.exit(3))", "print(os.getpid(), flush=True)"]
    (tmp_path / "wait.py").write_text("\n".join([*lines, "while True: pass"]))
    process = start_python("-m", "eigh_autotune", "run", tmp_path / "wait.py")
    assert int(process.stdout.readline()) == process.pid
    process.send_signal(signal.SIGTERM)
    assert "no call arrived" in process.communicate(timeout=60)[1]
    assert process.returncode == 3


@pytest.mark.parametrize("inside", [True, False], ids=["torchrun outside", "torchrun inside"])
def test_every_rank_is_patched(tmp_path, inside):
    (tmp_path / "rank.py").write_text("import torch\ntorch.linalg.eigh(torch.eye(3))")
    ours = ["-m", "eigh_autotune", "run"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    status, _, errors = run(*(launcher + ours if inside else ours + launcher), tmp_path / "rank.py")
    assert status == 0, errors
    assert sorted(re.findall(r"1 call arrived in rank (\d)", errors)) == ["0", "1"]


def test_a_missing_script_is_named(tmp_path):
    result = invoke("run", tmp_path / "absent.py")
    assert result.exit_code == 2 and "absent.py" in result.stderr
