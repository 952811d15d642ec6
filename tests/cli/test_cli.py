import json
import math
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer
from commands import Page, invoke
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stand_ins import store
from typer.testing import CliRunner

import eigh_autotune
from eigh_autotune.benchmark.suites import SUITES
from eigh_autotune.cli import app, options, output
from eigh_autotune.dispatch.lookup import neighbours
from eigh_autotune.plans.format import Key
from eigh_autotune.plans.store import Store, listing_of

CPU = torch.device("cpu")


def cache():
    return Store.current().folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    with eigh_autotune.configure(cache=folder):
        eigh_autotune.tune(torch.zeros(8, 12, 12), budget=0.5)
        eigh_autotune.tune(torch.zeros(100, 3, 3, dtype=torch.float64), budget=0.5)
    return folder


@pytest.fixture
def plans(tuned):
    """Puts two plans in the cache, and gives the path of the one for 8x12."""
    shutil.copytree(tuned, cache(), dirs_exist_ok=True)
    return next(cache().glob("*/float32*.json"))


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "text", ["1640x512", "1640X512", " 1640 x 512 ", "1640\u00d7512", "1,640x512", "1_640x512x512"]
)
def test_a_shape_as_people_type_it(text):
    assert options.parse_shape(text) == (1640, 512)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("0123456789xX ,_-.e", max_size=12))
def test_any_shape_is_read_or_refused(text):
    try:
        shape = options.parse_shape(text)
    except typer.BadParameter as error:
        assert "BATCHxN" in str(error)
    else:
        assert min(shape) >= 1
        assert options.parse_shape(str(shape)) == shape


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--shape", "512"], "BATCHxN"),
        (["--shape", "0x8"], "at least 1"),
        (["--shape", "4x8x9"], "BATCHxN"),
        (["--shape", "999999999999x999999999999"], "memory"),
        (["--dtype", "float16"], "float32, float64"),
        (["--accuracy", "exact"], "full, fast"),
        (["--budget", "0"], "positive"),
        (["--budget", "nan"], "positive"),
        (["--device", "cuda:99"], "Attached devices"),
        (["--missed", "--accuracy", "fast"], "no effect"),
        (["--shape", "8x8", "bench"], "after the command"),
        (["bench", "--suite", "huge"], "contest, wide"),
        (["bench", "--family", "sparse"], "rankdef"),
        (["bench", "--solver", "magic"], "torch"),
        (["bench", "--suite", "optimizer", "--values-only"], "eigh_many"),
        (["show"], "name a shape"),
        (["show", "absent.json"], "absent.json"),
        (["list", "/no/such/folder"], "does not exist"),
        (["verify", "--device", "cpu"], "no plans"),
    ],
)
def test_bad_input_names_the_cause_and_writes_nothing(arguments, complaint):
    result = invoke(*arguments)
    assert result.exit_code != 0
    assert complaint in result.stderr
    assert list(cache().iterdir()) == []


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("EIGH_AUTOTUNE_MODE", "fastest")
    assert "EIGH_AUTOTUNE_MODE must be" in invoke("list").stderr


def test_an_absent_gpu_lists_the_devices_and_writes_nothing(tmp_path):
    result = invoke("--gpu", "Z9000", "--out", tmp_path / "plans")
    assert result.exit_code == 1
    assert all(f"\n  {device}" in result.stderr for device in options.attached())
    assert list(tmp_path.iterdir()) == list(cache().iterdir()) == []


@pytest.fixture
def cards(monkeypatch):
    names = ["NVIDIA GB200", "NVIDIA B200", "NVIDIA GeForce RTX 4090", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"]
    described = [SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=100) for name in names]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(names))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: described[device.index])


@pytest.mark.parametrize(
    ("gpu", "name", "chosen"),
    [
        (None, None, "cuda:0"),
        ("b200", None, "cuda:1"),
        (" NVIDIA B200", "CUDA", "cuda:1"),
        ("rtx4090", None, "cuda:2"),
        ("h100-pcie", None, "cuda:4"),
        ("H100", "cuda:3", "cuda:3"),
        (None, "CPU", "cpu"),
    ],
)
def test_the_device_that_the_options_name(cards, gpu, name, chosen):
    assert options.choose_device(gpu, name) == torch.device(chosen)


@pytest.mark.parametrize(
    ("gpu", "name"), [("B20", None), ("H100", None), ("", None), ("B200", "cpu"), ("B200", "cuda:0")]
)
def test_no_other_device_is_taken_instead(cards, gpu, name):
    with pytest.raises(typer.Exit):
        options.choose_device(gpu, name)


