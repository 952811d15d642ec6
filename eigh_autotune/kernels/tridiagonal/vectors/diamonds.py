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
from eigh_autotune.kernels.common.numbers import real_type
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
from eigh_autotune.kernels.tridiagonal.reduction.banded.stages import TUNE
from eigh_autotune.kernels.tridiagonal.reduction.on_chip.teams import tiles

ORDER = tl.constexpr(2 * WIDTH.value)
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
def _block_after(low: tl.tuple, high: tl.tuple, Diamond: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    line = tl.arange(0, WIDTH)
    total = tl.zeros([low[0].shape[0], WIDTH], real_type(low[0].dtype))
    total = accumulate(low, load_split(Diamond, line, columns, ORDER), total)
    return split(add_product(high, load_split(Diamond, line + WIDTH, columns, ORDER), total) * (1.0 / SCALE))


@triton.jit(do_not_specialize=["first", "end"])
def _apply_diamonds(
    Work: tl.tensor,
    Diamonds: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    entries: tl.tensor,
    N: tl.tensor,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
    CHUNK: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    """Takes a slab of eigenvectors through the groups from `first` to `end`."""
    follow(CHAINED)
    b, j, line = tl.program_id(1).to(tl.int64), tl.program_id(0) * SLAB + tl.arange(0, SLAB), tl.arange(0, WIDTH)
    Z, ahead = row_start(Work, b * N + tl.program_id(0) * SLAB, entries), first * (first + 1) // 2
    rows = tl.minimum(j, N - 1) - tl.program_id(0) * SLAB
    Diamonds = row_start(Diamonds, b * (end * (end + 1) // 2 - ahead) * ORDER, ORDER)
    for group in range(first, end):
        if CHUNK == 0:
            high = load_split(Z, rows, line + group * WIDTH, entries)
            low = load_split(Z, rows, tl.maximum(group - 1, 0) * WIDTH + line, entries)  # Block -1 has no weight.
            coming = low
            for turn in tl.range(2 * group + 2):
                block = group - turn // 2
                Diamond = row_start(Diamonds, (group * (group + 1) // 2 + block - ahead) * ORDER, ORDER)
                if turn % 2 == 0:
                    coming = load_split(Z, rows, tl.maximum(block - 2, 0) * WIDTH + line, entries)
                made = _block_after(low, high, Diamond, line + (1 - turn % 2) * WIDTH)
                if turn % 2 == 0:
                    store_split(Z, rows, block * WIDTH + line, entries, made, (j < N)[:, None])
                else:
                    low, high = coming, made
            tl.debug_barrier()
        elif CHUNK == 1:
            high = load_split(Z, rows, line + group * WIDTH, entries)
            for turn in tl.range(2 * group + 2):
                block = group - turn // 2
                Diamond = row_start(Diamonds, (group * (group + 1) // 2 + block - ahead) * ORDER, ORDER)
                low = load_split(Z, rows, tl.maximum(block - 1, 0) * WIDTH + line, entries)
                made = _block_after(low, high, Diamond, line + (1 - turn % 2) * WIDTH)
                if turn % 2 == 0:
                    store_split(Z, rows, block * WIDTH + line, entries, made, (j < N)[:, None])
                else:
                    high = made
            tl.debug_barrier()
        elif CHUNK == 2:
            high = load_split(Z, rows, line + group * WIDTH, entries)
            low = load_split(Z, rows, tl.maximum(group - 1, 0) * WIDTH + line, entries)
            for done in tl.range(group + 1):
                block = group - done
                Diamond = row_start(Diamonds, (group * (group + 1) // 2 + block - ahead) * ORDER, ORDER)
                coming = load_split(Z, rows, tl.maximum(block - 2, 0) * WIDTH + line, entries)
                finished, high = _block_after(low, high, Diamond, line + WIDTH), _block_after(low, high, Diamond, line)
                store_split(Z, rows, block * WIDTH + line, entries, finished, (j < N)[:, None])
                low = coming
            tl.debug_barrier()
        else:
            for done in range(group + 1):
                block = group - done
                Diamond = row_start(Diamonds, (group * (group + 1) // 2 + block - ahead) * ORDER, ORDER)
                total, both = tl.zeros([SLAB, ORDER], real_type(Work.dtype.element_ty)), tl.arange(0, ORDER)
                for term in tl.range(tl.where(block == 0, WIDTH, 0), ORDER, CHUNK, num_stages=STAGES):
                    k = tl.multiple_of(term, CHUNK) + tl.arange(0, CHUNK)
                    total = accumulate(
                        load_split(Z, rows, (block - 1) * WIDTH + k, entries),
                        load_split(Diamond, k, both, ORDER),
                        total,
                    )
                both += (block - 1) * WIDTH
                store_split(
                    Z, rows, both, entries, split(total * (1.0 / SCALE)), (j < N)[:, None] & (both >= 0)[None, :]
                )
                tl.debug_barrier()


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
    slab = TUNE.get("slab", 64)
    for run in _runs(groups, most):
        schedule.launch(
            _multiply_out,
            ((tiles(run.stop) - tiles(run.start)) * ORDER.value // rows, batch.size),
            *(batch.call.vectors, diamonds, tiles(run.start), tiles(groups)),
            ROWS=rows,
            COMPLEX=schedule.complex,
            num_warps=1,
        )
        schedule.launch(
            _apply_diamonds,
            (triton.cdiv(batch.padded, slab), batch.size),
            *(batch.parts, diamonds, run.start, run.stop, entries, batch.padded),
            SLAB=slab,
            STAGES=TUNE.get("dstages", 3 if schedule.double else 2),
            num_stages=TUNE.get("dstages", 3),
            CHUNK=TUNE.get("dchunk", 32 if schedule.double else 0),
            num_warps=schedule.product_warps(TUNE.get("dwarps", 8 if schedule.double else 4)),
        )
