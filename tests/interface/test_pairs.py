"""`B=` and `subset=`, against SciPy and finite differences."""

import pytest
import scipy.linalg
import torch
from contract import one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import DTYPES, assert_same_bits, hermitian, replay  # noqa: F401
from torch.autograd import gradcheck

from eigh_autotune import eigh, eigh_ex, eigvalsh
from eigh_autotune.accuracy import widen


def with_values(values, *batch, dtype=torch.float64, seed=1):
    q = torch.linalg.eigh(hermitian(*batch, len(values), dtype=torch.promote_types(dtype, torch.double), seed=seed))[1]
    a = (q * torch.as_tensor(values)) @ q.mH
    return ((a + a.mH) / 2).to(dtype)


def errors(a, b, w, x, by_vector):
    """The worst residual, of each pair or as LAPACK's tests scale it, and the worst loss of B-orthogonality."""
    a, b, w, x = (widen(each.cpu()) for each in (a, b, w, x))
    norm, residual = torch.linalg.matrix_norm, a @ x - b @ x * w[:, None, :]
    if by_vector:
        ratios = residual.norm(dim=1) / ((norm(a)[:, None] + w.abs() * norm(b)[:, None]) * x.norm(dim=1))
    else:
        ratios = norm(residual) / (norm(a) * norm(x))
    return torch.stack([ratios.max(), (x.mH @ b @ x - torch.eye(w.shape[1])).abs().max()])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "uplo"), [(6, "U"), (80, "L")])
@pytest.mark.parametrize("kind", ["mild", "rotated", "kernel"])
def test_generalized_problems_are_within_five_times_scipys_errors(device, dtype, n, uplo, kind):
    hardest = kind != "mild"
    decades = (5 if dtype.to_real() == torch.float32 else 12) if hardest else 1
    a, b = hermitian(8, n, dtype=dtype), with_values(torch.logspace(0, -decades, n, dtype=torch.double), 8, dtype=dtype)
    if kind == "kernel":  # Its leading blocks are as nearly singular as the whole.
        x = torch.rand(8, n, 1, dtype=torch.double, generator=torch.Generator().manual_seed(0)).sort(1).values
        b = ((-4 * (x - x.mT) ** 2).exp() + 0.6 * n * 10.0**-decades * torch.eye(n)).to(dtype)
    pairs = [scipy.linalg.eigh(x.numpy(), y.numpy()) for x, y in zip(a, b, strict=True)]
    theirs = errors(a, b, *(torch.stack([torch.from_numpy(pair[i]) for pair in pairs]) for i in (0, 1)), not hardest)
    given_a, given_b = (one_triangle(each, uplo == "U").to(device) for each in (a, b))
    w, x = eigh(given_a, uplo, B=given_b)
    assert (errors(a, b, w, x, not hardest) <= 5 * theirs).all()
    assert x.mT.is_contiguous() and (w.diff() >= 0).all()
    scale = w.abs().max().item()
    torch.testing.assert_close(
        eigvalsh(given_a, uplo, B=given_b), w, rtol=0, atol=2 * n * torch.finfo(dtype).eps * scale
    )


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.none() | st.integers(-7, 7), st.none() | st.integers(-7, 7))
def test_a_subset_is_a_slice_of_the_whole(start, stop):
    a, subset = hermitian(2, 3, 5), slice(start, stop)
    for options in {}, {"B": with_values([1.0, 2, 3, 4, 5], 3, dtype=a.dtype)}:
        w, x = eigh(a, **options)
        assert_same_bits(eigh(a, subset=subset, **options), (w[..., subset], x[..., subset]))
        assert_same_bits(
            eigh_ex(a, subset=subset, **options), (w[..., subset], x[..., subset], torch.zeros(2, 3).int())
        )
        assert_same_bits(eigvalsh(a, subset=subset, **options), eigvalsh(a, **options)[..., subset])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("subset", [None, slice(1, 3), slice(2, 2)])
@pytest.mark.parametrize("b_batch", [None, (), (3, 1)])
def test_finite_differences_in_both_modes(dtype, subset, b_batch):
    def outputs(a, b=None):
        options = {"subset": subset or slice(None), "B": None if b is None else (b + b.mH) / 2}
        w, x = eigh((a + a.mH) / 2, **options)
        return w, x[..., :1, :].conj() * x, eigvalsh((a + a.mH) / 2, **options)

    inputs = [hermitian(2, 4, dtype=dtype)]
    inputs += [] if b_batch is None else [with_values([1.0, 2, 3, 4], *b_batch, dtype=dtype)]
    checks = dict(check_forward_ad=True, check_batched_grad=subset != slice(2, 2), fast_mode=True)
    assert gradcheck(outputs, [each.requires_grad_() for each in inputs], **checks)


