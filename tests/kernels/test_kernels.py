"""Our own kernels: their results in Triton's interpreter, their schedules, and what only a card can show."""

from itertools import groupby, product

import pytest
import torch
from contract import Case, assert_unaided, bits, case, launched, one_triangle
from hypothesis import example, given, settings
from hypothesis import strategies as st
from interpreter import interpreter, new_process

from eigh_autotune.accuracy import gate
from eigh_autotune.families import HARD, STRUCTURED, generate
from eigh_autotune.kernels.runtime.schedule import Buffer, Hardware, Queue, Schedule
from eigh_autotune.problem import Info, Problem, Solution
from eigh_autotune.solvers import BY_NAME, Jacobi, KernelSolver, Tridiagonal
from eigh_autotune.solvers.tridiagonal import FUSED, LARGEST
from eigh_autotune.tuning.space import Space

pytest.importorskip("triton")

GPU = torch.device("cuda", 0)
SINGLE, DOUBLE = torch.float32, torch.float64
COMPLEX = [torch.complex64, torch.complex128]
KERNELS = [kind for kind in BY_NAME.values() if issubclass(kind, KernelSolver)]
TELLING = ("dense(0)", "dense(12)", "ones_spiked", "clustered", "scattered", "tiny_and_huge")


@pytest.fixture(scope="module")
def interpret():
    with interpreter() as run:
        yield run


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(
    ("n", "dtype", "upper", "vectors", "names"),
    [
        (11, SINGLE, False, True, HARD),
        (9, DOUBLE, True, True, TELLING),
        (3, SINGLE, True, True, TELLING[:3]),
        (5, DOUBLE, False, False, TELLING[3:]),
        (19, SINGLE, True, False, TELLING[3:5]),
        (1, SINGLE, False, True, TELLING[:1]),
    ],
)
def test_small_matrices_keep_the_promise_when_interpreted(interpret, kind, n, dtype, upper, vectors, names):
    inputs = case(n, dtype, names=names)
    solver = kind.default(inputs.problem(vectors))
    assert_unaided(inputs, interpret(solver, one_triangle(inputs.a, upper), upper, vectors))


@pytest.mark.parametrize(
    ("n", "dtype", "upper", "vectors", "name"),
    [
        (67, DOUBLE, True, True, "scattered"),  # Streamed rows, a merge of unequal halves, decoupled rows put back.
        (65, SINGLE, True, False, "wilkinson_glued_rotated"),
        (129, DOUBLE, False, True, "dense(0)"),  # A column beyond the last panel.
        (65, torch.complex64, True, True, "dense(0)"),  # A column beyond the last panel.
        (37, torch.complex128, False, True, "scattered"),
        (131, SINGLE, False, True, "dense(2)"),  # Two levels of merges, with a panel of reflectors after each.
    ],
)
def test_the_stages_keep_the_promise_when_interpreted(interpret, n, dtype, upper, vectors, name):
    inputs = case(n, dtype, names=(name,))
    solver = Tridiagonal.default(inputs.problem(vectors))
    assert_unaided(inputs, interpret(solver, one_triangle(inputs.a, upper), upper, vectors))


@pytest.mark.parametrize(("diagonal", "scale"), [(0.0, 1.0), (1e-30, 1e30), (0.4, 1.0)])
def test_the_diagonal_need_not_tell_the_scale_when_interpreted(interpret, diagonal, scale):
    inputs = Case.of((generate("dense(0)", 1, 35)[0] * scale).fill_diagonal_(diagonal)[None])
    assert_unaided(inputs, interpret(Tridiagonal(fused=False), one_triangle(inputs.a, True), True, False))


def test_the_stages_find_the_values_of_a_small_matrix_when_interpreted(interpret):
    inputs = case(35, SINGLE, names=("scattered",))
    assert_unaided(inputs, interpret(Tridiagonal(fused=False), one_triangle(inputs.a, False), False, False))


