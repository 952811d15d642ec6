"""`eigh_many` on one process."""

# ruff: noqa: F811  (fixtures are imported)
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import assert_decomposes, assert_same_bits, hermitian, problems, replay  # noqa: F401

from eigh_autotune import eigh_many
from eigh_autotune.dispatch import select
from eigh_autotune.interface import distributed
from eigh_autotune.interface.lists import chunks, local
from eigh_autotune.solvers.torch_eigh import Torch


def layers(device):
    shapes = [(24,), (5,), (2, 3, 24), (1,), (130,), (24,), (4, 5), (5,)]
    tensors = [hermitian(*shape, device=device, seed=seed) for seed, shape in enumerate(shapes)]
    return [*tensors, hermitian(5, dtype=torch.float64, device=device), hermitian(5, dtype=torch.complex64).conj()]


def test_equal_sizes_share_a_batch_and_results_keep_their_order(device, problems):
    tensors = layers(device)
    results = eigh_many(iter(tensors))
    assert [(p.batch, p.n) for p in problems] == [(8, 24), (6, 5), (1, 1), (1, 130), (1, 5), (1, 5)]
    for a, result in zip(tensors, results, strict=True):
        assert_decomposes(a, result.eigenvalues, result.eigenvectors)
        assert result.eigenvectors.mT.is_contiguous()
    assert_same_bits(tensors, layers(device))


def test_chunks_are_even_and_within_the_bound(device, problems):
    tensors = list(hermitian(10, 5, device=device))
    results = eigh_many([a.triu() for a in tensors], "u", chunk_bytes=9 * tensors[0].nbytes)
    assert [problem.batch for problem in problems] == [5, 5]
    for a, result in zip(tensors, results, strict=True):
        assert_decomposes(a, *result)


