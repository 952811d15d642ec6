"""Scalar arithmetic that the kernels share, for fp32 and fp64 alike."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.constexpr_function
def by_width(dtype: tl.dtype, narrow: object, wide: object) -> object:
    """`narrow` for a 32-bit type and `wide` for a 64-bit one."""
    return wide if dtype.primitive_bitwidth == 64 else narrow


@triton.jit
def rough_inverse(x: tl.tensor) -> tl.tensor:
    """20 bits of 1 / x, in fp64."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f64 $0, $1;", "=d,d", [x], tl.float64, True, 1)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Two units in the last place, where b and its inverse are normal numbers. Unlike `/` it has no slow path."""
    if b.dtype == tl.float64:
        inverse = rough_inverse(b)
        error = 1.0 - b * inverse
        return a * (inverse + inverse * (error + error * error))
    else:
        return libdevice.fast_dividef(a, b)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def inverse_root(x: tl.tensor) -> tl.tensor:
    """The hardware's estimate after one Newton step."""
    y = tl.rsqrt(x)
    return y + 0.5 * y * (1.0 - (x * y) * y)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """The bits of |x|. They order as |x| does, with Inf and NaN above all numbers, so a maximum keeps them."""
    if x.dtype == tl.float64:
        return x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def is_finite(bits: tl.tensor) -> tl.tensor:
    """Takes a `magnitude`."""
    return bits < by_width(bits.dtype, 0x7F800000, 0x7FF0000000000000)


@triton.jit
def scale_pair(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Powers of two, both normal: `down` brings a `magnitude` to about 1, and `up` undoes that."""
    real: tl.constexpr = real_type(bits.dtype)
    mantissa: tl.constexpr = by_width(bits.dtype, 23, 52)
    bias: tl.constexpr = by_width(bits.dtype, 127, 1023)
    exponent = tl.minimum(tl.maximum(bits >> mantissa, 1), 2 * bias - 1)
    return ((2 * bias - exponent) << mantissa).to(real, bitcast=True), (exponent << mantissa).to(real, bitcast=True)


@triton.constexpr_function
def word_type(dtype: tl.dtype) -> tl.dtype:
    """The integer as wide as `dtype`."""
    return tl.int64 if dtype.primitive_bitwidth == 64 else tl.int32


@triton.constexpr_function
def real_type(dtype: tl.dtype) -> tl.dtype:
    """The float as wide as `dtype`."""
    return tl.float64 if dtype.primitive_bitwidth == 64 else tl.float32


def tiles(blocks: int) -> int:
    """In the lower triangle of so many block rows."""
    return blocks * (blocks + 1) // 2


tile_count = triton.jit(tiles)


@triton.jit
def tile_position(member: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Block row and column of a tile of the lower triangle, counted row by row."""
    row = ((tl.sqrt(8.0 * member + 3.0) - 1.0) * 0.5).to(tl.int32)  # 1 would be exact; 3 leaves room for rounding.
    return row, member - row * (row + 1) // 2
