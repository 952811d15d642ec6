"""Solvers whose speed and accuracy a test dictates, and plans made without a search."""

from datetime import UTC, datetime
from types import SimpleNamespace
from typing import ClassVar, Literal

import torch
from pydantic import Field

from eigh_autotune.accuracy import Errors, measure, promise
from eigh_autotune.execution import runners
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.measure.trials import Timing
from eigh_autotune.plans import reading
from eigh_autotune.plans.format import Baseline, Choice, Key, Plan, versions
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME, KernelSolver, TensorSolver
from eigh_autotune.solvers.torch_eigh import Torch

CPU = torch.device("cpu")


def shape(batch=4, n=6, device=CPU, dtype=torch.float32, **rest):
    return Problem(device, dtype, batch, n, **rest)


def assert_solves(executor, problem):
    a = generate("dense(1)", problem.batch, problem.n, dtype=problem.dtype, device=problem.device, seed=7)
    exact = torch.linalg.eigvalsh(a.cpu().to(torch.promote_types(a.dtype, torch.float64)))
    assert measure(a, *executor(a), exact).excess(promise(problem.n, problem.accuracy, problem.device)) is None


def make_plan(problem, solver=None, **changes):
    fields = dict(
        Choice.of(solver or Torch()),
        format=1,
        key=Key.of(problem),
        diagonal_shortcut=False,
        batch=problem.batch,
        milliseconds=1.0,
        errors=dict.fromkeys(Errors._fields, 0.5),
        cut_short=False,
        search_seconds=1.0,
        created=datetime(2026, 1, 1, tzinfo=UTC),
        versions=versions(problem.device.type),
    )
    return Plan.model_validate(fields | changes)


def use_solvers(monkeypatch, *kinds):
    """Leaves the package with `torch` and these."""
    torch_solver = BY_NAME["torch"]
    for name in reversed(list(BY_NAME)):  # Undoing this restores their order, which searches follow.
        monkeypatch.delitem(BY_NAME, name)
    for kind in (torch_solver, *kinds):
        monkeypatch.setitem(BY_NAME, kind.model_fields["name"].default, kind)


class StandIn(TensorSolver):
    """Right answers, from LAPACK."""

    def supports(self, problem):
        return True

    def memory(self, problem):
        return 0

    def needs_check(self, problem):
        return False

    def solve(self, a, problem):
        return Torch().solve(a, problem)


class Tiled(StandIn):
    """Nine settings, a default that follows the shape, and an upper limit on n."""

    name: Literal["tiled"] = "tiled"
    tile: Literal[16, 32, 64] = 16
    warps: Literal[1, 2, 4] = 1
    capturable: ClassVar[bool] = True

    def supports(self, problem):
        return problem.n <= 40

    @classmethod
    def default(cls, problem):
        return cls(tile=16 if problem.n <= 16 else 32)

    @classmethod
    def suggest(cls, trial, problem):
        return cls(
            tile=trial.suggest_categorical("tile", [16, 32, 64]), warps=trial.suggest_categorical("warps", [1, 2, 4])
        )


class Iterative(StandIn):
    """Too many settings to enumerate, one of them conditional."""

    name: Literal["iterative"] = "iterative"
    steps: int = Field(default=20, ge=1, le=40)
    tolerance: float = Field(default=1e-6, gt=0)
    polish: int = Field(default=0, ge=0, le=2)

    @classmethod
    def suggest(cls, trial, problem):
        steps = trial.suggest_int("steps", 1, 40)
        return cls(
            steps=steps,
            tolerance=trial.suggest_float("tolerance", 1e-8, 1e-2, log=True),
            polish=trial.suggest_int("polish", 0, 2) if steps < 10 else 0,
        )


class CurrentStore:
    """The store of the settings in force whenever it is used. `write` can name another folder."""

    def __getattr__(self, name):
        return getattr(Store.current(), name)

    def write(self, plan, folder=None):
        return (Store.current().writing_to(folder) if folder else Store.current()).write(plan)

    read = staticmethod(reading.read)


store = CurrentStore()


class Emulated(KernelSolver):
    """LAPACK behind the interface of a launcher, on the CPU. It needs `emulate_kernels`."""

    name: Literal["emulated"] = "emulated"
    after: ClassVar = None
    code: ClassVar[str] = "first"

    @classmethod
    def preference(cls, problem):
        return 0

    def supports(self, problem):
        return True

    def memory(self, problem, size=None):
        return 3 * problem._replace(batch=size or problem.batch).input_bytes

    def schedule(self, problem, hardware, size=None):
        raise AssertionError("the launcher is replaced")

    def launcher(self, problem, size=None):
        def run(a, upper, values, vectors, info):
            if a.dim() == 2:
                a, values, vectors = a[None], values[None], None if vectors is None else vectors[None]
            assert a.is_contiguous() and len(a) == size and (vectors is None or vectors.mT.is_contiguous())
            assert not (a.is_conj() or a.is_neg()) and values.dtype == a.dtype.to_real()
            assert vectors is None or vectors.dtype == a.dtype
            solution = Executor(Torch(), problem._replace(batch=size)).launch(a, upper)
            for target, source in zip((values, vectors, info[:size]), solution, strict=True):
                if target is not None:
                    target.copy_(source)
            Emulated.after(a, values, vectors, info[:size])

        run.empty = lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype)
        run.digest = lambda: Emulated.code
        return run


def emulate_kernels(monkeypatch, after):
    """`after(a, values, vectors, info)` ends each launch, and may spoil it."""
    monkeypatch.setattr(Emulated, "after", after)
    wait_without_a_card(monkeypatch.setattr)


def wait_without_a_card(replace):
    """Stands in for the pinned memory and the stream of a `KernelRunner`. `replace` is like `setattr`."""
    zeros = torch.zeros
    replace(runners, "_host_info", runners._HostInfo())
    replace(torch, "zeros", lambda *shape, pin_memory=False, **options: zeros(*shape, **options))
    replace(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=lambda: None))


class ModelBench:
    """A bench and a clock in one: `seconds(solver)` says how long a call takes, and each trial costs `cost`."""

    def __init__(self, seconds, accurate=lambda solver: True, cost=0.0, shortcut=(1.0, 1.0), rematch=None):
        self.seconds, self.accurate, self.cost = seconds, accurate, cost
        self.shortcut = shortcut  # Its factor on dense and on diagonal input.
        self.rematch = rematch or (lambda solver: [seconds(solver)] * 5)
        self.timed, self.gated, self.now = [], [], 0.0

    def monotonic(self):
        return self.now

    def fit(self, problem, solver, limit):
        return self.time(problem, solver, limit)

    def time(self, problem, solver, limit):
        self.timed.append(solver)
        self.now += self.cost
        return Timing(self.seconds(solver), problem.batch, problem.n)

    def baseline(self, problem, limit):
        return Baseline(solver="torch", milliseconds=1e3 * self.seconds(Torch()))

    def errors(self, problem, solver):
        self.gated.append(solver)
        return Errors(0.01 if self.accurate(solver) else 1e4, 0.01, 0.01, 0.01)

    def race(self, problem, entrants, seconds, diagonal=False):
        return [
            [each * (self.shortcut[diagonal] if shortcut else 1) for each in self.rematch(solver)]
            for solver, shortcut in entrants
        ]
