"""The arrays that the stages of the tridiagonal solver hand to each other."""

from dataclasses import replace

import torch

from eigh_autotune.kernels.common.parameters import Call
from eigh_autotune.kernels.common.split import part_type
from eigh_autotune.kernels.runtime.schedule import Schedule


class Batch:
    """`size` matrices of order `n`. Rows and columns are `padded` to whole tiles, so that loads are aligned.

    They are a slice of a batch of `whole`. Only that may choose among kernels: `size` sets grids and workspace.
    """

    def __init__(
        self, schedule: Schedule, size: int, whole: int, n: int, padded: int, reduced: bool, adaptive: bool
    ) -> None:
        real = schedule.real
        self.call = Call.declare(schedule)
        self.reduced = reduced  # Kernels may work with about 16 bits in place of fp32's 24.
        self.adaptive = adaptive  # And with 11, for the matrices that can bear it (`coarse.py`).
        self.size, self.whole, self.n, self.padded = size, whole, n, padded
        # The scaled matrix, then reflectors, then vectors.
        self.work = schedule.reserve(schedule.storage, size, padded, padded)
        self.parts = self.work.view(part_type(real))  # The same, as split vectors.
        self.vectors = replace(self.call.vectors, aligned=n % 16 == 0)
        self.diagonal = schedule.reserve(real, size, padded)
        self.subdiagonal = schedule.reserve(real, size, padded)
        # What the reduction leaves beside the diagonal. Complex entries then give way to their phases (`phases.py`).
        self.betas = schedule.reserve(schedule.storage, size, padded) if schedule.complex else self.subdiagonal
        self.status = schedule.reserve(torch.int32, size)
        self.count = schedule.reserve(torch.int32, size)  # Coupled rows; they come first.
        self.order = schedule.reserve(torch.int32, size, padded)  # The input row at each position.
        self.place = schedule.reserve(torch.int32, size, padded)  # Where each eigenpair goes in the output.
        self.kept = schedule.reserve(real, size, padded)  # The input's diagonal, by position.
        self.largest = schedule.reserve(schedule.word, size)  # About the `magnitude` of the largest coupled entry.
        self.norm = schedule.reserve(real, size)  # The input's 1-norm.
        self.coarse = schedule.reserve(torch.int32, size)  # See `coarse.py`.

    @property
    def whole_row(self) -> dict[str, int]:
        """Launch settings of a kernel whose program holds one entry for each row. Few variants serve all n."""
        block = min(block for block in (256, 1024, 2048, 8192, 16384, 32768) if block >= self.padded)
        return {"BLOCK": block, "num_warps": min(block // 64, 32)}
