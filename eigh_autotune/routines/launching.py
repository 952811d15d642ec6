"""Runs a routine's kernels on the caller's tensors, once they have passed a trial on this machine."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from eigh_autotune.dispatch import fallback, proof, state
from eigh_autotune.foundation import imports, settings, streams, torch_internals
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.plans.format import Key
from eigh_autotune.problem import Problem
from eigh_autotune.routines.base import Operand, Routine, Shape, Work
from eigh_autotune.solvers.base import load_kernels, runs_kernels

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.launcher import Launcher

MOST_ENTRIES = 2**31 - 2**24  # Of one matrix, since kernels index them, and their tiles' padding, with 32 bits.

Layout = tuple[Shape, Shape, torch.dtype]  # A shape, its strides and a dtype.


def has_kernels(tensor: Tensor) -> bool:
    """Whether its device may have any."""
    return tensor.is_cuda and settings.current().mode != "off"


def launch(routine: Routine, tensors: Sequence[Tensor], option: Hashable) -> list[Tensor] | None:
    """The results for plain tensors that `has_kernels`, outside autograd. None if the kernels cannot be used."""
    device, known = tensors[0].device, state.current.routines
    call = (routine, option, device, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
    try:
        if (kernels := known.get(call, call)) is call:
            kernels = _prepare(routine, tensors, option)
            state.keep(known, call, kernels)
        return kernels(tensors) if kernels else None
    except proof.UnprovenError:  # A graph is being captured.
        return None
    except KernelError as error:
        streams.waiter(device)()  # A spoiled context refuses every launch, and is the caller's to hear of.
        fallback.warn(f"torch takes over the routine {routine.name!r}", error)
        state.keep(known, call, None)
        return None


def work_of(routine: Routine, tensors: Sequence[Tensor], option: Hashable) -> tuple[Shape, Work]:
    """The shape of the batch too."""
    leading = [tensor.shape[:-rank] for tensor, rank in zip(tensors, routine.ranks, strict=True)]
    batch = np.broadcast_shapes(*leading)  # That of torch imports SymPy.
    operands = []
    for tensor, own in zip(tensors, leading, strict=True):
        is_matrix = tensor.dim() - len(own) == 2
        by_columns = is_matrix and not tensor.is_contiguous() and tensor.stride(-2) == 1
        shared = is_matrix and own.numel() == 1 < math.prod(batch)
        operands.append(Operand(tuple(tensor.shape[len(own) :]), by_columns, shared, tensor.dtype))
    return batch, Work(math.prod(batch), tuple(operands), option)


def layout(batch: Shape, operand: Operand) -> Layout:
    shape = ((1,) * len(batch) if operand.shared else batch) + operand.shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if operand.by_columns:
        strides[-2:] = 1, shape[-2]
    return shape, tuple(strides), operand.dtype


class Kernels:
    """A routine loaded for arguments of one layout each. Those that the kernels cannot read as they lie are copied."""

    def __init__(self, routine: Routine, tensors: Sequence[Tensor], option: Hashable) -> None:
        batch, work = work_of(routine, tensors, option)
        self.launcher: Launcher = load_kernels(partial(routine.schedule, work), tensors[0].device)
        self._arguments = [
            (
                layout(batch, operand),
                (tensor.mT if operand.by_columns else tensor).is_contiguous()
                and tensor.numel() == math.prod(operand.shape) * (1 if operand.shared else work.batch),
            )
            for tensor, operand in zip(tensors, work.operands, strict=True)
        ]
        self._integers = routine.integers(work)
        self._results = [layout(batch, operand) for operand in routine.results(work)]

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        launcher = self.launcher
        # A tensor of zeros that autograd has not stored has no address.
        arguments = [
            tensor
            if is_dense and (at := tensor.data_ptr()) and not at % 16 and not tensor.is_neg()
            else launcher.empty(*wanted).copy_(tensor)
            for tensor, (wanted, is_dense) in zip(tensors, self._arguments, strict=True)
        ]
        results = [launcher.empty(*wanted) for wanted in self._results]
        launcher(*arguments, *self._integers, *results)
        return results


def _prepare(routine: Routine, tensors: Sequence[Tensor], option: Hashable) -> Kernels | None:
    device, (_, work) = tensors[0].device, work_of(routine, tensors, option)
    sizes = [math.prod(each.shape) for each in (*work.operands, *routine.results(work))]
    if not (
        routine.takes(work) and min(work.batch, *sizes) > 0 and max(sizes) <= MOST_ENTRIES and runs_kernels(device)
    ):
        return None
    kernels = Kernels(routine, tensors, option)
    # The code tells apart all sizes that differ to the compiler, and n those that differ to the kernels.
    first = work.operands[0]
    problem = Problem(device, first.dtype, 1, max(first.shape))
    subject = Key.of(problem), f"{routine.name} {kernels.launcher.digest()}"
    proof.require(subject, device, f"the routine {routine.name!r}", partial(_try_out, routine, work, device))
    return kernels


def _try_out(routine: Routine, work: Work, device: torch.device) -> str | None:
    imports.load("eigh_autotune.measure.gate")
    from eigh_autotune.measure import gate

    with gate.isolated(), gate.one_host_thread(), torch_internals.resolving_lazy_views():
        work, arguments = routine.trial(work, device)
        placed = [
            torch.empty_strided(*layout((work.batch,), operand)[:2], dtype=operand.dtype, device=device).copy_(argument)
            for argument, operand in zip(arguments, work.operands, strict=True)
        ]
        results = Kernels(routine, placed, work.option)(placed)
        return routine.fault(arguments, [result.cpu() for result in results], work.option)
