"""Compiles the kernels of a schedule for a named architecture. Needs no GPU."""

from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon._runtime import GluonASTSource

from eigh_autotune.kernels.schedule import Buffer, Launch, Parameter

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int32: "i32",
    torch.int64: "i64",
}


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
        multiples = tuple(
            position
            for position, argument in enumerate(launch.arguments)
            if _is_multiple_of_16(argument) and not kernel.params[position].do_not_specialize
        )
        # Triton 3.10 stops fusing products into sums unless asked.
        settings = {"enable_fp_fusion": True, "launch_cooperative_grid": launch.team > 1, **launch.settings}
        return cls(kernel, capability, tuple(map(_type_name, launch.arguments)), multiples, tuple(settings.items()))

    def compile(self) -> CompiledKernel:
        names, options = self.kernel.arg_names, dict(self.settings)
        constants = {name: options.pop(name) for name in names[len(self.types) :]}
        signature = dict(zip(names, self.types + ("constexpr",) * len(constants), strict=True))
        hints = {(position,): [["tt.divisibility", 16]] for position in self.multiples_of_16}
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(self.kernel, signature, constants, hints)
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=options)


def _type_name(argument: Buffer | Parameter | int) -> str:
    if isinstance(argument, int):
        return "i32" if argument < 2**31 else "i64"
    return "i32" if argument.dtype is None else "*" + TYPE_NAMES[argument.dtype]


def _is_multiple_of_16(argument: Buffer | Parameter | int) -> bool:
    if isinstance(argument, Parameter):
        return False
    return (argument if isinstance(argument, int) else argument.offset) % 16 == 0
