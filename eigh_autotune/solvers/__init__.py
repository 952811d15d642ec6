"""Each method and its knobs, as a frozen model, and the one list of them.

Adding a solver is one file, and its name here and in the package's `__init__`.
"""

from eigh_autotune.solvers.base import KernelSolver, Solver, TensorSolver
from eigh_autotune.solvers.block_jacobi import BlockJacobi
from eigh_autotune.solvers.cusolver_syev import CusolverSyev
from eigh_autotune.solvers.cusolver_syevj import CusolverSyevj
from eigh_autotune.solvers.jacobi import Jacobi
from eigh_autotune.solvers.jacobi_cpu import JacobiCPU
from eigh_autotune.solvers.sdc import SDC
from eigh_autotune.solvers.torch_eigh import Torch
from eigh_autotune.solvers.tridiagonal import Tridiagonal

SOLVERS: tuple[type[Solver], ...] = (
    Torch,
    CusolverSyev,
    CusolverSyevj,
    Tridiagonal,
    Jacobi,
    JacobiCPU,
    SDC,
    BlockJacobi,
)

BY_NAME: dict[str, type[Solver]] = {solver.model_fields["name"].default: solver for solver in SOLVERS}

__all__ = [
    "BY_NAME",
    "SDC",
    "SOLVERS",
    "BlockJacobi",
    "CusolverSyev",
    "CusolverSyevj",
    "Jacobi",
    "JacobiCPU",
    "KernelSolver",
    "Solver",
    "TensorSolver",
    "Torch",
    "Tridiagonal",
]
