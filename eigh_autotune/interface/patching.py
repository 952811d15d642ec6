"""`patch()`: other people's calls of `torch.linalg.eigh`, run through this package."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eigh_autotune.interface.api import check_accuracy, eigh, eigvalsh
from eigh_autotune.problem import Accuracy
from eigh_autotune.solvers import Solver

_lock = threading.Lock()
# What torch.linalg held at first, then each open patch. Threads may leave their patches in any order.
_layers: list[tuple[Callable[..., Any], Callable[..., Any]]] = []


@contextmanager
def patch(*, accuracy: Accuracy = "full", solver: str | Solver | None = None) -> Iterator[None]:
    """Replaces `torch.linalg.eigh` and `torch.linalg.eigvalsh` with ours, in all threads, until the block ends.

    A name bound earlier, by `from torch.linalg import eigh`, still means torch's function.
    """
    check_accuracy(accuracy)

    def patched_eigh(*args: Any, **kwargs: Any) -> Any:
        return eigh(*args, accuracy=accuracy, solver=solver, **kwargs)

    def patched_eigvalsh(*args: Any, **kwargs: Any) -> Any:
        return eigvalsh(*args, accuracy=accuracy, solver=solver, **kwargs)

    layer = patched_eigh, patched_eigvalsh
    with _lock:
        if not _layers:
            _layers.append((torch.linalg.eigh, torch.linalg.eigvalsh))
        _layers.append(layer)
        torch.linalg.eigh, torch.linalg.eigvalsh = layer
    try:
        yield
    finally:
        with _lock:
            _layers.remove(layer)
            torch.linalg.eigh, torch.linalg.eigvalsh = _layers[-1]
            if len(_layers) == 1:
                _layers.clear()
