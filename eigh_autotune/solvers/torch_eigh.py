"""`torch.linalg.eigh`: LAPACK on the CPU, and torch's choice among cuSOLVER's routines on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import TensorSolver

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

# cuSOLVER's batched routine, which torch calls, takes this much workspace per matrix however small n is,
# and fails on batches not far above the largest chunk.
BATCHED_WORKSPACE = 272 << 10
LARGEST_CHUNK = 16384


class Torch(TensorSolver):
    """Runs wherever torch does. On the CPU torch takes one matrix at a time, so threads help with many small ones."""

    name: Literal["torch"] = "torch"
    chunk: int = Field(default=LARGEST_CHUNK, ge=1, le=LARGEST_CHUNK)  # The most matrices in one call.
    threads: int = Field(default=1, ge=1, le=1024)  # Calls in flight on the CPU.

    def supports(self, problem: Problem) -> bool:
        return self.threads == 1 or problem.device.type == "cpu"

    def memory(self, problem: Problem) -> int:
        if problem.device.type == "cpu":
            return 2 * problem.input_bytes
        return 4 * problem.input_bytes + min(problem.batch, self.chunk) * BATCHED_WORKSPACE

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        most = min(torch.get_num_threads(), problem.batch) if problem.device.type == "cpu" else 1
        counts = sorted({1, most, *(count for count in (2, 4, 8, 16, 32, 64) if count < most)})
        chunks = [LARGEST_CHUNK, *(chunk for chunk in (4096, 1024) if chunk < problem.batch)]
        return cls(
            chunk=trial.suggest_categorical("chunk", chunks), threads=trial.suggest_categorical("threads", counts)
        )

    def needs_check(self, problem: Problem) -> bool:
        return problem.device.type != "cpu"

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        threads = min(self.threads, torch.get_num_threads())
        size = min(self.chunk, -(-problem.batch // threads))
        if size == problem.batch:
            return _solve(a, problem.vectors)
        if threads == 1:
            return _join([_solve(part, problem.vectors) for part in a.split(size)])
        with ThreadPoolExecutor(threads) as pool:  # A pool that outlived the call would hang in a forked child.
            return _join(list(pool.map(lambda part: _solve(part, problem.vectors), a.split(size))))


def _solve(a: Tensor, vectors: bool) -> Solution:
    """Calls the operator, since `patch()` may have replaced `torch.linalg.eigh` with this package's."""
    info = a.new_zeros(len(a), dtype=torch.int32)
    try:
        values, columns = torch.ops.aten._linalg_eigh.default(a, "L", vectors)
    except torch.linalg.LinAlgError:
        if len(a) > 1:  # One failure loses the whole call: find it by halving.
            return _join([_solve(half, vectors) for half in a.chunk(2)])
        values, columns = torch.zeros_like(a[:, 0].real), torch.zeros_like(a)
        info.fill_(Info.FAILED)
    return Solution(values, columns if vectors else None, info)


def _join(pieces: list[Solution]) -> Solution:
    rows = [piece.vectors.mT for piece in pieces if piece.vectors is not None]
    return Solution(
        torch.cat([piece.values for piece in pieces]),
        torch.cat(rows).mT if rows else None,
        torch.cat([piece.info for piece in pieces]),
    )
