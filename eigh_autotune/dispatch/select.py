"""From a problem to the executor that solves it: look a plan up, or tune or borrow one as the mode says."""

import logging
from functools import partial
from itertools import chain

import torch

from eigh_autotune.dispatch import fallback, first_use, foresight, proof, state
from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.dispatch.lookup import FIXED_RULE, IN_VAIN, SPENT, look_up, own_plan
from eigh_autotune.execution.executor import Executor, is_capturing
from eigh_autotune.foundation import log, settings, streams
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.foundation.torch_internals import is_deterministic
from eigh_autotune.plans.format import Choice, Key, Plan, describe
from eigh_autotune.plans.store import ON_DISK, Store, Stored
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, KernelSolver, Solver
from eigh_autotune.solvers.preference import defaults

MOST_EXECUTORS = 1024
CLEAR_GAIN = 1.1  # A plan's measured speed-up from which it is taken to beat torch.

_in_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool


class MissingPlanError(RuntimeError):
    """Mode `strict` met a problem that has no plan."""


def executor(
    problem: Problem, solver: str | Solver | None = None, capturing: bool = False, queued: bool = False
) -> Executor:
    """The executor for a problem, proven on this machine.

    A search and a library both wait for the device. So with `capturing` nothing is tuned and the solver is one that a
    CUDA graph can capture; with `queued` the same holds for as long as there is such a solver to be had.
    """
    repeatable = is_repeatable()
    call = (problem, solver, capturing, queued, settings.current(), repeatable)
    try:
        return state.current.executors[call]
    except (KeyError, TypeError):  # A `solver` that cannot be hashed gets its explanation below.
        pass
    tracing = torch.compiler.is_compiling()
    if solver is None and settings.current().mode == "off" and not capturing:
        made = Executor(explain(problem).solver, problem)
    elif solver is None:
        choice = _choose(problem, measure=not (capturing or queued or tracing))
        if any(other[0].n != problem.n and other[0].dtype == problem.dtype for other in list(state.current.executors)):
            foresight.compile_ahead(choice.solver, problem)
        made = _for_capture(choice) if capturing else _first_usable(choice, queued)
    else:
        made = proof.proven(_forced(problem, solver, capturing), problem)
    # A library's bits follow the size of its batch, and a rank that is short of memory must not drift from the others.
    made.may_halve = isinstance(made.solver, KernelSolver) or not repeatable
    if tracing:
        return made
    with state.current.changing:
        if len(state.current.executors) >= MOST_EXECUTORS:
            del state.current.executors[next(iter(state.current.executors))]
        return state.current.executors.setdefault(call, made)


def beats_torch(problem: Problem) -> bool:
    """Whether what a call would run is known to be faster than torch's own kernel. Never searches.

    In mode `strict` a problem with no plan counts too, so that the call raises.
    """
    call, known = (problem, settings.current(), is_repeatable()), state.current.beats_torch
    if (answer := known.get(call)) is None:
        choice = explain(problem)
        own = None if choice.borrowed else choice.plan
        answer = choice.solver.beats_torch(problem) or (own is not None and (own.speedup or 0) >= CLEAR_GAIN)
        if own is None and not answer:
            answer = settings.current().mode == "strict"
            if problem.batch > 1:  # Nothing beats a library on one matrix, but our kernels.
                Store.current().record_miss(problem)
        state.keep(known, call, answer)
    return answer


def has_kernel(problem: Problem) -> bool:
    """Whether some solver for matrices like these runs without waiting, as our kernels do."""
    kind, known = (problem.device, problem.dtype, problem.n), state.current.has_kernel
    if kind not in known:
        known[kind] = any(solver.capturable for solver in defaults(problem))
    return known[kind]


def explain(problem: Problem, solver: str | Solver | None = None, *, fixed: bool = False) -> Explanation:
    """What `executor` would run as things stand. Measures and writes nothing.

    With `fixed`, what the fixed rule gives, whatever the mode: the same answer on every rank.
    """
    if settings.current().mode == "off" and not fixed:
        return Explanation(problem, BY_NAME["torch"].default(problem), "off", note="mode is off: torch is called")
    if solver is not None:
        return Explanation(problem, _forced(problem, solver, False), "forced")
    return next(fallback.succession(look_up(problem, fixed or _is_replica())))


