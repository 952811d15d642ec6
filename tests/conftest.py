import pytest
import torch

from eigh_autotune.dispatch import select


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu, id="cuda")])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def isolated_plans(tmp_path_factory, monkeypatch):
    """Gives every test default settings, an empty plan cache, a small search budget and no plans in memory."""
    monkeypatch.delenv("EIGH_AUTOTUNE_MODE", raising=False)
    monkeypatch.delenv("EIGH_AUTOTUNE_PLANS", raising=False)
    monkeypatch.setenv("EIGH_AUTOTUNE_CACHE", str(tmp_path_factory.mktemp("plans")))
    monkeypatch.setenv("EIGH_AUTOTUNE_BUDGET", "0.3")
    select.reset()
