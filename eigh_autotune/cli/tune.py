"""`eigh-tune` itself."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich import progress as rich_progress

from eigh_autotune.cli import options, output
from eigh_autotune.cli.output import Cells, err, figure, out
from eigh_autotune.foundation import settings
from eigh_autotune.plans.format import Device, Key, Plan, versions
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.tuning import offline
from eigh_autotune.tuning.offline import Outcome, RemoteBench
from eigh_autotune.tuning.progress import Progress
from eigh_autotune.tuning.worker import Worker, WorkerError

STANDARD = ("contest", "wide", "optimizer")
FIRST_USE_BUDGETS = 3  # Nobody's application is waiting, so the default budget is this many of first use's.
INTERRUPTED = 130


def tune(
    context: typer.Context,
    gpu: options.Gpu = None,
    device_name: options.DeviceName = None,
    shapes: options.Shapes = None,
    suites: options.Suites = None,
    missed: Annotated[
        bool, typer.Option("--missed", help="Tune the shapes for which applications had to borrow a plan.")
    ] = False,
    dtypes: options.Dtypes = None,
    accuracy: options.Tier = "full",
    values_only: options.ValuesOnly = False,
    budget: Annotated[
        float | None,
        typer.Option(
            parser=options.parse_seconds, metavar="SECONDS", help="For each shape. Default: 60 on a GPU, 15 on a CPU."
        ),
    ] = None,
    timeout: options.Timeout = offline.TIMEOUT,
    folder: Annotated[
        Path | None,
        typer.Option("--out", file_okay=False, metavar="DIR", help="Save plans here instead of in the cache."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Search afresh even where a finished plan exists.")] = False,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Tune eigh_autotune ahead of time, and look after its plans.

    Without a command, tunes the given shapes, or else the standard ones, and saves a plan for each.
    """
    try:
        config = settings.current()
    except ValueError as error:
        output.fail(str(error), 2)
    if version:
        out.print(f"eigh-tune {versions('cpu').get('eigh-autotune', '(not installed)')}")
        raise typer.Exit
    if command := context.invoked_subcommand:
        _refuse_given(context, list(context.params), f"goes after the command: eigh-tune {command} ...")
        return

    device = options.choose_device(gpu, device_name)
    problems = Store.current().missed(device) if missed else []
    if shapes or suites or not missed:
        cases = options.list_cases(suites, shapes, dtypes, values_only, STANDARD)
        cases = options.fit_cases(cases, device, named=bool(suites or shapes))
        problems += [problem for _, case in cases for problem in case.calls(device, accuracy)]
    else:
        _refuse_given(
            context, ["dtypes", "accuracy", "values_only"], "has no effect on --missed, which tunes what was missed"
        )
    if not problems:
        out.print(f"No missed shapes are recorded for {Device.of(device)} in {config.cache}")
        return
    problems.sort(key=lambda problem: (str(problem.dtype), problem.n))  # Neighbours share their probe matrices.
    seconds = budget or FIRST_USE_BUDGETS * config.budget_for(device)
    target = settings.parse("cache", folder) if folder else config.cache
    run(problems, lambda _: seconds, target, force, timeout, f"up to {seconds:g} s each")


def _refuse_given(context: typer.Context, names: list[str], complaint: str) -> None:
    """An option that would be ignored is an error."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source and source.name == "COMMANDLINE":
            output.fail(f"{parameter.opts[0]} {complaint}", 2)


def run(
    problems: Sequence[Problem],
    budget: Callable[[Problem], float],
    folder: Path,
    force: bool = False,
    timeout: float = offline.TIMEOUT,
    pace: str = "",
    is_over: Callable[[], bool] = bool,
) -> None:
    """Tunes with progress and a closing table, until `is_over`. Exits non-zero if a search fails or on Ctrl-C."""
    problems = offline.one_per_key(problems)
    output.check_writable(folder)
    err.print(f"Tuning {output.count(len(problems), 'shape')} on {Device.of(problems[0].device)}, {pace}")
    outcomes: list[Outcome] = []
    try:
        with output.writing(folder), Worker() as worker, _bar(len(problems), outcomes) as draw:
            bench = RemoteBench(worker, timeout)
            for outcome in offline.tune_all(problems, budget, folder, bench, force=force, progress=draw):
                outcomes.append(outcome)
                err.print(
                    f"[{len(outcomes)}/{len(problems)}] {_name(outcome.problem)}: {_result(outcome)}", style="dim"
                )
                if is_over():
                    break
    except KeyboardInterrupt:
        _summarise(outcomes, folder)
        output.fail("interrupted. Finished plans are saved, and the same command resumes the rest.", INTERRUPTED)
    except WorkerError as error:
        _summarise(outcomes, folder)
        output.fail(f"cannot start a worker on {problems[0].device}: {error}")
    _summarise(outcomes, folder)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise typer.Exit(1)


@contextmanager
def _bar(total: int, outcomes: list[Outcome]) -> Iterator[Callable[[Problem, Progress], None]]:
    columns = (
        rich_progress.SpinnerColumn(),
        rich_progress.BarColumn(bar_width=16),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
    )
    with rich_progress.Progress(
        *columns, console=err, transient=True, refresh_per_second=2, disable=not err.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=total)

        def draw(problem: Problem, now: Progress) -> None:
            best = f", best {figure(now.best.milliseconds)} ms" if now.best else ""
            done = len(outcomes) + min(now.seconds / now.budget, 0.99)
            bar.update(task, completed=done, description=f"{_name(problem)}: trying {now.trying}{best}")

        yield draw


def _name(problem: Problem) -> str:
    return f"{problem.batch}x{problem.n} {output.kind(Key.of(problem))}"


def _result(outcome: Outcome) -> str:
    if outcome.plan is None:
        return f"failed: {outcome.reason}"
    return ", ".join([outcome.plan.solver, figure(outcome.plan.milliseconds, " ms"), *_notes(outcome, outcome.plan)])


def _notes(outcome: Outcome, plan: Plan) -> list[str]:
    notes = {
        f"timed at batch {plan.batch}": plan.batch != outcome.problem.batch,
        "already tuned": outcome.status == "kept",
        "cut short": plan.cut_short,
    }
    return [note for note, holds in notes.items() if holds]


def _summarise(outcomes: list[Outcome], folder: Path) -> None:
    if not outcomes:
        return
    out.print()
    output.table([_cells(outcome) for outcome in outcomes])
    out.print()
    plans = [outcome.plan for outcome in outcomes if outcome.plan]
    if plans:
        out.print(f"{output.count(len(plans), 'plan')} in {folder / plans[0].key.device.folder}")
        if folder not in (settings.current().cache, *settings.current().plans, Store.shipped):
            out.print(
                f"To use {'them' if len(plans) > 1 else 'it'}, set EIGH_AUTOTUNE_PLANS={shlex.quote(str(folder))}"
            )
    if any(plan.cut_short for plan in plans):
        out.print("Run again to go on with the searches that were cut short.")


def _cells(outcome: Outcome) -> Cells:
    problem, plan = outcome.problem, outcome.plan
    cells = {"shape": f"{problem.batch}x{problem.n}", "kind": output.kind(Key.of(problem))}
    if plan is None:
        return cells | {"note": "failed"}
    search = {"trials": str(len(plan.trials)), "note": ", ".join(_notes(outcome, plan))}
    return cells | output.measurements(plan) | search
