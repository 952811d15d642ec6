"""Runs one solver on one problem and answers for the result.

The executor cuts the batch into slices that fit in memory, hands each to a runner, reads `info`, and solves again
whatever failed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from eigh_autotune.accuracy import HOST_SIZE, parts
from eigh_autotune.algebra.results import Outcome, outputs, put
from eigh_autotune.execution import diagonal
from eigh_autotune.execution.host import HostRunner
from eigh_autotune.execution.retry import solve_safely
from eigh_autotune.execution.runners import HOST_INFO_BATCH, KernelRunner, TensorRunner
from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import KernelSolver, Solver, TensorSolver
from eigh_autotune.solvers.torch_eigh import Torch

SLICE_BYTES = 4 << 30  # Of workspace, unless one matrix needs more.


class Executor:
    """For exactly this problem, batch included. Holds no tensors, so threads and streams can share it."""

    def __init__(self, solver: Solver, problem: Problem, diagonal_shortcut: bool = False) -> None:
        self.solver = solver
        self.problem = problem
        self.diagonal_shortcut = diagonal_shortcut
        self.fallbacks = 0  # Matrices solved again so far.
        self.successor: Callable[[KernelError], Executor] = _reraise  # Takes over a call if a launch is refused.
        self.may_halve = True  # Whether a lack of memory may lead to smaller slices.
        self._runner: KernelRunner | HostRunner | TensorRunner
        if isinstance(solver, KernelSolver):
            self._runner = KernelRunner(solver, problem)
        elif type(solver) is Torch and problem.device.type == "cpu":
            self._runner = HostRunner(solver, problem)
        else:
            assert isinstance(solver, TensorSolver)
            self._runner = TensorRunner(solver, problem)
        self._slice = self._runner.largest
        while self._slice > 1 and (needed := self._runner.memory(self._slice)) > SLICE_BYTES:
            self._slice = max(self._slice * SLICE_BYTES // needed, 1)
        self._short_path: Callable[[Tensor, bool], Outcome] | None = None
        if problem.batch <= min(self._slice, HOST_INFO_BATCH):
            self._short_path = self._runner.solve_and_wait

    @property
    def is_one_slice(self) -> bool:
        return self.problem.batch <= self._slice

    def __call__(self, a: Tensor, upper: bool = False) -> tuple[Tensor, Tensor | None]:
        """Ascending values and column-major vectors of `a`, (batch, n, n) with any strides. Waits for the device."""
        try:
            if self.diagonal_shortcut and (found := diagonal.find(a, upper)):
                return self._around_diagonals(a.detach(), upper, *found)
            if self._short_path is not None:
                try:
                    values, vectors, info = self._short_path(a, upper)
                except torch.OutOfMemoryError:
                    pass  # Slices may still fit.
                else:
                    return (values, vectors) if info is None else self.finish(a, upper, Solution(values, vectors, info))
            return self.finish(a, upper, self._run(a, upper, wait=True))
        except KernelError as error:
            successor = self.successor(error)
        return successor(a, upper)

    def one(self, a: Tensor, upper: bool) -> tuple[Tensor, Tensor | None]:
        """A call for one matrix, (n, n). Optimizers make one per layer, so the short path spares them three views."""
        if self._short_path is None or self.diagonal_shortcut:
            values, vectors = self(a.unsqueeze(0), upper)
            return values.squeeze(0), vectors if vectors is None else vectors.squeeze(0)
        try:
            values, vectors, info = self._short_path(a, upper)
        except KernelError as error:
            return self.successor(error).one(a, upper)
        if info is not None:
            self.finish(a[None], upper, Solution(values[None], vectors if vectors is None else vectors[None], info))
        return values, vectors

    def launch(self, a: Tensor, upper: bool = False, out: Solution | None = None) -> Solution:
        """Queues the work and adds no wait to the solver's own. Where `info` is 0 the result is final."""
        try:
            return self._run(a, upper, wait=False, out=out)
        except KernelError as error:
            successor = self.successor(error)
        return successor.launch(a, upper, out)

    def machine_code(self) -> str:
        """Compiles and loads a `KernelSolver`'s kernels, which are the same for every slice, and gives their digest."""
        assert isinstance(self._runner, KernelRunner)
        return self._runner.launcher(_even_slice(self.problem.batch, self._slice)).digest()

    def finish(self, a: Tensor, upper: bool, solution: Solution) -> tuple[Tensor, Tensor | None]:
        """Waits for `launch`, raises for input that is not finite, and solves the failures again, in place."""
        values, vectors, info = solution
        if not info.any():
            return values, vectors
        if len(broken := torch.where(info == Info.NOT_FINITE)[0]):
            raise _error(int(broken[0]), "the input matrix contains NaN or Inf")
        (failed,) = torch.where(info)
        self.fallbacks += len(failed)
        n = self.problem.n
        for part in parts(len(failed), n):
            # A GPU gets one matrix at a time, which keeps torch away from cuSOLVER's batched routines.
            for indices in failed[part].split(1 if a.is_cuda and n > HOST_SIZE else len(failed)):
                again = solve_safely(a.detach()[indices], upper, self.problem.vectors)
                if again.info.any():
                    raise _error(int(indices[again.info.argmax().item()]), "the algorithm failed to converge")
                put(solution, indices, again)
        return values, vectors

    def _run(self, a: Tensor, upper: bool, wait: bool, out: Solution | None = None) -> Solution:
        """Solves in equal slices, and in smaller ones each time that memory runs out."""
        batch, limit, done = len(a), self._slice, 0
        while done < batch:
            size = _even_slice(batch - done, limit)
            if size < batch and out is None:
                out = outputs(a, self.problem.vectors)
            try:
                if out is None:
                    return self._runner(a, upper, wait)
                part = slice(done, done + size)
                room = Solution(out.values[part], None if out.vectors is None else out.vectors[part], out.info[part])
                self._runner(a[part], upper, wait, room)
                done += size
            except torch.OutOfMemoryError:
                if size == 1 or not self.may_halve:
                    raise
                limit = -(-size // 2)
        assert out is not None
        return out

    def _around_diagonals(self, a: Tensor, upper: bool, mask: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
        solution = diagonal.solve(a, self.problem.vectors)
        if count == len(a):
            return solution.values, solution.vectors
        # The rest are copied out and back, so take no more at a time than a slice's worth.
        step = max(SLICE_BYTES // (2 * a[0].nbytes), 1)
        for indices in torch.where(~mask)[0].split(step):
            put(solution, indices, self._run(a[indices], upper, wait=True))
        return self.finish(a, upper, solution)


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device would be recorded into a CUDA graph."""
    return device.type == "cuda" and torch_internals.is_capturing()


def _even_slice(batch: int, limit: int) -> int:
    return -(-batch // -(-batch // limit))


def _reraise(error: KernelError) -> Executor:
    raise error


def _error(element: int, cause: str) -> Exception:
    return torch.linalg.LinAlgError(f"linalg.eigh: (Batch element {element}): {cause}.")
