"""`Launcher` with real compiled kernels, against a stand-in for the driver and its launcher."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from interface import start_python

from eigh_autotune.foundation.failures import KernelError
from eigh_autotune.kernels.runtime.schedule import Hardware, Queue, Schedule
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Jacobi

triton = pytest.importorskip("triton")
tl = triton.language

GPU, CARD = torch.device("cuda", 0), Hardware(90, 132, 227 * 1024)
MAIN, SIDE = 11, 22


@triton.jit
def fill(Target, value, SIZE: tl.constexpr):
    tl.store(Target + tl.arange(0, SIZE), value)


class Driver:
    """Numbers the modules that it loads, and lists launches and waits in `events`."""

    def __init__(self):
        self.utils, self.handles = self, count(1)
        self.events, self.unloaded, self.allocated = [], [], []
        self.on_load = self.on_launch = lambda: None

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return MAIN

    def get_current_target(self):
        return SimpleNamespace(warp_size=32)

    def get_device_properties(self, device):
        return {"max_shared_mem": CARD.shared_memory}

    def load_binary(self, name, binary, shared, device):
        assert binary.startswith(b"\x7fELF")
        self.on_load()
        handle = next(self.handles)
        return handle, handle, 32, 0, 1024

    def unload_module(self, module):
        self.unloaded.append(module)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            assert (z, packed[0], len(arguments)) == (1, metadata.num_warps, len(source.signature))
            assert function not in self.unloaded
            self.on_launch()
            self.events.append((stream, (x, y), *arguments))

        return launch

    def stream(self, handle):
        return SimpleNamespace(
            cuda_stream=handle, wait_stream=lambda other: self.events.append((handle, "waits for", other.cuda_stream))
        )

    def allocate(self, shape, strides, dtype):
        self.allocated.append(torch.empty_strided(shape, strides, dtype=dtype))
        return self.allocated[-1]


@pytest.fixture
def driver(monkeypatch):
    from eigh_autotune.kernels.runtime import launcher

    stand_in = Driver()
    monkeypatch.setattr(triton.runtime.driver, "_active", stand_in)
    monkeypatch.setattr(launcher, "_load", cache(launcher._load.__wrapped__))
    monkeypatch.setattr(launcher, "_side_stream", lambda *_: stand_in.stream(SIDE))
    monkeypatch.setattr(launcher, "current_device", lambda: 0)
    monkeypatch.setattr(launcher, "empty_strided_cuda", stand_in.allocate)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: stand_in.stream(MAIN))
    monkeypatch.setattr(Hardware, "of", lambda device: CARD)
    return stand_in


def build(*queues, size=4):
    from eigh_autotune.kernels.common.parameters import Call
    from eigh_autotune.kernels.runtime.launcher import Launcher

    schedule = Schedule(torch.float32, CARD)
    given = Call.declare(schedule)
    schedule.launch(fill, (3, 2), given.values, given.upper, SIZE=size)
    for number, queue in enumerate(queues):
        with schedule.stage("more", queue):
            schedule.launch(fill, 1, schedule.reserve(torch.float32, 4), 7 + number, SIZE=size)
    return Launcher(schedule, GPU)


def call(launcher):
    a, values = torch.empty(1, 2, 2), torch.empty(1, 2)
    launcher(a, True, values, None, torch.empty(1, dtype=torch.int32))
    return values.data_ptr()


def test_launches_get_their_arguments_and_queues_and_each_call_its_own_workspace(driver):
    launcher = build(Queue.SIDE, Queue.MAIN, Queue.JOINED)
    for _ in range(2):
        driver.events.clear()
        values, workspace = call(launcher), driver.allocated[-1].data_ptr()
        assert driver.events == [
            (MAIN, (3, 2), values, 1, None),
            (SIDE, "waits for", MAIN),
            (SIDE, (1, 1), workspace, 7, None),
            (MAIN, (1, 1), workspace + 256, 8, None),
            (MAIN, "waits for", SIDE),
            (MAIN, (1, 1), workspace + 512, 9, None),
        ]
    assert [each.nbytes for each in driver.allocated] == [768, 768]


def test_a_refused_launch_names_its_cause_and_still_joins_the_side_queue(driver):
    def refuse():
        if len(driver.events) == 3:
            raise RuntimeError("Triton Error [CUDA]: too many blocks in cooperative launch")

    driver.on_launch = refuse
    with pytest.raises(KernelError, match=r"could not be launched.*too many blocks"):
        call(build(Queue.SIDE, Queue.MAIN))
    assert driver.events[-1] == (MAIN, "waits for", SIDE)


@pytest.mark.parametrize(
    ("message", "kind"), [("Failed to find C compiler", KernelError), ("out of memory", torch.OutOfMemoryError)]
)
def test_a_kernel_that_cannot_be_loaded_names_its_cause(driver, message, kind):
    def fail():
        raise RuntimeError(message)

    driver.on_load = fail
    with pytest.raises(kind, match=message):
        Jacobi(packing="thread").launcher(Problem(GPU, torch.float32, 1, 2))


def test_threads_that_load_a_kernel_at_once_keep_it_loaded(driver):
    driver.on_load = threading.Barrier(2, timeout=120).wait
    with ThreadPoolExecutor(2) as pool:
        launchers = list(pool.map(lambda _: build(), range(2)))
    gc.collect()
    for launcher in launchers:
        call(launcher)
    assert len(driver.events) == 2
    del launcher, launchers
    gc.collect()
    assert driver.unloaded == []  # A graph may have captured them.


def test_the_digest_follows_the_machine_code(driver):
    assert build(Queue.MAIN).digest() == build(Queue.SIDE).digest() != build(Queue.MAIN, size=2).digest()


COMPILE = """
import torch
from eigh_autotune import Tridiagonal
from eigh_autotune.kernels.runtime.compiler import Variant
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.problem import Problem

schedule = Tridiagonal().schedule(Problem(torch.device("cuda", 0), torch.float32, 4, 65), Hardware(90, 132, 227 * 1024))
(launch,) = [launch for launch in schedule.launches if launch.kernel.is_gluon()]
Variant.of(launch, 90).compile()
"""


SOLVE = "import torch, eigh_autotune; eigh_autotune.eigh_ex(torch.ones(4, 65, 65, device='cuda'))"


@pytest.mark.parametrize("script", [COMPILE, pytest.param(SOLVE, marks=pytest.mark.gpu)], ids=["compile", "solve"])
def test_a_process_that_used_gluon_ends_in_silence(monkeypatch, tmp_path, script):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    process = start_python("-c", script)
    assert (process.communicate(timeout=300)[1], process.returncode) == ("", 0)


ENTRY_POINT = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "entry_point", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_entry_point(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "number", NUMBER);
    return module;
}
"""


def test_an_entry_point_that_is_loaded_again_leaves_the_others_as_they_are():
    import triton
    from triton.runtime.build import compile_module_from_src

    import eigh_autotune.kernels.runtime.launcher  # noqa: F401

    if not triton.__version__.startswith("3.6."):
        pytest.skip("later releases have one entry point for all kernels")
    modules = [compile_module_from_src(ENTRY_POINT.replace("NUMBER", str(k)), "entry_point") for k in (1, 2, 1, 2)]
    assert [module.number for module in modules] == [1, 2, 1, 2]
