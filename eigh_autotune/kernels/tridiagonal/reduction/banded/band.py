"""What the kernels of the two stages share: the band's width, and complex tiles as real ones."""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import from_parts, times_i, to_parts
from eigh_autotune.kernels.runtime.schedule import Schedule

WIDTH = tl.constexpr(64)  # Of the band, in real numbers. A complex band has half as many entries.


def diagonals(schedule: Schedule) -> int:
    """Of the band, on either side of the main one."""
    return int(WIDTH.value) // (1 + schedule.complex)


@triton.jit
def embedded(rows: tl.tensor, COMPLEX: tl.constexpr) -> tl.tensor:
    """Each complex row, as memory holds it, followed by i times it. Such real matrices multiply as the complex ones."""
    if COMPLEX:
        turned = to_parts(times_i(from_parts(rows, True)))
        return tl.join(rows, turned).permute(0, 2, 1).reshape(2 * rows.shape[0], rows.shape[1])
    else:
        return rows
