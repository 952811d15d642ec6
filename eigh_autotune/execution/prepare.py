"""Turns a caller's matrices into what a `TensorSolver` may assume, and its results back into theirs.

One triangle is mirrored, matrices that are not finite are blanked, and each is shifted and scaled by a power of two.

A row with nothing off the diagonal is *decoupled*: its entry is an eigenvalue and has to come back bit for bit.
Such rows move to the end and are *parked*: their entries are replaced by a number above the rest of the spectrum.
A solver then returns them last, whatever else it does, and no shape depends on the data.
"""

import math

import torch
from torch import Tensor

from eigh_autotune.accuracy import components, one_norm, power_of_two
from eigh_autotune.algebra.results import sort_pairs
from eigh_autotune.problem import Info, Solution

PARKING_MARGIN = 1.125  # Times a bound on the spectrum: wide for a half-precision solver, yet the norm barely grows.


class Conditioned:
    """Solve `matrices`, then pass the solution through `unpark` and `restore`.

    With `wait`, one look at the data skips the steps that finite, fully coupled matrices do not need. Those need
    not be shifted or scaled either, if they may stay `as_they_are`.
    """

    def __init__(self, a: Tensor, upper: bool, wait: bool, as_they_are: bool = False) -> None:
        self._entries = a.diagonal(0, 1, 2).real
        self._parked: Tensor | None = None
        self.matrices, coupling = _mirrored(a, upper)
        # Each quotient is NaN or 0 for a row that is decoupled, or in a matrix that is not finite.
        self._is_scaled = not (wait and as_they_are and math.isfinite(self._entries.addcdiv(coupling, coupling).sum()))
        if not self._is_scaled:
            self.matrices.diagonal(0, 1, 2).copy_(self._entries)
            return
        if wait:
            self._measure(self._entries, coupling)
            if (coupling / self._scale).min().item() > 0:
                self._apply_scale()
                return
        self._finite = (coupling.isfinite() & self._entries.isfinite()).all(1)
        self._park(coupling.masked_fill(~self._finite[:, None], 0))

    def _measure(self, entries: Tensor, coupling: Tensor) -> None:
        """Writes the diagonal, shifted, and finds the scale.

        Reflecting a matrix that is nearly a multiple of I piles up rounding errors on its diagonal. Taking out the
        part that all diagonal entries have in common avoids that, and never enlarges an entry.
        """
        low, high = entries.amin(1, keepdim=True), entries.amax(1, keepdim=True)
        self._shift = low.clamp_(min=0).minimum(high)
        shifted = torch.sub(entries, self._shift, out=self.matrices.diagonal(0, 1, 2).real)
        self._scale = power_of_two(coupling.maximum(shifted.abs()).amax(1, keepdim=True))

    def _apply_scale(self) -> None:
        components(self.matrices).flatten(1).div_(self._scale)

    def _park(self, coupling: Tensor) -> None:
        decoupled = coupling == 0
        self._order = decoupled.to(torch.uint8).argsort(dim=1, stable=True)
        self._parked = parked = decoupled.gather(1, self._order)
        self._entries = self._entries.gather(1, self._order)
        batch = torch.arange(len(parked), device=parked.device)[:, None, None]
        self.matrices = self.matrices[batch, self._order[:, :, None], self._order[:, None, :]].contiguous()
        # The first row is coupled if any is, so with its entry the parked rows change neither shift nor scale.
        first = self._entries[:, :1].masked_fill(parked[:, :1], 0)
        self._measure(first.where(parked, self._entries), coupling)
        self._apply_scale()
        self.matrices.masked_fill_(parked[:, :, None], 0)
        bound = one_norm(self.matrices).minimum(torch.linalg.matrix_norm(self.matrices)).clamp(min=1)
        self.matrices.diagonal(0, 1, 2).add_(parked * (PARKING_MARGIN * bound[:, None]))

    @property
    def is_ordinary(self) -> bool:
        """Whether all are known to be finite, with no row parked."""
        return self._parked is None

    @property
    def shift(self) -> Tensor:
        """What was taken from each diagonal, (batch, 1), in the units of `matrices`."""
        return self._shift / self._scale if self._is_scaled else torch.zeros_like(self._entries[:, :1])

    def unpark(self, solution: Solution) -> Solution:
        """Makes parked rows zero in `matrices`, and gives them exact pairs: they must hide no error from a check."""
        if self._parked is None:
            return solution
        values, vectors, info = solution
        parked = self._parked
        self.matrices.diagonal(0, 1, 2).masked_fill_(parked, 0)
        if vectors is not None:
            vectors = vectors.masked_fill(parked[:, :, None] | parked[:, None, :], 0)
            vectors.diagonal(0, 1, 2).masked_fill_(parked, 1)
        return Solution(values.masked_fill(parked, 0), vectors, info.masked_fill(parked[:, 0], Info.SOLVED))

    def restore(self, solution: Solution, ascending: bool) -> Solution:
        """The solution of the caller's matrices, with column-major vectors. Sorts unless the values are `ascending`."""
        values, vectors, info = solution
        if self._is_scaled:
            values = self._shift.addcmul(values, self._scale)
        if self._parked is None:
            if not ascending:
                values, vectors = sort_pairs(values, vectors)
            return Solution(values.contiguous(), None if vectors is None else column_major(vectors), info)
        values, ranking = self._entries.where(self._parked, values).sort(dim=1, stable=True)
        broken = ~self._finite
        if vectors is not None:
            batch = torch.arange(len(values), device=values.device)[:, None, None]
            rows = vectors.mT[batch, ranking[:, :, None], self._order.argsort(dim=1)[:, None, :]]
            vectors = column_major(rows.masked_fill_(broken[:, None, None], math.nan).mT)
        values = values.masked_fill_(broken[:, None], math.nan).contiguous()
        return Solution(values, vectors, info.masked_fill(broken, Info.NOT_FINITE))


def _mirrored(a: Tensor, upper: bool) -> tuple[Tensor, Tensor]:
    """Both triangles with zeros between them, and the largest component in each row."""
    if a.is_cpu:  # `tril` wakes every thread however small the input, which takes milliseconds on a busy host.
        index = torch.arange(a.shape[-1], device=a.device)
        half = a.where(index[:, None] < index if upper else index[:, None] > index, 0)
    else:
        half = a.triu(1) if upper else a.tril(-1)
    matrices = torch.add(half, half.mH, out=a.new_empty(a.shape))
    del half
    rows = components(matrices).flatten(2)
    return matrices, rows.abs().amax(2) if a.is_cpu else torch.linalg.vector_norm(rows, math.inf, dim=2)


def column_major(vectors: Tensor) -> Tensor:
    """With the strides that torch gives eigenvectors; copies only if they differ."""
    batch, n, _ = vectors.shape
    if vectors.stride() == (n * n, 1, n) and not vectors.is_conj():
        return vectors
    return vectors.new_empty_strided((batch, n, n), (n * n, 1, n)).copy_(vectors)
