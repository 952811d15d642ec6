"""The derivatives of A = V diag(w) V', the same as torch's.

With P = V' dA V and gaps[i, j] = w[j] - w[i]:   dw = diag(P),   dV = V (P / gaps, off the diagonal).
Reverse mode is the adjoint of that map. Both are made of differentiable operations, which gives the higher orders.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from eigh_autotune.algebra.products import matmul
from eigh_autotune.execution.executor import is_capturing
from eigh_autotune.foundation import torch_internals


def needed(a: Tensor) -> bool:
    """Whether reverse or forward mode is following `a`."""
    if a.requires_grad and torch.is_grad_enabled():
        return True
    return torch_internals.may_have_tangents() and forward_ad.unpack_dual(a).tangent is not None


def attach(a: Tensor, values: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Makes a decomposition that was computed outside autograd a differentiable function of `a`.

    Autograd must not know `values` and `vectors` as views, or it would forbid changing the results in place.
    """
    with torch_internals.single_level():
        return _Decomposition.apply(a, (values, vectors))


class _Decomposition(torch_internals.SingleLevelFunction):
    """An autograd node and no more, like those of torch's own operators.

    It is no `torch.autograd.Function`, which takes `torch.func` transforms upon itself and so cannot run inside an
    operator. `torch.library.register_autograd` is no way out: it knows neither forward mode nor those transforms.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, decomposition: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        values, vectors = decomposition
        ctx.save_for_backward(values, vectors)
        ctx.save_for_forward(values, vectors)
        # A loss of the eigenvalues alone must not divide zeros by the gaps, which may be zero too.
        ctx.set_materialize_grads(False)
        return values, vectors

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> tuple[Tensor, Tensor]:
        values, vectors = ctx.saved_tensors
        with torch_internals.set_forward_grad(True):  # For an outer `torch.func.jvp`.
            projected = matmul(vectors.mH, matmul(tangent, vectors))
            return projected.diagonal(0, -2, -1).real.clone(), matmul(vectors, _over_gaps(projected, values))

    @staticmethod
    def backward(ctx: Any, values_grad: Tensor | None, vectors_grad: Tensor | None) -> tuple[Tensor | None, None]:
        values, vectors = ctx.saved_tensors
        if vectors_grad is None:
            return None if values_grad is None else matmul(vectors * values_grad.unsqueeze(-2), vectors.mH), None
        projected = matmul(vectors.mH, vectors_grad)
        check_phase_invariance(projected)
        inner = _over_gaps(0.5 * (projected - projected.mH), values)
        if values_grad is not None:
            inner = inner + torch.diag_embed(values_grad)
        return matmul(vectors, matmul(inner, vectors.mH)), None


def _over_gaps(matrix: Tensor, values: Tensor) -> Tensor:
    """matrix[i, j] / (values[j] - values[i]), with zeros on the diagonal."""
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    gaps = values.unsqueeze(-2) - values.unsqueeze(-1)
    return matrix.masked_fill(diagonal, 0) / gaps.masked_fill(diagonal, 1)


def check_phase_invariance(projected: Tensor) -> None:
    """Refuses a loss that depends on the arbitrary phases of complex eigenvectors, where the data can be read."""
    if not projected.is_complex() or not _readable(projected):
        return
    if (projected.diagonal(0, -2, -1).imag.abs() > 1e-2).any():  # The tolerance is torch's.
        raise RuntimeError(
            "eigh: complex eigenvectors are specified up to multiplication by e^{i phi}. "
            "The loss depends on this phase, so its gradient is ill-defined."
        )


def _readable(tensor: Tensor) -> bool:
    """False under tracing, `vmap` and graph capture."""
    return not (torch_internals.is_subclass_like(tensor) or is_capturing(tensor.device))