member_lists = st.lists(st.tuples(st.integers(1, 9), st.sampled_from([2, 64, 700])), max_size=30).map(
    lambda shapes: [chunks.Member.of(i, torch.empty(batch, n, n, device="meta")) for i, (batch, n) in enumerate(shapes)]
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(member_lists, st.integers(1, 2**25))
def test_every_member_is_in_one_chunk_and_only_a_lone_member_exceeds_the_bound(members, bound):
    gathered = chunks.gather(dict(enumerate(members)), "full", bound, None)
    assert sorted(position for chunk in gathered for position in chunk.members) == list(range(len(members)))
    for chunk in gathered:
        assert chunk.problem.input_bytes == sum(member.a.nbytes for member in chunk.members.values())
        assert chunk.problem.input_bytes <= bound or len(chunk.members) == 1


def test_ranks_get_about_equal_work():
    sizes = [768] * 60 + [2304] * 12 + [3072] * 24
    members = [chunks.Member.of(i, torch.empty(n, n, device="meta")) for i, n in enumerate(sizes)]
    shares = distributed.share(members, 8)[1]
    assert sorted(position for share in shares for position in share) == list(range(len(sizes)))
    loads = [sum(sizes[position] ** 3 for position in share) for share in shares]
    assert max(loads) <= 1.1 * min(loads)


def test_empty_lists_and_entries_that_go_to_torch():
    assert eigh_many([]) == []
    results = eigh_many([torch.empty(0, 0), torch.empty(2, 3, 3, device="meta"), torch.eye(2)])
    assert [values.shape for values, _ in results] == [(0,), (2, 3), (2,)]


def test_a_matrix_that_is_not_finite_is_named_by_its_place_in_the_list(device):
    tensors = layers(device)
    tensors[0][0, 1] = torch.nan  # Not read.
    tensors[5][1, 0] = torch.inf
    for context in (torch.no_grad(), torch.device("cpu")):  # A mode sends the call through the operator.
        with context, pytest.raises(torch.linalg.LinAlgError, match=r"tensors\[5\]"):
            eigh_many(tensors)


@pytest.mark.parametrize(
    ("bad", "error"), [(torch.ones(2, 3), RuntimeError), (torch.eye(2).half(), NotImplementedError), (None, TypeError)]
)
def test_a_bad_entry_is_named_before_any_work(bad, error, problems):
    with pytest.raises(error, match=r"tensors\[1\]"):
        eigh_many([torch.eye(2), bad])
    assert problems == []


@pytest.mark.parametrize(
    ("option", "error"),
    [({"UPLO": "X"}, RuntimeError), ({"accuracy": "x"}, ValueError), ({"chunk_bytes": 0}, ValueError)],
)
def test_bad_options_are_named(option, error):
    with pytest.raises(error, match=next(iter(option))):
        eigh_many([], **option)


def test_a_failed_matrix_is_solved_again(device):
    class Faulty(Torch):
        def solve(self, a, problem):
            solution = super().solve(a, problem)
            solution.values[0], solution.info[0] = 0, 2
            return solution

    tensors = layers(device)
    for a, result in zip(tensors, eigh_many(tensors, solver=Faulty()), strict=True):
        assert_decomposes(a, *result)


def test_gradients_reach_only_the_entries_that_need_them(device):
    tensors = [hermitian(n, dtype=torch.float64, device=device, seed=i) for i, n in enumerate([5, 3, 5, 5])]
    leaves = [a.requires_grad_() for a in tensors[:3]]

    def gradients(results):
        assert [values.requires_grad for values, _ in results] == [True, True, True, False]
        return torch.autograd.grad(sum((w * q.square()).sum() + q.pow(4).sum() for w, q in results), leaves)

    torch.testing.assert_close(gradients(eigh_many(tensors)), gradients([torch.linalg.eigh(a) for a in tensors]))


@pytest.fixture
def group(monkeypatch):
    """A group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def loop(tensors):
    return [torch.linalg.eigh(a) for a in tensors]


@pytest.fixture(params=["eager", "under a mode", "compiled", "group"])
def solve_list(request):
    """`eigh_many` by each of its routes."""

    def solve(tensors):
        with torch.device("cpu") if request.param == "under a mode" else nullcontext():
            return eigh_many(tensors, group=group)

    group = request.getfixturevalue("group") if request.param == "group" else None
    if request.param != "compiled":
        return solve
    torch.compiler.reset()
    return torch.compile(lambda tensors: [tuple(each) for each in eigh_many(tensors)], backend="aot_eager")


@pytest.mark.parametrize("changed", [0, 1], ids=["values", "vectors"])
@pytest.mark.parametrize("tracked", [True, False], ids=["input tracked", "only a weight tracked"])
def test_a_change_to_one_result_leaves_the_gradients_of_the_others(solve_list, changed, tracked):
    def gradients(solve):
        tensors = [hermitian(*shape, dtype=torch.float64, seed=i) for i, shape in enumerate([(4,), (4,), (2, 4)])]
        weight = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
        first, second, third = solve([a.requires_grad_(tracked) for a in tensors])
        loss = sum((weight * values).sum() + (weight * vectors).pow(4).sum() for values, vectors in (first, third))
        second[changed].clamp_(min=0)
        return torch.autograd.grad(loss, [weight, *tensors[::2] * tracked])

    torch.testing.assert_close(gradients(solve_list), gradients(loop))


def test_results_keep_their_layout_and_may_be_changed_in_any_grad_mode(solve_list):
    tensors, weight = list(hermitian(2, 4)), torch.ones(4, requires_grad=True)
    with torch.no_grad():
        (values, vectors), _ = solve_list(tensors)
    assert vectors.mT.is_contiguous()
    expected = values.clone()
    assert_same_bits(torch.autograd.grad(values.mul_(weight).sum(), weight)[0], expected)
    with torch.inference_mode():
        assert_same_bits(solve_list(tensors)[0][0].neg_(), -expected)


def test_a_change_to_one_result_under_a_transform():
    def loss(solve, x):
        (values, _), (others, vectors) = solve([x, 2 * x])
        vectors.neg_()
        return values.sin().sum() + others.clamp_(min=0).sum().detach()

    x, gradient = hermitian(4, dtype=torch.float64), torch.func.grad(loss, argnums=1)
    torch.testing.assert_close(gradient(eigh_many, x), gradient(loop, x))


def test_mode_off_is_a_loop_of_torch(monkeypatch, problems):
    monkeypatch.setenv("EIGH_AUTOTUNE_MODE", "off")
    select.reset()
    tensors = layers("cpu")
    assert_same_bits(eigh_many(tensors), [torch.linalg.eigh(a) for a in tensors])
    assert problems == []


@pytest.mark.gpu
def test_side_streams_keep_the_order_of_the_callers_stream():
    tensors = [hermitian(n, device="cuda", seed=n) for n in (5, 24, 60, 70, 130, 131, 200)]
    expected = eigh_many(tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            late = [torch.full_like(a, torch.nan) for a in tensors]
            torch.cuda._sleep(20_000_000)
            assert_same_bits(eigh_many([x.copy_(a) for x, a in zip(late, tensors, strict=True)]), expected)


@pytest.mark.gpu
def test_memory_beyond_the_results_is_that_of_one_chunk(monkeypatch):
    monkeypatch.setattr(local, "SMALL_BYTES", 0)
    tensors = list(hermitian(256, 130, device="cuda"))

    def extra(count):
        torch.cuda.reset_peak_memory_stats()
        results = eigh_many(tensors[:count], chunk_bytes=32 * tensors[0].nbytes)
        assert len(results) == count
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    extra(32)
    assert extra(256) <= 1.5 * extra(32)
