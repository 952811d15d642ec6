"""Applies the reduction's reflectors to the tridiagonal matrix's eigenvectors, on tensor cores.

A panel is PANEL reflectors, the rows of V. With L the unit lower triangle of V V' and Y = inverse(L) V, the panel
takes the rows Z to Z - (Z Y') V. Reflector k >= 1 has k entries, so panel p is (p + 1) PANEL wide, and the last is
as wide as Z. V and Y are stored split (`split.py`), one after the other.

Each program takes its own slab of eigenvectors through all the panels.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.conditioning import restored
from eigh_autotune.kernels.schedule import Buffer, Schedule
from eigh_autotune.kernels.split import (
    SCALE,
    joined,
    load_split,
    part_type,
    product,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.state import SOLVED, Batch

PANEL = tl.constexpr(128)
HALF = tl.constexpr(64)


@triton.jit
def _panel(Panels: tl.tensor, b: tl.tensor, p: tl.tensor, n: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, ...]:
    """V, Y and their width."""
    panels = tl.cdiv(n - 1, PANEL)
    squares = panels * (panels + 1) + (panels * PANEL < N).to(tl.int32)
    V = row_start(Panels, b * squares + p * (p + 1), PANEL * PANEL)
    width = tl.multiple_of(tl.where(p == panels - 1, N, (p + 1) * PANEL), HALF)
    return V, row_start(V, PANEL, width), width


@triton.jit
def _reflectors(A: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, ...]:
    v = tl.load(A + rows[:, None] * N + columns[None, :], (rows < n)[:, None], 0.0)
    return split(tl.where(columns[None, :] < rows[:, None], v * SCALE, 0.0))


@triton.jit
def _invert(gram: tl.tensor) -> tuple[tl.tensor, ...]:
    """Inverse of the unit lower triangle, by doubling the size of the diagonal blocks that are inverted."""
    i, j = tl.arange(0, HALF)[:, None], tl.arange(0, HALF)[None, :]
    lower = tl.where(i > j, gram, 0.0)
    inverse = tl.where(i == j, SCALE, tl.where(i ^ j == 1, -lower, 0.0))
    for level in range(1, 6):
        known = split(inverse)
        between = split(tl.where((i ^ j) >> level == 1, lower, 0.0))
        inverse -= product(split(product(known, between)), known)
    return split(inverse)


@triton.jit(do_not_specialize=["n"])
def _factor(
    Work: tl.tensor, Panels: tl.tensor, n: tl.tensor, N: tl.tensor, CHUNK: tl.constexpr, STAGES: tl.constexpr
) -> None:
    """V and Y of one panel. It goes by halves, since inverting costs the cube of the size."""
    b, p = tl.program_id(1).to(tl.int64), tl.num_programs(0) - 1 - tl.program_id(0)
    A = Work + b * N * N
    V, Y, width = _panel(Panels, b, p, n, N)
    upper = tl.arange(0, HALF)
    for half in tl.static_range(2):
        rows = upper + half * HALF
        own = tl.zeros([HALF, HALF], Work.dtype.element_ty)
        cross = own
        for first in tl.range(0, width, CHUNK, num_stages=STAGES):
            columns = first + tl.arange(0, CHUNK)
            v = _reflectors(A, p * PANEL + 1 + rows, columns, n, N)
            store_split(V, rows, columns, width, v, None)
            own += product(v, transposed(v))
            if half == 1:
                cross += product(v, transposed(load_split(V, upper, columns, width)))
        inverse = _invert(own)
        if half == 1:  # Y1 = inverse (V1 - V1 V0' Y0).
            carried = split(product(inverse, split(cross)))
        tl.debug_barrier()
        for first in range(0, width, CHUNK):
            columns = first + tl.arange(0, CHUNK)
            y = product(inverse, load_split(V, rows, columns, width))
            if half == 1:
                y -= product(carried, load_split(Y, upper, columns, width))
            store_split(Y, rows, columns, width, split(y), None)


@triton.jit
def _apply(
    Work: tl.tensor,
    Panels: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    SLAB: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The last panel writes the caller's vectors, unless the matrix needs `_restore`."""
    b = tl.program_id(1).to(tl.int64)
    Z = row_start(Work, b * N, N)
    j = tl.program_id(0) * SLAB + tl.arange(0, SLAB)
    rows = tl.minimum(j, N - 1)
    plain = (tl.load(Count + b) == n) & (tl.load(Status + b) == SOLVED)
    panels = tl.cdiv(n - 1, PANEL)
    for p in range(panels):
        V, Y, width = _panel(Panels, b, p, n, N)
        total = tl.zeros([SLAB, PANEL], Vectors.dtype.element_ty)
        for first in range(0, width, CHUNK):
            columns = first + tl.arange(0, CHUNK)
            y = load_split(Y, tl.arange(0, PANEL), columns, width)
            total += product(load_split(Z, rows, columns, N), transposed(y))
        weights = split(total)
        for first in tl.range(0, width, CHUNK, num_stages=STAGES):
            columns = first + tl.arange(0, CHUNK)
            z = joined(load_split(Z, rows, columns, N))
            z -= product(weights, load_split(V, tl.arange(0, PANEL), columns, width))
            if plain & (p == panels - 1):
                inside = (j < n)[:, None] & (columns < n)[None, :]
                tl.store(Vectors + b * n * n + (j[:, None] * n + columns[None, :]), z * (1.0 / SCALE), inside)
            else:
                store_split(Z, rows, columns, N, split(z), (j < N)[:, None])
        tl.debug_barrier()


