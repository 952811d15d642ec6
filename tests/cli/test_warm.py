"""`eigh-tune warm`, and the kernels that it foresees."""

import json
import random

import pytest
import torch
from commands import invoke
from interface import outputs, start_python
from stand_ins import make_plan, shape, store

from eigh_autotune import Jacobi
from eigh_autotune.dispatch import foresight
from eigh_autotune.plans.format import Device, Key
from eigh_autotune.problem import Problem

pytest.importorskip("triton")


def cubins(folder):
    return sorted(folder.glob("*/*.cubin"))


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def test_a_card_that_is_not_attached_gets_its_plans_kernels_and_the_defaults(kernels):
    card = Device(type="cuda", name="NVIDIA Made Up 7", capability="8.9", processors=20)
    store.write(make_plan(shape(64, 2), Jacobi(packing="thread", warps=4), key=Key.of(shape(64, 2), card)))
    (printed,) = outputs(start_python("-m", "eigh_autotune", "warm", "--gpu", "made up 7", "--shape", "100x3"))
    assert f"9 kernels for NVIDIA Made Up 7 in {kernels}" in printed
    facts = [json.loads(path.with_suffix(".json").read_text()) for path in cubins(kernels)]
    assert [each["target"]["arch"] for each in facts] == [89] * 9  # Seven are for gradients, functions and B.
    assert sorted(each["num_warps"] for each in facts if "jacobi" in each["name"]) == [2, 4]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--gpu", "Z9"], "NVIDIA L40S"),
        (["--device", "cpu"], "--gpu H100"),
        (["--gpu", "L4", "--shape", "1x33000", "--dtype", "fp64"], "up to n = 32768"),
    ],
)
def test_what_cannot_be_compiled_is_explained(kernels, arguments, complaint):
    result = invoke("warm", *arguments)
    assert result.exit_code == 2 and complaint in result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_all_shapes_means_all(dtype):
    from eigh_autotune.kernels.runtime.compiler import variants_of

    def needed(problems):
        return {
            each for problem in problems for plan in foresight.schedules(problem, card) for each in variants_of(plan)
        }

    card, draw = next(each for each in foresight.known_cards() if each.device.name == "NVIDIA L4"), random.Random(0)
    listed = needed(problem for problem in foresight.every_problem([dtype], [True], "full") if problem.n < 1200)
    sizes = [round(1100 ** draw.random()) for _ in range(200)]
    drawn = [Problem(foresight.ANY_GPU, dtype, round(min(2**28 // n**2, 2**22) ** draw.random()), n) for n in sizes]
    assert needed(drawn) <= listed


@pytest.mark.gpu
def test_a_first_call_after_it_compiles_and_proves_nothing(kernels):
    outputs(start_python("-m", "eigh_autotune", "warm", "--shape", "7x100", "--dtype", "fp64"))
    before = sorted(kernels.glob("*/*")), sorted(store.folder.glob("*/*.checked"))
    outputs(start_python("-c", "import torch, eigh_autotune as e; e.eigh(torch.ones(7, 100, 100).cuda().double())"))
    assert (sorted(kernels.glob("*/*")), sorted(store.folder.glob("*/*.checked"))) == before
    assert len(cubins(kernels)) > 10 and len(before[1]) == 1
