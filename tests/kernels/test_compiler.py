"""A kernel's key in Triton's cache is the same in every process, and its helpers get the code that they ask for."""

import json
import subprocess
import sys

import pytest
import torch
from interface import outputs, start_python

triton = pytest.importorskip("triton")
tl = triton.language

from eigh_autotune.kernels.common.field import is_complex  # noqa: E402
from eigh_autotune.kernels.runtime import cards, compiler  # noqa: E402
from eigh_autotune.kernels.runtime.schedule import Schedule  # noqa: E402

# Prints the key of each kernel, having met the launches of some schedules forwards or backwards.
KEYS = """
import itertools, json, sys, torch
from eigh_autotune.kernels.runtime.compiler import Variant
from eigh_autotune.kernels.runtime.schedule import Hardware
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Jacobi, Tridiagonal

step = int(sys.argv[1])
cases = [(Jacobi, 3), (Jacobi, 20), (Tridiagonal, 20), (Tridiagonal, 129), (Tridiagonal, 4097)]
keys = {}
for (kind, n), vectors in itertools.product(cases[::step], (True, False)[::step]):
    problem = Problem(torch.device("cuda", 0), torch.float32, 4, n, vectors)
    for launch in kind.default(problem).schedule(problem, Hardware(90, 132, 227 * 1024)).launches[::step]:
        kernel = Variant.of(launch, 90).kernel
        keys[f"{kernel.__module__}.{kernel.__name__}"] = kernel.cache_key
print(json.dumps(keys))
"""


def keys(step):
    return json.loads(subprocess.check_output([sys.executable, "-c", KEYS, str(step)]))


def test_keys_do_not_depend_on_the_order_in_which_kernels_are_met():
    forwards, backwards = keys(1), keys(-1)
    assert list(forwards) != list(backwards)
    assert forwards == backwards


TOGETHER = """
import gc, torch, warnings
from eigh_autotune import Jacobi
from eigh_autotune.kernels.runtime import cards, compiler
from eigh_autotune.problem import Problem

problems = [Problem(torch.device("cuda", 0), torch.float32, 1, n) for n in (1, 2, 3)]
first, second, third = (Jacobi.default(each).schedule(each, cards.hardware(90, 132)) for each in problems)
filters = list(warnings.filters)
for likely in second, third:
    compiler.compile_together(first, [likely])
    print(*(compiler.variants_of(each)[0].is_cached() for each in (first, second, third)))
assert gc.isenabled() and warnings.filters == filters
"""


def test_others_are_taken_along_only_with_a_kernel_that_is_still_to_be_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert outputs(start_python("-c", TOGETHER)) == ["True True False\n" * 2]


@triton.jit
def by_kind(a, b):
    return tl.sin(b) if is_complex(a) else tl.cos(a)


@triton.jit
def both_ways(X):
    x = tl.load(X)
    tl.store(X, by_kind((x, x), x) + by_kind(x, (x, x)))


def test_calls_that_differ_only_in_their_nesting_each_get_their_own_code(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    schedule = Schedule(torch.float32, cards.hardware(90, 132))
    schedule.launch(both_ways, 1, schedule.reserve(torch.float32, 1))
    code = compiler.variants_of(schedule)[0].compile().asm["ttir"]
    assert "math.sin" in code and "math.cos" in code
