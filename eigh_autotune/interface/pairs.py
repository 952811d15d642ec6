"""`B=` and `subset=`: some of the pairs of A x = w B x, and their derivatives.

With X all the vectors, and gaps[i, j] = w_j - w_i for each chosen j:

    P = X' (dA X - dB X w),   dw = diag(P),   dX = X (P / gaps off the diagonal, and -diag(X' dB X) / 2 on it)

So only gaps to a chosen value divide. Reverse mode is the adjoint of that map.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from eigh_autotune.algebra.products import hermitian_part
from eigh_autotune.foundation import torch_internals
from eigh_autotune.interface import first_order, refusals
from eigh_autotune.interface.gradients import over_gaps
from eigh_autotune.interface.operator import DTYPES, TRIANGLES, Result
from eigh_autotune.problem import Info
from eigh_autotune.routines import generalized
from eigh_autotune.routines.derivatives import check_phase_invariance
from eigh_autotune.routines.products import matmul

# Solves plain matrices outside autograd, from the triangle named. It gives the caller's results for a slice of the
# pairs, or for None all the pairs, which derivatives need.
Solve = Callable[[Tensor, str, slice | None], Result]

NOT_DEFINITE = "linalg.eigh: {}: B is not positive definite, or holds NaN or Inf."


def solve(plain: Solve, a: Tensor, b: Tensor | None, UPLO: str, subset: slice | None, wait: bool) -> Result:
    """Without `wait`, `plain` gives `info`, and a B that is not positive definite shows there."""
    if not isinstance(a, Tensor):
        raise TypeError(f"With B= or subset=, A must be a tensor, not {type(a).__name__}.")
    _check_subset(subset)
    if b is not None:
        if a.dim() < 2 or a.shape[-1] != a.shape[-2] or UPLO not in TRIANGLES or a.dtype not in DTYPES:
            plain(a.detach(), UPLO, None)  # For torch's own error.
        _check_b(a, b)
    chosen = slice(None) if subset is None else slice(subset.start, subset.stop)
    if not first_order.is_wanted(a, b):
        return plain(a, UPLO, chosen) if b is None else _generalized(plain, a, b, UPLO, chosen, wait)
    if b is None:
        w, x, info = plain(a.detach(), UPLO, None)
    else:
        w, x, info = _generalized(plain, a.detach(), b.detach(), UPLO, None, wait)
    assert x is not None
    first = w.shape[-1] - w[..., chosen.start :].shape[-1]  # A compiler cannot follow `slice.indices`.
    end = first + w[..., chosen].shape[-1]
    # Two nodes, so that a loss of the values alone never divides by a gap.
    attach, x = (_Part if torch.compiler.is_compiling() else _WithTangents).apply, x.mT.contiguous().mT
    return attach(a, b, w, x, first, end, False), attach(a, b, w, x, first, end, True), info


def _check_subset(subset: slice | None) -> None:
    if subset is None:
        return
    if not isinstance(subset, slice):
        raise TypeError(f"subset must be a slice, such as slice(-10, None) for the ten largest, not {subset!r}.")
    if subset.step not in (None, 1):
        raise ValueError(f"subset must be a slice with no step, but its step is {subset.step}.")


def _check_b(a: Tensor, b: Tensor) -> None:
    if not isinstance(b, Tensor):
        raise TypeError(f"B must be a tensor, not {type(b).__name__}.")
    if (b.dtype, b.device) != (a.dtype, a.device):
        raise RuntimeError(f"B must have A's dtype and device, {a.dtype} on {a.device}, not {b.dtype} on {b.device}.")
    if a.shape == b.shape:
        return
    leading = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
    if b.shape[-2:] != a.shape[-2:] or not all(x == y or x == 1 or y == 1 for x, y in leading):
        raise RuntimeError(f"B of shape {tuple(b.shape)} does not broadcast with A of shape {tuple(a.shape)}.")


def _generalized(plain: Solve, a: Tensor, b: Tensor, UPLO: str, chosen: slice | None, wait: bool) -> Result:
    """A B that is not positive definite leaves NaN in the plain problem. So an eager call need not look for one."""
    upper = int(UPLO in "Uu")
    inverse = generalized.inverse_factor(b, option=upper)
    is_eager = torch_internals.is_eager(a, b)
    if wait and not is_eager:
        inverse = refusals.require(inverse, generalized.is_definite(inverse), NOT_DEFINITE)
    reduced = generalized.congruence(inverse, a, option=upper)
    if wait and is_eager:
        try:
            w, y, info = plain(reduced, "L", chosen)
        except torch.linalg.LinAlgError:
            refusals.require(inverse, generalized.is_definite(inverse), NOT_DEFINITE)
            raise
    else:
        w, y, info = plain(reduced, "L", chosen)
    del reduced
    x = None if y is None else generalized.original_vectors(inverse, y)
    return w, x, None if info is None else info.where(generalized.is_definite(inverse), Info.NOT_DEFINITE.value)


class _Part(torch.autograd.Function):
    """The chosen values, or the chosen vectors."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor | None, w: Tensor, x: Tensor, first: int, end: int, vectors: bool) -> Tensor:
        return (x if vectors else w)[..., first:end].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.first, ctx.end, ctx.vectors = inputs[4:]
        ctx.save_for_backward(*inputs[:4])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, w, x), first, end = ctx.saved_tensors, ctx.first, ctx.end
        chosen, values = x[..., first:end], w[..., None, first:end]
        if ctx.vectors:
            p = matmul(x.mH, gradient)
            own = p.narrow(-2, first, end - first)
            if not torch.compiler.is_compiling():
                check_phase_invariance(own)
            left = matmul(x, over_gaps(p, w, first))
            for_b = left * values + chosen * own.diagonal(0, -2, -1).real.unsqueeze(-2) / 2
        else:
            left = chosen * gradient.unsqueeze(-2)
            for_b = left * values
        to_a = hermitian_part(matmul(left, chosen.mH)) if ctx.needs_input_grad[0] else None
        to_b = -hermitian_part(matmul(for_b, chosen.mH)) if ctx.needs_input_grad[1] else None
        return first_order.final(to_a, a, b), first_order.final(to_b, a, b), None, None, None, None, None


class _WithTangents(_Part):
    """A compiler takes no function that has a forward mode."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _Part.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:4])

    @staticmethod
    def jvp(ctx: Any, da: Tensor, db: Tensor | None, *_: Any) -> Tensor | None:
        (a, b, w, x), first, end = ctx.saved_tensors, ctx.first, ctx.end
        chosen = x[..., first:end]
        weighted = torch.zeros_like(chosen) if db is None else matmul(hermitian_part(db), chosen)
        moved = matmul(hermitian_part(da), chosen) - weighted * w[..., None, first:end]
        if not ctx.vectors:
            return first_order.final((chosen.conj() * moved).sum(-2).real, a, b)
        stretch = (chosen.conj() * weighted).sum(-2, keepdim=True).real
        return first_order.final(matmul(x, over_gaps(matmul(x.mH, moved), w, first)) - chosen * stretch / 2, a, b)
