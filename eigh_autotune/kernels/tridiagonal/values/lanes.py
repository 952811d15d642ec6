"""Lets LANES neighbouring threads share a row's sum, when there are too few rows to keep the chip busy.

Each takes every LANES-th term. In all else they do the same work, and store the same results.
"""

import triton
import triton.language as tl


@triton.jit
def lane(x: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Each thread's place among those that share its row."""
    return 0 if LANES == 1 else tl.arange(0, x.shape[0]) % LANES


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def over_lanes(x: tl.tensor, LANES: tl.constexpr, PRODUCT: tl.constexpr = False) -> tl.tensor:
    """The sum or the product over the threads that share a row, in all of them."""
    if LANES == 1:
        return x
    else:
        parts = x.reshape(x.shape[0] // LANES, LANES)
        whole = tl.reduce(parts, 1, _times) if PRODUCT else tl.sum(parts, 1)
        return whole[:, None].broadcast_to(parts.shape).reshape(x.shape)
