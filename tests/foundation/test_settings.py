import asyncio
import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from pathlib import Path

import pytest
import torch

from eigh_autotune.foundation import settings


def from_environment(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"EIGH_AUTOTUNE_{name.upper()}", value)
    settings.reset()
    return settings.current()


def test_empty_variables_mean_the_defaults(monkeypatch):
    config = from_environment(monkeypatch, mode="", budget=" ", cache="", plans="")
    assert (config.mode, config.plans, config.process_limit) == (None, (), 25)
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


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_blocks_may_end_in_any_order(order):
    before = settings.current().budget
    blocks = {number: settings.configure(budget=10 + number) for number in range(3)}
    for block in blocks.values():
        block.__enter__()
    for number in order:
        blocks.pop(number).__exit__(None, None, None)
        assert settings.current().budget == (10 + max(blocks) if blocks else before)


def test_blocks_of_two_threads_may_overlap():
    def enter():
        block = settings.configure(mode="off")
        block.__enter__()
        return block

    with ThreadPoolExecutor(1) as other:
        with settings.configure(mode="off"):
            theirs = other.submit(enter).result()
        assert settings.current().mode == "off"
        other.submit(theirs.__exit__, None, None, None).result()
    assert settings.current().mode is None


def test_a_block_undoes_its_own_statements_and_not_another_threads():
    with ThreadPoolExecutor(1) as other, settings.configure(mode="off"):
        other.submit(lambda: settings.configure(budget=7) and None).result()
        for _ in range(3):
            settings.configure(budget=8)
            settings.configure(quiet=True)
        assert settings.current().budget == 8
    after = settings.current()
    assert (after.mode, after.budget, after.quiet) == (None, 7, False)


def test_a_block_spares_the_statement_of_another_task():
    async def block():
        with settings.configure(mode="off"):
            await asyncio.sleep(0)

    async def statement():
        settings.configure(budget=7)

    async def both():
        await asyncio.gather(block(), statement())

    asyncio.run(both())
    assert (settings.current().mode, settings.current().budget) == (None, 7)


def test_a_change_while_the_settings_are_being_read_is_not_lost(monkeypatch):
    make = settings.Settings

    def interrupted(**values):
        monkeypatch.setattr(settings, "Settings", make)
        settings.configure(mode="off")
        return make(**values)

    monkeypatch.setattr(settings, "Settings", interrupted)
    settings.current()
    assert settings.current().mode == "off"


def test_calls_in_a_loop_do_not_pile_up():
    tracemalloc.start()
    try:
        for step in range(1, 1001):
            settings.configure(budget=step)
            with settings.configure(budget=0.5):
                settings.configure(mode="off")
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 50_000
    assert (settings.current().mode, settings.current().budget) == (None, 1000)
