"""The kernels that form a subset's vectors alone."""

import interpreter
import pytest
import torch
from contract import case, one_triangle
from interface import assert_same_bits, hermitian, replay  # noqa: F401

from eigh_autotune import Tridiagonal, accuracy, eigh, eigh_ex
from eigh_autotune.dispatch import state
from eigh_autotune.families import FAMILIES, HARD, STRUCTURED
from eigh_autotune.problem import Info, Problem
from eigh_autotune.routines import few_vectors

pytest.importorskip("triton")


def assert_pairs(a, w, q, chosen):
    """Within the promise, which a subset meets in the same units."""
    n, eps = a.shape[-1], torch.finfo(a.dtype).eps
    exact = accuracy.exact_values(a)
    scale = accuracy.power_of_two(exact.abs().amax(1, keepdim=True))
    a, w, q, exact = accuracy.widen(a) / scale[..., None], w.cpu() / scale, accuracy.widen(q.cpu()), exact / scale
    limits = accuracy.promise(n, "full")
    assert (w - exact[:, chosen]).abs().max() <= 2 * limits.value * eps
    assert (accuracy.one_norm(a @ q - q * w[:, None]) <= limits.residual * n * eps * accuracy.one_norm(a)).all()
    assert accuracy.one_norm(q.mH @ q - torch.eye(q.shape[-1])).max() <= limits.orthogonality * n * eps


def solve_interpreted(inputs, chosen):
    (batch, n, _), problem = inputs.a.shape, inputs.problem(False)
    schedule = Tridiagonal.default(problem).schedule_subset(problem, interpreter.HARDWARE, batch, chosen)
    results = inputs.a.real.new_empty(batch, n), inputs.a.new_empty(batch, len(chosen), n), torch.ones(batch).int()
    interpreter.Interpreted(schedule)(one_triangle(inputs.a, False), 0, *results)
    return results


@pytest.mark.parametrize(("n", "dtype"), [(129, torch.float32), (75, torch.complex64)])
def test_the_chosen_vectors_when_interpreted(n, dtype):
    """Two levels of merges, with unequal halves, decoupled rows, and several slabs."""
    inputs, chosen = case(n, dtype, names=("scattered",)), range(50, 70)
    with interpreter.interpreted_routines() as there:
        w, rows, info = there(solve_interpreted, inputs, chosen)
    assert not info.any()
    assert_pairs(inputs.a, w[:, chosen], rows.mT, chosen)


@pytest.mark.parametrize(
    ("info", "spoiled", "fault"),
    [
        ([Info.SOLVED, Info.SOLVED], False, None),
        ([Info.SOLVED, Info.FAILED], True, None),
        ([Info.SOLVED, Info.SOLVED], True, "residual"),
        ([Info.FAILED, Info.FAILED], False, "unsolved"),
        ([Info.SOLVED, Info.NOT_FINITE], False, "unsolved"),
    ],
)
def test_the_proof_judges_whatever_a_caller_would_get(info, spoiled, fault):
    a, chosen = hermitian(2, 20), range(3, 5)
    w, q = torch.linalg.eigh(a)
    rows = q.mT[:, chosen]
    if spoiled:
        rows[1] = q.mT[1, :2]
    request = few_vectors.Request(Problem(a.device, a.dtype, 2, 20, False), Tridiagonal(), False, chosen)
    found = few_vectors.FewVectors().fault([a], [w, rows, torch.tensor(info)], request)
    assert found is None if fault is None else fault in found


@pytest.fixture
def at_any_batch(monkeypatch):
    monkeypatch.setattr(few_vectors, "ROWS", 0)
    yield
    assert state.current.routines and all(state.current.routines.values()), "the whole solve took over"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype"),
    [(65, torch.float32), (200, torch.float64), (150, torch.complex64), (333, torch.float32), (512, torch.float32)],
)
def test_every_family_on_a_card(at_any_batch, n, dtype):
    a = case(n, dtype, names=tuple(dict.fromkeys([*FAMILIES, *HARD, *STRUCTURED]))).a
    for upper, subset in (False, slice(n // 16)), (True, slice(-3, None)), (False, slice(n // 2, n // 2 + 1)):
        w, q = eigh(one_triangle(a, upper).cuda(), "LU"[upper], subset=subset)
        assert q.mT.is_contiguous() and w.is_contiguous()
        assert_pairs(a, w, q, range(n)[subset])


@pytest.mark.gpu
def test_the_longest_vectors_that_a_warp_holds(at_any_batch):
    a = hermitian(1, 2048)
    assert_pairs(a, *eigh(a.cuda().mT, subset=slice(-2, None)), range(2046, 2048))


@pytest.mark.gpu
def test_failures_and_graphs(at_any_batch):
    a, subset = hermitian(3, 2, 100, device="cuda"), slice(-4, None)
    sound = eigh(a, subset=subset)
    a[1, 0, 5, 2] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError, match="element 2"):
        eigh(a, subset=subset)
    eigh_ex(a, subset=subset)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        w, q, info = eigh_ex(a, subset=subset)
    graph.replay()
    assert info.tolist() == [[0, 0], [1, 0], [0, 0]] and w[1, 0].isnan().all() and q[1, 0].isnan().all()
    assert_same_bits((w[::2], q[::2]), (sound[0][::2], sound[1][::2]))
