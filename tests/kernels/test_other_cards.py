"""Other cards' schedules and code, run on the attached one.

Up to the attached card's own architecture, the code is what the other card would run: the driver translates its PTX.
A later card's schedule is compiled for the attached one.
"""

import pytest
import torch
from contract import assert_unaided, case, launched

from eigh_autotune.accuracy import gate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.solvers import Jacobi, Tridiagonal

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)
CARDS = {
    "A100": Hardware(80, 108, 163 * 1024),
    "A100-slice": Hardware(80, 14, 163 * 1024),
    "L4": Hardware(89, 58, 99 * 1024),
    "B200": Hardware(100, 148, 227 * 1024),
    "RTX-5090": Hardware(120, 170, 99 * 1024),
}


class Banded:
    @staticmethod
    def default(problem):
        return Tridiagonal(reduction="banded")


FAMILIES = ("dense(0)", "dense(12)", "clustered", "scattered", "householder_rank_ten")
CASES = [
    (Jacobi, 3, torch.float32, "full"),
    (Tridiagonal, 24, torch.float32, "full"),
    (Tridiagonal, 24, torch.complex64, "full"),
    (Tridiagonal, 300, torch.float32, "fast"),
    (Tridiagonal, 300, torch.float64, "full"),
    (Tridiagonal, 200, torch.complex128, "full"),
    (Tridiagonal, 1100, torch.float32, "full"),
    (Banded, 1100, torch.float32, "full"),
]


@pytest.fixture
def as_ptx(monkeypatch):
    """Loads the kernels of an earlier architecture from their PTX."""
    from eigh_autotune.kernels.runtime.compiler import Variant

    def compile(variant, original=Variant.compile):
        kernel = original(variant)
        if variant.capability != Hardware.of(GPU).capability:
            kernel.kernel = kernel.asm["ptx"].encode() + b"\0"
        return kernel

    monkeypatch.setattr(Variant, "compile", compile)


@pytest.mark.parametrize(("kind", "n", "dtype", "accuracy"), CASES)
@pytest.mark.parametrize("card", CARDS)
def test_another_cards_kernels_meet_the_gate(as_ptx, card, kind, n, dtype, accuracy):
    here, there = Hardware.of(GPU), CARDS[card]
    if there.shared_memory > here.shared_memory:
        pytest.skip("that card has more shared memory than this one")
    inputs = case(n, dtype, GPU, FAMILIES)
    problem = inputs.problem(accuracy=accuracy)
    # Programs that wait for each other must all fit on this card.
    there = there._replace(processors=min(there.processors, here.processors))
    schedule = kind.default(problem).schedule(problem, there)
    if there.capability >= min(here.capability, 90):
        schedule.hardware = here
    assert_unaided(inputs, launched(schedule, inputs.a), gate(n, accuracy))