@triton.jit(do_not_specialize=["n"])
def _restore(
    Work: tl.tensor,
    Order: tl.tensor,
    Place: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
) -> None:
    """Writes the vectors of a matrix that has decoupled rows, or no solution."""
    b = tl.program_id(1).to(tl.int64)
    count, status = tl.load(Count + b), tl.load(Status + b)
    if (count < n) | (status != SOLVED):
        j = tl.program_id(0) * HALF + tl.arange(0, HALF)
        Rows = Vectors + b * n * n + tl.load(Place + b * N + j)[:, None] * n
        for first in range(0, N, HALF):
            i = first + tl.arange(0, HALF)
            z = joined(load_split(row_start(Work, b * N, N), j, i, N)) * (1.0 / SCALE)
            z = restored(z, (j < count)[:, None] & (i < count)[None, :], j[:, None] == i[None, :], status)
            tl.store(Rows + tl.load(Order + b * N + i)[None, :], z, (j < n)[:, None] & (i < n)[None, :])


def factor_panels(schedule: Schedule, batch: Batch) -> Buffer:
    """Moves the reflectors out of `batch.work` and into panels."""
    count = triton.cdiv(batch.n - 1, PANEL.value)
    squares = count * (count + 1) + (count * PANEL.value < batch.padded)
    panels = schedule.reserve(schedule.dtype, batch.size, squares, PANEL.value**2)
    panels = panels.view(part_type(schedule.dtype))
    chunk, stages = 128 // schedule.dtype.itemsize, schedule.hardware.stages(deep=True)
    schedule.launch(
        _factor,
        (count, batch.size),
        batch.work,
        panels,
        batch.n,
        batch.padded,
        CHUNK=chunk,
        STAGES=stages,
        num_stages=stages,
        num_warps=schedule.product_warps(),
    )
    return panels


def apply_panels(schedule: Schedule, batch: Batch, panels: Buffer, slab: int, chunk: int) -> None:
    """Writes the caller's vectors. `slab` and `chunk` are halved in fp64, and shrink to fit shared memory."""
    if not schedule.hardware.wide_tiles:
        chunk = 32
    warps, stages = slab // 16, schedule.hardware.stages()
    slab, chunk = (size * 4 // schedule.dtype.itemsize for size in (slab, chunk))
    work = batch.work.view(part_type(schedule.dtype))
    output = (batch.count, batch.status, schedule.vectors, batch.n, batch.padded)
    schedule.launch(
        _apply,
        (triton.cdiv(batch.n, slab), batch.size),
        *(work, panels, *output),
        SLAB=slab,
        CHUNK=chunk,
        STAGES=stages,
        num_warps=schedule.product_warps(warps),
        num_stages=stages,
    )
    schedule.launch(_restore, (batch.padded // HALF.value, batch.size), work, batch.order, batch.place, *output)
