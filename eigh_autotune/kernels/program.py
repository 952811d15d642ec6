"""A schedule loaded on a device.

Triton's usual call binds and inspects every argument, which takes longer than a small kernel runs. A program does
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
from triton.runtime import driver
from triton.runtime.cache import triton_key

from eigh_autotune.failures import Failure, blame_kernels
from eigh_autotune.kernels.compiler import Variant
from eigh_autotune.kernels.schedule import Buffer, Lane, Parameter, Schedule
from eigh_autotune.parallel import in_threads

PARAMETERS = 5


class Program:
    """Building one compiles whatever the schedule needs, in parallel."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        def prepare() -> list[Variant]:
            self._current_stream = driver.active.get_current_stream
            return [Variant.of(launch, schedule.hardware.capability) for launch in schedule.launches]

        # Triton hashes its own 400 MB; left alone, every compiling thread would.
        variants, _ = in_threads(lambda task: task(), (prepare, triton_key), 2)
        distinct = list(dict.fromkeys(variants))
        loaded = in_threads(partial(_load, device=device), distinct, min((os.cpu_count() or 1) + 4, 32))
        kernels = self._kernels = dict(zip(distinct, loaded, strict=True))
        self._current_device = torch._C._cuda_getDevice
        self._empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

        arguments = dict.fromkeys(argument for launch in schedule.launches for argument in launch.arguments)
        buffers = [argument for argument in arguments if isinstance(argument, Buffer)]
        self._index, self._dtype = device.index, schedule.dtype
        self._workspace = schedule.workspace
        self._offsets = [buffer.offset for buffer in buffers]
        self._integers = [None, *(argument for argument in arguments if isinstance(argument, int))]
        places = {argument: place for place, argument in enumerate([*buffers, *self._integers], PARAMETERS)}

        self._steps: list[tuple[Lane, Callable[..., None], tuple[Any, ...], Callable[..., Any]]] = []
        for launch, variant in zip(schedule.launches, variants, strict=True):
            kernel = kernels[variant]
            chosen = [each.position if isinstance(each, Parameter) else places[each] for each in launch.arguments]
            constants = [places[None]] * (len(launch.kernel.arg_names) - len(chosen))  # The launcher skips these.
            binary = (kernel.function, kernel.packed_metadata, None, None, None)  # No hooks.
            run = partial(kernel.run, *launch.grid, 1)
            self._steps.append((launch.lane, run, binary, itemgetter(*chosen, *constants)))

    def digest(self) -> str:
        """Of the machine code."""
        code = sorted(kernel.kernel for kernel in self._kernels.values())
        return hashlib.sha256(b"".join(code)).hexdigest()

    def empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Device memory in half the host time of `torch.empty`, the way Inductor's generated code gets it."""
        if self._current_device() != self._index:
            return torch.empty_strided(shape, strides, dtype=dtype or self._dtype, device=self._index)
        return self._empty_strided(shape, strides, dtype or self._dtype)

    def __call__(
        self, a: torch.Tensor, upper: bool, values: torch.Tensor, vectors: torch.Tensor | None, info: torch.Tensor
    ) -> None:
        """Queues the launches on the device's current stream. `Schedule` describes the arguments.

        Raises `KernelError` if the driver refuses one.
        """
        index = self._index
        if self._current_device() != index:
            with torch.cuda.device(index):
                return self(a, upper, values, vectors, info)
        table: list[int | None] = [
            a.data_ptr(),
            int(upper),
            values.data_ptr(),
            0 if vectors is None else vectors.data_ptr(),
            info.data_ptr(),
        ]
        if self._workspace:
            workspace = self.empty((self._workspace,), (1,), torch.uint8)
            base = workspace.data_ptr()
            table += [base + offset for offset in self._offsets]
        table += self._integers
        stream, side = self._current_stream(index), None
        try:
            for lane, run, binary, arguments in self._steps:
                if lane is Lane.SIDE:
                    side = _side_stream(index, get_ident())
                    side.wait_stream(torch.cuda.current_stream(index))
                    run(side.cuda_stream, *binary, *arguments(table))
                    continue
                if side is not None and lane is Lane.JOINED:
                    torch.cuda.current_stream(index).wait_stream(side)
                    side = None
                run(stream, *binary, *arguments(table))
        except Exception as error:
            blame_kernels(Failure.LAUNCHING, error)
        finally:
            if side is not None:  # The workspace is about to be freed for the main stream.
                torch.cuda.current_stream(index).wait_stream(side)


@lru_cache(maxsize=64)
def _side_stream(index: int, thread: int) -> torch.cuda.Stream:
    """One for each thread, since a capture takes it over. From the pool of high priority, which callers seldom use."""
    return torch.cuda.Stream(index, priority=-1)


@cache
def _load(variant: Variant, device: torch.device) -> CompiledKernel:
    kernel = variant.compile()
    with torch.cuda.device(device):
        _ = kernel.run  # Builds the launcher and loads the binary.
    # From Triton 3.8 on, a kernel that is freed unloads its module. A stream or a graph may still hold the code, and at
    # exit the unloading raises. So it stays for the life of the process.
    kernel.module = None
    return kernel
