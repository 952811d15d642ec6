"""Gathers the reduction's reflectors into panels, so that tensor cores can apply them (`back_transform.py`).

A panel is PANEL reflectors, the rows of V. With L the unit lower triangle of V V' and Y = inverse(L) V, the panel
takes the rows Z to Z - (Z Y') V. Reflector k >= 1 has k entries, so panel p is (p + 1) PANEL wide, or as wide as Z
if that is less. V and Y are stored split (`split.py`), one after the other.

A panel is only as orthogonal as V V' is right. A matrix with constant blocks gives reflectors with a few large entries
and a long run of equal small ones, whose products all round the same way in a plain sum. So where that would show, V V'
is summed CLOSELY.

A complex vector is taken as the real one of twice the length that its parts make in memory. A complex reflector v is
then two real ones, v and i v, and they cost the same arithmetic.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import from_parts, select, times_i, to_parts
from eigh_autotune.kernels.common.numbers import real_type
from eigh_autotune.kernels.common.split import (
    SCALE,
    add_closely,
    add_gram_closely,
    add_product,
    load_split,
    product,
    row_start,
    split,
    store_split,
    transposed,
)
from eigh_autotune.kernels.common.triangle import invert
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.vectors.coarse import is_served

PANEL = tl.constexpr(128)
HALF = tl.constexpr(64)
PLAIN_SUMS = 1024  # Up to this n, plain sums in fp32 cost about half of the gate's orthogonality at most.


@triton.jit
def find_panel(
    Panels: tl.tensor, b: tl.tensor, p: tl.tensor, n: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """V, Y and their width."""
    panels, N = tl.cdiv((n - 1) * (1 + COMPLEX), PANEL), N * (1 + COMPLEX)
    V = row_start(Panels, b * panels * (panels + 1) + p * (p + 1), PANEL * PANEL)
    width = tl.multiple_of(tl.where(p == panels - 1, tl.minimum(panels * PANEL, N), (p + 1) * PANEL), HALF)
    return V, row_start(V, PANEL, width), width


@triton.jit
def _reflectors(
    A: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, N: tl.tensor, COMPLEX: tl.constexpr
) -> tl.tensor:
    PARTS: tl.constexpr = 1 + COMPLEX
    k = (rows + 1) // 2 if COMPLEX else rows
    v = tl.load(A + k[:, None] * N * PARTS + columns[None, :], (k < n)[:, None], 0.0)
    if COMPLEX:
        own = from_parts(v, COMPLEX)
        v = to_parts(select((rows % 2 == 1)[:, None], own, times_i(own)))
    return tl.where(columns[None, :] < k[:, None] * PARTS, v * SCALE, 0.0)


@triton.jit
def _close_overlaps(
    V: tl.tensor, rows: tl.tensor, others: tl.tensor, reach: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([HALF, HALF], real_type(V.dtype.element_ty))
    rest = total
    for first in range(0, reach, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        theirs = transposed(load_split(V, others, columns, width))
        total, rest = add_closely(load_split(V, rows, columns, width), theirs, total, rest)
    return total + rest


@triton.jit(do_not_specialize=["last", "shift", "n"])
def _factor(
    Work: tl.tensor,
    Panels: tl.tensor,
    Coarse: tl.tensor,
    last: tl.tensor,
    shift: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
    STAGES: tl.constexpr,
    COARSE: tl.constexpr,
    ADAPTIVE: tl.constexpr,
    CLOSELY: tl.constexpr,
    COMPLEX: tl.constexpr,
) -> None:
    """V and Y of one panel. It goes by halves, since inverting costs the cube of the size.

    Reflector k is in row k + `shift`.
    """
    b, p = tl.program_id(1).to(tl.int64), last - tl.program_id(0)
    if not is_served(Coarse, b, COARSE, ADAPTIVE):
        return
    A = Work + (b * N + shift) * N * (1 + COMPLEX)
    V, Y, width = find_panel(Panels, b, p, n, N, COMPLEX)
    upper, short = tl.arange(0, HALF), p * PANEL + HALF  # The first half's reflectors reach no further.
    if short < width:
        nothing = split(tl.zeros([HALF, HALF], A.dtype.element_ty), COARSE)
        store_split(V, upper, short + upper, width, nothing, None)
        store_split(Y, upper, short + upper, width, nothing, None)
    for half in tl.static_range(2):
        rows, reach = upper + half * HALF, width if half == 1 else short
        zero = tl.zeros([HALF, HALF], A.dtype.element_ty)
        own, cross, rest = zero, zero, zero
        for first in tl.range(0, reach, CHUNK, num_stages=STAGES):
            columns = first + tl.arange(0, CHUNK)
            v = split(_reflectors(A, p * PANEL + 1 + rows, columns, n - shift, N, COMPLEX), COARSE)
            store_split(V, rows, columns, width, v, None)
            if CLOSELY:
                own, rest = add_gram_closely(v, own, rest)
            else:
                own = add_product(v, transposed(v), own)
                if half == 1:
                    cross = add_product(v, transposed(load_split(V, upper, columns, width, COARSE)), cross)
        inverse = split(invert((own + 0.5 * (rest + rest.T) if CLOSELY else own) * (1.0 / SCALE), COARSE), COARSE)
        tl.debug_barrier()
        if half == 1:  # Y1 = inverse (V1 - V1 V0' Y0).
            if CLOSELY:  # The registers do not hold two such sums at once.
                cross = _close_overlaps(V, rows, upper, short, width, WIDE)
            carried = split(product(inverse, split(cross * (1.0 / SCALE), COARSE)), COARSE)
        for done in range(0, reach, WIDE):
            columns = reach - WIDE - done + tl.arange(0, WIDE)
            y = product(inverse, load_split(V, rows, columns, width, COARSE))
            if half == 1:
                y -= product(carried, load_split(Y, upper, columns, width, COARSE))
            store_split(Y, rows, columns, width, split(y, COARSE), None)


class PanelMaker:
    """Moves the reflectors out of `batch.work`, the last ones first. They have left a band of so many `diagonals`."""

    def __init__(self, schedule: Schedule, batch: Batch, diagonals: int) -> None:
        self._schedule, self._batch, self._shift = schedule, batch, diagonals - 1
        self.count = self._unmade = self._up_to(batch.n - 1)
        room = schedule.reserve(schedule.real, batch.size, self.count * (self.count + 1), PANEL.value**2)
        self.buffer = room.view(batch.parts.dtype)

    def above(self, row: int) -> int:
        """How many hold only reflectors above this row."""
        return self.count - self._up_to(row)

    def make(self, row: int) -> None:
        """The rest of those `above` this row. An adaptive batch takes all as coarse, until that is known."""
        self._launch(range(self._up_to(row), self._unmade), coarse=self._batch.adaptive, adaptive=False)
        self._unmade = self._up_to(row)

    def refine(self) -> None:
        """Makes them again for the matrices that have turned out not to be coarse."""
        self._launch(range(self.count), coarse=False, adaptive=True)

    def _up_to(self, row: int) -> int:
        return int(triton.cdiv(row * (1 + self._schedule.complex), PANEL.value))

    def _launch(self, panels: range, coarse: bool, adaptive: bool) -> None:
        schedule, batch = self._schedule, self._batch
        chunk = 64 if coarse else 128 // schedule.real.itemsize
        wide = 256 // schedule.real.itemsize if schedule.hardware.wide_tiles else chunk  # For reading V ready split.
        schedule.launch(
            _factor,
            (len(panels), batch.size),
            *(batch.work, self.buffer, batch.coarse, panels[-1], self._shift, batch.n, batch.padded),
            CHUNK=chunk,
            WIDE=wide,
            STAGES=schedule.hardware.stages(deep=not coarse),
            COARSE=coarse,
            ADAPTIVE=adaptive,
            CLOSELY=schedule.storage.itemsize > 4 or (batch.n > PLAIN_SUMS and not batch.reduced),
            COMPLEX=schedule.complex,
            num_stages=schedule.hardware.stages(),
            num_warps=schedule.product_warps(),
        )
