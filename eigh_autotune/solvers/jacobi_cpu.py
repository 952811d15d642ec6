"""Cyclic Jacobi on the CPU, vectorised across the batch.

LAPACK spends most of a tiny solve on calls and branches. Here the batch is the last, contiguous axis, so each step of a
rotation is one vector operation on a chunk of matrices that stays in cache. The rotation is that of the GPU kernels.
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
        for start in range(0, len(a), self.chunk):
            part = slice(start, start + self.chunk)
            matrices = a[part].permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
            basis = torch.eye(*rows.shape[1:], dtype=a.dtype, device=a.device)[:, :, None].repeat(1, 1, len(a[part]))
            info[part] = self._converge(matrices, basis) * Info.FAILED.value
            spectrum = matrices.diagonal().mT
            _sort(spectrum, basis)
            # An idle rotation can turn -0 into +0. Adding zero does so always, whatever the neighbours needed.
            values[part], rows[part] = spectrum.add_(0).mT, basis.add_(0).permute(2, 0, 1)
        return Solution(values, rows.mT if problem.vectors else None, info)

    def _converge(self, a: Tensor, basis: Tensor) -> Tensor:
        """Sweeps over the lower triangle of `a`, (n, n, chunk), in place. Tells which matrices have not converged."""
        tolerance, pairs = torch.finfo(a.dtype).eps / 4, list(combinations(range(len(a)), 2))
        strongest = torch.zeros_like(a[0, 0])
        for _ in range(self.sweeps):
            for p, q in pairs:
                _rotate(a, basis, p, q, tolerance)
            strongest.zero_()
            for p, q in pairs:
                strongest.clamp_(min=a[q, p].abs())
            if strongest.max() <= tolerance:
                break
        return strongest > tolerance


def _rotate(a: Tensor, basis: Tensor, p: int, q: int, tolerance: float) -> None:
    coupling = torch.nn.functional.hardshrink(a[q, p], tolerance)
    half = (a[q, q] - a[p, p]).mul_(0.5)
    radius = half.square().addcmul_(coupling, coupling).clamp_(min=tolerance**2).sqrt_()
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
