"""Which plan serves a problem as things stand: its own, a neighbour's or none, and whether a call would tune first."""

import logging
from collections.abc import Iterator
from itertools import chain, repeat

import torch

from eigh_autotune.dispatch import state
from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.foundation import imports, log, settings
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.plans.format import Key, Plan, describe
from eigh_autotune.plans.store import ON_DISK, READ_ONLY, Source, Store, Stored
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Solver
from eigh_autotune.solvers.preference import defaults

CLOSE_N, CLOSE_BATCH = 1.5, 4  # A plan within these factors makes a search needless.
FULL_BYTES = 1 << 26  # This much input fills any device, so its plan is close to every larger batch too.
FARTHEST_N = 4  # Past this factor, a default is a better guess than another shape's winner.
LARGEST_SEARCHED = 8192  # Past this order, a first use runs the nearest plan or the default.
MOST_IN_VAIN = 3  # First-use searches of a process that may gain nothing, unless it has set their total budget.

FIXED_RULE = (
    "not tuning, so that replicas and reruns agree: plans come from the pinned and shipped ones alone. To tune, call "
    "tune(..., group=), or pin the plans of `eigh-tune --missed --out DIR` with EIGH_AUTOTUNE_PLANS=DIR"
)
CLOSE = "close enough to need no search"
SPENT = "this process has spent its time for tuning: new shapes borrow plans, and `eigh-tune --missed` tunes them"
IN_VAIN = "searches have gained nothing here: new shapes borrow plans, and `eigh-tune --missed` tunes them"
TOO_SLOW = "not tuned: one matrix takes too long for a first use; `eigh-tune --missed` can tune it"


def look_up(problem: Problem, fixed: bool, check: bool = False) -> Explanation:
    """The key's own plan, else a neighbour's, else a default.

    `fixed` applies the replicas' rule. `check` allows a plan that has not passed the gate here to be put through it.
    """
    key, obstacle = Key.of(problem), _why_not_tune(problem, fixed)
    may_tune = obstacle is None

    if own := own_plan(problem, fixed, check):
        plan, source, path = own
        # A plan written since this process began is one that its peers are using too.
        resume = may_tune and source == "cache" and plan.created < state.current.started
        resume = resume and _is_unfinished(plan, problem)
        note = "the next call goes on with the search" if resume else ""
        return Explanation(problem, plan.build(), source, plan, path, would_tune=resume, note=note)

    if may_tune and problem.n > LARGEST_SEARCHED:
        obstacle, may_tune = TOO_SLOW, False
    note = obstacle or "the next call tunes first"
    for (plan, source, path), is_close in neighbours(key, READ_ONLY if fixed else ON_DISK):
        is_close = is_close and not (source == "cache" and _is_unfinished(plan, problem))
        searches = may_tune and not is_close
        solver = plan.solver_for(problem)
        if solver is None or not solver.may_be_borrowed(problem):
            continue
        if not _bears_on(plan, problem):
            if is_close:
                return Explanation(problem, next(defaults(problem)), "default", note=obstacle or CLOSE)
        elif _is_sound(plan, solver, problem, check and not searches):
            note = CLOSE if may_tune and is_close else note
            return Explanation(problem, solver, source, plan, path, borrowed=True, would_tune=searches, note=note)
    return Explanation(problem, next(defaults(problem)), "default", would_tune=may_tune, note=note)


def neighbours(key: Key, sources: tuple[Source, ...]) -> Iterator[tuple[Stored, bool]]:
    """The plans that a key may borrow, best first, and whether each is close. The full tier's serve the fast one."""
    itemsize, full = getattr(torch, key.dtype).itemsize, key.model_copy(update={"accuracy": "full"})

    def is_close(n: int, batch: int) -> bool:
        is_full = batch < key.batch and batch * n * n * itemsize >= FULL_BYTES
        return _ratio(max(n, 2), max(key.n, 2)) <= CLOSE_N and (is_full or _ratio(batch, key.batch) <= CLOSE_BATCH)

    store = Store.current()
    yield from zip(store.nearest(key, sources, is_close), repeat(True))
    if key != full:
        yield from zip(chain(store.find(full, sources), store.nearest(full, sources, is_close)), repeat(True))
    yield from zip(store.nearest(key, sources, lambda n, _: _ratio(n, key.n) <= FARTHEST_N), repeat(False))


def _ratio(one: int, other: int) -> float:
    return max(one, other) / min(one, other)


def _bears_on(plan: Plan, problem: Problem) -> bool:
    """A plan that only confirms the default at its own shape says nothing against another default at this one."""
    there, here = (next(defaults(each)).name for each in (plan.problem(problem.device), problem))
    return plan.solver != there or there == here


def _is_unfinished(plan: Plan, problem: Problem) -> bool:
    return plan.provisional or bool(plan.unmet(problem))


def _why_not_tune(problem: Problem, fixed: bool) -> str | None:
    config, key = settings.current(), Key.of(problem)
    budget = min(config.budget_for(problem.device), config.process_limit)
    if fixed:
        return FIXED_RULE
    if config.mode == "strict":
        return "mode is strict: a call raises"
    if config.mode not in (None, "tune"):
        return f"mode is {config.mode}: never tunes"
    if Store.current().is_too_short(key, budget):
        return TOO_SLOW
    if key in state.current.given_up:
        return state.current.given_up[key]
    if config.total_budget is None and state.current.in_vain >= MOST_IN_VAIN:
        return IN_VAIN
    return SPENT if config.process_limit - state.current.spent < budget / 4 else None


def own_plan(problem: Problem, fixed: bool = False, check: bool = True) -> Stored | None:
    key = Key.of(problem)
    held = state.current.agreed.get(key) if fixed else state.current.plans.get((key, Store.current()))
    for stored in chain([held] if held else [], Store.current().find(key, READ_ONLY if fixed else ON_DISK)):
        solver = stored.plan.solver_for(problem)
        if solver is None:
            log.once(
                logging.WARNING, f"ignoring {stored.path or 'a plan'}: {stored.plan.label} does not support it here"
            )
        elif _is_sound(stored.plan, solver, problem, check):
            return stored
    return None


def _is_sound(plan: Plan, solver: Solver, problem: Problem, check: bool) -> bool:
    """A plan that was measured with other libraries, or edited, earns one accuracy check if `check` allows it now.

    Our kernels are left to `proof.py`, which takes no plan's word for them.
    """
    if isinstance(solver, KernelSolver) or not (plan.is_stale or plan.is_edited):
        return True
    subject, verdicts = (plan.key, plan.label), state.current.verdicts
    if check and subject not in verdicts and Store.current().verdict(*subject) != "":
        imports.load("eigh_autotune.measure.trials")
        from eigh_autotune.measure import gate
        from eigh_autotune.measure.trials import Bench

        try:
            fault = gate.fault(problem, Bench().errors(problem, solver)) or ""
        except (torch.OutOfMemoryError, KernelError):  # The call will meet these itself, and knows what to do.
            return True
        except Exception as error:
            pass_on(error)
            fault = f"{type(error).__name__}: {error}"
        verdicts[subject] = fault
        if fault:
            log.logger.warning("ignoring the plan for %s, which fails its accuracy check: %s", describe(problem), fault)
        else:
            Store.current().record_verdict(*subject, fault)
    return not verdicts.get(subject)
