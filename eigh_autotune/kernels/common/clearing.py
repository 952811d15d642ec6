"""Workspace that starts as zeros."""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule

BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["count"])
def _clear(Words: tl.tensor, count: tl.tensor, CHAINED: tl.constexpr = False) -> None:
    follow(CHAINED)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Words + i, 0, i < count)


def cleared(schedule: Schedule, dtype: torch.dtype, count: int) -> Buffer:
    words = schedule.reserve(dtype, count)
    schedule.launch(_clear, triton.cdiv(count, BLOCK.value), words, count)
    return words
