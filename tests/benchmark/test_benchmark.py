import json
import math
import multiprocessing
import time

import pytest
import torch
from typer.testing import CliRunner

import eigh_autotune
from eigh_autotune.benchmark import run
from eigh_autotune.benchmark.suites import SUITES, Case, Shape
from eigh_autotune.cli import app
from eigh_autotune.dispatch import select
from eigh_autotune.measure import baseline, clock

CPU = torch.device("cpu")


@pytest.fixture
def ticks(monkeypatch):
    """A clock that moves only when a test adds to it."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def routine(ticks, cost, sizes=None):
    def solve(a):
        ticks[0] += cost(len(a))
        if sizes is not None:
            sizes.append(len(a))

    return solve


@pytest.mark.parametrize(("is_complex", "count", "largest"), [(False, 30, 4096), (True, 20, 2048)])
def test_the_random_suite_spans_its_ranges(is_complex, count, largest):
    cases = [case for case in SUITES["random"] if case.dtype.is_complex == is_complex]
    problems = [problem for case in cases for problem in case.problems(CPU, "full")]
    assert len(set(problems)) == count
    assert all(2 <= each.n <= largest and each.batch >= 1 and each.input_bytes <= 2e9 for each in problems)
    assert len({(each.dtype, each.vectors) for each in problems}) == 4
    assert {each.n % 2 for each in problems} == {0, 1}


def test_a_list_needs_the_plans_that_eigh_many_asks_for(monkeypatch):
    asked, executor = [], select.executor
    monkeypatch.setattr(select, "executor", lambda problem, _: asked.append(problem) or executor(problem, "torch"))
    eigh_autotune.eigh_many([torch.eye(n) for n in (4, 4, 4, 6, 6)])
    assert asked == Case((Shape(3, 4), Shape(2, 6))).calls(CPU, "full")


def test_the_median_ignores_a_cold_first_call(ticks):
    costs = iter([0.9, 0.2, 0.2])
    assert clock.median_seconds(routine(ticks, lambda _: next(costs)), [[0]], CPU) == pytest.approx(0.2)


def test_inputs_are_rotated():
    a = torch.arange(12.0).view(3, 2, 2)
    inputs, seen = clock.rotated(a), []
    clock.median_seconds(lambda each: seen.append(each.data_ptr()), inputs, CPU)
    assert len(set(seen[:3])) == 3
    assert all(torch.equal(each.sum(0), a.sum(0)) for each in inputs)


def test_a_routine_is_dropped_once_a_slice_takes_longer_than_the_best_whole(ticks):
    sizes = []
    entrants = {"batched": routine(ticks, lambda _: 0.175), "loop": routine(ticks, lambda size: 0.015 * size, sizes)}
    results = baseline.race(entrants, [torch.zeros(640, 1, 1)])
    assert baseline.winner(results) == (pytest.approx(175), "batched")
    assert results[1].milliseconds is None
    assert 0.175 < 0.015 * max(sizes) < 0.35


@pytest.mark.parametrize("cost", [lambda _: 0.009, lambda size: 0.009 * size / 640, lambda size: 0.008 + size / 64e4])
def test_a_slightly_faster_routine_is_never_dropped(ticks, cost):
    entrants = {"first": routine(ticks, lambda _: 0.01), "second": routine(ticks, cost)}
    assert baseline.winner(baseline.race(entrants, [torch.zeros(640, 1, 1)])) == (pytest.approx(9), "second")


def test_one_slow_sample_does_not_drop_a_routine(ticks):
    costs = iter([0.001, 0.5])
    entrants = {"first": routine(ticks, lambda _: 0.01), "second": routine(ticks, lambda _: next(costs, 0.001))}
    assert baseline.winner(baseline.race(entrants, [torch.zeros(64, 1, 1)]))[1] == "second"


def test_a_routine_that_raises_leaves_the_race_to_the_others(ticks):
    entrants = {"broken": lambda _: 1 / 0, "sound": routine(ticks, lambda _: 0.01)}
    results = baseline.race(entrants, [torch.zeros(4, 1, 1)])
    assert "ZeroDivisionError" in results[0].note
    assert baseline.winner(results)[1] == "sound"


def bench(tmp_path, *arguments):
    path = tmp_path / "new folder" / "results.json"
    result = CliRunner().invoke(app, ["bench", "--json", str(path), *arguments])
    return result, json.loads(path.read_text())


def test_bench_reports_each_case_and_the_mean(tmp_path, device):
    result, saved = bench(tmp_path, "--device", str(device), "--shape", "20x32", "--shape", "50X3", "--family", "Mixed")
    assert result.exit_code == 0, result.output
    rows = saved["rows"]
    assert [(row["shape"], row["family"]) for row in rows] == [("20x32", "mixed"), ("50x3", "mixed")]
    for row in rows:
        timed = [each["milliseconds"] for each in row["entrants"] if each["milliseconds"]]
        assert row["speedup"] == pytest.approx(min(timed) / row["milliseconds"])
        assert len(row["entrants"]) == (3 if device.type == "cuda" else 1)
        assert not any("Error" in (each["note"] or "") for each in row["entrants"])
        assert 0 < row["errors"]["residual"] <= 10
        assert row["memory"] >= 1 if device.type == "cuda" else row["memory"] is None
        assert row["solvers"][0]["solver"] in result.stdout
    assert saved["means"][0]["geometric_mean"] == pytest.approx(math.sqrt(rows[0]["speedup"] * rows[1]["speedup"]))
    assert "geometric mean over 2 cases" in result.stdout


def test_forced_solvers_share_one_baseline(tmp_path):
    solvers = ["--solver", "Torch", "--solver", "jacobi-cpu", "--solver", "cusolver_syev"]
    result, saved = bench(tmp_path, "--device", "cpu", "--shape", "50x3", "--values-only", "--dtype", "fp64", *solvers)
    first, second, unsupported = saved["rows"]
    assert result.exit_code == 0, result.output
    assert [row["solvers"][0]["solver"] for row in (first, second)] == ["torch", "jacobi_cpu"]
    assert first["baseline_milliseconds"] == second["baseline_milliseconds"]
    assert (first["dtype"], first["vectors"], list(first["errors"])) == ("float64", False, ["value"])
    assert unsupported["skipped"]


def test_a_wrong_result_fails_the_run_and_earns_no_mean(tmp_path, monkeypatch):
    monkeypatch.setattr(eigh_autotune, "eigh", lambda a, **_: torch.linalg.eigh(a.half().float()))
    result, saved = bench(tmp_path, "--device", "cpu", "--shape", "8x8", "--solver", "torch")
    assert result.exit_code == 1
    assert "residual" in saved["rows"][0]["fault"]
    assert saved["means"] == []


def test_an_interrupted_run_keeps_its_rows(tmp_path, monkeypatch):
    def eigh(a, **_):
        if len(a) == 9:
            raise KeyboardInterrupt
        return torch.linalg.eigh(a)

    monkeypatch.setattr(eigh_autotune, "eigh", eigh)
    result, saved = bench(tmp_path, "--device", "cpu", "--shape", "8x8", "--shape", "9x8", "--solver", "torch")
    assert result.exit_code != 0
    assert [row["shape"] for row in saved["rows"]] == ["8x8"]
    assert "8x8" in result.stdout


def test_a_list_is_also_compared_with_a_loop(device):
    (row,) = run.run("list", Case((Shape(20, 32), Shape(50, 3)), "psd(3)"), device, "full", [None])
    assert row.fault is None
    assert len(row.solvers) == 2
    assert row.loop_milliseconds > 0
    assert 0 < row.errors["orthogonality"] <= 10


def test_a_first_use_case_leaves_the_cache_alone():
    ((row,),) = run.run_all([("random", Case((Shape(5, 7),)))], CPU, "full", [None])
    assert row.fault is None
    assert row.speedup > 0
    assert eigh_autotune.explain(torch.zeros(5, 7, 7)).would_tune


@pytest.mark.parametrize("spare", [False, True])
def test_the_next_process_starts_early_only_on_spare_cores_and_ends_with_the_run(monkeypatch, spare):
    assert not run._has_cores_to_spare(CPU)
    monkeypatch.setattr(run, "_has_cores_to_spare", lambda device: spare)
    others = set(multiprocessing.active_children())
    outcomes = run.run_all([("random", Case((Shape(5, n),))) for n in (7, 8, 9)], CPU, "full", ["torch"])
    for shape in "5x7", "5x8":
        (row,) = next(outcomes)
        assert (row.shape, row.fault) == (shape, None)
        assert len(set(multiprocessing.active_children()) - others) == spare
    outcomes.close()
    assert set(multiprocessing.active_children()) <= others


def test_a_run_goes_on_where_another_stopped(tmp_path):
    arguments = ["--device", "cpu", "--solver", "torch", *(f"--shape=2x{n}" for n in (3, 4, 5, 6))]
    result, saved = bench(tmp_path, *arguments, "--skip", "1", "--limit", "2")
    assert [row["shape"] for row in saved["rows"]] == ["2x4", "2x5"]
    assert "[2/3] 2x4" in result.stderr
    result, unchanged = bench(tmp_path, *arguments, "--skip", "4")
    assert (result.exit_code, unchanged) == (2, saved)
    assert "none of the 4 cases" in result.stderr


def test_a_case_that_raises_keeps_its_baseline(monkeypatch):
    monkeypatch.setattr(eigh_autotune, "eigh", lambda a, **_: 1 / 0)
    (row,) = run.run("shapes", Case((Shape(5, 7),)), CPU, "full", [None])
    assert "ZeroDivisionError" in row.fault
    assert (row.baseline, row.speedup) == ("torch", None)
