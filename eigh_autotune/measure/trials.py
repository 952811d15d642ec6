"""Everything that a search does on the device.

The public methods of `Bench` take and return picklable values, so a proxy can forward them to another process.
"""

import math
import time
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.accuracy import Errors
from eigh_autotune.execution.executor import Executor
from eigh_autotune.measure import baseline, clock, gate, probes
from eigh_autotune.plans.format import Baseline
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Solver

GROWTH = 4  # Each part of a problem has this many times the entries of the one before.
SMALLEST_CORNER = 16
SMALLEST_LIBRARY_CORNER = 1024  # Below this, libraries switch methods, and a smaller matrix can take longer.
SAMPLE_SECONDS, MOST_SAMPLES = 0.02, 50  # A quick solve is repeated until either is reached.
MOST_ROUNDS = 100
LONG_SECONDS = 0.1  # Beside a run this long, setting up an executor does not count.


class Timing(NamedTuple):
    """The time of one call on `batch` matrices of size `n`: the whole problem, or the part that proved too slow."""

    seconds: float
    batch: int
    n: int
    crowded: bool = False  # The batch was cut for lack of memory.

    def covers(self, problem: Problem) -> bool:
        return (self.batch, self.n) == (problem.batch, problem.n)


class Entrant(NamedTuple):
    solver: Solver
    diagonal_shortcut: bool = False


