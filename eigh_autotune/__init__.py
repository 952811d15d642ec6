"""A self-tuning drop-in for `torch.linalg.eigh`."""

from eigh_autotune.api import eigh, eigh_ex, eigvalsh
from eigh_autotune.dispatch import MissingPlanError
from eigh_autotune.explanation import Explanation
from eigh_autotune.many import eigh_many
from eigh_autotune.patching import patch
from eigh_autotune.plan import Plan
from eigh_autotune.planning import explain, tune
from eigh_autotune.settings import configure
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
    "patch",
    "tune",
]
