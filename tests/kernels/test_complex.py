"""Hermitian matrices on our own kernels: in Triton's interpreter, and on a card."""

from functools import partial
from itertools import product

import pytest
import torch
from contract import Case, assert_unaided, bits, case, launched, one_triangle
from interface import assert_decomposes, replay  # noqa: F401
from interpreter import interpreted_solvers, interpreter
from stand_ins import make_plan

from eigh_autotune import eigh, eigh_ex, eigh_many, eigvalsh, explain
from eigh_autotune.accuracy import gate
from eigh_autotune.execution.runners import _row_major
from eigh_autotune.families import generate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers import Jacobi, KernelSolver, Tridiagonal
from eigh_autotune.tuning.space import Space

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)
SINGLE, DOUBLE = torch.complex64, torch.complex128
TELLING = ("dense(12)", "clustered", "scattered", "tiny_and_huge")
every_kernel = pytest.mark.parametrize(
    "solver", [Jacobi(packing="thread"), Jacobi(packing="warp"), Tridiagonal()], ids=["thread", "warp", "tridiagonal"]
)


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as run:
        yield run


def on_a_card(solver, a, upper=False, vectors=True):
    schedule = solver.schedule(Problem(GPU, a.dtype, *a.shape[:2], vectors), Hardware.of(GPU))
    return Solution(*(x if x is None else x.to(a.device) for x in launched(schedule, a.to(GPU), vectors, upper)))


@pytest.fixture(params=["interpreted", pytest.param("cuda", marks=pytest.mark.gpu)])
def solve(request):
    return on_a_card if request.param == "cuda" else request.getfixturevalue("interpret")


@every_kernel
@pytest.mark.parametrize(
    ("n", "dtype", "upper", "vectors"), [(6, SINGLE, True, True), (4, DOUBLE, False, True), (5, SINGLE, False, False)]
)
def test_hard_matrices_meet_the_gate(solve, solver, n, dtype, upper, vectors):
    inputs = case(n, dtype, names=TELLING)
    assert_unaided(inputs, solve(solver, one_triangle(inputs.a, upper), upper, vectors), gate(n, "full"))


@every_kernel
def test_real_imaginary_and_tridiagonal_matrices(solve, solver):
    """In the last two, entries beside the diagonal are not reflected, or have no phase."""
    real, dense = generate("dense(0)", 1, 5)[0], generate("dense(0)", 1, 5, dtype=SINGLE)[0]
    hollow = dense.triu(2) + dense.tril(-2)
    inputs = Case.of(torch.stack([real + 0j, 1j * (real.tril(-1) - real.triu(1)), dense - hollow, hollow]))
    solution = solve(solver, inputs.a)
    assert_unaided(inputs, solution, gate(5, "full"))
    assert not solution.vectors[0].imag.any()


@every_kernel
def test_an_imaginary_part_that_is_not_finite_spoils_no_other_matrix(solve, solver):
    a = generate("dense(0)", 3, 3, dtype=SINGLE)
    a.imag[0, 2, 0], a.imag[1, 1, 0] = torch.nan, -torch.inf
    values, vectors, info = solve(solver, a)
    assert (info[:2] == Info.NOT_FINITE).all() and values[:2].isnan().all() and vectors[:2].isnan().all()
    assert_unaided(Case.of(a[2:]), Solution(values[2:], vectors[2:], info[2:]))


@pytest.mark.parametrize("solver", [Jacobi(packing="thread"), Jacobi(packing="warp")], ids=["thread", "warp"])
def test_jacobi_keeps_the_small_values_of_a_graded_covariance(solve, solver):
    """The reference is the inverse's largest values, which double precision finds to all the digits that count."""
    samples = torch.randn(4, 3, 60, dtype=DOUBLE, generator=torch.Generator().manual_seed(0))
    samples *= torch.tensor([1, 1e5, 1e-5])[:, None]
    a = (samples @ samples.mH).to(SINGLE)
    a = a.tril(-1) + a.tril(-1).mH + a.diagonal(0, 1, 2).real.diag_embed()
    smallest = 1 / torch.linalg.eigvalsh(torch.cholesky_inverse(torch.linalg.cholesky(a.to(DOUBLE))))[:, -1]
    assert (solve(solver, a).values[:, 0] / smallest - 1).abs().max() <= 10 * torch.finfo(SINGLE).eps


@pytest.mark.parametrize(("transposed", "conjugated", "upper"), list(product([False, True], repeat=3)))
def test_kernels_get_a_view_as_plain_memory_and_an_adjoint_with_no_copy(transposed, conjugated, upper):
    def hermitian(a, upper):
        half = a.triu() if upper else a.tril()
        return half + half.mH

    a = torch.randn(2, 3, 3, dtype=SINGLE, generator=torch.Generator().manual_seed(0))
    view = a.mT if transposed else a
    view = view.conj() if conjugated else view
    laid, triangle = _row_major(view, upper)
    assert laid.is_contiguous() and not laid.is_conj()
    assert torch.equal(hermitian(laid, triangle), hermitian(view, upper))
    assert (laid.data_ptr() == a.data_ptr()) == (transposed == conjugated)


