"""Look-up, modes, replicas, limits and logging, within one process."""

import errno
import gc
import io
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from stand_ins import CPU, Tiled, assert_solves, make_plan, shape, store, use_solvers

from eigh_autotune import JacobiCPU, eigh
from eigh_autotune.accuracy import Errors
from eigh_autotune.dispatch import first_use, select, state
from eigh_autotune.foundation import settings
from eigh_autotune.measure.trials import Bench
from eigh_autotune.plans.format import Key
from eigh_autotune.plans.store import Store
from eigh_autotune.solvers.torch_eigh import Torch
from eigh_autotune.tuning import SearchError, TooSlowError
from eigh_autotune.tuning import search as search_module

TUNED = Torch(chunk=77)
OLD_LIBRARIES = {"torch": "2.0.0"}


@pytest.fixture(autouse=True)
def shipped(monkeypatch, tmp_path):
    monkeypatch.setattr(Store, "shipped", tmp_path / "shipped")
    return Store.shipped


@pytest.fixture
def searches(monkeypatch):
    """Stands in for the search: each takes its whole budget on dispatch's clock, and finds `TUNED`."""
    calls = []

    def search(problem, budget, **options):
        calls.append(SimpleNamespace(problem=problem, budget=budget, **options))
        return make_plan(problem, TUNED)

    use_solvers(monkeypatch, Tiled)
    monkeypatch.setattr(search_module, "search", search)
    monkeypatch.setattr(first_use, "time", SimpleNamespace(monotonic=lambda: sum(call.budget for call in calls)))
    return calls


@pytest.fixture(params=["deterministic", "distributed"])
def become_replica(request):
    def become():
        if request.param == "deterministic":
            torch._C._set_deterministic_algorithms(True)
        else:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)

    yield become
    torch._C._set_deterministic_algorithms(False)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_one_search_serves_a_bucket_and_a_warm_hit_touches_nothing(searches, monkeypatch):
    first = select.executor(shape(5))
    assert first.solver == select.executor(shape(8)).solver == TUNED
    assert len(searches) == 1
    monkeypatch.setattr(select, "Store", None)
    monkeypatch.setattr(select, "Key", None)
    monkeypatch.setattr(select, "look_up", None)
    assert select.executor(shape(5)) is first


@pytest.mark.parametrize("other", [{"n": 10}, {"vectors": False}, {"dtype": torch.float64}, {"batch": 17}])
def test_each_kind_of_problem_and_each_far_shape_has_a_plan_of_its_own(searches, other):
    select.executor(shape())
    select.executor(shape(**other))
    assert len(searches) == len(store.listing()) == 2


def test_pinned_comes_before_cache_before_shipped(searches, shipped, tmp_path):
    folders = {"shipped": shipped, "cache": None, "pinned": tmp_path / "pinned"}
    for chunk, (source, folder) in enumerate(folders.items(), 1):
        path = store.write(make_plan(shape(), Torch(chunk=chunk), diagonal_shortcut=True), folder)
        select.reset()
        settings.configure(plans=[folders["pinned"]])
        executor, explanation = select.executor(shape()), select.explain(shape())
        assert (executor.solver.chunk, executor.diagonal_shortcut) == (chunk, True)
        assert (explanation.source, explanation.path) == (source, path)
    settings.configure(plans=path.parent)
    assert select.explain(shape()).source == "pinned"
    assert searches == []


def test_a_mistyped_pinned_folder_is_reported(searches, caplog, tmp_path):
    settings.configure(plans=tmp_path / "typo")
    select.executor(shape())
    (warning,) = warnings_in(caplog)
    assert "typo does not exist" in warning


