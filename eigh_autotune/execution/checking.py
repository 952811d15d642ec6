"""Sharpens and judges the results of a solver whose accuracy depends on the data.

A solver's values can be wrong by far more than its residuals suggest, so each is replaced by its vector's Rayleigh
quotient. With R = A Q - Q diag(w), A is then similar to about diag(w) + C, where C = Q'R has nothing on its diagonal.
An entry of C moves two values that lie a gap apart by only its square over that gap. So the value error is bounded by
the 2-norm of the entries between close values, and a second-order term. All is in double precision, but
the products of a single-precision problem on a card where that is slow.

A value also lies within its residual's length r of an eigenvalue, and within 2 r^2 / gap if the others are over 2 r
away. That settles most batches in a third of the launches, so a caller that may wait looks there first.
"""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm

from eigh_autotune.accuracy import Errors, exact_residual, one_norm, parts, ratio, widen
from eigh_autotune.algebra.orthogonality import gram_errors, probe_rows
from eigh_autotune.algebra.products import Multiply, close_product, is_lowered, is_slow_in_double
from eigh_autotune.execution.prepare import Conditioned
from eigh_autotune.problem import Solution

# The shares of the limit on the value error. What is left covers rounding, and the shortfall of the power method.
FIRST_ORDER, SECOND_ORDER = 1 / 2, 1 / 8
POWERS = 8
FULL_NORM = 48  # Up to this n, one product costs less than the power method.


def review(conditioned: Conditioned, solved: Solution, limits: Errors, wait: bool) -> tuple[Tensor, Tensor | None]:
    """The Rayleigh quotients, and for each matrix whether its pairs are within limits.

    That is None if all are, the solver reports no failure, and the quotients ascend; otherwise they are unsorted. It
    takes `wait` to find out.
    """
    a, (values, vectors, info) = conditioned.matrices, solved
    assert vectors is not None
    pieces = parts(len(a), a.shape[-1], copies=2)
    if len(pieces) == 1:
        return _review(conditioned, None, values, vectors, info, limits, wait)
    sharper, passed = torch.empty_like(values), a.new_ones(len(a), dtype=torch.bool)
    for part in pieces:
        sharper[part], verdicts = _review(conditioned, part, values[part], vectors[part], info[part], limits, wait)
        if verdicts is not None:
            passed[part] = verdicts
    return sharper, passed


def rayleigh_quotients(a: Tensor, values: Tensor, q: Tensor) -> Tensor:
    """Of vectors in double precision."""
    return _corrected(values, q, _residual(a, values, q)[1])


def _product_for(a: Tensor) -> Multiply:
    is_worth_it = a.shape[-1] > FULL_NORM and torch.finfo(a.dtype).bits == 32 and is_slow_in_double(a.device)
    return close_product if is_worth_it and not is_lowered(a) else torch.bmm


def _residual(a: Tensor, values: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """R, and each column's product with its vector."""
    if torch.finfo(a.dtype).bits == 64:
        residual = exact_residual(a, values, q)
    else:  # By rows, as libraries leave the vectors.
        residual = _product_for(a)(q.mT, widen(a).mT).mT.addcmul_(q, values.unsqueeze(1), value=-1)
    return residual, torch.linalg.vecdot(q, residual, dim=1).real


def _corrected(values: Tensor, q: Tensor, along: Tensor) -> Tensor:
    return (values + along / torch.linalg.vecdot(q, q, dim=1).real).to(values.dtype)


def _review(
    conditioned: Conditioned,
    part: slice | None,
    given: Tensor,
    vectors: Tensor,
    info: Tensor,
    limits: Errors,
    wait: bool,
) -> tuple[Tensor, Tensor | None]:
    a, q = conditioned.matrices if part is None else conditioned.matrices[part], widen(vectors)
    n, eps = a.shape[-1], torch.finfo(a.dtype).eps
    (residual, along), gram = _residual(a, given, q), gram_errors(q, _product_for(a))
    if wait and n > 1:
        # If this passes, the corrections are so small that the vectors' lengths do not count.
        values = torch.add(given, along, out=torch.empty_like(given))
        if _are_plainly_right(values, residual, gram, info, limits):
            return values, None
    values = _corrected(given, q, along)
    loss = one_norm(gram)
    del gram
    residual.sub_(q * (values.double() - given)[:, None, :])
    passed = (
        (one_norm(residual) <= limits.residual * n * eps * one_norm(a))
        & (loss <= limits.orthogonality * n * eps)
        & values.isfinite().all(1)
    )
    coupling = _product_for(a)(q.mH, residual)
    del q, residual
    allowed = limits.value * eps * (values + conditioned.shift[part or slice(None)]).abs().amax(1).double()
    close = ratio(_two_norm(coupling).square(), SECOND_ORDER * allowed)
    coupling.masked_fill_((values[:, :, None] - values[:, None, :]).abs_() > close[:, None, None], 0)
    return values, passed & (_two_norm(coupling) <= FIRST_ORDER * allowed)


def _are_plainly_right(values: Tensor, residual: Tensor, gram: Tensor, info: Tensor, limits: Errors) -> bool:
    """Whether all ascend, and are within limits by the longest residual and the narrowest gap of the whole batch.

    Both count against a matrix's largest value, which is at most its 1-norm, and at most twice what it is with the
    shift added back. A quotient's own residual is no longer than that of the value given.
    """
    (batch, n), eps = values.shape, torch.finfo(values.dtype).eps
    figures = values.new_full((3, batch, n), -math.inf, dtype=torch.float64)  # One launch then finds the worst.
    lengths, descents, losses = figures.unbind()
    vector_norm(residual, dim=1, out=lengths)
    torch.sub(values[:, :-1], values[:, 1:], out=descents[:, 1:])
    figures[:2].div_(vector_norm(values, math.inf, dim=1, keepdim=True))
    if gram.shape[2] == n:
        vector_norm(gram, 1, dim=1, out=losses)
    else:
        losses.copy_(one_norm(gram).unsqueeze(1))
    losses.add_(info.unsqueeze(1))
    longest, descent, worst_loss = figures.amax((1, 2)).tolist()
    narrowest = -descent - 2 * eps  # The quotients are rounded.
    return bool(
        worst_loss <= limits.orthogonality * n * eps
        and longest <= limits.residual * math.sqrt(n) * eps
        and narrowest > 2 * longest
        and 2 * longest**2 / narrowest <= FIRST_ORDER * limits.value * eps / 2
    )


def _two_norm(matrices: Tensor) -> Tensor:
    """Of nearly Hermitian matrices: a close upper bound for small ones, and the power method's estimate otherwise."""
    if matrices.shape[-1] <= FULL_NORM:
        return torch.linalg.matrix_norm(matrices.mH @ matrices).sqrt()
    rows = probe_rows(matrices)
    for _ in range(POWERS):
        previous, rows = rows, rows @ matrices
    return ratio(vector_norm(rows, dim=2), vector_norm(previous, dim=2)).amax(1)
