import math
from fractions import Fraction

import mpmath
import pytest
import torch
from contract import case

from eigh_autotune import accuracy
from eigh_autotune.accuracy import Errors, exact_values, gate, lapack, measure, promise
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import FAMILIES, HARD, generate
from eigh_autotune.solvers.torch_eigh import Torch

EPS = 2.0**-23


def test_figures_of_known_errors(device):
    a = torch.tensor([[[1.0, 0], [0, 4]]], device=device)
    values, vectors = torch.tensor([[1.0, 4]], device=device), torch.eye(2, device=device)[None]
    assert measure(a, values, vectors, values.double()) == (0, 0, 0, 0)
    assert measure(a, values + torch.tensor([8 * EPS, 0], device=device), vectors, values.double()) == (1, 0, 2, 1)
    vectors[0, 0, 1] = 8 * EPS
    assert measure(a, values, vectors) == pytest.approx((3, 4, 0, 4), rel=1e-5)
    assert measure(a, values, None) == (0, 0, 0, 0)


@pytest.mark.parametrize("values", [[4.0, 1], [1, math.inf], [math.nan, 4]])
def test_unsorted_or_non_finite_values_are_infinitely_wrong(values):
    assert min(measure(torch.eye(2)[None], torch.tensor([values]), None)) == math.inf


def test_a_zero_matrix_allows_no_error_and_nan_vectors_are_infinitely_wrong():
    a, values, vectors = torch.zeros(1, 2, 2), torch.zeros(1, 2), torch.eye(2)[None]
    assert measure(a, values, vectors, exact_values(a)) == (0, 0, 0, 0)
    assert measure(a, values + 1e-30, vectors).residual == math.inf
    assert measure(a, values, vectors * math.nan).orthogonality == math.inf


def test_figures_do_not_depend_on_scale_or_on_how_the_batch_is_cut(monkeypatch):
    a = generate("dense(0)", 5, 12, dtype=torch.complex128)
    values, vectors = torch.linalg.eigh(a)
    expected = measure(a, values, vectors, exact_values(a))
    monkeypatch.setattr(accuracy, "ELEMENTS", 2 * 12**2)
    for scale in (2.0**-960, 2.0**1019):
        assert measure(a * scale, values * scale, vectors, exact_values(a * scale)) == pytest.approx(expected)


def test_excess_names_each_figure_over_its_limit():
    limits = promise(100, "full")
    assert Errors(10, 10, 30, 1).excess(limits) is None
    assert Errors(11, 1, math.nan, 1).excess(limits) == "residual 11 exceeds 10, value nan exceeds 30"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
def test_exact_values_against_arbitrary_precision(dtype):
    names = ("dense(0)", "dense(12)", "clustered", "repeated", "single_value", "two_clusters", "rank_one", "huge")
    inputs = case(12, dtype, names=names)
    with mpmath.workdps(40):
        for name, a, values in zip(*inputs, strict=True):
            truth = sorted(mpmath.eigh(mpmath.matrix(a.tolist()), eigvals_only=True))
            error = max(abs(value - true) for value, true in zip(values.tolist(), truth, strict=True))
            assert error <= 0.51 * torch.finfo(dtype).eps * max(map(abs, truth)), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exact_values_of_a_large_matrix_with_a_known_spectrum(device, dtype):
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(9):
        hadamard = torch.kron(hadamard, torch.tensor([[1.0, 1], [1, -1]], dtype=torch.float64))
    values = torch.randint(-99, 99, (512,), generator=torch.Generator().manual_seed(0)).double()
    a = (hadamard * values @ hadamard / 512).to(device, dtype)  # Nothing here rounds.
    error = (exact_values(a).cpu() - values.sort().values).abs().max()
    assert error <= 0.01 * torch.finfo(dtype).eps * 99


def test_double_precision_figures_hold_no_error_of_their_own():
    """The equal entries of I - 2/n all round alike in a plain product. Fractions give the true figure."""
    n, eps = 300, torch.finfo(torch.float64).eps
    q = torch.eye(n, dtype=torch.float64) - 2 / n
    diagonal, beside = Fraction(q[0, 0].item()), Fraction(q[0, 1].item())
    own, other = diagonal**2 + (n - 1) * beside**2 - 1, 2 * diagonal * beside + (n - 2) * beside**2
    expected = float(abs(own) + (n - 1) * abs(other)) / (n * eps)
    found = measure(torch.zeros_like(q)[None], torch.zeros(1, n, dtype=torch.float64), q[None]).orthogonality
    assert found == pytest.approx(expected, abs=1 / n)


FITTED = tuple(dict.fromkeys(FAMILIES + HARD))  # The families that the curve describes.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [2, 3, 8, 32, 128, 512])
def test_the_curve_follows_lapack(dtype, n):
    inputs = case(n, dtype, names=FITTED if n < 500 else ("dense(0)", "ones", "band"))
    figures = measure(inputs.a, *Executor(Torch(), inputs.problem(accuracy="fast"))(inputs.a), inputs.exact)
    assert figures.excess(Errors(*(2 * figure for figure in lapack(n)))) is None
    assert figures.excess(gate(n, "full")) is None
    if n > 2:  # A single rotation solves n = 2, to below the curve.
        assert figures.residual > lapack(n).residual / 5 and figures.orthogonality > lapack(n).orthogonality / 3


def test_the_gate_is_within_the_promise_and_rejects_half_precision_input():
    for n in (1, 2, 100, 8192):
        assert gate(n, "full").excess(promise(n, "full")) is None
        assert gate(n, "fast") == (100, 50, 100 * n, 200)
    a = generate("dense(12)", 1, 512)
    figures = measure(a, *torch.linalg.eigh(a.half().float()), exact_values(a))
    assert figures.excess(gate(512, "full"))
    assert figures.excess(gate(512, "fast")) is None