@pytest.mark.parametrize(("batch", "n", "tunes"), [(16, 20, False), (64, 12, False), (16, 32, True), (256, 16, True)])
@pytest.mark.parametrize("source", ["shipped", "cache"])
def test_a_close_plan_makes_a_search_needless(searches, shipped, source, batch, n, tunes):
    store.write(make_plan(shape(16, 16), Tiled(warps=4)), shipped if source == "shipped" else None)
    solver = select.executor(shape(batch, n)).solver
    borrowed = Tiled(tile=Tiled.default(shape(batch, n)).tile, warps=4)
    assert solver == (TUNED if tunes else borrowed)
    assert [call.seeds for call in searches] == [[borrowed]] * tunes


def test_a_close_plan_that_confirms_its_own_default_leaves_another_default_alone(searches, shipped, monkeypatch):
    monkeypatch.setattr(Tiled, "preference", classmethod(lambda _, problem: 0 if problem.n <= 16 else 9))
    store.write(make_plan(shape(16, 16), Tiled(warps=4)), shipped)
    assert [select.executor(shape(16, n)).solver.name for n in (14, 18)] == ["tiled", "torch"]
    assert not searches


def test_a_first_use_of_a_very_large_matrix_does_not_search(searches):
    assert [select.explain(shape(1, n)).would_tune for n in (8192, 8193)] == [True, False]


def test_a_plan_that_fills_the_device_serves_larger_batches_and_a_full_plan_the_fast_tier(searches):
    store.write(make_plan(shape(64, 512), TUNED))
    store.write(make_plan(shape(64, 128), TUNED))
    served = {shape(2**20, 512): True, shape(64, 128, accuracy="fast"): True, shape(2**20, 128): False}
    assert {problem: not select.explain(problem).would_tune for problem in served} == served
    store.write(make_plan(shape(accuracy="fast"), TUNED))
    assert select.explain(shape()).plan is None


def test_an_unfinished_cached_plan_does_not_keep_its_neighbours_from_searching(searches):
    store.write(make_plan(shape(n=7), cut_short=True, provisional=True))
    assert select.executor(shape()).solver == TUNED


def test_a_borrower_leaves_what_pays_only_at_the_plans_own_scale():
    store.write(make_plan(shape(2**16, 3), JacobiCPU()))
    store.write(make_plan(shape(1, 400), diagonal_shortcut=True))
    assert [select.explain(shape(batch, 3)).solver.name for batch in (1, 2**15)] == ["torch", "jacobi_cpu"]
    assert [select.explain(shape(1, n)).diagonal_shortcut for n in (110, 390)] == [False, True]


@pytest.mark.parametrize(("gain", "total", "count"), [(1.04, None, 3), (2, None, 7), (1.04, 100, 7)])
def test_a_process_stops_searching_when_searches_gain_nothing(monkeypatch, caplog, gain, total, count):
    def search(problem, budget, **options):
        trial = make_plan(problem).model_dump(include={"solver", "revision", "knobs", "errors"})
        return make_plan(problem, trials=[trial | {"outcome": "timed", "milliseconds": gain}])

    monkeypatch.setattr(search_module, "search", search)
    settings.configure(total_budget=total)
    for power in range(4, 11):
        select.executor(shape(n=2**power))
    assert (len(store.listing()), len(store.missed(CPU))) == (count, 7 - count)
    assert caplog.text.count("gained nothing") == (count < 7)


def test_a_call_does_not_wait_for_another_threads_search_at_another_shape(monkeypatch):
    def search(problem, budget, **options):
        with ThreadPoolExecutor(1) as pool:
            assert_solves(pool.submit(select.executor, shape(n=50)).result(timeout=20), shape(n=50))
        return make_plan(problem, TUNED)

    monkeypatch.setattr(search_module, "search", search)
    assert select.executor(shape()).solver == TUNED
    assert store.missed(CPU) == [shape(n=50)]


