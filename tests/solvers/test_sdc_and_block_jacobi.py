"""The executor hides a solver's failures by solving them again, so these tests count its fallbacks."""

import optuna
import pytest
import torch

from eigh_autotune.accuracy import exact_values, measure, promise
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.block_jacobi import BlockJacobi
from eigh_autotune.solvers.sdc import SDC

FAMILIES = ["dense(0)", "dense(1)", "dense(2)", "even", "spectrum(2)"]

each_solver = pytest.mark.parametrize("method", [SDC, BlockJacobi])


def matrices(families, each, n, device, dtype=torch.float32):
    batches = [generate(family, each, n, dtype=dtype, seed=seed) for seed, family in enumerate(families)]
    return torch.cat(batches).to(device)


def problem_of(a, accuracy="full"):
    return Problem(a.device, a.dtype, len(a), a.shape[-1], True, accuracy)


def fallbacks(solver, a, accuracy="full"):
    """How many matrices the solver did not solve itself. Either way, the results must keep the promise."""
    assert solver.supports(problem_of(a, accuracy))
    executor = Executor(solver, problem_of(a, accuracy))
    assert measure(a, *executor(a), exact_values(a)).excess(promise(a.shape[-1], accuracy)) is None
    return executor.fallbacks


@each_solver
@pytest.mark.parametrize(("n", "accuracy"), [(176, "full"), (176, "fast"), (512, "full")])
def test_default_knobs_solve_95_percent(device, method, n, accuracy):
    a = matrices(FAMILIES, 1 if device.type == "cpu" else 8, n, device)
    assert fallbacks(method.default(problem_of(a, accuracy)), a, accuracy) <= 0.05 * len(a)


@each_solver
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_lopsided_and_repeated_spectra_are_solved_too(device, method, dtype):
    a = matrices(["dense(12)", "geometric", "rankdef", "repeated", "clustered", "rank_one"], 1, 75, device, dtype)
    assert fallbacks(method(), a) == 0


@pytest.mark.parametrize(
    "solver",
    [
        SDC(precision="bf16x3", tolerance=100),
        SDC(leaf=16, padding=1, final_qr=False),
        SDC(padding=64, polishing=0, plain=7),
        SDC(boosted=6),  # Misses many splits, and makes up for them with other shifts.
        BlockJacobi(precision="bf16x3"),
        BlockJacobi(block=8),
    ],
    ids=lambda solver: solver.model_dump_json(exclude_defaults=True),
)
def test_other_knobs_solve(device, solver):
    assert fallbacks(solver, matrices(FAMILIES, 1, 90, device), "fast") == 0


@pytest.mark.parametrize("solver", [SDC(boosted=0, plain=1, polishing=0), BlockJacobi(sweeps=1)], ids=["sdc", "block"])
def test_a_solver_marks_its_own_failures(device, solver):
    a = matrices(["dense(0)", "identity"], 2, 70, device)
    assert solver.solve(a, problem_of(a)).info.bool().tolist() == [True, True, False, False]
    assert fallbacks(solver, a) == 2


@each_solver
@pytest.mark.parametrize("accuracy", ["full", "fast"])
def test_drawn_knobs_keep_the_promise(device, method, accuracy):
    a = matrices(["mixed"], 3, 50, device)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    counts = [fallbacks(method.suggest(study.ask(), problem_of(a, accuracy)), a, accuracy) for _ in range(5)]
    assert min(counts) == 0
