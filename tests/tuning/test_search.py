"""The search's decisions are tested on a modelled bench, and the bench on real solvers."""

import math
import pickle
from typing import ClassVar, Literal

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from stand_ins import Iterative, ModelBench, StandIn, Tiled, assert_solves, shape, store, use_solvers

from eigh_autotune import patch
from eigh_autotune.execution.executor import Executor
from eigh_autotune.measure import probes
from eigh_autotune.measure import trials as bench_module
from eigh_autotune.measure.trials import Bench
from eigh_autotune.plans.format import Plan
from eigh_autotune.problem import Info, Solution
from eigh_autotune.solvers.preference import defaults
from eigh_autotune.solvers.torch_eigh import Torch
from eigh_autotune.tuning import SearchError
from eigh_autotune.tuning import search as search_module
from eigh_autotune.tuning.search import search
from eigh_autotune.tuning.space import Space

ONE = shape(batch=1)  # Leaves `torch` a single setting.


@pytest.fixture
def run(monkeypatch):
    def run(bench, *kinds, budget=100.0, **options):
        use_solvers(monkeypatch, *kinds)
        monkeypatch.setattr(search_module, "time", bench)
        return search(ONE, budget, bench=bench, **options)

    return run


def ridge(solver):
    """The best setting cannot be reached one knob at a time."""
    if solver.name == "torch":
        return 0.01
    return {(16, 1): 0.005, (64, 4): 0.002}.get((solver.tile, solver.warps), 0.006)


def test_a_small_space_is_enumerated_and_only_leaders_are_gated(run):
    plan = run(bench := ModelBench(ridge), Tiled)
    assert plan.build() == Tiled(tile=64, warps=4)
    assert len(bench.timed) == len(set(bench.timed)) == len(plan.trials) == 10
    assert bench.gated == [Torch(), Tiled(), plan.build()]
    assert (plan.milliseconds, plan.speedup, plan.cut_short) == (2, 5, False)
    assert Plan.from_json(plan.to_json()) == plan


def test_a_large_space_is_descended_and_then_left(run):
    def bowl(solver):
        if solver.name == "torch":
            return 0.01
        return 0.001 * (1 + abs(solver.steps - 4) / 8 + abs(math.log10(solver.tolerance) + 4) / 4 + solver.polish)

    plan = run(bench := ModelBench(bowl), Iterative)
    assert plan.milliseconds < 1.15
    assert len(bench.timed) == len(set(bench.timed)) < 60
    assert not plan.cut_short


def test_the_knobs_of_a_solver_far_behind_are_not_searched(run):
    run(bench := ModelBench(lambda solver: 0.001 if solver.name == "torch" else 0.01), Tiled, Iterative)
    assert bench.timed == [Torch(), Tiled(), Iterative()]


def test_knobs_may_mend_an_inaccurate_default(run):
    plan = run(ModelBench(ridge, accurate=lambda solver: solver.name == "torch" or solver.warps == 2), Tiled)
    assert (plan.solver, plan.knobs["warps"]) == ("tiled", 2)


def test_a_seed_is_tried_before_other_settings(run):
    plan = run(ModelBench(ridge, cost=4), Tiled, budget=10, seeds=[Tiled(tile=64, warps=4)])
    assert plan.milliseconds == 2


@pytest.mark.parametrize(
    ("times", "winner"),
    [([0.0099] * 5, "torch"), ([0.007, 0.012, 0.0095, 0.008, 0.011], "torch"), ([0.0093] * 5, "iterative")],
    ids=["slight", "noisy", "clear"],
)
def test_a_winner_beats_the_incumbent_by_more_than_noise(run, times, winner):
    bench = ModelBench(
        lambda solver: 0.01 if solver.name == "torch" else 0.0095,
        rematch=lambda solver: [0.01] * 5 if solver.name == "torch" else times,
    )
    assert run(bench, Iterative).solver == winner


@pytest.mark.parametrize(("shortcut", "used"), [((1.01, 0.1), True), ((1.2, 0.1), False), ((1.0, 0.9), False)])
def test_the_diagonal_shortcut_must_be_cheap_and_worth_it(run, shortcut, used):
    assert run(ModelBench(ridge, shortcut=shortcut)).diagonal_shortcut == used


