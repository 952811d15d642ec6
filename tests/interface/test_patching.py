"""`patch()`: which calls it reaches, what answers them, and what it leaves alone."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from interface import assert_decomposes, assert_same_bits, hermitian, outputs, replay, start_python  # noqa: F401
from stand_ins import CPU, make_plan, shape, store
from torch.linalg import eigh as bound_earlier

import eigh_autotune
from eigh_autotune import MissingPlanError, Torch, configure, patch
from eigh_autotune.interface import patching
from eigh_autotune.plans.store import Store

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture
def answered(monkeypatch):
    """The name of the solver that answered each call that arrived, or None for torch's own kernel."""
    names = []
    monkeypatch.setattr(patching, "observers", [lambda _, solver: names.append(solver and solver.name)])
    return names


@pytest.fixture
def ours(device, monkeypatch, tmp_path):
    """The options with which our own solver runs at n = 6, and its name. A CPU would leave these calls to torch."""
    monkeypatch.setattr(Store, "shipped", tmp_path)
    return ({"solver": "jacobi_cpu"}, "jacobi_cpu") if device.type == "cpu" else ({}, "jacobi")


def logarithm(a: torch.Tensor) -> torch.Tensor:
    values, vectors = torch.linalg.eigh(a)
    return (vectors * values.log().unsqueeze(-2)) @ vectors.mT


def definite(device, *shape):
    a = hermitian(*shape, dtype=torch.float64, device=device)
    return a @ a + torch.eye(shape[-1], device=device)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, **options)


# Each is made before the block, and gives the function that is called inside it.
ROUTES = {
    "plain": lambda: logarithm,
    "eigvalsh": lambda: lambda a: torch.linalg.eigvalsh(a, "U").log(),
    "bound earlier": lambda: lambda a: bound_earlier(a).eigenvectors.square(),
    "scripted before": lambda: torch.jit.CompilationUnit(SOURCE).roots,
    "scripted inside": lambda: lambda a: torch.jit.CompilationUnit(SOURCE).roots(a),
    "pinv": lambda: lambda a: torch.linalg.pinv(a, hermitian=True),
    "vmap": lambda: torch.vmap(logarithm),
    "jvp": lambda: lambda a: torch.func.jvp(torch.linalg.eigvalsh, (a,), (a @ a,))[1].log(),
    "compiled": lambda: compiled(logarithm, backend="aot_eager"),
}
SOURCE = "def roots(a):\n    w, q = torch.linalg.eigh(a)\n    return (q * w.sqrt().unsqueeze(-2)) @ q.mT\n"


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_is_reached_and_right_with_its_gradient(device, ours, answered, route):
    def with_gradient():
        result = function(a)
        return result, torch.autograd.grad(result.sin().sum(), a)

    a, function = definite(device, 3, 6).requires_grad_(), ROUTES[route]()
    expected = with_gradient()
    with patch(**ours[0]):
        actual = with_gradient()
    assert answered == [ours[1]]
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)
    assert_same_bits(with_gradient(), expected)
    assert len(answered) == 1


