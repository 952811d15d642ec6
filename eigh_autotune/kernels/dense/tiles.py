"""Batches of dense matrices as kernels see them, and the fp32-grade product of two tiles.

A tile is indexed by `i`, a column of row numbers, and `j`, a row of column numbers. Tiny matrices share a program, and
their tiles have one more axis in front.
"""

from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.runtime.schedule import Buffer, Parameter, Schedule

TINY = tl.constexpr(4)
CROWD = tl.constexpr(32)  # Tiny matrices in a program.
LIFT = tl.constexpr(2.0**10)  # Keeps the low part of a tiny number normal, since TF32 cuts a subnormal one short.
WIDEST = 64  # Up to here a program holds a whole matrix.


class Matrices(NamedTuple):
    """`step` entries apart, or 0 if the whole batch shares one."""

    data: Parameter | Buffer
    rows: int
    columns: int
    step: int
    by_columns: bool = False
    triangle: Literal["lower", "upper"] | None = None  # If the other one holds zeros.

    @property
    def T(self) -> "Matrices":
        other: Any = self.triangle and ("upper" if self.triangle == "lower" else "lower")
        return Matrices(self.data, self.columns, self.rows, self.step, not self.by_columns, other)

    @classmethod
    def declare(
        cls, schedule: Schedule, shape: tuple[int, ...], by_columns: bool, shared: bool, dtype: torch.dtype
    ) -> "Matrices":
        """The next argument of a call, which must be aligned."""
        rows, columns = shape
        data = replace(schedule.parameter(dtype), aligned=True)
        return cls(data, rows, columns, 0 if shared else rows * columns, by_columns)

    @classmethod
    def reserve(cls, schedule: Schedule, batch: int, n: int) -> "Matrices":
        return cls(schedule.reserve(torch.float32, batch, n, n), n, n, n * n)


def whole(size: int) -> dict[str, int]:
    """Launch settings of a kernel that holds matrices of this size in one tile each."""
    width = min(width for width in (TINY.value, 16, 32, WIDEST) if width >= size)
    return {"WIDTH": width, "num_warps": max(width // 16, 1)}


def programs(batch: int, width: int) -> int:
    return -(-batch // CROWD.value) if width == TINY.value else batch


@triton.jit
def place(b: tl.tensor, batch: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrices of the b-th of the `programs`, and i and j. Past the batch's end, the last matrix is done again."""
    if WIDTH == TINY:
        b = tl.minimum(b * CROWD + tl.arange(0, CROWD), batch - 1)[:, None, None]
    return b, as_column(tl.arange(0, WIDTH), b), as_row(tl.arange(0, WIDTH), b)


@triton.jit
def as_row(k: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Indices for a tile of the matrices `b`. A reshape would hide from Triton that they are in order."""
    if len(b.shape) == 3:
        return k[None, None, :]
    else:
        return k[None, :]


@triton.jit
def as_column(k: tl.tensor, b: tl.tensor) -> tl.tensor:
    if len(b.shape) == 3:
        return k[None, :, None]
    else:
        return k[:, None]


@triton.jit
def flip(x: tl.tensor) -> tl.tensor:
    """The transpose."""
    if len(x.shape) == 3:
        return x.permute(0, 2, 1)
    else:
        return x.T


@triton.jit
def load_tile(
    At: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, BY_COLUMNS: tl.constexpr = False
) -> tl.tensor:
    """With zeros past the edges."""
    return tl.load(At + (i + j * rows if BY_COLUMNS else i * columns + j), (i < rows) & (j < columns), 0.0)


@triton.jit
def load_mirrored(At: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor, upper: tl.tensor) -> tl.tensor:
    """A tile of the symmetric matrix of which one triangle is given."""
    inside, is_given = (i < n) & (j < n), tl.where(upper != 0, i <= j, i >= j)
    given = tl.load(At + (i * n + j), inside & is_given, 0.0)
    return tl.where(is_given, given, tl.load(At + (j * n + i), inside & ~is_given, 0.0))


@triton.jit
def store_tile(At: tl.tensor, i: tl.tensor, j: tl.tensor, rows: tl.tensor, columns: tl.tensor, x: tl.tensor) -> None:
    tl.store(At + (i * columns + j), x, (i < rows) & (j < columns))


@triton.jit
def store_mirrored(
    At: tl.tensor, i: tl.tensor, j: tl.tensor, n: tl.tensor, x: tl.tensor, on_diagonal: tl.tensor
) -> None:
    """Makes an exactly symmetric matrix from the tiles of an upper triangle. No entry of `x` below that is used."""
    if on_diagonal:
        if x.shape[-1] == x.shape[-2]:  # With no triangle in its mask, a store takes 16 bytes at a time.
            store_tile(At, i, j, n, n, tl.where(i <= j, x, flip(x)))
        else:
            tl.store(At + (i * n + j), x, (i <= j) & (j < n))
            tl.store(At + (j * n + i), x, (i < j) & (j < n))
    else:
        store_tile(At, i, j, n, n, x)
        store_tile(At, j, i, n, n, x)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Triton's own split takes twice the instructions, to keep Inf apart from NaN. Here both give NaN."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, (x - high) * LIFT


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Three products of TF32 parts, which have fp32's range and so need no scaling.

    Tensor cores round each addition towards zero, so a long sum must add these up by itself.
    """
    if len(a.shape) == 3:
        return tl.sum(a[:, :, :, None] * b[:, None, :, :], 2)
    else:
        a_high, a_low = _split(a)
        b_high, b_low = _split(b)
        small = tl.dot(a_high, b_low, tl.dot(a_low, b_high, input_precision="tf32"), input_precision="tf32")
        return tl.dot(a_high, b_high, small * (1.0 / LIFT), input_precision="tf32")
