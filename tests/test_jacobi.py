"""What is particular to `jacobi` and `jacobi_cpu`: huge batches, packings, and the cap on sweeps."""

import pytest
import torch

from eigh_autotune.accuracy import exact_values, gate, measure
from eigh_autotune.execution import Executor
from eigh_autotune.families import generate
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers.jacobi import Jacobi
from eigh_autotune.solvers.jacobi_cpu import JacobiCPU

FAMILIES = ["dense(0)", "dense(12)", "double_value", "single_value", "rank_one", "clustered", "tiny_and_huge"]


def case(solver, n, dtype=torch.float32):
    on_gpu = isinstance(solver, Jacobi)
    label = f"{solver.packing}{solver.warps}" if on_gpu else "cpu"
    marks = [pytest.mark.gpu] if on_gpu else []
    return pytest.param((solver, n, dtype, "cuda:0" if on_gpu else "cpu"), marks=marks, id=f"{label}-{n}-{dtype}")


@pytest.fixture(
    params=[
        case(JacobiCPU(chunk=500), 3),
        case(JacobiCPU(), 4, torch.float64),
        case(JacobiCPU(), 8),
        case(Jacobi(packing="thread", warps=2), 3),
        case(Jacobi(packing="thread", warps=1), 4, torch.float64),
        case(Jacobi(packing="thread", warps=2), 8),
        case(Jacobi(packing="warp", warps=4), 7),
        case(Jacobi(packing="warp", warps=1), 16),
        case(Jacobi(packing="warp", warps=1), 32, torch.float64),
        case(Jacobi(packing="block", warps=4), 31),
    ]
)
def solver_and_batch(request):
    """Families interleaved, so that neighbours need different numbers of sweeps; the last program is not full."""
    solver, n, dtype, device = request.param
    batches = [generate(family, 1 + 2400 // n, n, dtype=dtype) for family in FAMILIES]
    return solver, torch.stack(batches, 1).flatten(0, 1).to(device)


def executor(solver, a):
    return Executor(solver, Problem(a.device, a.dtype, len(a), a.shape[-1]))


def bits(x):
    return x.contiguous().view(torch.uint8)


def test_many_matrices_meet_the_gate_unaided(solver_and_batch):
    solver, a = solver_and_batch
    values, vectors, info = executor(solver, a).launch(a)
    assert not info.any()
    assert measure(a, values, vectors, exact_values(a)).excess(gate(a.shape[-1], "full")) is None


def test_bits_do_not_depend_on_the_neighbours(solver_and_batch):
    solver, a = solver_and_batch
    together = executor(solver, a)(a)
    for family in range(len(FAMILIES)):
        part = slice(family, None, len(FAMILIES))
        for apart, whole in zip(executor(solver, a[part])(a[part]), together, strict=True):
            assert torch.equal(bits(apart), bits(whole[part]))


def test_matrices_that_hit_the_cap_are_marked_and_solved_again(solver_and_batch):
    solver, batch = solver_and_batch
    n = batch.shape[-1]
    a = generate("dense(0)", 6, n, dtype=batch.dtype).to(batch.device)
    a[::2] = a[::2].diagonal(dim1=1, dim2=2).diag_embed()
    capped = executor(solver.model_copy(update={"sweeps": 1}), a)
    assert capped.launch(a).info.tolist() == [Info.SOLVED, Info.FAILED] * 3
    assert measure(a, *capped(a)).excess(gate(n, "full")) is None
    assert capped.fallbacks == 3
