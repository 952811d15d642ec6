"""`eigh-tune warm`."""

import os
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import torch
import typer
from rich.progress import track

from eigh_autotune.cli import options, output
from eigh_autotune.cli.output import err, out
from eigh_autotune.dispatch import foresight, proof, select
from eigh_autotune.dispatch.foresight import Card
from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.plans.format import Device, describe
from eigh_autotune.problem import Problem
from eigh_autotune.routines import usual
from eigh_autotune.solvers.tridiagonal import LARGEST

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.compiler import Variant


def warm(
    shapes: options.Shapes = None,
    suites: options.Suites = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="The card, such as H100. It need not be attached.")
    ] = None,
    device_name: options.DeviceName = None,
    dtypes: options.Dtypes = None,
    accuracy: options.Tier = "full",
    values_only: options.ValuesOnly = False,
) -> None:
    """Compile the kernels for the given shapes, or else for all shapes, into Triton's cache.

    With the card attached, the kernels of the given shapes are proven too.
    """
    if find_spec("triton") is None:
        output.fail("the kernels need Triton, which is not installed")
    from eigh_autotune.kernels.runtime import compiler

    device, cards = _choose_cards(gpu, device_name)
    if shapes or suites:
        cases = options.list_cases(suites, shapes, dtypes, values_only, ())
        problems = [each for _, case in cases for each in case.calls(foresight.ANY_GPU, accuracy, foresight.has_kernel)]
    else:
        vectors = [False] if values_only else [True, False]
        problems = list(foresight.every_problem(dtypes or [torch.float32, torch.float64], vectors, accuracy))
    names = ", ".join(card.device.name for card in cards)
    sizes = dict.fromkeys(problem._replace(batch=1) for problem in problems)
    solves = (each for card in cards for problem in problems for each in foresight.schedules(problem, card))
    around = (each for card in cards for problem in sizes for each in usual.schedules(problem, card.hardware))
    variants = list(
        dict.fromkeys(each for schedule in chain(solves, around) for each in compiler.variants_of(schedule))
    )
    if not variants:
        output.fail(f"nothing to compile: the kernels take matrices up to n = {LARGEST}", 2)
    output.check_writable(compiler.cache_folder())
    err.print(f"Compiling {output.count(len(variants), 'kernel')} for {names}")
    try:
        compiled = compiler.compile_all(variants, len(os.sched_getaffinity(0)))
        for _ in track(compiled, "", len(variants), console=err, transient=True, disable=not err.is_terminal):
            pass
        if device:
            _try_out(device, variants, problems if shapes or suites else [])
    except KernelError as error:
        output.fail(str(error))
    out.print(f"{output.count(len(variants), 'kernel')} for {names} in {compiler.cache_folder()}")


def _choose_cards(gpu: str | None, device_name: str | None) -> tuple[torch.device | None, list[Card]]:
    """The attached GPU that is meant and its card, or else None and all the known cards of that name."""
    is_here = any(options.is_called(Device.of(each).name, gpu or "") for each in options.attached()[:-1])
    if gpu is None or is_here or device_name:
        device = options.choose_device(gpu, device_name)
        if device.type != "cuda":
            output.fail("a CPU has no kernels to compile. Name the card that will run them, as in --gpu H100", 2)
        return device, [Card(Device.of(device), Hardware.of(device))]
    known = foresight.known_cards()
    if cards := [card for card in known if options.is_called(card.device.name, gpu)]:
        return None, cards
    names = "".join(f"\n  {card.device.name}" for card in known)
    output.fail(f"no GPU called {gpu!r} is attached or known. Attach it, or pin a plan made on it. Known:{names}", 2)


def _try_out(device: torch.device, variants: list["Variant"], problems: list[Problem]) -> None:
    """Loading a kernel builds its C entry point, which Triton caches too."""
    from eigh_autotune.kernels.runtime.launcher import load_all

    load_all(variants, device)
    for problem in problems:
        here = problem._replace(device=device)
        err.print(f"Proving {describe(here)}", style="dim")
        proof.proven(select.explain(here).solver, here)
