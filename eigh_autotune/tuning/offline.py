"""Tuning ahead of time, in a way that survives.

The search runs here and every measurement in a worker, so a crash, a hang or a lack of memory costs one trial. Trials
go to an Optuna journal beside the plan-to-be, from which an interrupted search resumes. Processes that are given the
same folder share the work: each takes the next key that no other holds.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch

from eigh_autotune.foundation import settings
from eigh_autotune.measure.trials import Bench
from eigh_autotune.plans.format import Key, Plan
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.tuning import SearchError
from eigh_autotune.tuning.progress import Progress
from eigh_autotune.tuning.worker import Worker, WorkerLost

if TYPE_CHECKING:
    from optuna.storages import JournalStorage

TIMEOUT = 300.0  # Seconds for one measurement, a cold compilation included, before it counts as a hang.
POLL = 1.0  # Seconds to wait for a key that another process holds, before looking at the next.
JOURNAL = ".journal"


class Outcome(NamedTuple):
    problem: Problem
    status: Literal["tuned", "kept", "failed"]
    plan: Plan | None = None
    reason: str = ""


class RemoteBench:
    """Has the methods of `Bench`, and runs them on the one that lives in the worker."""

    def __init__(self, worker: Worker, timeout: float = TIMEOUT, kind: Callable[[], Bench] = Bench) -> None:
        self._worker, self._timeout, self._kind = worker, timeout, kind
        self._fatal: dict[str, str] = {}  # What has cost a worker is not given the next.
        self.seconds_lost = 0.0  # To hangs and restarts.

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def prepare(self, device: torch.device) -> None:
        """Starts the worker and its device, so that no measurement pays for that."""
        self._worker.call(_open, device, timeout=TIMEOUT)

    def _call(self, method: str, problem: Problem, subject: object, *arguments: Any, **keywords: Any) -> Any:
        candidate, began = repr((Key.of(problem), subject)), time.monotonic()
        if candidate in self._fatal:
            raise WorkerLost(self._fatal[candidate])
        try:
            call = (self._kind, method, (problem, subject, *arguments), keywords)
            return self._worker.call(_forward, *call, timeout=self._timeout)
        except WorkerLost as error:
            self._fatal[candidate] = str(error)
            self.prepare(problem.device)
            self.seconds_lost += time.monotonic() - began
            raise


@cache
def _the_bench(kind: Callable[[], Bench]) -> Bench:
    return kind()


def _forward(kind: Callable[[], Bench], method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return getattr(_the_bench(kind), method)(*arguments, **keywords)


def _open(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()


def tune_all(
    problems: Iterable[Problem],
    budget: Callable[[Problem], float],
    folder: Path,
    bench: RemoteBench,
    *,
    force: bool = False,
    progress: Callable[[Problem, Progress], None] | None = None,
) -> Iterator[Outcome]:
    """Gives each problem a plan in `folder`, saved before it is yielded. Raises OSError if that cannot be written.

    A finished plan that is there already is kept, unless `force` is set. One that was cut short, or has not met
    every solver, is searched further, after the keys that have none. `budget` is asked when a key's turn comes.
    """
    store, started = Store.current().writing_to(folder), datetime.now(UTC)
    queue = deque(sorted(one_per_key(problems), key=lambda problem: _saved(problem, store) is not None))
    patience = 0.0
    while queue:
        problem = queue.popleft()
        with ExitStack() as turn:
            try:
                held = turn.enter_context(store.lock(Key.of(problem), patience))
            except TimeoutError:
                queue.append(problem)
                patience = POLL
                continue
            saved = _saved(problem, store)
            # A plan that is newer than this run is another process's share of the work.
            if saved and (
                saved.created > started or not (force or saved.cut_short or saved.is_stale or saved.unmet(problem))
            ):
                outcome = Outcome(problem, "kept", saved)
            else:
                report = partial(progress, problem) if progress else None
                outcome = _tune(problem, budget(problem), store, bench, None if force else saved, report, held)
        if outcome.plan and folder != settings.current().cache:  # A folder that is to be shipped holds plans alone.
            store.beside(Key.of(problem), ".lock").unlink(missing_ok=True)
        yield outcome


def one_per_key(problems: Iterable[Problem]) -> list[Problem]:
    first: dict[Key, Problem] = {}
    for problem in problems:
        first.setdefault(Key.of(problem), problem)
    return list(first.values())


def forget_journals(folder: Path) -> None:
    for path in folder.glob(f"*/*-n*-b*{JOURNAL}"):
        path.unlink(missing_ok=True)


def _saved(problem: Problem, store: Store) -> Plan | None:
    plans = [stored.plan for stored in store.find(Key.of(problem), ("cache",))]
    return next((plan for plan in plans if plan.solver_for(problem)), None)


def _tune(
    problem: Problem,
    budget: float,
    store: Store,
    bench: RemoteBench,
    previous: Plan | None,
    progress: Callable[[Progress], None] | None,
    holds_key: bool,
) -> Outcome:
    from eigh_autotune.tuning.search import search

    journal = store.beside(Key.of(problem), JOURNAL)
    storage = _open_journal(journal) if holds_key else None  # Searches that share a journal would spoil it.
    seeds = store.seeds(problem)
    bench.prepare(problem.device)
    try:
        while True:
            began, lost_before = time.monotonic(), bench.seconds_lost
            previous = search(
                problem,
                budget,
                seeds=seeds,
                previous=previous,
                storage=storage,
                bench=cast(Bench, bench),
                progress=progress,
            )
            store.write(previous)
            lost = bench.seconds_lost - lost_before
            budget -= time.monotonic() - began - lost
            if not (lost and budget > 0):  # Time lost with a worker is given back.
                break
        outcome = Outcome(problem, "tuned", previous)
    except SearchError as error:
        outcome = Outcome(problem, "failed", reason=str(error))
    journal.unlink(missing_ok=True)  # The plan lists its trials, and failures deserve another try.
    return outcome


def _open_journal(path: Path) -> "JournalStorage":
    """The caller holds the key, so a lock on the journal or a torn line in it was left by a process that died.

    Optuna would wait on the lock, and append after the torn line, which then stops every later read.
    """
    from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock, JournalStorage

    path.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{path}.lock").unlink(missing_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        file.truncate(sum(map(len, takewhile(_is_whole, file))))
    return JournalStorage(JournalFileBackend(str(path), JournalFileOpenLock(str(path))))


def _is_whole(line: bytes) -> bool:
    try:
        return line.endswith(b"\n") and isinstance(json.loads(line), dict)
    except ValueError:
        return False