@pytest.mark.parametrize(("gain", "warps"), [(1.03, 1), (1.2, 4)])
def test_a_borrower_takes_only_knobs_that_gained_enough(searches, shipped, gain, warps):
    trials = [
        make_plan(shape(), solver).model_dump(include={"solver", "revision", "knobs", "errors"})
        | {"outcome": "timed", "milliseconds": milliseconds}
        for solver, milliseconds in [(Tiled(), gain), (Tiled(warps=4), 1.0)]
    ]
    store.write(make_plan(shape(), Tiled(warps=4), trials=trials), shipped)
    assert [select.executor(shape(n=n)).solver.warps for n in (6, 7)] == [4, warps]


def test_another_devices_shipped_plans_only_seed_the_search(searches, shipped):
    key = Key.of(shape())
    key = key.model_copy(update={"device": key.device.model_copy(update={"name": "Another"})})
    store.write(make_plan(shape(), Tiled(warps=2), key=key), shipped)
    assert select.executor(shape()).solver == TUNED
    assert searches[0].seeds == [Tiled(warps=2)]


def test_replay_borrows_the_nearest_plan_that_supports_the_shape(searches):
    settings.configure(mode="replay")
    for n, solver in {8: Torch(chunk=8), 40: Tiled(tile=64), 100: Torch(chunk=100)}.items():
        store.write(make_plan(shape(n=n), solver))
    expected = {9: Torch(chunk=8), 39: Tiled(tile=64), 41: Torch(chunk=100), 500: Torch()}
    assert {n: select.executor(shape(n=n)).solver for n in expected} == expected
    assert sorted(problem.n for problem in store.missed(CPU)) == list(expected)
    assert searches == []


def test_a_plan_whose_solver_does_not_support_its_key_is_never_run(searches, caplog):
    store.write(make_plan(shape(n=50), Tiled()))
    assert select.executor(shape(n=50)).solver == TUNED
    assert len(warnings_in(caplog)) == 1


def test_strict_raises_on_a_miss_even_beside_a_close_plan(searches, shipped):
    store.write(make_plan(shape(n=7)), shipped)
    settings.configure(mode="strict")
    with pytest.raises(select.MissingPlanError, match=r"4x6 float32.*eigh-tune"):
        select.executor(shape())
    assert store.missed(CPU) == [shape()]
    select.tune(shape())
    assert select.executor(shape()).solver == TUNED


def test_off_uses_no_plan(searches):
    select.executor(shape())
    with settings.configure(mode="off"):
        assert select.executor(shape()).solver == Torch()
        assert "off" in str(select.explain(shape()))
    assert select.executor(shape()).solver == TUNED


def test_explain_never_tunes_or_writes_and_tells_the_evidence(searches):
    assert select.explain(shape()).would_tune
    assert searches == list(settings.current().cache.iterdir()) == []
    other = {"solver": "tiled", "revision": 1, "knobs": {}, "outcome": "timed", "milliseconds": 3}
    trials = [other, other | {"outcome": "inaccurate", "reason": "residual 99 exceeds 10"}]
    path = store.write(make_plan(shape(), TUNED, trials=trials, baseline={"solver": "torch", "milliseconds": 2.5}))
    text = str(select.explain(shape()))
    for fact in ("4x6 float32", "chunk=77", str(path), "1 ms", "2.50x", "residual 0.5", "tiled: 3 ms", "99 exceeds"):
        assert fact in text


def test_tune_keeps_a_finished_plan_unless_forced_and_replaces_warm_executors(searches):
    store.write(plan := make_plan(shape()))
    assert select.executor(shape()).solver == Torch()
    assert select.tune(shape()) == plan
    select.tune(shape(), 7, force=True)
    assert [call.budget for call in searches] == [7]
    assert select.executor(shape()).solver == TUNED
    with pytest.raises(ValueError, match="budget"):
        select.tune(shape(), -1)


def test_only_the_users_own_provisional_plan_is_resumed(searches, shipped):
    store.write(make_plan(shape(n=30), cut_short=True, provisional=True), shipped)
    store.write(plan := make_plan(shape(), cut_short=True, provisional=True))
    with settings.configure(mode="replay"):
        select.executor(shape())
    select.executor(shape(n=30))
    assert searches == []
    select.executor(shape())
    assert [call.previous for call in searches] == [plan]


