"""The standard workloads."""

import math
import random
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from eigh_autotune.dispatch import select
from eigh_autotune.foundation.shapes import Shape
from eigh_autotune.interface.lists import chunks
from eigh_autotune.problem import Accuracy, Problem

RANDOM_BYTES = 2 * 10**9


class Case(NamedTuple):
    """One batch for `eigh`; or, with several shapes, one list of single matrices for `eigh_many`."""

    shapes: tuple[Shape, ...]
    family: str = "dense(0)"
    dtype: torch.dtype = torch.float32
    vectors: bool = True
    task: str | None = None  # One of `tasks.TASKS`, in place of the plain solve.

    def __str__(self) -> str:
        if len(self.shapes) > 4:
            batches, sizes = zip(*self.shapes, strict=True)
            return f"{sum(batches)}x{min(sizes)}..{max(sizes)}"
        return "+".join(map(str, self.shapes))

    def problems(self, device: torch.device, accuracy: Accuracy) -> list[Problem]:
        return [Problem(device, self.dtype, batch, n, self.vectors, accuracy) for batch, n in self.shapes]

    def calls(
        self, device: torch.device, accuracy: Accuracy, may_pad: Callable[[Problem], bool] | None = select.has_kernel
    ) -> list[Problem]:
        """The problems that need plans: for a list, the batches into which `eigh_many` stacks it."""
        if len(self.shapes) == 1:
            return self.problems(device, accuracy)
        singles = [
            problem._replace(batch=1) for problem in self.problems(device, accuracy) for _ in range(problem.batch)
        ]
        members = dict(enumerate(chunks.outlines(singles)))
        return [chunk.problem for chunk in chunks.gather(members, accuracy, may_pad=may_pad)]


def _case(batch: int, n: int, family: str = "dense(0)", dtype: torch.dtype = torch.float32) -> Case:
    return Case((Shape(batch, n),), family, dtype)


def _drawn_at_random(count: int, seed: int, largest: int, dtypes: tuple[torch.dtype, torch.dtype]) -> list[Case]:
    """n from 2 to `largest` and batch from 1 up to RANDOM_BYTES of input, both uniform in the logarithm."""
    draw = random.Random(seed).random  # The one method whose sequence Python keeps from release to release.
    cases = []
    for _ in range(count):
        n = round(2 * (largest / 2) ** draw())
        dtype = dtypes[draw() >= 0.5]
        batch = math.floor((RANDOM_BYTES // (n * n * dtype.itemsize)) ** draw())
        cases.append(Case((Shape(batch, n),), dtype=dtype, vectors=draw() < 0.5))
    return cases


def _cases(dtype: torch.dtype, *shapes: tuple[int, int]) -> list[Case]:
    return [_case(*shape, dtype=dtype) for shape in shapes]


def _ragged(count: int, smallest: int, largest: int, seed: int) -> Case:
    draw = random.Random(seed).random
    sizes = Counter(smallest + int(draw() * (largest + 1 - smallest)) for _ in range(count))
    return Case(tuple(Shape(batch, n) for n, batch in sizes.items()), dtype=torch.float64)


SUITES: dict[str, list[Case]] = {
    # The timed cases of GPU MODE's eigh leaderboard.
    "contest": [
        *(_case(batch, n, "dense(1)") for batch, n in [(20, 32), (40, 176), (40, 352)]),
        *(_case(640, 512, family) for family in ["dense(2)", "mixed", "rankdef", "clustered", "even"]),
        *(_case(60, 1024, family) for family in ["dense(2)", "mixed", "nearrank", "geometric"]),
        _case(8, 2048, "dense(1)"),
    ],
    "wide": [
        # Point-cloud normals and inertia tensors.
        *(_case(*shape) for shape in [(1_000_000, 3), (30_000, 3), (65_536, 8)]),
        # SPD networks and EEG covariances.
        *(_case(*shape) for shape in [(16_384, 16), (4096, 32), (2048, 64), (1024, 128)]),
        # Blocked Shampoo.
        *(_case(*shape) for shape in [(256, 256), (16, 512), (12, 768)]),
        # Optimizers that loop over layers.
        *(_case(1, n) for n in [64, 256, 512, 1024, 2048, 4096, 8192]),
        # Gaussian processes, influence functions and tight binding.
        *_cases(torch.float64, (4096, 32), (1024, 128), (64, 512), (8, 1024), (1, 2048)),
    ],
    # The Kronecker factors of a 12-layer transformer of width 768: whole, and in blocks of at most 1024.
    "optimizer": [
        Case((Shape(60, 768), Shape(12, 2304), Shape(24, 3072)), "psd(3)"),
        Case((Shape(132, 768), Shape(96, 1024), Shape(12, 256)), "psd(3)"),
    ],
    # Covariances in SPD networks, discriminant analysis, Shampoo and principal components.
    "functions": [
        *(
            _case(*shape, "psd(0)")._replace(task=task)
            for task in ["log+gradient", "generalized"]
            for shape in [(30_000, 3), (4096, 32), (1024, 128), (256, 256), (640, 512)]
        ),
        _case(96, 1024, "psd(1)")._replace(task="root"),
        _case(48, 512, "psd(1)")._replace(task="roots of a list"),
        _case(640, 512, "psd(0)")._replace(task="16 vectors"),
    ],
    # Molecules or graphs, as they come.
    "ragged": [_ragged(400, 10, 300, seed=0)],
    # Beamforming and MUSIC bring the tiny ones; quantum states, k-points and tensor networks the rest.
    "complex": [
        *_cases(torch.complex64, (200_000, 4), (50_000, 8), (8192, 16), (4096, 32), (1024, 64), (256, 128), (64, 256)),
        *_cases(torch.complex64, (32, 512), (8, 1024), (1, 512), (1, 2048), (1, 4096)),
        *_cases(torch.complex128, (50_000, 8), (4096, 32), (512, 64), (64, 256), (16, 512), (1, 1024), (1, 2048)),
    ],
    # A language model's layers under Shampoo or K-FAC, Gaussian processes and exact diagonalisation.
    "large": [
        *_cases(torch.float32, (1, 4096), (4, 4096), (1, 5120), (1, 6144), (1, 8192), (1, 11008), (1, 16384)),
        *_cases(torch.float64, (1, 2048), (1, 3072), (1, 4096), (1, 8192), (1, 12288)),
    ],
    "random": [
        *_drawn_at_random(30, 0, 4096, (torch.float32, torch.float64)),
        *_drawn_at_random(20, 1, 2048, (torch.complex64, torch.complex128)),
    ],
}
