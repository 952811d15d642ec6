"""fp32 products on tensor cores: an operand is a high and a low fp16 part, and a product takes three of the four terms.

Operands are at most 2 in magnitude and are carried times SCALE, which keeps the low part of a unit vector normal.
In memory a row holds its high parts and then its low parts. An fp64 operand is a single part, itself.
A COARSE one (`coarse.py`) is its high part alone, and leaves the room of the low parts unused.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import real_type

SCALE = tl.constexpr(2.0**12)


def part_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float16


@triton.jit
def split(x: tl.tensor, COARSE: tl.constexpr = False) -> tuple[tl.tensor, ...]:
    if x.dtype == tl.float64:
        return (x,)
    elif COARSE:
        return (x.to(tl.float16),)
    else:
        high = x.to(tl.float16)
        return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def joined(parts: tl.tuple) -> tl.tensor:
    if len(parts) == 1:
        return parts[0].to(real_type(parts[0].dtype))
    else:
        return parts[0].to(tl.float32) + parts[1].to(tl.float32)


@triton.jit
def transposed(parts: tl.tuple) -> tuple[tl.tensor, ...]:
    if len(parts) == 1:
        return (parts[0].T,)
    else:
        return parts[0].T, parts[1].T


@triton.jit
def accumulate(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a b, in units of SCALE^2.

    Tensor cores round each addition towards zero. Small terms go first, and where that bias would cost
    orthogonality, callers take short `product`s and add them up themselves.
    """
    if len(a) == 1:
        return tl.dot(a[0], b[0], total, out_dtype=total.dtype)
    else:
        return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], total)))


@triton.constexpr_function
def _product_shape(a: list[int], b: list[int]) -> list[int]:
    return [*list(a)[:-1], b[-1]]


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """a b, in units of SCALE."""
    return accumulate(a, b, tl.zeros(_product_shape(a[0].shape, b[0].shape), real_type(a[0].dtype))) * (1.0 / SCALE)


@triton.jit
def add_product(a: tl.tuple, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a b, in units of SCALE^2. The product is summed by itself first, unless it is COARSE.

    That avoids the bias of `accumulate`, and shortens the runs of equal terms that all round the same way.
    """
    if a[0].dtype == tl.float64:
        # The compiler would fold a bare sum back into the product.
        return tl.fma(accumulate(a, b, tl.zeros_like(total)), 1.0, total)
    elif len(a) == 1:
        return accumulate(a, b, total)
    else:
        return total + accumulate(a, b, tl.zeros_like(total))


@triton.jit
def _leading(x: tl.tensor) -> tl.tensor:
    """x rounded to a multiple of 2^-25 SCALE, in fp64."""
    shift = tl.full([], 1.5 * 2.0**27 * SCALE, tl.float64)
    return (x + shift) - shift


@triton.jit
def add_closely(a: tl.tuple, b: tl.tuple, total: tl.tensor, rest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds a b to `total` + `rest`, with errors that do not grow with the number of terms.

    In fp64 the leading bits multiply and add exactly, for rows of a and columns of b no longer than 2. In fp32 `rest`
    is Kahan's correction.
    """
    if total.dtype == tl.float64:
        x, y = _leading(a[0]), _leading(b[0])
        return accumulate((x,), (y,), total), accumulate((x,), (b[0] - y,), accumulate((a[0] - x,), b, rest))
    else:
        more = accumulate(a, b, rest)
        rounded = total + more
        return rounded, more - (rounded - total)


@triton.jit
def add_gram_closely(a: tl.tuple, total: tl.tensor, rest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`add_closely` for a a', where only the symmetric part of `rest` counts. That saves fp64 a product."""
    if total.dtype == tl.float64:
        x = _leading(a[0])
        return accumulate((x,), (x.T,), total), accumulate((a[0] - x,), ((a[0] + x).T,), rest)
    else:
        return add_closely(a, transposed(a), total, rest)


@triton.jit
def row_start(Parts: tl.tensor, row: tl.tensor, width: tl.tensor) -> tl.tensor:
    return Parts + row * width * (1 if Parts.dtype.element_ty == tl.float64 else 2)


@triton.jit
def load_split(
    Parts: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, COARSE: tl.constexpr = False
) -> tuple[tl.tensor, ...]:
    at = row_start(Parts, rows[:, None], width) + columns[None, :]
    if COARSE or Parts.dtype.element_ty == tl.float64:
        return (tl.load(at),)
    else:
        return tl.load(at), tl.load(at + width)


@triton.jit
def store_split(
    Parts: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, parts: tl.tuple, mask: tl.tensor
) -> None:
    at = row_start(Parts, rows[:, None], width) + columns[None, :]
    for part in tl.static_range(len(parts)):
        tl.store(at + part * width, parts[part], mask)
