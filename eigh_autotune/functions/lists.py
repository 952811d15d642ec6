"""A function of each matrix in a list. Those of one shape are finished as a batch, to save the host's time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals

STACKED_BYTES = 1 << 27  # The most in one batch. Larger matrices keep a device busy one at a time.
FEWEST = 3  # That repay the copies.

# From A, w, Q and the words that name A in an error.
Finish = Callable[[Tensor, Tensor, Tensor, str], Tensor]


def apply_to_list(finish: Finish, tensors: Sequence[Tensor], pairs: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for batch in _batches(tensors) if torch_internals.is_eager(*tensors) else ():
        w, q = torch.stack([pairs[i][0] for i in batch]), torch.stack([pairs[i][1].mT for i in batch]).mT
        is_tracked = torch_internals.is_differentiated(tensors[batch[0]])
        with suppress(torch.linalg.LinAlgError):  # One by one, the error names its tensor.
            finished = finish(torch.stack([tensors[i] for i in batch]) if is_tracked else q, w, q, "")
            results.update(zip(batch, _own_parts(finished), strict=True))
    return [results[i] if i in results else finish(a, *pairs[i], f"tensors[{i}] ") for i, a in enumerate(tensors)]


def _batches(tensors: Sequence[Tensor]) -> list[list[int]]:
    """A tensor that autograd follows does not draw in one that it ignores."""
    alike = defaultdict(list)
    for i, a in enumerate(tensors):
        alike[a.shape, a.dtype, a.device, torch_internals.is_differentiated(a)].append(i)
    batches = []
    for members in alike.values():
        step = max(STACKED_BYTES // max(tensors[members[0]].nbytes, 1), 1)
        batches += [members[start : start + step] for start in range(0, len(members), step)]
    return [batch for batch in batches if len(batch) >= FEWEST]


def _own_parts(batch: Tensor) -> Sequence[Tensor]:
    """Each may be changed in place, as a result of its own."""
    if torch_internals.is_differentiated(batch):
        return [part.clone() for part in batch.unbind()]
    with torch_internals.below_autograd():
        return batch.unbind()
