"""Compiles the kernels of a schedule for a named architecture. Needs no GPU."""

import ast
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon import language as gluon_language
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITCallable

from eigh_autotune.kernels.runtime.schedule import Buffer, Launch, Parameter

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}

# Triton 3.9's extension holds Gluon's layout classes for ever. Through them it holds this module's names, and so its
# own types, which nanobind lists as leaks at exit. Python clears the names of a module that is still alive by then.
gluon_language.BlockedLayout._keeps_alive = getattr(gluon_language, "_semantic", None)


class Variant(NamedTuple):
    """All that a binary depends on. Launches of the same variant share it."""

    kernel: Any
    capability: int
    types: tuple[str, ...]
    multiples_of_16: tuple[int, ...]  # Positions of the arguments that the compiler may take as such.
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, launch: Launch, capability: int) -> "Variant":
        kernel = launch.kernel
        _settle_key(kernel)
        multiples = tuple(
            position
            for position, argument in enumerate(launch.arguments)
            if _is_multiple_of_16(argument) and not kernel.params[position].do_not_specialize
        )
        # Triton 3.10 stops fusing products into sums unless asked.
        settings = {"enable_fp_fusion": True, **launch.settings}
        if "CHAINED" in kernel.arg_names:
            settings["CHAINED"] = settings["launch_pdl"] = capability >= 90
        return cls(kernel, capability, tuple(map(_type_name, launch.arguments)), multiples, tuple(settings.items()))

    def compile(self) -> CompiledKernel:
        names, options = self.kernel.arg_names, dict(self.settings)
        constants = {name: options.pop(name) for name in names[len(self.types) :]}
        signature = dict(zip(names, self.types + ("constexpr",) * len(constants), strict=True))
        hints = {(position,): [["tt.divisibility", 16]] for position in self.multiples_of_16}
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(self.kernel, signature, constants, hints)
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=options)


def _settle_key(function: JITCallable, callers: tuple[str, ...] = ()) -> None:
    """Works out a function's key in Triton's cache, after those of all the functions that it names.

    Triton 3.6 counts a helper's constants in the caller's key only if the helper was hashed earlier. Left to itself, a
    process that meets its kernels in another order gets other keys, and compiles what the cache already holds.
    """
    name = f"{function.__module__}.{function.__qualname__}"
    if name in callers:
        return
    if function.hash is None:
        for node in ast.walk(function.parse()):
            if isinstance(helper := _named(node, function.__globals__), JITCallable):
                _settle_key(helper, (*callers, name))
    _ = function.cache_key  # Waits if another thread is working it out.


def _named(node: ast.AST, scope: dict[str, Any]) -> object:
    """What `name` or `module.name` stands for; None for any other expression."""
    if isinstance(node, ast.Attribute):
        return getattr(_named(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _type_name(argument: Buffer | Parameter | int) -> str:
    if isinstance(argument, int):
        return "i32" if argument < 2**31 else "i64"
    return "i32" if argument.dtype is None else "*" + TYPE_NAMES[argument.dtype]


def _is_multiple_of_16(argument: Buffer | Parameter | int) -> bool:
    if isinstance(argument, Parameter):
        return argument.aligned
    return (argument if isinstance(argument, int) else argument.offset) % 16 == 0
