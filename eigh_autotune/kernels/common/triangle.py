"""The triangular factor of 64 reflectors, on tensor cores and in units of SCALE (`split.py`)."""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.split import SCALE, product, split

ORDER = tl.constexpr(64)


@triton.jit
def _double(
    inverse: tl.tensor, lower: tl.tensor, apart: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, COARSE: tl.constexpr
) -> tl.tensor:
    """From the inverses of diagonal blocks of 2^FIRST rows to those of 2^END. `apart` is row xor column."""
    for level in range(FIRST, END):
        known = split(inverse, COARSE)
        between = split(tl.where(apart >> level == 1, lower, 0.0), COARSE)
        inverse -= product(split(product(known, between), COARSE), known)
    return inverse


@triton.jit
def invert(gram: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """Inverse of the unit lower triangle, by doubling the size of the diagonal blocks that are inverted.

    The first levels stay within blocks of 16 rows, and are multiplied as such.
    """
    i, j = tl.arange(0, ORDER)[:, None], tl.arange(0, ORDER)[None, :]
    lower, block, k = tl.where(i > j, gram, 0.0), tl.arange(0, ORDER // 16), tl.arange(0, 16)
    on_diagonal, apart = block[:, None, None, None] == block[None, None, :, None], k[None, :, None] ^ k[None, None, :]
    blocks = tl.sum(tl.where(on_diagonal, lower.reshape(ORDER // 16, 16, ORDER // 16, 16), 0.0), 2)
    inverses = _double(tl.where(apart == 0, SCALE, tl.where(apart == 1, -blocks, 0.0)), blocks, apart, 1, 4, COARSE)
    inverse = tl.where(on_diagonal, inverses[:, :, None, :], 0.0).reshape(ORDER, ORDER)
    return _double(inverse, lower, i ^ j, 4, 6, COARSE)
