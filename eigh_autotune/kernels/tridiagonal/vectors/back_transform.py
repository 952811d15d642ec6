"""Applies the panels of reflectors (`panels.py`) to the tridiagonal matrix's eigenvectors, on tensor cores.

Each program takes its own slab of eigenvectors through a run of panels. A narrow panel can go ahead of the last
merges, while the columns that it reaches belong to the first group's vectors alone.

For a complex matrix the merges' vectors are real. They get their phases (`phases.py`) after the last merge, and no
panel goes ahead of that.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import expanded, from_parts, load, part_range, store, times, to_parts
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
from eigh_autotune.kernels.tridiagonal.vectors.diamonds import apply_diamonds
from eigh_autotune.kernels.tridiagonal.vectors.panels import PANEL, PanelMaker, find_panel

TILE = tl.constexpr(64)


@triton.jit
def _give_phases(
    Real: tl.tensor, Phases: tl.tensor, Work: tl.tensor, N: tl.tensor, CHAINED: tl.constexpr = False
) -> None:
    follow(CHAINED)
    b, tiles = tl.program_id(1).to(tl.int64), N // TILE
    j, first = tl.program_id(0) // tiles * TILE + tl.arange(0, TILE), tl.program_id(0) % tiles * TILE
    i = first + tl.arange(0, TILE)
    phases = expanded(load(Phases + 2 * (b * N + i), i < N, True), 0)
    z = to_parts(times(phases, joined(load_split(row_start(Real, b * N, N), j, i, N))))
    store_split(row_start(Work, b * N, 2 * N), j.to(tl.int64), part_range(first, TILE, True), 2 * N, split(z), None)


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
    COMPLEX: tl.constexpr,
) -> None:
    """Takes the rows j of Z to Z - (Z Y') V: in place, or if this `is_last` and they are not COARSE, into `Vectors`.

    `Z` starts at the first of those rows, since the largest complex matrices have over 2^31 parts.
    """
    V, Y, width = panel
    rows = tl.minimum(j, N - 1) - tl.program_id(0) * j.shape[0]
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
            inside = (j < n)[:, None] & (columns < n * (1 + COMPLEX))[None, :]
            tl.store(Vectors + (j[:, None] * n * (1 + COMPLEX) + columns[None, :]), z * (1.0 / SCALE), inside)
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
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """The last panel writes the caller's vectors, unless the matrix is coarse or needs `_restore`."""
    follow(CHAINED)
    b = backwards()
    Z = row_start(Work, b * N + tl.program_id(0) * SLAB, entries)
    j = tl.program_id(0) * SLAB + tl.arange(0, SLAB)
    plain = (tl.load(Count + b) == n) & (tl.load(Status + b) == SOLVED)
    panels = tl.cdiv((n - 1) * (1 + COMPLEX), PANEL)
    for COARSE in tl.static_range(1 + ADAPTIVE):
        if is_served(Coarse, b, COARSE, ADAPTIVE):
            for p in range(first_panel, end_panel):
                panel, is_last = find_panel(Panels, b, p, n, N, COMPLEX), plain & (p == panels - 1)
                Own = Vectors + b * n * n * (1 + COMPLEX)
                _apply_panel(Z, entries, j, panel, Own, is_last, n, N, CHUNK, STAGES + COARSE, COARSE, COMPLEX)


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
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Writes the vectors of a matrix with decoupled rows or no solution, or else a column that no panel reaches."""
    follow(CHAINED)
    PARTS: tl.constexpr = 1 + COMPLEX
    b = tl.program_id(1).to(tl.int64)
    count, status = tl.load(Count + b), tl.load(Status + b)
    Z, own = row_start(Work, b * N + tl.program_id(0) * TILE, N * PARTS), tl.arange(0, TILE)
    j = tl.program_id(0) * TILE + own
    if (count < n) | (status != SOLVED):
        Rows = Vectors + b * n * n * PARTS + tl.load(Place + b * N + j)[:, None] * n * PARTS
        for first in range(0, N, TILE):
            i = first + tl.arange(0, TILE)
            parts = joined(load_split(Z, own, part_range(first, TILE, COMPLEX), N * PARTS)) * (1.0 / SCALE)
            coupled = (j < count)[:, None] & (i < count)[None, :]
            z = restored(from_parts(parts, COMPLEX), coupled, j[:, None] == i[None, :], status)
            store(Rows + tl.load(Order + b * N + i)[None, :] * PARTS, z, (j < n)[:, None] & (i < n)[None, :])
    elif (n % (PANEL // PARTS) == 1) & is_served(Coarse, b, False, ADAPTIVE):
        last = part_range(n - 1, 1, COMPLEX)
        column = joined(load_split(Z, own, last, N * PARTS)) * (1.0 / SCALE)
        tl.store(Vectors + b * n * n * PARTS + (j[:, None] * n * PARTS + last[None, :]), column, (j < n)[:, None])


class BackTransform:
    """Follows the merges. `slab` and `chunk` are halved in fp64, and shrink to fit the card."""

    def __init__(
        self, schedule: Schedule, batch: Batch, panels: PanelMaker, is_banded: bool, slab: int, chunk: int
    ) -> None:
        self._schedule, self._batch, self._panels = schedule, batch, panels.buffer
        self._is_banded = is_banded
        self._count, self._applied = panels.count, 0
        self._warps = schedule.product_warps(max(slab // 16, 4))
        self._slab = slab * 4 // schedule.real.itemsize
        self._chunk = (chunk if schedule.hardware.wide_tiles else 32) * 4 // schedule.real.itemsize

    def apply(self, vectors: Buffer, size: int) -> None:
        """Takes the split vectors after a merge into groups of `size`. After the last, it writes the caller's.

        Those of a coarse matrix are not final until `orthogonality.py` has written them again.
        """
        schedule, batch = self._schedule, self._batch
        slabs, whole = triton.cdiv(min(size, batch.n), self._slab), size == batch.padded
        end = self._count if whole else min(size // PANEL.value, self._count - 1)
        if not whole and (end == self._applied or slabs * batch.whole <= schedule.hardware.processors):
            return  # Fewer programs save no time once all of them run at once.
        if not whole and (schedule.complex or self._is_banded):
            return
        if schedule.complex:
            schedule.launch(
                _give_phases,
                ((size // TILE.value) ** 2, batch.size),
                vectors,
                batch.betas,
                batch.parts,
                size,
                num_warps=8,
            )
            vectors = batch.parts
        if self._is_banded:
            with schedule.stage("diamonds"):
                apply_diamonds(schedule, batch)
        entries, kinds = size * (1 + schedule.complex), {"ADAPTIVE": batch.adaptive, "COMPLEX": schedule.complex}
        facts, sizes = (batch.count, batch.status), (batch.n, batch.padded)
        schedule.launch(
            _apply,
            (slabs, batch.size),
            *(vectors, entries, self._applied, end, self._panels, batch.coarse, *facts, batch.vectors, *sizes),
            SLAB=self._slab,
            CHUNK=self._chunk,
            STAGES=schedule.hardware.stages(),
            **kinds,
            num_warps=self._warps,
        )
        self._applied = end
        if whole:
            arguments = (vectors, batch.order, batch.place, batch.coarse, *facts, batch.call.vectors, *sizes)
            schedule.launch(_restore, (size // TILE.value, batch.size), *arguments, **kinds)
