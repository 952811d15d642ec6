"""F = Q diag(f) Q' as a differentiable function of A and of f, given A's decomposition.

With L the divided differences of f, dF = Q (L * (Q' dA Q) + diag(df)) Q', and that map is its own adjoint.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eigh_autotune.algebra.products import hermitian_part, matmul
from eigh_autotune.interface import first_order

# Gives L from the tensors that were saved for it. It runs only if a derivative is asked for.
Differences = Callable[..., Tensor]


def assemble(a: Tensor, f: Tensor, q: Tensor, differences: Differences, w: Tensor, more: Tensor) -> Tensor:
    """`q`, `w` and `more` are outside autograd, and `f` is within it only through parameters of its own."""
    if torch.compiler.is_compiling():  # It takes no tensor twice.
        return _Spectral.apply(a, f, q, differences, w, more.clone())
    return _WithTangents.apply(a, f, q, differences, w, more)


def _outward(q: Tensor, inner: Tensor) -> Tensor:
    return hermitian_part(matmul(matmul(q, inner), q.mH))


def _inward(q: Tensor, outer: Tensor) -> Tensor:
    return matmul(q.mH, matmul(hermitian_part(outer), q))


class _Spectral(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, f: Tensor, q: Tensor, differences: Differences, w: Tensor, more: Tensor) -> Tensor:
        return hermitian_part(matmul(q * f.unsqueeze(-2), q.mH))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, f, q, ctx.differences, w, more = inputs
        ctx.save_for_backward(a, f, q, w, more)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, f, q, w, more = ctx.saved_tensors
        projected = _inward(q, gradient)
        to_a = _outward(q, projected * ctx.differences(w, f.detach(), more)) if ctx.needs_input_grad[0] else None
        to_f = projected.diagonal(0, -2, -1).real if ctx.needs_input_grad[1] else None
        return first_order.final(to_a, a, f), first_order.final(to_f, a, f), None, None, None, None


class _WithTangents(_Spectral):
    """A compiler takes no function that has a forward mode."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Spectral.setup_context(ctx, inputs, output)
        a, f, q, _, w, more = inputs
        ctx.save_for_forward(a, f, q, w, more)

    @staticmethod
    def jvp(ctx: Any, da: Tensor, df: Tensor, *_: Any) -> Tensor | None:
        a, f, q, w, more = ctx.saved_tensors
        inner = _inward(q, da) * ctx.differences(w, f.detach(), more) + df.diag_embed()
        return first_order.final(_outward(q, inner), a, f)
