"""Cuts a list of matrices into batches."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from eigh_autotune.dispatch import select
from eigh_autotune.interface.lists import padding
from eigh_autotune.problem import Accuracy, Info, Problem, Solution

CHUNK_BYTES = 2**30
SMALL_BYTES = 2**24  # A batch up to this size leaves much of a GPU idle.
FEW = 256  # So many matrices of up to a tile all run at once, and take as long as the widest.
PADDED_BYTES = 2**27  # The most in a padded batch, whose indices take twice as much again.

Pair = tuple[Tensor, Tensor]


class Member(NamedTuple):
    """Matrices of shape (..., n, n), with the index in the caller's list that errors name."""

    origin: int
    a: Tensor
    batch: int
    n: int

    @classmethod
    def of(cls, origin: int, a: Tensor) -> "Member":
        n = int(a.shape[-1])
        return cls(origin, a, a.numel() // (n * n), n)


Members = dict[int, Member]  # By their position in a list.


class Chunk(NamedTuple):
    """Members that are solved as one batch. If they differ in size, `orders` has that of each matrix."""

    members: Members
    problem: Problem
    orders: tuple[int, ...] = ()

    def stack(self) -> Tensor:
        n = self.problem.n
        parts = [member.a.reshape(-1, n, n) for member in self.members.values()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def solved(self, solve: Callable[[Tensor], Solution]) -> Solution:
        """What `solve` makes of the batch. A padded one gives its vectors end to end, and fails on overflow."""
        if not self.orders:
            return solve(self.stack())
        device, _, batch, n, *_ = self.problem
        places = padding.places(self.orders, n, device)
        values, vectors, info = solve(padding.stack([member.a for member in self.members.values()], batch, n, places))
        assert vectors is not None
        return Solution(
            values, padding.unpadded(vectors, places), info.masked_fill_(padding.is_displaced(values), Info.FAILED)
        )

    def split(self, values: Tensor, vectors: Tensor) -> dict[int, Pair]:
        """Each member's results, as views in its own shape."""
        if self.orders:
            return self._split_padded(values, vectors)
        results, start = {}, 0
        for position, member in self.members.items():
            shape, stop = member.a.shape, start + member.batch
            if len(shape) == 2:
                results[position] = values[start], vectors[start]
            else:
                results[position] = values[start:stop].view(shape[:-1]), vectors[start:stop].view(shape)
            start = stop
        return results

    def _split_padded(self, values: Tensor, entries: Tensor) -> dict[int, Pair]:
        results, row, start, order = {}, 0, 0, self.problem.n
        for position, (_, a, batch, n) in self.members.items():
            if a.dim() == 2:
                results[position] = (
                    values.as_strided((n,), (1,), row * order),
                    entries.as_strided((n, n), (1, n), start),
                )
            else:
                own = values[row : row + batch, :n].contiguous().view(a.shape[:-1])
                results[position] = own, entries[start : start + batch * n * n].view(a.shape).mT
            row, start = row + batch, start + batch * n * n
        return results


def gather(
    members: Members,
    accuracy: Accuracy,
    chunk_bytes: int = CHUNK_BYTES,
    may_pad: Callable[[Problem], bool] | None = select.has_kernel,
) -> list[Chunk]:
    """Groups by device, dtype and n, and cuts each group into chunks of about equal size. A member is never cut.

    Small groups of nearby sizes are joined where `may_pad` allows. That is at full accuracy, since the fast tier
    measures its errors against a norm that would include the padding.
    """
    groups: dict[tuple[torch.device, torch.dtype, int], Members] = {}
    for position, member in members.items():
        groups.setdefault((member.a.device, member.a.dtype, member.n), {})[position] = member
    kindred: dict[tuple[torch.device, torch.dtype, int, bool], dict[int, Members]] = {}
    narrow = sum([_count(group) for (_, _, n), group in groups.items() if padding.SMALLEST <= n <= padding.TILE])
    for (device, dtype, n), group in groups.items():
        width = padding.kinship(n if narrow > FEW else max(n, padding.TILE))
        joins = may_pad is not None and n >= padding.SMALLEST
        joins = joins and _count(group) * width * width * dtype.itemsize <= min(SMALL_BYTES, chunk_bytes)
        kindred.setdefault((device, dtype, width if joins else n, joins), {})[n] = group
    chunks = []
    for (device, dtype, *_), by_size in kindred.items():
        widest = Problem(device, dtype, 1, padding.round_up(max(by_size)))
        if len(by_size) > 1 and may_pad and may_pad(widest):
            joined = {position: member for group in by_size.values() for position, member in group.items()}
            for chunk in _cut(joined, widest, min(chunk_bytes, PADDED_BYTES)):
                orders = tuple([n for _, _, batch, n in chunk.members.values() for _ in range(batch)])
                chunks.append(chunk._replace(orders=orders))
        else:
            for n, group in by_size.items():
                chunks += _cut(group, Problem(device, dtype, 1, n, True, accuracy), chunk_bytes)
    return chunks


def _count(group: Members) -> int:
    return sum([member.batch for member in group.values()])


def _cut(group: Members, one: Problem, chunk_bytes: int) -> list[Chunk]:
    device, dtype, _, n, _, accuracy = one
    total, most = _count(group), max(1, chunk_bytes // (n * n * dtype.itemsize))
    even = -(-total // -(-total // most))
    chunks, batch = [], 0
    taken: Members = {}
    for position, member in group.items():
        if taken and (batch >= even or batch + member.batch > most):
            chunks.append(Chunk(taken, Problem(device, dtype, batch, n, True, accuracy)))
            taken, batch = {}, 0
        taken[position] = member
        batch += member.batch
    return [*chunks, Chunk(taken, Problem(device, dtype, batch, n, True, accuracy))]


class _Outline(NamedTuple):
    """What `gather` reads of a tensor."""

    device: torch.device
    dtype: torch.dtype


def outlines(problems: list[Problem]) -> list[Member]:
    """Members with no data, on devices that need not be attached: to learn the batches of a list ahead of time."""
    return [
        Member(index, cast(Tensor, _Outline(each.device, each.dtype)), each.batch, each.n)
        for index, each in enumerate(problems)
    ]
