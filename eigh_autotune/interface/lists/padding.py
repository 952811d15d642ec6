"""Matrices of nearby orders as one batch.

Each is padded with decoupled rows that hold the dtype's largest number. Every solver sets such rows apart exactly, and
their eigenpairs sort last. One copy takes all the matrices in, and one takes all the vectors out.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

SMALLEST = 9  # Below this a thread solves a matrix, in time that padding would multiply.
TILE = 64
STEP = 16  # Padded orders are its multiples, so that lists which differ from call to call need few plans and proofs.


def kinship(n: int) -> int:
    """The largest order that shares a batch with `n`. Kernels pad to these widths by themselves, up to 512."""
    power = max(1 << (n - 1).bit_length(), STEP)
    return round_up(n, min(power, max(TILE, power // 8)))


def round_up(n: int, step: int = STEP) -> int:
    return -(-n // step) * step


def places(orders: Sequence[int], order: int, device: torch.device) -> Tensor:
    """Where the entries of matrices of these orders lie in their flattened batch. Nothing waits for the device."""
    sizes = torch.tensor(orders, device="cpu").to(device, non_blocking=True)
    index = torch.arange(order, device=device)
    inside = index.maximum(index[:, None]) < sizes[:, None, None]
    return inside.view(-1).nonzero_static(size=sum([n * n for n in orders])).view(-1)


def stack(tensors: Sequence[Tensor], batch: int, order: int, places: Tensor) -> Tensor:
    entries = torch.cat(list(map(torch.flatten, tensors)))
    padded = entries.new_zeros(batch, order, order)
    padded.diagonal(0, 1, 2).fill_(torch.finfo(entries.dtype).max)
    padded.view(-1).index_copy_(0, places, entries)
    return padded


def unpadded(vectors: Tensor, places: Tensor) -> Tensor:
    """The vectors of the original matrices, end to end."""
    return vectors.mT.reshape(-1).index_select(0, places)


def is_displaced(values: Tensor) -> Tensor:
    """For each matrix, whether an eigenvalue has overflowed, and so sorts after the padding."""
    return values[:, -1] == torch.inf
