"""Work shared among the ranks of a `torch.distributed` group. Nothing else in the package communicates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist

from eigh_autotune.dispatch import select
from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.interface import api, gradients
from eigh_autotune.interface.lists import chunks, local
from eigh_autotune.interface.lists.chunks import Member, Pair
from eigh_autotune.interface.lists.local import Entry, Request
from eigh_autotune.plans.format import Key, Plan
from eigh_autotune.problem import Problem

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

T = TypeVar("T")


def _rank(group: "ProcessGroup") -> int:
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("This process is not a member of the group.")
    return rank


def gather_outcomes(work: Callable[[], T], group: "ProcessGroup") -> list[T]:
    """What `work` returned on each rank. If it raised on any rank it raises on all, so that none is left waiting."""
    value, failure = None, None
    try:
        value = work()
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(outcomes, (value, failure and (_portable_type(failure), str(failure))), group=group)
    if failure is not None:
        pass_on(failure)
    for rank, (_, report) in enumerate(outcomes):
        if report is not None:
            kind, message = report
            raise _ERRORS[kind](f"{message} (on rank {rank} of the group)") from failure
    return [value for value, _ in outcomes]


def require_equal(descriptions: list[Any], what: str) -> None:
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ValueError(f"Every rank must pass the same {what}, but ranks 0 and {rank} of the group differ.")


# The errors that callers tell apart, most specific first.
_ERRORS = (torch.linalg.LinAlgError, torch.OutOfMemoryError, NotImplementedError, TypeError, ValueError, RuntimeError)


def _portable_type(error: Exception) -> int:
    return next((i for i, kind in enumerate(_ERRORS) if isinstance(error, kind)), -1)


def tune_shared(
    list_problems: Callable[[], list[Problem]], budget: float | None, force: bool, group: "ProcessGroup"
) -> list[Plan]:
    """The first rank with each kind of device searches, and every rank with that kind installs its plan."""
    rank = _rank(group)
    problems: list[Problem] = []

    def describe() -> list[Key]:
        problems.extend(list_problems())
        return [Key.of(problem) for problem in problems]

    keys = gather_outcomes(describe, group)
    require_equal(gather_outcomes(lambda: [problem[1:] for problem in problems], group), "shapes, dtypes and options")
    plans = []
    for problem, keys_by_rank in zip(problems, zip(*keys, strict=True), strict=True):
        searcher = keys_by_rank.index(keys_by_rank[rank])
        search = partial(select.tune, problem, budget, force=force) if searcher == rank else lambda: None
        plan = gather_outcomes(search, group)[searcher]
        assert plan is not None
        select.adopt(problem, plan)
        plans.append(plan)
    return plans


@torch_internals.untraced
def solve_shared(entries: Sequence[Entry], request: Request, group: "ProcessGroup") -> list[Pair]:
    """Each rank solves its share of the list and broadcasts the results, a chunk at a time."""
    rank, ranks = _rank(group), dist.get_world_size(group)
    pieces, shares = share([Member.of(origin, a) for origin, a in entries if api.is_ours(a)], ranks)
    unshared = [(origin, a) for origin, a in entries if not api.is_ours(a)]
    solved: dict[int, Pair] = {}
    alone: dict[int, Pair] = {}

    def solve_own_share() -> Any:
        alone.update(zip((origin for origin, _ in unshared), local.solve(unshared, request), strict=True))
        own = [(piece.origin, piece.a) for piece in shares[rank].values()]
        solved.update(zip(shares[rank], local.solve(own, request), strict=True))
        # A rank whose own copy is broken must hear of it, as it would alone, whichever rank solves that matrix.
        local.require_finite((piece for i, piece in enumerate(pieces) if i not in shares[rank]), request)
        return _describe(entries, request)

    require_equal(gather_outcomes(solve_own_share, group), "shapes, dtypes, kinds of device and options")
    for owner, owned in enumerate(shares):
        for chunk in chunks.gather(owned, request.accuracy, request.chunk_bytes, None):
            own = [solved[position] for position in chunk.members] if owner == rank else None
            solved.update(chunk.split(*_broadcast(chunk, own, owner, group)))

    parts: dict[int, list[Pair]] = {}
    for position, piece in enumerate(pieces):
        parts.setdefault(piece.origin, []).append(solved.pop(position))
    return [alone.get(origin) or _join(parts.pop(origin), a) for origin, a in entries]


def share(members: Sequence[Member], ranks: int) -> tuple[list[Member], list[dict[int, Member]]]:
    """The members in pieces, and each rank's pieces by their position. Shapes alone decide, so all ranks agree.

    The dearest piece goes first, each to the rank with the least work so far.
    """
    pieces = [piece for member in members for piece in _cut(member, ranks)]
    costs = [_expected_cost(piece) for piece in pieces]
    shares: list[dict[int, Member]] = [{} for _ in range(ranks)]
    loads = [0] * ranks
    for position in sorted(range(len(pieces)), key=lambda position: -costs[position]):
        rank = loads.index(min(loads))
        shares[rank][position] = pieces[position]
        loads[rank] += costs[position]
    return pieces, shares


def _expected_cost(piece: Member) -> int:
    """Arithmetic grows as n^3, but the n^2 terms weigh as much until n is in the hundreds."""
    n = piece.n
    return piece.batch * n * n * (n + 256) * piece.a.dtype.itemsize


def _cut(member: Member, ranks: int) -> list[Member]:
    """A batch in one piece per rank, so that a list of one large batch is shared too."""
    a = member.a.detach()
    flat = a.reshape(member.batch, *a.shape[-2:])
    return [Member.of(member.origin, piece) for piece in flat.tensor_split(min(ranks, member.batch))]


def _join(parts: list[Pair], a: torch.Tensor) -> Pair:
    values, vectors = parts[0]
    if len(parts) > 1:
        values, vectors = torch.cat([values for values, _ in parts]), torch.cat([vectors.mT for _, vectors in parts]).mT
    pair = local.set_apart((values.view(a.shape[:-1]), vectors.view(a.shape)))
    return gradients.attach(a, *pair) if torch_internals.is_differentiated(a) else pair


def _describe(entries: Sequence[Entry], request: Request) -> Any:
    """All that decides the broadcasts. Ranks have different GPUs, so devices are numbered in order of appearance."""
    devices = list(dict.fromkeys(a.device for _, a in entries))
    tensors = [
        (tuple(a.shape), str(a.dtype), a.device.type, devices.index(a.device), api.is_ours(a)) for _, a in entries
    ]
    return tensors, request.upper, request.accuracy, request.chunk_bytes


def _broadcast(chunk: chunks.Chunk, own: list[Pair] | None, owner: int, group: "ProcessGroup") -> Pair:
    device, dtype, batch, n, *_ = chunk.problem
    if own is None:
        values = torch.empty(batch, n, dtype=dtype.to_real(), device=device)
        columns = torch.empty(batch, n, n, dtype=dtype, device=device)
    else:
        values, columns = torch.cat([values for values, _ in own]), torch.cat([vectors.mT for _, vectors in own])
    dist.broadcast(values, group=group, group_src=owner)
    dist.broadcast(torch.view_as_real(columns) if columns.is_complex() else columns, group=group, group_src=owner)
    return values, columns.mT
