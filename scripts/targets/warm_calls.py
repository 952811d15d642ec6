"""Sections that time warm calls."""

from functools import partial
from itertools import product
from typing import Any

import torch
from targets.shared import Options, Rows, in_turns, matrices, shape, shrunk

from eigh_autotune import CusolverSyev, eigh, eigvalsh, explain, patch
from eigh_autotune.dispatch import select
from eigh_autotune.execution.executor import Executor
from eigh_autotune.families import generate


def diagonal(options: Options) -> Rows:
    """An exactly diagonal matrix through `eigh`, and what the shortcut costs dense input."""
    a = matrices(options, 1, 4096).diagonal(0, 1, 2).diag_embed()
    used = explain(a)
    (seconds,) = in_turns([partial(eigh, a)], a.device)
    yield {"diagonal": shape(a), "ms": 1e3 * seconds, "shortcut": used.diagonal_shortcut, "source": used.source}
    a = matrices(options, 640, 512, "dense(2)")
    used = explain(a)
    calls = [partial(Executor(used.solver, used.problem, shortcut), a) for shortcut in (False, True)]
    plain, looking = in_turns(calls, a.device, 0.5)
    yield {
        "dense": shape(a),
        "ms": 1e3 * plain,
        "with_shortcut_ms": 1e3 * looking,
        "cost_%": 100 * (looking / plain - 1),
    }


def dispatch_cost(options: Options) -> Rows:
    """What `eigh` adds to its executor, with a warm plan."""
    batch = matrices(options, 20, 32)
    for public, inner in (batch, batch), (batch[0], batch[:1]):
        executor = select.executor(explain(inner).problem)
        whole, bare = in_turns([partial(eigh, public), partial(executor, inner)], batch.device, 0.3)
        times = {"eigh_us": 1e6 * whole, "executor_us": 1e6 * bare, "added_us": 1e6 * (whole - bare)}
        yield {"input": f"{public.ndim}-D", "shape": shape(inner), "solver": executor.solver.name, **times}


def edges(options: Options) -> Rows:
    """One row past a tile's edge against the size below."""
    for n, large in (128, 1024), (256, 256), (512, 128), (1024, 60):
        for batch in 4, large:
            below, past = matrices(options, batch, n), matrices(options, batch, n + 1)
            low, high = in_turns([partial(eigh, below), partial(eigh, past)], past.device, 0.05)
            yield {"shape": shape(past), "ms": 1e3 * high, "below_ms": 1e3 * low, "ratio": high / low}


def scaling(options: Options) -> Rows:
    """Ten times the batch: the time, and the memory beyond input and outputs."""
    for batch, n in (100_000, 3), (2048, 32), (512, 128), (256, 512), (16, 1024):
        one = matrices(options, batch, n)
        ten = one.repeat(10, 1, 1)
        low, high = in_turns([partial(eigh, one), partial(eigh, ten)], one.device, 0.05)
        row = {"shape": shape(one), "ms": 1e3 * low, "tenfold_ms": 1e3 * high, "ratio": high / low}
        if one.is_cuda:
            row |= {"workspace_MiB": workspace(one) >> 20, "tenfold_MiB": workspace(ten) >> 20}
        yield row


def workspace(a: torch.Tensor) -> int:
    torch.cuda.reset_peak_memory_stats(a.device)
    _results = eigh(a)
    return torch.cuda.max_memory_allocated(a.device) - torch.cuda.memory_allocated(a.device)


def library(options: Options) -> Rows:
    """What conditioning and the result check add to cuSOLVER's routine."""
    for dtype, (batch, n) in product((torch.float32, torch.complex64), [(4096, 32), (64, 128)]):
        a = generate("dense(0)", *shrunk(options, batch, n), dtype=dtype, device=options.device)
        calls = [partial(CusolverSyev().bare(explain(a).problem), a), partial(eigh, a, solver="cusolver_syev")]
        bare, whole = in_turns(calls, a.device, 0.3)
        yield {"shape": shape(a), "dtype": str(dtype), "bare_ms": 1e3 * bare, "added_ms": 1e3 * (whole - bare)}


def beside_lapack(options: Options) -> Rows:
    """A warm call on the CPU against torch's own."""
    cpu = torch.device("cpu")
    singles = [(1, n) for n in (3, 16, 26, 32, 48, 64, 80, 128, 512)]
    for batch, n in [*singles, (3, 26), (100, 3), (20, 32), (4096, 3), (4096, 8), (500, 32)]:
        a = generate("dense(0)", *shrunk(options, batch, n))
        row: dict[str, Any] = {"shape": shape(a)}
        for theirs, ours in (torch.linalg.eigh, eigh), (torch.linalg.eigvalsh, eigvalsh):
            plain, whole = in_turns([partial(theirs, a), partial(ours, a)], cpu)
            figures = {"torch_us": 1e6 * plain, "added_us": 1e6 * (whole - plain), "speed": plain / whole}
            row |= {f"{ours.__name__}_{name}": figure for name, figure in figures.items()}
        yield row


def backward(options: Options) -> Rows:
    """The backward pass of `eigh` alone, against that of torch's."""
    large = [(30_000, 3), (4096, 32), (1024, 128), (48, 512), (1, 2048)] if options.device.type == "cuda" else []
    for batch, n in [(1, 8), (1, 64), (20, 32), (4, 200), (2, 512), *large]:
        a = matrices(options, batch, n).requires_grad_()
        with patch():  # torch's solve may take seconds, and only its node is wanted.
            pairs = torch.linalg.eigh(a), eigh(a)
        weights = [torch.ones_like(each) for each in pairs[1]]
        calls = [partial(torch.autograd.grad, pair, a, weights, retain_graph=True) for pair in pairs]
        theirs, ours = in_turns(calls, a.device)
        yield {"shape": shape(a), "torch_ms": 1e3 * theirs, "ms": 1e3 * ours, "ratio": ours / theirs}
