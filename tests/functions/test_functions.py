"""The matrix functions, against 60-digit arithmetic, SciPy and finite differences."""

from functools import partial

import mpmath
import numpy as np
import pytest
import scipy.linalg
import torch
from contract import one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import DTYPES, assert_same_bits, hermitian, replay  # noqa: F401
from torch.autograd import gradcheck
from torch.utils.checkpoint import checkpoint

from eigh_autotune import matrix_clamp, matrix_exp, matrix_function, matrix_log, matrix_power, matrix_sqrt
from eigh_autotune.accuracy import widen
from eigh_autotune.functions import scalars

# Ours, and the scalar function in mpmath's terms.
FUNCTIONS = {
    "sqrt": (matrix_sqrt, mpmath.sqrt),
    "log": (matrix_log, mpmath.log),
    "exp": (matrix_exp, mpmath.exp),
    "inverse root": (partial(matrix_power, p=-0.25), lambda x: x**-0.25),
    "cube": (partial(matrix_power, p=3), lambda x: x**3),
    "clamp": (partial(matrix_clamp, min=0.7, max=2.5), lambda x: min(max(x, mpmath.mpf(0.7)), 2.5)),
    "tanh": (partial(matrix_function, f=torch.tanh), mpmath.tanh),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def planted(values, dtype=torch.float64, seed=0):
    q = torch.linalg.eigh(hermitian(len(values), dtype=torch.promote_types(dtype, torch.float64), seed=seed))[1]
    a = (q * torch.tensor(values, dtype=torch.float64)) @ q.mH
    return ((a + a.mH) / 2).to(dtype)


def exact(f, a, direction):
    """f(A), and its derivative along a Hermitian direction by a central difference."""

    def at(step):
        w, q = mpmath.eighe(mpmath.matrix(widen(a).tolist()) + step * mpmath.matrix(widen(direction).tolist()))
        return q * mpmath.diag([f(x) for x in w]) * q.H

    with mpmath.workdps(60):
        step = mpmath.mpf(10) ** -25 * float(a.detach().abs().max())
        both = at(0), (at(step) - at(-step)) / (2 * step)
        return [
            torch.tensor([[complex(x) for x in row] for row in each.tolist()], dtype=torch.cdouble) for each in both
        ]


def assert_exact(ours, f, a, device, within=40):
    direction = hermitian(len(a), dtype=a.dtype, seed=9)
    leaf = a.to(device).requires_grad_()
    result = ours(leaf)
    assert torch.equal(result, result.mH)
    (gradient,) = torch.autograd.grad(result, leaf, direction.to(device))  # The derivative is its own adjoint.
    tangent = torch.func.jvp(ours, (leaf.detach(),), (direction.to(device),))[1]
    value, derivative = exact(f, a, direction)
    for actual, expected in (result, value), (gradient, derivative), (tangent, derivative):
        assert actual.dtype == a.dtype
        assert (actual.cpu() - expected).abs().max() <= within * torch.finfo(a.dtype).eps * expected.abs().max()


@every_function
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_derivatives_at_ties_and_at_every_gap(device, name, dtype):
    eps = torch.finfo(dtype).eps
    within = 4 * eps ** (-1 / 3) if name == "tanh" else 40  # An unknown f loses a third of the digits at some gap.
    assert_exact(*FUNCTIONS[name], torch.eye(3, dtype=dtype), device)
    for gap in 0, eps, eps ** (2 / 3), eps ** (1 / 3), 1:
        assert_exact(*FUNCTIONS[name], planted([0.5, 1, 1 + gap, 3], dtype), device, within)


@pytest.mark.parametrize("name", ["sqrt", "log", "inverse root"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e28), (torch.float64, 1e240)])
def test_extreme_scales(device, name, dtype, scale):
    for factor in scale, 1 / scale:
        assert_exact(*FUNCTIONS[name], factor * planted([1, 1, 2], dtype), device)


@pytest.mark.parametrize("name", ["sqrt", "log", "inverse root"])
def test_a_floor_makes_rank_deficient_input_ordinary(device, name):
    ours, f = FUNCTIONS[name]
    assert_exact(partial(ours, floor=0.125), lambda x: f(max(x, mpmath.mpf(0.125))), planted([0, 0, 0, 1, 2]), device)


