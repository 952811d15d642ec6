"""The count of spills that CI holds the reductions to."""

import runpy

import pytest
from interface import ROOT

pytest.importorskip("triton")

in_steps = runpy.run_path(str(ROOT / "scripts" / "spills.py"))["in_steps"]


def listing(*instructions):
    return "".join(
        f"        /*{16 * place:04x}*/     {text} ;   /* 0x00 */\n" for place, text in enumerate(instructions)
    )


def test_only_the_innermost_loop_with_a_barrier_counts_with_the_polls_inside_it():
    code = listing(
        "STL [R1], R2",
        "LDL R2, [R1]",  # The loop over matrices starts here,
        "@P0 LDL.64 R4, [R1+0x8]",  # and a step here.
        "BAR.SYNC.DEFER_BLOCKING 0x0",
        "@!P1 STL [R1], R3",  # It polls.
        "@P2 BRA 0x40",
        "@P3 BRA 0x20",
        "BAR.SYNC.DEFER_BLOCKING 0x0",
        "@P4 BRA 0x10",
        "BRA 0x90",
    )
    assert in_steps(code) == 2


def test_code_that_cannot_be_read_does_not_pass_for_clean():
    with pytest.raises(ValueError, match="no loop"):
        in_steps(listing("LDL R2, [R1]", "BAR.SYNC 0x0", "EXIT"))
