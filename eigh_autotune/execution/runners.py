"""Runs a solver on one slice of a batch. There is a runner for each kind of solver, and `host.py` for LAPACK."""

import threading
from functools import lru_cache, partial
from time import perf_counter

import torch
from torch import Tensor

from eigh_autotune.accuracy import gate
from eigh_autotune.algebra.results import Outcome, outputs, put
from eigh_autotune.execution import checking
from eigh_autotune.execution.prepare import Conditioned
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import KernelSolver, TensorSolver

HOST_INFO_BATCH = 32768  # Up to this batch, kernels write `info` straight to the host.
WATCH_SECONDS = 1e-3  # Watching holds the GIL, so a longer wait is left to the stream.


class TensorRunner:
    """Conditions the input, solves it, checks the result and undoes the conditioning."""

    def __init__(self, solver: TensorSolver, problem: Problem) -> None:
        self._solver = solver
        self._vectors = problem.vectors
        self._limits = gate(problem.n, problem.accuracy, problem.device) if solver.needs_check(problem) else None
        # Values can only be checked through their vectors.
        self._problem = problem._replace(vectors=problem.vectors or self._limits is not None)
        # The check of double precision needs scaled entries.
        self._as_they_are = solver.scales_itself and self._limits is not None and torch.finfo(problem.dtype).bits == 32
        self.largest = problem.batch

    def memory(self, batch: int) -> int:
        problem = self._problem._replace(batch=batch)
        return self._solver.memory(problem) + 4 * problem.input_bytes

    def __call__(self, a: Tensor, upper: bool, wait: bool, out: Solution | None = None) -> Solution:
        solution = self._solve(a, upper, wait or a.is_cpu)[0]
        return solution if out is None else put(out, slice(None), solution)

    def solve_and_wait(self, a: Tensor, upper: bool) -> Outcome:
        if a.dim() == 2:
            values, vectors, info = self.solve_and_wait(a[None], upper)
            return values[0], None if vectors is None else vectors[0], info
        solution, is_known_right = self._solve(a, upper, True)
        return (solution.values, solution.vectors, None) if is_known_right else solution

    def _solve(self, a: Tensor, upper: bool, wait: bool) -> tuple[Solution, bool]:
        """With whether it is known already that `info` has nothing to say."""
        conditioned = Conditioned(a.detach().resolve_conj(), upper, wait, self._as_they_are)
        solved = self._solver.solve(conditioned.matrices, self._problem._replace(batch=a.shape[0]))
        values, vectors, info = conditioned.unpark(solved)
        del solved
        passed, is_known_right = None, False
        if self._limits is not None and vectors is not None:
            values, passed = checking.review(conditioned, Solution(values, vectors, info), self._limits, wait)
            is_known_right = passed is None and conditioned.is_ordinary
        if passed is not None:
            info = info.masked_fill(~passed, Info.FAILED)
        solution = conditioned.restore(Solution(values, vectors if self._vectors else None, info), passed is None)
        return solution, is_known_right


class _HostInfo(threading.local):
    """Pinned memory that the kernels write and the host watches, which saves a copy and a wait."""

    tensor: Tensor | None = None

    def allocate(self) -> Tensor:
        self.tensor = torch.zeros(HOST_INFO_BATCH, dtype=torch.int32, device="cpu", pin_memory=True)
        self.bytes = self.tensor.numpy().data.cast("B")
        return self.tensor


_host_info = _HostInfo()


class KernelRunner:
    """Allocates the outputs and queues the solver's launcher; the kernels do the rest."""

    def __init__(self, solver: KernelSolver, problem: Problem) -> None:
        self._solver = solver
        self._problem = problem
        self._real = problem.dtype.to_real()
        self.largest = min(problem.batch, solver.largest_batch(problem))
        self.launcher = lru_cache(maxsize=8)(partial(solver.launcher, problem))  # For a slice of some size.
        self._all_solved = bytes(4 * min(problem.batch, HOST_INFO_BATCH))
        self._all_pending = b"\xff" * len(self._all_solved)

    def memory(self, batch: int) -> int:
        return self._solver.memory(self._problem, batch)

    def __call__(self, a: Tensor, upper: bool, wait: bool, out: Solution | None = None) -> Solution:
        if out is None:
            out = outputs(a, self._problem.vectors)
        self.launcher(len(a))(*_row_major(a, upper), *out)
        return out

    def solve_and_wait(self, a: Tensor, upper: bool) -> Outcome:
        """The short path for a whole, small batch, where every torch call counts.

        It waits only until `info` is known. Like any torch result, the outputs may still be in the stream's queue.
        """
        device, dtype, batch, n, wants_vectors, _ = self._problem
        info = _host_info.tensor
        if info is None:
            info = _host_info.allocate()
        watched = _host_info.bytes[: 4 * batch]
        watched[:] = self._all_pending
        launcher = self.launcher(batch)
        skip = 3 - a.dim()
        values = launcher.empty((batch, n)[skip:], (n, 1)[skip:], self._real)
        vectors = launcher.empty((batch, n, n)[skip:], (n * n, 1, n)[skip:], dtype) if wants_vectors else None
        solved = False
        try:
            launcher(*_row_major(a, upper), values, vectors, info)
            deadline = perf_counter() + WATCH_SECONDS
            while not solved and perf_counter() < deadline:
                solved = watched.tobytes() == self._all_solved
        finally:
            if not solved:  # After an interrupt too: a late write must not pass for the next call's.
                torch.cuda.current_stream(device).synchronize()
        if solved or watched.tobytes() == self._all_solved:
            return values, vectors, None
        return values, vectors, info[:batch].to(device)


def _row_major(a: Tensor, upper: bool) -> tuple[Tensor, int]:
    """The adjoint is the same matrix with the other triangle read. That spares most column-major ones a copy."""
    if a.is_neg():
        a = a.resolve_neg()
    if a.is_contiguous() and not a.is_conj():
        return a, int(upper)
    adjoint = a.mH
    if adjoint.is_contiguous() and not adjoint.is_conj():
        return adjoint, 1 - upper
    return a.contiguous().resolve_conj(), int(upper)
