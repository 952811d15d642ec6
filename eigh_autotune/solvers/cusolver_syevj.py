"""cuSOLVER's batched Jacobi method, `?syevjBatched` and `?heevjBatched`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers import cusolver
from eigh_autotune.solvers.base import TensorSolver
from eigh_autotune.solvers.cusolver import Chunk
from eigh_autotune.solvers.torch_eigh import LARGEST_CHUNK

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

TILE = 32  # Up to this n one thread block solves a matrix; above it the routine works on padded blocks.
LARGEST_N = 512  # Beyond this it is far behind the tridiagonal method, in time and in accuracy.
SWEEPS = 100  # The library's default.
ROUTINES = {torch.float32: "ssyevj", torch.float64: "dsyevj", torch.complex64: "cheevj", torch.complex128: "zheevj"}

_parameters: dict[tuple[cusolver.Handle, float, int], int] = {}
_workspace_lengths: dict[tuple[object, ...], int] = {}


class CusolverSyevj(TensorSolver):
    """The vendor's best for very many tiny matrices."""

    library: ClassVar[int | None] = 1

    name: Literal["cusolver_syevj"] = "cusolver_syevj"
    # The off-diagonal norm to stop at, in units of eps times the matrix's norm; 0 for the library's own.
    tolerance: float = Field(default=0, ge=0, le=1e4)
    sweeps: int = Field(default=SWEEPS, ge=1, le=SWEEPS)

    def supports(self, problem: Problem) -> bool:
        loosened = self.tolerance > 0 or self.sweeps < SWEEPS
        return cusolver.available(problem) and problem.n <= LARGEST_N and (problem.vectors or not loosened)

    def memory(self, problem: Problem) -> int:
        entries = _workspace_entries(problem.n) * min(problem.batch, _chunk(problem.n))
        return problem.input_bytes + entries * problem.dtype.itemsize

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        if not problem.vectors:
            return cls()
        tolerances = [0.0, 4.0, 16.0] if problem.accuracy == "full" else [0.0, 16.0, 64.0, 256.0]
        return cls(
            tolerance=trial.suggest_categorical("tolerance", tolerances),
            sweeps=trial.suggest_categorical("sweeps", [SWEEPS, 10, 6]),
        )

    def bare(self, problem: Problem) -> Callable[[Tensor], object]:
        return cusolver.bare(problem, _chunk(problem.n), self._call)

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        return cusolver.solve_in_chunks(a, problem, _chunk(problem.n), self._call)

    def _call(self, handle: cusolver.Handle, chunk: Chunk, problem: Problem) -> None:
        api, (device, dtype, _, n, vectors, _) = cusolver.api(), problem
        name = ROUTINES[dtype] + "_batched"
        parameters = _configured(handle, self.tolerance and self.tolerance * torch.finfo(dtype).eps, self.sweeps)
        arguments = (handle.library, int(vectors), cusolver.LOWER, n, chunk.matrices, n, chunk.values)
        key = (dtype, n, vectors, chunk.size, parameters)
        if key not in _workspace_lengths:
            _workspace_lengths[key] = getattr(api, name + "_buffer_size")(*arguments, parameters, chunk.size)
        length = _workspace_lengths[key]
        workspace = cusolver.workspace(length * dtype.itemsize, device)
        getattr(api, name)(*arguments, workspace.data_ptr(), length, chunk.status, parameters, chunk.size)


def _configured(handle: cusolver.Handle, tolerance: float, sweeps: int) -> int:
    """The routine also writes to its parameter object, so each handle has its own. It sorts by default."""
    key = (handle, tolerance, sweeps)
    if key not in _parameters:
        api = cusolver.api()
        parameters = api.create_syevj_info()
        api.xsyevj_set_max_sweeps(parameters, sweeps)
        if tolerance:
            api.xsyevj_set_tolerance(parameters, tolerance)
        _parameters[key] = parameters
    return _parameters[key]


def _workspace_entries(n: int) -> int:
    """A generous estimate for one matrix."""
    return TILE**2 + 64 + 4 * n**2 if n <= TILE else 6 * (-(-n // TILE) * TILE) ** 2


def _chunk(n: int) -> int:
    most = cusolver.LARGEST_INDEX // _workspace_entries(n)
    return most if n <= TILE else min(most, LARGEST_CHUNK)