def by_every_route(a):
    """Each has its own way to allocate the results and to hand over a view."""
    for view in a, a.mT, a.conj(), a.mH, a[0]:
        plain, options = view.resolve_conj(), {"solver": "jacobi"}
        pairs = eigh(view, **options), eigh_ex(view, "U", **options)[:2], *eigh_many([view], **options)
        for pair in *pairs, torch.vmap(partial(eigh, **options))(view[None]):
            assert pair[1].dtype == a.dtype
            assert_decomposes(plain, *(each.squeeze(0) for each in pair))
        torch.testing.assert_close(eigvalsh(view, **options), torch.linalg.eigvalsh(plain))


def test_the_public_functions_when_interpreted():
    with interpreted_solvers() as there:
        for dtype in SINGLE, DOUBLE:
            there(by_every_route, generate("dense(0)", 2, 3, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_the_public_functions_on_a_card(dtype):
    by_every_route(generate("dense(0)", 2, 3, dtype=dtype, device=GPU))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_a_few_matrices_of_one_leaf_wait_for_their_panels(dtype):
    inputs = case(64, dtype, GPU, ("dense(0)", "clustered", "dense(2)", "geometric"))
    schedule = Tridiagonal.default(inputs.problem()).schedule(inputs.problem(), Hardware.of(GPU))
    for _ in range(20):
        assert_unaided(inputs, launched(schedule, inputs.a))


@pytest.mark.parametrize(("n", "unmet"), [(8, ["jacobi", "tridiagonal"]), (32768, ["tridiagonal"]), (32769, [])])
def test_a_plan_from_a_race_of_libraries_has_the_kernels_still_to_meet(monkeypatch, n, unmet):
    monkeypatch.setattr(KernelSolver, "supports", lambda solver, problem: solver.takes(problem))
    problem = Problem(torch.device("cpu"), SINGLE, 100, n)
    trial = make_plan(problem).model_dump(include={"solver", "revision", "knobs", "errors"}) | {"outcome": "timed"}
    trials = [trial | {"solver": name} for name in ("torch", "cusolver_syev", "cusolver_syevj")]
    assert make_plan(problem, trials=trials).unmet(problem._replace(device=GPU)) == unmet


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize(
    ("kind", "n"),
    [*product([Jacobi], [1, 2, 5, 6, 8, 32]), *product([Tridiagonal], [1, 2, 16, 17, 33, 64, 65, 130, 257, 500, 1153])],
)
def test_every_family_at_the_sizes_of_each_kernel(kind, n, dtype):
    inputs, upper = case(n, dtype, GPU if n > 64 else "cpu"), n % 2 == 1
    solver = kind.default(Problem(GPU, dtype, 1000, n))
    assert_unaided(inputs, on_a_card(solver, one_triangle(inputs.a, upper), upper), gate(n, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_hard_matrices_whose_first_rows_are_streamed(dtype):
    inputs = case(2050, dtype, GPU, (*TELLING, "rank_one", "ones_spiked", "wilkinson_glued_rotated"))
    assert_unaided(inputs, on_a_card(Tridiagonal(), inputs.a), gate(2050, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_the_stages_keep_real_vectors_real_and_nan_to_itself(dtype):
    a = generate("dense(0)", 2, 300, dtype=dtype.to_real(), device=GPU).to(dtype)
    a.imag[1, 200, 3] = torch.nan
    values, vectors, info = on_a_card(Tridiagonal(), a)
    assert_unaided(Case.of(a[:1]), Solution(values[:1], vectors[:1], info[:1]))
    assert not vectors[0].imag.any()
    assert info[1] == Info.NOT_FINITE and values[1].isnan().all() and vectors[1].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "n"), [(Jacobi, 4), (Tridiagonal, 31), (Tridiagonal, 200)])
def test_every_value_of_every_knob_meets_the_gate(kind, n):
    inputs = case(n, SINGLE, names=TELLING * 20)
    problem = inputs.problem()._replace(device=GPU)
    for solver in Space(kind, problem, "knobs", None).around(kind.default(problem)):
        assert_unaided(inputs, on_a_card(solver, inputs.a), gate(n, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [4, 24, 200])
def test_a_graph_captures_a_complex_solve(n):
    a = generate("dense(0)", 50, n, dtype=SINGLE, device=GPU)
    assert isinstance(explain(a).solver, KernelSolver)
    expected, graph = eigh_ex(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = eigh_ex(a)
    graph.replay()
    assert all(torch.equal(bits(x), bits(y)) for x, y in zip(captured[:2], expected, strict=False))


@pytest.mark.gpu
def test_a_list_of_mixed_sizes():
    tensors = [generate("dense(0)", 2, n, dtype=SINGLE, device=GPU).conj() for n in (3, 9, 20, 64, 70)]
    for a, pair in zip(tensors, eigh_many(tensors), strict=True):
        assert_decomposes(a.resolve_conj(), *pair)
