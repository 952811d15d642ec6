"""The diagonal shortcut: finds the exactly diagonal matrices of a batch and answers them with a sort."""

import torch
from torch import Tensor

from eigh_autotune.accuracy import parts
from eigh_autotune.problem import Solution


def find(a: Tensor, upper: bool) -> tuple[Tensor, int] | None:
    """A mask of the matrices whose triangle is finite and diagonal, and their number; None if there are none.

    One entry rules out a dense matrix, so dense input costs one launch and one wait. The other entries beside the
    diagonal rule out most of the rest.
    """
    batch, n, _ = a.shape
    beside = a.diagonal(1 if upper else -1, 1, 2)
    if n > 1 and beside[:, 0].all():
        return None
    coupled = beside.any(1)
    left = batch - int(coupled.sum())
    if left == 0:
        return None
    if left == batch:
        mask = torch.cat([_is_diagonal(a[part], upper) for part in parts(batch, n)])
    else:
        mask = ~coupled
        (candidates,) = torch.where(mask)
        for part in parts(left, n):
            mask[candidates[part]] = _is_diagonal(a[candidates[part]], upper)
    count = int(mask.sum())
    return (mask, count) if count else None


def _is_diagonal(a: Tensor, upper: bool) -> Tensor:
    filled = a != 0
    coupled = (filled.triu_(1) if upper else filled.tril_(-1)).any(2)
    return (a.diagonal(0, 1, 2).real.isfinite() & ~coupled).all(1)


def solve(a: Tensor, vectors: bool) -> Solution:
    """The solution that each matrix has if it is diagonal."""
    batch, n, _ = a.shape
    values, order = a.diagonal(0, 1, 2).real.contiguous().sort(dim=1, stable=True)
    info = a.new_zeros(batch, dtype=torch.int32)
    if not vectors:
        return Solution(values, None, info)
    one_hot = a.new_empty_strided((batch, n, n), (n * n, 1, n)).zero_()
    one_hot.mT.scatter_(2, order[:, :, None], 1)
    return Solution(values, one_hot, info)
