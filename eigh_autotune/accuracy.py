"""How wrong a result is, and how wrong it may be.

With 1-norms, in double precision, per matrix, and the eps of A's dtype:

    residual       = |A Q - Q diag(w)| / (n eps |A|)
    orthogonality  = |Q'Q - I| / (n eps)
    value          = max |w - exact w| / (eps max |exact w|)
    reconstruction = |Q diag(w) Q' - A| / (n eps |A|)
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from eigh_autotune.foundation import native
from eigh_autotune.problem import Accuracy

ELEMENTS = 1 << 25  # Widened to double precision at a time.
HOST_SIZE = 256  # Up to this n, LAPACK solves one matrix sooner than a GPU does.


class Errors(NamedTuple):
    """The four ratios: 0 where one does not apply, infinite for a result that is not finite or not ascending."""

    residual: float
    orthogonality: float
    value: float
    reconstruction: float

    @classmethod
    def worst(cls, figures: Iterable["Errors"]) -> "Errors":
        """Infinite if there are none."""
        return cls(*(list(map(max, zip(*figures, strict=True))) or [math.inf] * 4))

    def excess(self, limits: "Errors") -> str | None:
        """Which figures are over their limits, in words; None if none is."""
        over = [
            f"{name} {figure:.3g} exceeds {limit:.3g}"
            for name, figure, limit in zip(self._fields, self, limits, strict=True)
            if not figure <= limit
        ]
        return ", ".join(over) or None


def promise(n: int, accuracy: Accuracy, device: torch.device | str = "cuda") -> Errors:
    """What every result meets. The `full` tier's reconstruction limit is the sum of its first two.

    On a CPU the values are LAPACK's, whose errors grow with n.
    """
    if accuracy == "fast":
        return Errors(200.0, 100.0, 200.0 * n, 400.0)
    return Errors(10.0, 10.0, 10 + 2 * (n if torch.device(device).type == "cpu" else math.sqrt(n)), 20.0)


def gate(n: int, accuracy: Accuracy, device: torch.device | str = "cuda") -> Errors:
    """What a candidate must meet on the probes, and a checked result on every call."""
    limits = promise(n, accuracy, device)
    if accuracy == "fast":
        return Errors(*(limit / 2 for limit in limits))
    tighter = Errors(*(min(5 * figure, limit) for figure, limit in zip(lapack(n), limits, strict=True)))
    return tighter._replace(value=limits.value)


def lapack(n: int) -> Errors:
    """A fit to the worst figures of LAPACK's divide and conquer over the families, from n = 2 to 2048."""
    root = math.sqrt(n)
    residual, orthogonality = 0.7 + 2.5 / root, 0.45 + 6 / root
    return Errors(residual, orthogonality, 5 + root, residual + orthogonality)


def measure(a: Tensor, values: Tensor, vectors: Tensor | None, exact: Tensor | None = None) -> Errors:
    """The worst figures over a batch. `a` has both triangles filled; the value error needs `exact_values(a)`."""
    if a.numel() == 0:
        return Errors(0.0, 0.0, 0.0, 0.0)
    return Errors(*measure_each(a, values, vectors, exact).amax(0).tolist())


def measure_each(a: Tensor, values: Tensor, vectors: Tensor | None, exact: Tensor | None = None) -> Tensor:
    """The figures of each matrix, (batch, 4), in the order of `Errors`."""
    n, eps = a.shape[-1], torch.finfo(a.dtype).eps
    a, values = a.detach().reshape(-1, n, n), values.detach().reshape(-1, n)
    figures = torch.zeros(len(a), 4, dtype=torch.float64, device=a.device)
    # Where many terms are equal, a plain product errs by n eps, which is as much as the figures are to show.
    multiply = _exact_product if torch.finfo(a.dtype).bits == 64 else torch.matmul
    for part in parts(len(a), n):
        w = values[part].double()
        if exact is not None:
            truth = exact.reshape(-1, n)[part].to(w.device)
            figures[part, 2] = ratio((w - truth).abs().amax(1), truth.abs().amax(1)) / eps
        if vectors is not None:
            matrices, scale = _scaled(a[part])
            q = widen(vectors.detach().reshape(-1, n, n)[part])
            stretched, size = q * (w / scale)[:, None, :], one_norm(matrices)
            gram = multiply(q.mH, q)
            gram.diagonal(dim1=1, dim2=2).sub_(1)
            figures[part, 0] = ratio(one_norm(multiply(matrices, q) - stretched), size) / (n * eps)
            figures[part, 1] = one_norm(gram) / (n * eps)
            figures[part, 3] = ratio(one_norm(multiply(stretched, q.mH) - matrices), size) / (n * eps)
    sound = values.isfinite().all(1) & (values[:, 1:] >= values[:, :-1]).all(1) & ~figures.isnan().any(1)
    return figures.where(sound[:, None], math.inf)


