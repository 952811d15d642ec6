"""What divide and conquer keeps about a matrix: for each level of the tree, FIELDS lines of N words.

Eigenvalues need only the first and last rows of each group's eigenvectors, so they are all found first, in O(n^2),
and these tables then describe every factor of the eigenvector matrix. A pair is an integer and a float side by side
and takes two lines.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.loads import load_two
from eigh_autotune.kernels.common.numbers import real_type

SECULAR = tl.constexpr(0)  # Pairs (pole, weight), sorted.
ROOT = tl.constexpr(2)  # Pairs (origin, offset), ascending.
CAUCHY = tl.constexpr(4)  # Pairs (pole, recomputed z), in the children's order.
VALUE = tl.constexpr(6)  # The children's eigenvalues on the grid, ascending in each.
RANK = tl.constexpr(7)  # The position of each of those among the sorted poles.
FIRST = tl.constexpr(8)  # The first and last rows of the children's eigenvectors.
LAST = tl.constexpr(9)
NORM = tl.constexpr(10)  # Norms of the columns of z_i / (p_i - root_j).
FIELDS = tl.constexpr(11)


def levels(padded: int) -> int:
    """Merges from single rows to the whole matrix. One more level holds the result."""
    return (padded - 1).bit_length()


@triton.jit
def reals(Words: tl.tensor) -> tl.tensor:
    return Words.to(tl.pointer_type(real_type(Words.dtype.element_ty)))


@triton.jit
def load_pair(Pairs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    integer, real = load_two(Pairs + 2 * index)
    return integer, real.to(real_type(real.dtype), bitcast=True)


@triton.jit
def load_pairs_for_tile(Pairs: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The same by plain loads, which Triton can prefetch, and repeat in the layout of a product's operand."""
    if Pairs.dtype.element_ty == tl.int64:
        return tl.load(Pairs + 2 * index), tl.load(reals(Pairs) + 2 * index + 1)
    else:
        pair = tl.load(Pairs.to(tl.pointer_type(tl.int64)) + index)
        return pair.to(tl.int32), (pair >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def store_pair(Pairs: tl.tensor, index: tl.tensor, integer: tl.tensor, real: tl.tensor, mask: tl.tensor) -> None:
    tl.store(Pairs + 2 * index, integer, mask)
    tl.store(reals(Pairs) + 2 * index + 1, real, mask)
