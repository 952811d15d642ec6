"""`tune` and `explain`, by tensor and by shape."""

# ruff: noqa: F811  (fixtures are imported)
import pytest
import torch
from interface import assert_decomposes, hermitian, problems  # noqa: F401

import eigh_autotune
from eigh_autotune import configure, eigh, eigh_many, eigvalsh, explain, tune
from eigh_autotune.cli.options import parse_shape
from eigh_autotune.dispatch import select
from eigh_autotune.problem import Problem

CPU = torch.device("cpu")


@pytest.fixture
def unsearched(monkeypatch):
    """`tune` returns the problems that it would search."""
    monkeypatch.setattr(select, "tune", lambda problem, *args, **kwargs: problem)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_what_is_tuned_is_explained_and_replayed(device, dtype):
    a = hermitian(2, 3, 5, dtype=dtype, device=device)
    assert explain(a).plan is None or explain(a).source == "shipped"
    plan = tune(a, budget=0.2, force=True)
    with configure(mode="strict"):
        assert explain(a).plan == plan and plan.solver in str(explain(a))
        assert explain(a, vectors=False).plan != plan
        assert_decomposes(a, *eigh(a))


def test_eigvalsh_has_plans_of_its_own():
    a = hermitian(3, 5)
    tune(a, vectors=False, budget=0.2)
    with configure(mode="strict"):
        assert_decomposes(a, eigvalsh(a))
        with pytest.raises(eigh_autotune.MissingPlanError):
            eigh(a)


def test_a_first_call_may_tune_under_a_transform_or_a_mode():
    a = hermitian(2, 3, 5)
    with torch.device("meta"):
        gradient = torch.func.vmap(torch.func.grad(lambda a: eigh(a).eigenvalues.square().sum()))(a)
    torch.testing.assert_close(gradient, 2 * a, atol=1e-4, rtol=1e-4)
    assert explain(a).plan is not None


def test_the_compiler_stays_out_of_a_search():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def function(a):
        return tune(a, budget=0.1), eigh(a)

    plan, _ = function(hermitian(2, 5))
    assert plan.key.n == 5 and len(graphs) == 1


@pytest.mark.parametrize(
    "target", [(6, 5), "6x5", " 6 X 5 ", (2, 3, 5, 5), torch.Size([6, 5, 5]), torch.empty(6, 5, 5, device="meta")]
)
def test_ways_to_name_a_shape(target, unsearched):
    expected = Problem(CPU, torch.float32, 6, 5)
    assert tune(target, device="cpu:0") == expected
    assert tune([target, target], device="cpu") == [expected] * 2


@pytest.mark.parametrize("text", ["1,000,000x3", "1_000_000 * 3", "1000000\u00d73", "1,000x1,000x3x3"])
def test_a_shape_is_read_as_on_the_command_line(text, unsearched):
    assert tune(text, device="cpu")[2:4] == explain(text, device="cpu").problem[2:4] == parse_shape(text) == (10**6, 3)


def test_a_tensors_shape_is_a_matrix_and_a_pair_is_a_batch(unsearched):
    assert [p.batch for p in tune([torch.eye(4).shape, (4, 4)], device="cpu")] == [1, 4]
    assert tune((torch.eye(4).double(),), accuracy="fast") == [Problem(CPU, torch.float64, 1, 4, True, "fast")]


@pytest.mark.parametrize("function", [tune, explain])
@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        *((target, {}, "square") for target in ["6", "6x", "axb", (0, 5), (6, 5.0), (2, 3, 4), 5, torch.ones(2, 3)]),
        (torch.eye(2).half(), {}, "dtype"),
        ((6, 5), {"device": "cuda:99"}, "device"),
        ((6, 5), {"accuracy": "high"}, "accuracy"),
    ],
)
def test_bad_targets_are_refused(function, target, options, words):
    with pytest.raises(ValueError, match=words):
        function(target, **options)


def test_many_tunes_the_batches_that_eigh_many_solves(unsearched, problems):
    tensors = [hermitian(5), hermitian(2, 7), hermitian(3, 5)]
    with configure(mode="replay"):
        eigh_many(tensors)
    assert tune(tensors, many=True) == problems


def test_many_passes_over_empty_entries_as_eigh_many_does(unsearched, problems):
    tensors = [torch.empty(0, 0), hermitian(5), torch.empty(0, 5, 5), torch.empty(2, 0, 0)]
    with configure(mode="replay"):
        eigh_many(tensors)
    assert tune(tensors, many=True) == tune([a.shape for a in tensors], many=True, device="cpu") == problems
    assert tune(tensors[:1], many=True) == []
    with pytest.raises(ValueError, match="square"):
        tune([torch.empty(0, 3)], many=True)


def test_every_solver_class_is_exported():
    for solver in eigh_autotune.solvers.SOLVERS:
        assert getattr(eigh_autotune, solver.__name__) is solver and solver.__name__ in eigh_autotune.__all__
