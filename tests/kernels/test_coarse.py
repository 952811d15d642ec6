"""Graded precision: single fp16 products for the matrices that bear them, and the promise for all."""

import pytest
import torch
from contract import EVERY_FAMILY, Case, assert_unaided, bits, launched
from interpreter import interpreter

from eigh_autotune.accuracy import gate, measure_each, promise
from eigh_autotune.families import generate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Tridiagonal

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)
COARSE_RESIDUAL = 3  # More than three-product splits leave, and less than fp16 does near the limit.


def residuals(a, solution):
    return measure_each(a, solution.values, solution.vectors)[:, 0]


def test_each_matrix_gets_the_precision_that_it_bears_when_interpreted():
    """The shift raises the norm that the residual is measured against. The last column lies beyond the panel."""
    a = generate("dense(0)", 1, 129).repeat(2, 1, 1)
    a[0].diagonal().add_(2 * a[0].abs().sum(0).max())
    with interpreter() as interpret:
        solution = interpret(Tridiagonal(precision="graded", lanes=4), a, accuracy="fast")
    assert_unaided(Case.of(a), solution, gate(129, "fast"))
    assert (residuals(a, solution) > COARSE_RESIDUAL).tolist() == [True, False]


def solved(a, precision="graded"):
    problem = Problem(GPU, a.dtype, *a.shape[:2], accuracy="fast")
    return launched(Tridiagonal(precision=precision).schedule(problem, Hardware.of(GPU)), a)


def structured(n):
    """Matrices whose rounding errors are alike in many entries, or fall between two distant clusters."""
    i = torch.arange(n, device=GPU)
    common = sum((i[:, None] & i) >> bit & 1 for bit in range(n.bit_length()))
    hadamard, x = 1.0 - 2 * (common % 2), i.double() + 0.5
    signs = torch.randn(n, generator=torch.Generator().manual_seed(n)).sign().to(GPU)
    star = ((i[:, None] == 0) ^ (i == 0)) + torch.diag(signs * n**0.5)
    matrices = hadamard, (hadamard * signs) @ hadamard, torch.cos(torch.pi / n * x[:, None] * x), star, star.flip(0, 1)
    return torch.stack([each.float() for each in (*matrices, 1 / (x[:, None] + x - n - 0.5))])


@pytest.mark.gpu
@pytest.mark.parametrize("n", [96, 257, 512, 700])
def test_the_promise_holds_on_both_sides_of_the_limit(n):
    """A growing shift takes each matrix from where it needs the split to where it is coarse with room to spare."""
    a = torch.cat([*(generate(name, 1, n, device=GPU) for name in EVERY_FAMILY), structured(n)]).double()
    a /= a.abs().sum(1).amax(1)[:, None, None].clamp(min=1e-300)
    worst = torch.zeros(4, dtype=torch.float64, device=GPU)
    for shift in (0, *(1.2**power for power in range(-12, 19))):
        shifted = (a + shift * torch.eye(n, device=GPU)).float()
        values, vectors, info = solved(shifted)
        assert not info.any()
        worst = worst.maximum(measure_each(shifted, values, vectors).amax(0).to(worst))
    print(f"n = {n}: worst figures {worst.tolist()}")
    assert worst[0] > COARSE_RESIDUAL
    assert all(figure <= limit for figure, limit in zip(worst.tolist(), promise(n, "fast"), strict=True))


@pytest.mark.gpu
def test_dense_matrices_are_coarse_and_leave_the_others_as_they_were():
    names = ("dense(2)", "band", "clustered", "padded_identity", "rankdef", "ones", "dense(0)")
    a = torch.cat([generate(name, 1, 512, device=GPU) for name in names])
    a[-1, -1, 0] = torch.nan
    adaptive, reduced = solved(a), solved(a, "reduced")
    assert torch.equal(adaptive.info, reduced.info) and torch.equal(bits(adaptive.values), bits(reduced.values))
    changed = (bits(adaptive.vectors) != bits(reduced.vectors)).flatten(1).any(1)
    assert [name for name, coarse in zip(names, changed, strict=True) if coarse] == ["dense(2)", "clustered", "rankdef"]
