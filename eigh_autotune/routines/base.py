"""What a routine declares about its kernels."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule

Shape = tuple[int, ...]


class Operand(NamedTuple):
    """One argument as kernels get it: dense and aligned, with one matrix or line for each member of the batch."""

    shape: Shape  # Without the batch.
    by_columns: bool = False
    shared: bool = False  # The whole batch has the same matrix.
    dtype: torch.dtype = torch.float32


class Work(NamedTuple):
    """A call without its data."""

    batch: int
    operands: tuple[Operand, ...]
    option: Any = 0


class Routine(ABC):
    """Its arguments are batches of matrices and lines, which broadcast, and one option."""

    name: ClassVar[str]
    ranks: ClassVar[tuple[int, ...]]  # Of the arguments, without the batch.

    def takes(self, work: Work) -> bool:
        return True

    @abstractmethod
    def results(self, work: Work) -> list[Operand]: ...

    @abstractmethod
    def schedule(self, work: Work, hardware: "Hardware") -> "Schedule":
        """Its parameters are the arguments, any `integers`, and the results. Every batch must get the same kernels."""

    def integers(self, work: Work) -> tuple[int, ...]:
        return ()

    @abstractmethod
    def trial(self, work: Work, device: torch.device) -> tuple[Work, list[Tensor]]:
        """Work for the same kernels that is quick to judge, with generated arguments on the host."""

    @abstractmethod
    def fault(self, arguments: Sequence[Tensor], results: Sequence[Tensor], option: Hashable) -> str | None:
        """What is wrong with the results of a trial, if anything."""
