"""`torch.linalg.eigh`: LAPACK on the CPU, and torch's choice among cuSOLVER's routines on a GPU."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.accuracy import gate, widen
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers.base import TensorSolver
from eigh_autotune.solvers.results import orthogonality_loss, sort_pairs

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

# cuSOLVER's batched routine, which torch calls, takes this much workspace per matrix however small n is,
# and fails on batches not far above the largest chunk.
BATCHED_WORKSPACE = 272 << 10
LARGEST_CHUNK = 16384
UNDIVIDED = 25  # Up to this n, LAPACK does not divide and conquer.

# Bound on import, so that they stay torch's own under `patch()`.
torch_eigh, torch_eigvalsh = torch.linalg.eigh, torch.linalg.eigvalsh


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
        """`solve` makes LAPACK sound. On a GPU, only values alone in the fast tier can go unchecked."""
        return problem.device.type != "cpu" and (problem.vectors or problem.accuracy == "full")

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        drifts = a.is_cpu and problem.accuracy == "full" and _values_drift(problem)
        # A wider dtype absorbs the drift. Double precision has none, and needs the vectors instead.
        if drifts and torch.finfo(a.dtype).bits == 32:
            values, vectors, info = self._in_chunks(widen(a), problem.vectors)
            return Solution(values.float(), None if vectors is None else vectors.to(a.dtype), info)
        solution = self._in_chunks(a, problem.vectors or drifts)
        if a.is_cpu and problem.vectors and problem.n > UNDIVIDED:
            solution = _orthogonalised(solution)
        if drifts and problem.n <= 2 * UNDIVIDED:
            solution = _with_rayleigh_quotients(a, solution)
        return solution if problem.vectors else solution._replace(vectors=None)

    def bare(self, problem: Problem) -> Callable[[Tensor], object]:
        """On a GPU, torch fails or runs out of memory on a batch much longer than a chunk."""
        solve = torch_eigh if problem.vectors else torch_eigvalsh
        return lambda a: (
            [solve(each) for each in a.split(self.chunk)] if a.is_cuda and len(a) > self.chunk else solve(a)
        )

    def _in_chunks(self, a: Tensor, vectors: bool) -> Solution:
        threads = min(self.threads, torch.get_num_threads())
        size = min(self.chunk, -(-len(a) // threads))
        if size == len(a):
            return _solve(a, vectors)

        def solve(part: Tensor) -> Solution:
            torch.get_num_threads()  # Gives a new thread the caller's count, on which LAPACK's rounding depends.
            return _solve(part, vectors)

        return _join(in_threads(solve, a.split(size), threads))


def _solve(a: Tensor, vectors: bool) -> Solution:
    """Calls the operator, since `patch()` may have replaced `torch.linalg.eigh` with this package's."""
    info = a.new_zeros(len(a), dtype=torch.int32)
    try:
        values, columns = torch.ops.aten.linalg_eigh(a) if vectors else (torch.ops.aten.linalg_eigvalsh(a), None)
    except torch.linalg.LinAlgError:
        if len(a) > 1:  # One failure loses the whole call: find it by halving.
            return _join([_solve(half, vectors) for half in a.chunk(2)])
        values, columns = torch.zeros_like(a[:, 0].real), torch.zeros_like(a) if vectors else None
        info.fill_(Info.FAILED)
    return Solution(values, columns, info)


def _values_drift(problem: Problem) -> bool:
    """Whether LAPACK's values can reach the promised limit.

    Its iteration piles up errors in proportion to the rows that it works on. With vectors those are `UNDIVIDED` at
    most, which the limit for twice that size outgrows. Without vectors they are all the rows.
    """
    return problem.n > 3 and (problem.n <= 2 * UNDIVIDED or not problem.vectors)


def _with_rayleigh_quotients(a: Tensor, solution: Solution) -> Solution:
    values, q, info = solution
    assert q is not None
    residual = (q.mT @ a.mT).addcmul_(q.mT, values[:, :, None], value=-1)  # By rows, as LAPACK leaves the vectors.
    return Solution(*sort_pairs(values + torch.linalg.vecdot(q.mT, residual).real, q), info)


def _orthogonalised(solution: Solution) -> Solution:
    """On graded sparse matrices, MKL's divide and conquer now and then loses two digits of orthogonality.

    The residuals stay small, so a Newton step towards the nearest orthogonal matrix repairs that and harms nothing.
    """
    _, q, info = solution
    assert q is not None
    n = q.shape[-1]
    limit = gate(n, "full").orthogonality * n * torch.finfo(q.dtype).eps
    losses = orthogonality_loss(q)
    if not losses.max().item() <= limit:
        (bad,) = torch.where(~(losses <= limit))
        skewed = widen(q[bad])
        q[bad] = (1.5 * skewed - 0.5 * skewed @ (skewed.mH @ skewed)).to(q.dtype)
        info[bad[~(orthogonality_loss(q[bad]) <= limit)]] = Info.FAILED
    return solution


def _join(pieces: list[Solution]) -> Solution:
    rows = [piece.vectors.mT for piece in pieces if piece.vectors is not None]
    return Solution(
        torch.cat([piece.values for piece in pieces]),
        torch.cat(rows).mT if rows else None,
        torch.cat([piece.info for piece in pieces]),
    )
