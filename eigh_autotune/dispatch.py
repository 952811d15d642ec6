"""From a problem to the executor that solves it: look a plan up, or tune or borrow one as the mode says."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

import torch

from eigh_autotune import log, settings, store
from eigh_autotune.execution import Executor
from eigh_autotune.explanation import Explanation, timing
from eigh_autotune.plan import Choice, Key, Plan, describe
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver
from eigh_autotune.solvers.preference import defaults
from eigh_autotune.store import Stored
from eigh_autotune.tuning import SearchError

MOST_EXECUTORS = 1024
GRACE = 40.0  # Seconds past its budget that another's search is waited for: its first candidate may be compiling.
CLOSE_N, CLOSE_BATCH = 1.5, 4  # A pinned or shipped plan within these factors makes a search needless.
FARTHEST_N = 4  # Past this factor, a default is a better guess than another shape's winner.

_FIXED_RULE = (
    "not tuning, so that replicas and reruns agree: plans come from the pinned and shipped ones alone. To tune, call "
    "tune(..., group=), or pin the plans of `eigh-tune --missed --out DIR` with EIGH_AUTOTUNE_PLANS=DIR"
)
_SPENT = "this process has spent its time for tuning: new shapes borrow plans, and `eigh-tune --missed` tunes them"

_in_group = torch.distributed.is_initialized if torch.distributed.is_available() else bool
_deterministic = torch._C._get_deterministic_algorithms


class MissingPlanError(RuntimeError):
    """Mode `strict` met a problem that has no plan."""


@dataclass
class _Process:
    """All that dispatch remembers."""

    executors: dict[tuple, Executor] = field(default_factory=dict)
    plans: dict[tuple[Key, Path, tuple[Path, ...]], Stored] = field(default_factory=dict)  # By `_slot`.
    agreed: dict[Key, Stored] = field(default_factory=dict)  # The same on every rank, so replicas may use them.
    sound: dict[tuple[Key, str], bool] = field(default_factory=dict)  # Verdicts on stale plans.
    given_up: dict[Key, str] = field(default_factory=dict)  # Why a first-use search gave no plan.
    spent: float = 0.0  # Seconds of first-use searching, and of waiting for other processes' searches.
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    changing: threading.Lock = field(default_factory=threading.Lock)  # Guards changes to `executors`.
    searching: threading.Lock = field(default_factory=threading.Lock)  # Two searches would spoil each other's times.


_process = _Process()


def executor(problem: Problem, solver: str | Solver | None = None, capturing: bool = False) -> Executor:
    """The executor for a problem. Under `capturing` it can be captured in a CUDA graph, and nothing is tuned."""
    call = (problem, solver, capturing, settings.current(), _in_group() or _deterministic())
    try:
        return _process.executors[call]
    except (KeyError, TypeError):  # A `solver` that cannot be hashed gets its explanation below.
        pass
    tracing = torch.compiler.is_compiling()
    if solver is None and settings.current().mode == "off" and not capturing:
        made = Executor(explain(problem).solver, problem)
    elif solver is None:
        choice = _choose(problem, capturing, measure=not (capturing or tracing))
        made = Executor(choice.solver, problem, choice.diagonal_shortcut)
    else:
        made = Executor(_forced(problem, solver, capturing), problem)
    if tracing:
        return made
    with _process.changing:
        if len(_process.executors) >= MOST_EXECUTORS:
            del _process.executors[next(iter(_process.executors))]
        return _process.executors.setdefault(call, made)


def explain(problem: Problem, solver: str | Solver | None = None, *, fixed: bool = False) -> Explanation:
    """What `executor` would run as things stand. Measures and writes nothing.

    With `fixed`, what the fixed rule gives, whatever the mode: the same answer on every rank.
    """
    if settings.current().mode == "off" and not fixed:
        return Explanation(problem, BY_NAME["torch"].default(problem), "off", note="mode is off: torch is called")
    if solver is not None:
        return Explanation(problem, _forced(problem, solver, False), "forced")
    return _look_up(problem, fixed or _is_replica())


def tune(problem: Problem, budget: float | None = None, *, force: bool = False) -> Plan:
    """The plan for a problem, searched for now unless a finished one exists. `force` searches afresh regardless.

    Works in every mode, and outside the limit per process. Raises `SearchError` if no candidate passes.
    """
    budget = settings.current().budget_for(problem.device) if budget is None else settings.parse("budget", budget)
    if _is_capturing(problem):
        raise RuntimeError("cannot tune inside a CUDA graph capture: tune before it")
    with _turn(Key.of(problem), budget + GRACE):
        known = None if force else _own_plan(problem)
        if known and not (known.plan.cut_short and known.source in ("memory", "cache")):
            return known.plan
        return _search(problem, budget, known.plan if known else None, insist=True)


def adopt(problem: Problem, plan: Plan) -> None:
    """Makes this process run a plan for the problem's key, even as a replica. For a plan that every rank adopts."""
    if plan.key != Key.of(problem) or plan.solver_for(problem) is None:
        raise ValueError(f"a plan measured on {plan.key.device} as {plan.key.stem} does not serve {describe(problem)}")
    if next(store.find(plan.key), None) is None:
        _save(plan)
    _process.agreed[plan.key] = Stored(plan, "memory", None)
    _remember(_process.agreed[plan.key])


