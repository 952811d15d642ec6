"""`B=` and `subset=`: some of the pairs of A x = w B x, and their derivatives.

With B = L L', the pairs of inverse(L) A inverse(L') are (w, L' x). With X all the vectors, and gaps[i, j] = w_j - w_i
for each chosen j:

    P = X' (dA X - dB X w),   dw = diag(P),   dX = X (P / gaps off the diagonal, and -diag(X' dB X) / 2 on it)

So only gaps to a chosen value divide. Reverse mode is the adjoint of that map.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from eigh_autotune.accuracy import widen
from eigh_autotune.algebra.products import hermitian_part, matmul
from eigh_autotune.interface import first_order, gradients, refusals
from eigh_autotune.interface.operator import DTYPES, TRIANGLES
from eigh_autotune.problem import Info

# Solves plain matrices, from the triangle named, outside autograd. Gives values, and maybe vectors and `info`.
Solve = Callable[[Tensor, str], tuple[Tensor, Tensor | None, Tensor | None]]


def solve(
    plain: Solve, a: Tensor, b: Tensor | None, UPLO: str, subset: slice | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Raises for a B that is not positive definite, unless `plain` gives `info`."""
    if not isinstance(a, Tensor):
        raise TypeError(f"With B= or subset=, A must be a tensor, not {type(a).__name__}.")
    _check_subset(subset)
    w, x, info = plain(a.detach(), UPLO) if b is None else _generalized(plain, a, b, UPLO)
    start, stop = (None, None) if subset is None else (subset.start, subset.stop)
    first = w.shape[-1] - w[..., start:].shape[-1]  # A compiler cannot follow `slice.indices`.
    end = first + w[..., start:stop].shape[-1]
    if x is None:
        return w[..., first:end].contiguous(), None, info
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


def _check_b(a: Tensor, b: Tensor, UPLO: str) -> None:
    if not isinstance(b, Tensor):
        raise TypeError(f"B must be a tensor, not {type(b).__name__}.")
    if (b.dtype, b.device) != (a.dtype, a.device):
        raise RuntimeError(f"B must have A's dtype and device, {a.dtype} on {a.device}, not {b.dtype} on {b.device}.")
    leading = zip(a.shape[:-2][::-1], b.shape[:-2][::-1], strict=False)
    if b.shape[-2:] != a.shape[-2:] or not all(x == y or x == 1 or y == 1 for x, y in leading):
        raise RuntimeError(f"B of shape {tuple(b.shape)} does not broadcast with A of shape {tuple(a.shape)}.")


def _generalized(plain: Solve, a: Tensor, b: Tensor, UPLO: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The steps around the plain solve are in double precision, which no setting of the caller's lowers."""
    if a.dim() < 2 or a.shape[-1] != a.shape[-2] or UPLO not in TRIANGLES or a.dtype not in DTYPES:
        plain(a.detach(), UPLO)  # For torch's own error.
    _check_b(a, b, UPLO)
    full_a, full_b = (_mirrored(widen(each.detach()), UPLO in "Uu") for each in (a, b))
    factor, failure = torch.linalg.cholesky_ex(full_b)
    is_definite = (failure == 0) & full_b.isfinite().flatten(-2).all(-1)
    factor = factor.where(is_definite[..., None, None], torch.eye(a.shape[-1], dtype=factor.dtype, device=a.device))
    reduced = solve_triangular(factor, solve_triangular(factor, full_a, upper=False).mH, upper=False)
    w, y, info = plain(hermitian_part(reduced).to(a.dtype), "L")
    x = None if y is None else solve_triangular(factor.mH, widen(y), upper=True).to(a.dtype)
    if info is None:
        complaint = "linalg.eigh: {}: B is not positive definite, or holds NaN or Inf."
        return refusals.require(w, is_definite, complaint), x, None
    x = None if x is None else x.where(is_definite[..., None, None], torch.nan)
    return w.where(is_definite[..., None], torch.nan), x, info.where(is_definite, Info.NOT_DEFINITE.value)


def _mirrored(a: Tensor, upper: bool) -> Tensor:
    half = a.triu(1) if upper else a.tril(-1)
    return half + half.mH + a.diagonal(0, -2, -1).real.diag_embed()


def _over_gaps(p: Tensor, w: Tensor, first: int, end: int) -> Tensor:
    """With zeros where a chosen vector meets itself."""
    index = torch.arange(w.shape[-1], device=w.device)
    is_own = index[:, None] == index[first:end]
    return p.masked_fill(is_own, 0) / (w[..., None, first:end] - w[..., None]).masked_fill(is_own, 1)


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
                gradients.check_phase_invariance(own)
            left = matmul(x, _over_gaps(p, w, first, end))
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
        return first_order.final(matmul(x, _over_gaps(matmul(x.mH, moved), w, first, end)) - chosen * stretch / 2, a, b)
