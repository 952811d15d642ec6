"""torch's calling contract, judged against the installed torch."""

# ruff: noqa: F811  (fixtures are imported)
import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from interface import DTYPES, assert_decomposes, assert_same_bits, hermitian, outputs, problems, replay, start_python  # noqa: F401
from stand_ins import Tiled

import eigh_autotune
from eigh_autotune import eigh, eigh_ex, eigvalsh
from eigh_autotune.dispatch import select
from eigh_autotune.execution.executor import Executor
from eigh_autotune.solvers import BY_NAME

both = pytest.mark.parametrize(
    ("ours", "theirs"), [(eigh, torch.linalg.eigh), (eigvalsh, torch.linalg.eigvalsh)], ids=["eigh", "eigvalsh"]
)


def layout(result):
    """All that a caller can see except the numbers. The stride of a dimension of size 1 means nothing."""
    parts = result if isinstance(result, tuple) else (result,)
    strides = [[stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1] for x in parts]
    return type(result), strides, [(type(x), x.shape, x.dtype, x.device, x.requires_grad) for x in parts]


def outcome(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return layout(function(*args, **kwargs)), {w.category for w in caught if "resized" in str(w.message)}
        except Exception as error:
            return type(error), str(error)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 3, 5), (1,), (4, 1)], ids=str)
def test_results_are_right_and_laid_out_like_torchs(device, dtype, shape, problems):
    a = hermitian(*shape, dtype=dtype, device=device)
    before = a.clone()
    result, values = eigh(a), eigvalsh(a)
    assert layout(result) == layout(torch.linalg.eigh(a))
    assert layout(values) == layout(torch.linalg.eigvalsh(a))
    assert_decomposes(a, result.eigenvalues, result.eigenvectors)
    assert_decomposes(a, values)
    assert_same_bits(a, before)
    assert [problem.vectors for problem in problems] == [True, False]


@both
@pytest.mark.parametrize("shape", [(0, 0), (2, 0, 0), (0, 3, 3), (2, 0, 3, 3)], ids=str)
def test_empty_input(device, ours, theirs, shape):
    a = torch.empty(shape, device=device)
    assert layout(ours(a)) == layout(theirs(a))
    assert eigh_ex(a).info.shape == shape[:-2]


@pytest.mark.parametrize("uplo", "LUlu")
def test_the_other_triangle_is_never_read(device, uplo):
    a = hermitian(3, 5, device=device)
    junk = torch.full_like(a, torch.nan)
    half = a + (junk.triu(1) if uplo in "Ll" else junk.tril(-1))
    assert_decomposes(a, *eigh(half, uplo))
    assert_decomposes(a, eigvalsh(half, UPLO=uplo))
    assert_decomposes(a, *eigh_ex(half, uplo)[:2])


VIEWS = {
    "transposed": lambda a: a.mT,
    "conjugated": lambda a: a.conj(),
    "negated": lambda a: (a.real * 1j).conj().imag,
    "expanded": lambda a: a[0, :1].expand(2, 3, -1, -1),
    "permuted": lambda a: a.transpose(0, 1),
    "stepped": lambda a: a[:, ::2, ::2, ::2],
    "unaligned": lambda a: a[..., 1:, 1:],
}


@settings(max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(DTYPES), st.lists(st.sampled_from(list(VIEWS)), min_size=1, max_size=3), st.sampled_from("LU"))
def test_any_view_gives_the_bits_of_its_copy(device, dtype, views, uplo):
    a = hermitian(2, 3, 8, dtype=dtype, device=device)
    for view in views:
        a = VIEWS[view](a)
    assert_same_bits(eigh(a, uplo), eigh(a.clone(memory_format=torch.contiguous_format), uplo))