def reset() -> None:
    """Returns to the state of a new process: no plans in memory, nothing spent, and the environment read again."""
    global _process
    _process = _Process()
    settings.reset()
    log.once.cache_clear()


def _is_replica() -> bool:
    return settings.current().mode is None and (_in_group() or _deterministic())


def _is_capturing(problem: Problem) -> bool:
    return problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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


def _choose(problem: Problem, capturing: bool, measure: bool) -> Explanation:
    """Looks a plan up and acts on a miss. Without `measure`, nothing is run on the device."""
    measure = measure and not _is_capturing(problem)
    fixed = _is_replica()
    choice = _look_up(problem, fixed, measure)
    if choice.would_tune and measure:
        _first_use(problem)
        choice = _look_up(problem, fixed, measure)
    if choice.plan is None or choice.borrowed:
        store.record_miss(problem)
        if settings.current().mode == "strict":
            raise MissingPlanError(
                f"no plan for {describe(problem)}, and the mode (EIGH_AUTOTUNE_MODE) is strict: "
                "make one with `eigh-tune --missed`, or use mode replay to borrow the nearest"
            )
        if choice.note in (_FIXED_RULE, _SPENT):
            log.once(logging.INFO, choice.note)
    elif not fixed and choice.source in store.ON_DISK:
        _process.plans.setdefault(_slot(choice.plan.key), Stored(choice.plan, choice.source, choice.path))
    if capturing and not choice.solver.capturable:
        for solver in defaults(problem):
            if solver.capturable:
                return Explanation(problem, solver, "default")
        raise RuntimeError(f"no solver for {describe(problem)} can be captured in a CUDA graph: solve it outside")
    return choice


def _look_up(problem: Problem, fixed: bool, check: bool = False) -> Explanation:
    """The key's own plan, else a neighbour's, else a default."""
    config, key = settings.current(), Key.of(problem)
    left = config.process_limit - _process.spent
    tunes = not fixed and config.mode in (None, "tune")
    may_tune = (
        tunes
        and key not in _process.given_up
        and left >= min(config.budget_for(problem.device), config.process_limit) / 4
    )

    if own := _own_plan(problem, fixed, check):
        plan, source, path = own
        # A plan written since this process began is one that its peers are using too.
        resume = may_tune and source == "cache" and plan.cut_short and plan.created < _process.started
        note = "the next call goes on with the search" if resume else ""
        return Explanation(problem, plan.build(), source, plan, path, would_tune=resume, note=note)

    if fixed:
        note = _FIXED_RULE
    elif tunes:
        note = "the next call tunes first" if may_tune else _process.given_up.get(key, _SPENT)
    else:
        note = "mode is strict: a call raises" if config.mode == "strict" else f"mode is {config.mode}: never tunes"
    nearby = store.neighbours(key, store.READ_ONLY if fixed else store.ON_DISK)
    close = [each for each in nearby if each.source != "cache" and _within(key, each.plan.key, CLOSE_N, CLOSE_BATCH)]
    for stored in chain(close, nearby):
        plan, source, path = stored
        searches = may_tune and stored not in close
        solver = plan.solver_for(problem) if _within(key, plan.key, FARTHEST_N) else None
        if solver and _is_sound(plan, solver, problem, check and not searches):
            note = "close enough to need no search" if tunes and stored in close else note
            return Explanation(problem, solver, source, plan, path, borrowed=True, would_tune=searches, note=note)
    return Explanation(problem, next(defaults(problem)), "default", would_tune=may_tune, note=note)


def _within(key: Key, other: Key, n: float, batch: float = float("inf")) -> bool:
    return 1 / n <= key.n / other.n <= n and 1 / batch <= key.batch / other.batch <= batch


def _slot(key: Key) -> tuple[Key, Path, tuple[Path, ...]]:
    """Other folders mean other plans."""
    return key, settings.current().cache, settings.current().plans