@pytest.mark.parametrize("p", [-2, -1, 1, 2, 3])
def test_whole_powers_of_indefinite_matrices(p):
    assert_exact(partial(matrix_power, p=p), lambda x: x**p, planted([-2, -1, -1, 1, 3]), "cpu")


def test_the_zeroth_power_is_constant():
    a = planted([-1, 0, 2]).requires_grad_()
    torch.testing.assert_close(matrix_power(a, 0), torch.eye(3, dtype=a.dtype))
    assert not torch.autograd.grad(matrix_power(a, 0).sum(), a)[0].any()


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.floats(-12, 12), st.floats(-17, 9), st.sampled_from([-2.5, -0.25, 0.01, 0.5, 1.5, 4.0]))
def test_divided_differences_are_right_entry_by_entry(place, gap, p):
    w = torch.tensor([10**place, 10**place * (1 + 10**gap)], dtype=torch.float64)
    with mpmath.workdps(60):
        x, y = map(mpmath.mpf, w.tolist())
        y += x * mpmath.mpf(10) ** -30 * (x == y)
        for actual, f in (scalars.LOG, mpmath.log), (scalars.power(p), lambda z: z**p):
            assert actual.differences(w)[0, 1].item() == pytest.approx(float((f(y) - f(x)) / (y - x)), rel=1e-13, abs=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("uplo", "LU")
def test_larger_batches_agree_with_scipy_and_read_one_triangle(device, dtype, uplo):
    a = torch.stack([planted(torch.linspace(0.2, 3, 70).tolist(), dtype, seed) for seed in range(2)])
    for ours, theirs in (matrix_sqrt, scipy.linalg.sqrtm), (matrix_exp, scipy.linalg.expm):
        expected = torch.stack([torch.from_numpy(theirs(each.numpy())) for each in widen(a)])
        error = ours(one_triangle(a, uplo == "U").to(device), uplo).cpu() - expected
        assert error.abs().max() <= 60 * torch.finfo(dtype).eps * expected.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("n", [6, 40, 128])
def test_errors_are_within_five_times_those_of_the_formula_on_lapack(device, dtype, n):
    def formula(a, f, slope):
        """With divided differences in double precision."""
        w, q = torch.linalg.eigh(a)
        x, y = w.double()[:, :, None], w.double()[:, None, :]
        differences = ((f(x) - f(y)) / (x - y)).where(x != y, slope(x)).to(w.dtype)
        return (q * f(w)[:, None]) @ q.mH, q @ (differences * (q.mH @ direction.to(a) @ q)) @ q.mH

    a = torch.stack([planted(torch.logspace(-4, 0, n).tolist(), dtype, seed) for seed in range(8)])
    direction = hermitian(8, n, dtype=dtype, seed=9)
    for ours, *scalar in (matrix_log, torch.log, torch.reciprocal), (matrix_sqrt, torch.sqrt, lambda x: 0.5 / x.sqrt()):
        leaf = a.to(device, copy=True).requires_grad_()
        result = ours(leaf)
        actual = result.detach(), *torch.autograd.grad(result, leaf, direction.to(device))
        for mine, lapack, truth in zip(actual, formula(a, *scalar), formula(widen(a), *scalar), strict=True):
            assert (mine.cpu() - truth).norm() <= 5 * (lapack - truth).norm()


def test_few_samples_in_many_channels_have_a_finite_gradient(device):
    samples = hermitian(64, 32, device=device)[:, :, :12].requires_grad_()
    result = matrix_log(samples @ samples.mT / 12 + 0.01 * torch.eye(32, device=device))
    # The trace of the logarithm is log det.
    expected = torch.autograd.grad(
        torch.logdet(widen(samples) @ widen(samples).mT / 12 + 0.01 * torch.eye(32, device=device)).sum(), samples
    )
    torch.testing.assert_close(
        torch.autograd.grad(result.diagonal(0, 1, 2).sum(), samples), expected, rtol=0, atol=2e-3
    )


@every_function
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_finite_differences_in_both_modes_and_batched(name, dtype):
    a = torch.stack([planted([0.5, 1, 1], dtype), planted([1, 2, 3], dtype)]).requires_grad_()
    checks = dict(check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    checks["check_batched_forward_grad"] = not dtype.is_complex  # torch cannot batch the tangent of `mH` that way.
    assert gradcheck(lambda x: FUNCTIONS[name][0]((x + x.mH) / 2), a, **checks)


def test_the_parameters_of_f_get_gradients():
    a, scale = planted([1, 1, 2]).requires_grad_(), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    ours = matrix_function(a, lambda w: (scale * w).exp_())
    weight = hermitian(3, dtype=torch.float64)
    expected = torch.autograd.grad(torch.linalg.matrix_exp(scale * a), (a, scale), weight)
    torch.testing.assert_close(torch.autograd.grad(ours, (a, scale), weight), expected)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_same_bits(matrix_function(a, lambda w: (scale * w).exp_()), ours.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "f",
    [
        lambda w: w.softmax(-1),
        lambda w: w / w.sum(-1, keepdim=True),
        lambda w: w.clamp(min=1e-4 * w.amax(-1, keepdim=True)).rsqrt(),
    ],
    ids=["softmax", "share", "relative floor"],
)
def test_an_f_that_mixes_eigenvalues_gives_values_and_no_wrong_gradient(f, dtype):
    a, call = planted([0, 1, 2], dtype), partial(matrix_function, f=f)
    w, q = torch.linalg.eigh(a)
    torch.testing.assert_close(call(a), (q * f(w)) @ q.mT)
    torch.compiler.reset()
    for route in call, torch.func.jacfwd(call), torch.compile(lambda x: call(x), fullgraph=True, backend="aot_eager"):
        with pytest.raises(torch.linalg.LinAlgError, match="f mixes eigenvalues"):
            route(a.requires_grad_()).sum().backward()


def test_an_f_may_differ_by_position_or_take_a_detached_statistic():
    def f(w):
        return w.clamp(min=0.2 * w.detach().amax(-1, keepdim=True)).sqrt() * torch.tensor([1, 0, 2])

    a, weight = planted([0.1, 1, 2]).requires_grad_(), hermitian(3, dtype=torch.float64)
    w, q = torch.linalg.eigh(a)
    expected = torch.autograd.grad((q * f(w)) @ q.mT, a, weight)
    torch.testing.assert_close(torch.autograd.grad(matrix_function(a, f), a, weight), expected)


def test_f_need_not_be_differentiable_for_values_alone():
    a = planted([1, 2, 3])
    result = matrix_function(a, lambda w: torch.from_numpy(np.log(w.numpy())))
    torch.testing.assert_close(result, torch.from_numpy(scipy.linalg.logm(a.numpy())))


@every_function
@pytest.mark.parametrize("n", [0, 3])
def test_checkpointing_gives_the_same_gradient(name, n):
    a, ours = planted([1, 1, 2])[:n, :n].requires_grad_(), FUNCTIONS[name][0]
    results = ours(a), checkpoint(ours, a, use_reentrant=False)
    assert_same_bits(*(torch.autograd.grad(each.sin().sum(), a)[0] for each in results))


def test_a_flat_f_still_turns_with_the_vectors():
    a = planted([-2, -1, 1]).requires_grad_()
    assert gradcheck(lambda x: matrix_function(x + x.mT, lambda w: w > 0), a)


@every_function
def test_a_meta_tensor_gives_the_shape(name):
    result = FUNCTIONS[name][0](torch.empty(2, 3, 3, device="meta"))
    assert result.is_meta and result.shape == (2, 3, 3)


@pytest.mark.parametrize("a", [None, np.eye(2), {"a": torch.eye(2)}], ids=["None", "array", "dict"])
def test_what_is_no_tensor_or_list_is_named(a):
    with pytest.raises(TypeError, match=f"tensor or a list of tensors, not {type(a).__name__}"):
        matrix_log(a)


@pytest.mark.parametrize("name", ["log", "inverse root", "clamp", "tanh"])
def test_vmap_and_one_compiled_graph(device, name):
    def with_gradient(function):
        result = function(a)
        return result, torch.autograd.grad(result.sin().sum(), a)

    ours = FUNCTIONS[name][0]
    a = torch.stack([planted([0.5, 1, 1]), planted([1, 2, 3])]).to(device).requires_grad_()
    torch.compiler.reset()
    for other in torch.vmap(ours), torch.compile(lambda x: ours(x), fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(with_gradient(other), with_gradient(ours))
    each = torch.vmap(torch.func.grad(lambda x: ours(x).sin().sum()))(a)
    torch.testing.assert_close(each, with_gradient(ours)[1][0])


def test_a_second_derivative_raises_by_every_route():
    def loss(x):
        return matrix_log(x).sum()

    a, func = planted([1, 2, 3]), torch.func
    for outer in func.jacrev, func.jacfwd:
        for inner in func.jacrev, func.jacfwd:
            with pytest.raises(NotImplementedError, match="first derivatives only"):
                outer(inner(loss))(a)
    (gradient,) = torch.autograd.grad(loss(a.requires_grad_()), a, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        (gradient.sum() + a.sum()).backward()


def test_a_list_is_a_loop(device):
    tensors = [planted([1.0] * (n - 1) + [2.0], seed=n).to(device).requires_grad_() for n in (3, 20, 25, 3, 3)]
    tensors = [a * (1 + i) for i, a in enumerate(tensors)]
    results = [matrix_power(tensors, -0.5), [matrix_power(a, -0.5) for a in tensors]]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(sum(x.sin().sum() for x in each), tensors) for each in results))
    assert matrix_log([]) == [] and matrix_sqrt(torch.empty(2, 0, 0)).shape == (2, 0, 0)


def test_f_sees_the_tensors_of_a_list_apart():
    a = planted([1, 2, 4])
    torch.testing.assert_close(matrix_function([a, 2 * a, 3 * a], lambda w: w / w.max()), [a / 4] * 3)


def test_the_results_of_a_list_stand_alone():
    tensors = [planted([1.0, 2, 3 + i]).requires_grad_(i < 3) for i in range(6)]
    results, weight = matrix_log(tensors), torch.ones((), dtype=torch.double, requires_grad=True)
    assert [each.requires_grad for each in results] == [True] * 3 + [False] * 3
    loss = (results[1] * results[4] * weight).sum()
    results[0].zero_(), results[3].zero_()
    expected = (matrix_log(tensors[1]) * matrix_log(tensors[4])).sum()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected.detach())


def test_a_value_that_is_negative_by_rounding_counts_as_zero(device):
    a = hermitian(50, 12, device=device)[:, :, :3]
    root = matrix_sqrt(a @ a.mT)
    torch.testing.assert_close(root @ root, a @ a.mT, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "value", "cause"),
    [
        (matrix_sqrt, -1e-3, "negative eigenvalue.*floor="),
        (matrix_log, 0, "not positive definite.*floor="),
        (partial(matrix_power, p=-0.5), -1, "not positive definite.*floor="),
        (partial(matrix_power, p=-1), 0, "singular.*floor="),
        (partial(matrix_function, f=torch.sqrt), -1, "domain of f"),
        (matrix_exp, torch.nan, "NaN or Inf"),
    ],
)
def test_a_matrix_outside_the_domain_is_named(device, function, value, cause):
    a, larger = (torch.eye(n, device=device).repeat(4, 1, 1) for n in (3, 40))
    a[2, 1, 1] = larger[2, 1, 1] = value
    with pytest.raises(torch.linalg.LinAlgError, match=f"Batch element 2.*{cause}"):
        function(larger)  # Its check waits until the result is queued.
    torch.compiler.reset()
    for route in function, torch.vmap(function), torch.compile(lambda x: function(x), fullgraph=True, backend="eager"):
        with pytest.raises(torch.linalg.LinAlgError, match=f"Batch element 2.*{cause}"):
            route(a)
    with pytest.raises(torch.linalg.LinAlgError, match=r"tensors\[2\]"):
        function(list(a))


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (partial(matrix_log, floor=0), "floor"),
        (partial(matrix_log, floor=1e-60), "floor"),
        (partial(matrix_sqrt, floor=-1), "floor"),
        (partial(matrix_power, p=float("nan")), "p must"),
        (partial(matrix_power, p=torch.tensor(2.0)), "p must"),
        (matrix_clamp, "min, max or both"),
        (partial(matrix_clamp, min=2, max=1), "exceed"),
        (partial(matrix_function, f=torch.sum), "shape"),
        (partial(matrix_exp, accuracy="best"), "accuracy"),
    ],
)
def test_a_bad_argument_is_named(call, name):
    with pytest.raises(ValueError, match=name):
        call(torch.eye(2))


def test_the_operator_that_raises():
    torch.library.opcheck(torch.ops.eigh_autotune.require, (torch.ones(2, 3), torch.ones(2, dtype=torch.bool), "{}"))
