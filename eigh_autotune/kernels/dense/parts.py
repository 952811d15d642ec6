"""The factors of a product with eigenvectors, as high and low fp16 parts, which tensor cores take at twice TF32's rate.

The right factor is Q or Q', whose entries are at most 1, at the fixed scale of `common/split.py`. The left one keeps
fp32's range: each run of DEPTH entries in a row has a power of two of its own, and is held to 2^-39 of its largest.
Whoever writes a factor splits it, so a product's loop only copies to shared memory and multiplies.

Parts are stored by rows, and padded with zeros to `side`, a whole number of tiles. Scales are (batch, run, row).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import magnitude, scale_pair
from eigh_autotune.kernels.common.split import SCALE, accumulate, load_split, row_start, split, store_split, transposed
from eigh_autotune.kernels.dense.tiles import Matrices, load_tile
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Parameter, Schedule

TOP = tl.constexpr(2.0**14)  # A run's largest entry is brought between this and twice it.
LEAST = tl.constexpr(4 << 23)  # The bits of 2^-123, below which a scale over TOP and SCALE would round to zero.


class Parts(NamedTuple):
    """A batch of square matrices."""

    data: Buffer
    scales: Buffer | int  # 0 for eigenvectors.
    side: int
    depth: int
    by_columns: bool = False

    @property
    def T(self) -> "Parts":
        return self._replace(by_columns=not self.by_columns)

    @classmethod
    def reserve(cls, schedule: Schedule, batch: int, n: int, tiling: dict[str, int], scaled: bool = True) -> "Parts":
        side, depth = triton.cdiv(n, tiling["WIDTH"]) * tiling["WIDTH"], tiling["DEPTH"]
        scales = schedule.reserve(torch.float32, batch, side // depth, side) if scaled else 0
        return cls(schedule.reserve(torch.float16, batch, side, 2 * side), scales, side, depth)


@triton.jit
def load_parts(
    At: tl.tensor,
    b: tl.tensor,
    top: tl.tensor,
    edge: tl.tensor,
    side: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_COLUMNS: tl.constexpr = False,
) -> tuple[tl.tensor, ...]:
    if BY_COLUMNS:
        return transposed(load_parts(At, b, edge, top, side, COLUMNS, ROWS))
    else:
        return load_split(row_start(At, b * side + top, side) + edge, tl.arange(0, ROWS), tl.arange(0, COLUMNS), side)


@triton.jit
def _store_parts(At: tl.tensor, b: tl.tensor, top: tl.tensor, edge: tl.tensor, side: tl.tensor, x: tl.tensor) -> None:
    corner = row_start(At, b * side + top, side) + edge
    store_split(corner, tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1]), side, split(x), None)


@triton.jit
def scales_of(Scales: tl.tensor, b: tl.tensor, first: tl.tensor, side: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """The line of scales for the runs that begin at column `first`."""
    return Scales + (b * (side // DEPTH) + first // DEPTH) * side


@triton.jit
def _scaled(runs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Runs along the last axis brought into range, and the scales that undo that and the right factor's SCALE."""
    down, up = scale_pair(tl.maximum(tl.max(magnitude(runs), -1, keep_dims=True), LEAST))
    return runs * down * TOP, up * (1.0 / (TOP * SCALE))


@triton.jit
def times_vectors(x: tl.tensor, vectors: tl.tuple) -> tl.tensor:
    """The product of two whole matrices, in which each row of x is one run."""
    x, scales = _scaled(x)
    return accumulate(split(x), vectors, tl.zeros_like(x)) * scales


@triton.jit
def store_left(
    At: tl.tensor,
    Scales: tl.tensor,
    b: tl.tensor,
    top: tl.tensor,
    edge: tl.tensor,
    side: tl.tensor,
    x: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    """A tile of a left factor."""
    ROWS: tl.constexpr = x.shape[0]
    RUNS: tl.constexpr = x.shape[1] // DEPTH
    runs, scales = _scaled(x.reshape(ROWS, RUNS, DEPTH))
    lines = scales_of(Scales, b, edge, side, DEPTH) + tl.arange(0, RUNS)[None, :] * side
    tl.store(lines + top + tl.arange(0, ROWS)[:, None], scales.reshape(ROWS, RUNS))
    _store_parts(At, b, top, edge, side, runs.reshape(x.shape))


@triton.jit
def _split(
    X: tl.tensor,
    x_step: tl.tensor,
    F: tl.tensor,
    Left: tl.tensor,
    Scales: tl.tensor,
    Right: tl.tensor,
    n: tl.tensor,
    side: tl.tensor,
    BY_COLUMNS: tl.constexpr,
    WEIGHTED: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    across, k = side // DEPTH, tl.arange(0, DEPTH)
    band, edge = tl.program_id(0) // across, tl.program_id(0) % across * DEPTH
    b, top, j = (band // across).to(tl.int64), band % across * DEPTH, edge + k[None, :]
    x = load_tile(X + b * x_step, top + k[:, None], j, n, n, BY_COLUMNS)
    if RIGHT:
        _store_parts(Right, b, top, edge, side, x * SCALE)
    if WEIGHTED:
        x *= tl.load(F + b * n + j, j < n, 0.0)
    if LEFT:
        store_left(Left, Scales, b, top, edge, side, x, DEPTH)


def split_factors(
    schedule: Schedule,
    batch: int,
    x: Matrices,
    left: Parts | None = None,
    right: Parts | None = None,
    f: Parameter | None = None,
) -> None:
    """Writes X diag(f) as a left factor, X as a right one, or both."""
    some = left or right
    assert some
    schedule.launch(
        _split,
        batch * (some.side // some.depth) ** 2,
        *(x.data, x.step, f or 0, some.data, some.scales, right.data if right else 0, x.rows, some.side),
        BY_COLUMNS=x.by_columns,
        WEIGHTED=f is not None,
        LEFT=left is not None,
        RIGHT=right is not None,
        DEPTH=some.depth,
    )
