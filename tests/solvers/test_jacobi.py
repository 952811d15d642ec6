"""What is particular to `jacobi` and `jacobi_cpu`: huge batches, packings, the cap on sweeps, and small values."""

import mpmath
import pytest
import torch
from contract import Case, assert_unaided
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from interpreter import interpreter

from eigh_autotune import configure, eigh, eigvalsh
from eigh_autotune.accuracy import exact_values, gate, measure, promise
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers.jacobi import Jacobi
from eigh_autotune.solvers.jacobi_cpu import JacobiCPU

FAMILIES = ["dense(0)", "dense(12)", "double_value", "single_value", "rank_one", "clustered", "tiny_and_huge"]
SINGLE, DOUBLE = torch.float32, torch.float64
WIDEST = {SINGLE: 12, DOUBLE: 130}  # Decades between the scales of features. The variances spread over twice as many.


def case(solver, n, dtype=torch.float32):
    on_gpu = isinstance(solver, Jacobi)
    label = f"{solver.packing}{solver.warps}" if on_gpu else "cpu"
    marks = [pytest.mark.gpu] if on_gpu else []
    return pytest.param((solver, n, dtype, "cuda:0" if on_gpu else "cpu"), marks=marks, id=f"{label}-{n}-{dtype}")


@pytest.fixture(
    params=[
        case(JacobiCPU(chunk=500), 3),
        case(JacobiCPU(), 4, torch.float64),
        case(JacobiCPU(), 8),
        case(Jacobi(packing="thread", warps=2), 3),
        case(Jacobi(packing="thread", warps=1), 4, torch.float64),
        case(Jacobi(packing="thread", warps=2), 8),
        case(Jacobi(packing="warp", warps=4), 7),
        case(Jacobi(packing="warp", warps=1), 16),
        case(Jacobi(packing="warp", warps=1), 32, torch.float64),
        case(Jacobi(packing="block", warps=4), 31),
    ]
)
def solver_and_batch(request):
    """Families interleaved, so that neighbours need different numbers of sweeps; the last program is not full."""
    solver, n, dtype, device = request.param
    batches = [generate(family, 1 + 2400 // n, n, dtype=dtype) for family in FAMILIES]
    return solver, torch.stack(batches, 1).flatten(0, 1).to(device)


def executor(solver, a, vectors=True):
    return Executor(solver, Problem(a.device, a.dtype, len(a), a.shape[-1], vectors))


def bits(x):
    return x.contiguous().view(torch.uint8)


def test_many_matrices_meet_the_gate_unaided(solver_and_batch):
    solver, a = solver_and_batch
    values, vectors, info = executor(solver, a).launch(a)
    assert not info.any()
    assert measure(a, values, vectors, exact_values(a)).excess(gate(a.shape[-1], "full")) is None


def test_bits_do_not_depend_on_the_neighbours(solver_and_batch):
    solver, a = solver_and_batch
    together = executor(solver, a)(a)
    for family in range(len(FAMILIES)):
        part = slice(family, None, len(FAMILIES))
        for apart, whole in zip(executor(solver, a[part])(a[part]), together, strict=True):
            assert torch.equal(bits(apart), bits(whole[part]))


def test_matrices_that_hit_the_cap_are_marked_and_solved_again(solver_and_batch):
    solver, batch = solver_and_batch
    n = batch.shape[-1]
    a = generate("dense(0)", 6, n, dtype=batch.dtype).to(batch.device)
    a[::2] = a[::2].diagonal(dim1=1, dim2=2).diag_embed()
    capped = executor(solver.model_copy(update={"sweeps": 1}), a)
    assert capped.launch(a).info.tolist() == [Info.SOLVED, Info.FAILED] * 3
    assert measure(a, *capped(a)).excess(gate(n, "full")) is None
    assert capped.fallbacks == 3


@pytest.fixture(scope="module")
def interpret():
    pytest.importorskip("triton")
    with interpreter() as run:
        yield run


@pytest.fixture
def solve(request, place):
    """A function of (solver, a, vectors) that solves nothing again, and takes and gives tensors on the CPU."""
    if place == "interpreted":
        return request.getfixturevalue("interpret")

    def run(solver, a, vectors=True):
        a = a.to(place)
        solution = executor(solver, a, vectors).launch(a)
        return solution._make(x if x is None else x.cpu() for x in solution)

    return run


def way(place, solver, *rest):
    label = "-".join(map(str, [place, getattr(solver, "packing", "chunk"), *rest]))
    return pytest.param(place, solver, *rest, marks=[pytest.mark.gpu] if place == "cuda:0" else [], id=label)


THREAD, WARP, BLOCK = Jacobi(packing="thread", warps=2), Jacobi(packing="warp"), Jacobi(packing="block", warps=4)
every_way = pytest.mark.parametrize(
    ("place", "solver", "n"),
    [
        *(way("cpu", JacobiCPU(), n) for n in (2, 3, 8)),
        *(way("interpreted", *each) for each in [(THREAD, 4), (WARP, 7)]),
        *(way("cuda:0", *each) for each in [(THREAD, 3), (THREAD, 8), (WARP, 7), (WARP, 16), (BLOCK, 31)]),
    ],
)


def covariances(exponents, dtype, seed=0):
    """Of weakly correlated features with scales of 10 ** exponents, (batch, n)."""
    batch, n = exponents.shape
    samples = torch.randn(batch, n, 20 * n, dtype=DOUBLE, generator=torch.Generator().manual_seed(seed))
    samples *= 10 ** exponents.double()[:, :, None]
    return symmetric(samples @ samples.mT / (20 * n)).to(dtype)


def symmetric(a):
    return a.tril() + a.tril(-1).mT


def gradings(n, decades):
    """Exponents that rise, fall and are shuffled, and those of one feature in other units, large or small."""
    ramp = torch.linspace(-0.5, 0.5, n)
    shuffled = ramp[torch.randperm(n, generator=torch.Generator().manual_seed(n))]
    single = torch.eye(n)[n // 2] - 0.5
    return decades * torch.stack([ramp, -ramp, shuffled, single, -single])


def assert_relatively_accurate(a, solution):
    """The promised error, in units of each eigenvalue. Vectors must whiten the matrix as closely."""
    values, vectors, info = solution
    n = a.shape[-1]
    assert not info.any()
    with mpmath.workdps(2 * WIDEST[a.dtype] + 50):
        spectra = [sorted(map(float, mpmath.eigsy(mpmath.matrix(each), eigvals_only=True))) for each in a.tolist()]
    exact = torch.tensor(spectra, dtype=DOUBLE)
    limit = promise(n, "full").value * torch.finfo(a.dtype).eps
    assert (values / exact - 1).abs().max() <= limit
    if vectors is not None:
        whitening = vectors.double() / exact.abs().sqrt()[:, None, :]
        assert (whitening.mT @ a.double() @ whitening - exact.sign().diag_embed()).abs().max() <= limit


@every_way
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
@pytest.mark.parametrize("vectors", [True, False])
def test_graded_covariances_keep_every_eigenvalue(solve, solver, n, dtype, vectors):
    a = covariances(torch.cat([gradings(n, 4), gradings(n, WIDEST[dtype])]), dtype)
    a[::3] *= -1
    assert_relatively_accurate(a, solve(solver, a, vectors=vectors))


@every_way
def test_small_eigenvalues_survive_at_both_ends_of_the_range_and_beside_decoupled_rows(solve, solver, n):
    a = covariances(torch.cat([gradings(n, 4) - 15, gradings(n, 4) + 17]), SINGLE)
    a[::2, 0], a[::2, :, 0] = 0, 0
    a[::2, 0, 0] = 1
    assert_relatively_accurate(a, solve(solver, a))


@pytest.mark.parametrize(
    ("place", "solver", "examples"),
    [
        way("cpu", JacobiCPU(), 60),
        way("interpreted", WARP, 6),
        way("cuda:0", THREAD, 30),
        way("cuda:0", WARP, 30),
        way("cuda:0", BLOCK, 30),
    ],
)
def test_features_can_have_any_scales_in_any_order(solve, solver, examples):
    @settings(derandomize=True, max_examples=examples, deadline=None, suppress_health_check=[HealthCheck.too_slow])
    @given(st.lists(st.floats(-6, 6), min_size=2, max_size=8), st.integers(0, 1000))
    def check(exponents, seed):
        a = covariances(torch.tensor([exponents, exponents[::-1]]), SINGLE, seed)
        assert_relatively_accurate(a, solve(solver, a))

    check()


def test_one_large_entry_hides_no_coupling_from_eigh(device):
    a = torch.tensor([[1e8, 1, 0], [1, 1, 0.5], [0, 0.5, 1]], device=device).repeat(4096, 1, 1)
    with configure(mode="replay"):
        for values in eigh(a)[0], eigvalsh(a):
            assert (values.cpu() / torch.tensor([0.5, 1.5, 1e8]) - 1).abs().max() <= 2 * torch.finfo(SINGLE).eps


@every_way
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE], ids=str)
def test_singular_and_hollow_matrices_converge_in_few_sweeps(solve, solver, n, dtype):
    points = torch.randn(n, n, dtype=DOUBLE, generator=torch.Generator().manual_seed(0))
    line, flat, side = points[:, :1], points[:, 1:], torch.arange(n) < n // 2
    hollow = (points + points.T).fill_diagonal_(0)
    faint = hollow * torch.finfo(dtype).tiny ** 0.75  # Its squares underflow.
    faint[0, 1] = faint[1, 0] = 1
    matrices = [line @ line.T, flat @ flat.T, torch.ones(n, n), side[:, None] != side, hollow, faint]
    inputs = Case.of(symmetric(torch.stack([each.to(dtype) for each in matrices])))
    capped = solver.model_copy(update={"sweeps": 8 if n <= 8 else 12})
    assert_unaided(inputs, solve(capped, inputs.a), gate(n, "full"))


@pytest.mark.parametrize(("place", "solver"), [way("interpreted", WARP), way("cuda:0", WARP), way("cuda:0", BLOCK)])
def test_a_steeply_graded_indefinite_matrix_stops_well_before_the_cap(solve, solver):
    scales = torch.logspace(-40, 0, 32, dtype=DOUBLE)
    inputs = Case.of(generate("dense(0)", 1, 32, dtype=DOUBLE) * scales.outer(scales))
    assert_unaided(inputs, solve(solver.model_copy(update={"sweeps": 20}), inputs.a))
