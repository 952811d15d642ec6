"""Solves a list on one process: stacks equal matrices into chunks, launches them all, and waits once."""

import cmath
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.dispatch import select
from eigh_autotune.execution.executor import Executor, is_capturing
from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.foundation.streams import forked
from eigh_autotune.interface import api, gradients, operator
from eigh_autotune.problem import Accuracy, Problem, Solution
from eigh_autotune.solvers import Solver

CHUNK_BYTES = 2**30
# A chunk up to this size leaves much of a GPU idle, so it shares the card with others. Larger ones stay on the caller's
# stream: the allocator caches memory per stream, and would keep a large workspace for each.
_SMALL_BYTES = 2**24
_SIDE_STREAMS = 4

Pair = tuple[Tensor, Tensor]


class Request(NamedTuple):
    """The options of one `eigh_many` call."""

    UPLO: str
    accuracy: Accuracy
    solver: str | Solver | None
    chunk_bytes: int

    @property
    def upper(self) -> bool:
        return self.UPLO in "Uu"

    def check(self) -> None:
        api.check_accuracy(self.accuracy)
        if self.UPLO not in api.TRIANGLES:
            raise RuntimeError(f"Expected UPLO argument to be 'L' or 'U', but got {self.UPLO}")
        if self.chunk_bytes <= 0:
            raise ValueError(f"chunk_bytes must be positive, not {self.chunk_bytes}.")


class Member(NamedTuple):
    """Matrices of shape (..., n, n), with the index in the caller's list that errors name."""

    origin: int
    a: Tensor

    @property
    def batch(self) -> int:
        return self.a.numel() // self.a.shape[-1] ** 2


