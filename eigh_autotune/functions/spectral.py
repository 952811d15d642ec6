"""F = Q diag(f) Q' as a differentiable function of A and of f, given A's decomposition.

With L the divided differences of f, dF = Q (L * (Q' dA Q) + diag(df)) Q', and that map is its own adjoint.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals
from eigh_autotune.functions.scalars import Scalar, of_clamp
from eigh_autotune.interface import first_order
from eigh_autotune.routines.derivatives import differences, function_derivative, in_eigenbasis
from eigh_autotune.routines.products import assembly, matmul

# The part of that map that takes dA, as a function of (dA, Q, w, f, more).
Derivative = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def of_scalar(scalar: Scalar, is_clamped: bool) -> Derivative:
    """`more` is w as the function got it. Where a clamp is flat, the slope does not count, even if infinite."""

    def derivative(x: Tensor, q: Tensor, w: Tensor, _: Tensor, clamped: Tensor) -> Tensor:
        if w.dtype == torch.float32:
            wide = clamped.double()
            f, slope = scalar.value(wide), scalar.slope(wide)
            slope = slope.where(clamped == w, 0) if is_clamped else slope
            return function_derivative(q, x, w, f, slope, f, option=int(scalar.is_mild))
        factors = scalar.differences(clamped)
        if is_clamped:
            inner = of_clamp(w, clamped)
            factors = (factors * inner).where(inner != 0, 0)
        return in_eigenbasis(matmul, q, x, factors)

    return derivative


def of_any(x: Tensor, q: Tensor, w: Tensor, f: Tensor, slope: Tensor) -> Tensor:
    """The `Derivative` of a function that is known only in w's own precision."""
    if not w.shape[-1]:
        return x
    wide, slope = f.double(), slope.double()
    size = wide.abs().amax(-1, keepdim=True) + (w * slope).abs().nan_to_num(0, 0)
    if w.dtype == torch.float32:
        return function_derivative(q, x, w, wide, slope, size * 2.0**29)
    return in_eigenbasis(matmul, q, x, differences(w, f, slope, size))


def assemble(a: Tensor, f: Tensor, q: Tensor, derivative: Derivative, w: Tensor, more: Tensor) -> Tensor:
    """`q`, `w` and `more` are outside autograd, and `f` is within it only through parameters of its own."""
    if torch.compiler.is_compiling():  # It takes no tensor twice.
        return _Spectral.apply(a, f, q, derivative, w, more.clone())
    if torch_internals.transforms_are_active():
        return _WithTangents.apply(a, f, q, derivative, w, more)
    return _Eager.apply(a, f, q, derivative, w, more) if first_order.is_wanted(a, f) else assembly(q, f, option=1)


class _Spectral(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, f: Tensor, q: Tensor, derivative: Derivative, w: Tensor, more: Tensor) -> Tensor:
        return assembly(q, f, option=1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        a, f, q, ctx.derivative, w, more = inputs
        ctx.save_for_backward(a, f, q, w, more)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, f, q, w, more), (for_a, for_f, *_) = ctx.saved_tensors, ctx.needs_input_grad
        to_a = ctx.derivative(gradient, q, w, f.detach(), more) if for_a else None
        to_f = (q.conj() * matmul(gradient, q)).sum(-2).real if for_f else None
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
        return first_order.final(ctx.derivative(da, q, w, f.detach(), more) + assembly(q, df, option=1), a, f)


class _Eager(torch_internals.SingleLevelFunction):
    """The same with no `setup_context`, which transforms need, and which takes longer than a small solve."""

    backward, jvp = staticmethod(_WithTangents.backward), staticmethod(_WithTangents.jvp)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _Spectral.forward(*inputs)
        _WithTangents.setup_context(ctx, inputs, output)
        return output
