"""What kernels know of Triton's insides, and where one release needs other code than the rest."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeAlias

import triton
import triton.language as tl
from triton.compiler import code_generator
from triton.runtime import build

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


def _keep_entry_points_apart() -> None:
    """Triton 3.6 gives every kernel's C entry point one module name, and Python refills a module that is loaded again.

    So threads that load kernels side by side could get each other's entry points, and launch with the wrong arguments.
    """
    load, locks = build._load_module_from_path, dict[int, threading.Lock]()  # By process: a fork may copy a held one.

    def load_apart(name: str, path: str) -> ModuleType:
        with locks.setdefault(os.getpid(), threading.Lock()):
            sys.modules.pop(name, None)
            return load(name, path)

    build._load_module_from_path = load_apart


if _RELEASE == (3, 6):
    _keep_entry_points_apart()
