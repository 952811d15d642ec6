"""The reduction through a band."""

import pytest
import torch
from contract import assert_solves, assert_unaided, bits, case, launched, one_triangle
from hypothesis import given, settings
from hypothesis import strategies as st
from interpreter import HARDWARE, interpreter

from eigh_autotune import Tridiagonal, eigh
from eigh_autotune.accuracy import gate
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.measure import gate as probing
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers.tridiagonal import BANDED as SMALLEST
from eigh_autotune.solvers.tridiagonal import LARGEST

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)
H100 = Hardware(90, 132, 227 * 1024)
DTYPES = [torch.float32, torch.float64, torch.complex64, torch.complex128]
BANDED = Tridiagonal(reduction="banded")


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as run:
        yield run


def kernels_of(schedule):
    return {launch.kernel.__name__ for launch in schedule.launches}


def on_the_card(a, vectors=True, upper=False, whole=None):
    problem = Problem(GPU, a.dtype, whole or len(a), a.shape[-1], vectors)
    schedule = BANDED.schedule(problem, Hardware.of(GPU), len(a))
    assert "chase" in kernels_of(schedule)
    return launched(schedule, one_triangle(a, upper), vectors, upper)


@pytest.mark.parametrize(
    ("n", "dtype", "name"), [(190, torch.float32, "dense(2)"), (120, torch.complex128, "scattered")]
)
def test_the_products_around_the_chains_keep_the_promise_when_interpreted(interpret, n, dtype, name):
    inputs = case(n, dtype, names=(name,))
    assert_unaided(inputs, interpret(BANDED, one_triangle(inputs.a, False), hardware=HARDWARE._replace(processors=2)))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(DTYPES), st.integers(1, 20), st.integers(SMALLEST + 1, 6000), st.integers(1, 200))
def test_each_matrix_gets_a_team_that_fits_on_the_chip(dtype, batch, n, processors):
    schedule = BANDED.schedule(Problem(GPU, dtype, batch, n), H100._replace(processors=processors))
    served = {}
    for launch in schedule.launches:
        if launch.kernel.__name__ in ("chase", "reflect_panel"):
            registers = 32 * launch.settings["num_warps"] * launch.settings["maxnreg"]
            assert launch.grid[0] * launch.grid[1] <= 65536 // registers * processors
            first, step = launch.arguments[0], (launch.kernel.__name__, launch.arguments[-2])
            served.setdefault(step, []).extend(range(first, first + launch.grid[1]))
    assert all(matrices == list(range(batch)) for matrices in served.values())
    assert served or "_sweep" in kernels_of(schedule)


@pytest.mark.parametrize(
    ("dtype", "n", "is_banded"),
    [
        (torch.float32, 3000, False),
        (torch.float32, 6000, True),
        (torch.float32, LARGEST, True),
        (torch.float64, 16384, True),
        (torch.complex64, 8192, True),
    ],
)
def test_large_matrices_go_through_a_band_within_five_times_their_memory(dtype, n, is_banded):
    problem = Problem(GPU, dtype, 1, n)
    schedule = Tridiagonal.default(problem).schedule(problem, H100)
    assert ("chase" in kernels_of(schedule)) == is_banded
    assert schedule.workspace + problem.input_bytes <= 5 * problem.input_bytes


def test_a_subset_needs_the_direct_reduction():
    problem = Problem(GPU, torch.float32, 30, 1500, vectors=False)
    assert "chase" not in kernels_of(BANDED.schedule_subset(problem, H100, 30, range(4)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_family_meets_the_gate(dtype):
    inputs = case(1153, dtype, GPU)
    assert_unaided(inputs, on_the_card(inputs.a, upper=dtype.is_complex), gate(1153, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "vectors"), [(1025, True), (1280, True), (1087, False)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_edges_of_tiles_and_values_alone(dtype, n, vectors):
    inputs = case(n, dtype, GPU, ("dense(0)", "scattered"))
    assert_unaided(inputs, on_the_card(inputs.a, vectors), gate(n, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_bits_depend_on_neither_the_neighbours_nor_the_slices(dtype):
    a = generate("dense(0)", 1, 1100, dtype=dtype, device=GPU).repeat(40, 1, 1)
    a[1, -1, 0] = torch.nan
    whole, alone = on_the_card(a), on_the_card(a[:1], whole=40)
    assert whole.info.tolist() == [Info.SOLVED, Info.NOT_FINITE] + [Info.SOLVED] * 38
    for many, one in zip(whole[:2], alone[:2], strict=True):
        assert (bits(many[whole.info == Info.SOLVED]) == bits(one)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_that_cancels_to_noise_within_a_panel(dtype):
    inputs = case(1100, dtype, GPU, ("rankdef",) * 16)
    assert_unaided(inputs, on_the_card(inputs.a), gate(1100, "full"))


@pytest.mark.gpu
def test_equal_entries_far_below_the_norm_keep_their_last_bits():
    inputs = case(12000, torch.float32, GPU, ("arrow_last",))
    assert_unaided(inputs, on_the_card(inputs.a, vectors=False))


@pytest.mark.gpu
def test_a_hermitian_matrix_that_is_real_gets_real_vectors():
    a = generate("dense(0)", 1, 1100, device=GPU).to(torch.complex64)
    assert not on_the_card(a).vectors.imag.any()


@pytest.mark.gpu
def test_a_large_matrix_through_the_public_function():
    inputs = case(5001, torch.float32, GPU, ("clustered",))
    assert_solves(inputs, *eigh(inputs.a), gate(5001, "full"))


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["direct", "banded"])
def test_rows_past_two_to_the_thirteenth(reduction):
    problem = Problem(GPU, torch.float32, 1, 8201)
    assert probing.fault(problem, probing.kernel_errors(Executor(Tridiagonal(reduction=reduction), problem))) is None
