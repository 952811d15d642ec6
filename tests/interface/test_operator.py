"""Gradients, transforms and compilation, judged against torch's own eigh and against finite differences."""

# ruff: noqa: F811  (fixtures are imported)
import pytest
import torch
from interface import assert_decomposes, assert_same_bits, hermitian, problems, replay  # noqa: F401
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import eigh_autotune
from eigh_autotune import eigh, eigh_ex, eigh_many, eigvalsh
from eigh_autotune.dispatch import select
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import BY_NAME

WIDE = [torch.float64, torch.complex128]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def invariants(solve):
    """`solve` as a smooth function of any square matrix: eigenvectors have no fixed sign or phase."""

    def function(x):
        values, vectors = solve(x + x.mH)[:2]
        return values, vectors * vectors[..., :1, :].conj()

    return function


def loss(solve):
    def function(x):
        values, vectors = solve(x + x.mH)[:2]
        return ((vectors * values.sin().unsqueeze(-2)) @ vectors.mH)[..., 0, :].real.sum()

    return function


def value_loss(solve):
    return lambda x: solve(x + x.mH).sin().sum()


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("function", [invariants(eigh), lambda x: eigvalsh(x + x.mH, "U")], ids=["eigh", "eigvalsh"])
def test_finite_differences(device, dtype, function):
    x = hermitian(2, 3, dtype=dtype, device=device).requires_grad_()
    batched = not dtype.is_complex  # That check fails inside torch on `x + x.mH` alone.
    assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=batched)
    assert gradgradcheck(function, x, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [5, 24, 130])
def test_gradients_at_the_sizes_of_each_kernel(device, dtype, n):
    def derivatives(solve, x):
        gradient, curvature = func.jvp(func.grad(loss(solve)), (x,), (x.flip(-1),))
        return gradient, curvature, torch.autograd.grad(loss(solve)(x.requires_grad_()), x)[0]

    # Gaps of about 1, so that the gradient is well conditioned.
    x = (0.1 * hermitian(2, n) + torch.arange(n).diag()).to(device, dtype)
    solver = "tridiagonal" if device.type == "cuda" else None
    actual = derivatives(lambda a: eigh(a, solver=solver), x.clone())
    for ours, exact in zip(actual, derivatives(torch.linalg.eigh, x.cpu().double()), strict=True):
        assert (ours.cpu() - exact).norm() <= 100 * n * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("dtype", WIDE, ids=str)
@pytest.mark.parametrize("uplo", "LU")
def test_derivatives_equal_torchs_without_symmetrising(device, dtype, uplo):
    x = hermitian(2, 5, dtype=dtype, device=device).roll(1, -1)
    x.diagonal(0, -2, -1).copy_(x.real.diagonal(0, -2, -1).clone())

    def derivatives(solve):
        a = x.clone().requires_grad_()
        with forward_ad.dual_level():
            values, vectors = solve(forward_ad.make_dual(a, x.flip(-2)), uplo)[:2]
            total = values.square().sum() + vectors.abs().pow(3).sum()
            return forward_ad.unpack_dual(total).tangent, torch.autograd.grad(total, a)

    expected = derivatives(torch.linalg.eigh)
    for solve in (eigh, eigh_ex, lambda a, uplo: eigh_many([a], uplo)[0]):
        torch.testing.assert_close(derivatives(solve), expected)


TRANSFORMS = {
    "grad": func.grad,
    "jacfwd": func.jacfwd,
    "vmap": lambda f: func.vmap(f, in_dims=0),
    "vmap of grad": lambda f: func.vmap(func.grad(f)),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(x).sum()),
    "forward over reverse": func.hessian,
    "reverse over reverse": lambda f: func.jacrev(func.jacrev(f)),
    "reverse over forward": lambda f: func.jacrev(func.jacfwd(f)),
    "forward over forward": lambda f: func.jacfwd(func.jacfwd(f)),
    "functionalize": func.functionalize,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_torchs(device, name, problems):
    x, transform = hermitian(2, 3, dtype=torch.float64, device=device), TRANSFORMS[name]
    reference = func.hessian if name == "reverse over forward" else transform  # In that order, torch's own is NaN.
    torch.testing.assert_close(transform(loss(eigh))(x), reference(loss(torch.linalg.eigh))(x))
    torch.testing.assert_close(transform(value_loss(eigvalsh))(x), reference(value_loss(torch.linalg.eigvalsh))(x))
    assert len(problems) == 2


