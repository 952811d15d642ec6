"""Finds the matrices whose eigenvectors can be formed with single fp16 products within the fast tier's limits.

Such a matrix is COARSE. Each of its vectors goes through some tens of roundings to 11 bits, and so is off by about
1e-3. `orthogonality.py` makes the vectors orthonormal again, but nothing repairs the residual. That is the error times
a distance between eigenvalues, over the matrix's 1-norm, and so it can be foretold once the eigenvalues are known.
Large dense matrices pass, since their 1-norm is many times their largest eigenvalue.
"""

import triton
import triton.language as tl

from eigh_autotune.accuracy import gate
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch

ROUNDING = tl.constexpr(2.1e-4)  # The typical relative error of fp16.
ROUNDINGS = tl.constexpr(19)  # And one more for each panel of reflectors.
# The distance is a sum of the eigenvalues' largest and root-mean-square deviations. These weights put the forecast
# above measured residuals, of which two tight clusters give the worst.
FARTHEST, TYPICAL = tl.constexpr(0.8), tl.constexpr(3.0)
LIMIT = tl.constexpr(gate(1, "fast").residual * 2.0**-23)


@triton.jit
def is_served(Coarse: tl.tensor, b: tl.tensor, COARSE: tl.constexpr, ADAPTIVE: tl.constexpr) -> tl.tensor:
    """Whether matrix b takes the work that was compiled for COARSE. Unless the kernel is ADAPTIVE, all do."""
    if ADAPTIVE:
        return tl.load(Coarse + b) == COARSE
    else:
        return tl.constexpr(True)


@triton.jit(do_not_specialize=["n"])
def _forecast(
    Values: tl.tensor,
    Norm: tl.tensor,
    Count: tl.tensor,
    Coarse: tl.tensor,
    n: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr = False,
) -> None:
    follow(CHAINED)
    b, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    Values, norm = Values + b * n, tl.load(Norm + b).to(tl.float64)
    value = tl.load(Values + i, i < n, 0.0).to(tl.float64)
    deviation = tl.where(i < n, tl.abs(value - tl.sum(value) / n), 0.0)
    distance = FARTHEST * tl.max(deviation) + TYPICAL * tl.sqrt(tl.sum(deviation * deviation) / n)
    error = ROUNDING * tl.sqrt(ROUNDINGS + n / 128)
    bearable = (error * distance <= LIMIT * tl.sqrt(1.0 * n) * norm) & (norm < float("inf"))
    tl.store(Coarse + b, (bearable & (tl.load(Count + b) == n)).to(tl.int32))


def find_coarse(schedule: Schedule, batch: Batch) -> None:
    """Fills `batch.coarse`, from the caller's eigenvalues. No matrix with decoupled rows is coarse."""
    arguments = (batch.call.values, batch.norm, batch.count, batch.coarse, batch.n)
    schedule.launch(_forecast, batch.size, *arguments, **batch.whole_row)