def test_plans_tuned_into_a_folder_replay_from_it(tmp_path, device):
    folder = tmp_path / "my [plans]"
    result = invoke("--device", device, "--shape", "20X32", "--shape", "17x32", "--budget", "0.5s", "--out", folder)
    assert result.exit_code == 0, result.output
    assert f"EIGH_AUTOTUNE_PLANS='{folder}'" in result.stdout
    assert list(cache().iterdir()) == []
    (path,) = folder.glob("*/*")

    a = torch.randn(20, 32, 32, generator=torch.Generator().manual_seed(0)).to(device)
    with eigh_autotune.configure(mode="strict", plans=folder):
        assert eigh_autotune.explain(a).path == path
        values, _ = eigh_autotune.eigh(a)
    torch.testing.assert_close(values, torch.linalg.eigvalsh(a.double()).float(), rtol=0, atol=1e-4)
    assert "1 of 1 plan passed" in invoke("verify", folder, "--device", device).stdout


def test_a_timeout_may_be_longer_than_the_system_can_count():
    result = invoke("--device", "cpu", "--shape", "4x8", "--budget", 0.1, "--timeout", 9999999)
    assert result.exit_code == 0, result.output
    assert len(store.listing(("cache",))) == 1


def test_a_folder_that_cannot_be_written_is_refused_before_tuning(tmp_path):
    (tmp_path / "file").touch()
    result = invoke("--shape", "8x8", "--out", tmp_path / "file" / "plans")
    assert result.exit_code == 1
    assert "cannot write" in result.stderr


def test_missed_shapes_are_tuned_once():
    a = torch.eye(7, dtype=torch.float64).repeat(3, 1, 1)
    with eigh_autotune.configure(mode="replay"):
        eigh_autotune.eigvalsh(a)
    assert "1 shape had no plan" in invoke("list").stdout
    assert "3x7" in invoke("--missed", "--device", "cpu", "--budget", 0.2).stdout
    (stored,) = store.listing(("cache",))
    assert (stored.plan.key.dtype, stored.plan.key.n, stored.plan.key.vectors) == ("float64", 7, False)
    assert "No missed shapes" in invoke("--missed", "--device", "cpu").stdout


def test_the_standard_shapes_on_a_cpu_are_the_small_ones():
    cases = options.list_cases(None, None, None, False, ["contest", "wide"])
    shapes = {str(case) for _, case in options.fit_cases(cases, CPU, named=False)}
    assert {"20x32", "1000000x3", "1x1024"} <= shapes
    assert not {"640x512", "1x8192"} & shapes


def test_list_filters_by_the_shapes_that_a_plan_serves(plans):
    both, one = invoke("list", cache()).stdout, invoke("list", cache(), "--shape", "5x12").stdout
    assert "8x12" in both and "100x3" in both
    assert "8x12" in one and "100x3" not in one
    assert "8x12" not in invoke("list", cache(), "--dtype", "double").stdout


