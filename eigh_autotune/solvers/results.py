"""Steps on a solver's eigenpairs that the solvers and the result check share."""

import torch
from torch import Tensor

from eigh_autotune.accuracy import one_norm, widen

PROBES = 4
ALL_COLUMNS = 48  # Up to this n, one full product costs less than several with probe vectors.


def sort_pairs(values: Tensor, vectors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """By ascending value."""
    if values.is_cpu and (values[:, 1:] >= values[:, :-1]).all():  # On a GPU, looking would mean waiting.
        return values, vectors
    values, ranking = values.sort(dim=1, stable=True)
    return values, None if vectors is None else vectors.mT.gather(1, ranking[:, :, None].expand_as(vectors)).mT


def orthogonality_loss(vectors: Tensor) -> Tensor:
    """|Q'Q - I| of each matrix, or a close lower bound: probe vectors find the worst columns in O(n^2)."""
    n, q = vectors.shape[-1], widen(vectors)
    if n <= ALL_COLUMNS:
        gram = q.mH @ q
        gram.diagonal(0, 1, 2).sub_(1)
        return one_norm(gram)
    probes = probe_rows(q)
    columns = _longest((probes @ q.mT).conj() @ q - probes)  # With the probes on the right, MKL is ten times slower.
    gram = (q.gather(2, columns.expand(-1, n, -1)).mH @ q).mH
    return one_norm(gram - (torch.arange(n, device=q.device)[:, None] == columns).to(q.dtype))


def _longest(matrices: Tensor) -> Tensor:
    """The indices of a few of the longest columns, (batch, 1, PROBES)."""
    return matrices.abs().sum(1, keepdim=True).topk(PROBES, dim=2).indices


def probe_rows(q: Tensor) -> Tensor:
    """Hashed from their positions: no generator is drawn from, and a CUDA graph can capture it."""
    batch, n, _ = q.shape
    places = torch.arange(1, PROBES * n + 1, dtype=torch.float64, device=q.device)
    return (places.sin() * 65537).cos().to(q.dtype).view(PROBES, n).expand(batch, -1, -1)
