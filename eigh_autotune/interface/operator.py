"""From a checked tensor to its decomposition: directly in eager mode, and through a `torch.library` operator otherwise.

The operator is `torch.ops.eigh_autotune.eigh`. It is what `torch.compile`, `torch.export`, `torch.func`, fake tensors
and modes see, and its kernel is the eager path.
"""

from ast import literal_eval
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from eigh_autotune.dispatch import select, state
from eigh_autotune.foundation import native, settings, torch_internals
from eigh_autotune.foundation.torch_internals import is_capturing, is_differentiated, is_eager, is_watched, untraced
from eigh_autotune.interface import gradients
from eigh_autotune.problem import Accuracy, Problem
from eigh_autotune.solvers import BY_NAME, Solver

IS_UPPER = {"L": False, "l": False, "U": True, "u": True}
TRIANGLES = tuple(IS_UPPER)
# Each dtype that has solvers, with that of its eigenvalues.
DTYPES = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}

# Values, vectors if they were asked for, and `info` if the call did not wait.
Result = tuple[Tensor, Tensor | None, Tensor | None]


def decompose(
    a: Tensor, upper: bool, vectors: bool, wait: bool, accuracy: Accuracy, solver: str | Solver | None
) -> Result:
    """Solves `a` of shape (..., n, n), not empty, in whichever way its context needs."""
    if not is_eager(a):
        values, q, info = torch.ops.eigh_autotune.eigh(a, upper, vectors, wait, accuracy, _to_text(solver))
        return values, q if vectors else None, None if wait else info
    if not is_differentiated(a):
        return solve(a, upper, vectors, wait, accuracy, solver)
    values, q, info = solve(a.detach(), upper, True, wait, accuracy, solver)
    assert q is not None
    values, q = gradients.attach(a, values.detach(), q.detach())
    return values, q if vectors else None, info


def replay(a: Any, UPLO: Any, *options: Any) -> tuple[Tensor, Tensor | None] | None:
    """A warm call at its shortest: from a tensor and the options of `solve` to their executor, in one look-up.

    None unless `solve` has met such a call, and nothing follows this one.
    """
    if type(a) is not Tensor or is_watched() or is_differentiated(a) or a.is_nested:
        return None
    try:
        (run, on_gpu), upper = state.current.routes[_route(a, options)], IS_UPPER[UPLO]
    except (KeyError, TypeError):  # An option that cannot be hashed is explained on the longer way.
        return None
    return None if on_gpu and is_capturing() else run(a, upper)


def _route(a: Tensor, options: tuple[Any, ...]) -> tuple[Any, ...]:
    return a.shape, a.dtype, a.device, a.layout, options, settings.current(), select.is_repeatable()


def is_off() -> bool:
    """Whether the mode says to call torch. A compiled function asks when it runs, not when it is traced."""
    return not is_dynamo_compiling() and settings.current().mode == "off" and not is_compiling()


def refuse_capture() -> RuntimeError:
    return RuntimeError(
        "eigh, eigvalsh and eigh_many wait for the device to check their results, which CUDA graph capture forbids. "
        "Use eigh_autotune.eigh_ex, which reports failures in `info`."
    )


def solve(a: Tensor, upper: bool, vectors: bool, wait: bool, accuracy: Accuracy, solver: str | Solver | None) -> Result:
    """The eager path, outside autograd."""
    capturing = a.is_cuda and is_capturing()
    if capturing and wait:
        raise refuse_capture()
    shape = a.shape
    n = shape[-1]
    flat = a if len(shape) == 3 or (wait and len(shape) == 2) else a.reshape(-1, n, n)
    batch = 1 if len(shape) == 2 else shape[0] if flat is a else flat.shape[0]
    problem = tuple.__new__(Problem, (a.device, a.dtype, batch, n, vectors, accuracy))  # Skips a Python frame.
    queued = not wait and solver is None and select.has_kernel(problem) and not is_off()
    routes = state.current.routes  # Taken first: if a plan changes meanwhile, they are replaced.
    executor = select.executor(problem, solver, capturing, queued)
    if wait:
        run = executor.one if len(shape) == 2 else executor.__call__
        if flat is a and not is_compiling():
            state.keep(routes, _route(a, (vectors, accuracy, solver)), (run, a.is_cuda))
        (values, q), info = run(flat, upper), None
    else:
        values, q, info = executor.launch(flat, upper)
    if flat is a:
        return values, q, info
    return values.view(shape[:-1]), q if q is None else q.view(shape), info if info is None else info.view(shape[:-2])


