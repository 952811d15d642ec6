"""A pinned folder that is of no use says why: once in the log, and in `explain`."""

import os

import pytest
import torch
from commands import invoke
from stand_ins import make_plan, shape, store

from eigh_autotune import configure, eigh, explain
from eigh_autotune.plans.format import Key


def write(folder, **device):
    key = Key.of(shape(dtype=torch.float64))
    key = key.model_copy(update={"device": key.device.model_copy(update=device)})
    return store.write(make_plan(shape(), key=key), folder)


def warnings_of_calls(caplog):
    for n in (5, 6):
        eigh(torch.eye(n))
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


CARD = {"type": "cuda", "name": "Card", "capability": "9.0", "processors": 7}
USELESS = {
    "absent": (lambda root: root / "typo", "does not exist"),
    "empty": (lambda root: root, "holds no plans"),
    "a file": (write, "is a file: pin"),
    "too high": (lambda root: write(root / "plans").parents[2], f"{os.sep}plans does: pin that"),
    "another device": (lambda root: write(root, **CARD).parents[1], "only for card-sm90-7"),
    "another device's own": (lambda root: write(root, **CARD).parent, "only for card-sm90-7"),
    "other threads": (lambda root: write(root, processors=999).parents[1], "OMP_NUM_THREADS"),
    "other threads' own": (lambda root: write(root, processors=999).parent, "OMP_NUM_THREADS"),
}


@pytest.mark.parametrize("kind", USELESS)
def test_a_useless_pinned_folder_is_explained(kind, tmp_path, caplog):
    make, complaint = USELESS[kind]
    configure(mode="replay", plans=(pinned := make(tmp_path)))
    (warning,) = warnings_of_calls(caplog)
    assert str(pinned) in warning and complaint in warning
    assert ("OMP_NUM_THREADS" in warning) == ("threads" in kind)
    assert warning in str(explain((4, 6), device="cpu"))
    assert warning in invoke("show", "4x6", "--device", "cpu").stdout


@pytest.mark.parametrize("level", [0, 1])
def test_a_folder_that_serves_this_device_at_other_shapes_is_no_fault(level, tmp_path, caplog):
    write(tmp_path, **CARD)
    configure(mode="replay", plans=write(tmp_path).parents[level])
    assert warnings_of_calls(caplog) == []
    assert explain((4, 6), device="cpu").warnings == ()
