"""What the two cuSOLVER solvers share: handles, the call's arguments, and the loop over chunks.

cuSOLVER is column-major and overwrites its input with the eigenvectors, so it works on a column-major copy.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.foundation import imports, log
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.problem import Info, Problem, Solution

LOWER = 0  # cublasFillMode_t.
LARGEST_INDEX = 2**31 - 1  # The routines index a chunk, and syevj its workspace, with 32 bits.


class Handle(NamedTuple):
    library: int
    parameters: int


class Chunk(NamedTuple):
    """The addresses of `size` matrices, their values and their status words."""

    size: int
    matrices: int
    values: int
    status: int


def available(problem: Problem) -> bool:
    return problem.device.type == "cuda" and torch.version.hip is None and _installed()


@cache
def _installed() -> bool:
    """Whether the bindings are there and can load the library."""
    if find_spec("nvmath") is None:
        return False
    try:
        api(), version()
    except Exception as error:
        pass_on(error)
        log.logger.warning(
            "cuSOLVER cannot be loaded (%s: %s), so its solvers are left out. Install the nvmath-python that matches "
            "torch's CUDA.",
            type(error).__name__,
            " ".join(str(error).split())[:300],
        )
        return False
    return True


@cache
def api() -> ModuleType:
    imports.load("nvmath.bindings.cusolver", "nvmath.bindings.cusolverDn")
    from nvmath.bindings import cusolverDn

    return cusolverDn


@cache
def version() -> tuple[int, ...]:
    from nvmath.bindings import cusolver

    return tuple(cusolver.get_property(part) for part in range(3))


# A handle belongs to one device and serves one thread at a time. They are lent out, so ended threads leave none behind.
_idle: dict[torch.device, list[Handle]] = {}
_idle_lock = threading.Lock()


@contextmanager
def handle(device: torch.device) -> Iterator[Handle]:
    """Makes the device current and lends a handle that queues on the caller's stream."""
    with torch.cuda.device(device):
        with _idle_lock:
            idle = _idle.setdefault(device, [])
            lent = idle.pop() if idle else Handle(api().create(), api().create_params())
        try:
            api().set_stream(lent.library, torch.cuda.current_stream().cuda_stream)
            yield lent
        finally:
            with _idle_lock:
                idle.append(lent)


def workspace(size: int, device: torch.device) -> Tensor:
    """Version 11 reads workspace that it has not written. Later ones are spared clearing gigabytes of it."""
    return (torch.zeros if version() < (12,) else torch.empty)(max(size, 1), dtype=torch.uint8, device=device)


def solve_in_chunks(a: Tensor, problem: Problem, size: int, run: Callable[[list[Chunk]], None]) -> Solution:
    """Calls `run` with chunks of at most `size` matrices, largest first, and collects what cuSOLVER left in them."""
    batch, n = problem.batch, problem.n
    # Read by columns, a Hermitian matrix is its own conjugate.
    rows = (a.conj() if a.is_complex() else a).clone(memory_format=torch.contiguous_format)
    values = a.new_empty((batch, n), dtype=a.dtype.to_real())
    status = a.new_zeros(batch, dtype=torch.int32)
    size = -(-batch // -(-batch // size))
    arrays = [(array.data_ptr(), array.nbytes // batch) for array in (rows, values, status)]
    run(
        [
            Chunk(min(size, batch - start), *(base + start * step for base, step in arrays))
            for start in range(0, batch, size)
        ]
    )
    return Solution(values, rows.mT if problem.vectors else None, status.masked_fill_(status.bool(), Info.FAILED))
