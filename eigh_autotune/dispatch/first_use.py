"""A search inside the caller's process: taking turns with threads and processes, the budgets, and saving the plan."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from eigh_autotune.dispatch import fallback, state
from eigh_autotune.dispatch.explanation import timing
from eigh_autotune.dispatch.lookup import look_up
from eigh_autotune.foundation import imports, log, settings
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.plans.format import Key, Plan, describe
from eigh_autotune.plans.store import Store, Stored
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.preference import defaults
from eigh_autotune.tuning import SearchError, TooSlowError

GRACE = 40.0  # Seconds past its budget that another's search is waited for: its first candidate may be compiling.
WORTHWHILE = 1.1  # A plan must be this many times faster than the default, or its search was in vain.


@contextmanager
def turn(key: Key, budget: float, patient: bool = True) -> Iterator[None]:
    """The right to search for a key, among threads and then among processes. Raises TimeoutError.

    Only a `patient` caller waits for a thread that searches for another key.
    """
    known, deadline = state.current, time.monotonic() + budget + GRACE

    def left() -> float:
        return min(max(0.0, deadline - time.monotonic()), threading.TIMEOUT_MAX)

    with ExitStack() as stack:
        for lock, waits in (known.turns.setdefault(key, threading.Lock()), True), (known.searching, patient):
            if not lock.acquire(timeout=left() * waits):
                raise TimeoutError("another thread is still tuning")
            stack.callback(lock.release)
        stack.enter_context(Store.current().lock(key, left()))
        yield


def search_once(problem: Problem) -> None:
    """Searches within the budgets, unless someone else does meanwhile. The caller borrows if no plan comes of it."""
    config, key = settings.current(), Key.of(problem)
    budget, spent, began = config.budget_for(problem.device), state.current.spent, time.monotonic()

    def charge() -> None:  # Time that threads spend side by side counts once.
        state.current.spent = max(state.current.spent, spent + time.monotonic() - began)

    def give_up(reason: object, level: int = logging.INFO) -> None:
        state.current.given_up[key] = f"not tuned: {reason}; `eigh-tune --missed` can tune it"
        log.logger.log(level, "%s: %s", describe(problem), state.current.given_up[key])

    try:
        with turn(key, budget, patient=False):
            choice = look_up(problem, fixed=False, check=True)
            allowed = min(budget, config.process_limit - state.current.spent)
            try:
                # A search without its favourite would be repeated by every process, or hide the favourite for good.
                proving = time.monotonic()
                if choice.would_tune and fallback.attempt(next(defaults(problem)), problem):
                    left = max(allowed - round(time.monotonic() - proving, 1), allowed / 2)
                    plan = run(problem, left, None if choice.borrowed else choice.plan, insist=False)
                    state.current.in_vain += plan.gain < WORTHWHILE
            except TooSlowError as error:
                Store.current().record_miss(problem, too_short=allowed)  # Spares later processes the same attempt.
                give_up(error)
            except Exception as error:  # The caller asked for a solve, which needs no search.
                pass_on(error)
                give_up(error if isinstance(error, SearchError) else repr(error), logging.WARNING)
            finally:
                charge()
    except TimeoutError as error:
        pass_on(error)
        give_up("another search is under way")
        charge()


def run(problem: Problem, budget: float, previous: Plan | None, insist: bool) -> Plan:
    """Searches, says so, and saves and installs the plan. The caller has the turn."""
    imports.load("eigh_autotune.tuning.progress", "eigh_autotune.tuning.search")
    from eigh_autotune.tuning.progress import progress_bar
    from eigh_autotune.tuning.search import search

    verb = "resuming the search for" if previous else "tuning"
    log.logger.info("%s %s, for up to %.3g s", verb, describe(problem), budget)
    with progress_bar(budget) as progress:
        plan = search(
            problem, budget, seeds=Store.current().seeds(problem), previous=previous, progress=progress, insist=insist
        )
    if problem.device.type == "cuda":
        torch.cuda.empty_cache()  # The losers' workspaces.
    stored = save(plan)
    state.remember(stored)
    where = f"saved as {stored.path}" if stored.path else "not saved"
    log.logger.info("chose %s: %s; %s%s", plan.shown(plan), timing(plan), "cut short, " * plan.cut_short, where)
    return plan


def save(plan: Plan) -> Stored:
    """In the cache, or else in memory alone."""
    try:
        return Stored(plan, "cache", Store.current().write(plan))
    except OSError as error:
        pass_on(error)
        cache = settings.current().cache
        log.once(
            logging.WARNING,
            f"cannot write to {cache} ({error.strerror}), so plans last only as long as this process; "
            "set EIGH_AUTOTUNE_CACHE to another folder",
        )
        return Stored(plan, "memory", None)
