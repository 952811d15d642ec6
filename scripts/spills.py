"""Counts the spills in the steps of the on-chip reductions, from their machine code. Needs no GPU.

A step is a chain of delays, and ptxas also stops overlapping loads once a loop spills, so a few more cost a lot.
"""

import re
import subprocess
import tempfile
import tomllib
from pathlib import Path

from triton import knobs
from triton.compiler import CompiledKernel

from eigh_autotune.kernels.runtime.compiler import Variant

ARCHITECTURE = 90  # The one on which the reductions' speed has been measured.
ALLOWANCES = Path(__file__).with_suffix(".toml")
INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]+)\*/\s+(?:@!?\w+ )?(\w+)([^;]*);", re.MULTILINE)


def is_watched(variant: Variant) -> bool:
    return variant.capability == ARCHITECTURE and variant.kernel.is_gluon()


def label(variant: Variant) -> str:
    settings = {name: value for name, value in variant.settings if name.isupper() or name == "maxnreg"}
    dtype = next(each for each in variant.types if each.startswith("*"))[1:] + " complex" * settings.pop("COMPLEX")
    return " ".join([variant.kernel.__name__, dtype, *(f"{name}={value}" for name, value in settings.items())])


def in_steps(listing: str) -> int:
    """Loads and stores of local memory in the innermost loops that hold a barrier."""
    code = [(int(address, 16), operation, rest) for address, operation, rest in INSTRUCTION.findall(listing)]
    jumps = [(re.search("0x([0-9a-f]+)", rest), end) for end, operation, rest in code if operation == "BRA"]
    loops = [range(int(target[1], 16), end + 1) for target, end in jumps if target]
    loops = [loop for loop in loops if any(operation == "BAR" and at in loop for at, operation, _ in code)]
    steps = [loop for loop in loops if not any(o != loop and o[0] in loop and o[-1] in loop for o in loops)]
    if not steps:
        raise ValueError("the machine code has no loop with a barrier")
    return sum(operation in ("LDL", "STL") and any(at in step for step in steps) for at, operation, _ in code)


def fault(variant: Variant, kernel: CompiledKernel) -> str | None:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        found = in_steps(subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True))
    allowed = tomllib.loads(ALLOWANCES.read_text()).get(label(variant), 0)
    if found > allowed:
        return f'its steps spill more than the {allowed} in {ALLOWANCES.name}: "{label(variant)}" = {found}'
    return None
