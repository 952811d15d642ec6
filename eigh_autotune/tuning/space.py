"""One solver's knobs as a space to search, with the Optuna study that records the search."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy.random  # noqa: F401  The sampler would import it later, outside `imports.load`.
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import FixedTrial, TrialState

from eigh_autotune.foundation.interruptions import pass_on, suppress
from eigh_autotune.plans.format import Trial
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Solver

PREFIX = "eigh_autotune/"  # Of our studies' names.
SMALL_SPACE = 12  # Settings. Up to this many are enumerated; more are sampled.
FEW_VALUES = 5  # A numeric knob with more is moved one step at a time.
MOST_REPEATS = 12  # Draws that give nothing new, after which the sampler has converged.

# Optuna announces each study. The application may use Optuna too, so only the lines about our studies are dropped.
for _name in ("optuna.storages._in_memory", "optuna.storages.journal._storage", "optuna.study.study"):
    logging.getLogger(_name).addFilter(lambda record: PREFIX not in record.getMessage())


class _Replay(FixedTrial):
    """Answers a solver's `suggest` with given knobs, and notes which were asked for and from what."""

    def __init__(self, knobs: dict[str, Any]) -> None:
        super().__init__({})
        self.knobs = knobs
        self.asked: dict[str, BaseDistribution] = {}

    def suggest_categorical(self, name: str, choices: Any) -> Any:
        self.asked[name] = CategoricalDistribution(choices)
        return self.knobs[name] if self.knobs.get(name, self) in choices else choices[0]

    def suggest_int(self, name: str, low: int, high: int, *, step: int = 1, log: bool = False) -> int:
        self.asked[name] = IntDistribution(low, high, log, step)
        return low + (min(max(self.knobs.get(name, low), low), high) - low) // step * step

    def suggest_float(
        self, name: str, low: float, high: float, *, step: float | None = None, log: bool = False
    ) -> float:
        self.asked[name] = FloatDistribution(low, high, log, step)
        value = self.knobs.get(name)
        return low if value is None else min(max(value, low), high)


class Space:
    """Proposes one solver's candidates for one problem, and keeps their outcomes."""

    def __init__(self, kind: type[Solver], problem: Problem, name: str, storage: BaseStorage | None) -> None:
        self._kind, self._problem = kind, problem
        self._study = optuna.create_study(
            study_name=PREFIX + name,
            storage=storage,
            load_if_exists=True,
            sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4),
        )
        self._asked: dict[Solver, optuna.Trial] = {}

    def history(self) -> list[Trial]:
        """The outcomes in the storage, from earlier runs too."""
        records = (trial.user_attrs.get("trial") for trial in self._study.get_trials(deepcopy=False))
        return [Trial.model_validate(record) for record in records if record]

    def record(self, solver: Solver, outcome: Trial) -> None:
        value = outcome.milliseconds if outcome.outcome == "timed" else None
        state = TrialState.PRUNED if value is None else TrialState.COMPLETE
        attributes = {"trial": outcome.model_dump(mode="json")}
        if asked := self._asked.pop(solver, None):
            asked.set_user_attr("trial", attributes["trial"])
            self._study.tell(asked, value, state)
            return
        knobs = solver.model_dump()
        ranges: dict[str, BaseDistribution] = {}
        with suppress(Exception):  # A fault in `suggest` is reported when the knobs are searched.
            drawn, asked_for = self._draw(knobs)
            if drawn == solver:  # A default or a seed outside the space teaches the sampler nothing.
                ranges = asked_for
        finished = optuna.create_trial(
            state=state,
            value=value,
            params={name: knobs[name] for name in ranges if name in knobs},
            distributions={name: ranges[name] for name in ranges if name in knobs},
            user_attrs=attributes,
        )
        self._study.add_trial(finished)

    def around(self, centre: Solver) -> Iterator[Solver]:
        """The settings that differ from `centre` in one knob: each knob's nearest values first."""
        knobs = centre.model_dump()
        ranges = self._draw(knobs)[1]
        moves = [
            (rank, {name: value})
            for name, distribution in ranges.items()
            for rank, value in enumerate(_other_values(distribution, knobs.get(name)))
        ]
        for _, move in sorted(moves, key=lambda ranked: ranked[0]):
            solver = self._draw(knobs | move)[0]
            if solver and solver.supports(self._problem):
                yield solver

    def whole(self, start: Solver) -> list[Solver] | None:
        """Every setting, or None if there are too many to enumerate."""
        found = [start]
        for solver in found:
            found += [each for each in dict.fromkeys(islice(self.around(solver), 2 * SMALL_SPACE)) if each not in found]
            if len(found) > SMALL_SPACE + 1:
                return None
        return found

    def sample(self, tried: set[Solver]) -> Solver | None:
        """The sampler's next new setting, or None if it has no more to offer."""
        for _ in range(MOST_REPEATS):
            trial = self._study.ask()
            with suppress(ValueError):  # Knobs that the solver refuses in combination.
                solver = self._kind.suggest(trial, self._problem)
                if solver not in tried and solver.supports(self._problem):
                    self._asked[solver] = trial
                    return solver
            self._study.tell(trial, state=TrialState.PRUNED)
        return None

    def _draw(self, knobs: dict[str, Any]) -> tuple[Solver | None, dict[str, BaseDistribution]]:
        """The setting of the space that is nearest to these knobs, and the ranges that it was drawn from."""
        replay = _Replay(knobs)
        try:
            return self._kind.suggest(replay, self._problem), replay.asked
        except ValueError as error:
            pass_on(error)
            return None, replay.asked


def _other_values(distribution: BaseDistribution, value: Any) -> list[Any]:
    """The values worth trying in place of `value`, nearest first."""
    if isinstance(distribution, CategoricalDistribution):
        choices = list(distribution.choices)
        here = choices.index(value) if value in choices else 0
        return [each for each in sorted(choices, key=lambda each: abs(choices.index(each) - here)) if each != value]
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    value = low if value is None else min(max(value, low), high)
    values: list[Any]
    if step and (high - low) / step < FEW_VALUES:
        values = [low + step * place for place in range(round((high - low) / step) + 1)]
    elif distribution.log:
        factor = max((high / low) ** (1 / FEW_VALUES), 2)
        values = [type(low)(value / factor), type(low)(value * factor)]
    else:
        stride = (high - low) / FEW_VALUES if step is None else step * max(round((high - low) / step / FEW_VALUES), 1)
        values = [value - stride, value + stride]
    return sorted({min(max(each, low), high) for each in values} - {value}, key=lambda each: (abs(each - value), each))
