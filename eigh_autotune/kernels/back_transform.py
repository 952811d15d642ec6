"""Applies the reduction's reflectors to the tridiagonal matrix's eigenvectors, on tensor cores.

A panel is PANEL reflectors, the rows of V. With L the unit lower triangle of V V' and Y = inverse(L) V, the panel
takes the rows Z to Z - (Z Y') V. Reflector k >= 1 has k entries, so panel p is (p + 1) PANEL wide, or as wide as Z
if that is less. V and Y are stored split (`split.py`), one after the other.

Each program takes its own slab of eigenvectors through a run of panels. A narrow panel can go ahead of the last
merges, while the columns that it reaches belong to the first group's vectors alone.
"""

from dataclasses import replace

import triton
import triton.language as tl

from eigh_autotune.kernels.chain import follow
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
    V = row_start(Panels, b * panels * (panels + 1) + p * (p + 1), PANEL * PANEL)
    width = tl.multiple_of(tl.where(p == panels - 1, tl.minimum(panels * PANEL, N), (p + 1) * PANEL), HALF)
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
        for done in range(0, width, CHUNK):
            columns = width - CHUNK - done + tl.arange(0, CHUNK)
            y = product(inverse, load_split(V, rows, columns, width))
            if half == 1:
                y -= product(carried, load_split(Y, upper, columns, width))
            store_split(Y, rows, columns, width, split(y), None)


@triton.jit(do_not_specialize=["first_panel", "end_panel"])
def _apply(
    Work: tl.tensor,
    entries: tl.tensor,
    first_panel: tl.tensor,
    end_panel: tl.tensor,
    Panels: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    SLAB: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """The last panel writes the caller's vectors, unless the matrix needs `_restore`."""
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    Z = row_start(Work, b * N, entries)
    j = tl.program_id(0) * SLAB + tl.arange(0, SLAB)
    rows = tl.minimum(j, N - 1)
    plain = (tl.load(Count + b) == n) & (tl.load(Status + b) == SOLVED)
    panels = tl.cdiv(n - 1, PANEL)
    for p in range(first_panel, end_panel):
        V, Y, width = _panel(Panels, b, p, n, N)
        total = tl.zeros([SLAB, PANEL], Vectors.dtype.element_ty)
        for first in range(0, width, CHUNK):
            columns = first + tl.arange(0, CHUNK)
            y = load_split(Y, tl.arange(0, PANEL), columns, width)
            total += product(load_split(Z, rows, columns, entries), transposed(y))
        weights = split(total)
        for done in tl.range(0, width, CHUNK, num_stages=STAGES):  # Backwards, to start on what the cache still holds.
            columns = width - CHUNK - done + tl.arange(0, CHUNK)
            z = joined(load_split(Z, rows, columns, entries))
            z -= product(weights, load_split(V, tl.arange(0, PANEL), columns, width))
            if plain & (p == panels - 1):
                inside = (j < n)[:, None] & (columns < n)[None, :]
                tl.store(Vectors + b * n * n + (j[:, None] * n + columns[None, :]), z * (1.0 / SCALE), inside)
            else:
                store_split(Z, rows, columns, entries, split(z), (j < N)[:, None])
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
    CHAINED: tl.constexpr = False,
) -> None:
    """Writes the vectors of a matrix with decoupled rows or no solution, or else a column that no panel reaches."""
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    count, status = tl.load(Count + b), tl.load(Status + b)
    Z, j = row_start(Work, b * N, N), tl.program_id(0) * HALF + tl.arange(0, HALF)
    if (count < n) | (status != SOLVED):
        Rows = Vectors + b * n * n + tl.load(Place + b * N + j)[:, None] * n
        for first in range(0, N, HALF):
            i = first + tl.arange(0, HALF)
            z = joined(load_split(Z, j, i, N)) * (1.0 / SCALE)
            z = restored(z, (j < count)[:, None] & (i < count)[None, :], j[:, None] == i[None, :], status)
            tl.store(Rows + tl.load(Order + b * N + i)[None, :], z, (j < n)[:, None] & (i < n)[None, :])
    elif n % PANEL == 1:
        last = n - 1 + tl.arange(0, 1)
        column = joined(load_split(Z, j, last, N)) * (1.0 / SCALE)
        tl.store(Vectors + b * n * n + (j[:, None] * n + last[None, :]), column, (j < n)[:, None])


class Panels:
    """The reflectors, moved out of `batch.work`. `slab` and `chunk` are halved in fp64, and shrink to fit the card."""

    def __init__(self, schedule: Schedule, batch: Batch, slab: int, chunk: int) -> None:
        self._schedule, self._batch = schedule, batch
        self._count, self._applied = triton.cdiv(batch.n - 1, PANEL.value), 0
        self._warps = schedule.product_warps(slab // 16)
        self._slab = slab * 4 // schedule.dtype.itemsize
        self._chunk = (chunk if schedule.hardware.wide_tiles else 32) * 4 // schedule.dtype.itemsize

        self._panels = schedule.reserve(schedule.dtype, batch.size, self._count * (self._count + 1), PANEL.value**2)
        self._panels = self._panels.view(part_type(schedule.dtype))
        stages = schedule.hardware.stages(deep=True)
        schedule.launch(
            _factor,
            (self._count, batch.size),
            *(batch.work, self._panels, batch.n, batch.padded),
            CHUNK=128 // schedule.dtype.itemsize,
            STAGES=stages,
            num_stages=stages,
            num_warps=schedule.product_warps(),
        )

    def apply(self, vectors: Buffer, size: int) -> None:
        """Takes the split vectors after a merge into groups of `size`. After the last, it writes the caller's."""
        schedule, batch = self._schedule, self._batch
        slabs, whole = triton.cdiv(min(size, batch.n), self._slab), size == batch.padded
        end = self._count if whole else min(size // PANEL.value, self._count - 1)
        if not whole and (end == self._applied or slabs * batch.size <= schedule.hardware.processors):
            return  # Fewer programs save no time once all of them run at once.
        aligned = replace(schedule.vectors, aligned=batch.n % 16 == 0)
        facts, sizes = (batch.count, batch.status), (batch.n, batch.padded)
        schedule.launch(
            _apply,
            (slabs, batch.size),
            *(vectors, size, self._applied, end, self._panels, *facts, aligned, *sizes),
            SLAB=self._slab,
            CHUNK=self._chunk,
            STAGES=schedule.hardware.stages(),
            num_warps=self._warps,
            num_stages=schedule.hardware.stages(),
        )
        self._applied = end
        if whole:
            arguments = (vectors, batch.order, batch.place, *facts, schedule.vectors, *sizes)
            schedule.launch(_restore, (size // HALF.value, batch.size), *arguments)
