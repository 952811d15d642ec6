"""The race that finds the fastest library routine for a batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.measure import clock
from eigh_autotune.plans.format import Record
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.preference import libraries

Routine = Callable[[Tensor], object]

STEADY = 0.1  # Seconds. One sample of a warm routine settles a comparison this long; a shorter one is repeated.
WARMING_N = 1024  # The libraries use the same method for any larger matrix.
GROWTH = 32  # The most that a slice grows in one step.


class Entrant(Record):
    """How one routine fared: timed on the whole batch, or else out of the race for the reason in `note`."""

    routine: str
    milliseconds: float | None = None
    note: str | None = None


def routines(problem: Problem) -> dict[str, Routine]:
    """The vendors' routines with their default settings: what plans' speed-ups and the benchmark's are against."""
    return {solver.name: solver.bare(problem) for solver in libraries(problem)}


def race(
    entrants: dict[str, Routine], inputs: Sequence[Tensor], limit: float = math.inf, allowance: float | None = None
) -> list[Entrant]:
    """Times each routine, unless a part of the batch already takes it longer than another takes for the whole.

    The race is called off if a part takes the first to run over `limit` seconds.
    """
    a, best, results = inputs[0], math.inf, []
    for name, run in entrants.items():
        try:
            run(a[:1, :WARMING_N, :WARMING_N].contiguous())  # Loads the library.
            if note := _loses_on_a_slice(run, a, limit if best == math.inf else best):
                results.append(Entrant(routine=name, note=note))
                if best == math.inf:
                    break
                continue
            seconds = clock.median_seconds(run, inputs, a.device, allowance)
        except Exception as error:  # cuSOLVER's errors have no narrower base.
            pass_on(error)
            results.append(Entrant(routine=name, note=f"{type(error).__name__}: {error}"))
        else:
            best = min(best, seconds)
            results.append(Entrant(routine=name, milliseconds=1e3 * seconds))
    return results


def winner(results: list[Entrant]) -> tuple[float, str]:
    """The best time in milliseconds, and whose it is."""
    timed = [(each.milliseconds, each.routine) for each in results if each.milliseconds is not None]
    if not timed:
        raise RuntimeError("no baseline: " + "; ".join(f"{each.routine}: {each.note}" for each in results))
    return min(timed)


def _loses_on_a_slice(run: Routine, a: Tensor, best: float) -> str | None:
    size = 1
    while size < len(a) and best < math.inf:
        seconds = clock.seconds(partial(run, a[:size]), a.device)
        if seconds > best and best < STEADY:
            seconds = min(seconds, clock.seconds(partial(run, a[:size]), a.device))
        if seconds > best:
            return f"{1e3 * seconds:.3g} ms for {size} of the {len(a)} matrices"
        # Aim a little past the best time, as if time were proportional to the batch.
        size = math.ceil(size * min(max(1.2 * best / seconds, 2), GROWTH))
    return None
