"""Block Jacobi.

The indices are cut into blocks that meet in round-robin pairs. In a round each pair's part of A is diagonalised, and
the rotations are applied to A and to the basis by batched products. Before each sweep the basis is made orthonormal and
A is formed in it afresh, so the rounding errors of earlier sweeps do not add up and these can run at a lower precision.
"""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.algebra.products import Precision, matmul
from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers.base import TensorSolver
from eigh_autotune.solvers.subspaces import (
    can_diagonalise,
    diagonalise,
    eigenpairs,
    longest_row,
    orthonormalise,
    set_apart,
)

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

TOLERANCE = {"full": 2.0, "fast": 50.0}  # The residual of a converged vector, in eps |A|_F.
ROUGH = 1e-3  # While a residual is above this part of |A|_F, the errors of a lower precision do not show.


class BlockJacobi(TensorSolver):
    """Simple and parallel, but seldom the fastest: a sweep has as much arithmetic as a whole tridiagonal solve."""

    long_shot: ClassVar[bool] = True

    name: Literal["block_jacobi"] = "block_jacobi"
    block: int = Field(default=16, ge=1, le=128)
    sweeps: int = Field(default=40, ge=1, le=64)  # A cap: a matrix leaves the batch when it has converged.
    precision: Precision = "full"  # Of the first sweeps.

    def supports(self, problem: Problem) -> bool:
        return can_diagonalise(2 * self.block, problem)

    def memory(self, problem: Problem) -> int:
        return 12 * 8 * problem.batch * (problem.n + 2 * self.block) ** 2

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        cuda = problem.device.type == "cuda"
        knobs = {
            "block": trial.suggest_categorical("block", [8, 16] if cuda else [8, 16, 32, 64]),
            "precision": trial.suggest_categorical("precision", ["full", "bf16x3"]) if cuda else "full",
        }
        return cls.model_validate(knobs)

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        a = a.double()
        size = torch.linalg.matrix_norm(a)
        tolerance = TOLERANCE[problem.accuracy] * torch.finfo(problem.dtype).eps * size
        floor = 2 * problem.n**0.5 * torch.finfo(a.dtype).eps * size  # Bounds what the rounding of one sweep leaves.
        rows = torch.eye(problem.n, dtype=a.dtype, device=a.device).repeat(len(a), 1, 1)
        active, previous = torch.arange(len(a), device=a.device), torch.full_like(size, torch.inf)
        for sweep in range(self.sweeps + 1):
            basis = rows[active]
            turned = basis @ a[active] @ basis.mT
            residual = longest_row(turned - turned.diagonal(dim1=1, dim2=2).diag_embed())
            stalled = (residual >= previous) & (residual < floor[active])
            going = ((residual > tolerance[active]) & ~stalled).nonzero()[:, 0]
            active, previous = active[going], residual[going]
            if len(active) == 0 or sweep == self.sweeps:
                break
            rough = self.precision != "full" and bool((previous > ROUGH * size[active]).all())
            turn = self._sweep(turned[going], self.precision if rough else "full")
            rows[active] = orthonormalise(turn @ basis[going])
        return eigenpairs(a, rows, torch.zeros_like(size, dtype=torch.bool).index_fill(0, active, True), problem)

    def _sweep(self, a: Tensor, precision: Precision) -> Tensor:
        """The rotations of one sweep multiplied together: the new basis in terms of the old."""
        count, n, _ = a.shape
        pair = 2 * self.block
        pairs = -(-n // pair)
        index = torch.arange(pairs * pair, device=a.device)
        a = set_apart(torch.nn.functional.pad(a, (0, len(index) - n) * 2), index >= n)
        a = a if precision == "full" else a.float()
        turn = torch.eye(len(index), dtype=a.dtype, device=a.device).repeat(count, 1, 1)

        def rotate(rotations: Tensor, x: Tensor) -> Tensor:
            return matmul(rotations, x.reshape(count * pairs, pair, -1), precision).view(x.shape)

        held = index  # Which row of the matrix each place holds.
        for meeting in index.view(-1, self.block)[_tournament(2 * pairs)].flatten(1):
            moves, held = held.argsort()[meeting], meeting
            a = a[:, moves[:, None], moves]
            parts = a.view(count, pairs, pair, pairs, pair).diagonal(dim1=1, dim2=3).movedim(3, 1)
            rotations = diagonalise(parts.flatten(0, 1))
            a, turn = rotate(rotations, rotate(rotations, a).mT), rotate(rotations, turn[:, moves])
        return turn[:, held.argsort()[:n], :n].double()


def _tournament(players: int) -> Tensor:
    """For each round, the players pair by pair.

    The lower number comes first and so takes the lower eigenvalues. That sorts the diagonal, which keeps the padding
    last and turns the late rotations, within clusters too, into small ones.
    """
    last = players - 1
    rounds = [[(k, last)] + [((k + i) % last, (k - i) % last) for i in range(1, players // 2)] for k in range(last)]
    return torch.tensor(rounds, device="cpu").sort().values.flatten(1)
