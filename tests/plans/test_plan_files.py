"""The plan format and the store."""

import json
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from stand_ins import CPU, assert_solves, make_plan, shape, store, use_solvers

from eigh_autotune.dispatch import select
from eigh_autotune.foundation import settings
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.plans.format import Key, Plan, PlanError
from eigh_autotune.plans.store import Store, listing_of
from eigh_autotune.solvers import KernelSolver, Tridiagonal, cusolver
from eigh_autotune.solvers.torch_eigh import Torch

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/data/format-1.json"  # Frozen: every release must read it whole.
SCHEMA = ROOT / "docs/plan.schema.json"


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == Plan.model_json_schema(), "docs/plans.md says how to regenerate it"


def test_plans_follow_the_published_schema():
    jsonschema = pytest.importorskip("jsonschema")
    for text in (SAMPLE.read_text(), make_plan(shape()).to_json()):
        jsonschema.validate(json.loads(text), json.loads(SCHEMA.read_text()))


def test_a_format_1_plan_opens_whole():
    plan = store.read(SAMPLE)
    assert json.loads(plan.to_json()) == json.loads(SAMPLE.read_text())
    assert plan.build() == Torch(chunk=1024, threads=2)
    assert [trial.milliseconds for trial in plan.runners_up] == [4.0]
    assert [trial.outcome for trial in plan.rejected] == ["inaccurate", "dropped", "failed"]
    assert plan.speedup == 1.5


def test_a_plan_from_before_a_knob_was_added_opens_whole_and_keeps_its_meaning():
    path = SAMPLE.with_stem("format-1-tridiagonal")
    plan = store.read(path)
    assert json.loads(plan.to_json()) == json.loads(path.read_text())
    assert plan.key.accuracy == "fast" and not plan.is_edited
    assert plan.build() == Tridiagonal(warps=4, fused=True, occupancy=3, slab=128, chunk=64, precision="full")


