"""The executor's own work, driven by solvers that misbehave in known ways."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from contract import Case, assert_solves, bits, case, one_triangle
from stand_ins import Emulated, emulate_kernels

from eigh_autotune import accuracy
from eigh_autotune.accuracy import gate, measure_each
from eigh_autotune.algebra.orthogonality import orthogonality_loss
from eigh_autotune.execution import checking, executor, retry, runners
from eigh_autotune.execution.executor import Executor
from eigh_autotune.execution.prepare import Conditioned
from eigh_autotune.families import generate
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers import TensorSolver, Tridiagonal
from eigh_autotune.solvers.torch_eigh import Torch

CPU = torch.device("cpu")


def lapack(a):
    values, vectors = torch.linalg.eigh(accuracy.widen(a.cpu()))
    return values.to(a.device, a.dtype.to_real()), vectors.to(a)


def scripted(change=lambda a, solution: None, each=0):
    """A solver that solves well, lets `change` spoil the solution, and claims `each` bytes a matrix."""

    class Scripted(TensorSolver):
        def supports(self, problem):
            return True

        def memory(self, problem):
            return each * problem.batch

        def solve(self, a, problem):
            assert len(a) == problem.batch
            solution = Solution(*lapack(a), a.new_zeros(len(a), dtype=torch.int32))
            change(a, solution)
            return solution

    return Scripted(name="scripted")


def dense(batch, n, device=CPU, dtype=torch.float32):
    return Case.of(generate("dense(0)", batch, n, dtype=dtype)).to(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_a_solver_sees_finite_full_matrices_of_moderate_size(device, dtype):
    def look(a, solution):
        assert a.is_contiguous() and torch.equal(a, a.mH)
        largest = a.abs().amax((1, 2))
        assert largest.min() >= 1 and largest.max() <= 4 * a.shape[-1]

    inputs = case(24, dtype, device)
    a = one_triangle(inputs.a, upper=True)
    a[3, 0, 1] = torch.inf
    info = Executor(scripted(look), inputs.problem()).launch(a, upper=True).info
    assert info.tolist() == [Info.NOT_FINITE if index == 3 else Info.SOLVED for index in range(len(a))]


def turned(pair, angle):
    first, second = pair.unbind(-1)
    cosine, sine = math.cos(angle), math.sin(angle)
    return torch.stack([cosine * first + sine * second, cosine * second - sine * first], -1)


SPOILERS = {
    "duplicate vector": lambda s: s.vectors[2, :, 5].copy_(s.vectors[2, :, 4]),
    "long vector": lambda s: s.vectors[2, :, 7].mul_(1.001),
    "turned vectors": lambda s: s.vectors[2, :, 3:5].copy_(turned(s.vectors[2, :, 3:5], 0.1)),
    "half precision": lambda s: s.vectors[2].copy_(s.vectors[2].half()),
    "NaN in a vector": lambda s: s.vectors[2, 11, 6].fill_(torch.nan),
    "infinite value": lambda s: s.values[2, -1].fill_(torch.inf),
    "no convergence": lambda s: s.info[2].fill_(Info.FAILED),
}


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("n", [20, 90])
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_result_is_caught_and_solved_again(device, fault, n, vectors):
    inputs = dense(4, n, device)
    run = Executor(scripted(lambda a, solution: SPOILERS[fault](solution)), inputs.problem(vectors))
    assert run.launch(inputs.a).info.tolist() == [0, 0, Info.FAILED, 0]
    assert run.fallbacks == 0
    assert_solves(inputs, *run(one_triangle(inputs.a, True), upper=True))
    assert run.fallbacks == 1


WRONG_VALUES = {
    "swapped": lambda s: s.vectors[:, :, 3:5].copy_(s.vectors[:, :, 3:5].flip(2)),
    "one wrong": lambda s: s.values[:, 9].add_(1e-3),
    "biased": lambda s: s.values.mul_(1 + 40 * torch.finfo(s.values.dtype).eps),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("n", [20, 90])
@pytest.mark.parametrize("fault", WRONG_VALUES)
def test_wrong_values_are_mended_from_their_vectors(device, fault, n, dtype):
    for names in (("dense(0)", "band", "geometric", "ones"), ("dense(0)", "padded_large")):
        inputs = case(n, dtype, device, names)
        run = Executor(scripted(lambda a, solution: WRONG_VALUES[fault](solution)), inputs.problem())
        assert_solves(inputs, *run(inputs.a), gate(n, "full")._replace(value=3))
        assert run.fallbacks == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n", [24, 90])
def test_mixed_vectors_of_close_values_pass_only_well_within_the_promise(device, dtype, n):
    """Their residuals are within the gate and their values are Rayleigh quotients, yet each errs by half the gap."""
    limit, eps = gate(n, "full", device).value, torch.finfo(dtype).eps
    spectra = torch.linspace(-1, 1, n, dtype=torch.float64).repeat(4, 1)
    spectra[:, 8] = spectra[:, 7] + 2 * limit * eps * torch.tensor([0.2, 0.8, 1.2, 2.0])
    basis = lapack(generate("dense(0)", 4, n, dtype=torch.float64))[1]
    a = ((basis * spectra[:, None, :]) @ basis.mT).to(dtype)
    inputs = Case.of(a.tril() + a.tril(-1).mT).to(device)
    solver = scripted(lambda a, s: s.vectors[:, :, 7:9].copy_(turned(s.vectors[:, :, 7:9], math.pi / 4)))
    run = Executor(solver, inputs.problem())
    assert run.launch(inputs.a).info.tolist() == [0, Info.FAILED, Info.FAILED, Info.FAILED]
    assert_solves(inputs, *run(inputs.a))


def test_large_padding_hides_no_error_from_the_check(device):
    inputs = Case.of(generate("padded_large", 4, 32)).to(device)
    run = Executor(scripted(lambda a, solution: SPOILERS["turned vectors"](solution)), inputs.problem())
    values, vectors = run(inputs.a)
    assert run.fallbacks == 1
    assert_solves(inputs, values, vectors)
    assert_solves(Case.of(inputs.a[:, :20, :20]), values[:, :20].contiguous(), None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_probes_find_most_of_the_loss_of_orthogonality(dtype):
    a = generate("mixed", 24, 100, dtype=dtype)
    values, vectors = lapack(a)
    vectors = vectors + 1e-5 * generate("dense(1)", 24, 100, dtype=dtype, seed=1).roll(50, 2)
    truth = measure_each(a, values, vectors)[:, 1] * 100 * torch.finfo(dtype).eps
    found = orthogonality_loss(vectors) / truth
    assert found.min() >= 0.7 and found.max() <= 1.001


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("n", [5, 260])
def test_the_safe_route_solves_hard_matrices(device, dtype, n):
    inputs = case(n, dtype, device, ("dense(12)", "scattered", "tiny"))
    run = Executor(scripted(lambda a, solution: solution.info.fill_(Info.FAILED)), inputs.problem())
    assert_solves(inputs, *run(one_triangle(inputs.a, False)))
    assert run.fallbacks == 3


def test_lapack_failing_to_converge_raises_only_when_every_route_fails(monkeypatch):
    a = generate("dense(0)", 5, 6)
    a[3] *= torch.ones(6, 6).tril(1).triu(-1)
    a[3, 0, 5] = a[3, 5, 0] = a[3, 0, 2] = a[3, 2, 0] = 1
    inputs, real, cursed = Case.of(a), torch.linalg.eigh, [(5, 3)]

    def eigh(matrices, UPLO):
        if any((matrices[:, i, j] == 0).any() for i, j in cursed):
            raise torch.linalg.LinAlgError("failed to converge")
        return real(matrices, UPLO)

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    run = Executor(Torch(), inputs.problem())
    assert_solves(inputs, *run(a))
    assert run.fallbacks == 1
    cursed.append((2, 0))
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 3\b.*converge"):
        run(a)


def test_slices_are_equal_and_bound_the_workspace(device):
    sizes, inputs = [], dense(10, 6, device)
    solver = scripted(lambda a, solution: sizes.append(len(a)), each=executor.SLICE_BYTES // 5)
    assert_solves(inputs, *Executor(solver, inputs.problem())(inputs.a))
    assert sizes == [4, 3, 3]


def test_running_out_of_memory_halves_the_slices(device):
    room, solved, inputs = [3], [], dense(11, 6, device)

    def allocate(a, solution):
        if len(a) > room[0]:
            raise torch.OutOfMemoryError("no room")
        solved.append(len(a))

    run = Executor(scripted(allocate), inputs.problem())
    assert_solves(inputs, *run(inputs.a))
    assert solved == [3, 3, 3, 2]
    room[0] = 0
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        run(inputs.a)
    room[0] = 11
    assert_solves(inputs, *run(inputs.a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("upper", [False, True])
def test_the_shortcut_gives_the_solver_only_what_is_not_diagonal(device, dtype, vectors, upper, monkeypatch):
    monkeypatch.setattr(accuracy, "ELEMENTS", 2 * 9**2)
    names = ("diagonal", "dense(0)", "zero", "diagonal_sparse", "identity", "diagonal_positive", "band")
    a = case(9, dtype, device, names).a
    a[4, 8, 0] = a[4, 0, 8] = 1e-40  # Passes the screen.
    a[3, 0, 0] = -0.0
    for chosen, expected in (([0, 1, 2, 3, 4, 5, 6], [3]), ([0, 2, 3, 5], []), ([0, 4], [1]), ([1, 6], [2])):
        sizes, inputs = [], Case.of(a[chosen])
        solver = scripted(lambda a, solution, sizes=sizes: sizes.append(len(a)))
        run = Executor(solver, inputs.problem(vectors), diagonal_shortcut=True)
        assert_solves(inputs, *run(one_triangle(inputs.a, upper), upper))
        assert sizes == expected


@pytest.mark.parametrize("place", [(2, 2), (3, 2), (5, 0)])
def test_the_shortcut_lets_no_nan_through(device, place):
    a = generate("diagonal", 4, 6, device=device)
    a[(2, *place)] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 2\b"):
        Executor(Torch(), Problem(device, a.dtype, 4, 6), diagonal_shortcut=True)(a)


def test_expanded_conjugated_and_differentiable_views(device):
    one = generate("dense(0)", 1, 7, dtype=torch.complex64, device=device)
    a = one.clone().requires_grad_().conj().expand(3, 7, 7)
    inputs = Case.of(a.detach().resolve_conj())
    values, vectors = Executor(Torch(), inputs.problem(), diagonal_shortcut=True)(a)
    assert not values.requires_grad
    assert_solves(inputs, values, vectors)


def test_a_conditioned_matrix_that_is_nearly_a_multiple_of_the_identity_keeps_every_digit(device):
    inputs = Case.of(generate("single_value", 8, 128)).to(device)
    values, vectors, _ = runners.TensorRunner(Torch(), inputs.problem())(inputs.a, False, True)
    assert_solves(inputs, values, vectors, gate(128, "full")._replace(value=1))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("vectors", [True, False])
def test_the_safe_route_meets_a_gpus_limit_on_values(dtype, vectors):
    inputs = Case.of(torch.cat([generate(name, 50, 50, dtype=dtype) for name in ("clustered", "repeated")]))
    values, columns, _ = retry.solve_safely(inputs.a, False, vectors)
    assert_solves(inputs, values, columns, gate(50, "full")._replace(value=gate(50, "full").value / 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("n", [12, 60])
def test_the_quick_look_passes_ordinary_results_and_nothing_beyond_the_limits(device, dtype, n):
    limits, quick, eps = gate(n, "full"), [], torch.finfo(dtype).eps
    for seed, family in enumerate(["dense(0)", "clustered", "two_clusters", "spectrum(2)", "geometric"]):
        conditioned = Conditioned(generate(family, 1, n, dtype=dtype).to(device), False, True)
        a, (values, vectors) = conditioned.matrices, lapack(conditioned.matrices)
        noise = accuracy.widen(generate("dense(0)", 1, n, dtype=dtype, seed=seed).to(device)).triu(1)
        for size in (0, 1, 3, 10, 30, 100, 1000):
            q = (accuracy.widen(vectors) @ torch.linalg.matrix_exp(size * eps * (noise - noise.mH))).to(dtype)
            sharper, passed = checking.review(
                conditioned, Solution(values, q, torch.zeros_like(values[:, 0]).int()), limits, wait=True
            )
            quick.append(passed is None)
            assert not quick[-1] or accuracy.measure(a, sharper, q, accuracy.exact_values(a)).excess(limits) is None
    assert quick[0] and not any(quick[6::7])


def reviewed(a, q):
    """With values that are rounded Rayleigh quotients."""
    conditioned = Conditioned(a, False, True, as_they_are=True)
    values = (accuracy.widen(q).mH @ accuracy.widen(a) @ accuracy.widen(q)).diagonal(0, 1, 2).real.float()
    solved, limits = Solution(values, q, torch.zeros_like(values[:, 0]).int()), gate(a.shape[-1], "full")
    sharper, passed = checking.review(conditioned, solved, limits, wait=False)
    return passed.item(), accuracy.measure(a, sharper.sort()[0], q, accuracy.exact_values(a)).excess(limits)


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_errors_spread_over_distant_values_pass_and_those_between_close_ones_fail(device, monkeypatch, dtype, is_slow):
    """A library's vectors of a large matrix are like the first: their errors have a large norm and move no value."""
    monkeypatch.setattr(checking, "is_slow_in_double", lambda _: is_slow)
    n, eps = 600, torch.finfo(dtype).eps
    a = generate("dense(0)", 1, n, dtype=dtype)
    q = torch.linalg.eigh(accuracy.widen(a))[1]
    noise = accuracy.widen(generate("dense(0)", 1, n, dtype=dtype, seed=1)).triu(1)
    noise = (noise - noise.mH) / torch.linalg.matrix_norm(noise - noise.mH, 2)
    assert reviewed(a.to(device), (q @ torch.linalg.matrix_exp(500 * eps * noise)).to(device, dtype)) == (True, None)

    values = torch.linspace(-1, 1, n, dtype=torch.double)
    values[1] = values[0] + 300 * eps
    a = ((q * values) @ q.mH).to(dtype)
    q[:, :, :2] = q[:, :, :2] @ q.new_tensor([[1, -1], [1, 1]]) / 2**0.5
    passed, fault = reviewed(((a + a.mH) / 2).to(device), q.to(device, dtype))
    assert not passed and "value" in fault


