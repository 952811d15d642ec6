"""`tune` and `explain`: plans, by tensor or by shape."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from eigh_autotune.dispatch import select
from eigh_autotune.dispatch.explanation import Explanation
from eigh_autotune.foundation import settings, shapes, torch_internals
from eigh_autotune.interface import api, distributed, dtensor
from eigh_autotune.interface.lists import chunks
from eigh_autotune.plans import pinned
from eigh_autotune.plans.format import Key
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import Solver

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Target = Tensor | tuple[int, ...] | str
Device = torch.device | str | int | None


@torch_internals.untraced
def tune(
    A: Target | list[Target],
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    vectors: bool = True,
    accuracy: Accuracy = "full",
    budget: float | None = None,
    force: bool = False,
    many: bool = False,
    group: "ProcessGroup | None" = None,
) -> Any:
    """Searches for plans now, in any mode, and saves them. Returns a `Plan`, or a list of them for a list.

    Args:
        A: A tensor, whose data is not read; a shape, as (batch, n), "640x512" or a tensor's `shape`; or a list.
        dtype, device: By default the tensor's; for a shape, fp32 on the current GPU, or on the CPU if there is none.
        vectors: False tunes `eigvalsh`.
        accuracy: As for `eigh`.
        budget: Seconds for each search.
        force: Search again even where there is a plan.
        many: Tune the batches into which `eigh_many` would stack the list, and return their plans.
        group: A `torch.distributed` group whose ranks all make this call. One searches, and all use its plans.
    """
    single = not isinstance(A, list | tuple) or (isinstance(A, tuple) and bool(A) and isinstance(A[0], int))
    targets: Any = [A] if single else A

    def list_problems() -> list[Problem]:
        solved = [target for target in targets if not (many and _is_empty(target))]  # The others need no plan.
        problems = [_problem(target, dtype, device, vectors, accuracy) for target in solved]
        return _stacked(problems, group) if many else problems

    if group is None:
        plans = [select.tune(problem, budget, force=force) for problem in list_problems()]
    else:
        plans = distributed.tune_shared(list_problems, budget, force, group)
    return plans[0] if single and not many else plans


@torch_internals.untraced
def explain(
    A: Target,
    *,
    dtype: torch.dtype | None = None,
    device: Device = None,
    vectors: bool = True,
    accuracy: Accuracy = "full",
    solver: str | Solver | None = None,
) -> Explanation:
    """The plan that `eigh(A)` would run, where it came from, its measurements and its runners-up. Never tunes.

    The arguments are those of `tune` and `eigh`. Print the result to read it.
    """
    explanation = select.explain(_problem(A, dtype, device, vectors, accuracy), solver)
    if explanation.source in ("forced", "off"):
        return explanation
    return replace(
        explanation, warnings=tuple(pinned.faults(settings.current().plans, Key.of(explanation.problem).device))
    )


def _problem(target: Any, dtype: torch.dtype | None, device: Device, vectors: bool, accuracy: Accuracy) -> Problem:
    api.check_accuracy(accuracy)
    target = _local(target)
    if isinstance(target, Tensor):
        dtype, device, target = dtype or target.dtype, target.device if device is None else device, target.shape
    dtype = dtype or torch.float32
    if dtype not in api.DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, api.DTYPES))}, not {dtype!r}.")
    shape = _shape(target)
    if shape is None or 0 in shape:
        raise ValueError(
            f"Expected square matrices, not empty, or a shape such as (640, 512) or '640x512', not {target!r}."
        )
    return Problem(_device(device), dtype, *shape, vectors, accuracy)


def _shape(target: Any) -> shapes.Shape | None:
    """The square matrices that a target names, which may be none or of order zero."""
    if isinstance(target, Tensor):
        return shapes.of_tensor(target.shape)
    if isinstance(target, str):
        return shapes.of_text(target)
    if not (isinstance(target, tuple | list) and all(type(size) is int and size >= 0 for size in target)):
        return None
    return shapes.of_tensor(target) if isinstance(target, torch.Size) else shapes.of_sizes(target)


def _is_empty(target: Any) -> bool:
    return 0 in (_shape(_local(target)) or ())


def _local(target: Any) -> Any:
    return target.to_local() if dtensor.holds_whole_matrices(target) else target


def _device(name: Device) -> torch.device:
    """As a tensor on it would name it: a GPU with its index, and the CPU without."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device must be the CPU or one of the {torch.cuda.device_count()} CUDA devices, not {device}."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _stacked(problems: list[Problem], group: "ProcessGroup | None") -> list[Problem]:
    """The batches that `eigh_many` would solve, on any rank of the group."""
    members = [
        chunks.Member.of(index, torch.empty((), dtype=dtype, device=device).expand(batch, n, n))
        for index, (device, dtype, batch, n, *_) in enumerate(problems)
    ]
    shares = [dict(enumerate(members))] if group is None else distributed.share(members, group.size())[1]
    gathered = [chunk for share in shares if share for chunk in chunks.gather(share, problems[0].accuracy)]
    return list(dict.fromkeys(chunk.problem for chunk in gathered))
