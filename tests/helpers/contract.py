"""What a result owes its caller, as assertions that name the family and the figure."""

from functools import lru_cache
from typing import NamedTuple

import torch

from eigh_autotune.accuracy import Errors, exact_values, measure_each, promise
from eigh_autotune.algebra.results import outputs
from eigh_autotune.families import FAMILIES, HARD, STRUCTURED, generate
from eigh_autotune.problem import Info, Problem

EVERY_FAMILY = tuple(dict.fromkeys(FAMILIES + HARD + STRUCTURED))


class Case(NamedTuple):
    """One matrix for each name, with its exact eigenvalues."""

    names: tuple[str, ...]
    a: torch.Tensor
    exact: torch.Tensor

    @classmethod
    def of(cls, a, name="matrix"):
        return cls(tuple(f"{name} {index}" for index in range(len(a))), a, exact_values(a))

    def to(self, device):
        return Case(self.names, self.a.to(device, copy=True), self.exact.to(device))

    def problem(self, vectors=True, accuracy="full"):
        return Problem(self.a.device, self.a.dtype, *self.a.shape[:2], vectors, accuracy)


def case(n, dtype=torch.float32, device="cpu", names=EVERY_FAMILY):
    return _case(n, dtype, device if n > 256 else "cpu", names).to(device)


@lru_cache(maxsize=32)
def _case(n, dtype, device, names):
    a = torch.cat([generate(name, 1, n, dtype=dtype, device=device, seed=seed) for seed, name in enumerate(names)])
    return Case(names, a, exact_values(a)).to("cpu")


def one_triangle(a, upper):
    """NaN wherever a solver must not look, the imaginary part of the diagonal included."""
    below = a.new_ones(a.shape[-2:], dtype=torch.bool).tril(-1)
    a = a.masked_fill(below if upper else below.T, torch.nan)
    if a.is_complex():
        a.diagonal(0, 1, 2).imag.fill_(torch.nan)
    return a


def bits(x):
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.contiguous().view(torch.int32 if x.dtype == torch.float32 else torch.int64)


def assert_solves(case, values, vectors, limits=None):
    names, a, exact = case
    batch, n, _ = a.shape
    assert (values.shape, values.dtype, values.device) == ((batch, n), a.dtype.to_real(), a.device)
    assert values.is_contiguous()
    if vectors is not None:
        assert (vectors.shape, vectors.dtype, vectors.stride()) == (a.shape, a.dtype, (n * n, 1, n))

    limits = limits or promise(n, "full", a.device)
    figures = measure_each(a, values, vectors, exact).tolist()
    faults = [
        f"{name}: {why}" for name, row in zip(names, figures, strict=True) if (why := Errors(*row).excess(limits))
    ]

    entries = a.diagonal(0, 1, 2)
    decoupled = (a != entries.diag_embed()).sum(2) == 0
    answers = bits(entries.real)[:, :, None] == bits(values)[:, None, :]  # Row i is answered by pair j.
    if vectors is not None:
        filled = vectors != 0
        answers &= (vectors == 1) & (filled.sum(1, keepdim=True) == 1) & (filled.sum(2, keepdim=True) == 1)
    for index in torch.where((decoupled & ~answers.any(2)).any(1))[0].tolist():
        faults.append(f"{names[index]}: a decoupled row is not returned exactly")
    assert not faults, f"n = {n}, {len(faults)} faults\n" + "\n".join(faults[:20])


def assert_unaided(inputs, solution, limits=None):
    """No matrix needed solving again."""
    assert solution.info.tolist() == [Info.SOLVED] * len(inputs.a)
    assert_solves(inputs, solution.values, solution.vectors, limits or promise(inputs.a.shape[-1], "full"))


def launched(schedule, a, vectors=True, upper=False):
    """What the kernels alone make of the matrices, on a GPU."""
    from eigh_autotune.kernels.runtime.launcher import Launcher

    solution = outputs(a, vectors)
    Launcher(schedule, a.device)(a, upper, *solution)
    return solution
