"""Eigenvalues of tridiagonal matrices: the tree of merges in `secular.py`.

Groups of up to LEAF rows are merged within one program. Above that, each step of a merge is a launch. Rows from
`count` on are padding: their poles sort after the whole spectrum and are coupled to nothing.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.numbers import by_width
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.conditioning import store_values
from eigh_autotune.kernels.tridiagonal.values.roots import find_roots
from eigh_autotune.kernels.tridiagonal.values.secular import normalise, recompute_z, sort_poles
from eigh_autotune.kernels.tridiagonal.values.tables import FIELDS, FIRST, LAST, VALUE, levels, reals

LEAF_LEVELS = tl.constexpr(6)
LEAF = tl.constexpr(64)


@triton.jit
def tear(
    Table: tl.tensor, Coupling: tl.tensor, D: tl.tensor, E: tl.tensor, N: tl.tensor, i: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Maps Gershgorin's interval onto the grid and tears the matrix into single rows. Returns (centre, step)."""
    word: tl.constexpr = Table.dtype.element_ty
    unit: tl.constexpr = by_width(word, 1 << 24, 1 << 53)  # The spectrum is within 62 units of 0; padding is at 63.
    live = i < count
    d = tl.load(D + i, live, 0.0).to(tl.float64)
    above = tl.load(E + i - 1, live & (i > 0), 0.0).to(tl.float64)
    radius = tl.abs(above) + tl.abs(tl.load(E + i, i < count - 1, 0.0).to(tl.float64))
    first = tl.load(D, count > 0, 0.0).to(tl.float64)
    low, high = tl.min(tl.where(live, d - radius, first)), tl.max(tl.where(live, d + radius, first))
    centre = 0.5 * (low + high)
    # The floor keeps rounding of the centre, relative to the interval, inside the margin of the grid.
    step = tl.maximum(tl.maximum(high - low, tl.abs(centre) * 2.0**-20), 2.0**-120) * (1.0 / (124 * unit))
    to_grid = 1.0 / step
    value = tl.floor(tl.where(live, (d - centre) - radius, 0.0) * to_grid + 0.5).to(word)
    tl.store(Table + VALUE * N + i, tl.where(live, value, 63 * unit), i < N)
    tl.store(reals(Table) + FIRST * N + i, 1.0, i < N)
    tl.store(reals(Table) + LAST * N + i, 1.0, i < N)
    tl.store(Coupling + i, above * to_grid, i < N)
    return centre, step


@triton.jit
def _merge_within(
    Table: tl.tensor, Coupling: tl.tensor, N: tl.tensor, row: tl.tensor, level: tl.tensor, UNROLL: tl.constexpr
) -> None:
    """The four steps for groups that lie wholly in this program. UNROLL divides their halves."""
    Level, half = Table + level * FIELDS * N, 1 << level
    start = row & -(2 * half)
    sort_poles(Level, Coupling, N, row, start, 2 * half, half)
    tl.debug_barrier()
    find_roots(Level, Coupling, N, row, start, 2 * half, half, 2 * UNROLL)
    tl.debug_barrier()
    recompute_z(Level, Coupling, N, row, start, 2 * half, half, 2 * UNROLL)
    tl.debug_barrier()
    normalise(Level, N, row, start, 2 * half, half, UNROLL)
    tl.debug_barrier()


@triton.jit
def merge_leaf(Table: tl.tensor, Coupling: tl.tensor, N: tl.tensor, row: tl.tensor, LEVELS: tl.constexpr) -> None:
    for level in range(2):
        _merge_within(Table, Coupling, N, row, level, 1)
    for level in range(2, LEVELS):
        _merge_within(Table, Coupling, N, row, level, 4)