def test_a_candidate_that_raises_costs_one_trial(run):
    def seconds(solver):
        if solver == Tiled(warps=2):
            raise RuntimeError("the worker\ncrashed")
        return ridge(solver)

    plan = run(ModelBench(seconds), Tiled)
    assert [(trial.build(), trial.reason) for trial in plan.rejected] == [
        (Tiled(warps=2), "RuntimeError: the worker crashed")
    ]
    assert (plan.milliseconds, plan.cut_short) == (2, False)


def test_a_failed_favourite_is_tried_again_later(run):
    plan = run(ModelBench(lambda solver: 1 / (solver.name != "torch") / 100), Tiled)
    assert (plan.solver, plan.cut_short, plan.provisional) == ("tiled", True, True)
    plan = run(ModelBench(lambda solver: 0.001 if solver.name == "torch" else 0.01), Tiled, previous=plan)
    assert (plan.solver, plan.cut_short) == ("torch", False)


@pytest.mark.parametrize(("insist", "winner"), [(True, "torch"), (False, "tiled")])
def test_only_tuning_ahead_of_time_tries_a_library_past_the_budget(run, monkeypatch, insist, winner):
    monkeypatch.setattr(search_module, "defaults", lambda problem: [Tiled(), Torch()])
    bench = ModelBench(lambda solver: 0.001 if solver.name == "torch" else 0.01, cost=5)
    plan = run(bench, Tiled, budget=1, insist=insist)
    assert (plan.solver, plan.cut_short, plan.provisional) == (winner, not insist, not insist)


def test_a_cold_compiler_that_leaves_knobs_unmoved_gives_no_provisional_plan(run, monkeypatch):
    def seconds(solver):
        bench.now += 0.5 if solver.name == "torch" else 8 if solver == Tiled() else 4
        return ridge(solver)

    monkeypatch.setattr(search_module, "defaults", lambda problem: [Tiled(), Torch()])
    bench = ModelBench(seconds, rematch=lambda solver: [ridge(solver)] * 5)
    seeds = [Tiled(tile=32, warps=warps) for warps in (1, 2, 4)]
    plan = run(bench, Tiled, budget=20, seeds=seeds, insist=False)
    assert bench.timed[:2] == [Tiled(), Torch()]
    assert (plan.solver, plan.cut_short, plan.provisional) == ("tiled", True, False)
    assert plan.baseline.milliseconds == 10


def test_each_resumed_search_gets_further_however_short_its_budget(run):
    plan, provisional = None, []
    for _ in range(3):
        plan = run(ModelBench(lambda solver: 0.01, cost=5), Tiled, Iterative, budget=1, previous=plan, insist=False)
        provisional.append(plan.provisional)
    assert provisional == [True, True, False]


def test_a_fault_in_the_gate_or_in_a_solvers_space_does_not_lose_the_search(run, monkeypatch, caplog):
    def accurate(solver):
        return 1 / (solver.name != "iterative")

    monkeypatch.setattr(Tiled, "suggest", classmethod(lambda *call: {}["knob"]))
    seconds = {"torch": 0.01, "tiled": 0.005, "iterative": 0.001}
    plan = run(ModelBench(lambda solver: seconds[solver.name], accurate), Tiled, Iterative)
    assert plan.build() == Tiled()
    assert [(trial.solver, trial.outcome) for trial in plan.rejected] == [("iterative", "failed")]
    assert "cannot search the knobs of tiled: KeyError" in caplog.text


@pytest.mark.parametrize("vectors", [True, False])
def test_the_baseline_is_torchs_own_call_even_under_patch(monkeypatch, vectors):
    monkeypatch.setattr(Torch, "solve", None)
    with patch():
        assert Bench().baseline(shape(vectors=vectors), math.inf).solver == "torch"
    assert store.listing(("cache",)) == []


def test_no_plan_comes_of_a_search_that_nothing_passes(run):
    with pytest.raises(SearchError, match="residual"):
        run(ModelBench(ridge, accurate=lambda solver: False), Tiled)


