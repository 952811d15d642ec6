"""The steps that `sdc` and `block_jacobi` share. Both turn an fp64 basis, held in rows, until it diagonalises A."""

from functools import lru_cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigh_autotune.foundation import native
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.jacobi import Jacobi

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.launcher import Launcher


def can_diagonalise(width: int, problem: Problem) -> bool:
    """Whether the problem is real, and `diagonalise` takes blocks of this width on its device."""
    if problem.dtype not in (torch.float32, torch.float64):
        return False
    return problem.device.type == "cpu" or Jacobi().supports(problem._replace(n=width))


def diagonalise(blocks: Tensor) -> Tensor:
    """The eigenvectors of small symmetric matrices, in rows, by ascending eigenvalue. Never waits for a GPU."""
    if not blocks.is_cuda:
        return native.eigh(blocks.double())[1].mT.to(blocks.dtype)
    blocks = blocks.contiguous()
    count, width, _ = blocks.shape
    rows, info = torch.empty_like(blocks), blocks.new_empty(count, dtype=torch.int32)
    jacobi = _jacobi(Problem(blocks.device, blocks.dtype, count, width))
    jacobi(blocks, False, blocks.new_empty(count, width), rows, info)
    return rows


@lru_cache(maxsize=64)
def _jacobi(problem: Problem) -> "Launcher":
    return Jacobi().launcher(problem)


def set_apart(blocks: Tensor, padding: Tensor) -> Tensor:
    """Puts a value above the spectrum on the diagonal of the zero rows that `padding` marks, so that they sort last."""
    ceiling = 2 * torch.linalg.matrix_norm(blocks).clamp(min=torch.finfo(torch.float32).tiny)
    return blocks + (ceiling[:, None] * padding).diag_embed()


def orthonormalise(rows: Tensor) -> Tensor:
    """Cholesky-QR. Leading rows keep their span; rows that are nearly dependent come out far from orthonormal."""
    factor = torch.linalg.cholesky_ex(rows @ rows.mT).L
    return torch.linalg.solve_triangular(factor, rows, upper=False)


def longest_row(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=2).amax(1)


def eigenpairs(a: Tensor, rows: Tensor, failed: Tensor, problem: Problem) -> Solution:
    """The basis and its Rayleigh quotients, sorted and in the problem's dtype."""
    quotients = ((rows @ a) * rows).sum(2) / rows.square().sum(2)
    values, order = quotients.sort(stable=True)
    vectors = rows.to(problem.dtype).take_along_dim(order[:, :, None], 1).mT if problem.vectors else None
    failed = failed | ~values.isfinite().all(1)
    return Solution(values.to(problem.dtype), vectors, failed.int() * Info.FAILED.value)