def tune(problem: Problem, budget: float | None = None, *, force: bool = False) -> Plan:
    """The plan for a problem, searched for now unless a finished one exists. `force` searches afresh regardless.

    Works in every mode, and outside the limit per process. Raises `SearchError` if no candidate passes.
    """
    budget = settings.current().budget_for(problem.device) if budget is None else settings.parse("budget", budget)
    if is_capturing(problem.device):
        raise RuntimeError("cannot tune inside a CUDA graph capture: tune before it")
    with first_use.turn(Key.of(problem), budget):
        known = None if force else own_plan(problem)
        if known and not (known.source in ("memory", "cache") and (known.plan.cut_short or known.plan.unmet(problem))):
            return known.plan
        return first_use.run(problem, budget, known.plan if known else None, insist=True)


def adopt(problem: Problem, plan: Plan) -> None:
    """Makes this process run a plan for the problem's key, even as a replica. For a plan that every rank adopts."""
    if plan.key != Key.of(problem) or plan.solver_for(problem) is None:
        raise ValueError(f"a plan measured on {plan.key.device} as {plan.key.stem} does not serve {describe(problem)}")
    if next(Store.current().find(plan.key), None) is None:
        first_use.save(plan)
    state.current.agreed[plan.key] = Stored(plan, "memory", None)
    state.remember(state.current.agreed[plan.key])


def reset() -> None:
    """Returns to the state of a new process: no plans in memory, nothing spent, and the environment read again."""
    state.current = state.State()
    settings.reset()
    log.once.cache_clear()


def is_repeatable() -> bool:
    """Whether other ranks or other runs must get the same bits."""
    return _in_group() or is_deterministic()


def _is_replica() -> bool:
    return settings.current().mode is None and is_repeatable()


def _forced(problem: Problem, solver: object, capturing: bool) -> Solver:
    if isinstance(solver, str):
        kind = BY_NAME.get(solver.strip().lower().replace("-", "_"))
        if kind is None:
            raise ValueError(f"unknown solver {solver!r}: the solvers are {', '.join(BY_NAME)}")
        solver = kind.default(problem)
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be a solver object or one of {', '.join(BY_NAME)}, not {solver!r}")
    if not solver.supports(problem):
        others = ", ".join(each.name for each in defaults(problem))
        raise ValueError(f"{Choice.of(solver).label} does not support {describe(problem)}; these do: {others}")
    if capturing and not solver.capturable:
        raise RuntimeError(f"solver {solver.name} cannot be captured in a CUDA graph")
    return solver


def _choose(problem: Problem, measure: bool) -> Explanation:
    """Looks a plan up and acts on a miss. Without `measure`, nothing is run on the device."""
    measure = measure and not is_capturing(problem.device)
    fixed = _is_replica()
    choice = look_up(problem, fixed, measure)
    if choice.would_tune and measure:
        first_use.search_once(problem)
        choice = look_up(problem, fixed, measure)
    if choice.plan is None or choice.borrowed:
        Store.current().record_miss(problem)
        if settings.current().mode == "strict":
            raise MissingPlanError(
                f"no plan for {describe(problem)}, and the mode (EIGH_AUTOTUNE_MODE) is strict: "
                "make one with `eigh-tune --missed`, or use mode replay to borrow the nearest"
            )
        if choice.note in (FIXED_RULE, IN_VAIN, SPENT):
            log.once(logging.INFO, choice.note)
    elif not fixed and choice.source in ON_DISK:
        state.current.plans.setdefault(
            (choice.plan.key, Store.current()), Stored(choice.plan, choice.source, choice.path)
        )
    return choice


def _for_capture(choice: Explanation) -> Executor:
    problem = choice.problem
    for each in fallback.succession(choice):
        if each.solver.capturable:
            return proof.proven(each.solver, problem)
    message = f"no solver for {describe(problem)} can be captured in a CUDA graph: solve it outside."
    raise RuntimeError(f"{message} {fallback.reasons(problem)}".strip())


def _first_usable(choice: Explanation, queued: bool) -> Executor:
    """`torch` runs no kernel of ours, so there always is one."""
    capturable = (each for each in fallback.succession(choice) if each.solver.capturable) if queued else ()
    candidates = chain(capturable, fallback.succession(choice))
    made = next(filter(None, (fallback.attempt(c.solver, c.problem, c.diagonal_shortcut) for c in candidates)))
    made.successor = partial(_succeed, made.solver, choice.problem, queued)
    return made


def _succeed(solver: Solver, problem: Problem, queued: bool, error: KernelError) -> Executor:
    """Kernels that were proven can still be refused, as by a later process that has only a share of the card."""
    streams.waiter(problem.device)()  # A spoiled context refuses every launch, and is the caller's to hear of.
    fallback.set_aside(solver, problem, error)
    state.forget_executors(Key.of(problem))
    return executor(problem, queued=queued)