def test_searches_that_are_cut_short_add_up_to_a_whole_one(run):
    def slope(solver):
        return 0.01 if solver.name == "torch" else 0.128 / solver.tile / solver.warps

    plan, new = None, []
    for _ in range(10):
        plan = run(bench := ModelBench(slope, cost=2), Tiled, budget=10, previous=plan)
        assert bench.now <= 10
        new += bench.timed[1:]  # The first is the incumbent, which settles the batch.
        if not plan.cut_short:
            break
    assert len(new) == len(set(new)) > len(bench.timed)
    assert (plan.build(), plan.cut_short) == (Tiled(tile=64, warps=4), False)


def test_long_shots_wait_for_the_leaders_knobs_and_do_not_hold_a_search_open(run, monkeypatch):
    monkeypatch.setattr(Iterative, "long_shot", True)
    plan = run(bench := ModelBench(ridge, cost=1), Iterative, Tiled, budget=6.1)
    assert [solver.name for solver in bench.timed] == ["torch"] + 5 * ["tiled"]
    assert not plan.cut_short


def test_an_interrupted_search_resumes_from_its_journal(run, tmp_path):
    def journal():
        return JournalStorage(JournalFileBackend(str(tmp_path / "journal")))

    def interrupt(progress):
        if len(progress.trials) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(before := ModelBench(ridge), Tiled, storage=journal(), progress=interrupt)
    plan = run(after := ModelBench(ridge), Tiled, storage=journal())
    assert set(before.timed) & set(after.timed) == {Torch()}
    assert (len(plan.trials), plan.milliseconds) == (10, 2)


def test_optuna_is_quiet_about_our_studies_only(run, caplog, monkeypatch):
    monkeypatch.setattr(optuna.logging.get_logger("optuna"), "handlers", [caplog.handler])
    run(ModelBench(lambda solver: 0.01), Iterative)
    assert caplog.text == ""
    optuna.create_study(study_name="theirs")
    assert "theirs" in caplog.text


@pytest.mark.parametrize("accuracy", ["full", "fast"])
@pytest.mark.parametrize(("batch", "n"), [(5000, 3), (40, 32), (2, 300)])
def test_every_real_space_can_be_walked_and_recorded(device, batch, n, accuracy):
    problem = shape(batch, n, device, accuracy=accuracy)
    for default in defaults(problem):
        space = Space(type(default), problem, "walk", None)
        for solver in filter(None, [default, *space.around(default), space.sample({default})]):
            assert solver.supports(problem)
            trial = search_module.Trial(**dict(search_module.Choice.of(solver)), outcome="timed", milliseconds=1)
            space.record(solver, trial)
            assert trial in space.history()
            assert trial.build() == solver


class Metered(StandIn):
    """Takes `pace` seconds a matrix on the meter."""

    name: Literal["metered"] = "metered"
    meter: ClassVar[list] = []
    pace: ClassVar[float] = 1.0

    def solve(self, a, problem):
        self.meter.append(self.pace * len(a))
        return super().solve(a, problem)


class Sloppy(StandIn):
    """Rounds its input to half precision and does not say so."""

    name: Literal["sloppy"] = "sloppy"

    def solve(self, a, problem):
        solution = super().solve(a.half().to(a.dtype), problem)
        Metered.meter.append(-0.0005)
        return solution


@pytest.fixture
def meter(monkeypatch):
    """Makes the bench's clock read a millisecond for each call, plus what the stand-ins put on the meter."""

    def clock(run, device):
        before = len(readings)
        run()
        return 0.001 + sum(readings[before:])

    monkeypatch.setattr(Metered, "meter", readings := [])
    monkeypatch.setattr(bench_module.clock, "seconds", clock)
    monkeypatch.setattr(bench_module, "MOST_ROUNDS", 3)
    monkeypatch.setattr(bench_module, "MOST_SAMPLES", 2)
    return readings


def test_a_faster_candidate_that_misses_the_gate_is_rejected_with_the_reason(monkeypatch, meter, device):
    use_solvers(monkeypatch, Sloppy)
    plan = search(shape(1, 12, device), 60)
    (rejected,) = plan.rejected
    assert (plan.solver, rejected.solver, rejected.outcome) == ("torch", "sloppy", "inaccurate")
    assert rejected.milliseconds < plan.milliseconds
    assert "residual" in rejected.reason
    assert rejected.reason in plan.to_json()


def test_a_loser_is_dropped_on_one_matrix_and_gets_no_time(monkeypatch, meter):
    use_solvers(monkeypatch, Metered)
    (dropped,) = search(shape(640), 60).rejected
    assert (dropped.outcome, dropped.milliseconds) == ("dropped", None)
    assert "1x6" in dropped.reason
    assert sum(meter) == 2