@pytest.mark.parametrize(("source", "n", "resumes"), [("cache", 6, True), ("cache", 50, False), ("pinned", 6, False)])
def test_a_cached_plan_goes_on_for_a_solver_that_it_never_met(searches, tmp_path, source, n, resumes):
    trial = make_plan(shape()).model_dump(include={"solver", "revision", "knobs", "errors"}) | {"outcome": "timed"}
    store.write(plan := make_plan(shape(n=n), trials=[trial]), tmp_path / "pinned" if source == "pinned" else None)
    settings.configure(plans=tmp_path / "pinned" if source == "pinned" else None)
    assert select.explain(shape(n=n)).would_tune == resumes
    assert select.executor(shape(n=n)).solver == (TUNED if resumes else Torch())
    assert [call.previous for call in searches] == [plan] * resumes


def test_unmoved_knobs_wait_for_tune_and_pause_no_later_process(searches):
    store.write(plan := make_plan(shape(), cut_short=True))
    assert select.executor(shape()).solver == Torch()
    assert searches == []
    select.tune(shape())
    assert [call.previous for call in searches] == [plan]


@pytest.mark.parametrize("passes", [True, False])
def test_an_edited_plan_goes_through_the_gate_and_disowns_its_figures(searches, monkeypatch, passes):
    measured = make_plan(shape())
    trial = measured.model_dump(include={"solver", "revision", "knobs", "milliseconds", "errors"}) | {
        "outcome": "timed"
    }
    assert not make_plan(shape(), trials=[trial]).is_edited
    store.write(make_plan(shape(), Tiled(), trials=[trial]))
    assert "measured with another solver" in str(select.explain(shape()))
    monkeypatch.setattr(Bench, "errors", lambda *call: Errors(0.1 if passes else 1e3, 0, 0, 0))
    assert select.executor(shape()).solver == (Tiled() if passes else TUNED)


def test_a_stale_plan_is_checked_once_and_kept(searches, monkeypatch):
    checks, errors = [], Bench.errors
    monkeypatch.setattr(Bench, "errors", lambda *call: checks.append(call) or errors(*call))
    path = store.write(plan := make_plan(shape(), Torch(chunk=3), versions=OLD_LIBRARIES))
    for _ in range(2):
        select.reset()
        assert select.executor(shape()).solver == Torch(chunk=3)
    assert (len(checks), searches, store.read(path)) == (1, [], plan)


def test_a_stale_plan_that_fails_its_check_is_replaced(searches, monkeypatch, caplog):
    monkeypatch.setattr(Bench, "errors", lambda *call: Errors(1e3, 0, 0, 0))
    store.write(make_plan(shape(), versions=OLD_LIBRARIES))
    assert select.executor(shape()).solver == TUNED
    (warning,) = warnings_in(caplog)
    assert "residual" in warning


def test_replicas_use_only_pinned_shipped_and_adopted_plans(searches, shipped, become_replica, caplog):
    store.write(make_plan(shape(n=20), Torch(chunk=5)), shipped)
    assert select.executor(shape()).solver == TUNED
    become_replica()
    select.tune(shape(n=3))
    assert [select.executor(shape(n=n)).solver.chunk for n in (6, 20, 3)] == [5, 5, Torch().chunk]
    assert len(searches) == 2
    assert caplog.text.count("replicas and reruns agree") == 1

    select.adopt(shape(), make_plan(shape(), Tiled()))
    assert select.executor(shape()).solver == Tiled()
    with pytest.raises(ValueError, match="does not serve"):
        select.adopt(shape(n=7), make_plan(shape()))
    settings.configure(mode="tune")
    assert select.executor(shape(n=3)).solver == TUNED
    assert select.explain(shape(n=3), fixed=True).solver == Torch()