def test_a_simple_value_over_a_triple_one(device):
    def largest(a):
        w, x = eigh((a + a.mT) / 2, subset=slice(-1, None))
        return w * x * x.mT

    for a in torch.tensor([1.0, 1, 1, 2]).double().diag(), with_values([1.0, 1, 1, 2]):
        assert gradcheck(largest, a.to(device).requires_grad_(), check_forward_ad=True)


def test_normals_of_a_flat_regular_grid(device):
    def normals(points):
        centred = points - points.mean(0)
        normal = eigh(centred.mT @ centred, subset=slice(1)).eigenvectors
        return normal * normal[2]

    grid = torch.cartesian_prod(*[torch.arange(3.0)] * 2, torch.zeros(1)).double()
    assert gradcheck(normals, grid.to(device).requires_grad_())


def test_values_alone_have_a_gradient_at_ties():
    a, b = (torch.eye(3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for values in eigvalsh(2 * a, B=b), eigh(2 * a, B=b).eigenvalues:
        assert_same_bits(torch.autograd.grad(values.sum(), (a, b)), (2 * a.detach(), -2 * b.detach()))


def test_vmap_and_one_compiled_graph(device):
    def function(a, b):
        w, x = eigh(a, B=b, subset=slice(-2, None))
        return w[..., None, :] * x.square() + eigvalsh(a, B=b, subset=slice(2))[..., None, :]

    def with_gradients(run):
        result = run(a, b)
        return result, torch.autograd.grad(result.sin().sum(), (a, b))

    a = hermitian(3, 4, dtype=torch.float64, device=device).requires_grad_()
    b = with_values([1.0, 2, 3, 4]).to(device).requires_grad_()
    torch.compiler.reset()
    for other in torch.vmap(function, (0, None)), torch.compile(function, fullgraph=True, backend="aot_eager"):
        torch.testing.assert_close(with_gradients(other), with_gradients(function))
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.func.hessian(lambda x: function(x, b.detach()).sum())(a[0].detach())


@pytest.mark.parametrize("entry", [0.0, -1.0, torch.nan, torch.inf])
def test_a_b_that_is_not_positive_definite(device, entry):
    a, b = hermitian(3, 4, device=device), torch.eye(4, device=device).repeat(3, 1, 1)
    b[1, 2, 2] = entry
    solve = lambda x, y: eigh(x, B=y)  # noqa: E731
    for function in solve, torch.vmap(solve), lambda x, y: eigvalsh(x, B=y):
        with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 1.*B is not positive definite"):
            function(a, b)
    a[2, 1, 0] = torch.nan
    w, x, info = eigh_ex(a, B=b)
    assert info.tolist() == [0, 3, 1] and info.dtype == torch.int32
    assert w[1:].isnan().all() and x[1:].isnan().all()
    torch.testing.assert_close(w[0], torch.linalg.eigvalsh(a[0]))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"subset": slice(0, 4, 2)}, ValueError, "step"),
        ({"subset": slice(None, None, -1)}, ValueError, "step"),
        ({"subset": (0, 2)}, TypeError, "must be a slice"),
        ({"B": torch.eye(4).double()}, RuntimeError, "dtype"),
        ({"B": torch.eye(3)}, RuntimeError, "shape"),
        ({"B": torch.eye(4).expand(2, 4, 4)}, RuntimeError, "broadcast"),
        ({"B": [[1.0]]}, TypeError, "B must be a tensor"),
        ({"B": torch.eye(4), "UPLO": "X"}, RuntimeError, "UPLO"),
        ({"B": torch.eye(4), "out": (torch.empty(0), torch.empty(0).double())}, RuntimeError, "out must be"),
    ],
)
def test_bad_arguments_are_named(options, error, cause):
    with pytest.raises(error, match=cause):
        eigh(hermitian(3, 4), **options)


def test_out_and_empty_input():
    a, out = hermitian(3, 4), (torch.empty(0), torch.empty(0))
    assert eigh(a, subset=slice(2), out=out).eigenvalues is out[0]
    assert_same_bits(out, eigh(a, subset=slice(2)))
    assert eigh(torch.empty(0, 3, 3), B=torch.eye(3), subset=slice(1)).eigenvectors.shape == (0, 3, 1)
