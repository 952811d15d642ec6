"""Real gloo processes on loopback. They start once, and each test judges one scenario of `ranks.py`."""

import pytest
import ranks
import torch
from interface import ROOT, assert_decomposes, assert_same_bits, outputs, start_python


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each scenario, what each rank returned, or its error as text."""
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EIGH_AUTOTUNE_MODE", raising=False)
        patch.delenv("EIGH_AUTOTUNE_PLANS", raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        outputs(*(start_python(ranks.__file__, rank, folder) for rank in range(ranks.RANKS)))
    saved = [torch.load(folder / f"{rank}.pt") for rank in range(ranks.RANKS)]
    return {scenario: [each[scenario] for each in saved] for scenario in saved[0]}


def test_each_matrix_is_solved_once_and_all_ranks_get_the_same_bits(outcomes):
    results, solved = zip(*outcomes["shared_list"], strict=True)
    assert_same_bits(results[1:], results[:-1])
    for a, (values, vectors) in zip(ranks.layers(), results[0], strict=True):
        assert vectors.shape == a.shape and vectors.mT.is_contiguous()
        if a.numel():
            assert_decomposes(a, values, vectors)
    assert sum(batch for share in solved for batch, _ in share) == 12
    assert [share.count((1, 40)) for share in solved] == [1, 1, 1]


def test_every_rank_gets_the_whole_gradient(outcomes):
    for shared, expected in outcomes["gradients"]:
        torch.testing.assert_close(shared, expected)


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        ("not_finite", ["LinAlgError", "tensors[3]", "rank 1"]),
        ("not_finite_elsewhere", ["LinAlgError", "tensors[3]", "rank 2"]),
        ("different_lists", ["ValueError", "same shapes"]),
        ("bad_entry", ["TypeError", "tensors[1]", "rank 2"]),
        ("bad_option", ["ValueError", "accuracy", "rank 1"]),
        ("tuned_apart", ["ValueError", "same shapes"]),
    ],
)
def test_a_fault_on_one_rank_raises_on_all(outcomes, scenario, words):
    for error in outcomes[scenario]:
        assert error is not None and all(word in error for word in words), error


def test_a_subgroup_leaves_other_ranks_out(outcomes):
    outsider, first, second = outcomes["subgroup"]
    assert "not a member" in outsider
    assert_same_bits(first, second)
    assert_decomposes(ranks.matrices(9), *first)


def test_replicas_agree_without_communicating_or_tuning(outcomes):
    results, would_tune = zip(*outcomes["plain_call"], strict=True)
    assert_same_bits(results[1:], results[:-1])
    assert not any(would_tune)


def test_a_dtensor_is_solved_where_it_lies(outcomes):
    for cases in outcomes["dtensor"]:
        assert len(cases) == 3, cases
        for silent, placed, (a, values, vectors, values_alone, info, gradient) in cases:
            assert silent and placed and info.tolist() == [0] * len(a)
            assert_decomposes(a, values, vectors)
            assert_decomposes(a, values_alone)
            torch.testing.assert_close(gradient, 2 * a)


def test_one_rank_tunes_for_all(outcomes):
    searched, plans, in_use, results = zip(*outcomes["tuned_together"], strict=True)
    assert searched == ([20, 3], [], [])
    assert plans[0] == plans[1] == plans[2] and all(in_use)
    assert_same_bits(results[1:], results[:-1])


NCCL = """
import sys, torch, torch.distributed as dist
sys.path.insert(0, sys.argv[1])
from interface import ROOT, assert_decomposes, assert_same_bits, hermitian
from eigh_autotune import eigh, eigh_many, explain, tune

torch.cuda.set_device(0)
dist.init_process_group("nccl", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
tensors = [hermitian(3, 5, device="cuda"), hermitian(24, device="cuda"), hermitian(6, dtype=torch.complex64).cuda()]
assert not explain(tensors[0]).would_tune
plan = tune(tensors[0], budget=0.3, group=dist.group.WORLD)
assert explain(tensors[0]).plan == plan
shared = eigh_many(tensors, group=dist.group.WORLD)
for a, result in zip(tensors, shared):
    assert_decomposes(a, *result)
assert_same_bits(tuple(shared[0]), tuple(eigh(tensors[0])))
tensors[1][2, 1] = torch.nan
try:
    eigh_many(tensors, group=dist.group.WORLD)
except torch.linalg.LinAlgError as error:
    print(error)
dist.destroy_process_group()
"""


@pytest.mark.gpu
def test_one_rank_tunes_solves_and_reports_through_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    (printed,) = outputs(start_python("-c", NCCL, ROOT / "tests" / "helpers", tmp_path / "store"))
    assert "tensors[1]" in printed and "rank 0" in printed
