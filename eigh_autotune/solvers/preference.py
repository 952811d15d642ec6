"""The solvers in the orders in which they are tried, from what each says of itself."""

from collections.abc import Collection, Iterator

from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver, TensorSolver


def defaults(problem: Problem, without: Collection[str] = ()) -> Iterator[Solver]:
    """Every solver whose default knobs support the problem, the most promising first. Asking one may load a library."""
    kinds = [kind for name, kind in BY_NAME.items() if name not in without]
    solvers = (kind.default(problem) for kind in sorted(kinds, key=lambda kind: kind.preference(problem)))
    return (solver for solver in solvers if solver.supports(problem))


def libraries(problem: Problem) -> list[TensorSolver]:
    """The vendors' routines among them. The likely winner is first, since its time cuts the others short."""
    found = [each for each in defaults(problem) if isinstance(each, TensorSolver) and each.library is not None]
    return sorted(found, key=lambda solver: solver.library or 0)
