"""`eigh_many`: a list of matrices of different sizes, solved together."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

from eigh_autotune.interface import api, distributed
from eigh_autotune.interface.lists import chunks, local
from eigh_autotune.problem import Accuracy
from eigh_autotune.solvers import Solver

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def eigh_many(
    tensors: Iterable[Tensor],
    UPLO: str = "L",
    *,
    accuracy: Accuracy = "full",
    solver: str | Solver | None = None,
    group: "ProcessGroup | None" = None,
    chunk_bytes: int = chunks.CHUNK_BYTES,
) -> list[api.Eigh]:
    """`[eigh(A) for A in tensors]`, with matrices of one dtype and device, and of equal or nearby size, as batches.

    Args:
        tensors: Each of shape (..., n, n), with an n of its own.
        UPLO, accuracy, solver: As for `eigh`.
        group: A `torch.distributed` group whose ranks all make this call with the same list. Each matrix is solved by
            one rank, and all ranks receive the same bits.
        chunk_bytes: The most input that is copied into one batch.

    Raises:
        torch.linalg.LinAlgError: A matrix is not finite. The message gives its index in the list.
    """
    request = local.Request(UPLO, accuracy, solver, chunk_bytes)
    entries = list(enumerate(tensors))
    results = local.solve(entries, request) if group is None else distributed.solve_shared(entries, request, group)
    return [api.Eigh(result) for result in results]
