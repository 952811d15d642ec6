"""Which solver to try first when nothing has been measured."""

import math

from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver

# Name, device type, and the largest n at which the solver holds this place. The rest follow in the order of `SOLVERS`.
PREFERENCE = (
    ("jacobi", "cuda", 8),
    ("tridiagonal", "cuda", math.inf),
    ("cusolver_syev", "cuda", math.inf),
    ("torch", "cuda", math.inf),
    ("torch", "cpu", math.inf),
)

# The vendors' routines. The fastest of them, called bare, is a plan's baseline.
LIBRARIES = ("cusolver_syev", "cusolver_syevj", "torch")


def defaults(problem: Problem) -> list[Solver]:
    """Every solver whose default knobs support the problem, the most promising first."""
    first = [name for name, device, largest in PREFERENCE if device == problem.device.type and problem.n <= largest]
    solvers = (BY_NAME[name].default(problem) for name in dict.fromkeys([*first, *BY_NAME]) if name in BY_NAME)
    return [solver for solver in solvers if solver.supports(problem)]
