"""One suite for every solver in the list, run through the executor with the solver's default knobs."""

import gc
from contextlib import contextmanager
from itertools import product
from unittest import mock

import pytest
import torch
from contract import EVERY_FAMILY, Case, assert_solves, bits, case, one_triangle
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eigh_autotune.accuracy import gate, measure, promise
from eigh_autotune.execution.executor import SLICE_BYTES, Executor
from eigh_autotune.families import generate
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers import BY_NAME, KernelSolver, cusolver

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
SIZES = (24, 72)  # Either side of the size at which solvers and the result check change method.
KERNELS = [name for name, kind in BY_NAME.items() if issubclass(kind, KernelSolver)]
TELLING = ("dense(12)", "mirrored(12)", "ones", "ones_spiked", "clustered", "scattered")


def can_support(name, problem):
    """Whether the solver supports the problem given a recent card and libraries. Needs no GPU."""
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
        mock.patch.multiple(cusolver, _installed=lambda: True, version=lambda: (12, 0, 0)),
    ):
        return BY_NAME[name].default(problem).supports(problem)


def on_gpu(cases):
    """Those of the (name, batch, n) that a GPU can support in fp32."""
    return [(name, batch, n) for name, batch, n in cases if can_support(name, Problem(GPU, torch.float32, batch, n))]


def over_solvers(sizes, dtypes=(torch.float32,), modes=((True, "full"),)):
    """Parametrises a test over each solver and each problem that it can support."""
    rows = []
    for device, n, dtype, (vectors, accuracy), name in product((CPU, GPU), sizes, dtypes, modes, BY_NAME):
        problem = Problem(device, dtype, len(EVERY_FAMILY), n, vectors, accuracy)
        if can_support(name, problem):
            label = f"{name}-{device.type}-{n}-{str(dtype)[6:]}-{accuracy}-{'vectors' if vectors else 'values'}"
            rows.append(pytest.param(name, problem, id=label, marks=[pytest.mark.gpu] if device == GPU else []))
    return pytest.mark.parametrize(("name", "problem"), rows)


def executor(name, problem):
    solver = BY_NAME[name].default(problem)
    if not solver.supports(problem):
        pytest.skip(f"{name} does not support this problem on this machine")
    return Executor(solver, problem)


def prepare(name, problem, names=EVERY_FAMILY):
    return executor(name, problem._replace(batch=len(names))), case(problem.n, problem.dtype, problem.device, names)


def assert_keeps_promise(run, inputs, upper):
    problem = run.problem
    values, vectors = run(one_triangle(inputs.a, upper), upper)
    assert (vectors is not None) == problem.vectors
    # Nothing checks a kernel's results when it runs, so it has to meet the tuner's gate unaided.
    kernel = isinstance(run.solver, KernelSolver)
    assert_solves(inputs, values, vectors, (gate if kernel else promise)(problem.n, problem.accuracy, problem.device))
    assert not (kernel and run.fallbacks), f"{run.fallbacks} matrices were solved again"


def same_bits(first, second):
    return all(torch.equal(bits(x), bits(y)) for x, y in zip(first[:2], second[:2], strict=True))


@over_solvers(SIZES, DTYPES, tuple(product((True, False), ("full", "fast"))))
def test_every_family_in_both_triangles(name, problem):
    run, inputs = prepare(name, problem)
    for upper in (False, True):
        assert_keeps_promise(run, inputs, upper)


@over_solvers((1, 2, 3, 31, 32, 33, 127, 129, 176, 257, 512, 513))
def test_sizes_around_tile_edges(name, problem):
    names = EVERY_FAMILY
    if problem.device == CPU and problem.n > 100:
        names = {512: TELLING[:4], 513: TELLING[-1:]}.get(problem.n, TELLING)
    run, inputs = prepare(name, problem, names)
    assert_keeps_promise(run, inputs, upper=problem.n % 2 == 1)


@over_solvers((24,), (torch.float32, torch.float64), ((True, "fast"),))
def test_ordinary_matrices_are_solved_by_the_solver_itself(name, problem):
    run = executor(name, problem)
    run(generate("dense(0)", problem.batch, problem.n, dtype=problem.dtype, device=problem.device))
    assert run.fallbacks <= problem.batch // 20


@over_solvers(SIZES)
def test_layout_and_settings_change_no_bit(name, problem):
    run = executor(name, problem)
    a = generate("mixed", problem.batch, problem.n, device=problem.device)
    expected = run(a)
    lower = one_triangle(a, upper=False)
    unaligned = torch.empty(a.numel() + 1, device=a.device)[1:].view_as(a).copy_(lower)
    spaced = torch.stack([lower, lower], 3)[..., 0]
    for variant in (unaligned, spaced, lower.mT.contiguous().mT):
        before = variant.clone()
        assert same_bits(run(variant), expected)
        assert torch.equal(bits(variant), bits(before))

    precision, state = torch.get_float32_matmul_precision(), torch.get_rng_state()
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(a.device.type), torch.device("meta"):
            result = run(a)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_default_dtype(torch.float32)
    assert same_bits(result, expected)
    assert torch.equal(torch.get_rng_state(), state)


