"""Sections that judge results."""

from concurrent.futures import ThreadPoolExecutor

import torch
from targets.shared import Options, Rows, shape, shrunk

from eigh_autotune import accuracy, eigh, eigh_ex
from eigh_autotune.algebra.results import outputs
from eigh_autotune.families import FAMILIES, HARD, STRUCTURED, generate
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.problem import Info, Problem
from eigh_autotune.solvers import Jacobi, Tridiagonal


def structured(options: Options) -> Rows:
    """The worst figures of `tridiagonal` on the families with many equal entries, over a spread of sizes."""
    for dtype in torch.float32, torch.float64:
        worst = []
        for size in [*range(65, 260, 15), *range(260, 2100, 122), 2100]:
            _, n = shrunk(options, 1, size)
            a = torch.cat([generate(name, 1, n, dtype=dtype, device=options.device) for name in STRUCTURED])
            result = eigh(a, solver="tridiagonal" if a.is_cuda else None)
            worst.append(accuracy.measure(a, *result))
        errors = accuracy.Errors.worst(worst)
        yield {
            "dtype": str(dtype),
            "sizes": len(worst),
            "residual": errors.residual,
            "orthogonality": errors.orthogonality,
        }


def large(options: Options) -> Rows:
    """The worst figures in float32: of every family at n = 5000, and of the hard and structured ones at n = 12000."""
    hard = ("dense(12)", "clustered", "two_clusters", "rankdef", "rank_one", *STRUCTURED)
    for size, names in (5000, dict.fromkeys(FAMILIES + HARD + STRUCTURED)), (12000, hard):
        (_, n), found = shrunk(options, 1, size), {}
        for name in names:
            a = generate(name, 1, n, device=options.device)
            values, vectors, info = eigh_ex(a)  # Unaided by a second solve.
            found[name] = accuracy.measure(
                a, values.where(info == Info.SOLVED, torch.nan), vectors, accuracy.exact_values(a)
            )
        limits = accuracy.promise(n, "full", options.device)
        faults = [f"{name}: {why}" for name, errors in found.items() if (why := errors.excess(limits))]
        worst = accuracy.Errors.worst(found.values())._asdict()
        yield {"n": n, "families": len(found), **worst, "fault": "; ".join(faults) or None}


def memcheck_cases(options: Options) -> Rows:
    """Every kernel on small, awkward input. All else is done on the CPU, to spare the sanitizer torch's kernels."""
    from eigh_autotune.kernels.runtime.launcher import Launcher

    device, families = options.device, ("dense(0)", "scattered", "dense(0)")
    if device.type != "cuda":
        raise RuntimeError("these cases need a GPU")
    card = Hardware.of(device)
    few = card._replace(processors=3)  # So that the first rows do not fit on the chip, and are streamed.
    cases = []
    for dtype, streamed in (torch.float32, 389), (torch.float64, 261), (torch.complex64, 261), (torch.complex128, 261):
        for solver, n, vectors, hardware in [
            (Jacobi(packing="thread"), 3, True, card),
            (Jacobi(packing="warp"), 7, True, card),
            (Jacobi(packing="block", warps=4), 19, False, card),
            (None, 13, False, card),
            (None, 33, True, card),
            (None, 67, True, card),
            (None, streamed, True, few),
        ]:
            problem = Problem(device, dtype, len(families), n, vectors)
            solver = solver or Tridiagonal.default(problem)
            cases.append((solver, problem, solver.schedule(problem, hardware)))
    problem = Problem(device, torch.complex64, len(families), 1029)  # Large teams.
    cases.append((Tridiagonal(), problem, Tridiagonal().schedule(problem, card)))
    problem = Problem(device, torch.float32, len(families), 1029, accuracy="fast")  # Large teams, and coarse matrices.
    solver = Tridiagonal.default(problem)
    cases.append((solver, problem, solver.schedule(problem, card)))
    for dtype in torch.float32, torch.complex128:
        solver, problem = Tridiagonal(reduction="banded"), Problem(device, dtype, len(families), 1029)
        cases.append((solver, problem, solver.schedule(problem, card)))
    with ThreadPoolExecutor() as pool:
        launchers = list(pool.map(lambda case: Launcher(case[-1], device), cases))

    for index, ((solver, problem, schedule), launcher) in enumerate(zip(cases, launchers, strict=True)):
        a = torch.cat([generate(family, 1, problem.n, dtype=problem.dtype) for family in families])
        a[-1, 0, -1] = a[-1, -1, 0] = torch.nan
        unaligned = torch.cat([a.new_zeros(1), a.flatten()]).to(device)[1:].view_as(a)
        solution = outputs(unaligned, problem.vectors)
        launcher(unaligned, index % 2 == 1, *solution)
        values, vectors, info = (None if part is None else part.cpu() for part in solution)
        errors = accuracy.measure(
            a[:-1], values[:-1], None if vectors is None else vectors[:-1], accuracy.exact_values(a[:-1])
        )
        fault = errors.excess(accuracy.promise(problem.n, problem.accuracy))
        if info.tolist() != [Info.SOLVED, Info.SOLVED, Info.NOT_FINITE]:
            fault = f"info is {info.tolist()}"
        dtype = str(problem.dtype).removeprefix("torch.")
        yield {
            "solver": solver.name,
            "shape": shape(a),
            "dtype": dtype,
            "launches": len(schedule.launches),
            "fault": fault,
        }
