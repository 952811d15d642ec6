"""All the eigenvalues and a few of the vectors, by the plan for values alone."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from eigh_autotune import accuracy
from eigh_autotune.dispatch import proof, select
from eigh_autotune.execution.executor import is_capturing
from eigh_autotune.foundation import imports
from eigh_autotune.problem import Accuracy, Info, Problem
from eigh_autotune.routines.base import Operand, Routine, Work
from eigh_autotune.routines.launching import has_kernels, launch
from eigh_autotune.solvers.tridiagonal import FUSED, Tridiagonal

if TYPE_CHECKING:
    from eigh_autotune.kernels.runtime.schedule import Hardware, Schedule

SHARE = 16  # It pays for up to one vector in this many,
ROWS = 24576  # and from this many rows in the batch.
ROW_BYTES = 8192  # A warp must hold a vector.


class Request(NamedTuple):
    problem: Problem  # For values alone.
    solver: Tridiagonal
    upper: bool
    chosen: range


class FewVectors(Routine):
    """Gives all the values, the chosen vectors in rows, and `info`. The option is a `Request`."""

    name, ranks = "few vectors", (2,)

    def results(self, work: Work) -> list[Operand]:
        (_, dtype, _, n, *_), chosen = work.option.problem, work.option.chosen
        values, rows = Operand((n,), dtype=dtype.to_real()), Operand((len(chosen), n), dtype=dtype)
        return [values, rows, Operand((), dtype=torch.int32)]

    def integers(self, work: Work) -> tuple[int, ...]:
        return (int(work.option.upper != work.operands[0].by_columns),)

    def schedule(self, work: Work, hardware: "Hardware") -> "Schedule":
        problem, solver, _, chosen = work.option
        return solver.schedule_subset(problem, hardware, work.batch, chosen)

    def trial(self, work: Work, device: torch.device) -> tuple[Work, list[Tensor]]:
        imports.load("eigh_autotune.measure.gate")
        from eigh_autotune.measure import gate

        matrices = gate.probes_for_proof(work.option.problem).matrices[: work.batch]  # Kernels fit no larger a batch.
        return work._replace(batch=len(matrices)), [matrices]

    def fault(self, arguments: Sequence[Tensor], results: Sequence[Tensor], option: Any) -> str | None:
        """The values' kernels have their own proof. No caller gets a result that they give up on."""
        (problem, _, _, chosen), is_kept = option, results[2] != Info.FAILED
        if results[2][is_kept].any() or not is_kept.any():
            return f"{self.name}: they report sound matrices as unsolved"
        a, w, rows = (accuracy.widen(each[is_kept]) for each in (*arguments, *results[:2]))
        scale = accuracy.power_of_two(a.abs().amax((1, 2), keepdim=True))
        a, w, q = a / scale, w[:, None, chosen.start : chosen.stop] / scale, rows.mT
        residual = accuracy.ratio(accuracy.one_norm(a @ q - q * w), accuracy.one_norm(a))
        loss = accuracy.one_norm(q.mH @ q - torch.eye(len(chosen), device="cpu"))
        unit = problem.n * torch.finfo(problem.dtype).eps
        errors = accuracy.Errors(float(residual.max()) / unit, float(loss.max()) / unit, 0, 0)
        return errors.excess(accuracy.promise(problem.n, problem.accuracy))


_few_vectors = FewVectors()


def pays(problem: Problem, count: int) -> bool:
    """Whether so few vectors come sooner by themselves than with all the others."""
    n = problem.n
    is_small = 0 < SHARE * count <= n and n * problem.dtype.itemsize <= ROW_BYTES
    return is_small and problem.batch * n >= ROWS and n > FUSED


def solve(a: Tensor, upper: bool, chosen: range, tier: Accuracy, wait: bool) -> tuple[Tensor, Tensor, Tensor] | None:
    """The chosen values and vectors of a plain tensor, and `info`. None if it is better solved whole.

    With `wait`, that includes any batch with a failure, since the whole solve knows what to do about it.
    """
    n = a.shape[-1]
    problem = Problem(a.device, a.dtype, a.numel() // (n * n), n, False, tier)
    if not (pays(problem, len(chosen)) and has_kernels(a) and select.has_kernel(problem)):
        return None
    capturing = is_capturing(a.device)
    if capturing and wait:
        return None
    try:
        executor = select.executor(problem, None, capturing, not wait)
    except (select.MissingPlanError, proof.UnprovenError):
        return None
    if not (isinstance(executor.solver, Tridiagonal) and executor.is_one_slice):
        return None
    if a.is_complex():  # Read the other way, it would be its conjugate.
        a = a.contiguous().resolve_conj()
    results = launch(_few_vectors, [a], Request(problem, executor.solver, upper, chosen))
    if results is None or (wait and results[2].any()):
        return None
    values, rows, info = results
    return values[..., chosen.start : chosen.stop].contiguous(), rows.mT, info
