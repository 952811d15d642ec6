"""`eigh-tune list`, `show`, `verify` and `clear`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from eigh_autotune.cli import options, output
from eigh_autotune.cli.output import Cells, count, err, figure, out
from eigh_autotune.dispatch.explanation import evidence, layout
from eigh_autotune.foundation import settings
from eigh_autotune.foundation.shapes import Shape
from eigh_autotune.interface import tune
from eigh_autotune.measure import gate
from eigh_autotune.plans import reading
from eigh_autotune.plans.format import Device, ForeignPlanError, Plan, PlanError
from eigh_autotune.plans.store import Store, Stored, listing_of
from eigh_autotune.tuning import offline
from eigh_autotune.tuning.offline import RemoteBench
from eigh_autotune.tuning.worker import Worker, WorkerError

SLOWER = 1.25  # A plan that takes this many times its recorded time is pointed out.

Folder = Annotated[
    Path | None,
    typer.Argument(
        exists=True,
        file_okay=False,
        metavar="[DIR]",
        help="A folder of plans. Default: the pinned, cached and shipped ones.",
    ),
]


def select(folder: Path | None, shapes: Sequence[Shape] | None, dtypes: Sequence[torch.dtype] | None) -> list[Stored]:
    """The stored plans that serve these shapes and dtypes, or all of them, in the order to show them."""

    def is_wanted(stored: Stored) -> bool:
        key = stored.plan.key
        fits = not shapes or any(n == key.n and key.batch / 2 < batch <= key.batch for batch, n in shapes)
        return fits and (not dtypes or getattr(torch, key.dtype) in dtypes)

    def place(stored: Stored) -> tuple[object, ...]:
        key = stored.plan.key
        return (
            key.device.type == "cpu",
            str(key.device),
            key.dtype,
            not key.vectors,
            key.accuracy == "fast",
            key.n,
            key.batch,
        )

    return sorted(filter(is_wanted, listing_of(folder) if folder else Store.current().listing()), key=place)


def list_plans(
    folder: Folder = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    everything: Annotated[bool, typer.Option("--all", help="Include devices that are not attached.")] = False,
) -> None:
    """List the stored plans for the attached devices."""
    plans = select(folder, shapes, dtypes)
    here = {Device.of(device): device for device in options.attached()}
    shown = [each for each in plans if everything or folder or each.plan.key.device in here]
    for device in dict.fromkeys(each.plan.key.device for each in shown):
        out.print(str(device), style="bold")
        output.table(
            [_listed(each, folder is None, device in here) for each in shown if each.plan.key.device == device]
        )
        out.print()
    out.print(
        f"{count(len(shown), 'plan')} in {folder}"
        if folder
        else f"{count(len(shown), 'plan')}. The cache is {settings.current().cache}"
    )
    if len(shown) < len(plans):
        out.print(f"{len(plans) - len(shown)} more for other devices: add --all.")
    if missed := sum(len(Store.current().missed(device)) for device in here.values()):
        out.print(f"{count(missed, 'shape')} had no plan: run `eigh-tune --missed`.")


def _listed(stored: Stored, with_source: bool, is_attached: bool) -> Cells:
    plan = stored.plan
    notes = ["cut short"] * plan.cut_short + ["edited"] * plan.is_edited
    notes += ["other libraries"] * (is_attached and plan.is_stale)
    return _named(plan) | output.measurements(plan) | {"source": stored.source * with_source, "note": ", ".join(notes)}


def _named(plan: Plan) -> Cells:
    return {"shape": output.shape(plan), "kind": output.kind(plan.key)}


def show(
    subjects: Annotated[
        list[str] | None, typer.Argument(metavar="[SHAPE|FILE]...", help="Such as 640x512, or a plan's file.")
    ] = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    accuracy: options.Tier = "full",
    values_only: options.ValuesOnly = False,
    gpu: options.Gpu = None,
    device_name: options.DeviceName = None,
) -> None:
    """Show the plan that a shape would run, or the one in a file, with its search. Never tunes."""
    if not (subjects or shapes):
        output.fail("name a shape or a plan's file, as in `eigh-tune show 640x512`", 2)
    files = [Path(text) for text in subjects or () if text.strip().lower().endswith(".json") or os.path.exists(text)]
    wanted = [options.parse_shape(text) for text in subjects or () if Path(text) not in files] + (shapes or [])
    for path in files:
        if path.is_dir():
            output.fail(f"{path} is a folder: `eigh-tune list` shows the plans in one", 2)
        try:
            plan = reading.read(path)
        except PlanError as error:
            output.fail(f"{path}: {error}")
        solver = plan.shown(plan) + ", with the diagonal shortcut" * plan.diagonal_shortcut
        title = f"{' '.join(_named(plan).values())} on {plan.key.device}"
        out.print(layout(title, [("solver", solver), *evidence(plan)]))
    if wanted:
        device = options.choose_device(gpu, device_name)
        for _, case in options.fit_cases(options.list_cases(None, wanted, dtypes, values_only, ()), device, True):
            out.print(
                repr(
                    tune.explain(
                        case.shapes[0], dtype=case.dtype, device=device, vectors=case.vectors, accuracy=accuracy
                    )
                )
            )


def verify(
    folder: Folder = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    gpu: options.Gpu = None,
    device_name: options.DeviceName = None,
    timeout: options.Timeout = offline.TIMEOUT,
) -> None:
    """Measure the accuracy and time of this device's stored plans again. Changes nothing."""
    device = options.choose_device(gpu, device_name)
    plans = [each for each in select(folder, shapes, dtypes) if each.plan.key.device == Device.of(device)]
    damaged = _damaged([folder] if folder else [root for _, root in Store.current().folders()])
    if not plans:
        output.fail(f"there are no plans for {Device.of(device)} to verify; `eigh-tune list --all` shows the others")
    rows, faults = [], []
    with Worker() as worker:
        bench = RemoteBench(worker, timeout)
        for number, (plan, source, path) in enumerate(plans, 1):
            cells, fault = _verified(plan, device, bench)
            rows.append(_named(plan) | {"source": source * (folder is None), "solver": plan.solver} | cells)
            faults += [f"{path}: {fault}"] if fault else []
            err.print(f"[{number}/{len(plans)}] {' '.join(_named(plan).values())}: {cells['result']}", style="dim")
    out.print(f"\n{Device.of(device)}", style="bold")
    output.table(rows)
    out.print()
    for fault in (*faults, *damaged):
        out.print(f"FAILED {fault}", style="red")
    out.print(f"{len(plans) - len(faults)} of {count(len(plans), 'plan')} passed.")
    if faults or damaged:
        raise typer.Exit(1)


