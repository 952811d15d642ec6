"""What kernels know of Triton's insides, and where one release needs other code than the rest."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import triton
import triton.language as tl
from triton.compiler import code_generator

_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))

TensorOrTuple: TypeAlias = tl.core.base_value  # A jit function takes no union as an annotation.

SHARED_BASE = tl.constexpr("mov.u32 $0, global_smem;")  # PTX for the start of a program's shared memory.

# Where it sees no order in a tile's addresses, it lays a warp down a column. Later releases lay it along a row.
WARPS_RUN_DOWN = tl.constexpr(_RELEASE == (3, 6))
# It makes the two parts of a split operand in different layouts, and so works out the operand twice.
SPLITS_TWICE = tl.constexpr(_RELEASE == (3, 8))


@contextmanager
def distinct_helpers() -> Iterator[None]:
    """Triton 3.6 names a helper by its flattened arguments, so f(x, (y, z)) would run the body of f((x, y), z).

    Inside, a name also says how they are nested. Only one thread may be inside at a time.
    """
    if _RELEASE != (3, 6):
        yield
        return
    flat_name = code_generator.mangle_fn

    def full_name(*arguments: Any) -> str:
        paths = sys._getframe(1).f_locals.get("args_path", ())
        return flat_name(*arguments) + "".join("_" + "x".join(map(str, path)) for path in paths if len(path) > 1)

    code_generator.mangle_fn = full_name
    try:
        yield
    finally:
        code_generator.mangle_fn = flat_name
