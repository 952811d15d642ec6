"""The vendors' routines, called bare: what a plan's speed-up and the benchmark's are measured against."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, Solver, TensorSolver
from eigh_autotune.solvers.preference import defaults
from eigh_autotune.solvers.torch_eigh import LARGEST_CHUNK

Routine = Callable[[Tensor], object]

# Their solvers' names. The likely winner is first, since its time cuts the others short.
LIBRARIES = ("cusolver_syev", "cusolver_syevj", "torch")

# Bound on import, so that they stay torch's own under `patch()`.
torch_eigh, torch_eigvalsh = torch.linalg.eigh, torch.linalg.eigvalsh


def routine(name: str, problem: Problem) -> Routine:
    """A library with its default settings and none of our conditioning or checks. It takes parts of the problem too."""
    if name == "torch":
        return partial(_torch, torch_eigh if problem.vectors else torch_eigvalsh)
    solver = BY_NAME[name].default(problem)
    assert isinstance(solver, TensorSolver)
    return lambda a: solver.solve(a, problem._replace(batch=a.shape[0], n=a.shape[1]))


def supporting(problem: Problem) -> list[Solver]:
    """The solvers of the libraries that support a problem, in the order of `LIBRARIES`."""
    solvers = {solver.name: solver for solver in defaults(problem)}
    return [solvers[name] for name in LIBRARIES if name in solvers]


def routines(problem: Problem) -> dict[str, Routine]:
    return {solver.name: routine(solver.name, problem) for solver in supporting(problem)}


def _torch(solve: Routine, a: Tensor) -> object:
    """On a GPU, torch fails or runs out of memory on a batch much longer than a chunk."""
    return [solve(chunk) for chunk in a.split(LARGEST_CHUNK)] if a.is_cuda and len(a) > LARGEST_CHUNK else solve(a)
