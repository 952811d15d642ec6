"""A solve written down as a list of launches over one workspace, before any memory or GPU is touched.

The same list is compiled ahead for any architecture, replayed on a device with little host work (`launcher.py`),
timed stage by stage, and run by Triton's interpreter in the tests.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple, Self

import torch

ALIGNMENT = 256


class Hardware(NamedTuple):
    """What launch sizes are derived from."""

    capability: int  # 90 for sm_90.
    processors: int
    shared_memory: int  # Bytes that one program may ask for.

    @property
    def wide_tiles(self) -> bool:
        """Whether the widest tiles of products fit. sm_100 has the shared memory, but needs more of it for each."""
        return self.shared_memory > 200 * 1024 and self.capability < 100

    def stages(self, deep: bool = False) -> int:
        """Tiles that a loop of products keeps in flight. Small tiles can go `deep`."""
        return 3 + deep if self.shared_memory > 128 * 1024 else 2

    @classmethod
    def of(cls, device: torch.device) -> Self:
        card: Any = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


@dataclass(frozen=True)
class Buffer:
    """An array in the workspace, `offset` bytes from its start."""

    dtype: torch.dtype
    offset: int

    def at(self, index: int) -> "Buffer":
        return Buffer(self.dtype, self.offset + index * self.dtype.itemsize)

    def view(self, dtype: torch.dtype) -> "Buffer":
        return Buffer(dtype, self.offset)


@dataclass(frozen=True)
class Parameter:
    """An argument that each call supplies: a pointer to `dtype`, or an integer if that is None."""

    position: int
    dtype: torch.dtype | None
    aligned: bool = False  # To 16 bytes.


class Queue(Enum):
    """Launches of a queue run in order. Running all of them in the order listed is always right too."""

    MAIN = auto()
    SIDE = auto()  # Starts once the main launches listed before it are done.
    JOINED = auto()  # The main queue, once the side queue is done.


class Launch(NamedTuple):
    stage: str
    kernel: Any
    grid: tuple[int, int]
    arguments: tuple[Buffer | Parameter | int, ...]
    settings: dict[str, Any]  # The kernel's constants and Triton's options, by name.
    queue: Queue


class Schedule:
    """Collects the parameters of a call, its workspace and its launches."""

    def __init__(self, storage: torch.dtype, hardware: Hardware) -> None:
        self.storage = storage  # Of the caller's matrices.
        self.real = storage.to_real()  # The precision of the arithmetic.
        self.complex = storage.is_complex
        self.double = self.real == torch.float64
        self.word = torch.int64 if self.double else torch.int32  # The integer as wide as `real`.
        self.hardware = hardware
        self.parameters: list[Parameter] = []
        self.launches: list[Launch] = []
        self.workspace = 0  # The most bytes in use at once.
        self._in_use = 0
        self._stage = "solve"
        self._queue = Queue.MAIN

    def parameter(self, dtype: torch.dtype | None) -> Parameter:
        """Declares the next argument of a call."""
        self.parameters.append(Parameter(len(self.parameters), dtype))
        return self.parameters[-1]

    def reserve(self, dtype: torch.dtype, *shape: int) -> Buffer:
        """Uninitialised room in the workspace."""
        buffer = Buffer(dtype, self._in_use)
        self._in_use += -(-prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
        self.workspace = max(self.workspace, self._in_use)
        return buffer

    @contextmanager
    def scratch(self) -> Iterator[None]:
        """Room reserved inside is given to later stages. So only main launches inside may use it."""
        in_use = self._in_use
        yield
        self._in_use = in_use

    def product_warps(self, warps: int = 4) -> int:
        """For a kernel with products. On sm_100, given 4 or 8 warps, Triton 3.6 fails to compile those of fp64."""
        return 16 if warps >= 4 and self.double and self.hardware.capability // 10 in (10, 11) else warps

    @contextmanager
    def stage(self, name: str, queue: Queue | None = None) -> Iterator[None]:
        """Names the launches inside, for profiles, and gives them their queue: by default, the enclosing one."""
        outer = self._stage, self._queue
        self._stage, self._queue = name, queue or self._queue
        yield
        self._stage, self._queue = outer

    def launch(
        self,
        kernel: Any,
        grid: int | tuple[int, int],
        *arguments: Buffer | Parameter | int,
        **settings: Any,
    ) -> None:
        """Run-time arguments go by position and come first in the kernel's signature; constants go by name."""
        shape = (grid, 1) if isinstance(grid, int) else grid
        self.launches.append(Launch(self._stage, kernel, shape, arguments, settings, self._queue))
