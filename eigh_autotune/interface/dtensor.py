"""DTensors whose ranks each hold whole matrices: every rank solves its own, with no communication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def holds_whole_matrices(a: Any) -> bool:
    """Whether `a` is a DTensor that is replicated, or sharded along leading dimensions only."""
    module = getattr(torch.distributed, "tensor", None)  # Slow to import, and already imported by whoever has one.
    if module is None or type(a) is not module.DTensor:
        return False
    return all(
        placement.is_replicate() or (placement.is_shard() and placement.dim % a.ndim < a.ndim - 2)
        for placement in a.placements
    )


def like(a: Any, local: Sequence[Tensor | None]) -> Any:
    """Local values, vectors and info as DTensors placed like `a`. Shards may be uneven, so shapes are given."""
    layouts = (
        torch.empty(a.shape[:-1], device="meta"),
        torch.empty(a.shape, device="meta").mT,
        torch.empty(a.shape[:-2], device="meta"),
    )
    return tuple(
        None
        if part is None
        else type(a).from_local(part, a.device_mesh, a.placements, shape=layout.shape, stride=layout.stride())
        for part, layout in zip(local, layouts, strict=True)
    )
