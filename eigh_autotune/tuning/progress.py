"""What a search reports as it goes, and the bar that shows it on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from eigh_autotune.foundation import imports, log
from eigh_autotune.plans.format import Trial


class Progress(NamedTuple):
    """Sent before each candidate is measured."""

    seconds: float  # Spent so far.
    budget: float
    trying: str
    trials: tuple[Trial, ...]  # Those finished.
    best: Trial | None


@contextmanager
def progress_bar(budget: float) -> Iterator[Callable[[Progress], None] | None]:
    """A callback that draws a bar on standard error, or None if that is no terminal or the logger is silenced."""
    if not (log.is_talkative() and sys.stderr and sys.stderr.isatty()):
        yield None
        return
    imports.load("rich.console", "rich.progress")
    from rich import console, progress

    # Drawn between candidates only: a drawing thread would disturb the times.
    bar = progress.Progress(
        progress.BarColumn(),
        progress.TextColumn("{task.completed:.0f}/{task.total:.3g} s  {task.description}", markup=False),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    def draw(now: Progress) -> None:
        best = f", best {now.best.solver} at {now.best.milliseconds:g} ms" if now.best else ""
        bar.update(task, completed=now.seconds, description=f"trying {now.trying}{best}", refresh=True)

    with bar:
        task = bar.add_task("starting", total=budget)
        yield draw
