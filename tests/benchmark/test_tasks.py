"""The tasks of the `functions` suite."""

import pytest
import torch
from interface import replay  # noqa: F401

import eigh_autotune
from eigh_autotune.benchmark import run
from eigh_autotune.benchmark.suites import SUITES, Shape

CASES = {case.task: case._replace(shapes=(Shape(3, 20),)) for case in SUITES["functions"]}


@pytest.mark.parametrize("task", CASES)
def test_a_task_agrees_with_its_form_in_torch(task, device):
    (row,) = run.run("functions", CASES[task], device, "full", [None])
    assert row.fault is None
    assert 0 < row.errors["lapack"] <= 5
    assert row.speedup == pytest.approx(row.baseline_milliseconds / row.milliseconds)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_result_is_a_fault(monkeypatch, factor):
    power = eigh_autotune.matrix_power
    monkeypatch.setattr(eigh_autotune, "matrix_power", lambda *given, **options: factor * power(*given, **options))
    (row,) = run.run("functions", CASES["root"], torch.device("cpu"), "full", [None])
    assert "times that of LAPACK" in row.fault
