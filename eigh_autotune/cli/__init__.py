"""The `eigh-tune` command.

Each command is in a file named for it; `options.py` and `output.py` are shared, and `startup/` serves `run`.
"""

import io
import sys

import typer

from eigh_autotune.cli import bench, plans, report, run, tune, warm

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower},
)
app.callback(invoke_without_command=True)(tune.tune)
app.command(hidden=True)(tune.tune)  # `eigh-tune tune` is what people guess.
app.command(short_help="Run a Python program with torch patched.", context_settings=run.CONTEXT)(run.run)
app.command(short_help="Compile the kernels ahead of time.")(warm.warm)
app.command("list")(plans.list_plans)
app.command(short_help="Show the plan for a shape, and its search.")(plans.show)
app.command()(plans.verify)
app.command()(plans.clear)
app.command(short_help="Compare speed with the fastest library routine.")(bench.bench)
app.command(short_help="Write a web page with plots of the stored plans.")(report.report)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path or a name need not fit the terminal's encoding.
    app(prog_name="eigh-tune")
