"""`torch.linalg.eigh`."""

from typing import Literal

import torch

from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers.base import TensorSolver


class Torch(TensorSolver):
    """Runs wherever torch does."""

    name: Literal["torch"] = "torch"

    def supports(self, problem: Problem) -> bool:
        return True

    def memory(self, problem: Problem) -> int:
        return problem.input_bytes

    def solve(self, a: torch.Tensor, problem: Problem) -> Solution:
        info = torch.zeros(problem.batch, dtype=torch.int32, device=a.device)
        if problem.vectors:
            return Solution(*torch.ops.aten.linalg_eigh(a), info)
        return Solution(torch.ops.aten.linalg_eigvalsh(a), None, info)
