"""What the commands print. Results go to standard output and the rest to standard error; none of it is markup."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.table import Column, Table
from rich.text import Text

from eigh_autotune.foundation.text import printable
from eigh_autotune.plans.format import Key, Plan


class _Console(Console):
    """Plans come from other people, so no text that is printed, or put in a table, may drive the terminal."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)


out = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

Cells = dict[str, str]


def fail(message: str, status: int = 1) -> NoReturn:
    err.print(f"eigh-tune: {message}", style="red")
    raise typer.Exit(status)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write into a message."""
    try:
        yield
    except OSError as error:
        fail(f"cannot write to {path}: {error.strerror or error}")


def check_writable(folder: Path) -> None:
    """Fails before the work rather than after it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def save(path: Path, text: str) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def table(rows: Sequence[Cells]) -> None:
    """Prints rows under their keys, leaving out empty columns. No figure is cut to fit a narrow terminal."""
    columns = {name: [row.get(name, "") for row in rows] for row in rows for name in row}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    numeric = {name: all(cell[:1].isdigit() for cell in cells if cell) for name, cells in columns.items()}
    heads = (Column(name, justify="right" if numeric[name] else "left", no_wrap=True) for name in columns)
    grid = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for cells in zip(*columns.values(), strict=True):
        grid.add_row(*cells)
    out.print(Segments(out.render(grid, out.options.update_width(sys.maxsize))), end="")


def figure(value: float | None, unit: str = "", digits: int = 3) -> str:
    """So many significant digits, and all of those before the point."""
    if value is None:
        return ""
    return (f"{value:.0f}" if value >= 10 ** (digits - 1) else f"{value:#.{digits}g}".rstrip(".")) + unit


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def variant(dtype: str, vectors: bool, accuracy: str = "full") -> str:
    """Such as `float32` or `float64 values fast`."""
    return dtype + " values" * (not vectors) + " fast" * (accuracy == "fast")


def kind(key: Key) -> str:
    return variant(key.dtype, key.vectors, key.accuracy)


def measurements(plan: Plan) -> Cells:
    baseline = plan.baseline.solver if plan.baseline else ""
    return {
        "solver": plan.solver,
        "ms": figure(plan.milliseconds),
        "speed-up": figure(plan.speedup, "x"),
        "over": baseline,
    }


def shape(plan: Plan) -> str:
    """The shape that was timed, and the key's batch if that was only a slice of it."""
    return f"{plan.batch}x{plan.key.n}" + f" (for {plan.key.batch})" * (2 * plan.batch <= plan.key.batch)


def accuracy(errors: dict[str, float]) -> Cells:
    headings = {"residual": "resid.", "orthogonality": "orth.", "value": "value", "lapack": "vs LAPACK"}
    return {heading: figure(errors.get(name), digits=2) for name, heading in headings.items()}
