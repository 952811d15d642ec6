"""A solver whose kernels cannot be used gives way to the next, with one warning for each kind of failure."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from eigh_autotune.dispatch import proof, state
from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.execution.executor import Executor
from eigh_autotune.foundation import log
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.plans.format import describe
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Solver
from eigh_autotune.solvers.preference import defaults


def succession(choice: Explanation) -> Iterator[Explanation]:
    """The choice and then the defaults, without the solvers that have been set aside by the time each is asked for."""
    problem = choice.problem
    if not reasons(problem):
        yield choice
    elif choice.solver.name not in state.current.set_aside[problem]:
        yield replace(choice, would_tune=False, note=reasons(problem))
    for solver in defaults(problem):
        if solver.name not in state.current.set_aside.get(problem, ()):
            yield Explanation(problem, solver, "default", note=reasons(problem))


def reasons(problem: Problem) -> str:
    """Which solvers have been set aside for a problem, and why."""
    return " ".join(f"{name} is set aside: {why}" for name, why in state.current.set_aside.get(problem, {}).items())


def attempt(solver: Solver, problem: Problem, diagonal_shortcut: bool = False) -> Executor | None:
    """A proven executor, or None with the solver set aside."""
    if solver.name in state.current.set_aside.get(problem, ()):
        return None
    try:
        return proof.proven(solver, problem, diagonal_shortcut)
    except KernelError as error:
        set_aside(solver, problem, error)
        return None


def set_aside(solver: Solver, problem: Problem, error: KernelError) -> None:
    """For the rest of the process, whatever its knobs: each other setting could cost a compilation and a proof."""
    known = state.current
    with known.changing:
        known.set_aside[problem] = known.set_aside.get(problem, {}) | {solver.name: str(error)}
        known.beats_torch = {}
    warn(f"{solver.name} gives way to a slower solver for {describe(problem)}", error)


def warn(consequence: str, error: KernelError) -> None:
    known = state.current
    with known.changing:
        level = logging.DEBUG if error.failure in known.warned else logging.WARNING
        known.warned.add(error.failure)
    log.logger.log(level, "%s: %s", consequence, error)
