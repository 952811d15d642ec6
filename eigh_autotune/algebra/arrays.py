"""Views of a CPU tensor's memory. `Tensor.numpy` would forbid ever resizing the tensor again."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.dlpack import to_dlpack

# The quickest view, for small tensors. Its user must keep within the tensor, and keep that alive.
bytes_at: Callable[[int], Any] = (ctypes.c_char * (1 << 20)).from_address


class _Exporter:
    """A tensor's own `__dlpack__` takes longer than the work that its view is for."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self.tensor)


def as_array(tensor: Tensor) -> np.ndarray:
    """What lies in memory: a lazy conjugate or negation is not applied."""
    exporter: Any = _Exporter()
    exporter.tensor = tensor
    return np.from_dlpack(exporter)