@pytest.mark.parametrize(
    ("kind", "n", "entry"),
    [*product(KERNELS, (3, 9), [(-1, 0, torch.nan), (1, 1, -torch.inf)]), (Tridiagonal, 65, (-1, 0, torch.nan))],
)
def test_a_matrix_that_is_not_finite_spoils_no_other_when_interpreted(interpret, kind, n, entry):
    a, (row, column, value) = generate("dense(0)", 2, n), entry
    a[0, row, column] = value
    sound = Case.of(a[1:])
    values, vectors, info = interpret(kind.default(sound.problem()), a)
    assert info[0] == Info.NOT_FINITE and values[0].isnan().all() and vectors[0].isnan().all()
    assert_unaided(sound, Solution(values[1:], vectors[1:], info[1:]))


def schedule_of(problem, hardware):
    """`test_banded.py` has the other reduction."""
    return Tridiagonal.default(problem).model_copy(update={"reduction": "direct"}).schedule(problem, hardware)


def over_schedules(test):
    """Any problem on any card, with sizes drawn around the edges of tiles."""
    edges = st.builds(lambda tiles, past: 64 * tiles + past, st.integers(1, 66), st.integers(-1, 2))
    problems = st.builds(
        Problem,
        device=st.just(GPU),
        dtype=st.sampled_from([SINGLE, DOUBLE, *COMPLEX]),
        batch=st.integers(1, 5000),
        n=st.integers(1, 600) | edges,
        vectors=st.booleans(),
        accuracy=st.just("full"),
    )
    cards = st.builds(Hardware, st.just(90), st.integers(1, 200), st.sampled_from([99 * 1024, 227 * 1024]))
    test = example(Problem(GPU, SINGLE, 1, LARGEST), Hardware(90, 132, 227 * 1024))(test)
    return settings(max_examples=100, deadline=None, derandomize=True, database=None)(given(problems, cards)(test))


