"""The derivatives that have the form Q M Q', for orthonormal Q. Each is one launch for small matrices."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigh_autotune.algebra.products import Multiply, hermitian_part
from eigh_autotune.execution.executor import is_capturing
from eigh_autotune.foundation import torch_internals
from eigh_autotune.routines.base import Work
from eigh_autotune.routines.operator import Operation, like_vectors

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Schedule


def gaps(x: Tensor) -> Tensor:
    """x[j] - x[i] in row i and column j."""
    return x.unsqueeze(-2) - x.unsqueeze(-1)


def in_eigenbasis(times: Multiply, q: Tensor, x: Tensor, factors: Tensor) -> Tensor:
    """Q (factors * Q' X Q) Q' for the Hermitian part of X. The factors must be symmetric."""
    return hermitian_part(times(times(q, times(q.mH, times(x, q)) * factors), q.mH))


class FunctionDerivative(Operation):
    """`in_eigenbasis` with f's divided differences, from Q, X, w, and in fp64 the lines that `differences` takes.

    The option says that f is mild (`functions/scalars.py`).
    """

    name, ranks = "function derivative", (2, 2, 1, 1, 1, 1)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        q, x, w, *lines = tensors
        return in_eigenbasis(times, q, x, differences(w.double(), *lines).to(w.dtype))

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.sandwiches import sandwich

        sandwich(schedule, work.batch, "function", arrays[0], arrays[1], arrays[-1], arrays[2:-1], in_parts=work.option)

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        q, x, w = noise[:3]
        w = (4 * w).round() / 4  # Many ties.
        return like_vectors(q), x, w, w.double().sin(), w.double().cos(), w.double().sin()


def differences(w: Tensor, f: Tensor, slope: Tensor, size: Tensor) -> Tensor:
    """(f[j] - f[i]) / (w[j] - w[i]), where f errs by no more than `size` does when rounded to fp64.

    The mean of the two slopes stands in at a tie, and for a quotient that agrees with it to within that error.
    """
    gap, rise, half, error = gaps(w), gaps(f), 0.5 * slope, 2 * torch.finfo(torch.float64).eps * size.abs()
    mean = half.unsqueeze(-1) + half.unsqueeze(-2)
    agrees = (mean * gap - rise).abs() <= error.unsqueeze(-1) + error.unsqueeze(-2)
    return mean.where((gap == 0) | agrees, rise / gap)


class EighAdjoint(Operation):
    """The gradient of A from Q, Q's gradient, w and w's gradient. It is torch's, with NaN at a tie."""

    name, ranks = "eigh adjoint", (2, 2, 1, 1)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        q, to_q, w, to_w = tensors
        qh = q.mH
        projected = times(qh, to_q)
        check_phase_invariance(projected)
        inner, gap = projected - projected.mH, gaps(w + w)
        del projected
        if torch.is_grad_enabled():  # The diagonal is replaced, but its NaN would reach a gradient.
            gap.diagonal(0, -2, -1).fill_(1)
        inner.div_(gap)
        if torch_internals.is_subclass_like(to_w):  # It may have a batch that the rest lacks.
            inner = inner.triu(1) + inner.tril(-1) + to_w.diag_embed()
        else:
            inner.diagonal(0, -2, -1).copy_(to_w)
        return times(q, times(inner, qh))

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.sandwiches import sandwich

        sandwich(schedule, work.batch, "eigh", arrays[0], arrays[1], arrays[-1], arrays[2:-1], in_parts=True)

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        q, to_q, w, to_w = noise
        return like_vectors(q), to_q, (1 + w.abs()).cumsum(-1), to_w


def check_phase_invariance(projected: Tensor) -> None:
    """Refuses a loss that depends on the arbitrary phases of complex eigenvectors, where the data can be read."""
    if not projected.is_complex() or torch_internals.is_subclass_like(projected) or is_capturing(projected.device):
        return
    if (projected.diagonal(0, -2, -1).imag.abs() > 1e-2).any():  # The tolerance is torch's.
        raise RuntimeError(
            "eigh: complex eigenvectors are specified up to multiplication by e^{i phi}. "
            "The loss depends on this phase, so its gradient is ill-defined."
        )


function_derivative, eigh_adjoint = FunctionDerivative(), EighAdjoint()
