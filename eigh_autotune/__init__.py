"""A self-tuning drop-in for `torch.linalg.eigh`."""

from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.dispatch.select import MissingPlanError
from eigh_autotune.foundation.settings import configure
from eigh_autotune.functions.matrix import (
    matrix_clamp,
    matrix_exp,
    matrix_function,
    matrix_log,
    matrix_power,
    matrix_sqrt,
)
from eigh_autotune.interface.api import eigh, eigh_ex, eigvalsh
from eigh_autotune.interface.lists.many import eigh_many
from eigh_autotune.interface.patching import patch
from eigh_autotune.interface.tune import explain, tune
from eigh_autotune.plans.format import Plan
from eigh_autotune.solvers import (
    SDC,
    BlockJacobi,
    CusolverSyev,
    CusolverSyevj,
    Jacobi,
    JacobiCPU,
    Solver,
    Torch,
    Tridiagonal,
)
from eigh_autotune.tuning import SearchError

__all__ = [
    "SDC",
    "BlockJacobi",
    "CusolverSyev",
    "CusolverSyevj",
    "Explanation",
    "Jacobi",
    "JacobiCPU",
    "MissingPlanError",
    "Plan",
    "SearchError",
    "Solver",
    "Torch",
    "Tridiagonal",
    "configure",
    "eigh",
    "eigh_ex",
    "eigh_many",
    "eigvalsh",
    "explain",
    "matrix_clamp",
    "matrix_exp",
    "matrix_function",
    "matrix_log",
    "matrix_power",
    "matrix_sqrt",
    "patch",
    "tune",
]