def test_vmap_solves_one_batch(device, problems):
    a = hermitian(2, 3, 5, device=device)
    values, vectors, info = func.vmap(func.vmap(eigh_ex, in_dims=2))(a.permute(0, 2, 3, 1))
    assert_decomposes(a, values, vectors)
    assert info.shape == (2, 3) and [problem.batch for problem in problems] == [6]


def test_eigenvalue_gradients_are_finite_at_repeated_eigenvalues(device):
    a = torch.eye(5, device=device, requires_grad=True)
    for values in (eigh(a).eigenvalues, eigvalsh(a)):
        torch.testing.assert_close(torch.autograd.grad(values.sum(), a)[0], a.detach())


def test_a_loss_that_depends_on_the_phase_is_refused(device):
    vectors = eigh(hermitian(5, dtype=torch.complex64, device=device).requires_grad_()).eigenvectors
    with pytest.raises(RuntimeError, match="ill-defined"):
        vectors.imag.sum().backward()


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_results_may_be_changed_in_place_as_torchs(shape):
    for solve in (torch.linalg.eigh, eigh, lambda a: eigh_many([a, a])[1]):
        values, vectors = solve(hermitian(*shape).requires_grad_())
        values.clamp_(min=0), vectors.neg_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            values.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize(
    ("shape", "vectors", "wait"), [((5,), True, True), ((2, 5), False, True), ((2, 2, 5), True, False)]
)
def test_opcheck(device, dtype, shape, vectors, wait):
    # opcheck's loss sums the outputs, which depends on the phases of complex eigenvectors.
    a = hermitian(*shape, dtype=dtype, device=device).requires_grad_(not (dtype.is_complex and vectors))
    report = torch.library.opcheck(torch.ops.eigh_autotune.eigh, (a, False, vectors, wait, "full", None))
    assert set(report.values()) == {"SUCCESS"}


@pytest.fixture(scope="module")
def op_infos():
    # Importing torch's test tools would otherwise freeze its backend flags for the rest of the run.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.opinfo.definitions.linalg import op_db

    return {info.name: info for info in op_db}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, *WIDE], ids=str)
@pytest.mark.parametrize(("name", "ours"), [("linalg.eigh", eigh), ("linalg.eigvalsh", eigvalsh)])
def test_torchs_own_samples(device, dtype, name, ours, op_infos):
    info = op_infos[name]
    samples = list(info.sample_inputs(device, dtype, requires_grad=True))
    assert samples
    for sample in samples:
        a = sample.input
        actual, expected = (solve(a, *sample.args, **sample.kwargs) for solve in (ours, info.op))
        tolerance = 1000 * torch.finfo(dtype).eps
        actual, expected = sample.output_process_fn_grad(actual), sample.output_process_fn_grad(expected)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
        if dtype in WIDE:

            def function(x, sample=sample):
                return sample.output_process_fn_grad(info.gradcheck_wrapper(ours, x, *sample.args, **sample.kwargs))

            assert gradcheck(function, a, check_forward_ad=True, fast_mode=True)
            assert gradgradcheck(function, a, fast_mode=True)


def test_fake_and_meta_tensors_need_no_plan(problems):
    def layouts(a):
        return [(x.shape, x.stride(), x.dtype, x.device) for x in (*eigh_ex(a), *eigh(a), eigvalsh(a))]

    a = hermitian(2, 3, 5, dtype=torch.complex64)
    with FakeTensorMode() as mode:
        fake = layouts(mode.from_tensor(a))
    meta = layouts(a.to("meta"))
    assert problems == []
    assert fake == layouts(a)
    assert [entry[:3] for entry in meta] == [entry[:3] for entry in fake]


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("uplo", "LU")
def test_complex_input_under_a_dispatch_mode_and_in_a_first_compiled_run(device, uplo):
    a = hermitian(3, 5, dtype=torch.complex128, device=device)
    with FlopCounterMode(display=False):
        watched = eigh(a, uplo)
    assert_decomposes(a, *watched)
    assert_same_bits(tuple(watched), tuple(eigh(a, uplo)))
    assert_same_bits(compiled(lambda a: tuple(eigh(a, uplo)))(a), tuple(watched))


SOLVES = {
    "eigh": eigh,
    "eigh_ex": lambda a: eigh_ex(input=a, UPLO="u"),
    "eigh_many": lambda a: eigh_many([a[0], a[1, :3, :3], a])[2],
    "named solver": lambda a: eigh(a, solver="torch"),
}


@pytest.mark.parametrize("name", SOLVES)
def test_compiles_to_one_graph_with_gradients(device, name, problems):
    x = hermitian(2, 5, dtype=torch.float64, device=device).requires_grad_()
    actual, expected = compiled(loss(SOLVES[name]))(x), loss(torch.linalg.eigh)(x)
    torch.testing.assert_close((actual, torch.autograd.grad(actual, x)), (expected, torch.autograd.grad(expected, x)))
    assert problems


