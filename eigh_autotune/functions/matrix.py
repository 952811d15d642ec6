"""The public matrix functions. Each takes (..., n, n), or a list of such, and reads one triangle as `eigh` does."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, TypedDict, TypeVar, Unpack

import numpy as np
import torch
from torch import Tensor

from eigh_autotune.accuracy import promise
from eigh_autotune.foundation import streams, torch_internals
from eigh_autotune.functions import scalars, slopes, spectral
from eigh_autotune.functions.lists import in_batches
from eigh_autotune.functions.scalars import Scalar
from eigh_autotune.interface import api, first_order, refusals
from eigh_autotune.interface.lists.many import eigh_many
from eigh_autotune.problem import Accuracy

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

STILL_BUSY = 32  # Above this n, a GPU is still making vectors when `eigh` returns.

Matrices = TypeVar("Matrices", Tensor, list[Tensor])


class Options(TypedDict, total=False):
    accuracy: Accuracy
    group: "ProcessGroup | None"  # For a list, as in `eigh_many`.


class Spectrum(NamedTuple):
    """One tensor and its eigenvalues, with what an error needs."""

    a: Tensor
    w: Tensor
    accuracy: Accuracy
    entry: str  # Its place in the caller's list, if there is one.
    checks: list[Callable[[], object]]  # To be run once the result is queued, so that the device need not wait.


# f at the eigenvalues, the derivative, and what else that needs.
Terms = tuple[Tensor, spectral.Derivative, Tensor]
Rule = Callable[[Spectrum], Terms]


def matrix_sqrt(A: Matrices, UPLO: str = "L", *, floor: float | None = None, **options: Unpack[Options]) -> Matrices:
    """The positive semidefinite square root. Eigenvalues below `floor` are raised to it.

    Raises:
        torch.linalg.LinAlgError: With no `floor`, an eigenvalue is negative by more than rounding.
    """
    return _apply(_power("matrix_sqrt", 0.5, floor), A, UPLO, **options)


def matrix_power(
    A: Matrices, p: float, UPLO: str = "L", *, floor: float | None = None, **options: Unpack[Options]
) -> Matrices:
    """A to any real power. Eigenvalues below `floor` are raised to it.

    Raises:
        torch.linalg.LinAlgError: With no `floor`, an eigenvalue is zero and p is negative, or one is negative by more
            than rounding and p is not whole.
    """
    return _apply(_power("matrix_power", _number("p", p), floor), A, UPLO, **options)


def matrix_log(A: Matrices, UPLO: str = "L", *, floor: float | None = None, **options: Unpack[Options]) -> Matrices:
    """The logarithm of positive definite matrices. Eigenvalues below `floor` are raised to it.

    Raises:
        torch.linalg.LinAlgError: With no `floor`, an eigenvalue is not positive.
    """
    return _apply(_rule(scalars.LOG, _domain("matrix_log", floor, zero=False, negative=False)), A, UPLO, **options)


def matrix_exp(A: Matrices, UPLO: str = "L", **options: Unpack[Options]) -> Matrices:
    """The exponential of symmetric or Hermitian matrices."""
    return _apply(_rule(scalars.EXP, lambda spectrum: spectrum.w), A, UPLO, **options)


def matrix_clamp(
    A: Matrices, min: float | None = None, max: float | None = None, UPLO: str = "L", **options: Unpack[Options]
) -> Matrices:
    """The nearest matrix whose eigenvalues lie between `min` and `max`."""
    if min is None and max is None:
        raise ValueError("matrix_clamp needs min, max or both.")
    low = -math.inf if min is None else _number("min", min, finite=False)
    high = math.inf if max is None else _number("max", max, finite=False)
    if low > high:
        raise ValueError(f"min must not exceed max, but they are {min} and {max}.")
    return _apply(_rule(scalars.SAME, lambda spectrum: spectrum.w.clamp(low, high)), A, UPLO, **options)


def matrix_function(
    A: Matrices, f: Callable[[Tensor], Tensor], UPLO: str = "L", **options: Unpack[Options]
) -> Matrices:
    """Q f(w) Q'. `f` maps eigenvalues, (..., n), to real values entry by entry, and may hold parameters.

    Raises:
        torch.linalg.LinAlgError: `f` gives NaN, or mixes eigenvalues where a derivative may be asked for.
    """

    def rule(spectrum: Spectrum) -> Terms:
        values = f(spectrum.w.clone())
        if not isinstance(values, Tensor) or values.shape != spectrum.w.shape or values.is_complex():
            raise ValueError(f"f must give a real tensor of its argument's shape, {tuple(spectrum.w.shape)}.")
        complaint = f"matrix_function: {spectrum.entry}{{}}: an eigenvalue is outside the domain of f, which gave NaN."
        w = refusals.require(spectrum.w, ~values.isnan().any(-1), complaint)
        slope = slopes.of(f, w, spectrum.entry) if first_order.is_wanted(spectrum.a) else w
        return values.to(w.dtype), spectral.of_any, slope

    return _apply(rule, A, UPLO, False, **options)  # f must see a list's tensors one by one.


def _power(name: str, p: float, floor: float | None) -> Rule:
    return _rule(scalars.power(p), _domain(name, floor, zero=p >= 0, negative=p == math.floor(p)))


def _rule(scalar: Scalar, admit: Callable[[Spectrum], Tensor]) -> Rule:
    def rule(spectrum: Spectrum) -> Terms:
        x = admit(spectrum)
        return scalar.value(x), spectral.of_scalar(scalar, is_clamped=x is not spectrum.w), x

    return rule


def _domain(name: str, floor: float | None, zero: bool, negative: bool) -> Callable[[Spectrum], Tensor]:
    """What brings eigenvalues into a domain that may hold `zero` and `negative` numbers, or raises."""
    if floor is None:
        return partial(_admit, name, zero, negative)
    least = _number("floor", floor)
    if not (least > 0 or (zero and (negative or least == 0))):
        raise ValueError(f"{name}: floor must be {'zero or more' if zero else 'positive'}, not {floor}.")

    def raise_to_floor(spectrum: Spectrum) -> Tensor:
        tiny = torch.finfo(spectrum.w.dtype).tiny
        if not zero and least < tiny:
            raise ValueError(f"{name}: floor must be at least {tiny:.3g} in {spectrum.w.dtype}, not {floor}.")
        return spectrum.w.clamp(min=least)

    return raise_to_floor


def _admit(name: str, zero: bool, negative: bool, spectrum: Spectrum) -> Tensor:
    w = spectrum.w
    if (zero and negative) or w.shape[-1] == 0:
        return w
    if torch_internals.is_eager(w) and w.numel() and not w.is_meta:  # One launch settles most batches.
        if not zero and w.shape[-1] > STILL_BUSY:  # Then a value is taken as it is, or refused.
            least = streams.reader(w.min())
            spectrum.checks.append(lambda: least() > 0 or _examine(name, zero, negative, spectrum))
            return w
        if w.min().item() > 0:
            return w
    return _examine(name, zero, negative, spectrum)


def _examine(name: str, zero: bool, negative: bool, spectrum: Spectrum) -> Tensor:
    _, w, accuracy, entry, _ = spectrum
    if negative:
        holds, fault = w != 0, "is singular"
    elif zero:
        n = w.shape[-1]
        rounding = (promise(n, accuracy, w.device).value + n) * torch.finfo(w.dtype).eps
        holds, fault = w >= -rounding * w[..., -1:], "has a negative eigenvalue"
    else:
        holds, fault = w > 0, "is not positive definite"
    complaint = f"{name}: {entry}{{}}: the matrix {fault}. Pass floor= to raise its small eigenvalues."
    w = refusals.require(w, holds.all(-1), complaint)
    return w if negative else w.clamp(min=0)


def _number(name: str, value: float, finite: bool = True) -> float:
    if not isinstance(value, Real) or value != value or (finite and abs(value) == math.inf):
        raise ValueError(f"{name} must be a {'finite ' * finite}real number, not {value!r}.")
    return float(value)


def _apply(
    rule: Rule,
    A: Matrices,
    UPLO: str,
    may_stack: bool = True,
    /,
    accuracy: Accuracy = "full",
    group: "ProcessGroup | None" = None,
) -> Matrices:
    def finish(a: Tensor, w: Tensor, q: Tensor, entry: str) -> Tensor:
        spectrum = Spectrum(a, w, accuracy, entry, [])
        f, derivative, more = rule(spectrum)
        result = spectral.assemble(a, f, q, derivative, w, more)
        for check in spectrum.checks:
            check()
        return result

    if isinstance(A, Tensor):
        if group is not None:
            raise ValueError("group= shares out a list of tensors: pass [A].")
        w, q = api.eigh(A.detach(), UPLO, accuracy=accuracy)
        return finish(A, w, q, "")
    if isinstance(A, np.ndarray | Mapping) or not isinstance(A, Iterable):
        raise TypeError(f"A must be a tensor or a list of tensors, not {type(A).__name__}.")

    def on_each(tensors: Sequence[Tensor]) -> list[Tensor]:
        detached = [a.detach() if isinstance(a, Tensor) else a for a in tensors]
        pairs = eigh_many(detached, UPLO, accuracy=accuracy, group=group)
        return [finish(a, w, q, f"tensors[{i}] ") for i, (a, (w, q)) in enumerate(zip(tensors, pairs, strict=True))]

    # Ranks must cut the list alike, whichever tensors autograd follows on each.
    return in_batches(on_each, list(A)) if may_stack and group is None else on_each(list(A))
