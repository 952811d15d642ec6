"""Makes a complex tridiagonal matrix T real: T = P R P', with P a diagonal of phases, and R the moduli of T's entries.

So the stages that follow serve as they are, and an eigenvector of R times the phases is one of T.
"""

import triton
import triton.language as tl

from eigh_autotune.kernels.common.field import conjugate, inner, load, phase, store, times
from eigh_autotune.kernels.runtime.chain import follow
from eigh_autotune.kernels.runtime.schedule import Schedule
from eigh_autotune.kernels.tridiagonal.batch import Batch


@triton.jit
def _compose(a: tl.tensor, b: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return times((a, b), (x, y))


@triton.jit
def made_real(betas: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """The moduli of the entries above the diagonal, and P."""
    unit = phase(betas)
    return inner(unit, betas), phase(times(conjugate(tl.associative_scan(unit, 0, _compose)), unit))


@triton.jit(do_not_specialize=["n"])
def _take_phases(
    Betas: tl.tensor, E: tl.tensor, n: tl.tensor, N: tl.tensor, BLOCK: tl.constexpr, CHAINED: tl.constexpr = False
) -> None:
    follow(CHAINED)
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * N + i
    moduli, phases = made_real(load(Betas + 2 * at, i < n - 1, True))
    tl.store(E + at, moduli, i < N)
    store(Betas + 2 * at, phases, i < N)


def take_phases(schedule: Schedule, batch: Batch) -> None:
    """Fills `batch.subdiagonal`, and leaves P in `batch.betas`."""
    schedule.launch(_take_phases, batch.size, batch.betas, batch.subdiagonal, batch.n, batch.padded, **batch.whole_row)
