"""A kernel's key in Triton's cache is the same in every process."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("triton")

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
