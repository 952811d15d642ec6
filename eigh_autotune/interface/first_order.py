"""Keeps a derivative that was worked out from fixed eigenpairs from being differentiated in its turn.

That would treat the pairs as constants, and give a finite, wrong answer.
"""

from typing import Any

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals

MESSAGE = (
    "eigh_autotune: matrix functions, and eigh with B= or subset=, have first derivatives only. For higher ones, "
    "write the function with plain eigh, which has them where the eigenvalues differ."
)


def is_wanted(*inputs: Tensor | None) -> bool:
    """Whether a derivative by any of these may be asked for."""
    for each in inputs:
        if each is not None and torch_internals.is_differentiated(each):
            return True
    return torch_internals.transforms_are_active()


def final(derivative: Tensor | None, *inputs: Tensor | None) -> Tensor | None:
    """The derivative, which now raises if it is differentiated by the inputs. A compiler refuses that by itself."""
    if derivative is None or torch.compiler.is_compiling() or not is_wanted(*inputs):
        return derivative
    return derivative + _Refusal.apply(*(each for each in inputs if each is not None))


class _Refusal(torch.autograd.Function):
    """Zero, with no derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(MESSAGE)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise NotImplementedError(MESSAGE)
