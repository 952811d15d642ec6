"""Everything that a search does on the device.

The public methods of `Bench` take and return picklable values, so a proxy can forward them to another process.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from eigh_autotune import accuracy
from eigh_autotune.accuracy import Errors
from eigh_autotune.execution import Executor
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Solver, TensorSolver
from eigh_autotune.tuning import probes

GROWTH = 4  # Each part of a problem has this many times the entries of the one before.
SMALLEST_N = 1024  # Below this, libraries switch methods, and a smaller matrix can take longer.
SAMPLE_SECONDS, MOST_SAMPLES = 0.02, 15  # A quick solve is repeated until either is reached.
MOST_ROUNDS = 100


class Timing(NamedTuple):
    """The time of one call on `batch` matrices of size `n`: the whole problem, or the part that proved too slow."""

    seconds: float
    batch: int
    n: int

    def covers(self, problem: Problem) -> bool:
        return (self.batch, self.n) == (problem.batch, problem.n)


class Entrant(NamedTuple):
    solver: Solver
    diagonal_shortcut: bool = False


@contextmanager
def _isolated() -> Iterator[None]:
    """Sets aside the calling thread's modes: gradients, autocast, default device, transforms and interceptors."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


class Bench:
    """Measures candidates in this process. It holds probes and one input on the device for as long as it lives.

    Searches that share one save work: probes, and the times of parts, carry over to other batches of the same n.
    """

    def __init__(self) -> None:
        self._probes = lru_cache(maxsize=2)(probes.probes)
        self._input: tuple[Problem, Tensor] | None = None
        self._part_times: dict[tuple[Problem, Solver, bool], list[float]] = {}

    @_isolated()
    def fit(self, problem: Problem, solver: Solver, limit: float) -> Timing:
        """Times the solver on as much of the batch as fits in memory and takes no more than about `limit` seconds."""
        while True:
            try:
                timing = self.time(problem, solver, limit)
                if timing.covers(problem) or timing.n < problem.n:
                    return timing
                return self.time(problem._replace(batch=timing.batch), solver, math.inf)
            except torch.OutOfMemoryError:
                if problem.batch == 1:
                    raise
            self._input = None
            problem = problem._replace(batch=problem.batch // 2)

    @_isolated()
    def time(self, problem: Problem, solver: Solver, limit: float, bare: bool = False) -> Timing:
        """The median time on dense input, fallbacks included, unless a part shows that it must exceed `limit`.

        `bare` calls a library without the executor's conditioning and checks.
        """
        self._dense(problem)
        before = math.inf
        # Our kernels are never slow by orders of magnitude, and other shapes could cost them a compilation.
        for part in [] if isinstance(solver, KernelSolver) or limit == math.inf else _parts(problem):
            if not solver.supports(part):
                continue
            known = self._part_times.setdefault((part, solver, bare), [])
            # A first run may load or compile, so it takes two to condemn.
            while not known or _bound(problem, part, min(known), before) > limit:
                if len(known) == 2:
                    return Timing(min(known), part.batch, part.n)
                known.append(_clock(self._runner(part, solver, bare), part.device))
            before = min(known)
        run = self._runner(problem, solver, bare)
        samples = [_clock(run, problem.device)]
        if bare and before < math.inf and samples[0] > 5 * SAMPLE_SECONDS:  # The parts have warmed the library up.
            return Timing(samples[0], problem.batch, problem.n)
        samples = [_clock(run, problem.device)]
        while sum(samples) < SAMPLE_SECONDS and len(samples) < MOST_SAMPLES and min(samples) < 2 * limit:
            samples.append(_clock(run, problem.device))
        return Timing(median(samples), problem.batch, problem.n)

    @_isolated()
    def errors(self, problem: Problem, solver: Solver) -> Errors:
        """The worst figures over the probes."""
        matrices, exact = self._probes(problem.device, problem.dtype, problem.n)
        if not isinstance(solver, KernelSolver):
            return accuracy.measure(matrices, *Executor(solver, problem._replace(batch=len(matrices)))(matrices), exact)
        # The batch can decide which kernels run, so the probes ride at the head of a whole one.
        executor, a, figures = Executor(solver, problem), self._dense(problem), []
        for some, truth in zip(matrices.split(problem.batch), exact.split(problem.batch), strict=True):
            head = a[: len(some)]
            saved = head.clone()
            try:
                head.copy_(some)
                values, vectors = executor(a)
            finally:
                head.copy_(saved)
            vectors = None if vectors is None else vectors[: len(some)]
            figures.append(accuracy.measure(some, values[: len(some)], vectors, truth))
        return Errors(*map(max, zip(*figures, strict=True)))

    @_isolated()
    def race(
        self, problem: Problem, entrants: list[Entrant], seconds: float, diagonal: bool = False
    ) -> list[list[float]]:
        """Each entrant's times, taken in turns for about `seconds` and at least once, on dense or diagonal input."""
        a = probes.diagonal(self._dense(problem)) if diagonal else self._dense(problem)
        runs = [partial(Executor(solver, problem, shortcut), a) for solver, shortcut in entrants]
        for run, entrant in zip(runs, entrants, strict=True):
            if entrant.diagonal_shortcut and diagonal:  # Nothing else runs here for the first time.
                run()
        samples: list[list[float]] = [[] for _ in runs]
        deadline = time.perf_counter() + seconds
        for turn in range(MOST_ROUNDS):
            for place in range(len(runs)):
                entrant_now = (place + turn) % len(runs)
                samples[entrant_now].append(_clock(runs[entrant_now], problem.device))
            if time.perf_counter() > deadline:
                break
        return samples

    def _runner(self, problem: Problem, solver: Solver, bare: bool) -> Callable[[], object]:
        assert self._input is not None
        a = self._input[1][: problem.batch, : problem.n, : problem.n].contiguous()
        if bare:
            assert isinstance(solver, TensorSolver)
            return partial(solver.solve, a, problem)
        return partial(Executor(solver, problem), a)

    def _dense(self, problem: Problem) -> Tensor:
        if self._input is None or self._input[0] != problem:
            self._input = None  # Freed before its successor is made.
            self._input = problem, probes.dense(problem)
        return self._input[1]


def gate_fault(problem: Problem, errors: Errors) -> str | None:
    """Why these figures miss the gate, or None if they pass."""
    return errors.excess(accuracy.gate(problem.n, problem.accuracy))


def _parts(problem: Problem) -> list[Problem]:
    """Ever larger parts, up to half of the whole: a corner of one large matrix, then slices of the batch."""
    corners = [problem._replace(batch=1, n=problem.n >> halvings) for halvings in (3, 2, 1)]
    slices = [problem._replace(batch=GROWTH**power) for power in range(problem.batch.bit_length())]
    return [part for part in corners if part.n >= SMALLEST_N] + [
        part for part in slices if 2 * part.batch <= problem.batch
    ]


def _bound(whole: Problem, part: Problem, seconds: float, before: float) -> float:
    """The least that the whole can take, given the times of a part and of the part before it.

    A GPU solves a larger part in the same time until it is full, so a part alone proves only its own time. Once time
    has grown as the square root of the size it is taken to go on doing so, for two more steps at most.
    """
    if whole.device.type == "cuda" and seconds >= math.sqrt(GROWTH) * before:
        return seconds * min(math.sqrt(whole.input_bytes / part.input_bytes), GROWTH)
    return seconds


def _clock(run: Callable[[], object], device: torch.device) -> float:
    """Wall time from an idle stream to a finished result."""
    wait = torch.cuda.current_stream(device).synchronize if device.type == "cuda" else int
    wait()
    began = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - began
