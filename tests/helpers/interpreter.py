"""Runs a kernel solver on the CPU, in Triton's interpreter.

Triton chooses between its interpreter and its compiler when it is imported, so this happens in a process of its own.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from eigh_autotune.kernels.runtime.schedule import Buffer, Hardware, Parameter
from eigh_autotune.problem import Problem, Solution

# With no processors, no tile stays in registers, so a schedule holds no Gluon kernel (Gluon has no interpreter).
HARDWARE = Hardware(capability=90, processors=0, shared_memory=227 * 1024)


def new_process(initializer=None):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer)


@contextmanager
def interpreter():
    """Gives a function of (solver, a, upper=False, vectors=True, accuracy="full") that returns a `Solution`."""
    with new_process(_start) as process:
        yield lambda *arguments, **options: process.submit(_interpret, *arguments, **options).result()


def interpreted_routines():
    """Gives a function that calls its first argument with the others, where routines run their kernels on the CPU."""
    return _elsewhere(_start_routines)


def interpreted_solvers():
    """The same, where the public functions prove and run the kernel solvers on the CPU."""
    return _elsewhere(_start_solvers)


@contextmanager
def _elsewhere(start):
    with new_process(start) as process:
        yield lambda *arguments: process.submit(*arguments).result()


class Interpreted:
    """Stands in for a `Launcher`. Memory is NaN wherever nothing has been written, and no access may leave it."""

    spans = ()  # The first address of each tensor of the running call, and the one past its end.

    def __init__(self, schedule):
        self.schedule = schedule

    def digest(self):
        return str([(each.kernel.fn.__name__, each.settings) for each in self.schedule.launches])

    def empty(self, shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype).fill_(torch.nan if dtype.is_floating_point else -1)

    def __call__(self, *parameters):
        workspace = torch.full((self.schedule.workspace,), 0xFF, dtype=torch.uint8)

        def resolve(argument):
            if isinstance(argument, Buffer):
                return workspace[argument.offset :].view(argument.dtype.to_real())
            given = parameters[argument.position] if isinstance(argument, Parameter) else argument
            if given is None:
                given = torch.empty(1, dtype=argument.dtype)
            if not isinstance(given, torch.Tensor):
                return given
            assert given.dtype == argument.dtype, "a GPU would take the address alone"
            return torch.view_as_real(given.detach()) if given.is_complex() else given.detach()

        dense = [workspace, *(each for each in parameters if isinstance(each, torch.Tensor))]
        Interpreted.spans = [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in dense]
        with np.errstate(all="ignore"):
            for launch in self.schedule.launches:
                launch.kernel[launch.grid](*map(resolve, launch.arguments), **launch.settings)


def _start_routines():
    _start()
    from eigh_autotune.routines import launching, operator

    os.environ["EIGH_AUTOTUNE_MODE"] = "replay"
    launching.runs_kernels = launching.has_kernels = lambda _: True
    launching.load_kernels = lambda schedule, device: Interpreted(schedule(HARDWARE))
    operator.TRIAL_BATCH = 1


def _start_solvers():
    _start()
    from stand_ins import wait_without_a_card

    from eigh_autotune.measure import gate
    from eigh_autotune.solvers import base

    os.environ["EIGH_AUTOTUNE_MODE"] = "replay"
    gate.PROOF_ELEMENTS = 1
    base.runs_kernels = base.KernelSolver.takes = lambda *_: True
    base._schedule_for = lambda schedule, device: schedule(HARDWARE)
    base.load_kernels = lambda schedule, device: Interpreted(schedule(HARDWARE))
    wait_without_a_card(setattr)


def _start():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import _interpreter as memory

    from eigh_autotune.kernels.common import loads, numbers

    # The interpreter has neither inline PTX nor libdevice.
    loads.load_one, loads.load_two = lambda at: tl.load(at), _load_two
    numbers.rough_inverse = lambda x: 1.0 / x
    numbers.libdevice.fast_dividef = lambda a, b: a / b

    # It takes a constant plus a tensor for a constant, and Triton 3.9 then refuses that in `sqrt`.
    from eigh_autotune.kernels.tridiagonal.vectors import coarse

    coarse.ROUNDINGS = coarse.ROUNDINGS.value

    # Plain torch stands in for the Gluon kernels of a banded reduction, which may then be of any size.
    import band

    from eigh_autotune.kernels.tridiagonal.reduction.banded import stages
    from eigh_autotune.solvers import tridiagonal

    stages.reflect_panel, stages.chase, tridiagonal.BANDED = band.reflect_panel, band.chase, 0

    load, store = memory.load, memory.store
    memory.load = lambda pointers, mask, *rest: load(pointers, _within_bounds(pointers, mask), *rest)
    memory.store = lambda pointers, values, mask: store(pointers, values, _within_bounds(pointers, mask))

    patch_tensor, patch_core = interpreter._patch_lang_tensor, interpreter._patch_lang_core

    def with_indices(tensor, scope):  # Triton 3.6 calls `int` on an array of one entry, which NumPy 2.4 refuses.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def with_checked_hints(language, scope):  # It takes hints on trust, and the compiler builds addresses on them.
        patch_core(language, scope)
        for name, holds in HINTS.items():
            scope.set_attr(language, name, partial(_checked, name, holds))

    interpreter._patch_lang_tensor, interpreter._patch_lang_core = with_indices, with_checked_hints

    # A third of its time would go on checks for overflow that it then drops.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of a helper, which takes most of its time.
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_for_each_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    def afresh(*arguments, **settings):
        patched.clear()
        return launch(*arguments, **settings)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = once_for_each_module, afresh


def _within_bounds(pointers, mask):
    mask = mask.astype(bool)  # A comparison of scalars is broadcast in their type, which Triton 3.9 refuses as a mask.
    used = np.asarray(pointers)[mask]
    if used.size and Interpreted.spans:
        low, high = used.min(), used.max()
        assert any(start <= low and high < end for start, end in Interpreted.spans), "an access is out of bounds"
    return mask


def _load_two(at):
    from triton.language import load

    assert not (at.handle.data % (at.dtype.element_ty.primitive_bitwidth // 4)).any(), "a GPU would fault"
    return load(at), load(at + 1)


def _in_runs(line, run, step):
    return line.shape[-1] % run == 0 and (np.diff(line.reshape(-1, run)) == step).all()


def _starts_at_multiples(line, divisor):
    longest = max(run for run in 2 ** np.arange(line.shape[-1].bit_length()) if _in_runs(line, run, 1))
    return (line[..., ::longest] % divisor == 0).all()


# What each hint claims of the entries along an axis.
HINTS = {
    "max_contiguous": partial(_in_runs, step=1),
    "max_constancy": partial(_in_runs, step=0),
    "multiple_of": _starts_at_multiples,
}


def _checked(name, holds, x, claims):
    entries = np.atleast_1d(x.handle.data if hasattr(x, "handle") else x)
    for axis, claim in enumerate(claims if isinstance(claims, list | tuple) else [claims]):
        claim = getattr(claim, "value", claim)
        assert holds(np.moveaxis(entries, axis, -1), claim), f"{name}({claim}) is untrue along axis {axis}"
    return x


def _interpret(solver, a, upper=False, vectors=True, accuracy="full", hardware=HARDWARE):
    batch, n, _ = a.shape
    schedule = solver.schedule(Problem(a.device, a.dtype, batch, n, vectors, accuracy), hardware)
    values, rows = a.real.new_full((batch, n), 7.0), a.new_full(a.shape, 7.0)
    info = torch.full((batch,), 7, dtype=torch.int32)
    Interpreted(schedule)(a.contiguous(), int(upper), values, rows, info)
    assert vectors or (rows == 7).all(), "on a GPU, this is a write through a null pointer"
    return Solution(values, rows.mT if vectors else None, info)
