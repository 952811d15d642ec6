"""Probes of an order at which reference values, or products of whole matrices, would cost many times the solve.

Their eigenvalues are planted, by a transform whose result can be written down row by row. All of a result's values are
judged, and a sample of its vectors: each against the matrix, and against every other vector.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from eigh_autotune.accuracy import ELEMENTS, Errors, widen

ORDER = 4096  # Larger matrices get these probes.
SAMPLE = 256


class LargeProbe:
    """H diag(values) H, for Hartley's transform H, with a sign or a phase on each row and column.

    That is a Toeplitz matrix plus a Hankel one, both from one FFT. The first `decoupled` values are on the diagonal.
    """

    def __init__(self, values: Tensor, decoupled: int, dtype: torch.dtype, device: torch.device) -> None:
        self.n, self._dtype, self._decoupled = len(values), dtype, decoupled
        self._values, self._waves = values.to(device), torch.fft.ifft(values[decoupled:]).to(device)
        seeded = torch.Generator().manual_seed(0)
        self._phases = widen(torch.randn(self.n, dtype=dtype, generator=seeded)).sgn().to(device)

    def matrix(self) -> Tensor:
        a = torch.empty(self.n, self.n, dtype=self._dtype, device=self._values.device)
        for part in self._parts():
            a[part] = self._rows(part)
        return a

    def errors(self, values: Tensor, vectors: Tensor | None) -> Errors:
        """Reconstruction is left out: the limits on the first two figures bound it."""
        eps, exact = torch.finfo(self._dtype).eps, self._values.sort().values
        residual, loss = (0.0, 0.0) if vectors is None else self._of_vectors(values, vectors)
        value = float((values - exact).abs().max() / exact.abs().max())
        figures = Errors(residual / (self.n * eps), loss / (self.n * eps), value / eps, 0.0)
        is_sound = all(map(math.isfinite, figures)) and not (values.diff() < 0).any()
        return figures if is_sound else Errors(*[math.inf] * 4)

    def _of_vectors(self, values: Tensor, vectors: Tensor) -> tuple[float, float]:
        chosen = torch.linspace(0, self.n - 1, SAMPLE, device=values.device).round().long()
        sample, residuals, losses, sizes, lengths = widen(vectors[:, chosen]), [], [], [], []
        for part in self._parts():
            rows, others = widen(self._rows(part)), widen(vectors[:, part])
            residuals.append((rows @ sample - sample[part] * values[chosen]).abs().sum(0))
            losses.append((others.mH @ sample - (self._indices(part) == chosen).double()).abs().sum(0))
            sizes.append(rows.abs().sum(1).max())
            lengths.append((others.abs().square().sum(0) - 1).abs().max())
        loss = torch.cat([torch.stack(losses).sum(0), torch.stack(lengths)]).max()
        return float(torch.stack(residuals).sum(0).max() / torch.stack(sizes).max()), float(loss)

    def _parts(self) -> Iterator[slice]:
        step = max(ELEMENTS // (4 * self.n), 1)
        return (slice(start, start + step) for start in range(0, self.n, step))

    def _indices(self, part: slice) -> Tensor:
        return torch.arange(self.n, device=self._values.device)[part, None]

    def _rows(self, part: slice) -> Tensor:
        i, j = self._indices(part) - self._decoupled, self._indices(slice(None)).T - self._decoupled
        coupled = self._waves.real[(i - j).abs() % len(self._waves)] + self._waves.imag[(i + j) % len(self._waves)]
        rows = coupled * self._phases[part, None] * self._phases.conj()
        return rows.where((i >= 0) & (j >= 0), self._values * (i == j)).to(self._dtype)


def large_probes(device: torch.device, dtype: torch.dtype, n: int) -> list[LargeProbe]:
    """One whose values are all apart, and one with clusters, values over twelve decades, and decoupled rows."""
    spread = 2 * torch.rand(n, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) - 1
    hard = spread.sign().where(spread.abs() < 0.5, 10 ** (24 * (spread.abs() - 1)))
    return [LargeProbe(spread, 0, dtype, device), LargeProbe(hard, 3, dtype, device)]