@pytest.fixture
def launches(monkeypatch):
    """The input of each launch of the `Emulated` solver, which gives up on a matrix whose first entry is 7."""
    seen = []

    def after(a, values, vectors, info):
        seen.append(a)
        info[a[:, 0, 0] == 7] = Info.FAILED
        values[info != 0] = torch.nan

    emulate_kernels(monkeypatch, after)
    return seen


@pytest.mark.parametrize("slices", [1, 3])
def test_a_kernels_info_leads_to_errors_and_second_solves(launches, monkeypatch, slices):
    a = generate("dense(0)", 6, 5)
    monkeypatch.setattr(executor, "SLICE_BYTES", 3 * a.nbytes // slices)
    run = Executor(Emulated(), Problem(CPU, a.dtype, 6, 5))
    a[5, 0, 0] = 7
    assert_solves(Case.of(a), *run(a))
    assert (run.fallbacks, len(launches)) == (1, slices)
    a[5, 0, 0], a[4, 2, 1] = 1, torch.nan
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 4\b"):
        run(a)
    assert_solves(Case.of(a.triu() + a.triu(1).mT), *run(a, upper=True))
    assert run.fallbacks == 1


def test_one_matrix_needs_no_batch_dimension(launches):
    a = generate("dense(0)", 1, 5)
    run = Executor(Emulated(), Problem(CPU, a.dtype, 1, 5))
    for corner in (1, 7):  # The second is solved again.
        a[0, 0, 0] = corner
        values, vectors = run.one(a[0], False)
        assert_solves(Case.of(a), values[None], vectors.mT.reshape(1, 5, 5).mT)
        assert vectors.stride() == (1, 5)
    assert (run.fallbacks, len(launches)) == (1, 2)
    a[0, 2, 1] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError):
        run.one(a[0], False)
    assert len(launches) == 3


