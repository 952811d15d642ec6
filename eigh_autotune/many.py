"""`eigh_many`: a list of matrices of different sizes, solved together."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from eigh_autotune import api, chunks, distributed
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
) -> list[tuple[Tensor, Tensor]]:
    """`[eigh(A) for A in tensors]`, with matrices of equal size, dtype and device solved as batches.

    Args:
        tensors: Each of shape (..., n, n), with an n of its own.
        UPLO, accuracy, solver: As for `eigh`.
        group: A `torch.distributed` group whose ranks all make this call with the same list. Each matrix is solved by
            one rank, and all ranks receive the same bits.
        chunk_bytes: The most input that is copied into one batch.

    Raises:
        torch.linalg.LinAlgError: A matrix is not finite. The message gives its index in the list.
    """
    api.check_accuracy(accuracy)
    if UPLO not in api.TRIANGLES:
        raise RuntimeError(f"Expected UPLO argument to be 'L' or 'U', but got {UPLO}")
    if chunk_bytes <= 0:
        raise ValueError(f"chunk_bytes must be positive, not {chunk_bytes}.")
    request = chunks.Request(UPLO, accuracy, solver, chunk_bytes)
    members = [chunks.Member(index, a) for index, a in enumerate(tensors)]
    if group is None:
        results = chunks.solve(members, request)
    else:
        results = distributed.solve_shared(members, request, group)
    return [torch.return_types.linalg_eigh(result) for result in results]
