"""From A x = w B x to a plain problem. With B = L L' and W = inverse(L), the pairs of W A W' are (w, L' x).

The option of each routine says that the upper triangle is the one to read.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigh_autotune.algebra.products import Multiply, hermitian_part
from eigh_autotune.routines.base import Work
from eigh_autotune.routines.operator import Operation
from eigh_autotune.routines.products import matmul

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Schedule


def _mirrored(a: Tensor, upper: int) -> Tensor:
    half = a.triu(1) if upper else a.tril(-1)
    return half + half.mH + a.diagonal(0, -2, -1).real.diag_embed()


class InverseFactor(Operation):
    """W from B. Its last entry is NaN if B is not positive definite, or not finite.

    It solves W L = I. With L W = I the pairs would have far larger residuals.
    """

    name, ranks = "inverse factor", (2,)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        b = _mirrored(tensors[0], option)
        factor, failure = torch.linalg.cholesky_ex(b)
        is_definite = ((failure == 0) & b.isfinite().flatten(-2).all(-1))[..., None, None]
        identity = torch.eye(b.shape[-1], dtype=b.dtype, device=b.device)
        factor = factor.where(is_definite, identity)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
        return inverse.where(is_definite, torch.nan)

    def in_complex(self, option: int, *tensors: Tensor) -> Tensor:
        return self.on_library(option, *tensors)

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.cholesky import inverse_factor

        inverse_factor(schedule, work.batch, arrays[0], bool(work.option), arrays[1])

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        """The triangles differ."""
        n = noise[0].shape[-1]
        return [noise[0].clamp(-2, 2) + 6 * n**0.5 * torch.eye(n, dtype=torch.float32, device="cpu")]


class Congruence(Operation):
    """W A W' from W and A, exactly Hermitian."""

    name, ranks = "congruence", (2, 2)

    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        w, a = tensors
        return hermitian_part(times(times(w, _mirrored(a, option)), w.mH))

    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        from eigh_autotune.kernels.dense.sandwiches import sandwich

        w, a, out = arrays
        sandwich(schedule, work.batch, "congruence", w._replace(triangle="lower").T, a, out, upper=bool(work.option))

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        return noise[0].tril(), noise[1]


inverse_factor, congruence = InverseFactor(), Congruence()


def is_definite(w: Tensor) -> Tensor:
    """For each B, from its W."""
    return ~w[..., -1:, -1:].isnan().flatten(-2).any(-1)


def original_vectors(w: Tensor, y: Tensor) -> Tensor:
    """W' Y, stored by columns."""
    return matmul(y.mT, w.conj(), option=1).mT
