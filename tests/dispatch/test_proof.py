"""No kernel answers a caller unproven, and one that cannot be used gives way.

On a GPU our real solvers are sabotaged. On the CPU a stand-in takes their place.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import routes
import torch
from interface import ROOT, assert_decomposes, hermitian, outputs, start_python
from stand_ins import Emulated, emulate_kernels, make_plan, shape, store, use_solvers

from eigh_autotune import configure, eigh, eigh_ex, explain, tune
from eigh_autotune.dispatch import proof, select
from eigh_autotune.foundation.failures import Failure, blame_kernels
from eigh_autotune.measure import gate
from eigh_autotune.plans.format import versions as installed
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Info
from eigh_autotune.solvers import Jacobi, Tridiagonal, cusolver, preference

N = 5  # Two of our solvers take it, so both must give way.
CAUSES = {"wrong": "failed their proof", "uncompilable": "did not compile", "refused": "could not be launched"}
REMEDIES = {"wrong": "Upgrade", "uncompilable": "C compiler", "refused": "MPS"}


@pytest.fixture
def emulated(monkeypatch):
    """Makes `Emulated` the preferred solver. Its launches end with `emulated.after`."""
    hooks = SimpleNamespace(after=lambda *results: None)
    use_solvers(monkeypatch, Emulated)
    emulate_kernels(monkeypatch, lambda *results: hooks.after(*results))
    return hooks


@pytest.fixture
def proofs(monkeypatch):
    """The problems for which kernels were put through the gate."""
    seen, errors = [], gate.kernel_errors
    monkeypatch.setattr(gate, "kernel_errors", lambda run, *rest: seen.append(run.problem) or errors(run, *rest))
    return seen


@pytest.fixture
def sabotage(request, device, monkeypatch):
    """Gives a function that breaks every kernel solver on the device in one of the ways in `CAUSES`."""
    hooks = request.getfixturevalue("emulated") if device.type == "cpu" else None

    def on_gpu(how):
        from sabotage import sabotaged

        for kind in (Jacobi, Tridiagonal):
            monkeypatch.setattr(kind, "schedule", sabotaged(kind.schedule, how))

    def on_cpu(how):
        if how == "wrong":
            monkeypatch.setattr(Emulated, "code", "second")
            hooks.after = lambda a, values, *_: values[0, 0].mul_(1.01).sub_(0.01)
        elif how == "refused":
            hooks.after = lambda *_: blame_kernels(Failure.LAUNCHING, RuntimeError("too many blocks"))
        else:
            monkeypatch.setattr(Emulated, "launcher", lambda *_: blame_kernels(Failure.COMPILING, OSError("no gcc")))

    return on_gpu if hooks is None else on_cpu


def kernel_name(device):
    return "emulated" if device.type == "cpu" else "jacobi"


@pytest.mark.parametrize("how", CAUSES)
def test_every_route_gives_a_right_result_and_one_warning(sabotage, device, tmp_path, how):
    sabotage(how)
    for index, route in enumerate(routes.ROUTES):
        warnings = routes.take(route, device, N, tmp_path / str(index))
        assert len(warnings) == 1 and CAUSES[how] in warnings[0] and REMEDIES[how] in warnings[0], (route, warnings)


def test_every_route_is_silent_with_sound_kernels(sabotage, device, tmp_path):
    for index, route in enumerate(routes.ROUTES):
        assert routes.take(route, device, N, tmp_path / str(index)) == [], route


@pytest.mark.gpu
@pytest.mark.parametrize("how", CAUSES)
def test_the_stages_give_way_too(monkeypatch, tmp_path, how):
    from sabotage import sabotaged

    monkeypatch.setattr(Tridiagonal, "schedule", sabotaged(Tridiagonal.schedule, how))
    for call in routes.CALLS:
        (warning,) = routes.take((call, "shipped", None), "cuda:0", 130, tmp_path / call)
        assert CAUSES[how] in warning


@pytest.mark.gpu
def test_every_route_works_with_no_c_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (printed,) = outputs(start_python(routes.__file__, N))
    outcomes = json.loads(printed)
    assert len(outcomes) == len(routes.ROUTES)
    for route, warnings in outcomes.items():
        assert len(warnings) == 1 and "C compiler" in warnings[0], (route, warnings)


@pytest.mark.parametrize("how", CAUSES)
def test_a_forced_solver_raises_and_mode_off_is_untouched(sabotage, device, how):
    a = hermitian(3, N, device=device)
    sabotage(how)
    with routes.warnings_logged() as warnings:
        for call in (eigh, eigh_ex):
            with pytest.raises(RuntimeError, match=f"{CAUSES[how]}.*{REMEDIES[how]}"):
                call(a, solver=kernel_name(device))
            with configure(mode="off"):
                assert_decomposes(a, *call(a)[:2])
    assert warnings == []


@pytest.mark.parametrize("how", CAUSES)
def test_many_shapes_share_one_warning_and_no_plan_hides_the_mended_kernels(
    sabotage, device, how, monkeypatch, tmp_path
):
    monkeypatch.setattr(Store, "shipped", tmp_path)
    sabotage(how)
    with routes.warnings_logged() as warnings:
        for batch in (1, 3, 9):
            a = hermitian(batch, N, device=device)
            assert_decomposes(a, *eigh(a))
    assert len(warnings) == 1 and store.listing(("cache",)) == []
    told = explain(a)
    assert told.solver.name != kernel_name(device) and CAUSES[how] in str(told) and not told.would_tune


def test_a_plan_tuned_beside_wrong_kernels_is_searched_again_once_they_are_right(emulated, monkeypatch):
    emulated.after = lambda a, values, *_: values.mul_(1.01)
    plan = tune((3, N), budget=1)
    assert (plan.solver, plan.provisional, plan.trials[0].outcome) == ("torch", True, "inaccurate")
    emulated.after = lambda *_: None
    select.reset()
    eigh(hermitian(3, N))
    assert {trial.solver: trial.outcome for trial in explain((3, N)).plan.trials}["emulated"] == "timed"


@pytest.mark.parametrize("how", CAUSES)
def test_a_capture_raises(sabotage, device, monkeypatch, how):
    sabotage(how)
    with routes.warnings_logged() as warnings:
        eigh_ex(hermitian(3, N, device=device))
    with pytest.raises(RuntimeError, match=f"captured in a CUDA graph.*{CAUSES[how]}"):
        select.executor(shape(3, N, device), capturing=True)
    assert len(warnings) == 1


def test_a_capture_needs_a_verdict(emulated, monkeypatch):
    configure(mode="replay")
    with monkeypatch.context() as capture:
        capture.setattr(proof, "is_capturing", lambda device: True)
        with pytest.raises(RuntimeError, match="once before the capture"):
            select.executor(shape(3, N), capturing=True)
    eigh_ex(hermitian(3, N))
    monkeypatch.setattr(proof, "is_capturing", lambda device: True)
    assert select.executor(shape(3, N), capturing=True).solver == Emulated()


@pytest.mark.gpu
def test_a_capture_with_no_call_before_it_raises_and_spoils_nothing():
    a, graph = hermitian(3, N, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="once before the capture"):
            eigh_ex(a)
        doubled = 2 * a
    graph.replay()
    assert torch.equal(doubled, 2 * a)


def test_only_the_first_process_pays_and_other_machine_code_pays_again(sabotage, device, proofs):
    def new_process():
        select.reset()
        configure(mode="replay")
        with routes.warnings_logged() as warnings:
            assert_decomposes(a, *eigh(a))
            assert_decomposes(a, *eigh_ex(a)[:2])
        return len(warnings), bool(proofs), proofs.clear()

    a = hermitian(3, N, device=device)
    assert [new_process()[:2] for _ in range(2)] == [(0, True), (0, False)]
    sabotage("wrong")
    assert [new_process()[:2] for _ in range(2)] == [(1, True), (1, False)]
    store.clear()
    assert new_process()[:2] == (1, True)


@pytest.mark.parametrize("name", ["torch", "triton", "eigh-autotune"])
def test_a_verdict_holds_for_one_set_of_versions(emulated, proofs, monkeypatch, name):
    versions = installed("cpu")
    for version in ("1", "1", "2"):
        monkeypatch.setattr(
            sys.modules[Store.__module__], "versions", lambda device, version=version: versions | {name: version}
        )
        select.reset()
        eigh_ex(hermitian(3, N))
    assert len(proofs) == 2


def test_a_cache_that_cannot_be_written_costs_a_proof_for_each_process(emulated, proofs, tmp_path):
    (tmp_path / "file").touch()
    for _ in range(2):
        select.reset()
        configure(cache=tmp_path / "file", mode="replay")
        for batch in (3, 4):
            eigh(hermitian(batch, N))
    assert len(proofs) == 2


def test_a_proof_takes_one_thread_of_the_host_and_gives_the_rest_back(emulated, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    seen = []
    emulated.after = lambda *_: seen.append(torch.get_num_threads())
    eigh_ex(hermitian(3, N))
    assert (set(seen[:-1]), seen[-1]) == ({1}, 2)


def spoil(chosen, change=lambda values, vectors, info: values.add_(1)):
    def after(a, values, vectors, info):
        for index in torch.where(chosen(a))[0]:
            change(values[index], vectors[index], info[index])

    return after


def everywhere(a):
    return torch.ones(len(a), dtype=torch.bool)


SUBTLE = {
    "the last of a batch": spoil(lambda a: (torch.arange(len(a)) == len(a) - 1) & (len(a) > 500)),
    "the upper triangle": spoil(lambda a: a[:, -1, 0].isnan()),
    "all but the zero matrix": spoil(lambda a: a.nan_to_num().flatten(1).any(1)),
    "one entry of a vector": spoil(everywhere, lambda values, vectors, info: vectors[0, 0].add_(1e-3)),
    "a false alarm": spoil(lambda a: a[:, 0, 0] == 1, lambda values, vectors, info: info.fill_(Info.NOT_FINITE)),
    "always giving up": spoil(everywhere, lambda values, vectors, info: info.fill_(Info.FAILED)),
}


@pytest.mark.parametrize("where", SUBTLE)
def test_the_proof_finds_what_the_callers_data_would_not(emulated, where):
    emulated.after = SUBTLE[where]
    with pytest.raises(RuntimeError, match="failed their proof"):
        eigh(torch.zeros(1000, N, N), solver="emulated")


@pytest.mark.parametrize("room", [0, 1, 50])
def test_a_lack_of_memory_is_no_verdict(emulated, room):
    def after(a, *_):
        if len(a) > room:
            blame_kernels(Failure.LAUNCHING, RuntimeError("Triton Error [CUDA]: out of memory"))

    emulated.after, a = after, hermitian(100, N)
    configure(mode="replay")
    if not room:
        with pytest.raises(torch.OutOfMemoryError):
            eigh(a)
        room = 100
    with routes.warnings_logged() as warnings:
        assert_decomposes(a, *eigh(a))
    assert (warnings, explain(a).solver) == ([], Emulated())


@pytest.mark.parametrize("call", routes.CALLS)
def test_a_launch_that_is_refused_after_the_proof_gives_way(emulated, call):
    a = hermitian(3, N)
    configure(mode="replay")
    routes.CALLS[call](a)
    emulated.after = lambda *_: blame_kernels(Failure.LAUNCHING, RuntimeError("too many blocks"))
    with routes.warnings_logged() as warnings:
        for result in [*routes.CALLS[call](a), *routes.CALLS[call](a)]:
            assert_decomposes(*result)
    assert len(warnings) == 1 and "too many blocks" in warnings[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sdc", "block_jacobi"])
def test_a_solver_whose_leaves_do_not_compile_gives_way(monkeypatch, request, name):
    from sabotage import sabotaged

    from eigh_autotune.solvers import BY_NAME, subspaces

    a = hermitian(3, 40, device="cuda:0")
    problem = shape(3, 40, a.device)
    store.write(make_plan(problem, BY_NAME[name].default(problem), versions={"torch": "2.0.0"}))
    monkeypatch.setattr(Jacobi, "schedule", sabotaged(Jacobi.schedule, "uncompilable"))
    subspaces._jacobi.cache_clear()
    with routes.warnings_logged() as warnings:
        assert_decomposes(a, *eigh(a))
    assert len(warnings) == 1 and warnings[0].startswith(f"{name} gives way")


CRASH = """
import sys, torch, eigh_autotune
sys.path.insert(0, sys.argv[1])
from interface import assert_decomposes, hermitian
from sabotage import sabotaged
eigh_autotune.Jacobi.schedule = sabotaged(eigh_autotune.Jacobi.schedule, "crashing")
a = hermitian(3, 5, device="cuda")
try:
    assert_decomposes(a, *eigh_autotune.eigh_ex(a)[:2])
    print(eigh_autotune.explain(a))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.gpu
def test_a_kernel_that_crashes_the_device_costs_one_process():
    first, second = (outputs(start_python("-c", CRASH, ROOT / "tests" / "helpers"))[0] for _ in range(2))
    assert "The next one will leave them out" in first
    assert "jacobi is set aside" in second and "crashed the device" in second


def test_a_cusolver_that_cannot_be_loaded_takes_no_other_solver_down(monkeypatch, request):
    def version():
        raise OSError("libcusolver.so.12: cannot open shared object file")

    monkeypatch.setattr("eigh_autotune.solvers.base.runs_kernels", lambda gpu: False)
    monkeypatch.setattr(cusolver, "find_spec", lambda name: True)
    monkeypatch.setattr(cusolver, "api", lambda: None)
    monkeypatch.setattr(cusolver, "version", version)
    cusolver._installed.cache_clear()
    request.addfinalizer(cusolver._installed.cache_clear)
    with routes.warnings_logged() as warnings:
        for n in (9000, 9100):
            problem = shape(3, n, torch.device("cuda", 0), torch.complex64)
            assert [solver.name for solver in preference.defaults(problem)] == ["torch"]
    assert len(warnings) == 1 and "libcusolver.so.12" in warnings[0]