@both
def test_the_argument_has_both_names(ours, theirs):
    a = hermitian(4)
    assert_same_bits(ours(A=a), ours(a))
    assert_same_bits(ours(input=a, UPLO="U"), ours(a, "U"))
    for bad in (lambda: ours(), lambda: ours(a, input=a)):
        with pytest.raises(TypeError, match="exactly once"):
            bad()


BAD_CALLS = {
    "vector": lambda a: (a[0],),
    "scalar": lambda a: (a[0, 0],),
    "rectangle": lambda a: (a[:2],),
    "list": lambda a: (a.tolist(),),
    "none": lambda a: (None,),
    "half": lambda a: (a.half(),),
    "bfloat16": lambda a: (a.bfloat16(),),
    "integer": lambda a: (a.long(),),
    "bool": lambda a: (a.bool(),),
    "sparse": lambda a: (a.to_sparse(),),
    "long UPLO": lambda a: (a, "upper"),
    "empty UPLO": lambda a: (a, ""),
    "UPLO of another type": lambda a: (a, None),
}


@both
@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_input_raises_torchs_own_error(device, ours, theirs, call):
    args = BAD_CALLS[call](hermitian(3, device=device))
    expected = outcome(theirs, *args)
    assert issubclass(expected[0], Exception)
    assert outcome(ours, *args) == expected


@pytest.mark.parametrize("function", [eigh, eigvalsh, eigh_ex])
def test_bad_options_name_the_choices(function):
    with pytest.raises(ValueError, match="'full' or 'fast'"):
        function(hermitian(3), accuracy="high")
    with pytest.raises(ValueError, match="torch, "):
        function(hermitian(3), solver="lanczos")


OUTS = {
    "fitting": lambda like: torch.zeros_like(like, memory_format=torch.contiguous_format),
    "strided": lambda like: like.new_zeros(*like.shape, 2)[..., 0],
    "empty": lambda like: like.new_empty(0),
    "wrong shape": lambda like: like.new_empty(2),
    "wrong dtype": lambda like: like.double(),
    "wrong device": lambda like: like.to("meta"),
    "needs a gradient": lambda like: like.clone().requires_grad_(),
    "no tensor": lambda like: 3,
}


@pytest.mark.parametrize("kind", OUTS)
def test_out_is_taken_or_refused_as_torch_does(device, kind):
    a = hermitian(2, 5, device=device)

    def make():
        return [OUTS[kind](part) for part in torch.linalg.eigh(a)]

    out, values = make(), make()[0]
    expected = outcome(torch.linalg.eigh, a, out=make())
    assert outcome(eigh, a, out=out) == expected
    assert outcome(eigvalsh, a, out=values) == outcome(torch.linalg.eigvalsh, a, out=make()[0])
    if not isinstance(expected[0], type):
        assert_same_bits(out, list(eigh(a)))
        assert_same_bits(values, eigvalsh(a))
        assert all(x is y for x, y in zip(eigh(a, out=out), out, strict=True))


def test_out_may_be_the_input(device):
    a = hermitian(2, 5, device=device)
    scratch = a.clone()
    assert_decomposes(a, *eigh(scratch, out=(a.new_empty(0), scratch)))


def test_out_refuses_an_input_that_needs_a_gradient():
    a = hermitian(3).requires_grad_()
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        eigvalsh(a, out=torch.empty(3))
    with torch.no_grad():
        assert_decomposes(a, eigvalsh(a, out=torch.empty(3)))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_matrix_that_is_not_finite_is_named_or_flagged(device, poison):
    a = hermitian(2, 3, 5, device=device)
    a[1, 1, 3, 2] = poison
    for function in (eigh, eigvalsh):
        with pytest.raises(torch.linalg.LinAlgError, match="element 4"):
            function(a)
    values, vectors, info = eigh_ex(a)
    assert info.dtype == torch.int32 and info.tolist() == [[0, 0, 0], [0, 1, 0]]
    assert values[1, 1].isnan().all() and vectors[1, 1].isnan().all()
    assert_decomposes(a[info == 0], values[info == 0], vectors[info == 0])