def test_a_replica_short_of_memory_raises_where_a_library_would_give_other_bits(searches, become_replica, monkeypatch):
    def solve(self, a, problem):
        if len(a) > 2:
            raise torch.OutOfMemoryError("no room")
        return Torch().solve(a, problem)

    monkeypatch.setattr(Tiled, "solve", solve)
    assert_solves(select.executor(shape(), "tiled"), shape())
    become_replica()
    with pytest.raises(torch.OutOfMemoryError):
        assert_solves(select.executor(shape(), "tiled"), shape())


def test_capture_never_tunes_and_needs_a_capturable_solver(searches):
    store.write(make_plan(shape(n=7)))
    assert select.executor(shape(), capturing=True).solver == Tiled()
    assert select.executor(shape(n=7), capturing=True).solver == Tiled()
    assert searches == []
    for problem, solver in [(shape(n=50), None), (shape(), "torch")]:
        with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
            select.executor(problem, solver, capturing=True)


def test_a_forced_solver_is_run_or_refused_with_the_choices(searches):
    assert select.executor(shape(n=20), " TILED ").solver == Tiled(tile=32)
    assert select.executor(shape(), Tiled(warps=2)).solver == Tiled(warps=2)
    for solver in ("tilde", 3, ["tiled"], Tiled):
        with pytest.raises(ValueError, match="torch, tiled"):
            select.executor(shape(), solver)
    with pytest.raises(ValueError, match=r"does not support 4x50.*these do: torch$"):
        select.executor(shape(n=50), "tiled")
    assert searches == []


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "name"), [(3, "jacobi"), (8, "jacobi"), (9, "tridiagonal"), (512, "tridiagonal")])
def test_own_kernels_are_preferred_on_a_gpu(n, name):
    assert select.explain(shape(n=n, device=torch.device("cuda:0")), fixed=True).solver.name == name


def test_a_matrix_too_slow_for_first_use_is_not_tried_again_with_that_budget(monkeypatch):
    def search(problem, budget, **options):
        budgets.append(budget)
        raise TooSlowError

    budgets = []
    monkeypatch.setattr(search_module, "search", search)
    for budget in (5, 5, 2, 50, 50):
        select.reset()
        settings.configure(budget=budget)
        assert_solves(select.executor(shape()), shape())
    assert (budgets, store.missed(CPU)) == ([5, 50], [shape()])
    assert "too long" in str(select.explain(shape()))


@pytest.mark.parametrize("kind", [SearchError, KeyError])
def test_a_failed_search_borrows_and_records_the_miss(monkeypatch, kind):
    def search(*arguments, **options):
        raise kind("nothing passed")

    monkeypatch.setattr(search_module, "search", search)
    assert_solves(select.executor(shape()), shape())
    assert store.missed(CPU) == [shape()]
    assert not select.explain(shape(3)).would_tune
    assert "nothing passed" in str(select.explain(shape()))


@pytest.mark.parametrize("fault", ["read-only", "full", "a file"])
def test_a_cache_that_cannot_be_written_means_plans_in_memory(searches, monkeypatch, caplog, tmp_path, fault):
    def refuse(*arguments, **options):
        code = errno.ENOSPC if fault == "full" else errno.EROFS
        raise OSError(code, os.strerror(code))

    path = store.write(stored := make_plan(shape(n=30)))
    if fault == "a file":
        settings.configure(cache=path)
    else:  # Permissions would not stop a test that runs as root.
        monkeypatch.setattr(os, "fsync" if fault == "full" else "mkdir", refuse)
        monkeypatch.setattr(type(path), "mkdir", type(path).mkdir if fault == "full" else refuse)
    for problem in (shape(3), shape(4), shape(n=7)):
        assert_solves(select.executor(problem), problem)
    select.tune(shape(n=30), force=True)
    assert (len(searches), select.explain(shape()).source) == (3, "memory")
    (warning,) = warnings_in(caplog)
    assert "EIGH_AUTOTUNE_CACHE" in warning
    assert [each for each in path.parent.iterdir() if each.suffix != ".lock"] == [path]
    assert store.read(path) == stored


