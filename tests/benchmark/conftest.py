import pytest

from eigh_autotune.measure import clock


@pytest.fixture(autouse=True)
def few_repeats(monkeypatch):
    monkeypatch.setattr(clock, "ALLOWANCE", 0.005)
