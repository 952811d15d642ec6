"""The accuracy gate: a solver's worst figures on the probes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from eigh_autotune import accuracy
from eigh_autotune.accuracy import Errors
from eigh_autotune.algebra.results import outputs
from eigh_autotune.execution.executor import Executor
from eigh_autotune.foundation import torch_internals
from eigh_autotune.measure import large_probes
from eigh_autotune.measure.probes import PROOF_ELEMENTS, Probes, probes, workplace
from eigh_autotune.problem import Info, Problem, Solution

JUDGED_ELEMENTS = 1 << 20  # At a time, so that the gate needs little memory.
# Kernels get up to this many entries and matrices at once: enough for programs and teams to take several in turn.
CROWD_ELEMENTS, CROWD = 1 << 26, 1 << 16


@contextmanager
def isolated() -> Iterator[None]:
    """Sets aside the calling thread's modes: gradients, autocast, default device, transforms and interceptors."""
    with (
        torch_internals.without_function_modes(),
        torch_internals.without_transforms(),
        torch_internals.without_autocast(),
        torch_internals.without_dispatch_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


with isolated():  # torch imports modules the first time, which must happen within `imports.load`.
    pass


def fault(problem: Problem, errors: Errors) -> str | None:
    """Why these figures miss the gate, or None if they pass."""
    return errors.excess(accuracy.gate(problem.n, problem.accuracy, problem.device))


def checked_errors(executor: Executor, given: Probes) -> Errors:
    """Of a `TensorSolver`, with its check and its second solves. The executor's batch is the number of probes."""
    values, vectors = executor(given.matrices.to(executor.problem.device))
    return Errors.worst(_judge(given, values, vectors, torch.arange(len(values))))


@isolated()
def kernel_errors(executor: Executor, given: Probes | None = None) -> Errors:
    """Of the very kernels that the executor runs, unaided. Less memory means fewer copies of each probe."""
    if is_large(executor.problem):
        return Errors.worst(_judge_large(executor))
    given = given or probes_for_proof(executor.problem)
    with one_host_thread():
        return _in_the_room_there_is(executor, given, max(min(CROWD_ELEMENTS // executor.problem.n**2, CROWD), 1))


def is_large(problem: Problem) -> bool:
    """Whether kernels are judged on `large_probes`, which need no preparing."""
    return problem.n > large_probes.ORDER


@isolated()
def probes_for_proof(problem: Problem) -> Probes:
    with one_host_thread():
        return probes(problem.device, problem.dtype, problem.n, kernels=True, elements=PROOF_ELEMENTS)


@contextmanager
def one_host_thread() -> Iterator[None]:
    """Ranks on one host prove at the same moment. With a thread on every core each, they would crawl."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _in_the_room_there_is(executor: Executor, given: Probes, room: int) -> Errors:
    while True:
        try:
            groups = [Probes(*group) for group in zip(given.matrices.split(room), given.exact.split(room), strict=True)]
            copies = max(min(executor.problem.batch, room) // len(groups[0].matrices), 1)
            return Errors.worst(errors for group in groups for errors in _judge_copies(executor, group, copies))
        except torch.OutOfMemoryError:
            if room == 1:
                raise
            room //= 2


def _judge_copies(executor: Executor, given: Probes, copies: int) -> Iterator[Errors]:
    """Solves copies of the probes from each triangle. A result that repeats the first copy's is not judged again.

    Nor is one that the kernels give up on, since no caller gets it.
    """
    first = None
    for upper in (False, True):
        values, vectors, info = _solve(executor, given.matrices.to(executor.problem.device).repeat(copies, 1, 1), upper)
        results = [part.reshape(copies, len(given.matrices), -1) for part in (values, info)]
        if vectors is not None:
            results.append(vectors.mT.reshape(copies, len(given.matrices), -1))
        known = first or [part[0].clone() for part in results]
        is_new = torch.stack([(part != same).any(2).cpu() for part, same in zip(results, known, strict=True)]).any(0)
        is_new[0] |= first is None
        first, outcome = known, info.cpu()
        if ((outcome != Info.SOLVED) & (outcome != Info.FAILED)).any():
            yield Errors(*[math.inf] * 4)
        yield from _judge(given, values, vectors, torch.where(is_new.flatten() & (outcome == Info.SOLVED))[0])
        del values, vectors, results


def _judge_large(executor: Executor) -> Iterator[Errors]:
    """One probe from each triangle."""
    device, dtype, _, n, *_ = executor.problem
    for upper, probe in zip((False, True), large_probes.large_probes(device, dtype, n), strict=True):
        values, vectors, info = _solve(executor, probe.matrix()[None], upper)
        if info.item() == Info.SOLVED:
            yield probe.errors(values[0], None if vectors is None else vectors[0])
        elif info.item() != Info.FAILED:
            yield Errors(*[math.inf] * 4)
        del vectors


def _solve(executor: Executor, a: Tensor, upper: bool) -> Solution:
    """Puts NaN wherever the kernels must not read, and wherever they must write."""
    unread = a.new_ones(a.shape[1:], dtype=torch.bool).triu_(1)
    a.masked_fill_(unread.T if upper else unread, math.nan)
    del unread
    if a.is_complex():
        a.diagonal(0, 1, 2).imag.fill_(math.nan)
    out = outputs(a, executor.problem.vectors)
    for part in out:
        if part is not None:
            part.fill_(-1 if part is out.info else math.nan)
    return executor.launch(a, upper, out)


def _judge(given: Probes, values: Tensor, vectors: Tensor | None, chosen: Tensor) -> Iterator[Errors]:
    """The figures of the chosen results, among copies of the probes."""
    n = values.shape[1]
    place = workplace(values.device, n)
    for some in chosen.split(max(JUDGED_ELEMENTS // n**2, 1)) if len(chosen) else ():
        which = some % len(given.matrices)
        columns = None if vectors is None else vectors[some].to(place)
        yield accuracy.measure(given.matrices[which].to(place), values[some].to(place), columns, given.exact[which])
