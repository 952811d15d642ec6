"""The kernels around a solve, through the public functions: on a card, and in Triton's interpreter.

The references are SciPy, and torch's own functions in double precision.
"""

import logging
from functools import partial
from operator import call
from unittest import mock

import interpreter
import pytest
import scipy.linalg
import torch
from contract import one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import assert_same_bits, hermitian, replay  # noqa: F401

from eigh_autotune import eigh, eigh_ex, matrix_exp, matrix_log, matrix_power
from eigh_autotune.accuracy import widen
from eigh_autotune.dispatch import select
from eigh_autotune.foundation import log
from eigh_autotune.foundation.failures import Failure, KernelError
from eigh_autotune.functions.scalars import power
from eigh_autotune.kernels.runtime import cards
from eigh_autotune.routines import launching
from eigh_autotune.routines.derivatives import eigh_adjoint, function_derivative
from eigh_autotune.routines.products import Assembly, Product, assembly, matmul

pytest.importorskip("triton")

EPS = torch.finfo(torch.float32).eps
SIZES = [1, 3, 11, 32, 47, 70, 129]  # Each width of tile, several tiles, and a last tile of one row.


@pytest.fixture(scope="module")
def interpreted():
    with interpreter.interpreted_routines() as there:
        yield there


def _reraise(_, error):
    raise AssertionError(str(error))


def unaided(check, device, *arguments):
    """Runs a check, in which torch must take over from no kernel."""
    select.reset()
    with mock.patch.object(launching.fallback, "warn", side_effect=_reraise):
        check(torch.device(device), *arguments)
    assert select.state.current.routines and all(select.state.current.routines.values())


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """How to call a function where the kernels run, and the device that it is to use."""
    return (call, "cuda:0") if request.param == "cuda" else (request.getfixturevalue("interpreted"), "cpu")


@pytest.fixture
def run(place):
    return lambda check, *arguments: place[0](unaided, check, place[1], *arguments)


def gaussian(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def with_values(values, *batch):
    q = torch.linalg.eigh(hermitian(*batch, len(values), dtype=torch.double, seed=5))[1]
    a = (q * values) @ q.mT
    return ((a + a.mT) / 2).float()


def distance(actual, exact):
    return float((actual.detach().cpu() - exact).norm() / exact.norm())


def check_product(device, a, b):
    """Entry by entry, as in plain fp32 sums."""
    error = (matmul(a.to(device), b.to(device)).cpu() - widen(a) @ widen(b)).abs()
    assert (error <= 8 * EPS * (widen(a).abs() @ widen(b).abs())).all()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (gaussian(37, 3, 5), gaussian(37, 4, 5).mT),
        (gaussian(2, 1, 20, 5), gaussian(3, 5, 30)),
        (gaussian(3, 45, 70).mT, gaussian(45, 2)),
        (gaussian(2, 128, 80), gaussian(2, 80, 256)),
        (gaussian(2, 40, 33)[:, ::2, 1:], gaussian(1).expand(2, 32, 17)),
        (gaussian(2 * 16 * 16 + 1)[1:].view(2, 16, 16), gaussian(2, 16, 16, dtype=torch.cfloat).conj().imag),
        (gaussian(2, 9, 20, dtype=torch.cfloat).mH, gaussian(2, 7, 9, dtype=torch.cfloat).mH),
        (gaussian(2, 24, 25) * torch.logspace(-30, 30, 25), gaussian(2, 25, 24) * torch.logspace(25, -25, 25)[:, None]),
    ],
    ids=["tiny", "broadcast", "shared", "wide", "strided", "lazy", "complex", "scales"],
)
def test_a_product_has_fp32s_grade_in_any_layout(run, a, b):
    run(check_product, a, b)


