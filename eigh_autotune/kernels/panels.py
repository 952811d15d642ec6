"""Gathers the reduction's reflectors into panels, so that tensor cores can apply them (`back_transform.py`).

A panel is PANEL reflectors, the rows of V. With L the unit lower triangle of V V' and Y = inverse(L) V, the panel
takes the rows Z to Z - (Z Y') V. Reflector k >= 1 has k entries, so panel p is (p + 1) PANEL wide, or as wide as Z
if that is less. V and Y are stored split (`split.py`), one after the other.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.grading import has_grade
from eigh_autotune.kernels.schedule import Buffer, Schedule
from eigh_autotune.kernels.split import (
    SCALE,
    add_product,
    load_split,
    product,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.state import Batch

PANEL = tl.constexpr(128)
HALF = tl.constexpr(64)


@triton.jit
def find_panel(Panels: tl.tensor, b: tl.tensor, p: tl.tensor, n: tl.tensor, N: tl.tensor) -> tuple[tl.tensor, ...]:
    """V, Y and their width."""
    panels = tl.cdiv(n - 1, PANEL)
    V = row_start(Panels, b * panels * (panels + 1) + p * (p + 1), PANEL * PANEL)
    width = tl.multiple_of(tl.where(p == panels - 1, tl.minimum(panels * PANEL, N), (p + 1) * PANEL), HALF)
    return V, row_start(V, PANEL, width), width


@triton.jit
def _reflectors(A: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    v = tl.load(A + rows[:, None] * N + columns[None, :], (rows < n)[:, None], 0.0)
    return tl.where(columns[None, :] < rows[:, None], v * SCALE, 0.0)


@triton.jit
def _invert(gram: tl.tensor, COARSE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Inverse of the unit lower triangle, by doubling the size of the diagonal blocks that are inverted."""
    i, j = tl.arange(0, HALF)[:, None], tl.arange(0, HALF)[None, :]
    lower = tl.where(i > j, gram, 0.0)
    inverse = tl.where(i == j, SCALE, tl.where(i ^ j == 1, -lower, 0.0))
    for level in range(1, 6):
        known = split(inverse, COARSE)
        between = split(tl.where((i ^ j) >> level == 1, lower, 0.0), COARSE)
        inverse -= product(split(product(known, between), COARSE), known)
    return split(inverse, COARSE)


@triton.jit(do_not_specialize=["n"])
def _factor(
    Work: tl.tensor,
    Panels: tl.tensor,
    Coarse: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    COARSE: tl.constexpr,
    GRADED: tl.constexpr,
) -> None:
    """V and Y of one panel. It goes by halves, since inverting costs the cube of the size."""
    b, p = tl.program_id(1).to(tl.int64), tl.num_programs(0) - 1 - tl.program_id(0)
    if not has_grade(Coarse, b, COARSE, GRADED):
        return
    A = Work + b * N * N
    V, Y, width = find_panel(Panels, b, p, n, N)
    upper = tl.arange(0, HALF)
    for half in tl.static_range(2):
        rows = upper + half * HALF
        own = tl.zeros([HALF, HALF], A.dtype.element_ty)
        cross = own
        for first in tl.range(0, width, CHUNK, num_stages=STAGES):
            columns = first + tl.arange(0, CHUNK)
            v = split(_reflectors(A, p * PANEL + 1 + rows, columns, n, N), COARSE)
            store_split(V, rows, columns, width, v, None)
            own = add_product(v, transposed(v), own)
            if half == 1:
                cross = add_product(v, transposed(load_split(V, upper, columns, width, COARSE)), cross)
        inverse = _invert(own * (1.0 / SCALE), COARSE)
        if half == 1:  # Y1 = inverse (V1 - V1 V0' Y0).
            carried = split(product(inverse, split(cross * (1.0 / SCALE), COARSE)), COARSE)
        tl.debug_barrier()
        for done in range(0, width, CHUNK):
            columns = width - CHUNK - done + tl.arange(0, CHUNK)
            y = product(inverse, load_split(V, rows, columns, width, COARSE))
            if half == 1:
                y -= product(carried, load_split(Y, upper, columns, width, COARSE))
            store_split(Y, rows, columns, width, split(y, COARSE), None)


def _launch(schedule: Schedule, batch: Batch, panels: Buffer, coarse: bool, graded: bool) -> None:
    stages = schedule.hardware.stages(deep=not coarse)
    schedule.launch(
        _factor,
        (panel_count(batch), batch.size),
        *(batch.work, panels, batch.coarse, batch.n, batch.padded),
        CHUNK=64 if coarse else 128 // schedule.dtype.itemsize,
        STAGES=stages,
        COARSE=coarse,
        GRADED=graded,
        num_stages=stages,
        num_warps=schedule.product_warps(),
    )


def panel_count(batch: Batch) -> int:
    return int(triton.cdiv(batch.n - 1, PANEL.value))


def make_panels(schedule: Schedule, batch: Batch) -> Buffer:
    """Moves the reflectors out of `batch.work`. Grades are not known yet, so a graded schedule takes all as coarse."""
    count = panel_count(batch)
    panels = schedule.reserve(schedule.dtype, batch.size, count * (count + 1), PANEL.value**2).view(batch.parts.dtype)
    _launch(schedule, batch, panels, coarse=schedule.graded, graded=False)
    return panels


def refine_panels(schedule: Schedule, batch: Batch, panels: Buffer) -> None:
    """Makes them again for the matrices that have turned out not to be coarse."""
    _launch(schedule, batch, panels, coarse=False, graded=True)
