"""The knobs of the solvers that call LAPACK and cuSOLVER. Their defaults are in the contract suite."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from contract import Case, assert_solves, case

from eigh_autotune.accuracy import promise
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers.cusolver_syev import CusolverSyev
from eigh_autotune.solvers.cusolver_syevj import CusolverSyevj
from eigh_autotune.solvers.torch_eigh import Torch

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("solver", [Torch(chunk=7), Torch(threads=3), Torch(chunk=5, threads=2)], ids=str)
def test_chunks_and_threads_on_the_cpu(solver, vectors, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.delattr(torch, "set_num_threads")
    inputs = case(24)
    with torch.inference_mode():
        assert_solves(inputs, *Executor(solver, inputs.problem(vectors))(inputs.a))


def test_one_matrix_that_lapack_gives_up_on_costs_no_other():
    a = generate("dense(0)", 5, 8)
    a[3] = torch.nan
    values, _, info = Torch().solve(a, Problem(a.device, a.dtype, 5, 8))
    assert info.tolist() == [0, 0, 0, Info.FAILED, 0]
    assert torch.allclose(values[info == 0], torch.linalg.eigvalsh(a[info == 0]), atol=1e-5)


@pytest.mark.parametrize(("family", "dtype"), [("clustered", torch.float64), ("wilkinson", torch.float32)])
def test_values_alone_keep_the_promise_where_lapacks_iteration_drifts(family, dtype):
    inputs = Case.of(generate(family, 1, 512, dtype=dtype))
    assert_solves(inputs, *Executor(Torch(), inputs.problem(vectors=False))(inputs.a))


@pytest.mark.parametrize("vectors", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("n", [16, 50])
def test_small_clustered_matrices_keep_the_promise_with_room_to_spare(n, dtype, vectors):
    inputs = Case.of(torch.cat([generate(name, 50, n, dtype=dtype) for name in ("clustered", "repeated")]))
    limits = promise(n, "full", "cpu")
    values, columns = Executor(Torch(), inputs.problem(vectors))(inputs.a)
    assert_solves(inputs, values, columns, limits._replace(value=limits.value / 2))


def test_vectors_stay_orthogonal_where_divide_and_conquer_loses_digits():
    inputs = Case.of(generate("graded_tridiagonal", 1500, 40, dtype=torch.float64))
    run = Executor(Torch(), inputs.problem())
    assert_solves(inputs, *run(inputs.a))
    assert run.fallbacks == 0


@pytest.mark.parametrize(("leak", "fallbacks"), [(1e-11, 0), (0.5, 1)])
def test_a_small_loss_of_orthogonality_is_repaired_and_a_gross_one_solved_again(monkeypatch, leak, fallbacks):
    inputs, real = Case.of(generate("rankdef", 3, 40, dtype=torch.float64)), torch.linalg.eigh

    def eigh(a, UPLO):
        values, vectors = real(a, UPLO)
        if len(a) == 3:
            vectors[1, :, 0] += leak * vectors[1, :, 1]
        return values, vectors

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    run = Executor(Torch(), inputs.problem())
    assert_solves(inputs, *run(inputs.a))
    assert run.fallbacks == fallbacks


@pytest.mark.parametrize("solver", [CusolverSyev(), CusolverSyevj()], ids=str)
def test_cusolver_is_for_gpus(solver):
    assert not solver.supports(Problem(torch.device("cpu"), torch.float32, 4, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
@pytest.mark.parametrize(
    "solver",
    [CusolverSyev(), CusolverSyev(chunk=3), CusolverSyev(streams=1), CusolverSyev(streams=3), CusolverSyevj()],
    ids=str,
)
def test_the_bare_routines_solve_and_leave_their_input(solver, dtype):
    for n, vectors in ((12, True), (40, True), (40, False)):
        inputs = Case.of(generate("dense(0)", 7, n, dtype=dtype)).to(GPU)
        a = inputs.a.clone()
        values, columns, info = solver.solve(a, inputs.problem(vectors))
        assert torch.equal(a, inputs.a) and not info.any()
        assert_solves(inputs, values, columns, promise(n, "fast"))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [24, 176, 512])
def test_cusolver_passes_the_check_on_ordinary_matrices(n):
    run = Executor(CusolverSyev(), Problem(GPU, torch.float32, 20, n))
    run(generate("dense(1)", 20, n, device=GPU))
    assert run.fallbacks <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("solver", [CusolverSyevj(sweeps=1), CusolverSyevj(tolerance=1e4)], ids=str)
def test_loosened_jacobi_is_checked_and_needs_vectors(solver):
    inputs = case(24, device=GPU)
    run = Executor(solver, inputs.problem())
    assert_solves(inputs, *run(inputs.a))
    assert run.fallbacks > 0
    assert not solver.supports(inputs.problem(vectors=False))


@pytest.mark.gpu
@pytest.mark.parametrize("solver", [CusolverSyev(), CusolverSyev(streams=2), CusolverSyevj()], ids=str)
def test_threads_on_side_streams_of_every_device(solver):
    def work(index):
        device = torch.device("cuda", index % torch.cuda.device_count())
        inputs = Case.of(generate("dense(0)", 6, 24, seed=index)).to(device)
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            a = torch.zeros_like(inputs.a)
            torch.cuda._sleep(20_000_000)  # A call on any other stream would see the zeros.
            values, vectors, _ = solver.solve(a.copy_(inputs.a), inputs.problem())
            assert_solves(inputs, values, vectors, promise(24, "fast"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))
