"""Every route by which a call can reach a kernel. Each solves some matrices, and checks the results.

As a program, `python routes.py N` takes them all on the GPU, and prints each one's warnings as JSON.
"""

import json
import logging.handlers
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from interface import assert_decomposes, hermitian
from stand_ins import make_plan, store

from eigh_autotune import configure, eigh, eigh_ex, eigh_many, eigvalsh
from eigh_autotune.dispatch import select
from eigh_autotune.plans.store import Store
from eigh_autotune.problem import Problem
from eigh_autotune.solvers.preference import defaults

CALLS = {
    "eigh": lambda a: [(a, *eigh(a))],
    "one": lambda a: [(a[0], *eigh(a[0]))],
    "eigvalsh": lambda a: [(a, eigvalsh(a))],
    "eigh_ex": lambda a: [(a, *eigh_ex(a)[:2])],
    "eigh_many": lambda a: [(x, *pair) for x, pair in zip(a, eigh_many(list(a)), strict=True)],
    "vmap": lambda a: [(a, *torch.vmap(eigh)(a))],
}

# The call, where its plan is, and the mode.
ROUTES = [
    *(("eigh", plans, mode) for plans in ("shipped", "stale", "pinned", "cache") for mode in ("tune", "strict")),
    *(("eigh", plans, mode) for plans in ("shipped", "close", "far", "none") for mode in ("replay", "replica")),
    *(("eigh", plans, None) for plans in ("close", "far", "none")),
    *((call, plans, None) for call in list(CALLS)[1:] for plans in ("shipped", "none")),
]


@contextmanager
def warnings_logged():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("eigh_autotune").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("eigh_autotune").removeHandler(handler)


def take(route, device, n, folder):
    """Solves twice, as a new process would with its plans under `folder`. Returns the warnings."""
    call, plans, mode = route
    a = hermitian(3, n, device=device)
    problem = Problem(a.device, a.dtype, 1 if call == "one" else 3, n, call != "eigvalsh")
    planned = problem._replace(batch={"close": 6, "far": 600}.get(plans, problem.batch))
    select.reset()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Store, "shipped", folder / "shipped"))
        configure(cache=folder / "cache", mode=None if mode == "replica" else mode, budget=0.3)
        if plans != "none":
            changes = {"versions": {"torch": "2.0.0"}} if plans == "stale" else {}
            place = folder / (plans if plans in ("pinned", "cache") else "shipped")
            store.write(make_plan(planned, next(defaults(planned)), **changes), place)
            configure(plans=[place] if plans == "pinned" else None)
        torch._C._set_deterministic_algorithms(mode == "replica")
        stack.callback(torch._C._set_deterministic_algorithms, False)
        messages = stack.enter_context(warnings_logged())
        for _ in range(2):
            for result in CALLS[call](a):
                assert_decomposes(*result)
    return messages


if __name__ == "__main__":
    outcomes = {}
    for route in ROUTES:
        with tempfile.TemporaryDirectory() as folder:
            outcomes[str(route)] = take(route, "cuda:0", int(sys.argv[1]), Path(folder))
    print(json.dumps(outcomes))
