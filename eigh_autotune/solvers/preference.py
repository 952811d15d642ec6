"""The solvers in the orders in which they are tried, from what each says of itself."""

from collections.abc import Collection, Iterator

from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver, TensorSolver


def in_order(problem: Problem, without: Collection[str] = ()) -> Iterator[Solver]:
    """Every solver with its default knobs, the most promising first."""
    kinds = [kind for name, kind in BY_NAME.items() if name not in without]
    return (kind.default(problem) for kind in sorted(kinds, key=lambda kind: kind.preference(problem)))


def defaults(problem: Problem, without: Collection[str] = ()) -> Iterator[Solver]:
    """Those of them that support the problem. Asking one may load a library."""
    return (solver for solver in in_order(problem, without) if solver.supports(problem))


def libraries(problem: Problem) -> list[TensorSolver]:
    """The vendors' routines among them. The likely winner is first, since its time cuts the others short."""
    found = [each for each in defaults(problem) if isinstance(each, TensorSolver) and each.library is not None]
    return sorted(found, key=lambda solver: solver.library or 0)
