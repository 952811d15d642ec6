"""What people read names only the knobs that act at the shape, while plans keep them all."""

from itertools import product
from typing import Literal, get_args

import pytest
import torch
from commands import Page, invoke
from stand_ins import Tiled, make_plan, shape, store, use_solvers

from eigh_autotune import CusolverSyev, Torch, Tridiagonal
from eigh_autotune.dispatch import select
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.plans.format import Choice

GPU = torch.device("cuda:0")


@pytest.mark.parametrize(
    ("n", "vectors", "dtype"), list(product([24, 48, 130, 600], [True, False], [torch.float32, torch.float64])), ids=str
)
def test_a_knob_that_is_left_out_changes_no_launch(n, vectors, dtype):
    pytest.importorskip("triton")
    problem, hardware = shape(40, n, GPU, dtype, vectors=vectors, accuracy="fast"), Hardware(90, 132, 227 << 10)
    for solver in (Tridiagonal(), Tridiagonal(fused=False)):
        launches = solver.schedule(problem, hardware).launches
        for knob in Choice.of(solver).knobs.keys() - solver.acting_knobs(problem):
            for value in get_args(Tridiagonal.model_fields[knob].annotation) or (False, True):
                assert solver.model_copy(update={knob: value}).schedule(problem, hardware).launches == launches, knob


def test_show_and_the_report_leave_out_idle_knobs(tmp_path):
    trials = [
        dict(Choice.of(Tridiagonal(warps=8)), outcome="timed", milliseconds=2),
        dict(Choice.of(Tridiagonal(warps=1)), outcome="failed", reason="refused"),
    ]
    path = store.write(make_plan(shape(n=24), Tridiagonal(warps=2), trials=trials))
    assert invoke("report", path.parent, "--out", tmp_path / "report.html").exit_code == 0
    shown = invoke("show", path).stdout
    assert "tridiagonal(warps=2)" in shown
    for text in (shown, Page(tmp_path / "report.html").text):
        assert "tridiagonal(warps=8)" in text and "tridiagonal(warps=1)" in text and "slab" not in text
    assert "slab=128" in store.read(path).label


class HalfIdle(Tiled):
    name: Literal["half_idle"] = "half_idle"

    def acting_knobs(self, problem):
        return ["warps"]


def test_log_lines_and_explain_leave_out_idle_knobs(monkeypatch, caplog):
    use_solvers(monkeypatch, HalfIdle)
    monkeypatch.setattr(Torch, "supports", lambda *_: False)
    caplog.set_level("DEBUG", "eigh_autotune")
    plan = select.tune(shape(), 0.1)
    assert "chose half_idle(warps=" in caplog.text and "tile=" not in caplog.text
    explained = str(select.explain(shape()))
    assert "half_idle(warps=" in explained and "tile=" not in explained
    assert plan.knobs.keys() == {"tile", "warps"}


def test_the_libraries_idle_knobs():
    problem = shape(4, 512, GPU)
    labels = [Choice.of(solver).label_at(problem) for solver in (Torch(chunk=2), CusolverSyev(streams=4))]
    assert labels == ["torch(chunk=2)", "cusolver_syev(streams=4)"]
