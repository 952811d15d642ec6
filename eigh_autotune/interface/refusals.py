"""Errors that depend on the data, raised alike in eager mode, under `vmap` and from a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals


def require(values: Tensor, holds: Tensor, complaint: str) -> Tensor:
    """`values`, which are outside autograd, if a condition `holds` for each matrix. Otherwise a `LinAlgError`.

    The complaint has "{}" for the first element that fails.
    """
    if values.is_meta:
        return values
    if torch_internals.is_eager(values, holds):
        _check(holds, complaint)
        return values
    return torch.ops.eigh_autotune.require(values, holds, complaint)


def _check(holds: Tensor, complaint: str) -> None:
    if not holds.all():
        element = int(holds.flatten().byte().argmin())
        raise torch.linalg.LinAlgError(complaint.format(f"(Batch element {element})")) from None


@torch_internals.untraced
def _kernel(values: Tensor, holds: Tensor, complaint: str) -> Tensor:
    _check(holds, complaint)
    return values.clone()


def _vmap(_: Any, dims: tuple[int | None, ...], values: Tensor, holds: Tensor, complaint: str) -> Any:
    return _operator(values, holds if dims[1] is None else holds.movedim(dims[1], 0), complaint), dims[0]


_library = torch.library.Library("eigh_autotune", "FRAGMENT")
_library.define(
    "require(Tensor values, Tensor holds, str complaint) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_operator = torch.ops.eigh_autotune.require.default
_library.impl("require", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake(_operator, lambda values, *_: torch.empty_like(values), lib=_library)
torch.library.register_vmap(_operator, _vmap, lib=_library)