def test_eight_threads_make_one_search(caplog):
    with ThreadPoolExecutor(8) as pool:
        executors = list(pool.map(select.executor, [shape()] * 8))
    (stored,) = store.listing()
    assert {executor.solver for executor in executors} == {stored.plan.build()}
    assert caplog.text.count("tuning 4x6") == 1


def test_no_one_waits_without_limit(searches, monkeypatch):
    monkeypatch.setattr(first_use, "GRACE", 0.0)
    with store.lock(Key.of(shape()), 0):
        assert_solves(select.executor(shape()), shape())
    assert (searches, store.missed(CPU)) == ([], [shape()])


def test_500_shapes_stay_within_the_limits_of_a_process(searches, monkeypatch, caplog):
    monkeypatch.setattr(select, "MOST_EXECUTORS", 100)
    settings.configure(budget=25, total_budget=120)
    problems = [shape(2**power, n) for n in range(1, 101) for power in range(5)]
    for problem in problems:
        select.executor(problem)
    assert [call.budget for call in searches] == [25, 25, 25, 25, 20]
    assert len(store.missed(CPU)) == 495
    assert len(state.current.executors) == 100
    assert caplog.text.count("spent its time") == 1
    assert_solves(select.executor(problems[200]), problems[200])


def test_a_search_and_many_shapes_leave_no_tensor_behind(device):
    def held():
        if device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            return torch.cuda.memory_allocated(device)
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    def solve(batch):
        select.executor(shape(batch, 3, device))(torch.ones(batch, 3, 3, device=device))

    solve(1)
    gc.collect()
    before = held()
    solve(2)
    settings.configure(mode="replay")
    for batch in range(3, 60):
        solve(batch)
    assert held() <= before


def test_10000_calls_leak_nothing(device):
    def held_after(calls):
        for _ in range(calls):
            eigh(a)
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if a.is_cuda else 0

    settings.configure(mode="replay")
    a = torch.ones(2, 3, 3, device=device)
    (blocks, memory), (later_blocks, later_memory) = held_after(100), held_after(10_000)
    assert later_blocks - blocks < 1000
    assert later_memory == memory


@pytest.mark.gpu
def test_tuning_and_replay_work_with_little_free_memory():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # Left by other tests, they could pin large blocks with room in them.
    torch.cuda.empty_cache()
    problem = shape(8192, 64, torch.device("cuda:0"))
    a = torch.randn(8192, 64, 64, device=problem.device)
    settings.configure(budget=4)

    def solve_with_room_for(inputs):
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + inputs * a.nbytes
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
        try:
            return eigh(a).eigenvalues
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    solve_with_room_for(1.9)  # For the result, but not for the search's own input beside it.
    with pytest.raises(torch.OutOfMemoryError):
        solve_with_room_for(0.5)
    values = solve_with_room_for(1.9)
    plan = select.explain(problem).plan
    assert plan.batch < problem.batch
    assert plan.cut_short
    torch.testing.assert_close(values[-4:].cpu(), torch.linalg.eigvalsh(a[-4:].cpu()), rtol=0, atol=1e-4)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("silence", [None, "setting", "logger"])
def test_first_use_explains_itself_on_a_terminal_unless_silenced(monkeypatch, caplog, silence):
    use_solvers(monkeypatch)
    if silence == "logger":
        caplog.set_level(logging.WARNING, "eigh_autotune")
    settings.configure(quiet=silence == "setting")
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as bare:
        bare.setattr(logging.root, "handlers", [])
        bare.setattr(sys, "stderr", terminal := Terminal())
        select.executor(shape())
    text = terminal.getvalue()
    if silence:
        assert text == ""
    else:
        assert text.index("eigh_autotune: tuning 4x6") < text.index("trying torch") < text.index("chose torch")
