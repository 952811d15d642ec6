"""Compiles the kernels of a schedule for a named architecture. Needs no GPU."""

import ast
import gc
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.experimental.gluon import language as gluon_language
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import JITCallable

from eigh_autotune.foundation.failures import Failure, blame_kernels
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.kernels.runtime.releases import distinct_helpers
from eigh_autotune.kernels.runtime.schedule import Buffer, Launch, Parameter, Schedule

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.complex64: "fp32",  # Kernels address the parts.
    torch.complex128: "fp64",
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
        # Triton 3.10 stops fusing products into sums unless asked. Checks for overflow are built only to be dropped.
        settings = {"enable_fp_fusion": True, "sanitize_overflow": False, **launch.settings}
        if "CHAINED" in kernel.arg_names:
            settings["CHAINED"] = settings["launch_pdl"] = capability >= 90
        return cls(kernel, capability, tuple(map(_type_name, launch.arguments)), multiples, tuple(settings.items()))

    def compile(self) -> CompiledKernel:
        return self._compile(_in_turn)

    def is_cached(self) -> bool:
        try:
            self._compile(_decline)
        except _Declined:
            return False
        return True

    def _compile(self, around_first_step: Callable[..., Any]) -> CompiledKernel:
        names, options = self.kernel.arg_names, dict(self.settings)
        constants = {name: options.pop(name) for name in names[len(self.types) :]}
        signature = dict(zip(names, self.types + ("constexpr",) * len(constants), strict=True))
        hints = {(position,): [["tt.divisibility", 16]] for position in self.multiples_of_16}
        source = (GluonASTSource if self.kernel.is_gluon() else ASTSource)(self.kernel, signature, constants, hints)
        source.make_ir = partial(around_first_step, source.make_ir)
        return triton.compile(source, target=GPUTarget("cuda", self.capability, 32), options=options)


def variants_of(schedule: Schedule) -> list[Variant]:
    """One for each launch."""
    return [Variant.of(launch, schedule.hardware.capability) for launch in schedule.launches]


def slowest_first(variants: Sequence[Variant]) -> list[Variant]:
    """Kernels with more warps hold larger tiles, which take longer to compile. Gluon's are slow in the first step."""
    return sorted(variants, key=lambda each: (-dict(each.settings).get("num_warps", 4), each.kernel.is_gluon()))


_first_steps: dict[int, threading.Lock] = {}  # By process, since a fork may copy one that is held.


def _in_turn(first_step: Callable[..., Any], *arguments: Any) -> Any:
    """The step from Python source holds the GIL, and the later ones do not. Side by side, all would end it last.

    It also saves and restores the filters on warnings, which threads would spoil for each other. Collecting
    garbage meanwhile would take a sixth of its time.
    """
    with _first_steps.setdefault(os.getpid(), threading.Lock()), distinct_helpers():
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return first_step(*arguments)
        finally:
            if was_collecting:
                gc.enable()


class _Declined(Exception):
    pass


def _decline(*_: Any) -> None:
    raise _Declined


def compile_together(needed: Schedule, likely: Iterable[Schedule]) -> None:
    """If a schedule is still to be compiled, takes others along on the cores that it would leave idle."""
    variants = variants_of(needed)
    if not all(variant.is_cached() for variant in variants):
        variants = list(dict.fromkeys([*variants, *(each for schedule in likely for each in variants_of(schedule))]))
        in_threads(Variant.compile, variants, len(variants))


def cache_folder() -> Path:
    return Path(triton.knobs.cache.dir)


_inherited: list[Variant] = []  # A kernel cannot be pickled.


def compile_all(variants: Sequence[Variant], processes: int) -> Iterator[None]:
    """Fills the cache from forked processes, and yields once for each variant. Raises `KernelError`."""
    _inherited[:] = slowest_first(variants)
    pool = ProcessPoolExecutor(min(processes, len(variants)), multiprocessing.get_context("fork"))
    try:
        yield from pool.map(_compile_inherited, range(len(variants)))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile_inherited(index: int) -> None:
    try:
        _inherited[index].compile()
    except Exception as error:
        blame_kernels(Failure.COMPILING, error)


def _settle_key(function: JITCallable, callers: tuple[str, ...] = ()) -> None:
    """Works out a function's key in Triton's cache, after those of all the functions that it names.

    Triton 3.6 counts a helper's constants in the caller's key only if the helper was hashed earlier. Left to itself, a
    process that meets its kernels in another order gets other keys, and compiles what the cache already holds.
    A kernel must not reach two constants of one name and different values: Triton orders those by their addresses.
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