def test_show_a_shape_or_a_file_without_tuning(plans):
    label = store.read(plans).label
    assert label in invoke("show", "8x12", "--device", "cpu").stdout
    plans.write_text(plans.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert label in invoke("show", plans).stdout
    assert "tunes first" in invoke("show", "2x300", "--device", "cpu").stdout
    assert len(store.listing(("cache",))) == 2


def test_verify_fails_for_a_plan_that_cannot_run_or_be_read_and_changes_nothing(plans):
    edit(plans, solver="cusolver_syev", knobs={})
    broken = plans.with_name("float32-n9-b1-vectors-full.json")
    broken.write_text("{")
    before = {path: path.read_bytes() for path in cache().glob("*/*")}
    result = invoke("verify", "--device", "cpu")
    assert result.exit_code == 1
    assert "1 of 2 plans passed" in result.stdout
    assert f"FAILED {plans}" in result.stdout and f"FAILED {broken}" in result.stdout
    assert {path: path.read_bytes() for path in cache().glob("*/*")} == before


def test_verify_says_that_a_pinned_plan_could_gain_from_a_solver_that_it_never_met(plans, tmp_path):
    (path,) = shutil.copytree(cache(), tmp_path / "pinned").glob("*/float64*.json")
    trials = [trial for trial in json.loads(path.read_text())["trials"] if trial["solver"] == "torch"]
    passed = trials[0] | {"outcome": "timed", "errors": json.loads(path.read_text())["errors"]}
    edit(path, solver="torch", knobs=passed["knobs"], trials=[passed])
    before, result = path.read_bytes(), invoke("verify", tmp_path / "pinned", "--device", "cpu")
    assert result.exit_code == 0 and result.stderr.count("could gain from jacobi_cpu") == 1
    assert path.read_bytes() == before


def test_clear_spares_pinned_plans_and_other_files(plans, tuned):
    notes, journal = plans.with_name("notes.json"), plans.with_suffix(".journal")
    notes.write_text("mine")
    journal.touch()
    with eigh_autotune.configure(plans=tuned):
        assert "Removed 2 plans" in invoke("clear").stdout
    assert not plans.exists() and not journal.exists()
    assert notes.read_text() == "mine"
    assert len(listing_of(tuned)) == 2


def test_the_report_stands_alone_and_keeps_text_as_text(plans, tmp_path):
    plan, markup = store.read(plans), "<script>$x$ & {{ y }}</script>"
    key = plan.key.model_dump()
    failed = {"solver": markup, "revision": 1, "knobs": {}, "outcome": "failed", "reason": markup}
    edit(plans, key=key | {"device": key["device"] | {"name": markup}}, trials=[failed], baseline=None)
    assert invoke("report", cache(), "--out", tmp_path / "report.html").exit_code == 0

    page = Page(tmp_path / "report.html")
    assert page.tags.count("img") == page.tags.count("details") == 2
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert "script" not in page.tags
    assert f"failed: {markup}" in page.text


@pytest.mark.parametrize("code", ["\x1b]0;title\x07", "\x9b2J", "\u202e"], ids=ascii)
def test_a_plans_text_cannot_drive_the_terminal(plans, code, caplog):
    key = store.read(plans).key.model_dump()
    failed = {"solver": code, "revision": 1, "knobs": {code: code}, "outcome": "failed", "reason": code}
    edit(plans, trials=[failed], baseline={"solver": code, "milliseconds": 1})
    foreign, damaged = (plans.with_name(plans.name.replace("n12", size)) for size in ("n13", "n14"))
    edit(shutil.copy(plans, foreign), key=key | {"n": 13, "device": key["device"] | {"name": code}})
    edit(shutil.copy(plans, damaged), knobs={code: 1})

    commands = [("list", cache()), ("show", plans), ("show", foreign), ("show", damaged)]
    texts = [invoke(*command).output for command in [*commands, ("show", "8x12", "--device", "cpu")]]
    texts += [str(eigh_autotune.explain("8x13", device="cpu")), caplog.text]
    for text in texts:
        assert code[0] not in text and ascii(code)[1:-1] in text


@pytest.mark.parametrize(("value", "text"), [(0.04, "0.0400"), (9.996, "10.0"), (99.96, "100"), (9400.4, "9400")])
def test_figures_keep_three_digits(value, text):
    assert output.figure(value) == text


def test_the_shipped_keys_cover_the_suites_first():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "regenerate_plans.py"))
    weights = script["weighted_problems"](CPU)
    keys = [Key.of(problem) for problem in weights]
    assert len(set(keys)) == len(keys)
    assert 100 <= sum(not problem.dtype.is_complex for problem in weights) <= 250
    assert {problem.n for problem in weights if problem.dtype.is_complex} == {2**power for power in range(1, 14)}
    assert list(weights.values()) == sorted(weights.values(), reverse=True)
    assert all(problem.input_bytes <= 2**30 for problem in weights)
    for case in (*SUITES["contest"], *SUITES["wide"], *SUITES["optimizer"]):
        assert {Key.of(problem) for problem in case.calls(CPU, "full")} <= set(keys)


DTYPE_NAMES = ["float32", "float64", "complex64", "complex128"]


@pytest.mark.parametrize("folder", sorted(Store.shipped.glob("*/")), ids=lambda folder: folder.name)
@settings(max_examples=800, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(st.floats(0, 13), st.floats(0, 1), st.sampled_from(DTYPE_NAMES), st.booleans(), st.booleans())
def test_every_shape_that_could_be_searched_has_a_close_plan(folder, power, share, dtype, vectors, fast):
    n, device = round(2**power), store.read(next(folder.glob("*.json"))).key.device
    batch = 1 << int(share * math.log2(2**34 / n**2))
    key = Key(device=device, dtype=dtype, n=n, batch=batch, vectors=vectors, accuracy="fast" if fast else "full")
    assert any(store.find(key)) or any(is_close for _, is_close in neighbours(key, ("shipped",)))


def test_commands_as_people_guess_them(tmp_path):
    def run(*arguments):
        result = CliRunner().invoke(app, arguments)
        return result.exit_code, result.output

    assert run("LIST", "--Shape", "8x8") == run("list", "--shape", "8x8")
    assert run("tune", "--missed") == run("--missed")
    assert run("--missed")[0] == run("--version")[0] == 0
    status, text = run("show", str(tmp_path))
    assert status == 2
    assert "is a folder" in text
    status, text = run("bench", "--device", "cpu", "--shape", "2x4", "--solver", "tridiagonal")
    assert status == 1
    assert "nothing was measured" in text
