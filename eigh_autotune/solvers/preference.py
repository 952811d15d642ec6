"""Which solver to try first when nothing has been measured."""

import math
from collections.abc import Iterator

from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver

# Name, device type, largest n and smallest batch at which a solver holds its place. The rest follow as in `SOLVERS`.
PREFERENCE = (
    ("jacobi", "cuda", 8, 1),
    ("tridiagonal", "cuda", math.inf, 1),
    ("cusolver_syev", "cuda", math.inf, 1),
    ("torch", "cuda", math.inf, 1),
    ("jacobi_cpu", "cpu", 8, 4096),
    ("torch", "cpu", math.inf, 1),
)

# Usually far behind, so a search turns to them after it has moved the others' knobs.
LONG_SHOTS = ("sdc", "block_jacobi")


def defaults(problem: Problem) -> Iterator[Solver]:
    """Every solver whose default knobs support the problem, the most promising first. Asking one may load a library."""
    first = [
        name
        for name, device, n, batch in PREFERENCE
        if device == problem.device.type and problem.n <= n and problem.batch >= batch
    ]
    solvers = (BY_NAME[name].default(problem) for name in dict.fromkeys([*first, *BY_NAME]) if name in BY_NAME)
    return (solver for solver in solvers if solver.supports(problem))
