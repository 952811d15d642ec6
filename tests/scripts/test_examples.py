"""The examples run as a user runs them, and learn or measure what they say."""

import pytest
from interface import ROOT, outputs, replay, start_python  # noqa: F401


@pytest.fixture(autouse=True)
def visible_devices(device, monkeypatch):
    """The examples take a GPU if they see one."""
    if device.type == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def figures(name):
    [printed] = outputs(start_python(ROOT / "scripts" / "examples" / name))
    return [float(figure) for figure in printed.split(":")[1].split("->")]


@pytest.mark.parametrize("name", ["shampoo.py", "matrix_logarithm.py"])
def test_training_cuts_the_loss(name):
    first, last = figures(name)
    assert last < first / 10


def test_normals_of_a_sphere_point_along_its_radius():
    [degrees] = figures("normals.py")
    assert degrees < 2


def test_music_finds_the_sources():
    [degrees] = figures("directions.py")
    assert degrees < 0.3
