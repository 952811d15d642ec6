"""Which plan serves a problem as things stand: its own, a neighbour's or none, and whether a call would tune first."""

import logging
from itertools import chain, repeat

import torch

from eigh_autotune.dispatch import state
from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.foundation import imports, log, settings
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.plans.format import Key, Plan, describe
from eigh_autotune.plans.store import ON_DISK, READ_ONLY, Store, Stored
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Solver
from eigh_autotune.solvers.preference import defaults

CLOSE_N, CLOSE_BATCH = 1.5, 4  # A pinned or shipped plan within these factors makes a search needless.
FARTHEST_N = 4  # Past this factor, a default is a better guess than another shape's winner.

FIXED_RULE = (
    "not tuning, so that replicas and reruns agree: plans come from the pinned and shipped ones alone. To tune, call "
    "tune(..., group=), or pin the plans of `eigh-tune --missed --out DIR` with EIGH_AUTOTUNE_PLANS=DIR"
)
SPENT = "this process has spent its time for tuning: new shapes borrow plans, and `eigh-tune --missed` tunes them"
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
        resume = resume and (plan.provisional or bool(plan.unmet(problem)))
        note = "the next call goes on with the search" if resume else ""
        return Explanation(problem, plan.build(), source, plan, path, would_tune=resume, note=note)

    note = obstacle or "the next call tunes first"
    nearby = Store.current().nearest(key, READ_ONLY if fixed else ON_DISK, FARTHEST_N)
    close = Store.current().nearest(key, READ_ONLY, CLOSE_N, CLOSE_BATCH)
    for (plan, source, path), is_close in chain(zip(close, repeat(True)), zip(nearby, repeat(False))):
        searches = may_tune and not is_close
        solver = plan.solver_for(problem)
        if solver and _is_sound(plan, solver, problem, check and not searches):
            note = "close enough to need no search" if may_tune and is_close else note
            return Explanation(problem, solver, source, plan, path, borrowed=True, would_tune=searches, note=note)
    return Explanation(problem, next(defaults(problem)), "default", would_tune=may_tune, note=note)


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
