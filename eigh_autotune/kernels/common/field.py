"""Arithmetic on the entries of a matrix, so that one source serves real and complex ones.

A real number is a tensor, and a complex one is a pair of tensors: its real and its imaginary part. The two kinds mix.
On real numbers each function is the plain operation, and costs nothing. Memory holds the parts side by side, and
pointers count in parts: an entry takes 1 + COMPLEX of them.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import by_width, inverse_root, magnitude
from eigh_autotune.kernels.runtime.releases import TensorOrTuple

Number: TypeAlias = TensorOrTuple


@triton.constexpr_function
def is_complex(x: Number) -> bool:
    return isinstance(x, tuple | tl.tuple)


@triton.jit
def each(LINEAR: tl.constexpr, x: Number, others: tl.tuple) -> Number:
    """LINEAR(part, *others) for each part."""
    if is_complex(x):
        return LINEAR(x[0], *others), LINEAR(x[1], *others)
    else:
        return LINEAR(x, *others)


@triton.jit
def promoted(x: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    """A loop must start with the kind of number that it goes on with."""
    if COMPLEX:
        return x, tl.zeros_like(x)
    else:
        return x


@triton.jit
def real_part(x: Number) -> tl.tensor:
    if is_complex(x):
        return x[0]
    else:
        return x


@triton.jit
def conjugate(x: Number, WHEN: tl.constexpr = True) -> Number:
    """Triton makes -x a subtraction. A product by -1 folds into the instruction that uses it."""
    if is_complex(x) and WHEN:
        return x[0], x[1] * -1.0
    else:
        return x


@triton.jit
def negative(x: Number) -> Number:
    if is_complex(x):
        return x[0] * -1.0, x[1] * -1.0
    else:
        return -x


@triton.jit
def times_i(x: tl.tuple) -> tl.tuple:
    return x[1] * -1.0, x[0]


@triton.jit
def plus(a: Number, b: Number) -> Number:
    """Of two numbers of one kind."""
    if is_complex(a):
        return a[0] + b[0], a[1] + b[1]
    else:
        return a + b


@triton.jit
def minus(a: Number, b: Number) -> Number:
    """Of two numbers of one kind."""
    if is_complex(a):
        return a[0] - b[0], a[1] - b[1]
    else:
        return a - b


@triton.jit
def times(a: Number, b: Number) -> Number:
    if is_complex(a) and is_complex(b):
        return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
    elif is_complex(a):
        return a[0] * b, a[1] * b
    elif is_complex(b):
        return a * b[0], a * b[1]
    else:
        return a * b


@triton.jit
def fma(a: Number, b: Number, c: Number) -> Number:
    """a b + c, for numbers of one kind. The fused operations are spelled out so that every copy rounds alike."""
    if is_complex(a):
        return tl.fma(a[0], b[0], tl.fma(a[1] * -1.0, b[1], c[0])), tl.fma(a[0], b[1], tl.fma(a[1], b[0], c[1]))
    else:
        return tl.fma(a, b, c)


@triton.jit
def inner(a: Number, b: Number) -> tl.tensor:
    """The real part of conjugate(a) b, for numbers of one kind."""
    if is_complex(a):
        return tl.fma(a[0], b[0], a[1] * b[1])
    else:
        return a * b


@triton.jit
def select(condition: tl.tensor, a: Number, b: Number) -> Number:
    if is_complex(a) and is_complex(b):
        return tl.where(condition, a[0], b[0]), tl.where(condition, a[1], b[1])
    elif is_complex(a):
        return tl.where(condition, a[0], b), tl.where(condition, a[1], 0.0)
    elif is_complex(b):
        return tl.where(condition, a, b[0]), tl.where(condition, 0.0, b[1])
    else:
        return tl.where(condition, a, b)


@triton.jit
def size(x: Number) -> tl.tensor:
    """The `magnitude` of the larger part."""
    if is_complex(x):
        return tl.maximum(magnitude(x[0]), magnitude(x[1]))
    else:
        return magnitude(x)


@triton.jit
def phase(x: tl.tuple) -> tl.tuple:
    """x / |x| for a complex x whose square is finite, and 1 where that underflows."""
    square = inner(x, x)
    return select(square > by_width(square.dtype, 2.0**-120, 2.0**-1016), times(x, inverse_root(square)), 1.0)


@triton.jit
def summed(x: Number, AXIS: tl.constexpr = None) -> Number:
    if is_complex(x):
        return tl.sum(x[0], AXIS), tl.sum(x[1], AXIS)
    else:
        return tl.sum(x, AXIS)


@triton.jit
def expanded(x: Number, AXIS: tl.constexpr) -> Number:
    if is_complex(x):
        return x[0].expand_dims(AXIS), x[1].expand_dims(AXIS)
    else:
        return x.expand_dims(AXIS)


@triton.jit
def gathered(x: Number, index: tl.tensor, AXIS: tl.constexpr) -> Number:
    if is_complex(x):
        return tl.gather(x[0], index, AXIS), tl.gather(x[1], index, AXIS)
    else:
        return tl.gather(x, index, AXIS)


@triton.jit
def transpose(x: Number) -> Number:
    if is_complex(x):
        return x[0].T, x[1].T
    else:
        return x.T


@triton.jit
def adjoint(x: Number) -> Number:
    """Of a batch of tiles."""
    if is_complex(x):
        return x[0].permute(0, 2, 1), x[1].permute(0, 2, 1) * -1.0
    else:
        return x.permute(0, 2, 1)


@triton.jit
def part_range(first: tl.tensor, ENTRIES: tl.constexpr, COMPLEX: tl.constexpr) -> tl.tensor:
    """The parts of consecutive entries. A wide tile is best read and written through them, in long accesses."""
    return first * (1 + COMPLEX) + tl.arange(0, ENTRIES * (1 + COMPLEX))


@triton.jit
def from_parts(x: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    """Of a line, or the rows of a tile, as memory holds them."""
    if COMPLEX and len(x.shape) == 1:
        return tl.split(x.reshape(x.shape[0] // 2, 2))
    elif COMPLEX:
        return tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    else:
        return x


@triton.jit
def to_parts(x: Number) -> tl.tensor:
    if is_complex(x):
        return tl.interleave(x[0], x[1])
    else:
        return x


@triton.jit
def load(at: tl.tensor, mask: tl.tensor, COMPLEX: tl.constexpr) -> Number:
    """With 0 where masked."""
    if COMPLEX:
        return tl.load(at, mask, 0.0), tl.load(at + 1, mask, 0.0)
    else:
        return tl.load(at, mask, 0.0)


@triton.jit
def store(at: tl.tensor, x: Number, mask: tl.tensor) -> None:
    tl.store(at, real_part(x), mask)
    if is_complex(x):
        tl.store(at + 1, x[1], mask)
