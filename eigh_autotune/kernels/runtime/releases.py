"""What kernels know of Triton's insides, and where one release needs other code to pick a good layout."""

from typing import TypeAlias

import triton
import triton.language as tl

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

TensorOrTuple: TypeAlias = tl.core.base_value  # A jit function takes no union as an annotation.

SHARED_BASE = tl.constexpr("mov.u32 $0, global_smem;")  # PTX for the start of a program's shared memory.

# Where it sees no order in a tile's addresses, it lays a warp down a column. Later releases lay it along a row.
WARPS_RUN_DOWN = tl.constexpr(_RELEASE == (3, 6))
# It makes the two parts of a split operand in different layouts, and so works out the operand twice.
SPLITS_TWICE = tl.constexpr(_RELEASE == (3, 8))
