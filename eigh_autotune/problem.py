"""What a solver is asked, and what it answers."""

from enum import IntEnum
from typing import Literal, NamedTuple

import torch

Accuracy = Literal["full", "fast"]


class Problem(NamedTuple):
    """A batch of symmetric or Hermitian matrices, without the data. A CUDA `device` carries its index."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    n: int
    vectors: bool = True
    accuracy: Accuracy = "full"

    @property
    def input_bytes(self) -> int:
        return self.batch * self.n * self.n * self.dtype.itemsize


class Info(IntEnum):
    """The outcome for one matrix."""

    SOLVED = 0
    NOT_FINITE = 1  # NaN or Inf in the triangle that is read.
    FAILED = 2  # No convergence, a failed result check, or a kernel that gave up waiting.
    NOT_DEFINITE = 3  # The B of a generalized problem.


class Solution(NamedTuple):
    """Ascending `values` (batch, n), `vectors` (batch, n, n) in columns, and an int32 `info` (batch,)."""

    values: torch.Tensor
    vectors: torch.Tensor | None
    info: torch.Tensor
