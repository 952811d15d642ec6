"""`eigh-tune run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from eigh_autotune.cli import options, output

STARTUP = Path(__file__).absolute().parent / "startup"
# All from the program's name on is the program's.
CONTEXT = {"allow_interspersed_args": False}


def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The program's own.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")] = False,
    accuracy: options.Tier = "full",
) -> None:
    """Run a Python program with torch patched, and say at its exit which calls arrived and what solved them."""
    if not (module or os.path.exists(program)):
        output.fail(f"there is no file {program!r}. For a module, use: eigh-tune run -m MODULE", 2)
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "_EIGH_TUNE_PROCESS": str(os.getpid()),
        "_EIGH_TUNE_ACCURACY": accuracy,
    }
    # The program takes over this process, so signals, streams and the exit status are its own.
    flags = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # As torchrun starts its ranks.
    command = [sys.executable, *flags, "-m" if module else "--", program, *(arguments or ())]
    os.execve(sys.executable, command, os.environ | variables)
