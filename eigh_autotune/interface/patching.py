"""`patch()`: other people's calls of torch's eigensolver, answered by this package.

`torch.linalg.eigh`, `eigvalsh`, `pinv` and `matrix_rank` all end in one operator, `aten::_linalg_eigh`, whose kernels
are replaced. Whatever lies above a kernel stays torch's: autograd, transforms, compilers and tensor-like classes.
"""

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from eigh_autotune.dispatch import select
from eigh_autotune.foundation import native, settings, torch_internals
from eigh_autotune.foundation.overrides import Overrides
from eigh_autotune.interface import api, operator
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import Solver

OPERATORS = ("aten::_linalg_eigh", "aten::_linalg_eigh.eigenvalues")  # The second takes `out=`.
# torch frees a kernel that is taken off, though another thread may be inside it, waiting for the GIL. So this many of
# the latest stay alive, which outlasts such a wait many times over.
KEPT_ALIVE = 4096

# Told of each call that arrives, and of the solver that answers it, or None for torch's own kernel.
observers: list[Callable[[Problem, Solver | None], None]] = []


class _Installation:
    """Keeps torch's dispatcher in step with the patches that are in force."""

    def __init__(self) -> None:
        self.options: tuple[Accuracy, str | Solver | None] | None = None
        self._library: torch.library.Library | None = None
        self._kernels: deque[object] = deque(maxlen=KEPT_ALIVE)
        self._lock = threading.RLock()

    def update(self) -> None:
        with self._lock:
            self.options = _patches.merged().get("options")
            if self.options is None:
                self._library = None  # Its kernels go with it.
            elif self._library is None:
                self._library = self._register()

    def _register(self) -> torch.library.Library:
        library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name in OPERATORS:
                for backend in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
                    kernel = partial(_kernel, torch.library.get_kernel(name, backend))
                    library.impl(name, kernel, backend, with_keyset=True, allow_override=True)
                    self._kernels.append(torch.library.get_kernel(name, backend))
        return library


_installation = _Installation()
_patches = Overrides(_installation.update)


def patch(*, accuracy: Accuracy = "full", solver: str | Solver | None = None) -> AbstractContextManager[object]:
    """Has this package answer `torch.linalg.eigh` and all that rests on it, in every thread, from now on.

    In a `with` statement it ends with the block, as `configure` does. Unless `solver` is given, torch's own kernel
    still runs wherever ours would be no faster.
    """
    api.check_accuracy(accuracy)
    return _patches.add({"options": (accuracy, solver)})


@torch_internals.untraced
def _kernel(original: Any, keys: Any, a: Tensor, UPLO: str = "L", vectors: bool = True, **out: Tensor) -> Any:
    options = _installation.options
    if options and not native.request.is_made and UPLO in api.TRIANGLES and api.is_ours(a):
        targets = [out["eigenvalues"], out["eigenvectors"]] if out else None
        if (not targets or api.can_receive(a, targets, 2)) and (result := _answer(a, UPLO in "Uu", vectors, *options)):
            return api.store(result, targets) if targets else result
    return original.call_boxed(keys, a, UPLO, vectors, **out)


def _answer(
    a: Tensor, upper: bool, vectors: bool, accuracy: Accuracy, solver: str | Solver | None
) -> tuple[Tensor, Tensor] | None:
    """None if the call is best left to torch."""
    n = a.shape[-1]
    problem = Problem(a.device, a.dtype, a.numel() // (n * n), n, vectors, accuracy)
    if settings.current().mode == "off" or (solver is None and not select.beats_torch(problem)):
        for observer in observers:
            observer(problem, None)
        return None
    # A compiled graph may be capturing, and knows no better than to include this operator.
    capturing = a.is_cuda and torch_internals.is_capturing()
    with torch_internals.resolving_lazy_views() if a.is_complex() else nullcontext():
        given = a.detach() if a.requires_grad else a
        values, q, info = operator.solve(given, upper, vectors, not capturing, accuracy, solver)
    if info is not None:  # No error can be raised from a graph.
        failed = info.unsqueeze(-1) != 0
        values.masked_fill_(failed, math.nan)
        if q is not None:
            q.masked_fill_(failed.unsqueeze(-1), math.nan)
    for observer in observers:
        observer(problem, select.executor(problem, solver, capturing, capturing and solver is None).solver)
    return values, a.new_empty(0) if q is None else q
