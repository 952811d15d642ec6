"""Solves a list on one process: launches all its chunks, and waits once."""

import cmath
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.dispatch import select
from eigh_autotune.execution.executor import Executor, is_capturing
from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.foundation.streams import forked
from eigh_autotune.foundation.torch_internals import is_differentiated
from eigh_autotune.interface import api, gradients, operator
from eigh_autotune.interface.lists.chunks import SMALL_BYTES, Chunk, Member, Members, Pair, gather
from eigh_autotune.problem import Accuracy, Problem, Solution
from eigh_autotune.solvers import Solver

_SIDE_STREAMS = 4

Entry = tuple[int, Tensor]  # With the index in the caller's list that errors name.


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


def solve(entries: Sequence[Entry], request: Request) -> list[Pair]:
    """The decomposition of each entry, differentiable."""
    request.check()
    results: dict[int, Pair] = {}
    ours, is_off = {}, operator.is_off()
    for position, (origin, a) in enumerate(entries):
        if not is_off and api.is_ours(a):
            ours[position] = Member.of(origin, a)
        else:
            results[position] = _solve_alone(origin, a, request)
    if torch_internals.is_eager(*[member.a for member in ours.values()]):
        tracked = {position: member.a for position, member in ours.items() if is_differentiated(member.a)}
        ours.update({position: ours[position]._replace(a=a.detach()) for position, a in tracked.items()})
        results.update(_solve_overlapped(ours, request, may_pad=request.solver is None))
        results.update({position: gradients.attach(a, *results[position]) for position, a in tracked.items()})
    else:
        for chunk in gather(ours, request.accuracy, request.chunk_bytes, None):
            results.update(_solve_traceably(chunk, request))
    return [results[position] for position in range(len(entries))]


def set_apart(pair: Pair) -> Pair:
    """A part of a batch that was solved outside autograd, as results of its own.

    Views share one count of changes, so autograd would take a change to one for a change to all. The parts do not
    overlap, and `data`, unlike `detach`, gives each its own count without a copy.
    """
    return pair[0].data, pair[1].data


def _solve_alone(origin: int, a: Tensor, request: Request) -> Pair:
    try:
        return api.eigh(a, request.UPLO, accuracy=request.accuracy, solver=request.solver)
    except (RuntimeError, TypeError) as error:
        pass_on(error)
        raise type(error)(f"eigh_many: tensors[{origin}]: {error}") from None


def _solve_traceably(chunk: Chunk, request: Request) -> dict[int, Pair]:
    try:
        views = chunk.split(*api.eigh(chunk.stack(), request.UPLO, accuracy=request.accuracy, solver=request.solver))
    except torch.linalg.LinAlgError:
        if not torch_internals.transforms_are_active():  # Under `vmap` the data cannot be read.
            require_finite(chunk.members.values(), request)
        raise
    # Autograd saves the whole batch here, so a change to one view would spoil the gradients of the others.
    return {position: (values.clone(), vectors.clone()) for position, (values, vectors) in views.items()}


def _solve_overlapped(members: Members, request: Request, may_pad: bool) -> dict[int, Pair]:
    gathered = gather(members, request.accuracy, request.chunk_bytes, select.has_kernel if may_pad else None)
    if any(is_capturing(chunk.problem.device) for chunk in gathered):
        raise operator.refuse_capture()
    chunks, executors, results = [], [], {}
    unpadded: Members = {}  # What is to be solved one size at a time after all.
    for chunk in gathered:  # Every plan comes first, so that a search times its candidates on an idle device.
        executor = _kernel_for(chunk.problem) if chunk.orders else select.executor(chunk.problem, request.solver)
        if executor is None:
            unpadded |= chunk.members
        else:
            executors.append(executor)
            chunks.append(chunk)

    # Views that autograd never hears of are results of their own, as `set_apart` makes them, and quicker to make.
    with torch_internals.below_autograd():
        solutions = _launch(chunks, executors, request.upper)
        for chunk, solution in zip(chunks, solutions, strict=True):  # The host makes them while the device works.
            assert solution.vectors is not None
            results.update(chunk.split(solution.values, solution.vectors))
    for chunk, executor, solution in zip(chunks, executors, solutions, strict=True):
        if solution.info.any():
            require_finite(chunk.members.values(), request)
            if chunk.orders:
                unpadded |= chunk.members
            else:
                executor.finish(chunk.stack(), request.upper, solution)  # In place.
    return results | _solve_overlapped(unpadded, request, may_pad=False) if unpadded else results


def _kernel_for(padded: Problem) -> Executor | None:
    """A library's check would allow a small matrix the errors of the padded order, so only kernels take padding."""
    try:
        executor = select.executor(padded, None)
    except select.MissingPlanError:
        return None
    if not executor.solver.capturable:
        executor = select.executor(padded, None, False, True)
    return executor if executor.solver.capturable else None


def _launch(chunks: list[Chunk], executors: list[Executor], upper: bool) -> list[Solution]:
    """A stacked copy is freed once its work is queued, so the next chunk reuses its memory and its workspace.

    Small chunks share the card. Larger ones stay on the caller's stream: the allocator caches memory per stream, and
    would keep a large workspace for each.
    """
    solutions = {}
    queue = sorted(range(len(chunks)), key=lambda i: -chunks[i].problem.input_bytes)  # To get the device busy soon.
    small = [
        i for i in queue if chunks[i].problem.device.type == "cuda" and chunks[i].problem.input_bytes <= SMALL_BYTES
    ]
    with ExitStack() as joins:
        mains = {chunks[i].problem.device: torch.cuda.current_stream(chunks[i].problem.device) for i in small}
        sides = {
            device: cycle(joins.enter_context(forked(main, _side_streams(device))))
            for device, main in (mains.items() if len(chunks) > 1 else ())
        }
        for i in queue:
            device = chunks[i].problem.device
            if device in sides and i in small:
                with torch.cuda.stream(next(sides[device])):
                    solutions[i] = chunks[i].solved(partial(executors[i].launch, upper=upper))
                for result in solutions[i]:
                    assert result is not None
                    result.record_stream(mains[device])
            else:
                solutions[i] = chunks[i].solved(partial(executors[i].launch, upper=upper))
    return [solutions[i] for i in range(len(chunks))]


@cache
def _side_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(_SIDE_STREAMS)]


def require_finite(members: Iterable[Member], request: Request) -> None:
    """Raises for the first member that is not finite, if there is one."""
    # All the sums are queued before the first wait, and a finite sum clears a whole member.
    for (origin, a, *_), total in [(member, member.a.sum()) for member in members]:
        if not cmath.isfinite(total.item()) and not (a.triu() if request.upper else a.tril()).isfinite().all():
            raise torch.linalg.LinAlgError(
                f"eigh_many: tensors[{origin}] holds NaN or Inf in the triangle that is read."
            ) from None