def check_views_made_on_the_device(device):
    room = gaussian(2 * 32 * 32 + 1).to(device)
    a = room[1:].view(2, 32, 32)
    for b in a.mT, a[:1, :1].expand(2, 32, 32), torch._neg_view(a), torch._efficientzerotensor(a.shape, device=device):
        assert_same_bits(matmul(a, b), matmul(a.clone(), b.clone().resolve_neg()))


def test_views_that_are_not_aligned_or_not_stored(run):
    run(check_views_made_on_the_device)


def check_function(device, n):
    """Half of the eigenvalues tie. A large matrix's errors are mostly the solve's, and are held to 5 times LAPACK's."""
    a, direction = with_values(torch.linspace(-1, 2, n, dtype=torch.double).clamp(min=0.5), 2), gaussian(2, n, n)
    exact = widen(a).requires_grad_()
    expected = torch.linalg.matrix_exp(exact)
    (gradient,) = torch.autograd.grad(expected, exact, widen(direction))

    def errors(device):
        leaf = a.to(device, copy=True).requires_grad_()
        result = matrix_exp(leaf)
        (ours,) = torch.autograd.grad(result, leaf, direction.to(device))
        assert torch.equal(result, result.mT) and torch.equal(ours, ours.mT)
        return distance(result, expected.detach()), distance(ours, (gradient + gradient.mT) / 2)

    limits = [5 * error for error in errors("cpu")] if n > SIZES[-1] else [30 * EPS] * 2
    assert all(error < limit for error, limit in zip(errors(device), limits, strict=True))


def check_eigh_gradient(device, n):
    def gradient(solve, a):
        w, q = solve(a.requires_grad_())
        return torch.autograd.grad((q * q * weights.to(q)).sum() + (w * weights[0, 0].to(w)).sum(), a)[0]

    a, weights = 0.1 * hermitian(2, n) + torch.arange(n).diag(), gaussian(2, n, n)
    exact = gradient(torch.linalg.eigh, widen(a))
    lapack = distance(gradient(torch.linalg.eigh, a.clone()), exact)
    assert distance(gradient(eigh, a.to(device)), exact) <= 5 * max(lapack, EPS)


def check_generalized(device, n):
    """With condition up to 1e5, one B has leading blocks that are as nearly singular as the whole."""
    x = torch.linspace(0, 1, n, dtype=torch.double)[:, None]
    smooth = ((-4 * (x - x.T) ** 2).exp() + 6e-6 * n * torch.eye(n)).float()
    a, b = hermitian(3, 2, n), torch.stack([smooth, with_values(torch.logspace(0, -5, n, dtype=torch.double))])

    def errors(w, x):
        w, x, norm = widen(w.cpu()), widen(x.cpu()), torch.linalg.matrix_norm
        residual = norm(widen(a) @ x - widen(b) @ x * w[..., None, :]) / (norm(widen(a)) * norm(x))
        return torch.stack([residual, norm(x.mT @ widen(b) @ x - torch.eye(n))]).amax((1, 2))

    pairs = [[scipy.linalg.eigh(each.numpy(), b[j].numpy()) for j, each in enumerate(row)] for row in a]
    theirs = errors(
        *(torch.stack([torch.stack([torch.from_numpy(p[k]) for p in row]) for row in pairs]) for k in (0, 1))
    )
    upper = n % 2 == 1
    w, x = eigh(one_triangle(a, upper).to(device), "LU"[upper], B=one_triangle(b, upper).to(device).mT.contiguous().mT)
    assert (errors(w, x) <= 5 * theirs.clamp(min=EPS)).all()


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("check", [check_function, check_eigh_gradient, check_generalized])
def test_results_at_the_sizes_of_each_kernel(run, check, n):
    run(check, n)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [16, 64, 256, 500])
@pytest.mark.parametrize("check", [check_function, check_eigh_gradient, check_generalized])
def test_more_sizes_on_a_card(check, n):
    unaided(check, "cuda:0", n)