@over_solvers(SIZES)
def test_a_matrix_that_is_not_finite_is_named_and_spoils_no_other(name, problem):
    run = executor(name, problem)
    a = generate("dense(1)", problem.batch, problem.n, device=problem.device)
    a[9] = a[9].diag().diag()
    a[5, -1, 0], a[7, 3, 2], a[9, 4, 4] = torch.nan, -torch.inf, torch.inf
    with pytest.raises(torch.linalg.LinAlgError, match=r"Batch element 5\b.*NaN or Inf"):
        run(a)
    values, vectors, info = run.launch(a)
    assert (info.dtype, info.device) == (torch.int32, a.device)
    broken, solved = info == Info.NOT_FINITE, info == Info.SOLVED
    assert torch.where(broken)[0].tolist() == [5, 7, 9]
    assert values[broken].isnan().all() and vectors[broken].isnan().all()
    assert measure(a[solved], values[solved], vectors[solved]).excess(promise(problem.n, "full")) is None
    if isinstance(run.solver, KernelSolver):
        assert solved.sum() == problem.batch - 3
    assert_keeps_promise(run, Case.of(generate("dense(1)", problem.batch, problem.n, device=a.device)), upper=False)


@over_solvers((3, 24), (torch.float32, torch.float64))
@settings(max_examples=8, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(
    seed=st.integers(0, 2**31),
    density=st.sampled_from([0.03, 0.2, 1.0]),
    decades=st.integers(0, 15),
    place=st.floats(-0.95, 0.9),
    whole=st.booleans(),
    shift=st.sampled_from([0, 1, -1e4]),
    upper=st.booleans(),
)
def test_any_pattern_grading_and_scale(name, problem, seed, density, decades, place, whole, shift, upper):
    run, (batch, n) = executor(name, problem), problem[2:4]
    generator = torch.Generator().manual_seed(seed)
    a = generate("dense(0)", batch, n, dtype=torch.float64, seed=seed)
    a = (a.round() if whole else a) * (torch.rand(batch, n, n, generator=generator) < density)
    grading = 10 ** (-decades * torch.rand(batch, n, 1, generator=generator, dtype=torch.float64))
    a = (grading * a * grading.mT).tril() + shift * torch.eye(n)
    a = a + a.tril(-1).mT
    a = a / a.abs().amax((1, 2), keepdim=True).clamp(min=1e-300) * torch.finfo(problem.dtype).max ** place
    assert_keeps_promise(run, Case.of(a.to(problem.dtype)).to(problem.device), upper)


def peak_memory(run, a):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = run(a)
    return result, torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "batch", "n"),
    on_gpu([*product(BY_NAME, [40000], [3]), *product([*KERNELS, "cusolver_syevj"], [2000000], [4])]),
)
def test_very_many_tiny_matrices_take_bounded_memory(name, batch, n):
    run = executor(name, Problem(GPU, torch.float32, batch, n))
    some = case(n, device=GPU)
    picks = torch.arange(batch, device=GPU) % len(some.a)
    a = some.a[picks]
    (values, vectors), peak = peak_memory(run, a)
    assert peak <= (3 * a.nbytes if name in KERNELS else 3 * a.nbytes + 1.25 * SLICE_BYTES)
    assert measure(a, values, vectors, some.exact[picks]).excess(promise(n, "full")) is None
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_batch_of_more_than_2_to_the_31_elements():
    some = case(32, device=GPU)
    count, repeats = len(some.a), 2**31 // some.a.numel() + 2
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 26 << 30:
        pytest.skip("needs 26 GiB of free memory")
    a = some.a.repeat(repeats, 1, 1)
    for name in KERNELS:
        run = executor(name, Problem(GPU, torch.float32, len(a), 32))
        values, vectors = run(a)
        assert run.fallbacks == 0
        for start in (0, repeats // 2 * count, len(a) - count):
            assert_solves(some, values[start : start + count], vectors[start : start + count])
        assert measure(a, values, None, some.exact.repeat(repeats, 1)).value <= promise(32, "full").value
        del values, vectors
    del a
    torch.cuda.empty_cache()


@contextmanager
def only_free(size):
    """Leaves torch's allocator `size` bytes, after filling the holes in what it holds."""
    total, hogs = torch.cuda.mem_get_info()[1], []
    gc.collect()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    try:
        torch.cuda.set_per_process_memory_fraction(held / total)
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                hogs.append(torch.empty(4 << 20, dtype=torch.uint8, device=GPU))
        torch.cuda.set_per_process_memory_fraction((held + size) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch", "n"), on_gpu(product([*KERNELS, "cusolver_syev"], [1024], [176, 300])))
def test_little_memory_means_slices_and_none_means_torchs_error(name, batch, n):
    run = executor(name, Problem(GPU, torch.float32, batch, n))
    a = generate("dense(1)", batch, n, device=GPU)
    expected, needed = peak_memory(run, a)
    with only_free(0), pytest.raises(torch.OutOfMemoryError):
        run(a)
    with only_free((a.nbytes + needed) // 2):
        values, vectors = run(a)
    assert measure(a, values, vectors).excess(promise(n, "full")) is None
    assert name not in KERNELS or same_bits((values, vectors), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "calls"), [*((name, 10000) for name in KERNELS), ("cusolver_syevj", 500)])
def test_calls_leak_nothing(name, calls):
    run = executor(name, Problem(GPU, torch.float32, len(EVERY_FAMILY), 24))
    a = generate("dense(1)", len(EVERY_FAMILY), 24, device=GPU)

    def held_after(count):
        for _ in range(count):
            run(a)
        gc.collect()
        return torch.cuda.memory_allocated(), len(gc.get_objects())

    (memory, objects), (later_memory, later_objects) = held_after(10), held_after(calls)
    assert later_memory <= memory
    assert later_objects < objects + 100


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "batch", "n"), on_gpu(product(KERNELS, [len(EVERY_FAMILY)], SIZES)))
def test_launch_can_be_captured_and_replayed_on_new_data(name, batch, n):
    run, inputs = prepare(name, Problem(GPU, torch.float32, batch, n))
    a = torch.zeros_like(inputs.a)
    run.launch(a)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values, vectors, info = run.launch(a)
    a.copy_(inputs.a)
    graph.replay()
    assert not info.any()
    assert_solves(inputs, values, vectors)
