"""Runs LAPACK on the CPU with next to nothing around it.

LAPACK reads one triangle and scales by itself. So only a matrix that is not finite, or has a decoupled row, needs
conditioning, and all others go to it as they are.

A small solve takes ten microseconds, and so does each of torch's calls with the code that it pushes out of the cache.
So the matrices are told apart by NumPy, or by Python alone.
"""

import sys
from functools import lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from eigh_autotune.algebra.arrays import as_array, bytes_at
from eigh_autotune.algebra.results import Outcome, outputs, put, with_info
from eigh_autotune.execution.runners import TensorRunner
from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers.torch_eigh import Torch, at_a_time

FEW_ENTRIES, FEW_ROWS = 8192, 128  # Up to these, Python's look at each entry, and each row, is quicker than NumPy's.
# What the byte with a number's sign and the top of its exponent shows.
MAYBE_ZERO, ORDINARY, MAYBE_INFINITE = range(3)
KINDS = bytes([MAYBE_ZERO, *[ORDINARY] * 126, MAYBE_INFINITE] * 2)


class HostRunner:
    def __init__(self, solver: Torch, problem: Problem) -> None:
        self._solve, self._vectors = solver.prepared(problem), problem.vectors
        self._conditioned = TensorRunner(solver, problem)
        self._step = at_a_time(problem.input_bytes // problem.batch) * solver.threads
        n = problem.n
        self._below = sliding_window_view(np.arange(n - 1, -n, -1) > 0, n)[::-1]  # True below the diagonal.
        self._is_small = problem.batch * n * n <= FEW_ENTRIES and sys.byteorder == "little"
        self._width, self._parts = problem.dtype.to_real().itemsize, 1 + problem.dtype.is_complex
        self._solver, self._problem, self._shape = solver, problem, (problem.batch, n, n)
        self.largest = problem.batch

    def memory(self, batch: int) -> int:
        return self._conditioned.memory(min(batch, self._step))

    def __call__(self, a: Tensor, upper: bool, wait: bool, out: Solution | None = None) -> Solution:
        solution = with_info(self.solve_and_wait(a, upper))
        return solution if out is None else put(out, slice(None), solution)

    def solve_and_wait(self, a: Tensor, upper: bool) -> Outcome:
        if a.requires_grad:
            a = a.detach()
        if a.shape != self._shape and a.dim() == 3:  # A part of the batch.
            return HostRunner(self._solver, self._problem._replace(batch=len(a))).solve_and_wait(a, upper)
        if self._is_small and self._is_clearly_plain(a, upper):
            return self._solve(a, upper)
        is_plain = self._find_plain(as_array(a).swapaxes(-1, -2) if upper else as_array(a))
        if is_plain is None:
            return self._solve(a, upper)
        if is_plain.size <= self._step and not is_plain.any():
            return self._conditioned.solve_and_wait(a, upper)
        solution = outputs(a, self._vectors)
        for chosen, solve in (is_plain, self), (~is_plain, self._conditioned):
            for indices in torch.from_numpy(np.flatnonzero(chosen)).split(self._step) if chosen.any() else ():
                put(solution, indices, solve(a[indices], upper, True))
        return solution

    def _is_clearly_plain(self, a: Tensor, upper: bool) -> bool:
        if not (a.is_contiguous() and (address := a.data_ptr())):
            return False
        kinds = bytes_at(address)[self._width - 1 : a.nbytes : self._width].translate(KINDS)
        if MAYBE_INFINITE in kinds:
            return False
        reals = kinds[:: self._parts]
        if MAYBE_ZERO not in reals:
            return True
        lines = _couplings(*self._shape[:2], upper)
        return bool(lines) and all(ORDINARY in reals[row] or ORDINARY in reals[column] for row, column in lines)

    def _find_plain(self, a: np.ndarray) -> np.ndarray | None:
        """Whether each lower triangle is finite and has no decoupled row. None if that holds for all."""
        finite = np.isfinite(a)
        all_finite, first = b"\0" not in finite.tobytes("A"), a[..., 1:, 0]
        if all_finite and np.count_nonzero(first) == first.size:
            return None
        filled = np.logical_and(a, self._below)
        coupled = np.logical_or.reduce(filled | filled.swapaxes(-1, -2), -2)
        if not all_finite:
            coupled &= (finite | self._below.T).all(-2)
        return coupled.all(-1) if b"\0" in coupled.tobytes() else None


@lru_cache(maxsize=256)
def _couplings(batch: int, n: int, upper: bool) -> list[tuple[slice, slice]]:
    """For each row of a flat batch, where the triangle holds its entries off the diagonal. Nothing for many rows."""
    lines = []
    for row in range(batch * n if batch * n <= FEW_ROWS else 0):
        i, start = row % n, row * n
        top, diagonal = start - i * n + i, start + i
        before, after = slice(start, diagonal), slice(diagonal + 1, start + n)
        above, below = slice(top, diagonal, n), slice(diagonal + n, top + n * n, n)
        lines.append((after, above) if upper else (before, below))
    return lines