def _to_text(solver: str | Solver | None) -> str | None:
    """An operator takes no objects, so a configured solver travels as the literal of its fields."""
    if not isinstance(solver, Solver):
        return solver
    knobs = {knob: getattr(solver, knob) for knob in type(solver).__pydantic_fields__}
    if is_compiling():  # Numbers that differ between calls turn symbolic, and text needs their values.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        knobs = {knob: guard_scalar(x) if isinstance(x, int | float) else x for knob, x in knobs.items()}
    return "{" + ", ".join([f"{knob!r}: {value!r}" for knob, value in knobs.items()]) + "}"


@lru_cache(maxsize=256)
def _from_text(text: str | None) -> str | Solver | None:
    if text is None or not text.startswith("{"):
        return text
    fields = literal_eval(text)
    return BY_NAME[fields["name"]].model_validate(fields)


# A result that was not asked for is an empty tensor. A tag keeps the operator out of Inductor's CUDA graphs: it may
# wait for the device, and a first call tunes, which must not allocate from a graph's pool.
_library = torch.library.Library("eigh_autotune", "DEF")
_library.define(
    "eigh(Tensor a, bool upper, bool vectors, bool wait, str accuracy, str? solver) -> (Tensor, Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout),
)
_operator = torch.ops.eigh_autotune.eigh.default


def _allocate(a: Tensor, upper: bool, vectors: bool, wait: bool, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return (
        a.new_empty(a.shape[:-1], dtype=a.dtype.to_real()),
        a.new_empty(a.shape).mT if vectors else a.new_empty(0),
        a.new_empty((0,) if wait else a.shape[:-2], dtype=torch.int32),
    )


@untraced
def _kernel(
    a: Tensor, upper: bool, vectors: bool, wait: bool, accuracy: Accuracy, solver: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    if a.numel() == 0:  # `vmap` over nothing.
        return _allocate(a, upper, vectors, wait)
    # Under a dispatch mode, as in the first run of a compiled graph, torch stops resolving lazy conjugates and
    # negations, and `x + x.mH` would silently be `x + x.mT`.
    with torch_internals.resolving_lazy_views():
        if wait and is_off():
            values, q = native.eigh(a.detach(), upper) if vectors else (native.eigvalsh(a.detach(), upper), None)
            info = None
        else:
            values, q, info = solve(a.detach(), upper, vectors, wait, accuracy, _from_text(solver))
    return (
        values,
        a.new_empty(0) if q is None else q,
        a.new_empty(0, dtype=torch.int32) if info is None else info,
    )


@untraced
def _autograd(a: Tensor, upper: bool, vectors: bool, *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    differentiate = torch_internals.is_differentiated_in_operator(a)
    with torch_internals.below_autograd():
        values, q, info = _operator(a, upper, vectors or differentiate, *options)
    if not differentiate:
        return values, q, info
    values, q = gradients.attach(a, values, q)
    return values, q if vectors else a.new_empty(0), info


def _vmap(_: Any, dims: tuple[int, ...], a: Tensor, upper: bool, vectors: bool, wait: bool, *options: Any) -> Any:
    results = _operator(a.movedim(dims[0], 0), upper, vectors, wait, *options)
    return results, (0, 0 if vectors else None, None if wait else 0)


_library.impl("eigh", _kernel, "CompositeExplicitAutograd")
_library.impl("eigh", _autograd, "Autograd")
torch.library.register_fake(_operator, _allocate, lib=_library)
torch.library.register_vmap(_operator, _vmap, lib=_library)
