"""`eigh`, `eigvalsh` and `eigh_ex`: torch's calling contract.

Whatever we have no solver for goes to torch, invalid input included, which so earns torch's own error.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from eigh_autotune.foundation import torch_internals
from eigh_autotune.foundation.torch_internals import OWN_TENSORS, is_differentiated
from eigh_autotune.interface import dtensor, pairs
from eigh_autotune.interface.operator import DTYPES, TRIANGLES, Result, decompose, is_off, replay
from eigh_autotune.problem import Accuracy
from eigh_autotune.routines import few_vectors
from eigh_autotune.solvers import Solver

if TYPE_CHECKING:

    class Eigh(tuple[Tensor, Tensor]):
        """torch's own result type, which its stubs leave out."""

        eigenvalues: Tensor
        eigenvectors: Tensor

        def __new__(cls, parts: tuple[Tensor | None, ...]) -> "Eigh": ...

    _EighOut = Eigh
else:
    Eigh, _EighOut = torch.return_types.linalg_eigh, torch.return_types.linalg_eigh_out

_MISSING: Any = object()


class EighEx(NamedTuple):
    """`info` is int32, one per matrix: 0 if solved, 1 if not finite, 2 if the solver failed, 3 for a bad B."""

    eigenvalues: Tensor
    eigenvectors: Tensor
    info: Tensor


def eigh(
    A: Tensor = _MISSING,
    UPLO: str = "L",
    *,
    B: Tensor | None = None,
    subset: slice | None = None,
    out: tuple[Tensor, Tensor] | list[Tensor] | None = None,
    accuracy: Accuracy = "full",
    solver: str | Solver | None = None,
    input: Tensor = _MISSING,
) -> Eigh:
    """Eigenvalues, ascending, and eigenvectors, in columns, of symmetric or Hermitian matrices, as `torch.linalg.eigh`.

    The first call at a new shape tunes and saves a plan; later calls replay it.

    Args:
        A: Matrices of shape (..., n, n). `input=` is another name for it.
        UPLO: The triangle that is read, "L" or "U".
        B: Positive definite matrices, for A x = w B x with B-orthonormal vectors. Broadcast with A.
        subset: A slice of the ascending eigenvalues, such as `slice(-10, None)` for the ten largest.
        out: Two tensors that receive the results.
        accuracy: "full" for LAPACK's grade, or "fast" to allow lower precision inside.
        solver: A solver's name or a configured solver, to run instead of the tuned plan.

    Raises:
        torch.linalg.LinAlgError: The triangle that is read holds NaN or Inf, or B is not positive definite.
    """
    if out is B is subset is None and input is _MISSING and (pair := replay(A, UPLO, True, accuracy, solver)):
        return Eigh(pair)
    a = _argument(A, input, out, accuracy)
    if B is not None or subset is not None:
        parts = _solve_pairs(a, B, UPLO, subset, out, 2, accuracy, solver)
        return Eigh(parts) if out is None else _EighOut(parts)
    result = _solve(a, UPLO, True, True, accuracy, solver) if out is None or can_receive(a, out, 2) else None
    if result is None:
        return torch.linalg.eigh(a, UPLO) if out is None else torch.linalg.eigh(a, UPLO, out=out)
    if out is None:
        return Eigh(result[:2])
    return _EighOut(store(result, out))


def eigvalsh(
    A: Tensor = _MISSING,
    UPLO: str = "L",
    *,
    B: Tensor | None = None,
    subset: slice | None = None,
    out: Tensor | None = None,
    accuracy: Accuracy = "full",
    solver: str | Solver | None = None,
    input: Tensor = _MISSING,
) -> Tensor:
    """The eigenvalues alone, as `torch.linalg.eigvalsh`; the arguments are those of `eigh`.

    It has plans of its own, which skip the eigenvectors unless a gradient needs them.
    """
    if out is B is subset is None and input is _MISSING and (pair := replay(A, UPLO, False, accuracy, solver)):
        return pair[0]
    a = _argument(A, input, out, accuracy)
    if B is not None or subset is not None:
        return _solve_pairs(a, B, UPLO, subset, out if out is None else (out,), 1, accuracy, solver)[0]
    result = _solve(a, UPLO, False, True, accuracy, solver) if out is None or can_receive(a, (out,), 1) else None
    if result is None:
        return torch.linalg.eigvalsh(a, UPLO) if out is None else torch.linalg.eigvalsh(a, UPLO, out=out)
    return result[0] if out is None else store(result, (out,))[0]


def eigh_ex(
    A: Tensor = _MISSING,
    UPLO: str = "L",
    *,
    B: Tensor | None = None,
    subset: slice | None = None,
    out: tuple[Tensor, Tensor, Tensor] | list[Tensor] | None = None,
    accuracy: Accuracy = "full",
    solver: str | Solver | None = None,
    input: Tensor = _MISSING,
) -> EighEx:
    """`eigh` without waiting for the device: failures show in `info`, and are neither raised nor solved again.

    A matrix that is not finite gets NaN, and the rest of the batch is solved. Can be captured in a CUDA graph.
    Where one of our kernels supports the input, it runs one and never tunes. Otherwise, as for a large complex
    matrix, it tunes as `eigh` does and runs a library, which may wait.
    """
    a = _argument(A, input, out, accuracy)
    if B is not None or subset is not None:
        return EighEx(*_solve_pairs(a, B, UPLO, subset, out, 3, accuracy, solver))
    _check_out(a, out, 3)
    result: Any = _solve(a, UPLO, True, False, accuracy, solver)
    if result is None:
        values, vectors = torch.linalg.eigh(a, UPLO)
        result = values, vectors, values.new_zeros(values.shape[:-1], dtype=torch.int32)
    return EighEx(*(result if out is None else store(result, out)))