def _verified(plan: Plan, device: torch.device, bench: RemoteBench) -> tuple[Cells, str | None]:
    """A plan's row, and why it fails. Being slow is no failure, since the machine may be busy."""
    problem, solver = plan.key.problem(device, plan.batch), plan.build()
    if not solver.supports(problem):
        return {"result": "failed"}, f"{plan.label} does not support it here"
    try:
        bench.prepare(device)
        errors = bench.errors(problem, solver)
        milliseconds = 1e3 * bench.time(problem, solver, math.inf).seconds
    except WorkerError as error:
        return {"result": "failed"}, str(error)
    fault = gate.fault(problem, errors)
    result = "inaccurate" if fault else "ok, but slower" if milliseconds > SLOWER * plan.milliseconds else "ok"
    if not fault and (unmet := plan.unmet(problem)):
        result += f"; could gain from {', '.join(unmet)}"
    times = {"stored ms": figure(plan.milliseconds), "ms now": figure(milliseconds)}
    return times | output.accuracy({name: ratio for name, ratio in errors._asdict().items() if ratio}) | {
        "result": result
    }, fault


def _damaged(folders: list[Path]) -> list[str]:
    """What is wrong with each file that is named like a plan and is none, for this release or another."""
    faults = []
    for path in (path for folder in folders for path in reading.all_in(folder)):
        try:
            reading.read(path)
        except ForeignPlanError:
            pass
        except PlanError as error:
            faults.append(f"{path}: {error}")
    return faults


def clear() -> None:
    """Delete the plans in your cache. Pinned and shipped plans, and any other files, stay."""
    cache = settings.current().cache
    with output.writing(cache):
        removed = Store.current().clear()
        offline.forget_journals(cache)
    out.print(f"Removed {count(removed, 'plan')} from {cache}")