@triton.jit
def _tear(
    Tables: tl.tensor,
    stride: tl.tensor,
    Coupling: tl.tensor,
    N: tl.tensor,
    D: tl.tensor,
    E: tl.tensor,
    Count: tl.tensor,
    Frame: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b = tl.program_id(0).to(tl.int64)
    i = tl.arange(0, BLOCK)
    centre, step = tear(Tables + b * stride, Coupling + b * N, D + b * N, E + b * N, N, i, tl.load(Count + b))
    tl.store(Frame + 2 * b, centre)
    tl.store(Frame + 2 * b + 1, step)


@triton.jit
def _leaves(
    Tables: tl.tensor, stride: tl.tensor, Coupling: tl.tensor, N: tl.tensor, CHAINED: tl.constexpr = False
) -> None:
    follow(CHAINED)
    b = tl.program_id(1).to(tl.int64)
    merge_leaf(Tables + b * stride, Coupling + b * N, N, tl.program_id(0) * LEAF + tl.arange(0, LEAF), LEAF_LEVELS)


@triton.jit
def _merge_step(
    Levels: tl.tensor,
    stride: tl.tensor,
    Coupling: tl.tensor,
    N: tl.tensor,
    half: tl.tensor,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
    REDUCED: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """One step for BLOCK rows. Sorting takes whole groups; the other steps take rows of a single group."""
    follow(CHAINED)
    b, first = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK
    Level, Coupling = Levels + b * stride, Coupling + b * N
    row = first + tl.arange(0, BLOCK * LANES) // LANES
    start = (row if STEP == "sort" else first) & -(2 * half)
    size = tl.minimum(2 * half, N - start)
    if STEP == "sort":
        sort_poles(Level, Coupling, N, row, start, size, half)
    elif STEP == "roots":
        find_roots(Level, Coupling, N, row, start, size, half, 16, LANES, first)
    elif STEP == "z":
        recompute_z(Level, Coupling, N, row, start, size, half, 16, LANES, REDUCED)
    else:
        normalise(Level, N, row, start, size, half, 16, LANES)


@triton.jit(do_not_specialize=["n"])
def _finish(
    Results: tl.tensor,
    stride: tl.tensor,
    Frame: tl.tensor,
    Kept: tl.tensor,
    Count: tl.tensor,
    Status: tl.tensor,
    Largest: tl.tensor,
    Place: tl.tensor,
    Values: tl.tensor,
    Info: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    steps = tl.load(Results + b * stride + VALUE * N + i, i < n, 0).to(tl.float64)
    scaled = tl.load(Frame + 2 * b) + tl.load(Frame + 2 * b + 1) * steps
    status = tl.load(Status + b)
    place = store_values(Values + b * n, Kept + b * N, scaled, i, n, tl.load(Count + b), status, tl.load(Largest + b))
    tl.store(Place + b * N + i, place, i < N)
    tl.store(Info + b, status)


def find_values(schedule: Schedule, batch: Batch, lanes: int) -> tuple[Buffer, int]:
    """Writes the eigenvalues and `info`. Returns the tables, and the words that each matrix has of them."""
    size, padded = batch.size, batch.padded
    per_level, top = FIELDS.value * padded, levels(padded)
    stride = (top + 1) * per_level
    tables = schedule.reserve(schedule.word, size, stride)
    coupling, frame = schedule.reserve(schedule.real, size, padded), schedule.reserve(torch.float64, size, 2)
    shared = (stride, coupling, padded)

    tridiagonal = (batch.diagonal, batch.subdiagonal, batch.count)
    schedule.launch(_tear, size, tables, *shared, *tridiagonal, frame, **batch.whole_row)
    schedule.launch(_leaves, (padded // LEAF.value, size), tables, *shared, num_warps=2)
    # A program iterates until its slowest root has converged, so the root finder's are small. In the other steps a
    # thread takes two rows, and shares its loads between them, once there are enough rows to fill the chip.
    rows = 64 if batch.whole * padded * lanes >= 1024 * schedule.hardware.processors else 32
    for level in range(LEAF_LEVELS.value, top):
        arguments = (tables.at(level * per_level), *shared, 1 << level)
        schedule.launch(_merge_step, (1, size), *arguments, STEP="sort", LANES=1, REDUCED=False, **batch.whole_row)
        for step, block in (("roots", 32), ("z", rows), ("norms", rows)):
            schedule.launch(
                _merge_step,
                (padded * lanes // block, size),
                *arguments,
                STEP=step,
                BLOCK=block // lanes,
                LANES=lanes,
                REDUCED=batch.reduced and step == "z",
                num_warps=1,
            )
    schedule.launch(
        _finish,
        size,
        *(tables.at(top * per_level), stride, frame, batch.kept, batch.count, batch.status, batch.largest),
        *(batch.place, batch.call.values, batch.call.info, batch.n, padded),
        **batch.whole_row,
    )
    return tables, stride
