"""Judges the results of a solver whose accuracy depends on the data, in O(n^2) a matrix and without waiting.

Each figure is a maximum over columns. A few products with fixed random vectors estimate the length of every column
of A Q - Q diag(w) and of Q'Q - I, and the longest ones are then computed in full. That bounds both ratios from below,
and closely, so neither raises a false alarm. Everything runs in double precision.
"""

import torch
from torch import Tensor

from eigh_autotune.accuracy import Errors, one_norm, parts, widen

PROBES = 4
ALL_COLUMNS = 48  # Up to this n, the full products cost less than choosing among their columns.


def passes(a: Tensor, values: Tensor, vectors: Tensor, radius: Tensor, limits: Errors) -> Tensor:
    """For each conditioned matrix, whether its pairs are within the limits. Values are judged against `radius`."""
    verdicts = [_passes(a[part], values[part], vectors[part], radius[part], limits) for part in parts(*values.shape)]
    return verdicts[0] if len(verdicts) == 1 else torch.cat(verdicts)


def _passes(a: Tensor, values: Tensor, vectors: Tensor, radius: Tensor, limits: Errors) -> Tensor:
    n, eps = a.shape[-1], torch.finfo(a.dtype).eps
    size = one_norm(a)
    a, w, q = widen(a), values.double()[:, None, :], widen(vectors)
    chosen, chosen_values = q, w
    if n > ALL_COLUMNS:
        probes = _probes(q)
        residuals = (probes @ a) @ q - (probes @ q) * w
        columns = torch.cat([_longest(residuals), _longest(w)], 2)  # Values err most at the ends.
        chosen, chosen_values = q.gather(2, columns.expand(-1, n, -1)), w.gather(2, columns)
    residual = a @ chosen - chosen * chosen_values
    # How far each value lies from its vector's Rayleigh quotient, which is far closer to the truth.
    drift = (chosen.conj() * residual).sum(1).abs().amax(1)
    return (
        (one_norm(residual) <= limits.residual * n * eps * size)
        & (orthogonality_loss(q) <= limits.orthogonality * n * eps)
        & (drift <= limits.value * eps * radius)
        & values.isfinite().all(1)
    )


def orthogonality_loss(vectors: Tensor) -> Tensor:
    """|Q'Q - I| of each matrix, or a close lower bound."""
    n, q = vectors.shape[-1], widen(vectors)
    if n <= ALL_COLUMNS:
        gram = q.mH @ q
        gram.diagonal(0, 1, 2).sub_(1)
        return one_norm(gram)
    probes = _probes(q)
    columns = _longest((q @ probes.mT).mH @ q - probes)
    gram = (q.gather(2, columns.expand(-1, n, -1)).mH @ q).mH
    return one_norm(gram - (torch.arange(n, device=q.device)[:, None] == columns).to(q.dtype))


def _longest(matrices: Tensor) -> Tensor:
    """The indices of a few of the longest columns, (batch, 1, PROBES)."""
    return matrices.abs().sum(1, keepdim=True).topk(PROBES, dim=2).indices


def _probes(q: Tensor) -> Tensor:
    """Hashed from their positions: no generator is drawn from, and a CUDA graph can capture it."""
    batch, n, _ = q.shape
    places = torch.arange(1, PROBES * n + 1, dtype=torch.float64, device=q.device)
    return (places.sin() * 65537).cos().to(q.dtype).view(PROBES, n).expand(batch, -1, -1)