def test_a_kernel_reads_column_major_input_in_place(launches):
    inputs = dense(3, 5)
    a = one_triangle(inputs.a, upper=False).mT.contiguous().mT
    assert_solves(inputs, *Executor(Emulated(), inputs.problem())(a))
    assert launches[0].data_ptr() == a.data_ptr()


@pytest.mark.parametrize(
    ("batch", "n", "largest"), [(640, 512, 640), (2**27, 4, 2**27 - 1), (70000, 65, 65535), (70000, 64, 70000)]
)
def test_a_kernels_slices_respect_its_index_limits(batch, n, largest):
    problem = Problem(CPU, torch.float32, batch, n, vectors=False)
    assert runners.KernelRunner(Tridiagonal(), problem).largest == largest
    assert runners.KernelRunner(Tridiagonal(fused=False), problem).largest == (65535 if n == 64 else largest)


def test_threads_share_an_executor_without_sharing_outcomes(launches):
    good = dense(4, 5)
    bad = good.a.clone()
    bad[1, 0, 0] = torch.nan
    run = Executor(Emulated(), good.problem())
    expected = run(good.a)[0]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(run, bad if index % 2 else good.a) for index in range(40)]
    assert all(isinstance(future.exception(), torch.linalg.LinAlgError) for future in futures[1::2])
    assert all(torch.equal(bits(future.result()[0]), bits(expected)) for future in futures[0::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_solver_that_scales_by_itself_keeps_the_promise_at_any_scale(device, dtype, monkeypatch):
    seen = []
    solver = scripted(lambda a, solution: seen.append(a.abs().max().item()))
    monkeypatch.setattr(type(solver), "scales_itself", True)
    for names in ("dense(0)*1e-30", "clustered*1e-30"), ("dense(0)*1e30",), ("dense(0)*1e30", "scattered"):
        inputs = case(20, dtype, device, names)
        run = Executor(solver, inputs.problem())
        assert_solves(inputs, *run(one_triangle(inputs.a, True), True))
        assert run.fallbacks == 0
    assert seen[0] < 1e-20 and seen[1] > 1e20 and 1 <= seen[2] < 100
    inputs.a[0, 3, 3] = torch.inf
    with pytest.raises(torch.linalg.LinAlgError, match="NaN or Inf"):
        Executor(solver, inputs.problem()._replace(batch=1))(inputs.a[:1])
