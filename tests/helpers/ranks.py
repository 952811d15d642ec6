"""One rank of a gloo group on this machine. Runs every scenario and saves what each returned or raised.

Usage: python ranks.py RANK FOLDER
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from eigh_autotune import eigh, eigh_ex, eigh_many, eigvalsh, explain, tune
from eigh_autotune.dispatch import select

RANKS = 3


def matrices(*shape, dtype=torch.float32):
    a = torch.randn(*shape, shape[-1], dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))
    return a + a.mH


def layers():
    shapes = [(40,), (7,), (2, 2, 12), (40,), (1,), (0,), (40,), (12,)]
    return [*(matrices(*shape) for shape in shapes), matrices(2, 6, dtype=torch.complex128)]


def smooth_loss(results):
    return sum((values.unsqueeze(-2) * vectors.abs().pow(4)).sum() for values, vectors in results)


def shared_list(rank):
    solved, executor = [], select.executor
    select.executor = lambda problem, *args: solved.append((problem.batch, problem.n)) or executor(problem, *args)
    try:
        return [tuple(result) for result in eigh_many(layers(), group=dist.group.WORLD, chunk_bytes=1000)], solved
    finally:
        select.executor = executor


def gradients(rank):
    tensors = [matrices(4, 5, dtype=torch.float64).requires_grad_(), matrices(3, dtype=torch.float64).requires_grad_()]
    shared = torch.autograd.grad(smooth_loss(eigh_many(tensors, group=dist.group.WORLD)), tensors)
    return shared, torch.autograd.grad(smooth_loss(map(torch.linalg.eigh, tensors)), tensors)


def not_finite(rank):
    tensors = layers()
    if rank == 1:  # The rank that solves this matrix.
        tensors[3][2, 1] = torch.nan
    eigh_many(tensors, group=dist.group.WORLD)


def not_finite_elsewhere(rank):
    tensors = layers()
    if rank == 2:  # A rank that only receives this matrix's results.
        tensors[3][2, 1] = torch.nan
    eigh_many(tensors, group=dist.group.WORLD)


def different_lists(rank):
    eigh_many(layers()[: 2 + rank], group=dist.group.WORLD)


def bad_entry(rank):
    eigh_many([matrices(3), None if rank == 2 else matrices(3)], group=dist.group.WORLD)


def bad_option(rank):
    eigh_many([matrices(3)], accuracy="best" if rank == 1 else "full", group=dist.group.WORLD)


def subgroup(rank):
    return tuple(eigh_many([matrices(9)], group=dist.new_group([1, 2]))[0])


def plain_call(rank):
    """Ranks that make different numbers of calls would hang or mismatch if a call communicated."""
    for _ in range(rank + 1):
        result = eigh(matrices(6, 20))
    return tuple(result), explain((6, 20)).would_tune


def dtensor(rank):
    mesh, outcomes = init_device_mesh("cpu", (RANKS,)), []
    # Five matrices shard unevenly, and two leave a rank with none.
    for batch, placement in [(5, Shard(0)), (2, Shard(0)), (2, Replicate())]:
        a = distribute_tensor(matrices(batch, 6, dtype=torch.float64), mesh, [placement]).requires_grad_()
        before = dist.group.WORLD._get_sequence_number_for_group()
        values, vectors = eigh(a)
        parts = values, vectors, eigvalsh(a), eigh_ex(a).info
        (gradient,) = torch.autograd.grad(values.to_local().square().sum(), a)
        silent = dist.group.WORLD._get_sequence_number_for_group() == before
        placed = all(part.placements == a.placements for part in parts)
        outcomes.append((silent, placed, [part.full_tensor().detach() for part in (a, *parts, gradient)]))
    return outcomes


def tuned_together(rank):
    searched, search = [], select.tune
    select.tune = lambda problem, *args, **kwargs: searched.append(problem.n) or search(problem, *args, **kwargs)
    plans = tune([(6, 20), "4x3"], device="cpu", budget=0.3, group=dist.group.WORLD)
    in_use = explain(matrices(6, 20)).plan == plans[0]
    return searched, [plan.model_dump_json() for plan in plans], in_use, tuple(eigh(matrices(6, 20)))


def tuned_apart(rank):
    tune((6, 20 + rank), device="cpu", group=dist.group.WORLD)


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["EIGH_AUTOTUNE_CACHE"] = str(folder / f"cache{rank}")  # As on separate hosts.
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    outcomes = {}
    failing = not_finite, not_finite_elsewhere, different_lists, bad_entry, bad_option, tuned_apart
    for scenario in (*failing, shared_list, gradients, subgroup, plain_call, dtensor, tuned_together):
        try:
            outcomes[scenario.__name__] = scenario(rank)
        except Exception as error:
            outcomes[scenario.__name__] = f"{type(error).__name__}: {error}"
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