@over_schedules
def test_workspace_follows_the_input(problem, hardware):
    workspace = schedule_of(problem, hardware).workspace
    padded = max(16, 1 << (problem.n - 1).bit_length()) if problem.n <= FUSED else -(-problem.n // 128) * 128
    assert (
        workspace
        <= (4.5 if not problem.dtype.is_complex else 5 if problem.n > FUSED else 6.5)
        * problem._replace(n=padded).input_bytes
    )
    assert schedule_of(problem._replace(batch=10 * problem.batch), hardware).workspace <= 11 * workspace


def test_a_stages_scratch_is_given_to_the_next_and_other_room_is_not():
    schedule = Schedule(torch.complex64, Hardware(90, 132, 227 * 1024))
    kept = schedule.reserve(schedule.storage, 64)
    with schedule.scratch():
        first = schedule.reserve(schedule.real, 256)
    second = schedule.reserve(schedule.word, 64)
    assert (kept.offset, first.offset, second.offset, schedule.workspace) == (0, 512, 512, 1536)


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("n", [2, 3, 8, 15])
def test_padding_does_not_multiply_the_memory_of_many_tiny_matrices(kind, n):
    problem = Problem(GPU, SINGLE, 2_000_000, n)
    assert kind.default(problem).schedule(problem, Hardware(90, 132, 227 * 1024)).workspace <= 4 * problem.input_bytes


def is_one_launch(problem):
    return problem.n <= FUSED and Tridiagonal.default(problem).fused


def given_to(launch):
    return dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | launch.settings


def waits(launch):
    return launch.settings.get("launch_cooperative_grid", False)


@over_schedules
def test_programs_that_wait_for_each_other_all_fit_on_the_chip(problem, hardware):
    for launch in schedule_of(problem, hardware).launches:
        assert min(launch.grid) >= 1
        assert waits(launch) == (launch.kernel.__name__ == "_eliminate")
        if waits(launch):
            registers = 32 * launch.settings["num_warps"] * launch.settings["maxnreg"]
            assert launch.grid[0] <= 65536 // registers * hardware.processors and launch.grid[1] == 1


def eliminated(launch, batch):
    """Runs of matrices, each with its first row and the row that it stops at."""
    from eigh_autotune.kernels.tridiagonal.reduction.on_chip import messages

    given = given_to(launch)
    match launch.kernel.__name__:
        case "_reflect":
            return [(range(batch), given["k"], given["k"] - 1)]
        case "_eliminate":
            blocks = -(-given["top"] // 128)
            base, own = 128 * (blocks - 1), given["teams"] * blocks * (blocks + 1) // 2
            ahead, spare = divmod(launch.grid[0] - own, blocks * (blocks - 1) // 2)
            assert ahead >= 0 and spare == 0
            assert messages._fewest(given["BOUND"]) <= blocks - bool(ahead) and blocks <= given["BOUND"]
            runs = [(range(given["first"], given["end"]), given["top"], base), (range(ahead), base, base - 128)]
            return [(matrices, top, max(stop, given["floor"])) for matrices, top, stop in runs]
        case "_eliminate_alone":
            assert given["STOP"] <= given["ROWS"] - 64 < given["top"] <= given["ROWS"] <= given["SIZE"] + 64
            return [(range(batch), given["top"], given["STOP"])]
    return []


@over_schedules
def test_every_row_is_eliminated_once_and_in_order(problem, hardware):
    launches = schedule_of(problem, hardware).launches
    if is_one_launch(problem):
        assert len(launches) == 1
        return
    reached = torch.full((problem.batch,), problem.n - 1)
    for launch in launches:
        before = reached.clone()  # A launch may not rely on its own work.
        for matrices, top, stop in eliminated(launch, problem.batch):
            assert matrices.stop <= problem.batch and (before[matrices.start : matrices.stop] == top).all()
            reached[matrices.start : matrices.stop] = stop
    assert not reached.any()


@example(Problem(GPU, SINGLE, 1, 2048), Hardware(90, 132, 227 * 1024))
@example(Problem(GPU, torch.complex128, 16, 512), Hardware(90, 132, 227 * 1024))
@over_schedules
def test_every_panel_is_made_once_and_from_finished_reflectors(problem, hardware):
    made, parts, reached = [], 1 + problem.dtype.is_complex, torch.full((problem.batch,), problem.n - 1)
    for launch in schedule_of(problem, hardware).launches:
        for matrices, _, stop in eliminated(launch, problem.batch):
            reached[matrices.start : matrices.stop] = stop
        if launch.kernel.__name__ == "_factor":
            made += range(given_to(launch)["last"], given_to(launch)["last"] - launch.grid[0], -1)
            assert reached.max() <= made[-1] * 128 // parts
    count = -(-parts * (problem.n - 1) // 128) if problem.vectors and not is_one_launch(problem) else 0
    assert made[::-1] == list(range(count))


@example(Problem(GPU, torch.complex128, 4, 64), Hardware(90, 132, 227 * 1024))
@example(Problem(GPU, SINGLE, 4, 6000), Hardware(90, 132, 227 * 1024))
@over_schedules
def test_nothing_but_the_reduction_touches_what_the_side_queue_still_uses(problem, hardware):
    in_use = set()
    for launch in Tridiagonal.default(problem).schedule(problem, hardware).launches:
        if launch.queue is Queue.SIDE:
            in_use |= {given_to(launch)[name].offset for name in ("Work", "Panels")}
        elif launch.queue is Queue.JOINED:
            in_use.clear()
        elif launch.stage != "reduction":
            assert not in_use & {each.offset for each in launch.arguments if isinstance(each, Buffer)}


@pytest.mark.parametrize(("batch", "early"), [(1, True), (8, True), (200, False)])
def test_panels_start_during_the_reduction_only_if_the_chip_has_room(batch, early):
    launches = schedule_of(Problem(GPU, SINGLE, batch, 1024), Hardware(90, 132, 227 * 1024)).launches
    names = [launch.kernel.__name__ for launch in launches]
    assert (names.index("_factor") < names.index("_eliminate_alone")) == early


@over_schedules
def test_every_panel_is_applied_once_and_only_to_columns_that_are_there(problem, hardware):
    applied, parts = [], 1 + problem.dtype.is_complex
    reflectors = parts * (problem.n - 1)
    for launch in schedule_of(problem, hardware).launches:
        if launch.kernel.__name__ == "_apply":
            given = given_to(launch)
            applied += range(given["first_panel"], given["end_panel"])
            assert min(128 * len(applied), reflectors) <= given["entries"]
            assert (128 * len(applied) >= reflectors) == (given["entries"] == parts * given["N"])
    assert applied == list(range(-(-reflectors // 128) if problem.vectors and not is_one_launch(problem) else 0))


@over_schedules
def test_every_slice_takes_the_kernels_of_the_whole_batch(problem, hardware):
    from eigh_autotune.kernels.runtime.compiler import Variant

    def kernels(solver, size):
        launches = solver.schedule(problem, hardware, size).launches
        # How many launches the teams take depends on the slice, and what each computes does not.
        return [variant for variant, _ in groupby(Variant.of(launch, 90) for launch in launches)]

    for solver in [Tridiagonal.default(problem), *[Jacobi.default(problem)] * (problem.n <= 32)]:
        whole = kernels(solver, None)
        for size in {1, -(-problem.batch // 2), -(-problem.batch // 7)}:
            assert kernels(solver, size) == whole


@pytest.mark.parametrize("precision", ["reduced", "graded"])
@pytest.mark.parametrize(("dtype", "n"), [(SINGLE, 300), (DOUBLE, 300), (SINGLE, 30)])
def test_lower_precisions_are_for_the_fast_tier_alone(monkeypatch, dtype, n, precision):
    monkeypatch.setattr(KernelSolver, "supports", lambda solver, problem: solver.takes(problem))
    full = Problem(GPU, dtype, 8, n)
    fast, reduced = full._replace(accuracy="fast"), Tridiagonal(precision=precision)
    assert reduced.supports(fast) and not reduced.supports(full)
    settings = Space(Tridiagonal, full, "knobs", None).around(Tridiagonal.default(full))
    assert {each.precision for each in (Tridiagonal(), Tridiagonal.default(full), *settings)} == {"full"}
    launches = reduced.schedule(fast, Hardware(90, 132, 227 * 1024)).launches
    assert any(launch.settings.get("REDUCED") for launch in launches) == (dtype == SINGLE and n > FUSED)


def assert_meets_gate(inputs, solver=None, accuracy="full", vectors=True, **hardware):
    problem = inputs.problem(vectors, accuracy)
    schedule = (solver or Tridiagonal.default(problem)).schedule(problem, Hardware.of(GPU)._replace(**hardware))
    assert_unaided(inputs, launched(schedule, inputs.a, vectors), gate(problem.n, accuracy))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE, *COMPLEX])
def test_the_reductions_hand_over_at_any_row(dtype):
    """The fewer the processors, the more rows are streamed before a team or a lone program takes over."""
    inputs = case(421, dtype, GPU, TELLING + STRUCTURED)
    for processors in (0, 1, 3, 6):
        assert_meets_gate(inputs, processors=processors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype"), [(1025, SINGLE), (2049, SINGLE), (3072, SINGLE), (3600, SINGLE), (2048, DOUBLE)]
)
def test_large_matrices_meet_the_gate(n, dtype):
    assert_meets_gate(case(n, dtype, GPU, ("dense(0)", "dense(12)", "geometric", "clustered", "scattered")))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE, *COMPLEX])
@pytest.mark.parametrize("n", [65, 100, 200, 500, 1100, 2100])
def test_equal_entries_cost_no_orthogonality(n, dtype):
    """These sizes reach a lone program, small and large teams, and with wider entries the streamed rows."""
    inputs = case(n, dtype, GPU, STRUCTURED)
    solution = launched(schedule_of(inputs.problem(), Hardware.of(GPU)), inputs.a)
    limits = gate(n, "full")
    assert_unaided(inputs, solution, limits._replace(orthogonality=3) if dtype == DOUBLE else limits)


@pytest.mark.gpu
def test_equal_entries_meet_the_gate_in_the_longest_sums():
    assert_meets_gate(case(6000, SINGLE, GPU, ("householder_rank_ten",)))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "reduced", "graded"])
@pytest.mark.parametrize(("n", "lanes"), [(65, 1), (130, 4), (257, 1), (512, 1), (700, 4), (1153, 4)])
def test_every_family_meets_the_gate_of_each_precision(n, lanes, precision):
    solver = Tridiagonal(precision=precision, lanes=lanes)
    assert_meets_gate(case(n, SINGLE, GPU), solver, "full" if precision == "full" else "fast")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "reduced"])
@pytest.mark.parametrize("n", [258, 290, 321, 322, 449])
def test_every_family_meets_the_gate_with_rows_in_shared_memory(n, precision):
    """With few processors, these matrices count as a large batch."""
    solver = Tridiagonal(precision=precision)
    assert_meets_gate(case(n, SINGLE, GPU), solver, "full" if precision == "full" else "fast", processors=20)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1100, 3300])
