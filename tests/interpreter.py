"""Runs a kernel schedule on the CPU with Triton's interpreter. TRITON_INTERPRET=1 must be set before Triton is imported."""

import numpy as np
import torch

from eigh_autotune.kernels import numbers
from eigh_autotune.kernels.schedule import Buffer, Hardware, Parameter
from eigh_autotune.problem import Problem, Solution

# With no processors, no tile stays in registers, so a schedule holds no Gluon kernel (Gluon has no interpreter).
HARDWARE = Hardware(capability=90, processors=0, shared_memory=227 * 1024)

# The interpreter has neither inline PTX nor libdevice.
numbers.rough_inverse = lambda x: 1.0 / x
numbers.libdevice.fast_dividef = lambda a, b: a / b


def interpret(solver, a, upper=False, vectors=True, hardware=HARDWARE):
    batch, n, _ = a.shape
    schedule = solver.schedule(Problem(a.device, a.dtype, batch, n, vectors), hardware)
    workspace = torch.full((schedule.workspace,), 0xFF, dtype=torch.uint8)  # NaN wherever nothing is written.
    values, rows = a.new_full((batch, n), 7.0), torch.full_like(a, 7.0)
    info = torch.full((batch,), 7, dtype=torch.int32)
    parameters = [a.contiguous(), int(upper), values, rows, info]

    def resolve(argument):
        if isinstance(argument, Buffer):
            return workspace[argument.offset :].view(argument.dtype)
        return parameters[argument.position] if isinstance(argument, Parameter) else argument

    with np.errstate(all="ignore"):
        for launch in schedule.launches:
            launch.kernel[launch.grid](*map(resolve, launch.arguments), **launch.settings)
    return Solution(values, rows.mT if vectors else None, info)
