"""Sharpens and judges the results of a solver whose accuracy depends on the data, without waiting.

A solver's values can be wrong by far more than its residuals suggest, so each is replaced by its vector's Rayleigh
quotient. With R = A Q - Q diag(w), A is then similar to about diag(w) + C, where C = Q'R has nothing on its diagonal.
An entry of C moves two values that lie a gap apart by only its square over that gap. So the value error is bounded by
the 2-norm of the entries between close values, and a second-order term. Everything runs in double precision.
"""

import torch
from torch import Tensor

from eigh_autotune.accuracy import Errors, exact_residual, one_norm, parts, ratio, widen
from eigh_autotune.solvers.results import ALL_COLUMNS, orthogonality_loss, probe_rows

# The shares of the limit on the value error. What is left covers rounding, and the shortfall of the power method.
FIRST_ORDER, SECOND_ORDER = 1 / 2, 1 / 8
POWERS = 8


def review(a: Tensor, values: Tensor, vectors: Tensor, shift: Tensor, limits: Errors) -> tuple[Tensor, Tensor]:
    """The Rayleigh quotients of conditioned matrices, unsorted, and for each whether those pairs are within limits.

    Values are judged against the largest of them once `shift`, (batch, 1), is added back.
    """
    pieces = parts(len(a), a.shape[-1], copies=2)
    reviews = [_review(a[part], values[part], vectors[part], shift[part], limits) for part in pieces]
    if len(reviews) == 1:
        return reviews[0]
    return torch.cat([values for values, _ in reviews]), torch.cat([passed for _, passed in reviews])


def _review(a: Tensor, values: Tensor, vectors: Tensor, shift: Tensor, limits: Errors) -> tuple[Tensor, Tensor]:
    n, precision = a.shape[-1], torch.finfo(a.dtype)
    w, q = values.double(), widen(vectors)
    residual = exact_residual(a, w, q) if precision.bits == 64 else (widen(a) @ q).sub_(q * w[:, None, :])
    values = (w + torch.linalg.vecdot(q, residual, dim=1).real / torch.linalg.vecdot(q, q, dim=1).real).to(values.dtype)
    residual.sub_(q * (values - w)[:, None, :])
    passed = (
        (one_norm(residual) <= limits.residual * n * precision.eps * one_norm(a))
        & (orthogonality_loss(q) <= limits.orthogonality * n * precision.eps)
        & values.isfinite().all(1)
    )
    coupling = q.mH @ residual
    del q, residual
    allowed = limits.value * precision.eps * (values + shift).abs().amax(1).double()
    close = ratio(one_norm(coupling).square(), SECOND_ORDER * allowed)
    coupling.masked_fill_((values[:, :, None] - values[:, None, :]).abs_() > close[:, None, None], 0)
    return values, passed & (_two_norm(coupling) <= FIRST_ORDER * allowed)


def _two_norm(matrices: Tensor) -> Tensor:
    """Of nearly Hermitian matrices: a close upper bound for small ones, and the power method's estimate otherwise."""
    if matrices.shape[-1] <= ALL_COLUMNS:
        return torch.linalg.matrix_norm(matrices.mH @ matrices).sqrt()
    rows = probe_rows(matrices)
    for _ in range(POWERS):
        previous, rows = rows, rows @ matrices
    return ratio(torch.linalg.vector_norm(rows, dim=2), torch.linalg.vector_norm(previous, dim=2)).amax(1)