class Bench:
    """Measures candidates in this process. It holds probes, and one input on the device, for as long as it lives.

    Searches that share one save work: probes, and the times of parts, carry over to other batches of the same n.
    """

    def __init__(self) -> None:
        self._probes = lru_cache(maxsize=2)(probes.probes)
        self._input: tuple[Problem, Tensor] | None = None
        self._part_times: dict[tuple[Problem, Solver], list[float]] = {}

    @gate.isolated()
    def fit(self, problem: Problem, solver: Solver, limit: float) -> Timing:
        """Times the solver on as much of the batch as fits in memory and is sure to take under `limit` seconds.

        If even one matrix may take longer, the answer is for one matrix or a corner of it.
        """
        if problem.device.type == "cuda":
            # cuBLAS keeps its workspace for good. Taken later, that could pin a large block that the caller needs.
            with torch.cuda.device(problem.device):
                torch.cuda.current_blas_handle()
        crowded = False
        while True:
            try:
                return self.time(self._affordable(problem, solver, limit), solver, math.inf)._replace(crowded=crowded)
            except torch.OutOfMemoryError:
                if problem.batch == 1:
                    raise
            self._input, crowded = None, True
            problem = problem._replace(batch=problem.batch // 2)

    @gate.isolated()
    def time(self, problem: Problem, solver: Solver, limit: float) -> Timing:
        """The median time on dense input, fallbacks included, unless a part shows that it must exceed `limit`."""
        self._dense(problem)
        before = math.inf
        for part in _parts(problem, solver, limit):
            known = self._part_times.setdefault((part, solver), [])
            # A first run may load or compile, so it takes two to condemn.
            while not known or _bound(problem, part, min(known), before) > limit:
                if len(known) == 2:
                    return Timing(min(known), part.batch, part.n)
                known.append(clock.seconds(self._runner(part, solver), part.device))
            before = min(known)
        run = self._runner(problem, solver)
        samples = [clock.seconds(run, problem.device)]
        warm = before < math.inf and problem.device.type == "cpu"  # The parts ran, and nothing compiles.
        if warm and samples[0] > LONG_SECONDS:
            return Timing(samples[0], problem.batch, problem.n)
        samples = [clock.seconds(run, problem.device)]
        while sum(samples) < SAMPLE_SECONDS and len(samples) < MOST_SAMPLES and min(samples) < 2 * limit:
            samples.append(clock.seconds(run, problem.device))
        return Timing(median(samples), problem.batch, problem.n)

    @gate.isolated()
    def errors(self, problem: Problem, solver: Solver) -> Errors:
        """The worst figures over the probes."""
        kernels = isinstance(solver, KernelSolver)
        if kernels and gate.is_large(problem):
            return gate.kernel_errors(Executor(solver, problem))
        given = self._probes(problem.device, problem.dtype, problem.n, kernels)
        if kernels:
            return gate.kernel_errors(Executor(solver, problem), given)
        return gate.checked_errors(Executor(solver, problem._replace(batch=len(given.matrices))), given)

    @gate.isolated()
    def race(
        self, problem: Problem, entrants: list[Entrant], seconds: float, diagonal: bool = False
    ) -> list[list[float]]:
        """Each entrant's times, taken in turns for about `seconds` and at least once, on dense or diagonal input."""
        a = probes.diagonal(self._dense(problem)) if diagonal else self._dense(problem)
        runs = [partial(Executor(solver, problem, shortcut), a) for solver, shortcut in entrants]
        first = [clock.seconds(run, problem.device) for run in runs]
        # A first run warms up. Only long ones count too, and never the shortcut's answer, which loads kernels.
        counts = min(first) > LONG_SECONDS and not diagonal
        samples = [[each] if counts else [] for each in first]
        deadline = time.perf_counter() + seconds - sum(first)
        for turn in range(1, MOST_ROUNDS):
            if samples[0] and time.perf_counter() > deadline:
                break
            for place in range(turn, turn + len(runs)):
                samples[place % len(runs)].append(clock.seconds(runs[place % len(runs)], problem.device))
        return samples

    @gate.isolated()
    def baseline(self, problem: Problem, limit: float) -> Baseline | None:
        """The fastest bare library, or None if calls of `limit` seconds cannot show which it is."""
        results = baseline.race(baseline.routines(problem), [self._dense(problem)], limit, SAMPLE_SECONDS)
        if all(each.milliseconds is None for each in results):
            return None
        milliseconds, name = baseline.winner(results)
        return Baseline(solver=name, milliseconds=milliseconds)

    def _affordable(self, problem: Problem, solver: Solver, limit: float) -> Problem:
        """The first part whose successor could take over `limit`, were time proportional to work; else the whole."""
        for part, following in pairwise([*_parts(problem, solver, limit), problem]):
            self._dense(part)
            run = self._runner(part, solver)
            growth = following.batch / part.batch * (following.n / part.n) ** 3
            if all(clock.seconds(run, part.device) * growth > limit for _ in range(2)):
                return part
        return problem

    def _runner(self, problem: Problem, solver: Solver) -> Callable[[], object]:
        assert self._input is not None
        a = self._input[1][: problem.batch, : problem.n, : problem.n].contiguous()
        return partial(Executor(solver, problem), a)

    def _dense(self, problem: Problem) -> Tensor:
        if self._input is None or self._input[0] != problem:
            self._input = None  # Freed before its successor is made.
            self._input = problem, probes.dense(problem)
        return self._input[1]


def _parts(problem: Problem, solver: Solver, limit: float) -> list[Problem]:
    """Ever larger parts, up to half of the whole: corners of one large matrix, then slices of the batch."""
    # Our kernels are never slow by orders of magnitude, and other shapes could cost them a compilation.
    if isinstance(solver, KernelSolver) or limit == math.inf:
        return []
    # Sizes are powers, so that other problems have the same parts.
    smallest = SMALLEST_CORNER if solver.library is None else SMALLEST_LIBRARY_CORNER
    sizes = [smallest << power for power in range(problem.n.bit_length())]
    batches = [GROWTH**power for power in range(problem.batch.bit_length())]
    corners = [problem._replace(batch=1, n=n) for n in sizes if 2 * n**2 <= problem.n**2]
    slices = [problem._replace(batch=batch) for batch in batches if 2 * batch <= problem.batch]
    return [part for part in corners + slices if solver.supports(part)]


def _bound(whole: Problem, part: Problem, seconds: float, before: float) -> float:
    """The least that the whole can take, given the times of a part and of the part before it.

    A device solves a larger part in the same time until it is full, so a part alone proves only its own time. Once time
    has grown as the square root of the size it is taken to go on doing so, for two more steps at most.
    """
    if seconds >= math.sqrt(GROWTH) * before:
        return seconds * min(math.sqrt(whole.input_bytes / part.input_bytes), GROWTH)
    return seconds
