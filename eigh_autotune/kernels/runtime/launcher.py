"""A schedule loaded on a device.

Triton's usual call binds and inspects every argument, which takes longer than a small kernel runs. A launcher does
that once: a call allocates the workspace, adds its address to the recorded offsets and goes down the list. It keeps
no device memory between calls, so threads and streams can share it and a CUDA graph can capture it.
"""

import hashlib
import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch
from triton.compiler import CompiledKernel
from triton.runtime import cache as triton_cache
from triton.runtime import driver

from eigh_autotune.foundation.failures import Failure, blame_kernels
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.foundation.streams import fork, join
from eigh_autotune.foundation.torch_internals import current_device, empty_strided_cuda
from eigh_autotune.kernels.runtime.compiler import Variant, slowest_first, variants_of
from eigh_autotune.kernels.runtime.schedule import Buffer, Parameter, Queue, Schedule

_SIDE, _JOINED = Queue.SIDE, Queue.JOINED  # Looking a member up is slow.


class Launcher:
    """Building one compiles whatever the schedule needs, in parallel."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        # Each of these takes a while at first. Triton hashes its own 400 MB; left alone, every compiling thread would.
        tasks = (partial(variants_of, schedule), lambda: driver.active, getattr(triton_cache, "triton_key", list))
        variants, *_ = in_threads(lambda task: task(), tasks, len(tasks))
        self._current_stream = driver.active.get_current_stream
        kernels = self._kernels = load_all(list(dict.fromkeys(variants)), device)

        arguments = dict.fromkeys(argument for launch in schedule.launches for argument in launch.arguments)
        buffers = [argument for argument in arguments if isinstance(argument, Buffer)]
        self._index = device.index
        self._pointers = [parameter.position for parameter in schedule.parameters if parameter.dtype is not None]
        self._workspace = schedule.workspace
        self._offsets = [buffer.offset for buffer in buffers]
        self._integers = [None, *(argument for argument in arguments if isinstance(argument, int))]
        known = [*buffers, *self._integers]
        places = {argument: place for place, argument in enumerate(known, len(schedule.parameters))}

        self._steps: list[tuple[Queue, Callable[..., None], tuple[Any, ...], Callable[..., Any]]] = []
        for launch, variant in zip(schedule.launches, variants, strict=True):
            kernel = kernels[variant]
            chosen = [each.position if isinstance(each, Parameter) else places[each] for each in launch.arguments]
            constants = [places[None]] * (len(launch.kernel.arg_names) - len(chosen))  # Triton skips these.
            binary = (kernel.function, kernel.packed_metadata, None, None, None)  # No hooks.
            run = partial(kernel.run, *launch.grid, 1)
            self._steps.append((launch.queue, run, binary, itemgetter(*chosen, *constants)))

    def digest(self) -> str:
        """Of the machine code."""
        code = sorted(kernel.kernel for kernel in self._kernels.values())
        return hashlib.sha256(b"".join(code)).hexdigest()

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Device memory in half the host time of `torch.empty`, the way Inductor's generated code gets it."""
        if current_device() != self._index:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self._index)
        return empty_strided_cuda(shape, strides, dtype)

    def __call__(self, *given: Any) -> None:
        """Queues the launches on the device's current stream. Raises `KernelError` if the driver refuses one.

        It takes a tensor or None for each pointer among the schedule's parameters, and an integer for each other.
        """
        index = self._index
        if current_device() != index:
            with torch.cuda.device(index):
                return self(*given)
        table = [*given]
        for position in self._pointers:
            tensor = given[position]
            table[position] = 0 if tensor is None else tensor.data_ptr()
        if self._workspace:
            workspace = self.empty((self._workspace,), (1,), torch.uint8)
            base = workspace.data_ptr()
            table += [base + offset for offset in self._offsets]
        table += self._integers
        stream, side = self._current_stream(index), None
        try:
            for queue, run, binary, arguments in self._steps:
                if queue is _SIDE:
                    side = _side_stream(index, get_ident())
                    fork(torch.cuda.current_stream(index), [side])
                    run(side.cuda_stream, *binary, *arguments(table))
                    continue
                if side is not None and queue is _JOINED:
                    join(torch.cuda.current_stream(index), [side])
                    side = None
                run(stream, *binary, *arguments(table))
        except Exception as error:
            blame_kernels(Failure.LAUNCHING, error)
        finally:
            if side is not None:  # The workspace is about to be freed for the main stream.
                join(torch.cuda.current_stream(index), [side])


@lru_cache(maxsize=64)
def _side_stream(index: int, thread: int) -> torch.cuda.Stream:
    """One for each thread, since a capture takes it over. From the pool of high priority, which callers seldom use."""
    return torch.cuda.Stream(index, priority=-1)


def load_all(variants: list[Variant], device: torch.device) -> dict[Variant, CompiledKernel]:
    """Compiles whatever Triton's cache lacks, in parallel."""
    ordered = slowest_first(variants)
    loaded = in_threads(partial(_load, device=device), ordered, min((os.cpu_count() or 1) + 4, 32))
    return dict(zip(ordered, loaded, strict=True))


@cache
def _load(variant: Variant, device: torch.device) -> CompiledKernel:
    kernel = variant.compile()
    with torch.cuda.device(device):
        _ = kernel.run  # Builds the C entry point and loads the binary.
    # From Triton 3.8 on, a kernel that is freed unloads its module. A stream or a graph may still hold the code, and at
    # exit the unloading raises. So it stays for the life of the process.
    kernel.module = None
    return kernel