class Chunk(NamedTuple):
    """Members that are solved as one batch, by their position in a list of members."""

    members: dict[int, Member]
    problem: Problem

    def stack(self) -> Tensor:
        n = self.problem.n
        parts = [member.a.reshape(-1, n, n) for member in self.members.values()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def split(self, values: Tensor, vectors: Tensor) -> dict[int, Pair]:
        """Each member's results, as views in its own shape."""
        results, start = {}, 0
        for position, member in self.members.items():
            shape, stop = member.a.shape, start + member.batch
            if len(shape) == 2:
                results[position] = values[start], vectors[start]
            else:
                results[position] = values[start:stop].view(shape[:-1]), vectors[start:stop].view(shape)
            start = stop
        return results


def gather(members: dict[int, Member], accuracy: Accuracy, chunk_bytes: int) -> list[Chunk]:
    """Groups by device, dtype and n, and cuts each group into chunks of about equal size. A member is never cut."""
    groups: dict[tuple[torch.device, torch.dtype, int], dict[int, Member]] = {}
    for position, member in members.items():
        a = member.a
        groups.setdefault((a.device, a.dtype, int(a.shape[-1])), {})[position] = member
    chunks = []
    for (device, dtype, n), group in groups.items():
        total = sum([member.batch for member in group.values()])
        most = max(1, chunk_bytes // (n * n * dtype.itemsize))
        even = -(-total // -(-total // most))
        taken: dict[int, Member] = {}
        batch = 0
        for position, member in group.items():
            if taken and (batch >= even or batch + member.batch > most):
                chunks.append(Chunk(taken, Problem(device, dtype, batch, n, True, accuracy)))
                taken, batch = {}, 0
            taken[position] = member
            batch += member.batch
        chunks.append(Chunk(taken, Problem(device, dtype, batch, n, True, accuracy)))
    return chunks


def solve(members: Sequence[Member], request: Request) -> list[Pair]:
    """The decomposition of each member, differentiable."""
    request.check()
    results: dict[int, Pair] = {}
    ours = {}
    for position, member in enumerate(members):
        if api.is_ours(member.a) and not operator.is_off():
            ours[position] = member
        else:
            results[position] = _solve_alone(member, request)
    if all([operator.is_eager(member.a) for member in ours.values()]):
        detached = {position: Member(origin, a.detach()) for position, (origin, a) in ours.items()}
        solved = _solve_overlapped(gather(detached, request.accuracy, request.chunk_bytes), request)
        results.update({position: hand_out(ours[position].a, pair) for position, pair in solved.items()})
    else:
        for chunk in gather(ours, request.accuracy, request.chunk_bytes):
            results.update(_solve_traceably(chunk, request))
    return [results[position] for position in range(len(members))]


def hand_out(a: Tensor, pair: Pair) -> Pair:
    """A part of a batch that was solved outside autograd, as results of its own, tied to `a` if it needs a gradient.

    Views share one count of changes, so autograd would take a change to one for a change to all. The parts do not
    overlap, and `data`, unlike `detach`, gives each its own count without a copy.
    """
    values, vectors = pair[0].data, pair[1].data
    return gradients.attach(a, values, vectors) if gradients.needed(a) else (values, vectors)


def _solve_alone(member: Member, request: Request) -> Pair:
    try:
        return api.eigh(member.a, request.UPLO, accuracy=request.accuracy, solver=request.solver)
    except (RuntimeError, TypeError) as error:
        pass_on(error)
        raise type(error)(f"eigh_many: tensors[{member.origin}]: {error}") from None


def _solve_traceably(chunk: Chunk, request: Request) -> dict[int, Pair]:
    try:
        views = chunk.split(*api.eigh(chunk.stack(), request.UPLO, accuracy=request.accuracy, solver=request.solver))
    except torch.linalg.LinAlgError:
        if not torch_internals.transforms_are_active():  # Under `vmap` the data cannot be read.
            require_finite(chunk.members.values(), request)
        raise
    # Autograd saves the whole batch here, so a change to one view would spoil the gradients of the others.
    return {position: (values.clone(), vectors.clone()) for position, (values, vectors) in views.items()}


def _solve_overlapped(chunks: list[Chunk], request: Request) -> dict[int, Pair]:
    if any(is_capturing(chunk.problem.device) for chunk in chunks):
        raise operator.refuse_capture()
    # Every plan comes first, so that a search times its candidates on an idle device.
    executors = [select.executor(chunk.problem, request.solver) for chunk in chunks]
    solutions = _launch(chunks, executors, request.upper)
    results = {}
    for chunk, solution in zip(chunks, solutions, strict=True):  # The host makes views while the device works.
        assert solution.vectors is not None
        results.update(chunk.split(solution.values, solution.vectors))
    for chunk, executor, solution in zip(chunks, executors, solutions, strict=True):
        if solution.info.any():
            require_finite(chunk.members.values(), request)
            values, vectors = executor.finish(chunk.stack(), request.upper, solution)
            assert vectors is not None
            results.update(chunk.split(values, vectors))
    return results


def _launch(chunks: list[Chunk], executors: list[Executor], upper: bool) -> list[Solution]:
    """A stacked copy is freed once its work is queued, so the next chunk reuses its memory and its workspace."""
    solutions = {}
    small = [
        i
        for i, chunk in enumerate(chunks)
        if chunk.problem.device.type == "cuda" and chunk.problem.input_bytes <= _SMALL_BYTES
    ]
    for device in {chunks[i].problem.device for i in small} if len(small) > 1 else ():
        main = torch.cuda.current_stream(device)
        with forked(main, _side_streams(device)) as streams:
            for i, stream in zip((i for i in small if chunks[i].problem.device == device), cycle(streams)):
                with torch.cuda.stream(stream):
                    solutions[i] = executors[i].launch(chunks[i].stack(), upper)
                for result in solutions[i]:
                    assert result is not None
                    result.record_stream(main)
    return [solutions.get(i) or executors[i].launch(chunk.stack(), upper) for i, chunk in enumerate(chunks)]


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_SIDE_STREAMS)]


def require_finite(members: Iterable[Member], request: Request) -> None:
    """Raises for the first member that is not finite, if there is one."""
    # All the sums are queued before the first wait, and a finite sum clears a whole member.
    for (origin, a), total in [(member, member.a.sum()) for member in members]:
        if not cmath.isfinite(total.item()) and not (a.triu() if request.upper else a.tril()).isfinite().all():
            raise torch.linalg.LinAlgError(
                f"eigh_many: tensors[{origin}] holds NaN or Inf in the triangle that is read."
            ) from None