def is_ours(a: Any) -> bool:
    """Whether `a` is a batch of square matrices, not empty, of a kind that our solvers take."""
    if type(a) not in OWN_TENSORS or a.dtype not in DTYPES or a.layout is not torch.strided or a.is_nested:
        return False
    shape = a.shape
    return len(shape) >= 2 and shape[-1] == shape[-2] and a.numel() > 0 and (a.is_cuda or a.is_cpu)


def check_accuracy(accuracy: str) -> None:
    if accuracy not in ("full", "fast"):
        raise ValueError(f"accuracy must be 'full' or 'fast', not {accuracy!r}.")


def _argument(A: Tensor, input: Tensor, out: Any, accuracy: str) -> Tensor:
    """The matrix under either of its names, widened as torch's autocast does, which is on the CPU only."""
    check_accuracy(accuracy)
    if (A is _MISSING) is (input is _MISSING):
        raise TypeError("Pass the matrices exactly once: by position, as A=, or as input=.")
    a = input if A is _MISSING else A
    if torch.is_autocast_enabled("cpu") and out is None and type(a) in OWN_TENSORS and a.is_cpu:
        return a.float() if a.dtype in (torch.float16, torch.bfloat16) else a
    return a


def _solve(
    a: Tensor, UPLO: str, vectors: bool, wait: bool, accuracy: Accuracy, solver: str | Solver | None
) -> Result | None:
    """None if this call is torch's to answer."""
    if UPLO not in TRIANGLES or (wait and is_off()):
        return None
    if is_ours(a):
        return decompose(a, UPLO in "Uu", vectors, wait, accuracy, solver)
    if dtensor.holds_whole_matrices(a):
        local = a.to_local()  # type: ignore[attr-defined]
        if not wait:
            return dtensor.like(a, eigh_ex(local, UPLO, accuracy=accuracy, solver=solver))
        if vectors:
            return dtensor.like(a, (*eigh(local, UPLO, accuracy=accuracy, solver=solver), None))
        return dtensor.like(a, (eigvalsh(local, UPLO, accuracy=accuracy, solver=solver), None, None))
    return None


def _solve_pairs(
    a: Tensor,
    b: Tensor | None,
    UPLO: str,
    subset: slice | None,
    out: Any,
    count: int,
    accuracy: Accuracy,
    solver: str | Solver | None,
) -> tuple[Any, ...]:
    """The first `count` of values, vectors and info."""
    for each in () if out is None else (a, b):
        if isinstance(each, Tensor):
            _check_out(each, out, count)

    def plain(matrices: Tensor, UPLO: str, chosen: slice | None) -> Result:
        if subset is not None and chosen is not None and count > 1 and solver is None and _is_plain(matrices, UPLO):
            some = range(matrices.shape[-1])[chosen]
            if few := few_vectors.solve(matrices, UPLO in "Uu", some, accuracy, wait=count == 2):
                return few if count == 3 else (*few[:2], None)
        info = None
        if count == 3:
            values, vectors, info = eigh_ex(matrices, UPLO, accuracy=accuracy, solver=solver)
        elif count == 1 and chosen is not None:
            return eigvalsh(matrices, UPLO, accuracy=accuracy, solver=solver)[..., chosen].contiguous(), None, None
        else:
            values, vectors = eigh(matrices, UPLO, accuracy=accuracy, solver=solver)
        if chosen is None or subset is None:
            return values, vectors, info
        return values[..., chosen].contiguous(), vectors.mT[..., chosen, :].contiguous().mT, info

    result = pairs.solve(plain, a, b, UPLO, subset, wait=count < 3)[:count]
    return result if out is None else store(result, out)


def _is_plain(a: Tensor, UPLO: str) -> bool:
    return torch_internals.is_eager(a) and is_ours(a) and UPLO in TRIANGLES


def _check_out(a: Tensor, out: Any, count: int) -> None:
    if out is not None and not can_receive(a, out, count):
        kinds = ["a tensor", "two tensors", "three tensors"][count - 1]
        dtypes = ["its real dtype", "its real dtype and its dtype", "its real dtype, its dtype and int32"][count - 1]
        raise RuntimeError(
            f"out must be {kinds} on the input's device, of {dtypes}, and neither out nor the input may require a "
            "gradient."
        )


def can_receive(a: Tensor, out: Any, count: int) -> bool:
    """Whether torch would accept `out` for the first `count` of values, vectors and info."""
    if not (isinstance(a, Tensor) and isinstance(out, tuple | list) and len(out) == count) or is_differentiated(a):
        return False
    return all(
        type(part) in OWN_TENSORS and part.dtype == dtype and part.device == a.device and not is_differentiated(part)
        for part, dtype in zip(out, (DTYPES.get(a.dtype), a.dtype, torch.int32), strict=False)
    )


def store(result: Sequence[Tensor | None], out: Any) -> tuple[Tensor, ...]:
    """Copies into `out`. As in torch, a tensor of another shape is resized, and takes the result's strides."""
    for target, source in zip(out, result, strict=False):
        assert source is not None
        if target.shape != source.shape:
            if target.numel() > 0:
                warnings.warn(
                    f"An output with one or more elements was resized since it had shape {list(target.shape)}, "
                    f"which does not match the required output shape {list(source.shape)}.",
                    stacklevel=3,
                )
            target.resize_(source.shape).as_strided_(source.shape, source.stride())
        target.copy_(source)
    return tuple(out)
