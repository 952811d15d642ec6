"""Matrix products that no setting of the caller's can lower.

torch runs an fp32 product in TF32 or bf16 when a global flag or autocast says so, and a flag that every thread shares
cannot be saved and restored safely. Neither reaches a product in fp64. `matmul` is for solvers, which a search drops
where fp64 is slow. The work around a solve has `routines/products.py`.
"""

from collections.abc import Callable
from typing import Literal

import torch

from eigh_autotune.accuracy import leading_bits, power_of_two, widen
from eigh_autotune.foundation.torch_internals import without_autocast

Precision = Literal["full", "bf16x3"]
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

FAST_DOUBLE = {(6, 0), (7, 0), (8, 0), (9, 0), (10, 0)}  # Other NVIDIA cards run fp64 at 1/32 of fp32's rate, or less.
GRID = 2.0**11


def matmul(a: torch.Tensor, b: torch.Tensor, precision: Precision = "full") -> torch.Tensor:
    """`a @ b`, in the dtype that the two promote to.

    "full" is never below that dtype's grade. "bf16x3" keeps 16 bits of each factor and sums in fp32; it takes two
    batches of fp32 matrices, (batch, m, k) and (batch, k, n).
    """
    if precision == "bf16x3":
        return _split_product(a, b)
    dtype = torch.promote_types(a.dtype, b.dtype)
    wide = torch.promote_types(dtype, torch.float64)
    return (a.to(wide) @ b.to(wide)).to(dtype)


def is_lowered(x: torch.Tensor) -> bool:
    """Whether a global flag has torch's single-precision products on its device take fewer bits."""
    library = torch.backends.cuda if x.is_cuda else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("none", "ieee")


def is_slow_in_double(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) not in FAST_DOUBLE


def close_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for batches in double precision, from three products in single, which no flag may have lowered.

    Each factor is first rounded to single. Rows of `a` and columns of `b` are scaled to a length below 2, so that
    their leading bits multiply and add exactly. The rest are about sqrt(n) / GRID of the whole, as are their errors.
    """

    def split(x: torch.Tensor, axis: int) -> tuple[torch.Tensor, ...]:
        scale = power_of_two(torch.linalg.vector_norm(x, dim=axis, keepdim=True))
        scaled = (x / scale).to(torch.complex64 if x.is_complex() else torch.float32).resolve_conj()
        return scale, scaled, leading_bits(scaled, GRID)

    (rows, x, x1), (columns, y, y1) = split(a, 2), split(b, 1)
    with without_autocast():
        return widen(x1 @ y1).add_((x1 @ (y - y1)).baddbmm_(x - x1, y)).mul_(rows).mul_(columns)


def hermitian_part(a: torch.Tensor) -> torch.Tensor:
    """Exactly Hermitian, and with no overflow."""
    half = 0.5 * a
    return half + half.mH


def _split_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """high high + high low + low high, as one product. bf16 because a global flag can make fp16 sum in fp16."""
    with torch.autocast(a.device.type, enabled=False):
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        left, right = torch.cat((a_low, a_high, a_high), 2), torch.cat((b_high, b_low, b_high), 1)
        if a.is_cuda:
            return torch.bmm(left, right, out_dtype=torch.float32)
        return matmul(left.float(), right.float())  # The CPU has no bf16 product with an fp32 result.


def _split(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    high = x.bfloat16()
    return high, (x - high).bfloat16()
