"""The schedules that the usual calls at a shape would run, for compiling them ahead of time."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from eigh_autotune.problem import Problem
from eigh_autotune.routines.base import Operand, Work
from eigh_autotune.routines.derivatives import eigh_adjoint, function_derivative
from eigh_autotune.routines.generalized import congruence, inverse_factor
from eigh_autotune.routines.products import assembly, matmul

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule


def schedules(problem: Problem, hardware: "Hardware") -> Iterator["Schedule"]:
    """Matrix functions, their gradients and that of `eigh`, and `B=`."""
    if problem.dtype != torch.float32 or not problem.vectors:
        return
    n = problem.n
    rows, columns = Operand((n, n)), Operand((n, n), by_columns=True)
    line, wide = Operand((n,)), Operand((n,), dtype=torch.float64)
    for routine, operands, option in (
        (assembly, (columns, line), 1),
        (function_derivative, (columns, rows, line, wide, wide, wide), 0),
        (function_derivative, (columns, rows, line, wide, wide, wide), 1),
        (eigh_adjoint, (columns, rows, line, line), 0),
        (eigh_adjoint, (columns, columns, line, line), 0),
        (inverse_factor, (rows,), 0),
        (congruence, (rows, rows), 0),
        (matmul, (rows, rows), 1),
    ):
        yield routine.schedule(Work(problem.batch, operands, option), hardware)
