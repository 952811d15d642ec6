"""`eigh_many` on matrices of nearby sizes. On the CPU a stand-in takes the kernels' place, so that it pads too."""

# ruff: noqa: F811  (fixtures are imported)
import pytest
import torch
from contract import Case, assert_solves, one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import assert_decomposes, hermitian, problems, replay  # noqa: F401
from stand_ins import Emulated, emulate_kernels, make_plan, store, use_solvers

from eigh_autotune import configure, eigh_many, tune
from eigh_autotune.families import generate
from eigh_autotune.interface.lists import chunks, local
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver


@pytest.fixture
def kernels(device, monkeypatch):
    if device.type == "cpu":
        use_solvers(monkeypatch, Emulated)
        emulate_kernels(monkeypatch, lambda *_: None)


def shapes_of(problems):
    return [(problem.batch, problem.n) for problem in problems]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("uplo", "LU")
def test_each_matrix_keeps_its_own_promise(device, kernels, problems, dtype, uplo):
    names = ["dense(12)", "tiny", "huge", "scattered", "zero", "padded_large", "clustered", "ones", "diagonal"]
    sizes = [*range(9, 17), *range(17, 33, 2), *range(33, 65, 4), *range(66, 128, 7), 128, *range(129, 170, 5)]
    cases = [Case.of(generate(names[i % len(names)], 1, n, dtype=dtype)).to(device) for i, n in enumerate(sizes)]
    results = eigh_many([one_triangle(case.a, uplo == "U")[0] for case in cases], uplo)
    assert shapes_of(problems) == [(24, 64), (10, 128), (9, 176)]
    for case, (values, vectors) in zip(cases, results, strict=True):
        assert vectors.stride() == (1, len(values))
        assert_solves(case, values[None], vectors.mT.unsqueeze(0).mT)


def test_batches_views_gradients_and_the_fast_tier(device, kernels, problems):
    tensors = [hermitian(*shape, dtype=torch.float64, device=device) for shape in [(2, 3, 20), (18,), (30,), (1, 25)]]
    tensors[2] = tensors[2].mT
    leaves = [a.requires_grad_() for a in tensors[:2]]

    def gradients(results):
        return torch.autograd.grad(sum((w[..., None, :] * q.square()).sin().sum() for w, q in results), leaves)

    results = eigh_many(tensors, accuracy="fast")
    assert [(*shape, problem.accuracy) for shape, problem in zip(shapes_of(problems), problems, strict=True)] == [
        (9, 32, "full")
    ]
    for a, result in zip(tensors, results, strict=True):
        assert_decomposes(a, *result)
        assert result.eigenvalues.is_contiguous() and result.eigenvectors.mT.is_contiguous()
    results[3].eigenvalues.zero_()
    torch.testing.assert_close(gradients(results[:3]), gradients([torch.linalg.eigh(a) for a in tensors[:3]]))


def test_the_largest_numbers_are_not_taken_for_padding(device, kernels):
    most = torch.finfo(torch.float32).max
    tied, overflowing = hermitian(20, device=device), torch.full((22, 22), most / 2, device=device)
    tied[3], tied[:, 3] = 0, 0
    tied[3, 3] = most
    values, vectors = eigh_many([tied, hermitian(30, device=device)])[0]
    assert values[-1] == most and vectors[3, -1] == 1
    values, vectors = eigh_many([overflowing, hermitian(30, device=device)])[0]
    assert values[-1] == torch.inf
    torch.testing.assert_close(vectors[:, -1].abs(), torch.full_like(values, 22**-0.5))


def test_a_matrix_that_is_not_finite_is_named(device, kernels):
    tensors = [hermitian(n, device=device) for n in (20, 25, 30)]
    tensors[1][5, 2] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError, match=r"tensors\[1\]"):
        eigh_many(tensors)


def test_a_failed_matrix_is_solved_again(monkeypatch):
    def after(a, values, vectors, info):
        if len(a) == 2:
            values[0], info[0] = 0, 2

    use_solvers(monkeypatch, Emulated)
    emulate_kernels(monkeypatch, after)
    tensors = [hermitian(20), hermitian(25)]
    for a, result in zip(tensors, eigh_many(tensors), strict=True):
        assert_decomposes(a, *result)


def test_mode_strict_takes_plans_for_the_padded_batch_or_for_each_size(
    device, kernels, problems, tmp_path, monkeypatch
):
    monkeypatch.setattr(Store, "shipped", tmp_path / "none")
    tensors = [hermitian(n, device=device) for n in (19, 21, 21)]
    for batch, n in (1, 19), (2, 21):
        store.write(make_plan(Problem(device, torch.float32, batch, n)))
    with configure(mode="strict"):
        for a, result in zip(tensors, eigh_many(tensors), strict=True):
            assert_decomposes(a, *result)
        assert shapes_of(problems)[-2:] == [(1, 19), (2, 21)]
    with configure(mode="strict", cache=tmp_path):
        assert [(plan.key.batch, plan.key.n) for plan in tune(tensors, many=True)] == [(4, 32)]
        eigh_many(tensors)
        assert shapes_of(problems)[-1] == (3, 32)


def test_a_padded_batch_goes_to_a_kernel_even_if_its_plan_names_a_library(device, kernels, monkeypatch):
    store.write(make_plan(Problem(device, torch.float32, 2, 64)))
    ran, launch = [], local._launch
    monkeypatch.setattr(local, "_launch", lambda *arguments: ran.extend(arguments[1]) or launch(*arguments))
    tensors = [hermitian(n, device=device) for n in (9, 60)]
    for a, result in zip(tensors, eigh_many(tensors), strict=True):
        assert_decomposes(a, *result)
    assert [(each.problem.n, isinstance(each.solver, KernelSolver)) for each in ran] == [(64, True)]


def test_many_small_matrices_stay_with_their_own_width():
    shapes = [(100, 10), (100, 12), (100, 20), (100, 30), (1, 60)]
    members = chunks.outlines([Problem(torch.device("cuda", 0), torch.float32, *shape) for shape in shapes])
    gathered = chunks.gather(dict(enumerate(members)), "full", may_pad=lambda problem: True)
    assert shapes_of(chunk.problem for chunk in gathered) == [(200, 16), (200, 32), (1, 60)]


def test_a_cpu_pads_nothing(problems):
    eigh_many([hermitian(20), hermitian(21)])
    assert shapes_of(problems) == [(1, 20), (1, 21)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 1500)), max_size=30), st.integers(1, 2**28))
def test_padding_is_small_and_within_the_bound(shapes, bound):
    members = chunks.outlines([Problem(torch.device("cuda", 0), torch.float32, *shape) for shape in shapes])
    gathered = chunks.gather(dict(enumerate(members)), "full", bound, lambda problem: True)
    assert sorted(position for chunk in gathered for position in chunk.members) == list(range(len(members)))
    for own, problem, orders in gathered:
        assert problem.batch == sum(member.batch for member in own.values())
        assert problem.input_bytes <= bound or len(own) == 1
        assert all(
            n <= problem.n < (n * 1.25 + 64 if problem.batch <= 256 else min(2 * n, n * 1.25 + 64)) for n in orders
        )
        assert len(orders) == problem.batch or all(member.n == problem.n for member in own.values())
