"""torch's own eigensolver, whether or not `patch()` is in force."""

import threading

import torch
from torch import Tensor


class _Request(threading.local):
    """Tells `patch()` to pass this thread's call on."""

    is_made = False


request = _Request()


def eigh(a: Tensor, upper: bool = False) -> tuple[Tensor, Tensor]:
    request.is_made = True
    try:
        return torch.linalg.eigh(a, "U" if upper else "L")
    finally:
        request.is_made = False


def eigvalsh(a: Tensor, upper: bool = False) -> Tensor:
    request.is_made = True
    try:
        return torch.linalg.eigvalsh(a, "U" if upper else "L")
    finally:
        request.is_made = False