def test_large_teams_add_up_products_of_any_size_the_same_way_each_time(n):
    """The first matrix's products are as large as its scale allows, and those of the next two nearly vanish."""
    a = torch.cat([generate(name, 1, n, device=GPU) for name in ("ones", "dense(12)", "dense(0)")])
    a[0] = (15.9 * a[0]).fill_diagonal_(1.99)
    a[2] *= 1e-9
    a[2, 0, 0] = 1
    assert_meets_gate(Case.of(a))
    schedule = schedule_of(Problem(GPU, SINGLE, len(a), n), Hardware.of(GPU))
    assert torch.equal(bits(launched(schedule, a).vectors), bits(launched(schedule, a).vectors))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [SINGLE, DOUBLE, *COMPLEX])
@pytest.mark.parametrize("n", [33, 64])
def test_the_stages_find_the_values_of_small_matrices(n, dtype):
    assert_meets_gate(case(n, dtype, GPU), Tridiagonal(fused=False), vectors=False)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["reduced", "graded"])
def test_large_matrices_meet_the_fast_gate_at_lower_precisions(precision):
    inputs = case(3600, SINGLE, GPU, ("dense(0)", "dense(12)", "clustered", "ones"))
    assert_meets_gate(inputs, Tridiagonal(precision=precision), "fast")


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "batch"), [(24, 9000), (421, 200), (421, 60)])
def test_bits_do_not_depend_on_the_place_in_the_batch(n, batch):
    """The batches are large enough for each program or team to take several matrices in turn."""
    some = case(n, SINGLE, GPU, (*TELLING, "dense(2)")).a
    picks = torch.arange(batch, device=GPU) % len(some)
    solution = launched(schedule_of(Problem(GPU, SINGLE, batch, n), Hardware.of(GPU)), some[picks])
    assert not solution.info.any()
    for result in solution[:2]:
        assert torch.equal(bits(result), bits(result[picks]))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "n", "dtype"),
    [
        (9000, 24, SINGLE),
        (200, 300, SINGLE),
        (90, 600, SINGLE),
        (30, 1100, SINGLE),
        (50, 500, DOUBLE),
        *((50, 500, dtype) for dtype in COMPLEX),
    ],
)
def test_bits_do_not_depend_on_the_slices(batch, n, dtype):
    problem, a = Problem(GPU, dtype, batch, n), generate("dense(1)", batch, n, dtype=dtype, device=GPU)
    solver, card = Tridiagonal.default(problem), Hardware.of(GPU)
    whole = launched(solver.schedule(problem, card), a)
    for size in (1, batch // 3, batch // 2):
        for part, expected in zip(launched(solver.schedule(problem, card, size), a[:size])[:2], whole, strict=False):
            assert torch.equal(bits(part), bits(expected[:size]))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [31, 577])
