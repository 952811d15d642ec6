"""The matrices that candidates are timed on, and those that they are judged on."""

from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.accuracy import HOST_SIZE, exact_values
from eigh_autotune.families import FAMILIES, HARD, STRUCTURED, generate
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.problem import Problem

# Large matrices get only the first few families, so those that break the most solvers lead.
TELLING = ("dense(12)", "clustered", "dense(0)", "geometric", "rankdef", "ones_spiked", "rank_one", "tiny_and_huge")
PROBED = tuple(dict.fromkeys([*TELLING, *HARD, *FAMILIES]))
# Nothing checks a kernel's results later, so even the largest get these. Together they reach every stage's branches.
FOR_KERNELS = (*TELLING[:3], "scattered", "householder_rank_ten")
PROBED_IN_KERNELS = tuple(dict.fromkeys([*FOR_KERNELS, "ones_two_spikes", *PROBED, *STRUCTURED]))
PROBE_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 22}
PROOF_ELEMENTS = 1 << 18  # A caller is waiting, and may bring many shapes.
FEWEST_PROBES, MOST_PER_FAMILY = 2, 4
ON_HOST = 64  # Up to this n, probes take more launches than arithmetic, so the host is quicker.
SOLVING_THREADS = 5
DISTINCT_ELEMENTS = 1 << 20  # A larger timing input repeats its first matrices.


class Probes(NamedTuple):
    """Kept on the host."""

    matrices: Tensor
    exact: Tensor


def workplace(device: torch.device, n: int) -> torch.device:
    """Where the probes for a device are built, and their results judged."""
    return device if n > ON_HOST else torch.device("cpu")


def probes(device: torch.device, dtype: torch.dtype, n: int, kernels: bool = False, elements: int = 0) -> Probes:
    """Hard and ordinary matrices with their exact eigenvalues: every family at small n, a few at the largest."""
    count = max((elements or PROBE_ELEMENTS[device.type]) // n**2, len(FOR_KERNELS) if kernels else FEWEST_PROBES)
    each = min(max(count // (4 * len(PROBED)), 1), MOST_PER_FAMILY)
    names = (PROBED_IN_KERNELS if kernels else PROBED)[:count]
    families = (generate(family, each, n, dtype=dtype, device=workplace(device, n)) for family in names)
    if n > HOST_SIZE:
        parts = [(matrices.cpu(), exact_values(matrices).cpu()) for matrices in families]
        return Probes(*map(torch.cat, zip(*parts, strict=True)))
    matrices = torch.cat(list(families)).cpu()
    # LAPACK takes one matrix at a time. Threads that each have a team of their own would get in each other's way.
    threads = SOLVING_THREADS if torch.get_num_threads() == 1 and n > 16 else 1
    return Probes(matrices, torch.cat(in_threads(_exact_values, matrices.chunk(threads), threads)))


def _exact_values(matrices: Tensor) -> Tensor:
    torch.get_num_threads()  # Gives a new thread the caller's count.
    return exact_values(matrices)


def dense(problem: Problem) -> Tensor:
    """Gaussian matrices: nothing deflates and nothing converges early."""
    distinct = min(problem.batch, max(DISTINCT_ELEMENTS // problem.n**2, 1))
    matrices = generate("dense(0)", distinct, problem.n, dtype=problem.dtype, device=problem.device)
    return matrices[torch.arange(problem.batch, device=problem.device) % distinct]


def diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).diag_embed()
