"""Applies the reflectors of the chase (`chase.py`) to the tridiagonal matrix's eigenvectors, on tensor cores.

A group is as many consecutive sweeps as the band has diagonals. Their j-th reflectors are a diamond: each is one entry
further on than the last, so all lie within two blocks of the vector. Multiplied out, a diamond is an orthogonal matrix
of order 2 WIDTH, which costs no more to apply than its factors would. Diamond (g, c), for c <= g, acts on blocks c - 1
and c. Groups go in ascending order, and within one the diamonds descend.
"""

from collections.abc import Iterator

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import (
    conjugate,
    expanded,
    from_parts,
    minus,
    plus,
    select,
    summed,
    times,
    to_parts,
)
from eigh_autotune.kernels.common.numbers import tile_count, tiles
from eigh_autotune.kernels.common.split import (
    SCALE,
    accumulate,
    add_product,
    load_split,
    part_type,
    row_start,
    split,
    store_split,
)
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch
from eigh_autotune.kernels.tridiagonal.reduction.banded.band import WIDTH

ORDER = tl.constexpr(2 * WIDTH.value)
DEPTH = tl.constexpr(16)  # Of a product in fp64.
SHARE = 4  # The diamonds that are multiplied out at one time take the memory of the input, divided by this.


@triton.jit(do_not_specialize=["first", "count"])
def _multiply_out(
    Reflectors: tl.tensor,
    Diamonds: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    COMPLEX: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """What a diamond makes of ROWS unit vectors. An entry of a reflector lies at its index modulo the block's size."""
    follow(CHAINED)
    SIZE: tl.constexpr = WIDTH // (1 + COMPLEX)
    b, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    Reflectors += (b * count + first + tl.program_id(0) // (ORDER // ROWS)) * SIZE * WIDTH
    line, t = tl.arange(0, WIDTH), tl.arange(0, SIZE)[None, :]
    one, unit = tl.full([], SCALE, Reflectors.dtype.element_ty), row[:, None] % ORDER - line[None, :]
    low, high = (
        from_parts(tl.where(unit == 0, one, 0.0), COMPLEX),
        from_parts(tl.where(unit == WIDTH, one, 0.0), COMPLEX),
    )
    for sweep in range(SIZE):
        v = from_parts(tl.load(Reflectors + sweep * WIDTH + line[None, :]), COMPLEX)
        v_low, v_high = select(t > sweep, v, 0.0), select(t > sweep, 0.0, v)
        weights = expanded(summed(plus(times(low, conjugate(v_low)), times(high, conjugate(v_high))), 1), 1)
        low, high = minus(low, times(weights, v_low)), minus(high, times(weights, v_high))
    Own = row_start(Diamonds, b * tl.num_programs(0) * ROWS, ORDER)
    store_split(Own, row, line, ORDER, split(to_parts(low)), None)
    store_split(Own, row, line + WIDTH, ORDER, split(to_parts(high)), None)


@triton.jit
def _by_halves(Z: tl.tensor, slab: tl.tuple, entries: tl.tensor, Group: tl.tensor, group: tl.tensor) -> None:
    """One block of a diamond's result at a time. The one that the next diamond takes stays in registers.

    Memory sets the pace of fp16 products. Both turns read the low block, since only a loop of equal turns reads ahead.
    """
    rows, inside = slab
    line = tl.arange(0, WIDTH)
    high = load_split(Z, rows, line + group * WIDTH, entries)
    for turn in range(2 * group + 2):
        block, columns = group - turn // 2, line + (1 - turn % 2) * WIDTH
        Diamond = row_start(Group, block * ORDER, ORDER)
        low = load_split(Z, rows, tl.maximum(block - 1, 0) * WIDTH + line, entries)  # Block -1 has no weight.
        total = accumulate(low, load_split(Diamond, line, columns, ORDER), tl.zeros([rows.shape[0], WIDTH], tl.float32))
        made = split(add_product(high, load_split(Diamond, line + WIDTH, columns, ORDER), total) * (1.0 / SCALE))
        if turn % 2 == 0:
            store_split(Z, rows, line + block * WIDTH, entries, made, inside)
        else:
            high = made
    tl.debug_barrier()


@triton.jit
def _in_place(Z: tl.tensor, slab: tl.tuple, entries: tl.tensor, Group: tl.tensor, group: tl.tensor) -> None:
    """For fp64, in which the registers have no room for a block beside the products."""
    rows, inside = slab
    both = tl.arange(0, ORDER)
    for done in range(group + 1):
        block = group - done
        Diamond, total = row_start(Group, block * ORDER, ORDER), tl.zeros([rows.shape[0], ORDER], tl.float64)
        for step in range(tl.where(block == 0, WIDTH // DEPTH, 0), ORDER // DEPTH):
            k = tl.arange(0, DEPTH) + step * DEPTH
            z = load_split(Z, rows, k + (block - 1) * WIDTH, entries)
            total = accumulate(z, load_split(Diamond, k, both, ORDER), total)
        columns = both + (block - 1) * WIDTH
        store_split(Z, rows, columns, entries, (total * (1.0 / SCALE),), inside & (columns >= 0)[None, :])
        tl.debug_barrier()


@triton.jit(do_not_specialize=["first", "end"])
def _apply_diamonds(
    Work: tl.tensor,
    Diamonds: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    entries: tl.tensor,
    N: tl.tensor,
    SLAB: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Takes a slab of eigenvectors through the groups from `first` to `end`."""
    follow(CHAINED)
    b, start, own = tl.program_id(1).to(tl.int64), tl.program_id(0) * SLAB, tl.arange(0, SLAB)
    Z, slab = row_start(Work, b * N + start, entries), (tl.minimum(own, N - 1 - start), (own < N - start)[:, None])
    for group in range(first, end):
        ahead = b * (tile_count(end) - tile_count(first)) + tile_count(group) - tile_count(first)
        Group = row_start(Diamonds, ahead * ORDER, ORDER)
        if Work.dtype.element_ty == tl.float64:
            _in_place(Z, slab, entries, Group, group)
        else:
            _by_halves(Z, slab, entries, Group, group)


def _runs(groups: int, most: int) -> Iterator[range]:
    """Of groups with at most so many diamonds in all."""
    first = 0
    while first < groups:
        end = max(end for end in range(first + 1, groups + 1) if tiles(end) - tiles(first) <= most)
        yield range(first, end)
        first = end


def apply_diamonds(schedule: Schedule, batch: Batch) -> None:
    """To the split vectors in `batch.work`."""
    entries = batch.padded * (1 + schedule.complex)
    groups, rows = entries // WIDTH.value, 128 // schedule.real.itemsize
    most = max(groups, batch.padded * entries // (SHARE * ORDER.value**2))
    diamonds = schedule.reserve(schedule.real, batch.size, most, ORDER.value**2).view(part_type(schedule.real))
    # Each program reads every diamond, so slabs are as wide as they can be with the chip kept busy.
    hardware = schedule.hardware
    is_wide = hardware.wide_tiles and batch.whole * batch.padded > 64 * hardware.processors and not schedule.double
    slab = 128 if is_wide else 256 // schedule.real.itemsize
    for run in _runs(groups, most):
        schedule.launch(
            _multiply_out,
            ((tiles(run.stop) - tiles(run.start)) * ORDER.value // rows, batch.size),
            *(batch.vectors, diamonds, tiles(run.start), tiles(groups)),
            ROWS=rows,
            COMPLEX=schedule.complex,
            num_warps=1,
        )
        schedule.launch(
            _apply_diamonds,
            (triton.cdiv(batch.padded, slab), batch.size),
            *(batch.parts, diamonds, run.start, run.stop, entries, batch.padded),
            SLAB=slab,
            num_warps=schedule.product_warps(8 if is_wide else 4),
            num_stages=hardware.stages(deep=hardware.wide_tiles and not is_wide),
            maxnreg=168 if schedule.double and hardware.wide_tiles else None,  # Three programs then fit a processor.
        )
