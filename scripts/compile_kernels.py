"""Compiles every kernel for each supported architecture. Needs no GPU.

    python scripts/compile_kernels.py [--arch 90]... [--reductions] [--jobs N]

Fails if a kernel does not compile or does not fit the card, if a reduction's step has gained spills, or if a jit
function of the package is never reached.
"""

import argparse
import ast
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product
from math import prod
from pkgutil import walk_packages
from unittest import mock

import spills
import torch
import triton
from triton.runtime import JITFunction

import eigh_autotune
from eigh_autotune.kernels.runtime import cards
from eigh_autotune.kernels.runtime.compiler import Variant
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.problem import Problem
from eigh_autotune.routines import usual
from eigh_autotune.solvers import SOLVERS, KernelSolver, Tridiagonal
from eigh_autotune.tuning.space import Space

GPU = torch.device("cuda", 0)
NAMES = ("A100-SXM4-80GB", "L40S", "H200", "B200", "GeForce RTX 5090")
CARDS = {card.capability: card for card in (cards.CARDS[f"NVIDIA {name}"] for name in NAMES)}
KNOBS_ON = 90  # The one architecture for which knobs are moved from their defaults.
REGISTERS, RESERVED_SHARED, TENSOR_COLUMNS = 65536, 1024, 512  # Of one processor, on all of these.

# (batch, n). The last is too large for any card's registers, and so passes through every stage of the reduction.
SHAPES = [(1000, 3), (1000, 16), (1000, 31), (1000, 64), (1000, 129), (640, 512), (1, 4097)]
FAST_SHAPES = [(640, 200), (640, 1024), (1, 4097)]
COMPLEX_CASES = [
    *((torch.complex64, *shape) for shape in [(1000, 3), (1000, 16), (1, 2049)]),
    *((torch.complex128, *shape) for shape in [(1000, 64), (1, 2049)]),
]
BANDED_CASES = [(torch.float32, 8192), (torch.float64, 12288), (torch.complex64, 4096), (torch.complex128, 4096)]
ROUTINE_SIZES = [3, 128, 64, 512]
KNOB_SHAPES = [(1000, 3), (1000, 31), (640, 1024)]

_variants: list[Variant] = []  # Workers inherit it, since a kernel cannot be pickled.
_waiting: dict[Variant, int] = {}  # The most programs of each that wait for one another.


def direct(solver: KernelSolver) -> KernelSolver:
    return solver.model_copy(update={"reduction": "direct"}) if isinstance(solver, Tridiagonal) else solver


def settings(capability: int) -> Iterator[tuple[KernelSolver, Problem]]:
    """Each kernel solver's defaults, and what a search would try first: every knob moved by itself."""
    for kind in SOLVERS:
        if issubclass(kind, KernelSolver):
            for dtype, shape, vectors in product((torch.float32, torch.float64), SHAPES, (True, False)):
                problem = Problem(GPU, dtype, *shape, vectors)
                yield direct(kind.default(problem)), problem
            for dtype, *shape in COMPLEX_CASES:
                problem = Problem(GPU, dtype, *shape)
                yield direct(kind.default(problem)), problem
            for dtype, n in BANDED_CASES:
                problem = Problem(GPU, dtype, 1, n)
                yield kind.default(problem), problem
            for shape in FAST_SHAPES:
                problem = Problem(GPU, torch.float32, *shape, accuracy="fast")
                yield direct(kind.default(problem)), problem
            for shape in KNOB_SHAPES if capability == KNOBS_ON else ():
                problem = Problem(GPU, torch.float32, *shape)
                yield from ((each, problem) for each in Space(kind, problem, "", None).around(kind.default(problem)))


def schedules(capability: int) -> Iterator[Schedule]:
    card = CARDS[capability]
    yield from (solver.schedule(problem, card) for solver, problem in settings(capability) if solver.supports(problem))
    for n in ROUTINE_SIZES if capability == KNOBS_ON else ROUTINE_SIZES[-2:]:
        yield from usual.schedules(Problem(GPU, torch.float32, 640, n), card)
    for dtype in torch.float32, torch.float64, torch.complex64:
        problem = Problem(GPU, dtype, 640, 512, vectors=False)
        yield Tridiagonal.default(problem).schedule_subset(problem, card, problem.batch, range(16))