def test_eigh_ex_fills_out(device):
    a = hermitian(5, device=device)
    out = a.new_empty(0), a.new_empty(0), a.new_empty(0, dtype=torch.int32)
    assert eigh_ex(a, out=out).info is out[2]
    assert_same_bits(out, tuple(eigh_ex(a)))
    with pytest.raises(RuntimeError, match="three tensors"):
        eigh_ex(a, out=out[:2])


@both
def test_overrides_and_other_devices_go_to_torch(ours, theirs, problems):
    class Subclass(torch.Tensor):
        pass

    class Duck:
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    for a in (hermitian(3).as_subclass(Subclass), hermitian(2, 3, device="meta")):
        assert layout(ours(a)) == layout(theirs(a))
    assert ours(Duck()) is theirs
    assert problems == []
    ours(torch.nn.Parameter(hermitian(3)))
    assert len(problems) == 1


@both
def test_mode_off_is_torch(ours, theirs, monkeypatch, problems):
    monkeypatch.setenv("EIGH_AUTOTUNE_MODE", "off")
    select.reset()
    a = hermitian(3, 9)
    assert_same_bits(ours(a), theirs(a))
    assert problems == []


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_autocast_widens_what_torch_widens(device, ours, theirs, dtype):
    a = hermitian(5, device=device).to(dtype)
    with torch.autocast(device.type):
        assert outcome(ours, a) == outcome(theirs, a)


