"""What the two cuSOLVER solvers share: handles, the call's arguments, and the loop over chunks.

cuSOLVER is column-major and overwrites its input with the eigenvectors, so it works on a column-major copy.
"""

import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.foundation import imports, log
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.foundation.torch_internals import current_device, raw_stream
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


Call = Callable[[Handle, Chunk, Problem], None]  # The problem's batch does not count.
Run = Callable[[Problem, Call, list[Chunk]], None]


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


def with_handle(problem: Problem, call: Call, chunks: list[Chunk]) -> None:
    """Makes the calls on the problem's device, with a handle that queues on the caller's stream."""
    device = problem.device
    if current_device() != device.index:
        with torch.cuda.device(device):
            return with_handle(problem, call, chunks)
    with _idle_lock:
        idle = _idle.setdefault(device, [])
        lent = idle.pop() if idle else Handle(api().create(), api().create_params())
    try:
        api().set_stream(lent.library, raw_stream(device.index))
        for chunk in chunks:
            call(lent, chunk, problem)
    finally:
        with _idle_lock:
            idle.append(lent)


def workspace(size: int, device: torch.device) -> Tensor:
    """Version 11 reads workspace that it has not written. Later ones are spared clearing gigabytes of it."""
    return (torch.zeros if version() < (12,) else torch.empty)(max(size, 1), dtype=torch.uint8, device=device)


def solve_in_chunks(a: Tensor, problem: Problem, size: int, call: Call, run: Run = with_handle) -> Solution:
    """Runs `call` on chunks of at most `size` matrices, largest first, and collects what cuSOLVER left in them."""
    status = a.new_zeros(len(a), dtype=torch.int32)
    values, vectors = _in_chunks(a, problem, size, call, run, status)
    return Solution(values, vectors, status.masked_fill_(status.bool(), Info.FAILED))


def bare(problem: Problem, size: int, call: Call) -> Callable[[Tensor], object]:
    """As little as Python allows: a copy, three allocations and two calls. It takes parts of the problem too."""

    def solve(a: Tensor) -> object:
        own = problem if a.shape[1] == problem.n else problem._replace(n=a.shape[1])
        return _in_chunks(a, own, size, call, with_handle, a.new_empty(a.shape[0], dtype=torch.int32))

    return solve


def _in_chunks(
    a: Tensor, problem: Problem, size: int, call: Call, run: Run, status: Tensor
) -> tuple[Tensor, Tensor | None]:
    batch = a.shape[0]
    # Read by columns, a Hermitian matrix is its own conjugate.
    rows = (a.conj() if a.is_complex() else a).clone(memory_format=torch.contiguous_format)
    values = a.new_empty((batch, problem.n), dtype=a.dtype.to_real())
    if batch <= size:
        chunks = [Chunk(batch, rows.data_ptr(), values.data_ptr(), status.data_ptr())]
    else:
        size = -(-batch // -(-batch // size))
        arrays = [(array.data_ptr(), array.nbytes // batch) for array in (rows, values, status)]
        chunks = [
            Chunk(min(size, batch - start), *(base + start * step for base, step in arrays))
            for start in range(0, batch, size)
        ]
    run(problem, call, chunks)
    return values, rows.mT if problem.vectors else None