def collect(capabilities: Iterable[int], reductions: bool) -> None:
    with mock.patch.object(KernelSolver, "supports", lambda solver, problem: solver.takes(problem)):  # As if attached.
        for capability in capabilities:
            for launch in (launch for schedule in schedules(capability) for launch in schedule.launches):
                variant = Variant.of(launch, capability)
                programs = prod(launch.grid) if launch.settings.get("launch_cooperative_grid") else 0
                _waiting[variant] = max(_waiting.get(variant, 0), programs)
    _variants.extend(variant for variant in _waiting if spills.is_watched(variant) or not reductions)


def fault(index: int) -> str | None:
    """Why a variant could not run on its card, if anything."""
    variant = _variants[index]
    card, waiting = CARDS[variant.capability], _waiting[variant]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())  # A failing pass prints the whole module, from C++.
        try:
            kernel = variant.compile()
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            log.seek(0)
            return f"{type(error).__name__}: {str(error).strip()[-400:]} {log.readline().strip()[:200]}"
    needs = kernel.metadata
    if needs.launch_pdl and "griddepcontrol.wait" not in kernel.asm["ptx"]:
        return "may start before the launch ahead has ended, and never waits for it"
    if needs.shared > card.shared_memory:
        return f"needs {needs.shared} bytes of shared memory, and a program gets {card.shared_memory}"
    if (needs.tmem_size or 0) > TENSOR_COLUMNS:
        return f"needs {needs.tmem_size} columns of tensor memory, and a program gets {TENSOR_COLUMNS}"
    by_shared = (card.shared_memory + RESERVED_SHARED) // (needs.shared + RESERVED_SHARED)
    by_registers = REGISTERS // (32 * needs.num_warps * (needs.maxnreg or 255))
    if waiting > (room := min(by_shared, by_registers) * card.processors):
        return f"{waiting} programs wait for each other, and the card holds {room}"
    return spills.fault(variant, kernel) if spills.is_watched(variant) else None


def never_reached(kernels: Iterable[JITFunction]) -> set[JITFunction]:
    """The package's jit functions that are neither among these kernels nor named, at any depth, by one of them."""
    found = walk_packages(eigh_autotune.__path__, "eigh_autotune.")
    modules = [import_module(each.name) for each in found if not each.name.endswith(".__main__")]
    left = {each for module in modules for each in vars(module).values() if isinstance(each, JITFunction)}
    waiting = list(kernels)
    while waiting:
        if (function := waiting.pop()) in left:
            left.remove(function)
            names = (node.id for node in ast.walk(function.parse()) if isinstance(node, ast.Name))
            waiting += [each for name in names if isinstance(each := function.__globals__.get(name), JITFunction)]
    return left


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, choices=CARDS, action="append", help="only this one; may be repeated")
    parser.add_argument("--reductions", action="store_true", help="only the kernels whose spills are counted")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="compilers at work at once")
    options = parser.parse_args()
    began = time.monotonic()
    collect(options.arch or CARDS, options.reductions)
    counts = Counter(variant.capability for variant in _variants)
    print(f"Triton {triton.__version__}:", ", ".join(f"{n} for sm_{arch}" for arch, n in counts.items()), flush=True)

    missed = never_reached(variant.kernel for variant in _waiting)
    for name in sorted(map(name_of, missed)):
        print(f"FAILED {name}: no schedule here reaches it", flush=True)
    failures = len(missed)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for variant, why in zip(_variants, pool.map(fault, range(len(_variants))), strict=True):
            if why:
                failures += 1
                constants = ", ".join(f"{name}={value}" for name, value in variant.settings)
                kernel = f"{name_of(variant.kernel)}({variant.types[0]}, {constants})"
                print(f"FAILED sm_{variant.capability} {kernel}: {why}", flush=True)
    print(f"{len(_variants)} variants, {failures} failures, {time.monotonic() - began:.0f} s")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
