"""The one list of solvers. Adding a solver is one file and one line here."""

from eigh_autotune.solvers.base import KernelSolver, Solver, TensorSolver
from eigh_autotune.solvers.jacobi import Jacobi
from eigh_autotune.solvers.torch_eigh import Torch

SOLVERS: tuple[type[Solver], ...] = (Torch, Jacobi)

BY_NAME: dict[str, type[Solver]] = {solver.model_fields["name"].default: solver for solver in SOLVERS}

__all__ = ["BY_NAME", "SOLVERS", "KernelSolver", "Solver", "TensorSolver"]
