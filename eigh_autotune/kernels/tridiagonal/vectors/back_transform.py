"""Applies the panels of reflectors (`panels.py`) to the tridiagonal matrix's eigenvectors, on tensor cores.

Each program takes its own slab of eigenvectors through a run of panels. A narrow panel can go ahead of the last
merges, while the columns that it reaches belong to the first group's vectors alone.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.parameters import SOLVED
from eigh_autotune.kernels.common.split import (
    SCALE,
    add_product,
    joined,
    load_split,
    product,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.runtime.chain import backwards, follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.conditioning import restored
from eigh_autotune.kernels.tridiagonal.vectors.coarse import is_served
from eigh_autotune.kernels.tridiagonal.vectors.panels import PANEL, find_panel, panel_count

TILE = tl.constexpr(64)


@triton.jit
def _apply_panel(
    Z: tl.tensor,
    entries: tl.tensor,
    j: tl.tensor,
    panel: tl.tuple,
    Vectors: tl.tensor,
    is_last: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    COARSE: tl.constexpr,
) -> None:
    """Takes the rows j of Z to Z - (Z Y') V: in place, or if this `is_last` and they are not COARSE, into `Vectors`."""
    V, Y, width = panel
    rows = tl.minimum(j, N - 1)
    total = tl.zeros([j.shape[0], PANEL], Vectors.dtype.element_ty)
    for first in tl.range(0, width, CHUNK, num_stages=STAGES):
        columns = first + tl.arange(0, CHUNK)
        y = load_split(Y, tl.arange(0, PANEL), columns, width, COARSE)
        total = add_product(load_split(Z, rows, columns, entries, COARSE), transposed(y), total)
    weights = split(total * (1.0 / SCALE), COARSE)
    # Backwards, to start on what the cache still holds.
    for done in tl.range(0, width, CHUNK, num_stages=STAGES):
        columns = width - CHUNK - done + tl.arange(0, CHUNK)
        z = joined(load_split(Z, rows, columns, entries, COARSE))
        z -= product(weights, load_split(V, tl.arange(0, PANEL), columns, width, COARSE))
        if not COARSE and is_last:
            inside = (j < n)[:, None] & (columns < n)[None, :]
            tl.store(Vectors + (j[:, None] * n + columns[None, :]), z * (1.0 / SCALE), inside)
        else:
            store_split(Z, rows, columns, entries, split(z, COARSE), (j < N)[:, None])
    tl.debug_barrier()


@triton.jit(do_not_specialize=["first_panel", "end_panel"])
def _apply(
    Work: tl.tensor,
    entries: tl.tensor,
    first_panel: tl.tensor,
    end_panel: tl.tensor,
    Panels: tl.tensor,
    Coarse: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    SLAB: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    ADAPTIVE: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """The last panel writes the caller's vectors, unless the matrix is coarse or needs `_restore`."""
    follow(CHAINED)
    b = backwards()
    Z = row_start(Work, b * N, entries)
    j = tl.program_id(0) * SLAB + tl.arange(0, SLAB)
    plain = (tl.load(Count + b) == n) & (tl.load(Status + b) == SOLVED)
    panels = tl.cdiv(n - 1, PANEL)
    for COARSE in tl.static_range(1 + ADAPTIVE):
        if is_served(Coarse, b, COARSE, ADAPTIVE):
            for p in range(first_panel, end_panel):
                panel, is_last = find_panel(Panels, b, p, n, N), plain & (p == panels - 1)
                _apply_panel(Z, entries, j, panel, Vectors + b * n * n, is_last, n, N, CHUNK, STAGES + COARSE, COARSE)


@triton.jit(do_not_specialize=["n"])
def _restore(
    Work: tl.tensor,
    Order: tl.tensor,
    Place: tl.tensor,
    Coarse: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Vectors: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    ADAPTIVE: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Writes the vectors of a matrix with decoupled rows or no solution, or else a column that no panel reaches."""
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    count, status = tl.load(Count + b), tl.load(Status + b)
    Z, j = row_start(Work, b * N, N), tl.program_id(0) * TILE + tl.arange(0, TILE)
    if (count < n) | (status != SOLVED):
        Rows = Vectors + b * n * n + tl.load(Place + b * N + j)[:, None] * n
        for first in range(0, N, TILE):
            i = first + tl.arange(0, TILE)
            z = joined(load_split(Z, j, i, N)) * (1.0 / SCALE)
            z = restored(z, (j < count)[:, None] & (i < count)[None, :], j[:, None] == i[None, :], status)
            tl.store(Rows + tl.load(Order + b * N + i)[None, :], z, (j < n)[:, None] & (i < n)[None, :])
    elif (n % PANEL == 1) & is_served(Coarse, b, False, ADAPTIVE):
        last = n - 1 + tl.arange(0, 1)
        column = joined(load_split(Z, j, last, N)) * (1.0 / SCALE)
        tl.store(Vectors + b * n * n + (j[:, None] * n + last[None, :]), column, (j < n)[:, None])


class BackTransform:
    """Follows the merges. `slab` and `chunk` are halved in fp64, and shrink to fit the card."""

    def __init__(self, schedule: Schedule, batch: Batch, panels: Buffer, slab: int, chunk: int) -> None:
        self._schedule, self._batch, self._panels = schedule, batch, panels
        self._count, self._applied = panel_count(batch), 0
        self._warps = schedule.product_warps(slab // 16)
        self._slab = slab * 4 // schedule.storage.itemsize
        self._chunk = (chunk if schedule.hardware.wide_tiles else 32) * 4 // schedule.storage.itemsize

    def apply(self, vectors: Buffer, size: int) -> None:
        """Takes the split vectors after a merge into groups of `size`. After the last, it writes the caller's.

        Those of a coarse matrix are not final until `orthogonality.py` has written them again.
        """
        schedule, batch = self._schedule, self._batch
        slabs, whole = triton.cdiv(min(size, batch.n), self._slab), size == batch.padded
        end = self._count if whole else min(size // PANEL.value, self._count - 1)
        if not whole and (end == self._applied or slabs * batch.whole <= schedule.hardware.processors):
            return  # Fewer programs save no time once all of them run at once.
        facts, sizes = (batch.count, batch.status), (batch.n, batch.padded)
        schedule.launch(
            _apply,
            (slabs, batch.size),
            *(vectors, size, self._applied, end, self._panels, batch.coarse, *facts, batch.vectors, *sizes),
            SLAB=self._slab,
            CHUNK=self._chunk,
            STAGES=schedule.hardware.stages(),
            ADAPTIVE=batch.adaptive,
            num_warps=self._warps,
        )
        self._applied = end
        if whole:
            arguments = (vectors, batch.order, batch.place, batch.coarse, *facts, batch.call.vectors, *sizes)
            schedule.launch(_restore, (size // TILE.value, batch.size), *arguments, ADAPTIVE=batch.adaptive)
