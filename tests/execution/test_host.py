"""LAPACK on the CPU: it gets ordinary matrices as they are, and the promise holds all the same."""

import pytest
import torch
from contract import Case, assert_solves, bits, one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interface import assert_same_bits, hermitian

from eigh_autotune import configure, eigh, eigvalsh
from eigh_autotune.accuracy import measure, promise
from eigh_autotune.algebra import orthogonality
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.solvers import Torch, torch_eigh

DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]


def bipartite_laplacian(few, many, dtype):
    a = torch.zeros(few + many, few + many, dtype=dtype)
    a[:few, few:] = a[few:, :few] = -1
    return (a - a.sum(1).diag())[None]


def test_the_limit_on_values_is_10_plus_2n():
    assert (promise(128, "full", "cpu").value, promise(64, "full", "cuda:0").value) == (266, 26)
    exact = torch.tensor([[0.0] + [3.0] * 124 + [125.0] * 2 + [128.0]], dtype=torch.float64)
    inputs = Case(("K(3, 125)",), bipartite_laplacian(3, 125, torch.float32), exact)
    for vectors in True, False:
        assert_solves(inputs, *Executor(Torch(), inputs.problem(vectors))(inputs.a))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3,), (1, 40), (5, 30), (130,)])
@pytest.mark.parametrize("uplo", "LU")
def test_an_ordinary_matrix_is_solved_once_and_gets_torchs_own_bits(monkeypatch, dtype, shape, uplo):
    a, calls, real = hermitian(*shape, dtype=dtype), [], torch.linalg.eigh
    expected = real(a, uplo), torch.linalg.eigvalsh(a, uplo)
    monkeypatch.setattr(torch.linalg, "eigh", lambda *given: calls.append(given[0].dtype) or real(*given))
    with configure(mode="replay"):
        for view in (a, a.triu() if uplo == "U" else a.tril(), a.mH):
            assert_same_bits((eigh(view, uplo), eigvalsh(view, uplo)), expected)
    assert calls == [dtype] * 3


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([(1, 2), (1, 5), (3, 4), (1, 30), (40, 5), (2, 70)]),
    st.sampled_from(DTYPES),
    st.floats(0.02, 1),
    st.sampled_from([0, 7.0, torch.nan]),
    st.booleans(),
    st.integers(0, 2**31),
)
def test_any_pattern_of_zeros_and_anything_in_the_other_triangle(shape, dtype, density, filler, upper, seed):
    a = hermitian(*shape, dtype=dtype, seed=seed)
    a = (a * (torch.rand(a.shape, generator=torch.Generator().manual_seed(seed)) < density)).tril()
    inputs = Case.of(a + a.tril(-1).mH)
    given = one_triangle(inputs.a, upper).nan_to_num(filler)
    assert_solves(inputs, *Executor(Torch(), inputs.problem())(given, upper))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1,), (2,), (2, 4), (100,)])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_nan_or_inf_anywhere_in_the_triangle_raises(dtype, shape, bad):
    for place in (0, 0), (-1, 0), (-1, -1):
        a = hermitian(*shape, dtype=dtype)
        a[(..., *place)] = bad
        for function in eigh, eigvalsh:
            with pytest.raises(torch.linalg.LinAlgError, match="NaN or Inf"):
                function(a, solver="torch")


def test_a_matrix_gets_the_same_bits_whatever_its_neighbours_need(monkeypatch):
    monkeypatch.setattr(torch_eigh, "HOST_BYTES", 3 * 16 * 16 * 4)
    a = torch.cat([generate(name, 4, 16) for name in ("dense(0)", "scattered", "band", "zero")])
    a = a[torch.randperm(16, generator=torch.Generator().manual_seed(0))]
    together = eigh(a, solver="torch")
    assert_solves(Case.of(a), *together)
    for index, matrix in enumerate(a):
        assert all(
            torch.equal(bits(x), bits(y[index])) for x, y in zip(eigh(matrix, solver="torch"), together, strict=True)
        )


@pytest.mark.parametrize("n", [30, 100])
def test_input_and_results_can_still_be_resized(n):
    a = hermitian(2, n)
    for tensor in (a, *eigh(a, solver="torch")):
        assert tensor.resize_(10 * a.numel()).numel() > 2 * n * n


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_large_matrices_with_many_equal_entries_stay_orthogonal(dtype):
    for a in bipartite_laplacian(3, 797, dtype), generate("arrow_first", 1, 800, dtype=dtype):
        assert measure(a, *eigh(a, "U", solver="torch")).excess(promise(800, "full", "cpu")) is None


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([26, 64, 65, 200]), st.sampled_from(DTYPES), st.floats(0, 1), st.integers(0, 2**31))
def test_the_screens_pass_lapacks_vectors_and_notice_a_loss_at_the_limit(n, dtype, share, seed):
    q = torch.linalg.eigh(hermitian(n, dtype=dtype, seed=seed)).eigenvectors
    screens = [orthogonality.seems_orthogonal]
    if n <= orthogonality.FEW_ROWS and not dtype.is_complex:
        screens.append(orthogonality.quick_screen(1, n, dtype))
    assert all(screen(q) for screen in screens)
    others = 1 + int(share * (n - 2))
    leak = torch.randn(others, generator=torch.Generator().manual_seed(seed)).sign().to(dtype)
    q[:, 0] += q[:, 1 : 1 + others] @ leak * (11 * n * torch.finfo(dtype).eps / others)
    assert not any(screen(q) for screen in screens)


@pytest.mark.parametrize("shape", [(1, 30), (4, 30), (9, 30), (2, 200)])
def test_a_loss_in_the_last_matrix_of_any_batch_is_repaired(monkeypatch, shape):
    def leaky(*given):
        values, vectors = real(*given)
        vectors[-1, :, 0] += 1e-11 * vectors[-1, :, 1]
        return values, vectors

    a, real = generate("rankdef", *shape, dtype=torch.float64), torch.linalg.eigh
    a[0] = a[0].diag().diag() if len(a) == 4 else a[0]  # The others then go as a part of the batch.
    inputs = Case.of(a)
    monkeypatch.setattr(torch.linalg, "eigh", leaky)
    assert_solves(inputs, *eigh(a, solver="torch"))