@contextlib.contextmanager
def switched(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


SETTINGS = {
    "tf32": lambda device: switched(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "autocast": lambda device: torch.autocast(device.type),
    "default dtype": lambda device: switched(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "default device": lambda device: torch.device("meta"),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("n", [24, 130])
def test_settings_change_neither_results_nor_gradients(device, setting, n):
    a = hermitian(2, n, device=device).requires_grad_()

    def run():
        values, vectors = eigh(a)
        listed = eigh_autotune.eigh_many([a[0], a[1]])
        return values, vectors, listed, eigvalsh(a.detach()), torch.autograd.grad((values, vectors), a, (a[:, 0], a))

    expected = run()
    select.reset()
    state = torch.get_rng_state()
    with SETTINGS[setting](device):
        actual = run()
    if setting == "tf32" and device.type == "cpu":  # A CPU escapes that flag only in double precision.
        assert (actual[-1][0] - expected[-1][0]).norm() <= 8 * torch.finfo(a.dtype).eps * expected[-1][0].norm()
        actual, expected = actual[:-1], expected[:-1]
    assert_same_bits(actual, expected)
    assert_same_bits(torch.get_rng_state(), state)


def test_inference_mode_first_does_not_spoil_training(device):
    a = hermitian(2, 5, device=device)
    with torch.inference_mode():
        expected = eigh(a * 1)
    values, vectors = eigh(a.requires_grad_())
    (values.sum() + vectors.sum()).backward()
    assert_same_bits((values, vectors), tuple(expected))


def test_threads_get_the_same_bits(device):
    a = hermitian(3, 24, device=device)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(eigh, [a] * 8):
            assert_same_bits(result, eigh(a))


@pytest.mark.gpu
@pytest.mark.parametrize("solver", [None, "cusolver_syev"])
def test_default_stream_then_side_stream_then_thread(solver):
    a = hermitian(3, 130, device="cuda")
    expected = eigh(a, solver=solver)

    def on_a_side_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.full_like(a, torch.nan)
            torch.cuda._sleep(20_000_000)  # A solver on any other stream would read the NaN.
            return [part.cpu() for part in eigh(late.copy_(a), solver=solver)]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        for actual in (on_a_side_stream(), pool.submit(on_a_side_stream).result()):
            assert_same_bits(actual, [part.cpu() for part in expected])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("solver", [None, "cusolver_syev"])
def test_a_device_that_is_not_the_current_one(solver):
    a = hermitian(3, 130, device="cuda:1")
    with torch.cuda.device(0):
        result = eigh(a, solver=solver)
        assert torch.cuda.current_device() == 0
    assert_decomposes(a, *result)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [5, 24, 130])
def test_eigh_ex_is_captured_and_replayed(n):
    static = hermitian(3, n, device="cuda")
    eigh_ex(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values, vectors, info = eigh_ex(static)
    for seed in (1, 2, 3):
        static.copy_(hermitian(3, n, seed=seed))
        static[1, 0, 0] = torch.nan if seed == 2 else 1.0
        graph.replay()
        assert info.tolist() == [0, int(seed == 2), 0]
        assert_decomposes(static[info == 0], values[info == 0], vectors[info == 0])


@pytest.mark.gpu
def test_capture_refuses_calls_that_wait():
    a = hermitian(3, 5, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for function in (eigh, eigvalsh, eigh_autotune.eigh_many):
            with pytest.raises(RuntimeError, match="eigh_ex"):
                function(a)
        doubled = 2 * a
    graph.replay()
    assert_same_bits(doubled, 2 * a)


@pytest.mark.gpu
def test_eigh_ex_never_waits():
    a = hermitian(3, 130, device="cuda")
    with (
        eigh_autotune.configure(mode="tune"),
        switched(torch.cuda.get_sync_debug_mode, torch.cuda.set_sync_debug_mode, 2),
    ):
        result = eigh_ex(a)
    assert_decomposes(a, *result[:2])


def test_eigh_ex_prefers_a_kernel_to_a_search_and_to_a_plans_library(monkeypatch):
    a, ran, launch = hermitian(3, 12), [], Executor.launch
    plan = eigh_autotune.tune(a)
    monkeypatch.setitem(BY_NAME, "tiled", Tiled)
    monkeypatch.setattr(Executor, "launch", lambda self, *args: ran.append(self.solver.name) or launch(self, *args))
    with eigh_autotune.configure(mode="tune"):
        for matrices in (a, hermitian(3, 30)):
            assert_decomposes(matrices, *eigh_ex(matrices)[:2])
        assert eigh_autotune.explain(a).plan == plan and eigh_autotune.explain(hermitian(3, 30)).would_tune
        eigh_ex(a, solver="torch")
    with eigh_autotune.configure(mode="off"):
        eigh_ex(a)
    assert ran == ["tiled", "tiled", "torch", "torch"]


def test_a_replayed_call_imports_nothing_heavy():
    program = """
import sys, torch, eigh_autotune
a = torch.rand(2, 4, 4)
eigh_autotune.eigh(a), eigh_autotune.eigvalsh(a), eigh_autotune.eigh_many(a)
eigh_autotune.eigh(a.requires_grad_()).eigenvectors.sum().backward()
print(*{"torch._dynamo", "torch.distributed.tensor", "sympy", "triton", "optuna", "nvmath"} & set(sys.modules))
"""
    assert outputs(start_python("-c", program)) == ["\n"]


def test_a_warm_call_still_follows_settings_plans_and_gradients(problems):
    a = hermitian(3, 5)
    expected = eigh(a)
    assert_same_bits(eigh(a), expected)
    assert len(problems) == 1  # The second call took the short way.
    assert eigh(a.clone().requires_grad_()).eigenvalues.grad_fn is not None
    assert_decomposes(a, *eigh(a.triu(), "u"))
    with eigh_autotune.configure(mode="strict"), pytest.raises(eigh_autotune.MissingPlanError):
        eigh(a)
    for other in (a.to_sparse(), torch.nested.nested_tensor(list(a))):
        with pytest.raises(RuntimeError):
            eigh(other)
    with pytest.raises(RuntimeError, match="UPLO"):
        eigh(a, "LU")
    eigh(a), problems.clear(), eigh_autotune.tune(a), eigh(a)
    assert len(problems) == 1
