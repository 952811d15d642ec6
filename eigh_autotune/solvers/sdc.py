"""Spectral divide and conquer.

The basis is cut into segments, each of which spans an invariant subspace. A step takes A on a segment, shifts it, finds
its matrix sign by Newton-Schulz iterations, and turns the segment so that the eigenvalues below the shift come first.
Narrow segments are leaves and are diagonalised directly.

Halves are seldom equal and a shift can hit an eigenvalue, so nothing is assumed of a split: each segment has its own
size and scale, those of like size are padded into one batch, and one whose halves stay coupled is tried again with
another shift. That costs one wait for the device on each level.
"""

from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field
from torch import Tensor

from eigh_autotune.algebra.products import Precision, matmul
from eigh_autotune.problem import Problem, Solution
from eigh_autotune.solvers.base import TensorSolver
from eigh_autotune.solvers.subspaces import (
    can_diagonalise,
    diagonalise,
    eigenpairs,
    longest_row,
    orthonormalise,
    set_apart,
)

if TYPE_CHECKING:
    from optuna.trial import BaseTrial

BOOST = 1.6  # Small eigenvalues grow 2.4 times a step, and none falls below 0.35, which would amplify rounding.
ROUNDING = 2.0**-50  # What the fp64 products of a split leave by themselves; it stands in for a smaller eps.
LEVELS = 96  # A graded fp64 spectrum sheds about a decade of one sign on each level.
MISSES = 8  # Shifts in a row that may fail to split a segment before its matrix is given up.
GOLDEN = 0.6180339887498949  # Its multiples, modulo 1, keep clear of each other.


class Segment(NamedTuple):
    start: int  # Counted through the rows of the whole batch.
    size: int
    misses: int = 0


