"""`torch.linalg.eigh`: LAPACK on the CPU, and torch's choice among cuSOLVER's routines on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.algebra import orthogonality
from eigh_autotune.algebra.results import Outcome, outputs, put, with_info
from eigh_autotune.foundation import native
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import TensorSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

# cuSOLVER's batched routine, which torch calls, takes this much workspace per matrix however small n is,
# and fails on batches not far above the largest chunk.
BATCHED_WORKSPACE = 272 << 10
LARGEST_CHUNK = 16384
UNDIVIDED = 25  # Up to this n, LAPACK does not divide and conquer.
PER_THREAD = 8192  # Entries that take several times as long as starting a thread.
HOST_BYTES = 1 << 22  # Of input that a CPU's thread takes at a time, so that copies and checks need little memory.


class Torch(TensorSolver):
    """Runs wherever torch does. On the CPU torch takes one matrix at a time, so threads help with many small ones."""

    library: ClassVar[int | None] = 2

    name: Literal["torch"] = "torch"
    chunk: int = Field(default=LARGEST_CHUNK, ge=1, le=LARGEST_CHUNK)  # The most matrices in one call.
    threads: int = Field(default=1, ge=1, le=1024)  # Calls in flight on the CPU.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        return 3

    def supports(self, problem: Problem) -> bool:
        return self.threads == 1 or problem.device.type == "cpu"

    def memory(self, problem: Problem) -> int:
        fixed = 0 if problem.device.type == "cpu" else BATCHED_WORKSPACE
        return 4 * problem.input_bytes + min(problem.batch, self.chunk) * fixed

    def acting_knobs(self, problem: Problem) -> list[str]:
        return ["chunk", "threads"] if problem.device.type == "cpu" else ["chunk"]

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        most = min(torch.get_num_threads(), problem.batch) if problem.device.type == "cpu" else 1
        counts = sorted({1, most, *(count for count in (2, 4, 8, 16, 32, 64) if count < most)})
        chunks = [LARGEST_CHUNK, *(chunk for chunk in (4096, 1024) if chunk < problem.batch)]
        return cls(
            chunk=trial.suggest_categorical("chunk", chunks), threads=trial.suggest_categorical("threads", counts)
        )

    def needs_check(self, problem: Problem) -> bool:
        """LAPACK's vectors are screened here. On a GPU, only values alone in the fast tier can go unchecked."""
        return problem.device.type != "cpu" and (problem.vectors or problem.accuracy == "full")

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        return with_info(self._in_chunks(problem.vectors, a, False))

    def prepared(self, problem: Problem) -> Callable[[Tensor, bool], Outcome]:
        """For one triangle at any scale, on the CPU. A batch of one may lack its first dimension."""
        _, dtype, batch, n, vectors, _ = problem
        if batch * n <= orthogonality.FEW_ROWS and batch <= self.chunk and not dtype.is_complex:
            return partial(_decompose, vectors, orthogonality.quick_screen(batch, n, dtype) if n > UNDIVIDED else None)
        return partial(_decompose, vectors, _screen) if batch == 1 else partial(self._in_chunks, vectors)

    def _in_chunks(self, vectors: bool, a: Tensor, upper: bool) -> Outcome:
        batch = a.shape[0]
        threads = 1 if self.threads == 1 else min(self.threads, torch.get_num_threads(), a.numel() // PER_THREAD or 1)
        size = min(self.chunk, -(-batch // threads), at_a_time(a.nbytes // batch) if a.is_cpu else batch)
        if size == batch:
            return _decompose(vectors, _screen, a, upper)
        solution, in_inference = outputs(a, vectors), torch.is_inference_mode_enabled()

        def solve(part: slice) -> None:
            torch.get_num_threads()  # Gives a new thread the caller's count, on which LAPACK's rounding depends.
            with torch.inference_mode(in_inference):
                put(solution, part, with_info(_decompose(vectors, _screen, a[part], upper)))

        in_threads(solve, [slice(start, start + size) for start in range(0, batch, size)], threads)
        return solution

    def bare(self, problem: Problem) -> Callable[[Tensor], object]:
        """On a GPU, torch fails or runs out of memory on a batch much longer than a chunk."""
        solve = native.eigh if problem.vectors else native.eigvalsh
        return lambda a: (
            [solve(each) for each in a.split(self.chunk)] if a.is_cuda and len(a) > self.chunk else solve(a)
        )


def at_a_time(matrix_bytes: int) -> int:
    return max(HOST_BYTES // matrix_bytes, 1)


def _screen(q: Tensor) -> bool:
    """A GPU's vectors are left to the result check."""
    return q.shape[-1] <= UNDIVIDED or not q.is_cpu or orthogonality.seems_orthogonal(q)


def _decompose(vectors: bool, screen: Callable[[Tensor], bool] | None, a: Tensor, upper: bool) -> Outcome:
    try:
        values, q = native.eigh(a, upper) if vectors else (native.eigvalsh(a, upper), None)
    except torch.linalg.LinAlgError:
        return _find_failures(a, upper, vectors)
    if q is None or screen is None or screen(q):
        return values, q, None
    return values, q, orthogonality.repair(q if q.dim() == 3 else q[None])


def _find_failures(a: Tensor, upper: bool, vectors: bool) -> Outcome:
    """One matrix that does not converge loses the whole call, so it is found by halving."""
    if a.dim() == 2 or len(a) == 1:
        q = a.new_zeros(a.shape).mT if vectors else None
        return a.real.new_zeros(a.shape[:-1]), q, a.new_full((1,), Info.FAILED, dtype=torch.int32)
    solution, half = outputs(a, vectors), len(a) // 2
    for part in slice(half), slice(half, None):
        put(solution, part, with_info(_decompose(vectors, _screen, a[part], upper)))
    return solution
