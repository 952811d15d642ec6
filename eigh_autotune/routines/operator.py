"""Routines with one result and a form in torch, which is their definition, their judge and their fallback.

A call in single precision that something traces or differentiates goes through `torch.ops.eigh_autotune.routine`. That
keeps its kernels, and keeps a compiler from lowering its precision.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigh_autotune.accuracy import widen
from eigh_autotune.algebra.products import Multiply, is_lowered
from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.torch_internals import (
    OWN_TENSORS,
    is_differentiated,
    is_subclass_like,
    is_watched,
    untraced,
)
from eigh_autotune.routines import launching
from eigh_autotune.routines.base import Operand, Routine, Shape, Work

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule

SINGLE = (torch.float32, torch.complex64)
LARGEST_TRIAL = 384  # Larger sizes reach no more of any kernel's code.
TRIAL_ENTRIES, TRIAL_BATCH = 1 << 17, 70
LIMIT = 32  # On a trial's errors, in eps times the result's largest entry. A single TF32 product is at about 2000.

_BY_NAME: dict[str, "Operation"] = {}


class Operation(Routine):
    """The option is an integer, and the result has the first argument's dtype."""

    def __init__(self) -> None:
        _BY_NAME[self.name] = self

    def __call__(self, *tensors: Tensor, option: int = 0) -> Tensor:
        if tensors[0].dtype not in SINGLE:
            return self.in_torch(_times, option, *tensors)
        is_traced, is_followed = is_watched(), False
        for each in tensors:
            # Those of `is_grads_batched` look plain, and take no operator with a list.
            if type(each) not in OWN_TENSORS or (not is_traced and is_subclass_like(each)):
                return self.on_library(option, *tensors)
            is_followed = is_followed or (not is_traced and is_differentiated(each))
        if is_traced:
            return torch.ops.eigh_autotune.routine(self.name, list(tensors), option)
        return self.differentiable(option, *tensors) if is_followed else self.compute(option, *tensors)

    @abstractmethod
    def in_torch(self, times: Multiply, option: int, *tensors: Tensor) -> Tensor:
        """With `times` for its products."""

    def differentiable(self, option: int, *tensors: Tensor) -> Tensor:
        return self.in_torch(_BY_NAME["product"], option, *tensors)

    def compute(self, option: int, *tensors: Tensor) -> Tensor:
        """For plain tensors, outside autograd."""
        if launching.has_kernels(tensors[0]):
            if tensors[0].dtype is torch.complex64:
                return self.in_complex(option, *tensors)
            if results := launching.launch(self, tensors, option):
                return results[0]
        return self.on_library(option, *tensors)

    def in_complex(self, option: int, *tensors: Tensor) -> Tensor:
        """Only the products have kernels."""
        return self.in_torch(partial(_BY_NAME["product"].compute, 0), option, *tensors)

    def on_library(self, option: int, *tensors: Tensor) -> Tensor:
        """With torch's own products: in double precision if a global flag would lower them."""
        with torch_internals.without_autocast():
            if is_lowered(tensors[0]):
                return self.in_torch(_times, option, *map(widen, tensors)).to(tensors[0].dtype)
            return self.in_torch(_times, option, *tensors)

    def shape(self, *shapes: Shape) -> Shape:
        """Of the result, from those of the arguments. None of them includes the batch."""
        return shapes[0]

    def takes(self, work: Work) -> bool:
        return all(each.dtype == torch.float32 for each in work.operands if len(each.shape) == 2)

    def results(self, work: Work) -> list[Operand]:
        return [Operand(self.shape(*[operand.shape for operand in work.operands]))]

    def schedule(self, work: Work, hardware: "Hardware") -> "Schedule":
        from eigh_autotune.kernels.dense.tiles import Matrices
        from eigh_autotune.kernels.runtime.schedule import Schedule

        schedule = Schedule(torch.float32, hardware)
        arrays = [
            Matrices.declare(schedule, *each) if len(each.shape) == 2 else schedule.parameter(each.dtype)
            for each in (*work.operands, *self.results(work))
        ]
        self.add_launches(schedule, work, *arrays)
        return schedule

    @abstractmethod
    def add_launches(self, schedule: "Schedule", work: Work, *arrays: Any) -> None:
        """`arrays` are the arguments and then the result."""

    def trial(self, work: Work, device: torch.device) -> tuple[Work, list[Tensor]]:
        def shrunk(size: int) -> int:
            return min(size, LARGEST_TRIAL - -size % 128)

        operands = tuple(each._replace(shape=tuple(map(shrunk, each.shape))) for each in work.operands)
        batch = min(max(TRIAL_ENTRIES // max(operands[0].shape) ** 2, 2), TRIAL_BATCH)
        generator = torch.Generator("cpu").manual_seed(0)
        noise = [
            torch.randn(1 if each.shared else batch, *each.shape, dtype=each.dtype, device="cpu", generator=generator)
            for each in operands
        ]
        return Work(batch, operands, work.option), list(self.admissible(work.option, *noise))

    def admissible(self, option: int, *noise: Tensor) -> Sequence[Tensor]:
        """Arguments that are well conditioned, from Gaussian ones."""
        return noise

    def fault(self, arguments: Sequence[Tensor], results: Sequence[Tensor], option: Any) -> str | None:
        exact = self.in_torch(torch.matmul, option, *map(widen, arguments))
        error = float((results[0] - exact).abs().max() / exact.abs().max()) / torch.finfo(torch.float32).eps
        return None if error <= LIMIT else f"{self.name}: error {error:.3g} exceeds {LIMIT}"


def like_vectors(noise: Tensor) -> Tensor:
    """Columns of unit length, since kernels rely on the range of eigenvectors."""
    return noise / noise.norm(dim=-2, keepdim=True)


def _times(a: Tensor, b: Tensor) -> Tensor:
    """For small batches, `matmul` spends half its time on its way to `bmm`."""
    return a.bmm(b) if a.dim() == b.dim() == 3 and a.shape[0] == b.shape[0] else a.matmul(b)


def _allocate(name: str, tensors: list[Tensor], option: int) -> Tensor:
    ranked = list(zip(tensors, _BY_NAME[name].ranks, strict=True))
    batch = torch.broadcast_shapes(*[tensor.shape[:-rank] for tensor, rank in ranked])
    return tensors[0].new_empty((*batch, *_BY_NAME[name].shape(*[tensor.shape[-rank:] for tensor, rank in ranked])))


@untraced
def _kernel(name: str, tensors: list[Tensor], option: int) -> Tensor:
    with torch_internals.resolving_lazy_views():
        return _BY_NAME[name].compute(option, *[each.detach() for each in tensors]).resolve_conj().contiguous()


@untraced
def _autograd(name: str, tensors: list[Tensor], option: int) -> Tensor:
    if any(map(torch_internals.is_differentiated_in_operator, tensors)):
        return _BY_NAME[name].differentiable(option, *tensors)
    return outside_autograd(name, tensors, option)


def outside_autograd(name: str, tensors: list[Tensor], option: int) -> Tensor:
    with torch_internals.below_autograd():
        return _operator(name, tensors, option)


def _vmap(_: Any, dims: tuple[Any, ...], name: str, tensors: list[Tensor], option: int) -> tuple[Tensor, int]:
    """The mapped dimension goes in front of all that broadcast."""
    ranks = _BY_NAME[name].ranks
    mapped = [each[None] if dim is None else each.movedim(dim, 0) for each, dim in zip(tensors, dims[1], strict=True)]
    missing = [rank - each.dim() for each, rank in zip(mapped, ranks, strict=True)]
    aligned = [each[:, *[None] * (count - min(missing))] for each, count in zip(mapped, missing, strict=True)]
    return _operator(name, aligned, option), 0


_library = torch.library.Library("eigh_autotune", "FRAGMENT")
_library.define(
    "routine(str name, Tensor[] tensors, int option) -> Tensor",
    # A first call proves its kernels, which must not allocate from a graph's pool.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_operator = torch.ops.eigh_autotune.routine.default
_library.impl("routine", _kernel, "CompositeExplicitAutograd")
_library.impl("routine", _autograd, "Autograd")
torch.library.register_fake(_operator, _allocate, lib=_library)
torch.library.register_vmap(_operator, _vmap, lib=_library)
