"""The derivatives of A = V diag(w) V', the same as torch's.

With P = V' dA V and gaps[i, j] = w[j] - w[i]:   dw = diag(P),   dV = V (P / gaps, off the diagonal).
Reverse mode is the adjoint of that map. Both are made of differentiable operations, which gives the higher orders.
"""

from typing import Any

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals
from eigh_autotune.routines.derivatives import eigh_adjoint
from eigh_autotune.routines.products import assembly, matmul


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
            return projected.diagonal(0, -2, -1).real.clone(), matmul(vectors, over_gaps(projected, values))

    @staticmethod
    def backward(ctx: Any, values_grad: Tensor | None, vectors_grad: Tensor | None) -> tuple[Tensor | None, None]:
        values, vectors = ctx.saved_tensors
        if vectors_grad is None:
            return None if values_grad is None else assembly(vectors, values_grad), None
        to_values = torch.zeros_like(values) if values_grad is None else values_grad
        return eigh_adjoint(vectors, vectors_grad, values, to_values), None


def over_gaps(p: Tensor, w: Tensor, first: int = 0) -> Tensor:
    """p[i, j] / (w[first + j] - w[i]), with zeros where a vector meets itself."""
    index, end = torch.arange(w.shape[-1], device=w.device), first + p.shape[-1]
    is_own = index[:, None] == index[first:end]
    return p.masked_fill(is_own, 0) / (w[..., None, first:end] - w[..., None]).masked_fill(is_own, 1)