def check_refusals(device, n):
    a, b = hermitian(5, n).to(device), torch.eye(n, device=device).repeat(5, 1, 1)
    b[1, 0, 0], b[2, -1, -1], b[3, -1, 0] = 0, torch.inf, torch.nan
    w, x, info = eigh_ex(a, B=b)
    assert info.tolist() == [0, 3, 3, 3, 0] and w[1:4].isnan().all() and x[1:4].isnan().all()
    torch.testing.assert_close(w[::4].cpu(), torch.linalg.eigvalsh(a[::4].cpu()), rtol=0, atol=1e-4)
    with pytest.raises(torch.linalg.LinAlgError, match=r"element 1.*B is not positive definite"):
        eigh(a, B=b)


@pytest.mark.parametrize("n", [3, 70])
def test_a_b_that_is_not_positive_definite_spoils_no_other(run, n):
    run(check_refusals, n)


def check_decoupled_rows(device):
    """A dead feature's floor gives a root of 1e15, which must not drown the rest."""
    live = with_values(torch.linspace(1, 2, 20, dtype=torch.double))
    root = matrix_power(torch.block_diag(live, torch.zeros(4, 4)).to(device), -0.5, floor=1e-30)
    assert distance(root[:20, :20] @ root[:20, :20], widen(live).inverse()) < 40 * EPS


def test_huge_values_of_decoupled_rows_cost_the_others_nothing(run):
    run(check_decoupled_rows)


def check_blocks(device, n, scales, p):
    """Each diagonal block of A^p, and of its gradient, against its own size. The first block ends inside a tile."""
    sizes = 40, n - 40
    q = torch.block_diag(*(torch.linalg.eigh(hermitian(size))[1] for size in sizes))
    w = torch.cat([scale * torch.linspace(1, 2, size) for scale, size in zip(scales, sizes, strict=True)])
    x, lines = gaussian(n, n), (widen(w) ** p, p * widen(w) ** (p - 1), widen(w) ** p)
    separate = torch.block_diag(x[:40, :40], x[40:, 40:]) * w.sqrt()[:, None] * w.sqrt()
    for routine, arguments, option in (
        (assembly, (q, w**p), 0),
        (function_derivative, (q, x, w, *lines), power(p).is_mild),
        (function_derivative, (q, separate, w, *lines), power(p).is_mild),
    ):
        ours = routine(*(each.to(device) for each in arguments), option=int(option))
        exact = routine.in_torch(torch.matmul, 0, *map(widen, arguments))
        for block in slice(40), slice(40, None):
            assert distance(ours[block, block], exact[block, block]) < 30 * EPS


@pytest.mark.parametrize("n", [100, 150])
@pytest.mark.parametrize(("scales", "p"), [((1e-6, 1e6), 0.5), ((1, 1e12), -1), ((1e-36, 1e34), 1)])
def test_blocks_of_any_scale_keep_their_own_accuracy(run, n, scales, p):
    run(check_blocks, n, scales, p)


def check_special_values(device, n):
    q, w = torch.linalg.eigh(hermitian(n))[1].to(device), torch.arange(1.0, n + 1, device=device)
    f, x = torch.zeros(3, n, device=device), torch.zeros(3, n, n, device=device)
    f[0, -1] = x[0, -1, 0] = torch.nan
    f[1, -1] = x[1, -1, 0] = torch.inf
    for result in assembly(q, f), eigh_adjoint(q, x, w, torch.zeros_like(w)):
        assert not result[:2].isfinite().any() and not result[2].any()


@pytest.mark.parametrize("n", [100, 200])
def test_nan_and_inf_reach_the_result_and_zeros_give_zeros(run, n):
    run(check_special_values, n)