def test_one_large_matrix_is_dropped_on_a_corner(meter):
    assert Bench().time(shape(1, 500), Metered(), limit=0.1)[1:3] == (1, 16)


def test_a_part_is_only_a_lower_bound(meter, monkeypatch):
    monkeypatch.setattr(Metered, "pace", 0.0)  # As on a GPU that is not full: any batch takes the same time.
    assert Bench().time(shape(640), Metered(), limit=0.0011).covers(shape(640))


def test_a_batch_too_long_for_the_budget_is_measured_on_a_slice(meter):
    assert Bench().fit(shape(640), Metered(), limit=20)[1:] == (16, 6, False)
    assert max(meter) == 16


def test_first_use_gives_up_on_a_matrix_too_slow_for_its_budget(monkeypatch, meter):
    monkeypatch.setattr(search_module, "defaults", lambda problem: [Metered()])
    with pytest.raises(SearchError, match="too long"):
        search(shape(640), 5, insist=False)
    assert search(shape(640), 5).batch == 1


def test_fallbacks_are_part_of_the_time(monkeypatch, meter):
    class Unconverged(StandIn):
        name: Literal["unconverged"] = "unconverged"

        def solve(self, a, problem):
            values, vectors, info = super().solve(a, problem)
            return Solution(values, vectors, info + Info.FAILED)

    finish = Executor.finish
    monkeypatch.setattr(
        Executor, "finish", lambda *call: (meter.append(call[3].info.count_nonzero()), finish(*call))[1]
    )
    assert Bench().time(shape(4), Unconverged(), math.inf).seconds > 4


def test_short_memory_gives_a_plan_from_a_slice_that_a_later_search_replaces(monkeypatch):
    def dense(problem, dense=probes.dense):
        if problem.batch > 20:
            raise torch.OutOfMemoryError
        return dense(problem)

    use_solvers(monkeypatch)
    with monkeypatch.context() as short:
        short.setattr(probes, "dense", dense)
        plan = search(shape(100), 60)
    assert (plan.key.batch, plan.batch, plan.cut_short) == (128, 12, True)
    plan = search(shape(100), 60, previous=plan)
    assert (plan.batch, plan.cut_short) == (100, False)


def test_all_that_passes_between_search_and_bench_can_be_pickled(monkeypatch):
    class Proxy:
        bench = Bench()

        def __getattr__(self, name):
            def call(*arguments, **options):
                arguments, options = pickle.loads(pickle.dumps((arguments, options)))
                return pickle.loads(pickle.dumps(getattr(self.bench, name)(*arguments, **options)))

            return call

    use_solvers(monkeypatch)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # So that no slower rival is dropped by the clock.
    plan = search(shape(), 60, bench=Proxy())
    assert plan.baseline is not None
    assert not plan.rejected


def test_tuning_ignores_and_keeps_the_callers_state(monkeypatch, device):
    use_solvers(monkeypatch)
    problem = shape(1, device=device)
    plain = search(problem, 60)
    generators = [torch, torch.cuda] if device.type == "cuda" else [torch]
    states = [each.get_rng_state() for each in generators]
    with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16), torch.device("meta"):
        plan = search(problem, 60)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled(device.type)
        assert torch.empty(1).is_meta
    assert plan.errors == plain.errors
    assert all(torch.equal(each.get_rng_state(), state) for each, state in zip(generators, states, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"n": 1},
        {"n": 3, "batch": 300},
        {"n": 24, "accuracy": "fast"},
        {"n": 24, "vectors": False, "dtype": torch.float64},
        {"n": 5, "dtype": torch.complex64},
    ],
    ids=str,
)
def test_a_real_search_gives_a_plan_that_solves(device, options):
    problem = shape(device=device, **options)
    plan = search(problem, 4 if device.type == "cuda" else 0.5)
    assert plan.key.accuracy == problem.accuracy
    assert plan.trials[0].outcome == "timed", plan.trials[0].reason
    assert [trial.reason for trial in plan.trials if trial.outcome == "failed"] == []
    assert_solves(Executor(plan.build(), problem, plan.diagonal_shortcut), problem)
