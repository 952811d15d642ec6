"""A function of each matrix in a list. Those of one shape go as one batch, to save the host's time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals
from eigh_autotune.interface import api

STACKED_BYTES = 1 << 27  # The most in one batch. Larger matrices keep a device busy one at a time.
FEWEST = 3  # That repay the copies.

# A function of each tensor in a list, which names by its place one that it refuses.
OnEach = Callable[[Sequence[Tensor]], list[Tensor]]


def in_batches(on_each: OnEach, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same as `on_each(tensors)`."""
    batches = _batches(tensors) if torch_internals.is_eager(*tensors) else []
    if batches:
        alone = sorted(set(range(len(tensors))).difference(*batches))
        with suppress(torch.linalg.LinAlgError):  # One by one, the error names the caller's tensor.
            done = on_each(
                [*[torch.stack([tensors[i] for i in batch]) for batch in batches], *[tensors[i] for i in alone]]
            )
            results = dict(zip(alone, done[len(batches) :], strict=True))
            for batch, stacked in zip(batches, done, strict=False):
                results.update(zip(batch, _own_parts(stacked), strict=True))
            return [results[i] for i in range(len(tensors))]
    return on_each(tensors)


def _batches(tensors: Sequence[Tensor]) -> list[list[int]]:
    """There are none if some tensor is for torch to answer or refuse."""
    alike = defaultdict(list)
    for i, a in enumerate(tensors):
        if a.is_nested:
            return []
        alike[a.shape, a.dtype, a.device, a.layout, torch_internals.is_differentiated(a)].append(i)
    batches = []
    for members in alike.values():
        if not api.is_ours(tensors[members[0]]):
            return []
        step = max(STACKED_BYTES // tensors[members[0]].nbytes, 1)
        batches += [members[start : start + step] for start in range(0, len(members), step)]
    return [batch for batch in batches if len(batch) >= FEWEST]


def _own_parts(batch: Tensor) -> Sequence[Tensor]:
    """Each may be changed in place, as a result of its own."""
    if torch_internals.is_differentiated(batch):
        return [part.clone() for part in batch.unbind()]
    with torch_internals.below_autograd():
        return batch.unbind()
