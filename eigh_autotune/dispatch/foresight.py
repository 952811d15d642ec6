"""The kernels that calls would run on a card, attached or not, for compiling them ahead of time."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, product
from typing import NamedTuple

import torch

from eigh_autotune.dispatch.lookup import neighbours
from eigh_autotune.foundation import imports
from eigh_autotune.foundation.interruptions import suppress
from eigh_autotune.kernels.runtime import cards
from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule
from eigh_autotune.plans.format import Device, Key
from eigh_autotune.plans.store import ON_DISK, Store
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import KernelSolver, Solver
from eigh_autotune.solvers.preference import in_order

ANY_GPU = torch.device("cuda", 0)
# Kernels change at the edges of tiles, and with whether a row is aligned.
EDGES = [16, 32, *range(64, 513, 64), *range(640, 1153, 128), *range(1536, 4097, 512)]
LARGE = [edge + step for edge in (5120, 8192, 16384, 32768) for step in (-1, 0)]
SIZES = [*range(1, 10), *(edge + step for edge in EDGES for step in (-1, 0, 1, 16)), *LARGE]
SPARE_CORES, USUAL_BATCHES = 8, (4, 64)
LARGEST_INPUT, LARGEST_BATCH = 1 << 32, 1 << 22


class Card(NamedTuple):
    device: Device
    hardware: Hardware


def known_cards() -> list[Card]:
    """The common ones, and any other that has a stored plan."""
    found = {
        Device(type="cuda", name=name, capability=f"{each.capability / 10:.1f}", processors=each.processors): each
        for name, each in cards.CARDS.items()
    }
    for device in {stored.plan.key.device for stored in Store.current().listing()}:
        capability = next((each for each in cards.SHARED_MEMORY if f"{each / 10:.1f}" == device.capability), None)
        if capability:
            found[device] = cards.hardware(capability, device.processors)
    return [Card(*pair) for pair in found.items()]


def every_problem(dtypes: Iterable[torch.dtype], vectors: Iterable[bool], tier: Accuracy) -> Iterator[Problem]:
    """Shapes on both sides of each point at which a default's kernels change."""
    for dtype, wanted, n, power in product(dtypes, vectors, SIZES, range(LARGEST_BATCH.bit_length())):
        problem = Problem(ANY_GPU, dtype, 1 << power, n, wanted, tier)
        if problem.input_bytes <= LARGEST_INPUT:
            yield problem


def schedules(problem: Problem, card: Card) -> Iterator[Schedule]:
    """Those of the plan that the problem would run or borrow, and of the default, with which a search begins."""
    key = Key.of(problem, card.device)
    plans = chain(Store.current().find(key), (stored for stored, _ in neighbours(key, ON_DISK)))
    for solvers in (stored.plan.adapted(problem) for stored in plans), in_order(problem):
        if solver := _first_kernel(solvers, problem):
            yield solver.schedule(problem, card.hardware, min(problem.batch, solver.largest_batch(problem)))


def compile_ahead(solver: Solver, problem: Problem) -> None:
    """For a process that meets size after size: while it waits for one kernel, it may as well wait for the next few."""
    if not (isinstance(solver, KernelSolver) and (sizes := solver.other_sizes(problem))):
        return
    if len(os.sched_getaffinity(0)) < SPARE_CORES:
        return
    with suppress(Exception):  # The call meets any fault again, and knows what to do.
        imports.load_triton()
        imports.load("eigh_autotune.kernels.runtime.compiler")
        from eigh_autotune.kernels.runtime.compiler import compile_together

        card = Card(Device.of(problem.device), Hardware.of(problem.device))
        others = (problem._replace(n=n, batch=batch) for n in sizes for batch in (problem.batch, *USUAL_BATCHES))
        compile_together(solver.schedule(problem, card.hardware, 1), (next(schedules(each, card)) for each in others))


def has_kernel(problem: Problem) -> bool:
    return _first_kernel(in_order(problem), problem) is not None


def _first_kernel(solvers: Iterable[Solver], problem: Problem) -> KernelSolver | None:
    return next((each for each in solvers if isinstance(each, KernelSolver) and each.takes(problem)), None)
