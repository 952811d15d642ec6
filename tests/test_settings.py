import os
from pathlib import Path

import pytest
import torch

from eigh_autotune import settings


def from_environment(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"EIGH_AUTOTUNE_{name.upper()}", value)
    settings.reset()
    return settings.current()


def test_empty_variables_mean_the_defaults(monkeypatch):
    config = from_environment(monkeypatch, mode="", budget=" ", cache="", plans="")
    assert (config.mode, config.plans, config.process_limit) == (None, (), 120)
    assert (config.budget_for(torch.device("cpu")), config.budget_for(torch.device("cuda"))) == (5, 20)
    assert "eigh-autotune" in config.cache.parts


def test_values_are_read_as_people_type_them(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plans = os.pathsep.join(["my plans", "", " ~/b\r"])
    config = from_environment(monkeypatch, mode=" Replay\r", budget="300 ", plans=plans, quiet="True")
    assert (config.mode, config.budget, config.quiet) == ("replay", 300, True)
    assert config.plans == (tmp_path / "my plans", Path.home() / "b")
    assert config.process_limit == 300


@pytest.mark.parametrize(
    ("name", "value", "choices"),
    [
        ("mode", "fastest", "tune, replay, strict, off"),
        ("quiet", "maybe", "true, false"),
        *(("budget", value, "positive number") for value in ("soon", "0", "-1", "nan", "inf")),
    ],
)
def test_a_bad_value_names_the_variable_and_the_choices(monkeypatch, name, value, choices):
    with pytest.raises(ValueError, match=f"{name} must be .*{choices}"):
        settings.configure(**{name: value})
    with pytest.raises(ValueError, match=f"EIGH_AUTOTUNE_{name.upper()} must be .*{choices}"):
        from_environment(monkeypatch, **{name: value})


def test_configure_overrides_the_environment_and_a_block_restores(monkeypatch, tmp_path):
    from_environment(monkeypatch, mode="strict")
    settings.configure(budget=2)
    with settings.configure(mode="off", plans=tmp_path):
        inside = settings.current()
        assert (inside.mode, inside.plans, inside.budget) == ("off", (tmp_path,), 2)
    after = settings.current()
    assert (after.mode, after.plans, after.budget) == ("strict", (), 2)


def test_a_budget_may_name_its_unit(monkeypatch):
    monkeypatch.setenv("EIGH_AUTOTUNE_BUDGET", " 30 S ")
    assert settings.current().budget == 30
