"""What the tests of the public interface share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from eigh_autotune import accuracy
from eigh_autotune.dispatch import select

ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


@pytest.fixture(autouse=True)
def replay(isolated_plans, monkeypatch):
    """No search, where tuning is not the subject."""
    monkeypatch.setenv("EIGH_AUTOTUNE_MODE", "replay")
    select.reset()


@pytest.fixture
def problems(monkeypatch):
    """The problems that reach the dispatcher, which shows that a call was ours and not handed to torch."""
    seen, executor = [], select.executor

    def spy(problem, *args, **kwargs):
        seen.append(problem)
        return executor(problem, *args, **kwargs)

    monkeypatch.setattr(select, "executor", spy)
    return seen


def hermitian(*shape, dtype=torch.float32, device="cpu", seed=0):
    """Gaussian matrices of shape (*shape, n), where n is the last entry of `shape`."""
    a = torch.randn(*shape, shape[-1], dtype=dtype, device="cpu", generator=torch.Generator().manual_seed(seed))
    return (a + a.mH).to(device)


def assert_decomposes(a, values, vectors=None):
    n = a.shape[-1]
    assert values.shape == a.shape[:-1] and values.dtype == a.dtype.to_real() and values.device == a.device
    if vectors is not None:
        assert vectors.shape == a.shape and vectors.dtype == a.dtype
        vectors = vectors.detach().reshape(-1, n, n)
    a = a.detach().reshape(-1, n, n)
    errors = accuracy.measure(a, values.detach().reshape(-1, n), vectors, accuracy.exact_values(a))
    fault = errors.excess(accuracy.promise(n, "full", a.device))
    assert fault is None, f"n = {n}: {fault}"


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def start_python(*arguments):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def outputs(*processes, timeout=300):
    """What each process printed. All must succeed, and none outlives the call."""
    try:
        streams = [process.communicate(timeout=timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(errors for _, errors in streams)
    return [printed for printed, _ in streams]
