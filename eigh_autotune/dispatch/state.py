"""What a process remembers between calls."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeVar

from eigh_autotune.execution.executor import Executor
from eigh_autotune.foundation import openmp
from eigh_autotune.foundation.failures import Failure
from eigh_autotune.plans.format import Key, versions
from eigh_autotune.plans.store import Store, Stored
from eigh_autotune.problem import Problem

MOST_CONCLUSIONS = 1024

T = TypeVar("T")


@dataclass
class State:
    executors: dict[tuple, Executor] = field(default_factory=dict)
    # Two conclusions about calls, which are dropped whole when a plan or a solver changes.
    routes: dict[tuple, tuple[Callable[..., Any], bool]] = field(default_factory=dict)
    beats_torch: dict[tuple, bool] = field(default_factory=dict)
    routines: dict[tuple, Any] = field(default_factory=dict)  # The proven kernels for a call, or None.
    has_kernel: dict[tuple, bool] = field(default_factory=dict)  # By device, dtype and n.
    plans: dict[tuple[Key, Store], Stored] = field(default_factory=dict)  # Other folders mean other plans.
    agreed: dict[Key, Stored] = field(default_factory=dict)  # The same on every rank, so replicas may use them.
    verdicts: dict[tuple[Key, str], str] = field(default_factory=dict)  # As `store.verdict` gives them.
    set_aside: dict[Problem, dict[str, str]] = field(default_factory=dict)  # Why solvers, by name, cannot be used.
    warned: set[Failure] = field(default_factory=set)
    given_up: dict[Key, str] = field(default_factory=dict)  # Why a first-use search gave no plan.
    spent: float = 0.0  # Seconds of first-use searching, and of waiting for other processes' searches.
    in_vain: int = 0  # First-use searches that gained next to nothing.
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    changing: threading.Lock = field(default_factory=threading.Lock)  # Guards changes to `executors` and `set_aside`.
    searching: threading.Lock = field(default_factory=threading.Lock)  # Two searches would spoil each other's times.
    turns: dict[Key, threading.Lock] = field(default_factory=dict)  # Of the threads that want one key's plan.


current = State()


def keep(conclusions: dict[tuple, T], call: tuple, conclusion: T) -> None:
    if len(conclusions) >= MOST_CONCLUSIONS:
        conclusions.clear()
    conclusions[call] = conclusion


def remember(stored: Stored) -> None:
    """Puts a plan first in the look-up, and drops the executors that were made without it."""
    current.plans[stored.plan.key, Store.current()] = stored
    forget_executors(stored.plan.key)


def forget_executors(key: Key) -> None:
    """Those of forced solvers stay."""
    with current.changing:
        current.routes, current.beats_torch = {}, {}
        for call in list(current.executors):
            if call[0].n == key.n and call[1] is None and Key.of(call[0]) == key:
                del current.executors[call]


def _after_fork() -> None:
    """The threads that held the locks are not in the child."""
    current.changing, current.searching, current.turns = threading.Lock(), threading.Lock(), {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
    openmp.dismiss_team_before_forks()
    versions("cpu")  # Reading metadata imports modules, and a fork must not find a first call doing that.