def exact_values(a: Tensor) -> Tensor:
    """The eigenvalues of `a` (both triangles filled) in double precision, right to within one eps of `a`'s dtype."""
    n = a.shape[-1]
    flat = a.detach().reshape(-1, n, n)
    values = torch.empty(len(flat), n, dtype=torch.float64, device=a.device)
    solve = _refined_values if torch.finfo(a.dtype).bits == 64 else native.eigvalsh
    for part in parts(len(flat), n):
        matrices, scale = _scaled(flat[part])
        # A GPU gets one matrix at a time, which keeps torch away from cuSOLVER's batched routines.
        pieces = matrices.split(1) if a.is_cuda and n > HOST_SIZE else [matrices.cpu()]
        values[part] = torch.cat([solve(piece) for piece in pieces]).to(a.device) * scale
    return values.reshape(a.shape[:-1])


def _refined_values(a: Tensor) -> Tensor:
    """Double precision has no wider dtype to be judged by, so correct its eigenvalues from an exact residual.

    A is similar to diag(w) + Q'R, with R = A Q - Q diag(w). Q'R couples only eigenvalues that lie close together, so
    the wide gaps can be closed up; what is left has so small a norm that the errors of solving it do not count.
    """
    w, q = native.eigh(a)
    coupling = q.mH @ exact_residual(a, w, q)
    gaps = w.diff(prepend=w[:, :1]).minimum(2.0**-30 * w.abs().amax(1, keepdim=True))
    closed = gaps.cpu().cumsum(1).to(a.device)  # On a GPU, deterministic mode refuses a cumulative sum.
    corrected = native.eigvalsh((coupling + coupling.mH) / 2 + closed.diag_embed())
    return w + (corrected - closed)


def exact_residual(a: Tensor, w: Tensor, q: Tensor) -> Tensor:
    """A Q - Q diag(w) in double precision, with errors far below its eps. The entries of A must be below 2.

    The leading bits of the terms multiply and add without rounding, and the rest are too small for theirs to count.
    """
    grid = 2.0 ** ((49 - a.shape[-1].bit_length()) // 2)

    def split(x: Tensor) -> tuple[Tensor, Tensor]:
        leading = leading_bits(x, grid)
        return leading, x - leading

    (a1, a2), (q1, q2), (w1, w2) = split(a), split(q), split(w[:, None, :])
    residual = (a1 @ q1).sub_(q1 * w1)
    return residual.add_((a1 @ q2).baddbmm_(a2, q)).sub_(q1 * w2).sub_(q2 * w[:, None, :])


def leading_bits(x: Tensor, grid: float) -> Tensor:
    """A contiguous copy, with each component rounded to a multiple of 1 / `grid`."""
    leading = x.clone(memory_format=torch.contiguous_format)
    components(leading).mul_(grid).round_().div_(grid)
    return leading


def _exact_product(a: Tensor, b: Tensor) -> Tensor:
    return exact_residual(a, a.real.new_zeros(a.shape[:2]), b)


def _scaled(a: Tensor) -> tuple[Tensor, Tensor]:
    """A double-precision copy with entries below 2, and the (batch, 1) powers of two that were taken out."""
    matrices = a.to(torch.promote_types(a.dtype, torch.float64), memory_format=torch.contiguous_format, copy=True)
    entries = components(matrices).flatten(1)
    scale = power_of_two(entries.abs().amax(1, keepdim=True))
    entries /= scale
    return matrices, scale


def parts(batch: int, n: int, copies: int = 1) -> list[slice]:
    """The batch in pieces that are small enough to copy that many times."""
    step = max(ELEMENTS // (copies * n**2), 1)
    return [slice(start, start + step) for start in range(0, batch, step)]


def widen(x: Tensor) -> Tensor:
    """In double precision, whose products neither TF32 nor autocast touches."""
    return x.to(torch.promote_types(x.dtype, torch.float64))


def components(x: Tensor) -> Tensor:
    """A real view. Complex magnitudes and quotients can overflow where their components do not."""
    return torch.view_as_real(x) if x.is_complex() else x


def power_of_two(size: Tensor) -> Tensor:
    """The largest normal power of two that is at most `size`, or else the smallest one."""
    word, exponent = (torch.int64, 0x7FF << 52) if size.dtype == torch.float64 else (torch.int32, 0xFF << 23)
    return (size.clamp(min=torch.finfo(size.dtype).tiny).view(word) & exponent).view(size.dtype)


def one_norm(matrices: Tensor) -> Tensor:
    """A GPU saves a pass with `vector_norm`, which a CPU does not vectorise."""
    return (torch.linalg.vector_norm(matrices, 1, dim=1) if matrices.is_cuda else matrices.abs().sum(1)).amax(1)


def ratio(error: Tensor, size: Tensor) -> Tensor:
    """No error in a zero matrix counts as 0."""
    return (error / size).where(error != 0, 0)
