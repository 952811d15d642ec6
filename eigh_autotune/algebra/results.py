"""Steps on a solver's eigenpairs that solvers and runners share."""

import torch
from torch import Tensor

from eigh_autotune.problem import Solution

# A solution whose `info` is None if all is well, which saves making it. One matrix may lack the batch dimension.
Outcome = tuple[Tensor, Tensor | None, Tensor | None]


def with_info(outcome: Outcome) -> Solution:
    values, vectors, info = outcome
    return Solution(values, vectors, values.new_zeros(len(values), dtype=torch.int32) if info is None else info)


def outputs(a: Tensor, vectors: bool) -> Solution:
    """Room for the solution of `a`, laid out as torch does."""
    batch, n, _ = a.shape
    return Solution(
        a.new_empty(batch, n, dtype=a.dtype.to_real()),
        a.new_empty_strided((batch, n, n), (n * n, 1, n)) if vectors else None,
        a.new_empty(batch, dtype=torch.int32),
    )


def put(solution: Solution, place: Tensor | slice, part: Solution) -> Solution:
    """Writes the solution of some matrices into that of their batch."""
    for target, source in zip(solution, part, strict=True):
        if target is not None and source is not None:
            target[place] = source.to(target)
    return solution


def sort_pairs(values: Tensor, vectors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """By ascending value."""
    if values.is_cpu and (values[:, 1:] >= values[:, :-1]).all():  # On a GPU, looking would mean waiting.
        return values, vectors
    values, ranking = values.sort(dim=1, stable=True)
    return values, None if vectors is None else vectors.mT.gather(1, ranking[:, :, None].expand_as(vectors)).mT