def test_every_value_of_every_knob_meets_the_gate(n):
    inputs = case(n, SINGLE, GPU, TELLING * 8)
    problem = inputs.problem()
    solvers = list(Space(Tridiagonal, problem, "knobs", None).around(Tridiagonal.default(problem)))
    assert solvers
    for solver in solvers:
        assert_meets_gate(inputs, solver)


def info_with_a_program_missing():
    """Two matrices, and a second team that is one short. The first team solves the first matrix undisturbed."""
    from eigh_autotune.kernels.tridiagonal.reduction.on_chip import resident

    resident.PATIENCE = type(resident.PATIENCE)(1 << 16)  # Some hundredths of a second.
    schedule = schedule_of(Problem(GPU, SINGLE, 2, 301, vectors=False), Hardware.of(GPU))
    ((index, launch),) = [(index, launch) for index, launch in enumerate(schedule.launches) if waits(launch)]
    assert launch.grid == (12, 1) and given_to(launch)["teams"] == 2
    schedule.launches[index] = launch._replace(grid=(11, 1))
    return launched(schedule, generate("dense(0)", 2, 301).to(GPU), vectors=False).info.tolist()


@pytest.mark.gpu
def test_a_team_that_hears_nothing_gives_up():
    with new_process() as process:
        assert process.submit(info_with_a_program_missing).result() == [Info.SOLVED, Info.FAILED]
