"""Cyclic Jacobi on the CPU, vectorised across the batch.

LAPACK spends most of a tiny solve on calls and branches. Here the batch is the last, contiguous axis, so each step of a
rotation is one vector operation on a chunk of matrices that stays in cache. The rotation is that of the GPU kernels.

So is the test that drops a coupling, but its floor only keeps squares from underflow. Conditioning has taken the
smallest diagonal entry of a definite matrix from the others. That moves the null space of a singular matrix to where
the relative test ignores its rounding errors, and costs an eigenvalue no more than rounding that entry does.
"""

from itertools import combinations
from typing import TYPE_CHECKING, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import TensorSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

LARGEST = 8  # Past this, LAPACK's smaller count of operations wins.


class JacobiCPU(TensorSolver):
    """For thousands of tiny real matrices."""

    name: Literal["jacobi_cpu"] = "jacobi_cpu"
    chunk: int = Field(default=65536, ge=1, le=1 << 20)  # Matrices at a time.
    sweeps: int = Field(default=30, ge=1, le=64)  # A cap: a chunk stops when its matrices have converged.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        return 0 if _is_ahead(problem) else super().preference(problem)

    def may_be_borrowed(self, problem: Problem) -> bool:
        return _is_ahead(problem)

    def beats_torch(self, problem: Problem) -> bool:
        return _is_ahead(problem)

    def supports(self, problem: Problem) -> bool:
        return problem.device.type == "cpu" and problem.dtype in (torch.float32, torch.float64) and problem.n <= LARGEST

    def memory(self, problem: Problem) -> int:
        return 8 * problem._replace(batch=min(self.chunk, problem.batch)).input_bytes

    def needs_check(self, problem: Problem) -> bool:
        """A matrix either converges to rounding level or is marked as failed."""
        return False

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        return cls.model_validate({"chunk": trial.suggest_categorical("chunk", [4096, 16384, 65536, 262144])})

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        values, info = a.new_empty(a.shape[:2]), a.new_empty(len(a), dtype=torch.int32)
        rows = a.new_empty(len(a), problem.n, problem.n if problem.vectors else 0)
        lift = 2**-11 * torch.finfo(a.dtype).tiny ** -0.5  # A power of two that makes room for small entries' squares.
        for start in range(0, len(a), self.chunk):
            part = slice(start, start + self.chunk)
            matrices = a[part].permute(1, 2, 0).clone(memory_format=torch.contiguous_format).mul_(lift)
            basis = torch.eye(*rows.shape[1:], dtype=a.dtype, device=a.device)[:, :, None].repeat(1, 1, len(a[part]))
            info[part] = self._converge(matrices, basis) * Info.FAILED.value
            spectrum = matrices.diagonal().mT
            _sort(spectrum, basis)
            # An idle rotation can turn -0 into +0. Adding zero does so always, whatever the neighbours needed.
            values[part], rows[part] = spectrum.div_(lift).add_(0).mT, basis.add_(0).permute(2, 0, 1)
        return Solution(values, rows.mT if problem.vectors else None, info)

    def _converge(self, a: Tensor, basis: Tensor) -> Tensor:
        """Sweeps over the lower triangle of `a`, (n, n, chunk), in place. Tells which matrices have not converged."""
        pairs = list(combinations(range(len(a)), 2))
        for _ in range(self.sweeps):
            for p, q in pairs:
                _rotate(a, basis, p, q)
            if not any(_counts(a, p, q).max() for p, q in pairs):
                return a.new_zeros(a.shape[2], dtype=torch.bool)
        return torch.stack([_counts(a, p, q) for p, q in pairs]).any(0)


def _is_ahead(problem: Problem) -> bool:
    """Of LAPACK, on one thread. With more threads, a search may find it ahead at other shapes."""
    largest, fewest = 4 if problem.dtype == torch.float32 else 3, 8192 if problem.vectors else 16384
    return 2 <= problem.n <= largest and problem.batch >= fewest


def _floor(dtype: torch.dtype) -> float:
    return 64 * torch.finfo(dtype).tiny


def _counts(a: Tensor, p: int, q: int) -> Tensor:
    """1 where A[q, p]^2 > (eps / 4)^2 |A[p, p] A[q, q]| + floor, and else 0. An overflow leaves the answer right."""
    weight = (4 / torch.finfo(a.dtype).eps) ** 2
    return (a[p, p] * a[q, q]).abs_().addcmul_(a[q, p], a[q, p], value=-weight).lt_(-weight * _floor(a.dtype))


def _rotate(a: Tensor, basis: Tensor, p: int, q: int) -> None:
    coupling = _counts(a, p, q).mul_(a[q, p])
    half = (a[q, q] - a[p, p]).mul_(0.5)
    radius = half.square().addcmul_(coupling, coupling).clamp_(min=_floor(a.dtype)).sqrt_()
    tangent = coupling / radius.copysign_(half).add_(half)
    secant = tangent.square().add_(1).sqrt_()
    sine, half_tangent = tangent / secant, tangent / secant.add_(1)
    a[p, p].addcmul_(tangent, coupling, value=-1)
    a[q, q].addcmul_(tangent, coupling)
    a[q, p] = 0
    before, between, after = slice(p), slice(p + 1, q), slice(q + 1, None)
    left, right = (a[p, before], a[between, p], a[after, p]), (a[q, before], a[q, between], a[after, q])
    for x, y in zip((*left, basis[p]), (*right, basis[q]), strict=True):
        if len(x):
            towards_x, towards_y = y.addcmul(half_tangent, x), x.addcmul(half_tangent, y, value=-1)
            x.addcmul_(sine, towards_x, value=-1)
            y.addcmul_(sine, towards_y)


def _sort(spectrum: Tensor, basis: Tensor) -> None:
    """The odd-even transposition network. `lerp` by 0 or 1 is exact, and vectorised where `where` is not."""
    n = len(spectrum)
    for stage in range(n):
        for p in range(stage % 2, n - 1, 2):
            swap = (spectrum[p] - spectrum[p + 1]).sign_().clamp_(min=0)
            for x, y in (spectrum[p], spectrum[p + 1]), (basis[p], basis[p + 1]):
                first = x.lerp(y, swap)
                y.lerp_(x, swap)
                x.copy_(first)