@pytest.mark.parametrize("name", ["grad", "jacfwd", "vmap of grad"])
def test_transforms_inside_compile(name, problems):
    x, transform = hermitian(2, 3, dtype=torch.float64), TRANSFORMS[name]
    torch.testing.assert_close(compiled(transform(loss(eigh)))(x), transform(loss(torch.linalg.eigh))(x))
    assert len(problems) == 1


def test_a_configured_solver_reaches_the_dispatcher_through_compile(monkeypatch):
    seen, executor = [], select.executor
    monkeypatch.setattr(select, "executor", lambda *args: seen.append(args[1]) or executor(*args))
    solvers = [eigh_autotune.Torch(chunk=chunk) for chunk in (64, 128, 256)]
    function = compiled(lambda a, solver: eigh(a, solver=solver))
    for solver in solvers:
        function(hermitian(2, 5), solver)
    assert seen == solvers


@pytest.mark.gpu
def test_inductor_trains_through_eigh():
    def function(x):
        values, vectors = eigh(x.mT @ x)
        return (vectors * values.sqrt().unsqueeze(-2)) @ vectors.mT

    x = hermitian(2, 5, dtype=torch.float64, device="cuda").requires_grad_()
    with torch._inductor.config.patch(compile_threads=1):
        actual, expected = torch.compile(function, fullgraph=True)(x), function(x)
        torch.testing.assert_close(actual @ actual, x.mT @ x)
        torch.testing.assert_close(torch.autograd.grad(actual, x, x), torch.autograd.grad(expected, x, x))


def test_every_solver_gives_the_layout_that_tracing_promises(device):
    a = hermitian(3, 24, device=device)
    problem = Problem(a.device, a.dtype, 3, 24)
    for name in [name for name, solver in BY_NAME.items() if solver.default(problem).supports(problem)]:
        for vectors, wait in [(True, True), (True, False), (False, True)]:
            arguments = a, False, vectors, wait, "full", name
            torch.library.opcheck(torch.ops.eigh_autotune.eigh, arguments, test_utils="test_faketensor")


def test_dynamic_shapes_compile_once():
    function = compiled(lambda a: (eigvalsh(a), eigh(a).eigenvectors), dynamic=True)
    function(hermitian(2, 6))
    with torch.compiler.set_stance("fail_on_recompile"):
        a = hermitian(3, 5)
        assert_decomposes(a, *function(a))


def test_out_autocast_and_patch_under_compile(problems):
    def function(a, out):
        with torch.autocast("cpu"):
            return torch.linalg.eigh(a.bfloat16()).eigenvalues, torch.linalg.eigvalsh(a, out=out)

    a, out = hermitian(2, 5), torch.empty(2, 5)
    with eigh_autotune.patch(solver="torch"):
        rounded, _ = compiled(function)(a, out)
    assert len(problems) == 2
    assert_decomposes(a.bfloat16().float(), rounded)
    assert_decomposes(a, out)


def test_export_keeps_the_operator():
    class Model(torch.nn.Module):
        def forward(self, a):
            return tuple(eigh(a))

    program = torch.export.export(Model(), (hermitian(2, 5),))
    assert torch.ops.eigh_autotune.eigh.default in [node.target for node in program.graph.nodes]
    a = hermitian(2, 5, seed=1)
    assert_same_bits(program.module()(a), tuple(eigh(a)))


def test_a_compiled_call_raises_for_a_matrix_that_is_not_finite():
    with pytest.raises(torch.linalg.LinAlgError, match="element 0"):
        compiled(eigh)(torch.full((2, 3, 3), torch.nan))


@pytest.mark.gpu
def test_a_product_then_eigh_under_max_autotune_tunes_and_replays(monkeypatch):
    monkeypatch.setenv("EIGH_AUTOTUNE_MODE", "tune")
    select.reset()

    @torch.compile(mode="max-autotune", fullgraph=True)
    def function(x):
        a = x @ x.mT
        values, vectors = eigh(a)
        return a, 2 * values, vectors, eigh_ex(a).info

    # The CUDA graphs are the subject. A search over Inductor's own product kernels would only take time.
    with torch._inductor.config.patch(max_autotune_gemm_backends="ATEN", compile_threads=1):
        for seed in range(4):
            a, doubled, vectors, info = function(hermitian(7, 24, device="cuda", seed=seed))
            assert_decomposes(a.tril() + a.tril(-1).mT, doubled / 2, vectors)
            assert not info.any()
