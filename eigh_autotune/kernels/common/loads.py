"""Loads for code in which each thread follows an address of its own, and that compile quickly.

For every `tl.load` of a tensor, Triton looks for a layout in time that grows as the square of the kernel's length. A
few dozen cost seconds, and there is no better layout to find. It passes over these.
"""

import triton
import triton.language as tl


@triton.jit
def load_one(at: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = at.dtype.element_ty
    if dtype.primitive_bitwidth == 64:
        bits = tl.inline_asm_elementwise("ld.global.b64 $0, [$1];", "=l,l", [at.to(tl.int64)], tl.int64, False, 1)
    else:
        bits = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [at.to(tl.int64)], tl.int32, False, 1)
    return bits.to(dtype, bitcast=True)


@triton.jit
def load_two(at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two neighbouring integers, from an address that is a multiple of their joint size."""
    if at.dtype.element_ty == tl.int64:
        ptx: tl.constexpr = "ld.global.v2.b64 {$0, $1}, [$2];"
        return tl.inline_asm_elementwise(ptx, "=l,=l,l", [at.to(tl.int64)], (tl.int64, tl.int64), False, 1)
    else:
        both = load_one(at.to(tl.pointer_type(tl.int64)))
        return both.to(tl.int32), (both >> 32).to(tl.int32)
