"""The slow and safe route for a matrix that its solver failed on."""

import torch
from torch import Tensor

from eigh_autotune.accuracy import HOST_SIZE, widen
from eigh_autotune.algebra.results import put, sort_pairs
from eigh_autotune.execution import checking
from eigh_autotune.execution.runners import TensorRunner
from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers.torch_eigh import Torch


class _Sharpened(Torch):
    """LAPACK's own values may miss the limit of a GPU's caller in double precision, which no wider dtype absorbs."""

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        values, vectors, info = super().solve(a, problem._replace(vectors=True))
        assert vectors is not None
        sharper = checking.rayleigh_quotients(a, values, vectors).where(info[:, None] == 0, values)
        return Solution(*sort_pairs(sharper, vectors), info)


def solve_safely(a: Tensor, upper: bool, vectors: bool) -> Solution:
    """In double precision: on the GPU if that is worth it, then by LAPACK, then by LAPACK with the rows reversed."""

    def attempt(solver: Torch, matrices: Tensor, upper: bool) -> Solution:
        problem = Problem(matrices.device, matrices.dtype, len(matrices), a.shape[-1], vectors)
        return TensorRunner(solver, problem)(matrices, upper, wait=True)

    if a.is_cuda and a.shape[-1] > HOST_SIZE:
        solution = attempt(Torch(), widen(a), upper)
        if not solution.info.any():
            return solution
    on_host, lapack = widen(a.cpu()), _Sharpened() if torch.finfo(a.dtype).bits == 64 else Torch()
    solution = attempt(lapack, on_host, upper)
    (failed,) = torch.where(solution.info)
    if len(failed):
        values, reversed_vectors, info = attempt(lapack, on_host[failed].flip(1, 2), not upper)
        put(solution, failed, Solution(values, None if reversed_vectors is None else reversed_vectors.flip(1), info))
    return solution