class SDC(TensorSolver):
    """Nearly all matrix products, but tens of times the arithmetic of a tridiagonal reduction."""

    long_shot: ClassVar[bool] = True

    name: Literal["sdc"] = "sdc"
    boosted: int = Field(default=10, ge=0, le=40)  # Sign iterations that widen the gap at the shift,
    plain: int = Field(default=5, ge=0, le=20)  # that converge,
    polishing: int = Field(default=2, ge=0, le=8)  # and that do so in fp64 whatever the precision.
    padding: int = Field(default=16, ge=1, le=256)  # Segments are batched at widths that are multiples of this.
    leaf: int = Field(default=32, ge=2, le=256)
    final_qr: bool = True
    precision: Precision = "full"
    tolerance: float = Field(default=2.0, gt=0, le=1000)  # The residual a split may leave a vector, in eps |A|_F.

    def supports(self, problem: Problem) -> bool:
        loose = problem.dtype == torch.float32 and problem.accuracy == "fast"
        return can_diagonalise(self.leaf, problem) and (loose or self.precision == "full")

    def memory(self, problem: Problem) -> int:
        return 16 * 8 * problem.batch * (self._width(problem.n) + self.padding) ** 2

    @classmethod
    def default(cls, problem: Problem) -> Self:
        return cls(tolerance=100.0) if problem.accuracy == "fast" else cls()

    @classmethod
    def suggest(cls, trial: "BaseTrial", problem: Problem) -> Self:
        fast, cuda = problem.accuracy == "fast", problem.device.type == "cuda"
        knobs: dict[str, object] = {
            "boosted": trial.suggest_int("boosted", 6, 16),
            "plain": trial.suggest_int("plain", 3, 6),
            "polishing": trial.suggest_int("polishing", 1, 3),
            "padding": trial.suggest_categorical("padding", [8, 16, 32, 64]),
            "leaf": trial.suggest_categorical("leaf", [16, 32] if cuda else [16, 32, 64, 128]),
            "final_qr": trial.suggest_categorical("final_qr", [False, True]),
            "tolerance": trial.suggest_float("tolerance", *((20, 500) if fast else (0.5, 8)), log=True),
        }
        if fast and cuda and problem.dtype == torch.float32:
            knobs["precision"] = trial.suggest_categorical("precision", ["full", "bf16x3"])
        return cls.model_validate(knobs)

    def solve(self, a: Tensor, problem: Problem) -> Solution:
        batch, n, _ = a.shape
        a = a.double()
        noise = max(torch.finfo(problem.dtype).eps, ROUNDING) * torch.linalg.matrix_norm(a)
        rows = torch.eye(n, dtype=a.dtype, device=a.device).repeat(batch, 1, 1)
        segments = [Segment(matrix * n, n) for matrix in range(batch)]
        abandoned: list[Segment] = []
        for level in range(LEVELS):
            if not segments:
                break
            images, groups = rows @ a, self._group(segments)
            cuts = [self._step(rows, images, noise, *each, level) for each in groups.items()]
            stepped, segments = [segment for group in groups.values() for segment in group], []
            for (start, size, misses), cut in zip(stepped, torch.cat(cuts).tolist(), strict=True):
                if cut == 0:
                    (segments if misses < MISSES else abandoned).append(Segment(start, size, misses + 1))
                elif cut < size:
                    segments += [Segment(start, cut), Segment(start + cut, size - cut)]
        failed = torch.zeros(batch, dtype=torch.bool, device=a.device)
        failed[[start // n for start, _, _ in segments + abandoned]] = True
        return eigenpairs(a, orthonormalise(rows) if self.final_qr else rows, failed, problem)

    def _width(self, size: int) -> int:
        return self.leaf if size <= self.leaf else -(-size // self.padding) * self.padding

    def _group(self, segments: list[Segment]) -> dict[int, list[Segment]]:
        groups: dict[int, list[Segment]] = {}
        for segment in segments:
            groups.setdefault(self._width(segment.size), []).append(segment)
        return groups

    def _step(
        self, rows: Tensor, images: Tensor, noise: Tensor, width: int, segments: list[Segment], level: int
    ) -> Tensor:
        """Turns the segments of `rows` in place. Gives the size of each lower half: 0 for a miss, all if it is done."""
        n, all_rows = rows.shape[2], rows.flatten(0, 1)
        starts, sizes, _ = torch.tensor(segments, device=rows.device).unbind(1)
        place = torch.arange(width, device=rows.device)
        live = place < sizes[:, None]
        # Padding repeats the segment's last row: it is read as zero, and written as that row again.
        within = place.minimum(sizes[:, None] - 1)
        chosen = starts[:, None] + within
        basis = all_rows[chosen] * live[:, :, None]
        blocks = basis @ (images.flatten(0, 1)[chosen] * live[:, :, None]).mT
        blocks = (blocks + blocks.mT) / 2
        blocks -= (blocks.diagonal(dim1=1, dim2=2).sum(1) / sizes)[:, None, None] * live.diag_embed()
        if width == self.leaf:
            turn, cuts = diagonalise(set_apart(blocks, ~live)), sizes
        else:
            turn, cuts = self._split(blocks, live, noise[starts // n], level)
        all_rows[chosen] = (turn @ basis).take_along_dim(within[:, :, None], 1)
        return cuts

    def _split(self, blocks: Tensor, live: Tensor, noise: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """For blocks of zero trace: the new basis in terms of the old, and what `_step` gives."""
        width, sizes = live.shape[1], live.sum(1)
        identity = torch.eye(width, dtype=blocks.dtype, device=blocks.device)
        sign = self._sign(_shifted(blocks, live, level))
        cuts = ((width - sign.diagonal(dim1=1, dim2=2).sum(1)) / 2).round().long()
        lower = torch.arange(width, device=blocks.device) < cuts[:, None]

        # Random rows, projected on either half. The second pass starts from good ones and so amplifies no error.
        generator = torch.Generator(blocks.device).manual_seed(level)
        turn = torch.randn(width, width, dtype=blocks.dtype, device=blocks.device, generator=generator)
        turn = turn.where(live[:, :, None] & live[:, None, :], identity)
        for _ in range(2):
            turn = orthonormalise(turn + (1 - 2 * lower[:, :, None]) * (turn @ sign))

        across = (turn @ blocks @ turn.mT) * (lower[:, :, None] != lower[:, None, :])
        orthonormal = longest_row(turn @ turn.mT - identity) <= 8 * width * torch.finfo(turn.dtype).eps
        split = orthonormal & (longest_row(across) <= self.tolerance * noise) & (cuts > 0) & (cuts < sizes)
        scalar = torch.linalg.matrix_norm(blocks) <= noise / 4  # One repeated eigenvalue: any basis will do.
        return turn.where(split[:, None, None], identity), sizes.where(scalar, cuts * split)

    def _sign(self, x: Tensor) -> Tensor:
        """The matrix sign of `x`, whose eigenvalues lie in [-1, 1], but for those too near 0."""
        x = x if self.precision == "full" else x.float()
        for boost in [BOOST] * self.boosted + [1.0] * self.plain:
            x = _newton_schulz(x, boost, self.precision)
        x = x.double()
        for _ in range(self.polishing):
            x = _newton_schulz(x, 1.0, "full")
        return x


def _shifted(blocks: Tensor, live: Tensor, level: int) -> Tensor:
    """Blocks of zero trace, shifted to a point inside their spectrum and scaled into [-1, 1]; the padding is 1.

    The mean itself is a poor shift: graded and symmetric spectra crowd around it. On the side to which a spectrum is
    skewed, it always reaches a standard deviation past the mean.
    """
    blocks = blocks / torch.linalg.matrix_norm(blocks, keepdim=True).clamp(min=torch.finfo(blocks.dtype).tiny)
    squares = blocks @ blocks
    offset = (0.02 + 0.1 * (level * GOLDEN % 1)) * live.sum(1, dtype=blocks.dtype).rsqrt()
    reach = torch.linalg.matrix_norm(squares).sqrt() + offset
    shift = offset.copysign((squares * blocks).sum((1, 2)))
    return (blocks - (shift[:, None].where(live, -reach[:, None])).diag_embed()) / reach[:, None, None]


def _newton_schulz(x: Tensor, boost: float, precision: Precision) -> Tensor:
    """(3 y - y^3) / 2 at y = boost x."""
    factor = matmul(x, x, precision).mul_(-0.5 * boost**3)
    factor.diagonal(dim1=1, dim2=2).add_(1.5 * boost)
    return matmul(x, factor, precision)
