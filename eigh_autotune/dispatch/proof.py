"""Proof before use: no kernel answers a caller until it has passed the gate on this machine.

A verdict is on one solver's machine code for one key, under the installed versions. The cache remembers it, so only the
first process pays. Nothing in it depends on the caller's data, on free memory or on time, so replicas agree.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from eigh_autotune.dispatch import state
from eigh_autotune.execution.executor import Executor, is_capturing
from eigh_autotune.foundation import imports, streams
from eigh_autotune.foundation.failures import Failure, KernelError, blame_kernels
from eigh_autotune.foundation.interruptions import pass_on, suppress
from eigh_autotune.foundation.parallel import in_threads
from eigh_autotune.plans.format import Choice, Key, describe
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import KernelSolver, Solver

if TYPE_CHECKING:
    from eigh_autotune.measure.probes import Probes


class UnprovenError(RuntimeError):
    """A proof is due, and a graph is being captured."""


def proven(solver: Solver, problem: Problem, diagonal_shortcut: bool = False) -> Executor:
    """An executor that may answer callers. Raises `KernelError` if the solver's kernels cannot be used here.

    Any other solver has its results checked as it goes, where they can be wrong.
    """
    executor = Executor(solver, problem, diagonal_shortcut)
    if isinstance(solver, KernelSolver):
        key = Key.of(problem)
        is_new = not (
            any(known == key for known, _ in list(state.current.verdicts)) or Store.current().has_verdict(key)
        )
        # A proof is then certain, and making its probes can overlap compiling, or loading, its kernels.
        tasks: list[Callable[[], Any]] = [executor.machine_code]
        if is_new and not is_capturing(problem.device):
            tasks.append(partial(_probes, problem))
        code, *probes = in_threads(lambda task: task(), tasks, len(tasks))
        subject = key, f"{Choice.of(solver).label} {code}"
        require(subject, problem.device, describe(problem), partial(_gate_fault, executor, *probes))
    return executor


def require(subject: tuple[Key, str], device: torch.device, purpose: str, trial: Callable[[], str | None]) -> None:
    """Raises `KernelError` unless the kernels that `subject` names have passed. A trial gives their fault, if any."""
    fault = state.current.verdicts.get(subject)
    if fault is None:
        fault = Store.current().verdict(*subject)
    if fault is None:
        fault = _try_out(subject, device, purpose, trial)
        Store.current().record_verdict(*subject, fault)
    state.current.verdicts[subject] = fault
    if fault:
        raise KernelError.of(Failure.PROVING, fault)


def _probes(problem: Problem) -> "Probes | None":
    """None if there are none to prepare, or after any error, which the proof will meet again."""
    imports.load("eigh_autotune.measure.gate")
    from eigh_autotune.measure import gate

    with suppress(Exception), _may_wait(problem.device):
        return None if gate.is_large(problem) else gate.probes_for_proof(problem)
    return None


def _gate_fault(executor: Executor, probes: "Probes | None" = None) -> str | None:
    imports.load("eigh_autotune.measure.gate")
    from eigh_autotune.measure import gate

    return gate.fault(executor.problem, gate.kernel_errors(executor, probes))


def _try_out(subject: tuple[Key, str], device: torch.device, purpose: str, trial: Callable[[], str | None]) -> str:
    if is_capturing(device):
        raise UnprovenError(
            f"the kernels for {purpose} have not been proven on this machine, and a CUDA graph capture "
            "leaves no way to do so: make the same call once before the capture"
        )
    with _may_wait(device):
        wait = streams.waiter(device)
        wait()  # An error in the caller's earlier work is not to be laid at our kernels' door.
        try:
            return trial() or ""
        except Exception as error:
            try:
                wait()
            except RuntimeError as crash:
                pass_on(crash)
                Store.current().record_verdict(*subject, f"they crashed the device: {str(crash).splitlines()[0]}")
                raise RuntimeError(
                    f"eigh_autotune's kernels for {purpose} crashed the device during their proof, and this "
                    "process cannot use it again. The next one will leave them out, if the cache can be written."
                ) from error
            blame_kernels(Failure.PROVING, error)


@contextmanager
def _may_wait(device: torch.device) -> Iterator[None]:
    """An application that has torch forbid waiting means its warm calls."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
