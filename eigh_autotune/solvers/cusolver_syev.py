"""cuSOLVER's tridiagonal method: `XsyevBatched`, or `Xsyevd` one matrix at a time over several streams."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.foundation.streams import forked
from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers import cusolver
from eigh_autotune.solvers.base import TensorSolver
from eigh_autotune.solvers.cusolver import Chunk
from eigh_autotune.solvers.torch_eigh import BATCHED_WORKSPACE, LARGEST_CHUNK

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

LARGEST_N = 23170  # The workspace holds 4 n^2 entries, which the library counts in 32 bits.
DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.complex64: 4, torch.complex128: 5}  # cudaDataType_t.

_workspace_sizes: dict[tuple[object, ...], tuple[int, int]] = {}


class CusolverSyev(TensorSolver):
    """The vendor's best for most shapes."""

    library: ClassVar[int | None] = 0
    scales_itself: ClassVar[bool] = True

    name: Literal["cusolver_syev"] = "cusolver_syev"
    chunk: int = Field(default=LARGEST_CHUNK, ge=1, le=LARGEST_CHUNK)  # The most matrices in one batched call.
    streams: int = Field(default=0, ge=0, le=16)  # 0 for the batched routine.

    @classmethod
    def preference(cls, problem: Problem) -> float:
        return 2

    def supports(self, problem: Problem) -> bool:
        if not cusolver.available(problem) or problem.n > LARGEST_N:
            return False
        return self.streams > 0 or cusolver.version() >= (11, 7, 1)

    def beats_torch(self, problem: Problem) -> bool:
        """Above n = 32, torch 2.11 solves one matrix after another. Later releases call this routine themselves."""
        loops = torch.__version__ < "2.12" and problem.n > 32
        return loops and not self.streams and problem.batch >= max(8, problem.n // 64)

    def memory(self, problem: Problem) -> int:
        each = 4 * problem.n**2 * problem.dtype.itemsize + BATCHED_WORKSPACE
        return problem.input_bytes + each * min(problem.batch, self.streams or self._chunk(problem))

    def acting_knobs(self, problem: Problem) -> list[str]:
        return ["streams"] if self.streams else ["chunk", "streams"]

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        # A call per matrix can only win when the matrices are few or large.
        counts = [count for count in (1, 4, 8) if count <= problem.batch <= problem.n // 4]
        chunks = [LARGEST_CHUNK, *(chunk for chunk in (4096, 1024) if chunk < problem.batch)]
        return cls(
            chunk=trial.suggest_categorical("chunk", chunks), streams=trial.suggest_categorical("streams", [0, *counts])
        )

    def needs_check(self, problem: Problem) -> bool:
        """Graded matrices can get vectors that are not orthogonal. Values alone are within the fast tier's limit."""
        return problem.vectors or problem.accuracy == "full"

    def bare(self, problem: Problem) -> Callable[[Tensor], object]:
        return super().bare(problem) if self.streams else cusolver.bare(problem, self._chunk(problem), _call)

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        if self.streams:
            one_by_one = partial(_call, batched=False)
            return cusolver.solve_in_chunks(a, problem, 1, one_by_one, partial(_spread, self.streams))
        return cusolver.solve_in_chunks(a, problem, self._chunk(problem), _call)

    def _chunk(self, problem: Problem) -> int:
        return min(self.chunk, max(cusolver.LARGEST_INDEX // (4 * problem.n**2), 1))


def _call(handle: cusolver.Handle, chunk: Chunk, problem: Problem, batched: bool = True) -> None:
    api, (device, dtype, _, n, vectors, _) = cusolver.api(), problem
    matrix_type, value_type = DATA_TYPES[dtype], DATA_TYPES[dtype.to_real()]
    arrays = (matrix_type, chunk.matrices, n, value_type, chunk.values)
    arguments, count = (*handle, int(vectors), cusolver.LOWER, n, *arrays, matrix_type), (chunk.size,) * batched
    key = (device, dtype, n, vectors, count)
    if key not in _workspace_sizes:
        query = api.xsyev_batched_buffer_size if batched else api.xsyevd_buffer_size
        _workspace_sizes[key] = query(*arguments, *count)
    device_bytes, host_bytes = _workspace_sizes[key]
    # Once this is freed, the next chunk takes its place, and follows on the same stream.
    on_device = cusolver.workspace(device_bytes, device)
    on_host = torch.empty(host_bytes, dtype=torch.uint8, device="cpu") if host_bytes else None
    workspaces = on_device.data_ptr(), device_bytes, 0 if on_host is None else on_host.data_ptr(), host_bytes
    (api.xsyev_batched if batched else api.xsyevd)(*arguments, *workspaces, chunk.status, *count)


def _spread(count: int, problem: Problem, call: cusolver.Call, chunks: list[Chunk]) -> None:
    """`Xsyevd` waits for the device as it goes, so each stream needs a thread of its own."""
    count = min(count, len(chunks))
    if count == 1:
        return cusolver.with_handle(problem, call, chunks)
    caller = torch.cuda.current_stream(problem.device)
    streams = [torch.cuda.Stream(problem.device) for _ in range(count)]

    def work(index: int) -> None:
        with torch.cuda.device(problem.device), torch.cuda.stream(streams[index]):
            cusolver.with_handle(problem, call, chunks[index::count])

    with forked(caller, streams):
        in_threads(work, range(count), count)
