"""What `explain` returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from eigh_autotune.foundation.text import printable
from eigh_autotune.plans.format import Choice, Plan, describe
from eigh_autotune.plans.store import Source
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Solver

MOST_SHOWN = 4  # Of the runners-up, and of the rejected candidates.


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a call would run, and why. Prints itself."""

    problem: Problem
    solver: Solver
    source: Source | Literal["default", "forced", "off"]
    plan: Plan | None = None
    path: Path | None = None
    borrowed: bool = False  # The plan was measured for another key.
    would_tune: bool = False  # The next call would search first, and may then run something else.
    note: str = ""
    warnings: tuple[str, ...] = ()  # About pinned folders that are of no use.

    @property
    def diagonal_shortcut(self) -> bool:
        """Its cost is fixed, and was found to be small only beside the plan's own problem."""
        if self.plan is None or not self.plan.diagonal_shortcut:
            return False
        return not self.borrowed or 4 * self.problem.input_bytes >= self.plan.problem(self.problem.device).input_bytes

    def __repr__(self) -> str:
        origin = {
            "default": "no plan; the first default that supports the problem",
            "forced": "solver=",
            "off": "no plan",
        }
        source = origin.get(self.source, self.source)
        if self.plan and self.borrowed:
            source += f", borrowed from {self.plan.batch}x{self.plan.key.n}"
        rows = [
            (
                "solver",
                Choice.of(self.solver).label_at(self.problem)
                + (", with the diagonal shortcut" * self.diagonal_shortcut),
            ),
            ("source", source),
            ("file", str(self.path or "")),
            *(evidence(self.plan) if self.plan else []),
            ("note", self.note),
            *(("warning", warning) for warning in self.warnings),
        ]
        return layout(describe(self.problem), rows)


def layout(title: str, rows: list[tuple[str, str]]) -> str:
    """The rows that have text, under their title."""
    return printable("\n".join([title, *(f"  {name:<11} {text}" for name, text in rows if text)]))


def timing(plan: Plan) -> str:
    text = f"{plan.milliseconds:g} ms at {plan.batch}x{plan.key.n}"
    if plan.baseline:
        text += f", {plan.speedup:.2f}x the speed of bare {plan.baseline.solver} ({plan.baseline.milliseconds:g} ms)"
    return text


def evidence(plan: Plan) -> list[tuple[str, str]]:
    """What the search measured, as headings and lines."""
    rejected = sorted(plan.rejected, key=lambda trial: trial.outcome == "dropped")  # The merely slow go last.
    return [
        *[("edited", "the figures below were measured with another solver or other knobs")] * plan.is_edited,
        ("time", timing(plan)),
        ("accuracy", ", ".join(f"{name} {ratio:.2g}" for name, ratio in plan.errors if ratio)),
        ("search", f"{len(plan.trials)} trials in {plan.search_seconds:.1f} s" + ", cut short" * plan.cut_short),
        *(("runner-up", f"{plan.shown(each)}: {each.milliseconds:g} ms") for each in plan.runners_up[:MOST_SHOWN]),
        *((each.outcome, f"{plan.shown(each)}: {each.reason}") for each in rejected[:MOST_SHOWN]),
    ]
