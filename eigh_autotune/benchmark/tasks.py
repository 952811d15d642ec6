"""What callers do with a decomposition: through this package, and written out in torch around any solver."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

import eigh_autotune

Solve = Callable[[Tensor], tuple[Tensor, Tensor]]

RIDGE = 1e-5  # Of the largest diagonal entry, so that rounding leaves a covariance positive definite.
FEW = 16


class Task(NamedTuple):
    """Both forms take A and a second batch like it, and give the same tensors, which no choice of signs changes."""

    ours: Callable[..., tuple[Tensor, ...]]  # It takes `accuracy` too.
    by_hand: Callable[[Solve, Tensor, Tensor], tuple[Tensor, ...]]


def inputs(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """The second is well conditioned."""
    a, identity = covariances, torch.eye(covariances.shape[-1], dtype=covariances.dtype, device=covariances.device)
    size = a.diagonal(0, 1, 2).real.amax(1)[:, None, None]
    return a + RIDGE * size * identity, a.flip(1, 2) + size * identity


def _log(a: Tensor, weights: Tensor, **options: Any) -> tuple[Tensor, ...]:
    leaf = a.detach().requires_grad_()
    result = eigh_autotune.matrix_log(leaf, **options)
    return result, *torch.autograd.grad(result, leaf, weights)


def _log_by_hand(solve: Solve, a: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """Autograd takes the gradient to the pairs, and torch's formula from there."""
    w, q = (each.detach().requires_grad_() for each in solve(a))
    result = (q * w.log().unsqueeze(1)) @ q.mH
    to_w, to_q = torch.autograd.grad(result, (w, q), weights)
    with torch.no_grad():
        projected = q.mH @ to_q
        inner = 0.5 * (projected - projected.mH) / (w.unsqueeze(1) - w.unsqueeze(2))
        inner.diagonal(0, 1, 2).copy_(to_w)
        return result.detach(), q @ inner @ q.mH


def _generalized(a: Tensor, b: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return eigh_autotune.eigh(a, B=b, **options)[:1]


def _generalized_by_hand(solve: Solve, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    factor = torch.linalg.cholesky(b)
    w, y = solve(solve_triangular(factor, solve_triangular(factor, a, upper=False).mH, upper=False).contiguous())
    solve_triangular(factor.mH, y, upper=True)
    return (w,)


def _root(a: Tensor, _: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return (eigh_autotune.matrix_power(a, -0.25, **options),)


def _roots(a: Tensor, _: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return (eigh_autotune.matrix_power(list(a.unbind()), -0.25, **options)[0][None],)


def _root_by_hand(solve: Solve, a: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    w, q = solve(a)
    return ((q * (w**-0.25).unsqueeze(1)) @ q.mH,)


def _largest(a: Tensor, _: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return eigh_autotune.eigh(a, subset=slice(-FEW, None), **options)[:1]


TASKS = {
    "log+gradient": Task(_log, _log_by_hand),
    "generalized": Task(_generalized, _generalized_by_hand),
    "root": Task(_root, _root_by_hand),
    "roots of a list": Task(_roots, _root_by_hand),
    f"{FEW} vectors": Task(_largest, lambda solve, a, _: (solve(a)[0][:, -FEW:],)),
}
