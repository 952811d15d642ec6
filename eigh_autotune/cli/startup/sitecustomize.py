"""Python runs this first in each process of a program, because `eigh-tune run` puts its folder on PYTHONPATH.

It patches torch as soon as the program has imported it, and no sooner: a program may first set variables that torch
reads, and a process that never uses torch pays nothing. It must run on any Python that the program starts.
"""

from __future__ import annotations

import atexit
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

NO_CALLS = (
    "eigh-tune: no call arrived in the program's main process. Any process that it started has reported its own.\n"
    "  Only torch's eigh, eigvalsh, and Hermitian pinv and matrix_rank can be reached, not NumPy's or SciPy's.\n"
)


class _Watcher:
    """Waits for the end of the first import of torch, or of this package, which imports torch in its turn."""

    summary: Any = None

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in ("torch", "eigh_autotune") or self not in sys.meta_path:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load(execute, module)
        return spec

    def _load(self, execute: Any, module: ModuleType) -> None:
        if self not in sys.meta_path:
            return execute(module)
        sys.meta_path.remove(self)
        execute(module)
        if find_spec("eigh_autotune") is None:
            sys.stderr.write(f"eigh-tune: {sys.executable} lacks eigh_autotune, so this process is not patched\n")
        else:
            from eigh_autotune.interface import summary

            self.summary = summary.start("fast" if os.environ.get("_EIGH_TUNE_ACCURACY") == "fast" else "full")

    def report_silence(self) -> None:
        if os.environ.get("_EIGH_TUNE_PROCESS") == str(os.getpid()) and not (self.summary and self.summary.has_calls):
            sys.stderr.write(NO_CALLS)


def _run_the_hidden_one() -> None:
    """The installation may have a `sitecustomize` of its own."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = hidden = module_from_spec(spec)
        spec.loader.exec_module(hidden)


if __name__ == "sitecustomize":
    _watcher = _Watcher()
    sys.meta_path.insert(0, _watcher)
    atexit.register(_watcher.report_silence)
    _run_the_hidden_one()
