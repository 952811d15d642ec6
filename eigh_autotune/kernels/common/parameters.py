"""What a call hands to the kernels of an eigensolver, and what they report for each matrix."""

from typing import NamedTuple

import torch
import triton.language as tl

from eigh_autotune.kernels.runtime.schedule import Parameter, Schedule
from eigh_autotune.problem import Info

SOLVED = tl.constexpr(Info.SOLVED.value)
NOT_FINITE = tl.constexpr(Info.NOT_FINITE.value)
FAILED = tl.constexpr(Info.FAILED.value)


class Call(NamedTuple):
    """The parameters of `eigh`, in the order in which a runner passes them."""

    matrices: Parameter  # (batch, n, n), contiguous, at any address.
    upper: Parameter  # 0 or 1. Only that triangle is read.
    values: Parameter  # (batch, n).
    vectors: Parameter  # (batch, n, n), eigenvector j in row j; a null pointer if only values are wanted.
    info: Parameter  # (batch,) int32; written once and never read, because it may be pinned host memory.

    @classmethod
    def declare(cls, schedule: Schedule) -> "Call":
        return cls(*map(schedule.parameter, (schedule.storage, None, schedule.real, schedule.storage, torch.int32)))
