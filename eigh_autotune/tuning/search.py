"""The search for one plan.

1. Time each likely solver's default. A candidate that would take the lead must pass the accuracy gate; one that is
   far behind is dropped on a part of the problem. A search that ends within this step gives a provisional plan.
2. Time the seeds. Then, for each solver still near the lead, move one knob at a time from its best setting. A search
   that ends within this step is cut short.
3. With the time left, try the long shots; enumerate the rest of a small space, or sample a large one until it stops
   improving.
4. Time the finalists again in turns, decide on the diagonal shortcut, and time the baseline if that is still to do.

The search only decides. Whatever touches the device goes through a `Bench`.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from statistics import median
from typing import Any

from optuna.storages import BaseStorage

from eigh_autotune.foundation.interruptions import pass_on, suppress
from eigh_autotune.foundation.log import logger
from eigh_autotune.measure import gate
from eigh_autotune.measure.trials import Bench, Entrant, Timing
from eigh_autotune.plans.format import FORMAT, Baseline, Choice, Key, Plan, Ratios, Trial, describe, versions
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, KernelSolver, Solver
from eigh_autotune.solvers.preference import defaults
from eigh_autotune.tuning import SearchError, TooSlowError
from eigh_autotune.tuning.progress import Progress
from eigh_autotune.tuning.space import Space

PROMISING = 2.0  # A solver's knobs are searched while its best time is within this factor of the lead.
CONTENDING = 1.25  # And several at once, if within this factor.
FINALIST, FINALISTS = 1.1, 3  # The candidates timed again: within this factor of the lead, and so many.
MARGIN = 0.02  # The least gain that unseats an incumbent, however quiet the machine.
PATIENCE = 8  # Samples in a row that bring no gain, after which a large space is left.
SHORTCUT_COST, SHORTCUT_GAIN = 1.02, 2.0  # The shortcut may cost dense input this much, if diagonal input gains this.
EARLY_BASELINE = 40  # A baseline this many times shorter than the budget is timed before knobs can use the time up.
CALLS_PER_BUDGET = 25  # The batch is cut so that the budget holds this many calls,
SHORTEST_LIMIT = 0.25  # but not to below these seconds a call.


def search(
    problem: Problem,
    budget: float,
    *,
    seeds: Iterable[Solver] = (),
    previous: Plan | None = None,
    storage: BaseStorage | None = None,
    bench: Bench | None = None,
    progress: Callable[[Progress], None] | None = None,
    insist: bool = True,
) -> Plan:
    """Searches for about `budget` seconds, or until nothing promising is left. Saves nothing.

    `seeds`     settings to try early, as from `store.seeds`
    `previous`  a plan that was cut short, whose trials are not repeated
    `storage`   where Optuna keeps the trials; those already there are not repeated either
    `bench`     what measures the candidates; an exception from it costs one trial, unless a signal handler raised it
    `insist`    go past the budget to try each own kernel's default and the first library's, and until one candidate
                has passed; without it, only the first candidate is sure to be finished

    Raises `SearchError` if no candidate passes.
    """
    return _Search(problem, budget, storage, bench or Bench(), progress, insist).run(list(seeds), previous)


class _Search:
    def __init__(
        self,
        problem: Problem,
        budget: float,
        storage: BaseStorage | None,
        bench: Bench,
        progress: Callable[[Progress], None] | None,
        insist: bool,
    ) -> None:
        self.began = time.monotonic()
        self.key = Key.of(problem)
        self.problem = problem  # As measured: `fit` may cut its batch.
        self.budget = budget
        self.storage = storage
        self.bench = bench
        self.progress = progress
        self.insist = insist
        self.trials: dict[Solver, Trial] = {}
        self.spaces: dict[type[Solver], Space] = {}
        self.costs: dict[type[Solver], float] = {}  # Seconds that each solver's last trial took, compilation included.
        self.crowded = False  # The batch was cut for lack of memory.

    def run(self, seeds: list[Solver], previous: Plan | None) -> Plan:
        starts = list(defaults(self.problem))
        incumbent = previous.build() if previous else starts[0]
        first = self.fit([incumbent, *starts], previous)
        self.resume(starts, previous)
        for solver, outcome in first.items():
            if solver not in self.trials:
                self.attempt(solver, outcome)
        likely = [solver for solver in starts if not solver.long_shot]
        for solver in self.owed(likely, resumed=previous is not None):
            self.attempt(solver)
        finished = self.work_through(self.untried(likely))
        baseline = self.baseline(self.budget / EARLY_BASELINE) if finished else None
        finished = finished and self.work_through(self.candidates(seeds, deep=False))
        if finished:
            self.work_through(self.candidates(starts, deep=True))
        winner = self.final(incumbent)

        favourite = self.trials.get(starts[0])
        if favourite and favourite.outcome in ("failed", "inaccurate"):
            logger.warning("%s, usually the fastest, was rejected: %s", favourite.solver, favourite.reason)
        # Neither a slow compiler nor a broken one may fix a slow plan for good.
        provisional = any(self.untried(likely)) or (favourite is not None and _may_mend(favourite))
        shortcut = self.wants_shortcut(winner)
        baseline = baseline or self.baseline() or (previous.baseline if previous and self.continues(previous) else None)
        return Plan.model_validate(
            self.trials[winner].model_dump()
            | {
                "format": FORMAT,
                "key": self.key,
                "diagonal_shortcut": shortcut,
                "batch": self.problem.batch,
                "baseline": baseline,
                "cut_short": provisional or self.crowded or not finished,
                "provisional": provisional,
                "search_seconds": self.elapsed + (previous.search_seconds if previous else 0),
                "created": datetime.now(UTC),
                "versions": versions(self.problem.device.type),
                "trials": list(self.trials.values()),
            }
        )

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def seconds(self, solver: Solver | None) -> float:
        return math.inf if solver is None else (self.trials[solver].milliseconds or math.inf) / 1e3

    def ranking(self) -> list[Solver]:
        return sorted((each for each, trial in self.trials.items() if trial.outcome == "timed"), key=self.seconds)

    @property
    def lead(self) -> Solver | None:
        """The fastest candidate that has passed the gate."""
        return next((solver for solver in self.ranking() if self.trials[solver].errors), None)

    def is_out_of_time(self, solver: Solver) -> bool:
        if self.lead is None:
            return not self.insist and self.elapsed > self.budget
        # A solver's first trial compiles all of its kernels and a later one few, hence the cap.
        expected = min(self.costs.get(type(solver), 0.0), self.budget / 8)
        closing = min(8 * self.seconds(self.lead) + 0.2, self.budget / 3)
        return self.elapsed + expected + closing > self.budget

    def report(self, trying: str) -> None:
        if self.progress:
            best = self.trials[self.lead] if self.lead else None
            self.progress(Progress(self.elapsed, self.budget, trying, tuple(self.trials.values()), best))

    def space(self, solver: Solver) -> Space:
        kind, problem = type(solver), self.problem
        if kind not in self.spaces:
            libraries = "-".join(versions(problem.device.type).values())
            name = f"{self.key.device.folder}/{self.key.stem}/{problem.batch}/{libraries}/{solver.name}-{kind.revision}"
            self.spaces[kind] = Space(kind, problem, name, self.storage)
        return self.spaces[kind]

    def fit(self, solvers: list[Solver], previous: Plan | None) -> dict[Solver, Timing | Exception]:
        """Settles the batch to measure at, with the first solver that runs. Returns what was learnt on the way."""
        limit = max(self.budget / CALLS_PER_BUDGET, SHORTEST_LIMIT)
        if previous and previous.is_whole:
            self.problem, limit = self.problem._replace(batch=previous.batch), math.inf
        outcomes: dict[Solver, Timing | Exception] = {}
        for solver in dict.fromkeys(solvers):
            self.report(solver.name)
            try:
                timing = self.bench.fit(self.problem, solver, limit)
                if timing.n < self.problem.n and self.insist:
                    timing = self.bench.fit(self.problem._replace(batch=1), solver, math.inf)
            except Exception as error:
                pass_on(error)
                outcomes[solver] = error.with_traceback(None)  # Its frames hold tensors.
                continue
            # The gate alone takes about ten calls.
            too_slow = timing.n < self.problem.n or (
                timing.batch == 1 and timing.seconds > max(self.budget / 10, limit)
            )
            if too_slow and not self.insist and not isinstance(solver, KernelSolver):
                raise TooSlowError(f"one matrix takes too long for a search of {self.budget:.3g} s")
            self.problem = self.problem._replace(batch=timing.batch)
            self.crowded = timing.crowded
            return outcomes | {solver: timing}
        raise SearchError(f"every solver failed on {describe(self.problem)}: {_reason(next(iter(outcomes.values())))}")

    def continues(self, previous: Plan) -> bool:
        return previous.batch == self.problem.batch and not previous.is_stale

    def resume(self, starts: list[Solver], previous: Plan | None) -> None:
        """Takes over earlier trials. A failure that only a plan remembers may have been passing, and is tried again."""
        earlier = (
            [trial for trial in previous.trials if not _may_mend(trial)]
            if previous and self.continues(previous)
            else []
        )
        for trial in [*(trial for solver in starts for trial in self.space(solver).history()), *earlier]:
            with suppress(ValueError):  # A solver or a knob that is no longer there.
                if (solver := trial.build()).supports(self.problem):
                    self.trials[solver] = trial

    def owed(self, likely: list[Solver], resumed: bool) -> list[Solver]:
        """The defaults to try even past the budget.

        A plan made ahead of time has met its chief rivals, and each resumed search gets further than the last.
        """
        untried = list(self.untried(likely))
        kernels = [solver for solver in likely if isinstance(solver, KernelSolver)]
        rivals = kernels + [solver for solver in likely if solver.library is not None][:1]
        return [
            solver for solver in untried if (self.insist and solver in rivals) or (resumed and solver is untried[0])
        ]

    def work_through(self, candidates: Iterable[Solver]) -> bool:
        """Whether there was time for all of the candidates."""
        for solver in candidates:
            if self.is_out_of_time(solver):
                return False
            self.attempt(solver)
        return True

    def untried(self, solvers: list[Solver]) -> Iterator[Solver]:
        return (solver for solver in solvers if solver not in self.trials and solver.supports(self.problem))

    def candidates(self, starts: list[Solver], deep: bool) -> Iterator[Solver]:
        """Untried settings. Each is chosen when the one before it has been measured."""
        yield from self.untried(starts)
        finished: set[type[Solver]] = set()
        while start := next((each for each in self.promising() if type(each) not in finished), None):
            try:
                yield from self.explore(start, deep)
            except Exception as error:  # The solver's own `suggest` and `supports` run here.
                pass_on(error)
                logger.warning("cannot search the knobs of %s: %s", start.name, _reason(error))
            finished.add(type(start))

    def promising(self, factor: float = PROMISING) -> list[Solver]:
        """Settings near the lead: the sound ones by speed, then inaccurate ones, whose knobs may yet mend them."""
        inaccurate = [solver for solver, trial in self.trials.items() if trial.outcome == "inaccurate"]
        return [
            each for each in (*self.ranking(), *inaccurate) if self.seconds(each) <= factor * self.seconds(self.lead)
        ]

    def explore(self, centre: Solver, deep: bool) -> Iterator[Solver]:
        """One solver's settings: those a knob away from its best, and then, if `deep`, those further off."""
        kind, space = type(centre), self.space(centre)
        whole = space.whole(centre) if deep else None
        while leader := next((each for each in self.promising() if type(each) is kind), None):
            # The centre stays put for a gain within noise, or the search would wander.
            if self.trials[centre].outcome != "timed" or self.seconds(leader) < (1 - MARGIN) * self.seconds(centre):
                centre = leader
            around = list(space.around(centre))
            further = deep and leader in self.promising(CONTENDING)
            solver = next((each for each in around + (whole or []) * further if each not in self.trials), None)
            if solver is None and further and whole is None:
                tried = [each for each in self.trials if type(each) is kind]
                if len(set(tried[tried.index(centre) + 1 :]) - set(around)) < PATIENCE:
                    solver = space.sample(set(tried))
            if solver is None:
                return
            yield solver

    def attempt(self, solver: Solver, outcome: Timing | Exception | None = None) -> None:
        """Times a candidate, unless `outcome` says how that went, and puts it through the gate if it would lead."""
        self.report(solver.name)
        began, lead = time.monotonic(), self.seconds(self.lead)
        if outcome is None:
            known = any(type(each) is type(solver) for each in self.ranking())
            try:
                outcome = self.bench.time(self.problem, solver, lead * (FINALIST if known else PROMISING))
            except Exception as error:
                pass_on(error)
                outcome = error.with_traceback(None)
        if isinstance(outcome, Exception):
            self.note(solver, outcome="failed", reason=_reason(outcome))
        elif outcome.covers(self.problem):
            self.note(solver, outcome="timed", milliseconds=1e3 * outcome.seconds)
            if outcome.seconds < (1 - MARGIN) * lead:
                self.gate(solver)
        else:
            reason = f"{1e3 * outcome.seconds:.3g} ms on a part of {outcome.batch}x{outcome.n}"
            self.note(solver, outcome="dropped", reason=reason)
        trial = self.trials[solver]
        self.space(solver).record(solver, trial)
        self.costs[type(solver)] = time.monotonic() - began
        label = trial.label_at(self.problem)
        logger.debug("%s: %s, %s", label, trial.outcome, trial.reason or f"{trial.milliseconds:g} ms")

    def note(self, solver: Solver, **fields: Any) -> None:
        self.trials[solver] = Trial.model_validate(dict(self.trials.get(solver) or Choice.of(solver)) | fields)

    def gate(self, solver: Solver) -> None:
        try:
            errors = self.bench.errors(self.problem, solver)
            if fault := gate.fault(self.problem, errors):
                self.note(solver, outcome="inaccurate", reason=fault)
            else:
                self.note(solver, errors=Ratios(**errors._asdict()))
        except Exception as error:
            pass_on(error)
            self.note(solver, outcome="failed", reason=_reason(error))

    def race(self, entrants: list[Entrant], diagonal: bool = False) -> list[list[float]] | None:
        seconds = min(self.budget / 20, 5 * len(entrants) * self.seconds(self.lead) + 0.02)
        try:
            return self.bench.race(self.problem, entrants, min(seconds, 0.01) if diagonal else seconds, diagonal)
        except Exception as error:
            pass_on(error)
            logger.debug("could not time %s again: %s", entrants[0].solver.name, _reason(error))
            return None

    def final(self, incumbent: Solver) -> Solver:
        """The winner: the incumbent if it is a finalist and none beats it by more than noise, else the fastest."""
        lead = self.lead
        if lead is None:
            reasons = "; ".join(f"{trial.label}: {trial.reason}" for trial in list(self.trials.values())[:3])
            raise SearchError(f"no candidate passed on {describe(self.problem)}: {reasons}")
        close = [each for each in self.ranking() if self.seconds(each) <= FINALIST * self.seconds(lead)]
        holder = incumbent if incumbent in close and self.trials[incumbent].errors else lead
        finalists = list(dict.fromkeys([holder, lead, *close[:FINALISTS]]))
        self.report("the finalists")
        samples = self.race([Entrant(each) for each in finalists]) if len(finalists) > 1 else None
        if samples is None:
            return lead
        for solver, times in zip(finalists, samples, strict=True):
            self.note(solver, milliseconds=1e3 * median(times))
        for solver, times in sorted(zip(finalists, samples, strict=True), key=lambda pair: median(pair[1])):
            if self.seconds(solver) < self.seconds(holder) * (1 - max(MARGIN, _noise(times, samples[0]))):
                if not self.trials[solver].errors:
                    self.gate(solver)
                if self.trials[solver].errors:
                    return solver
        return holder

    def wants_shortcut(self, solver: Solver) -> bool:
        """Whether the diagonal shortcut gains enough on diagonal input and costs dense input little enough."""
        entrants = [Entrant(solver), Entrant(solver, diagonal_shortcut=True)]
        self.report("the diagonal shortcut")
        on_diagonal = self.race(entrants, diagonal=True)
        if on_diagonal is None or min(on_diagonal[0]) < SHORTCUT_GAIN * min(on_diagonal[1]):
            return False
        # Looking and answering take longer than looking alone, and can be timed without the noise of a whole solve.
        if min(on_diagonal[1]) <= (SHORTCUT_COST - 1) * self.seconds(solver):
            return True
        on_dense = self.race(entrants)
        return on_dense is not None and median(on_dense[1]) <= SHORTCUT_COST * median(on_dense[0])

    def baseline(self, limit: float = math.inf) -> Baseline | None:
        """The fastest bare library, or None if calls of `limit` seconds in the time left cannot show which it is."""
        self.report("the baseline")
        affordable = min((self.budget - self.elapsed) / 3, limit)
        if affordable <= 0 or (self.problem.batch == 1 and affordable < self.seconds(self.lead)):  # It has no slices.
            return None
        try:
            return self.bench.baseline(self.problem, affordable)
        except Exception as error:
            pass_on(error)
            logger.debug("could not time the baseline: %s", _reason(error))
            return None


def _may_mend(trial: Trial) -> bool:
    """Whether a rejection may be the fault of the machine: any failure, and wrong results from our own kernels."""
    is_kernel = issubclass(BY_NAME.get(trial.solver, Solver), KernelSolver)
    return trial.outcome == "failed" or (trial.outcome == "inaccurate" and is_kernel)


def _noise(first: list[float], second: list[float]) -> float:
    """About two standard errors of the median ratio of paired times."""
    ratios = [one / other for one, other in zip(first, second, strict=True)]
    return 4 * median(abs(ratio - median(ratios)) for ratio in ratios) / math.sqrt(len(ratios))


def _reason(error: object) -> str:
    """One short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