def test_each_shipped_plan_loads_and_its_solver_supports_its_key(monkeypatch):
    paths = sorted(Store.shipped.glob("*/*.json"))
    if not paths:
        pytest.skip("no shipped plans")
    monkeypatch.setattr(cusolver, "version", lambda: (12, 0, 4))  # The real answer needs a driver.
    for path in paths:
        plan = store.read(path)
        device = plan.key.device
        assert path.relative_to(Store.shipped) == Path(device.folder, f"{plan.key.stem}.json")
        major, minor = map(int, device.capability.split("."))
        card = SimpleNamespace(
            name=device.name,
            major=major,
            minor=minor,
            multi_processor_count=device.processors,
            shared_memory_per_block_optin=227 << 10,
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _=None, card=card: card)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None, card=card: (card.major, card.minor))
        for batch in {plan.key.batch // 2 + 1, plan.key.batch}:
            problem = plan.key.problem(torch.device("cuda:0"), batch)
            solver = plan.solver_for(problem)
            assert solver == plan.build(), path
            if isinstance(solver, KernelSolver):
                assert solver.schedule(problem, Hardware.of(problem.device)).launches, path


@given(st.integers(1, 2**40))
@hypothesis_settings(derandomize=True, max_examples=50, deadline=None)
def test_a_batch_lies_in_its_bucket(batch):
    bucket = Key.of(shape(batch)).batch
    assert bucket.bit_count() == 1
    assert bucket / 2 < batch <= bucket


JUNK = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just([]) | st.just({})


@given(st.data())
@hypothesis_settings(derandomize=True, max_examples=150, deadline=None)
def test_any_edit_gives_a_plan_or_a_plan_error(data):
    fields = json.loads(SAMPLE.read_text())
    parts = [fields, fields["key"], fields["key"]["device"], fields["knobs"], fields["errors"], fields["trials"][0]]
    part = data.draw(st.sampled_from(parts))
    part[data.draw(st.sampled_from(sorted(part)))] = data.draw(JUNK)
    try:
        plan = Plan.from_json(json.dumps(fields))
        plan.build()
    except PlanError as error:
        assert "\n" not in str(error)
    else:
        assert Plan.from_json(plan.to_json()).key == plan.key


def edited(**changes):
    return lambda text: json.dumps(json.loads(text) | changes)


UNUSABLE = {
    "truncated": (lambda text: text[:150], "not JSON"),
    "empty": (lambda text: "", "not JSON"),
    "nested": (lambda text: "[" * 100_000, "not JSON"),
    "a list": (lambda text: "[]", "the file"),
    "oversized": (lambda text: text + " " * (2 << 20), "at most"),
    "wrong type": (edited(milliseconds="quick"), "milliseconds"),
    "knob out of range": (edited(knobs={"chunk": 0}), "knob chunk"),
    "unknown knob": (edited(knobs={"turbo": True}), "knob turbo"),
    "code for a solver": (edited(solver="os.system"), "no solver 'os.system'"),
    "newer format": (edited(format=2, key="reshaped"), "format 2"),
    "newer revision": (edited(revision=99), "revision 99"),
    "other device": (
        lambda text: text.replace('"type": "cpu", "name": "', '"type": "cuda", "name": "B'),
        "measured on",
    ),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_file_is_a_miss_reported_once_and_never_lost(kind, caplog, monkeypatch, tmp_path):
    use_solvers(monkeypatch)
    monkeypatch.setattr(Store, "shipped", tmp_path / "none")  # They name the solvers that are now gone.
    spoil, complaint = UNUSABLE[kind]
    problem = shape()
    path = store.write(make_plan(problem))
    path.write_text(spoilt := spoil(path.read_text()))

    assert select.explain(problem).plan is None
    assert_solves(select.executor(problem), problem)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert str(path) in warning
    assert complaint in warning
    assert spoilt in [each.read_text() for each in path.parent.iterdir() if each.suffix != ".lock"]
    if kind.startswith(("newer", "other")):
        assert path.read_text() == spoilt

    select.reset()
    settings.configure(mode="strict")
    assert select.explain(problem).source == "cache"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_a_windows_editor_loads(encoding):
    plan = make_plan(shape())
    path = store.write(plan)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert store.read(path) == plan


def test_a_pipe_in_place_of_a_plan_is_not_waited_on():
    path = store.write(make_plan(shape()))
    path.unlink()
    os.mkfifo(path)
    assert store.listing(("cache",)) == []


def test_a_written_plan_replaces_its_predecessor_and_others_may_read_it(tmp_path):
    store.write(make_plan(shape()), tmp_path)
    path = store.write(plan := make_plan(shape(), Torch(chunk=2)), tmp_path)
    assert [each.plan for each in listing_of(tmp_path)] == [plan]
    assert list(path.parent.iterdir()) == [path]
    (ordinary := tmp_path / "ordinary").touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(ordinary.stat().st_mode)


def test_a_miss_is_kept_until_its_plan_is_written(tmp_path):
    problems = [shape(5, 6), shape(1, 7, dtype=torch.complex64, vectors=False, accuracy="fast")]
    for problem in problems * 2:
        store.record_miss(problem)
    assert sorted(store.missed(CPU), key=lambda each: each.n) == problems
    store.write(make_plan(problems[0]), tmp_path)
    assert store.missed(CPU) == problems[1:]


def test_clear_removes_only_our_files_and_only_from_the_cache(tmp_path):
    pinned = store.write(make_plan(shape()), tmp_path)
    cached = store.write(make_plan(shape()))
    store.record_miss(shape(n=9))
    (notes := cached.parent / "notes.json").write_text("{}")
    with settings.configure(plans=settings.current().cache):
        assert store.clear() == 0
    settings.configure(plans=tmp_path)
    assert store.clear() == 1
    assert list(cached.parent.iterdir()) == [notes]
    assert pinned.exists()


@pytest.mark.parametrize("knobs", [{"chunk": 32, "threads": 1}, {"chunk": 4096}], ids=["stray", "out of range"])
def test_a_plan_whose_solver_alone_was_edited_says_to_empty_its_knobs(knobs):
    path = store.write(make_plan(shape()))
    path.write_text(edited(solver="tridiagonal", knobs=knobs)(path.read_text()))
    with pytest.raises(PlanError, match=r'set "knobs" to \{\}') as caught:
        store.read(path)
    assert ("threads: tridiagonal has no such knob" in str(caught.value)) == ("threads" in knobs)
    path.write_text(edited(knobs={})(path.read_text()))
    assert store.read(path).build() == Tridiagonal()


@pytest.fixture
def parsed(monkeypatch, tmp_path):
    """The text of each plan that is parsed."""
    texts, parse = [], Plan.from_json
    monkeypatch.setattr(Plan, "from_json", lambda text: texts.append(text) or parse(text))
    monkeypatch.setattr(Store, "shipped", tmp_path / "shipped")
    return texts


@pytest.mark.parametrize("source", ["cache", "pinned"])
def test_a_new_shape_reads_only_the_plans_that_it_can_use(source, parsed, tmp_path):
    for n in range(10, 200):
        store.write(make_plan(shape(1024, n), Torch(chunk=n)), tmp_path / source)
    settings.configure(**{"plans" if source == "pinned" else source: tmp_path / source})
    assert select.explain(shape(512, 50)).solver == Torch(chunk=50)
    assert select.explain(shape(512, 5000)).source == "default"
    assert len(parsed) == 1
    assert store.seeds(shape(512, 50)) == [Torch(chunk=50), Torch(chunk=51)]
    assert len(parsed) == 2


def test_a_borrower_passes_over_damaged_files_and_prefers_the_larger_shape_then_the_pinned_plan(tmp_path):
    store.write(make_plan(shape(n=21))).write_text("{")
    for n, folder in [(10, tmp_path), (40, None), (40, tmp_path), (90, None)]:
        store.write(make_plan(shape(n=n)), folder)
    settings.configure(plans=tmp_path)
    near = store.nearest(Key.of(shape(n=20)), is_within=lambda n, _: 5 <= n <= 80)
    found = [(each.plan.key.n, each.source) for each in near]
    assert found == [(40, "pinned"), (40, "cache"), (10, "pinned")]