def test_out_and_matrix_rank(device, ours, answered):
    a = definite(device, 3, 6)
    values, vectors, alone = a.new_empty(0), a.new_empty(3, 6, 6), a.new_empty(3, 6)
    with patch(**ours[0]):
        result = torch.linalg.eigh(a, out=(values, vectors))
        torch.linalg.eigvalsh(a, out=alone)
        ranks = torch.linalg.matrix_rank(a[:, :, :4] @ a[:, :4], hermitian=True)
        with pytest.raises(RuntimeError, match="dtype"):
            torch.linalg.eigh(a, out=(values.float(), vectors))
    assert result.eigenvalues is values and result.eigenvectors is vectors
    assert_decomposes(a, values, vectors)
    assert_decomposes(a, alone)
    assert (ranks.tolist(), answered) == ([4] * 3, [ours[1]] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_and_its_cuda_graphs(answered, mode):
    function = compiled(lambda a: logarithm(a @ a), mode=mode)
    for scale in 1, 2, 3, 4:
        a = scale * definite("cuda", 5, 70)
        expected = logarithm(a @ a)
        with patch():
            torch.testing.assert_close(function(a), expected)
    assert set(answered) == {"tridiagonal"}


@pytest.mark.gpu
def test_a_captured_call_marks_what_it_cannot_raise_for():
    a, graph = hermitian(3, 20, device="cuda"), torch.cuda.CUDAGraph()
    with patch():
        torch.linalg.eigh(a)
        with torch.cuda.graph(graph):
            values, vectors = torch.linalg.eigh(a)
    a[1, 5, 2] = torch.inf
    graph.replay()
    assert values[1].isnan().all() and vectors[1].isnan().all()
    assert_decomposes(a[::2], values[::2], vectors[::2])


@pytest.mark.parametrize("layout", ["conjugated", "leading dimensions", "one"])
def test_complex_input_and_torchs_strides(device, answered, layout):
    a = hermitian(2, 3, 5, dtype=torch.complex128, device=device)
    a = {"conjugated": a[0].conj(), "leading dimensions": a, "one": a[0, 0]}[layout]
    expected = torch.linalg.eigh(a)
    with patch(solver=Torch(chunk=2)), torch.inference_mode():
        actual = torch.linalg.eigh(a)
    assert_decomposes(a.resolve_conj(), *actual)
    assert ([part.stride() for part in actual], answered) == ([part.stride() for part in expected], ["torch"])


def test_invalid_input_earns_torchs_own_errors(ours, device):
    def outcomes():
        for a, uplo in (torch.ones(2, 3), "L"), (torch.ones(3), "L"), (torch.eye(2).int(), "L"), (torch.eye(2), "X"):
            with pytest.raises(RuntimeError) as caught:
                torch.linalg.eigh(a.to(device), uplo)
            yield str(caught.value)
        yield torch.linalg.eigh(torch.ones(0, 3, 3, device=device)).eigenvectors.shape

    expected = list(outcomes())
    with patch(**ours[0]):
        assert list(outcomes()) == expected


def test_a_tensor_like_object_sees_the_very_call_that_was_made():
    class Like:
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            return function, arguments, keywords or {}

    like = Like()
    with patch():
        assert torch.linalg.eigh(like) == (bound_earlier, (like,), {})
        assert torch.linalg.eigh is bound_earlier


def test_torchs_kernel_runs_with_no_search_until_a_plan_shows_a_gain(answered):
    a = hermitian(4, 6)
    expected = torch.linalg.eigh(a)
    with configure(mode="tune"), patch():
        assert_same_bits(torch.linalg.eigh(a), expected)
        assert (store.listing(("cache",)), store.missed(CPU)) == ([], [shape()])
    for milliseconds in 1.0, 2.0:
        store.write(make_plan(shape(), baseline={"solver": "torch", "milliseconds": milliseconds}))
        with configure(mode="tune"), patch():
            assert_decomposes(a, *torch.linalg.eigh(a))
    with patch():
        torch.linalg.eigh(hermitian(8192, 2))
    assert answered == [None, None, "torch", "jacobi_cpu"]


def test_modes_hold(answered):
    with patch(solver="jacobi_cpu"), configure(mode="off"):
        torch.linalg.eigh(torch.eye(2))
    assert answered == [None]
    with patch(), configure(mode="strict"), pytest.raises(MissingPlanError):
        torch.linalg.eigh(torch.eye(2))


def test_our_own_solvers_and_searches_reach_the_original(answered):
    a = hermitian(4, 40)
    with configure(mode="tune"), patch(solver="sdc"):
        assert_decomposes(a, *eigh_autotune.eigh(a))
    assert answered == []


def test_patches_nest_and_may_end_in_any_order(answered):
    first, second = patch(solver="torch").__enter__(), patch(solver="jacobi_cpu").__enter__()
    with patch():
        torch.linalg.eigh(torch.eye(2))
    for block in first, second:
        torch.linalg.eigh(torch.eye(2))
        block.__exit__(None, None, None)
    torch.linalg.eigh(torch.eye(2))
    assert answered == [None, "jacobi_cpu", "jacobi_cpu"]
    with pytest.raises(ValueError, match="accuracy"):
        patch(accuracy="best")


def test_blocks_may_come_and_go_while_other_threads_solve():
    a, done = hermitian(5), threading.Event()
    expected = torch.linalg.eigvalsh(a)

    def solve():
        while not done.is_set():
            assert_same_bits(torch.linalg.eigvalsh(a), expected)

    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings():
        threads = [pool.submit(solve) for _ in range(2)]
        for _ in range(1000):
            with patch():
                pass
        done.set()
    assert [thread.exception() for thread in threads] == [None, None]


LIBRARIES = """
import sys, time, warnings, torch, eigh_autotune
from eigh_autotune.interface import patching
from eigh_autotune.plans.store import Store

Store.shipped = Store.shipped / "none"
device, calls = sys.argv[1], []
options = {"solver": "jacobi_cpu"} if device == "cpu" else {}
patching.observers.append(lambda problem, solver: calls.append(solver.name))
torch.manual_seed(0)
a = torch.randn(2, 4, 6, 6, dtype=torch.float64, device=device)
x, y = a @ a.mT + torch.eye(6, device=device)

def linear_operator():
    from linear_operator.operators import DenseLinearOperator

    point = x.clone().requires_grad_()
    values, vectors = torch.linalg.eigh(DenseLinearOperator(point))
    result = vectors.to_dense().square() * values[:, None]
    return result, torch.autograd.grad(result.sin().sum(), point)

def geoopt():
    import geoopt

    point = x.clone().requires_grad_()
    result = geoopt.SymmetricPositiveDefinite().dist(point, y)
    return result, torch.autograd.grad(result.sum(), point)

use = globals()[sys.argv[2]]

with warnings.catch_warnings():
    warnings.simplefilter("error")
    block = eigh_autotune.patch(**options)
with block:
    inside = use()
count = len(calls)
torch.testing.assert_close(inside, use())
assert len(calls) == count > 0
eigh_autotune.patch(**options)  # To the end of the process.
torch.testing.assert_close(inside, use())
print(len(calls) // count, *set(calls))
time.sleep(0.5)  # torch aborts if Python ends while its autograd thread is still letting go of a graph.
"""


@pytest.mark.parametrize("library", ["geoopt", "linear_operator"])
def test_a_library_inside_a_block_after_it_and_under_a_statement(device, ours, library):
    if library == "geoopt" and not hasattr(torch.jit, "script"):
        pytest.skip("geoopt cannot be imported on this torch, patched or not")
    assert outputs(start_python("-c", LIBRARIES, device, library)) == [f"2 {ours[1]}\n"]
