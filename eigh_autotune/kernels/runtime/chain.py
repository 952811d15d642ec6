"""Lets a launch start as the one ahead of it ends, which hides most of the gap between them. It needs sm_90.

A kernel takes part by ending its signature with `CHAINED`, which `compiler.py` fills in, and beginning with `follow`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    """Waits until the writes of the launch ahead can be read."""
    if CHAINED:
        gdc_wait()


@triton.jit
def let_follow(CHAINED: tl.constexpr) -> None:
    """Once all its programs have come here, the next launch may start, and run as far as its own `follow`."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def backwards() -> tl.tensor:
    """This program's matrix, counted from the last, which the launch ahead has left in the cache."""
    return (tl.num_programs(1) - 1 - tl.program_id(1)).to(tl.int64)
