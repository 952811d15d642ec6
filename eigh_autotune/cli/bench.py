"""`eigh-tune bench`."""

from pathlib import Path
from typing import Annotated

import typer

from eigh_autotune import families
from eigh_autotune.benchmark import run
from eigh_autotune.benchmark.run import Results, Row
from eigh_autotune.cli import options, output
from eigh_autotune.cli.output import Cells, err, figure, out
from eigh_autotune.plans.format import Device, versions
from eigh_autotune.solvers import BY_NAME

TUNED = "tuned"
SOLVER_CHOICES = (*BY_NAME, TUNED, "all")


def _parse_family(text: str) -> str:
    try:
        families.generate(text, 0, 0)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return "".join(text.lower().split())


def bench(
    suites: options.Suites = None,
    shapes: options.Shapes = None,
    family: Annotated[
        str | None,
        typer.Option(parser=_parse_family, metavar="NAME", help="The matrices, such as 'dense(2)', rankdef or mixed."),
    ] = None,
    dtypes: options.Dtypes = None,
    accuracy: options.Tier = "full",
    values_only: options.ValuesOnly = False,
    solvers: Annotated[
        list[str] | None,
        typer.Option(
            "--solver",
            parser=options.one_of(SOLVER_CHOICES),
            metavar="NAME",
            help=f"A row for each of these in place of the tuned plan: {', '.join(SOLVER_CHOICES)}. Repeatable.",
        ),
    ] = None,
    gpu: options.Gpu = None,
    device_name: options.DeviceName = None,
    skip: Annotated[int, typer.Option(min=0, metavar="N", help="Leave out the first N cases.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Run no more than N cases.")] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the results here, again after each case.")
    ] = None,
) -> None:
    """Time eigh against the fastest library routine, and check its accuracy. Default: the contest suite."""
    device = options.choose_device(gpu, device_name)
    chosen = options.list_cases(suites, shapes, dtypes, values_only, ["contest"], family)
    chosen = options.fit_cases(chosen, device, named=bool(suites or shapes))
    cases = chosen[skip:][:limit]
    if not cases:
        output.fail(f"--skip {skip} leaves none of the {output.count(len(chosen), 'case')}", 2)
    names = [name for given in solvers or [TUNED] for name in ([TUNED, *BY_NAME] if given == "all" else [given])]
    forced = [None if name == TUNED else name for name in dict.fromkeys(names)]
    if json:
        output.check_writable(json.parent)

    rows: list[Row] = []
    outcomes = run.run_all(cases, device, accuracy, forced)
    try:
        for number, new in enumerate(outcomes, skip + 1):
            rows += new
            if json:
                results = Results(
                    device=Device.of(device),
                    versions=versions(device.type),
                    accuracy=accuracy,
                    rows=rows,
                    means=run.means(rows),
                )
                output.save(json, results.model_dump_json(indent=1) + "\n")
            for row in new:
                err.print(f"[{number}/{skip + len(cases)}] {_name(row)}: {_outcome(row)}", style="dim")
    finally:  # Ctrl-C too ends with the table.
        outcomes.close()
        if not all(row.skipped for row in rows):
            _summarise(rows, Device.of(device), accuracy)
    if all(row.skipped for row in rows):
        output.fail(f"nothing was measured: no chosen solver supports these cases on {Device.of(device)}")
    if any(row.fault for row in rows):
        raise typer.Exit(1)


def _name(row: Row) -> str:
    return " ".join(
        filter(None, [row.shape, row.task, output.variant(row.dtype, row.vectors), row.family, row.requested])
    )


def _outcome(row: Row) -> str:
    return row.fault or row.skipped or f"{figure(row.milliseconds)} ms, {figure(row.speedup)}x"


def _summarise(rows: list[Row], device: Device, accuracy: str) -> None:
    kinds = {output.variant(row.dtype, row.vectors) for row in rows}
    matrices = {row.family for row in rows}
    shared = [next(iter(values)) for values in (kinds, matrices) if len(values) == 1]
    out.print("\n" + ", ".join([str(device), *shared, f"{accuracy} accuracy"]), style="bold")
    forced = any(row.requested for row in rows)
    output.table([_cells(row, len(kinds) > 1, len(matrices) > 1, forced) for row in rows if not row.skipped])

    out.print()
    for row in rows:
        if row.loop_milliseconds and row.milliseconds:
            gain, loop = figure(row.loop_milliseconds / row.milliseconds), figure(row.loop_milliseconds)
            out.print(f"{_name(row)}: {gain}x a loop of torch.linalg.eigh ({loop} ms)")
        if row.fault:
            out.print(f"FAILED {_name(row)}: {row.fault}", style="red")
    for mean in run.means(rows):
        subject = "".join(f"{name}: " for name in (mean.suite, mean.requested) if name not in (None, options.GIVEN))
        cases = output.count(mean.cases, "case")
        out.print(f"{subject}{figure(mean.geometric_mean)}x geometric mean over {cases}, lowest {figure(mean.lowest)}x")
    if skipped := dict.fromkeys(row.requested or "" for row in rows if row.skipped):
        out.print(f"Left out where they do not support the case: {', '.join(skipped)}")


def _cells(row: Row, with_kind: bool, with_family: bool, beside_forced: bool) -> Cells:
    ran = "+".join(dict.fromkeys(choice.solver for choice in row.solvers)) or row.requested or ""
    return {
        "shape": row.shape.replace("+", "\n+"),
        "task": row.task or "",
        "kind": output.variant(row.dtype, row.vectors) * with_kind,
        "family": row.family * with_family,
        "solver": ran.replace("+", "\n+") + " (tuned)" * (beside_forced and not row.requested),
        "ms": figure(row.milliseconds),
        "baseline": (row.baseline or "").replace("cusolver_", "").replace("+", "\n+"),
        "its ms": figure(row.baseline_milliseconds),
        "speed-up": figure(row.speedup, "x"),
        **output.accuracy(row.errors),
        "fallbacks": "" if row.fallbacks is None else str(row.fallbacks),
        "memory": "" if row.memory is None else f"{row.memory:.1f}x",
    }
