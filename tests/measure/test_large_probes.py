"""The probes for large matrices, tried at a small order against LAPACK and the full measure."""

import math

import pytest
import torch

from eigh_autotune import accuracy
from eigh_autotune.execution.executor import Executor
from eigh_autotune.measure import gate, large_probes
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Torch

CPU, N = torch.device("cpu"), 301
LIMITS = accuracy.gate(N, "full")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(large_probes, "ORDER", N - 1)
    monkeypatch.setattr(large_probes, "SAMPLE", 32)
    monkeypatch.setattr(large_probes, "ELEMENTS", 400 * N)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_the_planted_values_are_the_eigenvalues_and_a_sample_tells_the_figures(dtype):
    for probe in large_probes.large_probes(CPU, dtype, N):
        a = probe.matrix()
        assert probe.errors(accuracy.exact_values(a), None).value <= 5
        values, vectors = torch.linalg.eigh(a)
        sampled, full = probe.errors(values, vectors), accuracy.measure(a, values, vectors)
        assert sampled.excess(accuracy.gate(N, "full", CPU)) is None
        assert full.orthogonality / 3 <= sampled.orthogonality <= 2 * full.orthogonality


@pytest.mark.parametrize(
    "spoil",
    [
        lambda w, q: w[-1].add_(1e-4),
        lambda w, q: w[7].fill_(math.nan),
        lambda w, q: q[:, 5].mul_(1.001),  # None of these columns is in the sample.
        lambda w, q: q[:, 5].copy_(q[:, 5].flip(0)),
        lambda w, q: q[3, 5].fill_(math.nan),
        lambda w, q: q.copy_(q.flip(1)),
        lambda w, q: q[200].neg_(),
    ],
)
def test_a_spoilt_result_misses_the_gate(spoil):
    probe = large_probes.large_probes(CPU, torch.float32, N)[0]
    values, vectors = torch.linalg.eigh(probe.matrix())
    spoil(values, vectors)
    assert probe.errors(values, vectors).excess(LIMITS)


def test_the_gate_gives_a_large_problem_both_triangles(monkeypatch):
    executor = Executor(Torch(), Problem(CPU, torch.float64, 1, N))
    assert gate.fault(executor.problem, gate.kernel_errors(executor)) is None
    monkeypatch.setattr(executor, "launch", lambda a, upper, out, launch=executor.launch: launch(a, False, out))
    assert gate.fault(executor.problem, gate.kernel_errors(executor))