def check_transforms(device):
    def loss(solve, x):
        w, q = solve(x + x.mT)
        return ((q * w.sin()) @ q.mT)[0].sum()

    x = 0.2 * gaussian(2, 3, 3) + torch.arange(1.0, 4).diag()
    for transform in torch.func.hessian, lambda f: torch.func.jacrev(torch.func.jacrev(f)):
        exact = torch.vmap(transform(partial(loss, torch.linalg.eigh)))(widen(x))
        assert distance(torch.vmap(transform(partial(loss, eigh)))(x.to(device)), exact) < 200 * EPS

    def function(a):
        return matrix_log(a @ a.mT).sin().sum() + eigh(a + a.mT, B=a @ a.mT).eigenvalues.sin().sum()

    leaf, exact = x.to(device).requires_grad_(), widen(x).requires_grad_()
    (expected,) = torch.autograd.grad(function(exact), exact)
    torch.compiler.reset()
    for route in torch.compile(function, fullgraph=True, backend="aot_eager"), lambda a: torch.vmap(function)(a).sum():
        assert distance(torch.autograd.grad(route(leaf), leaf)[0], expected) < 200 * EPS


def test_higher_orders_vmap_and_compiled_graphs(run):
    run(check_transforms)


def check_settings(device):
    def results():
        leaf = a.clone().requires_grad_()
        parts = matrix_log(leaf), eigh(leaf).eigenvectors, eigh(a.flip(0), B=leaf).eigenvectors
        return parts, torch.autograd.grad(parts, leaf, [a] * 3)

    a = with_values(torch.linspace(1, 2, 20, dtype=torch.double), 2).to(device)
    expected = results()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            assert_same_bits(results(), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tf32_and_autocast_change_no_bit(run):
    run(check_settings)


def check_sabotage(device, how):
    def add_launches(self, schedule, work, q, f, out):
        if how == "uncompilable":
            raise KernelError.of(Failure.COMPILING, "sabotaged")
        original(self, schedule, work, q.T, f, out)

    select.reset()
    original, a = Assembly.add_launches, hermitian(2, 5)
    with mock.patch.object(Assembly, "add_launches", add_launches), mock.patch.object(log.logger, "log") as logged:
        for batch in a, a[:1], a:
            assert distance(matrix_exp(batch.to(device)), torch.linalg.matrix_exp(widen(batch))) < 50 * EPS
    assert [each.args[0] for each in logged.call_args_list].count(logging.WARNING) == 1


@pytest.mark.parametrize("how", ["wrong", "uncompilable"])
def test_torch_takes_over_from_bad_kernels_with_one_warning(place, how):
    place[0](check_sabotage, place[1], how)


@pytest.mark.gpu
def test_a_graph_captures_a_generalized_problem():
    a, b = hermitian(4, 70, device="cuda"), with_values(torch.linspace(1, 2, 70, dtype=torch.double), 4).cuda()
    expected, graph = eigh_ex(a, B=b), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = eigh_ex(a, B=b)
    graph.replay()
    assert_same_bits(captured, expected)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 70) | st.integers(1, 700), min_size=3, max_size=3), st.integers(1, 3000), st.booleans())
def test_a_trial_runs_the_callers_kernels(sizes, batch, by_columns):
    from eigh_autotune.kernels.runtime.compiler import variants_of

    m, k, n = sizes
    a = torch.empty(batch, k, m, device="meta").mT if by_columns else torch.empty(batch, m, k, device="meta")
    work = launching.work_of(matmul, [a, torch.empty(k, n, device="meta")], 0)[1]
    real, trial = (matmul.schedule(each, cards.hardware(90, 132)) for each in (work, matmul.trial(work, a.device)[0]))
    assert variants_of(real) == variants_of(trial)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_operator(device, dtype):
    factors = [gaussian(*shape, dtype=dtype).to(device).requires_grad_() for shape in ((2, 1, 3, 4), (5, 4, 2))]
    torch.library.opcheck(torch.ops.eigh_autotune.routine, (Product.name, factors, 0))


def test_a_cpu_keeps_the_grade_under_a_lower_setting():
    a, b = gaussian(3, 64, 256), gaussian(3, 256, 64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            check_product("cpu", a, b)
    finally:
        torch.set_float32_matmul_precision("highest")
