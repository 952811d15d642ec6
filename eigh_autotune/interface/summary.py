"""What `eigh-tune run` does inside each process of a program: it patches torch, and at exit says what came of that."""

import atexit
import os
import sys
from collections import Counter
from multiprocessing.util import Finalize

from eigh_autotune.interface import patching
from eigh_autotune.plans.format import describe
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import Solver

MOST_SHOWN = 20


class Summary:
    """The calls of one process. A forked child begins its own."""

    def __init__(self) -> None:
        self.has_calls = False
        self._calls: Counter[tuple[Problem, str | None]] = Counter()
        self._process = os.getpid()

    def count(self, problem: Problem, solver: Solver | None) -> None:
        if self._process != os.getpid():
            self._process, self._calls = os.getpid(), Counter()
            Finalize(None, self.print, exitpriority=0)  # A forked worker ends without `atexit`.
        self._calls[problem, None if solver is None else solver.name] += 1
        self.has_calls = True

    def print(self) -> None:
        """Once, and in one write, so that the lines of ranks do not mingle."""
        calls, self._calls = self._calls, Counter()
        if calls and self._process == os.getpid() and sys.stderr:
            sys.stderr.write(_text(calls))
            sys.stderr.flush()


def _text(calls: Counter[tuple[Problem, str | None]]) -> str:
    by_work = sorted(calls, key=lambda row: -calls[row] * row[0].input_bytes * row[0].n)
    rows = [("calls", "solved by", "shape")]
    rows += [(f"{calls[row]:,}", row[1] or "torch itself", describe(row[0])) for row in by_work[:MOST_SHOWN]]
    if rest := by_work[MOST_SHOWN:]:
        solvers = ", ".join(sorted({solver or "torch itself" for _, solver in rest}))
        rows.append((f"{sum(calls[row] for row in rest):,}", solvers, f"{len(rest)} more, with less work"))
    wide, wider = (max(len(row[column]) for row in rows) for column in (0, 1))
    who = f"rank {os.environ['RANK']}" if "RANK" in os.environ else f"process {os.getpid()}"
    lines = [f"eigh-tune: {calls.total():,} call{'s' * (calls.total() > 1)} arrived in {who}"]
    lines += [f"  {count:>{wide}}  {solver:<{wider}}  {shape}" for count, solver, shape in rows]
    if any(solver is None for _, solver in calls):
        lines.append("  torch itself runs where no solver is known to be faster; `eigh-tune --missed` looks for one.")
    return "\n".join(lines) + "\n"


def start(accuracy: Accuracy) -> Summary:
    summary = Summary()
    patching.observers.append(summary.count)
    patching.patch(accuracy=accuracy)
    atexit.register(summary.print)
    return summary