def _own_plan(problem: Problem, fixed: bool = False, check: bool = True) -> Stored | None:
    key = Key.of(problem)
    held = _process.agreed.get(key) if fixed else _process.plans.get(_slot(key))
    for stored in chain([held] if held else [], store.find(key, store.READ_ONLY if fixed else store.ON_DISK)):
        solver = stored.plan.solver_for(problem)
        if solver is None:
            log.once(
                logging.WARNING, f"ignoring {stored.path or 'a plan'}: {stored.plan.label} does not support it here"
            )
        elif _is_sound(stored.plan, solver, problem, check):
            return stored
    return None


def _is_sound(plan: Plan, solver: Solver, problem: Problem, check: bool) -> bool:
    """A plan that was measured with other libraries earns one accuracy check, if `check` allows it now."""
    subject = plan.key, plan.label
    if check and plan.is_stale and subject not in _process.sound and not store.was_checked(plan):
        from eigh_autotune.tuning.bench import Bench, gate_fault

        try:
            fault = gate_fault(problem, Bench().errors(problem, solver))
        except torch.OutOfMemoryError:
            return True
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        _process.sound[subject] = fault is None
        if fault is None:
            store.record_check(plan)
        else:
            log.logger.warning(
                "ignoring the plan for %s, which fails with these libraries: %s", describe(problem), fault
            )
    return _process.sound.get(subject, True)


@contextmanager
def _turn(key: Key, timeout: float) -> Iterator[None]:
    """The right to search for a key, among threads and then among processes. Raises TimeoutError."""
    searching, deadline = _process.searching, time.monotonic() + timeout
    with ExitStack() as stack:
        if not searching.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise TimeoutError(f"another thread has been tuning for over {timeout:.0f} s")
        stack.callback(searching.release)
        stack.enter_context(store.lock(key, max(0.0, deadline - time.monotonic())))
        yield


def _first_use(problem: Problem) -> None:
    """Searches within the budgets, unless someone else does meanwhile. The caller borrows if no plan comes of it."""
    config, key = settings.current(), Key.of(problem)
    budget, spent, began = config.budget_for(problem.device), _process.spent, time.monotonic()

    def charge() -> None:  # Time that threads spend side by side counts once.
        _process.spent = max(_process.spent, spent + time.monotonic() - began)

    def give_up(reason: object) -> None:
        _process.given_up[key] = f"not tuned: {reason}; `eigh-tune --missed` can tune it"
        log.logger.info("%s: %s", describe(problem), _process.given_up[key])

    try:
        with _turn(key, budget + GRACE):
            choice = _look_up(problem, fixed=False, check=True)
            try:
                if choice.would_tune:
                    left = config.process_limit - _process.spent
                    _search(problem, min(budget, left), None if choice.borrowed else choice.plan, insist=False)
            except SearchError as error:
                give_up(error)
            charge()
    except TimeoutError:
        give_up(f"another search has held its turn for over {budget + GRACE:.0f} s")
        charge()


def _search(problem: Problem, budget: float, previous: Plan | None, insist: bool) -> Plan:
    from eigh_autotune.tuning.progress import progress_bar
    from eigh_autotune.tuning.search import search

    verb = "resuming the search for" if previous else "tuning"
    log.logger.info("%s %s, for up to %.3g s", verb, describe(problem), budget)
    with progress_bar(budget) as progress:
        plan = search(problem, budget, seeds=store.seeds(problem), previous=previous, progress=progress, insist=insist)
    if problem.device.type == "cuda":
        torch.cuda.empty_cache()  # The losers' workspaces.
    stored = _save(plan)
    _remember(stored)
    where = f"saved as {stored.path}" if stored.path else "not saved"
    log.logger.info("chose %s: %s; %s%s", plan.label, timing(plan), "cut short, " * plan.cut_short, where)
    return plan


def _save(plan: Plan) -> Stored:
    try:
        return Stored(plan, "cache", store.write(plan))
    except OSError as error:
        cache = settings.current().cache
        log.once(
            logging.WARNING,
            f"cannot write to {cache} ({error.strerror}), so plans last only as long as this process; "
            "set EIGH_AUTOTUNE_CACHE to another folder",
        )
        return Stored(plan, "memory", None)


def _remember(stored: Stored) -> None:
    """Puts a plan first in the look-up, and drops the executors that were made without it."""
    key = stored.plan.key
    _process.plans[_slot(key)] = stored
    with _process.changing:
        for call in list(_process.executors):
            if call[0].n == key.n and call[1] is None and Key.of(call[0]) == key:
                del _process.executors[call]


def _after_fork() -> None:
    """The threads that held the locks are not in the child."""
    global _process
    _process = replace(_process, changing=threading.Lock(), searching=threading.Lock())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
