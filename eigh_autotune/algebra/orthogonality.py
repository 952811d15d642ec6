"""Finds and repairs vectors that are not orthogonal.

MKL's divide and conquer now and then loses two digits of orthogonality on graded sparse matrices, and reflectors lose
some on large matrices with many equal entries. The residuals stay small, so a Newton step towards the nearest
orthogonal matrix mends both and harms nothing.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from eigh_autotune.accuracy import gate, one_norm, promise, widen
from eigh_autotune.algebra.arrays import as_array, bytes_at
from eigh_autotune.algebra.products import Multiply
from eigh_autotune.problem import Info

PROBES = 4
# Up to these n, one full product costs less than several with probe vectors.
ALL_COLUMNS = {"cpu": 48, "cuda": 256}
SIGN_PROBES = 8
FEW_ROWS = 128  # Up to this many in all, the calls of a screen take longer than its arithmetic.
ONE_THREAD = 180  # Up to this n, NumPy's BLAS wakes no threads that would get in the way of torch's.


def orthogonality_loss(vectors: Tensor) -> Tensor:
    """|Q'Q - I| of each matrix, or a close lower bound."""
    return one_norm(gram_errors(widen(vectors)))


def gram_errors(q: Tensor, times: Multiply = torch.bmm) -> Tensor:
    """Q'Q - I. For a large Q only its worst columns, which probe vectors find in O(n^2)."""
    n = q.shape[-1]
    if n <= ALL_COLUMNS[q.device.type]:
        gram = times(q.mH, q)
        gram.diagonal(0, 1, 2).sub_(1)
        return gram
    probes = probe_rows(q)
    columns = _longest((probes @ q.mT).conj() @ q - probes)  # With the probes on the right, MKL is ten times slower.
    gram = (q.gather(2, columns.expand(-1, n, -1)).mH @ q).mH
    return gram - (torch.arange(n, device=q.device)[:, None] == columns).to(q.dtype)


def _longest(matrices: Tensor) -> Tensor:
    """The indices of a few of the longest columns, (batch, 1, PROBES)."""
    return matrices.abs().sum(1, keepdim=True).topk(PROBES, dim=2).indices


def probe_rows(q: Tensor) -> Tensor:
    batch, n, _ = q.shape
    return _hashed(PROBES, n, q.device).to(q.dtype).expand(batch, -1, -1)


def _hashed(rows: int, n: int, device: torch.device) -> Tensor:
    """Noise made from positions: no generator is drawn from, and a CUDA graph can capture it."""
    places = torch.arange(1, rows * n + 1, dtype=torch.float64, device=device)
    return (places.sin() * 65537).cos().view(rows, n)


@lru_cache(maxsize=256)
def _signs(n: int, dtype: torch.dtype) -> np.ndarray:
    return _hashed(SIGN_PROBES, n, torch.device("cpu")).sign().to(dtype).numpy()


def seems_orthogonal(q: Tensor) -> bool:
    """For (..., n, n) on the CPU, in Q's own precision: whether Q'Q leaves some probes of random signs as they are.

    A column of Q'Q - I at the promised limit moves an entry of each by 10 sqrt(n) eps or more, as a standard deviation.
    The threshold lies just above what rounding does.
    """
    n = q.shape[-1]
    signs = _signs(n, q.dtype)
    if n <= ONE_THREAD:
        columns = as_array(q)
        returned = (signs @ columns.swapaxes(-1, -2)).conj() @ columns
    else:
        with torch.autocast("cpu", enabled=False):
            returned = as_array((torch.from_numpy(signs) @ q.mT).conj() @ q)
    return bool(abs(returned - signs).max() <= (3 * math.sqrt(n) + 20) * torch.finfo(q.dtype).eps)


@lru_cache(maxsize=256)
def quick_screen(batch: int, n: int, dtype: torch.dtype) -> Callable[[Tensor], bool]:
    """The same for a few small real matrices, in the fewest calls. It goes by the probes' mean square change.

    That estimates the sum of the squares of Q'Q - I. The square of its 1-norm is at most (n + 1) / 2 times as much.
    """
    signs = _signs(n, dtype)
    limit = SIGN_PROBES * (promise(n, "full").orthogonality * n * torch.finfo(dtype).eps) ** 2 * 2 / (n + 1)
    offsets = range(0, batch * n * n * dtype.itemsize, n * n * dtype.itemsize)

    def screen(q: Tensor) -> bool:
        memory = bytes_at(q.data_ptr())
        for offset in offsets:
            rows = np.ndarray((n, n), signs.dtype, memory, offset)
            change = (signs.dot(rows).dot(rows.T) - signs).ravel()
            if not float(change.dot(change)) <= limit:
                return False
        return True

    return screen


def repair(q: Tensor) -> Tensor | None:
    """Mends a batch in place. Gives the `info` of each matrix, unless all were sound."""
    n = q.shape[-1]
    limit = gate(n, "full").orthogonality * n * torch.finfo(q.dtype).eps
    (bad,) = torch.where(~(orthogonality_loss(q) <= limit))
    if not len(bad):
        return None
    skewed = widen(q[bad])
    q[bad] = (1.5 * skewed - 0.5 * skewed @ (skewed.mH @ skewed)).to(q.dtype)
    info = q.new_zeros(len(q), dtype=torch.int32)
    info[bad[~(orthogonality_loss(q[bad]) <= limit)]] = Info.FAILED
    return info
