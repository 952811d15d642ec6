"""`eigh-tune report`: one page that needs no other file and runs no script."""

from pathlib import Path
from typing import Annotated

import typer

from eigh_autotune.cli import options, output, plans


def report(
    folder: plans.Folder = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    page: Annotated[Path, typer.Option("--out", dir_okay=False, metavar="FILE", help="The page to write.")] = Path(
        "eigh-report.html"
    ),
) -> None:
    """Write one web page with plots of the stored plans and the trials of each search."""
    stored = plans.select(folder, shapes, dtypes)
    if not stored:
        output.fail("there are no plans to report on: run `eigh-tune` first")
    try:
        from eigh_autotune.cli.page import render
    except ModuleNotFoundError as error:
        output.fail(f"a report needs {error.name}: run `pip install matplotlib jinja2`, or install the `report` extra")
    output.save(page, render(stored))
    output.out.print(f"Wrote {page} ({output.count(len(stored), 'plan')})")
