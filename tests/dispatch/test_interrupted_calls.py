"""A signal handler's exception reaches the caller from any point of a first call, and leaves no trace."""

import json
import logging
import os
import signal
import sys
from pathlib import Path

import filelock
import pytest
import torch
from stand_ins import make_plan, shape, store

from eigh_autotune import eigh, eigh_many
from eigh_autotune.dispatch import state
from eigh_autotune.foundation import log
from eigh_autotune.measure.trials import Bench
from eigh_autotune.plans.store import Store
from eigh_autotune.solvers.torch_eigh import Torch

A = torch.ones(4, 6, 6)


@pytest.fixture
def interrupt(monkeypatch):
    """Has a handler raise `error` within the first call of a function that `when` accepts, and then step down."""

    def interrupt(owner, name, error, when=lambda *arguments, **options: True):
        original = getattr(owner, name)

        def handler(number, frame):
            signal.signal(number, signal.SIG_IGN)
            raise error

        def interrupted(*arguments, **options):
            if when(*arguments, **options):
                signal.raise_signal(signal.SIGUSR1)
            return original(*arguments, **options)

        signal.signal(signal.SIGUSR1, handler)
        monkeypatch.setattr(owner, name, interrupted)

    monkeypatch.setenv("EIGH_AUTOTUNE_BUDGET", "20")  # Enough to reach every step.
    before = signal.getsignal(signal.SIGUSR1)
    yield interrupt
    signal.signal(signal.SIGUSR1, before)


def assert_reaches_the_caller(error, call=lambda: eigh(A)):
    with pytest.raises(type(error)) as raised:
        call()
    assert raised.value is error
    assert not state.current.given_up
    call()
    (stored,) = store.listing(("cache",))
    assert not stored.plan.provisional
    assert "failed" not in {trial.outcome for trial in stored.plan.trials}


def within(function):
    def when(*arguments, **options):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != function:
            frame = frame.f_back
        return frame is not None

    return when


@pytest.mark.parametrize("kind", [TimeoutError, ValueError])
@pytest.mark.parametrize(
    "owner, name, step",
    [
        (Bench, "fit", "fit"),
        (Bench, "time", "attempt"),
        (Bench, "errors", "gate"),
        (Bench, "race", "race"),
        (Bench, "baseline", "baseline"),
        (Torch, "bare", "baseline"),
        (Torch, "suggest", "record"),
        (Torch, "suggest", "explore"),
    ],
)
def test_in_each_step_of_a_search(interrupt, owner, name, step, kind):
    interrupt(owner, name, error := kind("the caller's"), within(step))
    assert_reaches_the_caller(error)


def test_when_a_compiler_has_wrapped_it(interrupt, monkeypatch):
    interrupt(Torch, "solve", error := TimeoutError("the caller's"))
    solve = Torch.solve

    def compile_and_solve(*arguments):
        try:
            return solve(*arguments)
        except Exception as cause:
            raise SyntaxError("cannot compile") from cause

    monkeypatch.setattr(Torch, "solve", compile_and_solve)
    assert_reaches_the_caller(error)


def test_while_a_line_is_logged(interrupt, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    interrupt(log.logger.handlers[0], "flush", error := TimeoutError("the caller's"))
    assert_reaches_the_caller(error)


@pytest.mark.parametrize("owner, name", [(Store, "lock"), (os, "fsync")])
def test_while_waiting_for_a_turn_or_saving(interrupt, owner, name):
    interrupt(owner, name, error := TimeoutError("the caller's"))
    assert_reaches_the_caller(error)


@pytest.mark.parametrize(
    "owner, name, kind",
    [
        (Path, "glob", TimeoutError),
        (Path, "read_bytes", TimeoutError),
        (Path, "is_file", TimeoutError),
        (json, "loads", ValueError),
        (filelock.BaseFileLock, "acquire", InterruptedError),
    ],
)
def test_while_the_cache_is_read_or_locked(interrupt, owner, name, kind):
    path = store.write(make_plan(shape(n=60)))
    interrupt(owner, name, error := kind("the caller's"))
    with pytest.raises(kind) as raised:
        eigh(A)
    assert raised.value is error
    assert (store.read(path), "cache", path) in store.listing(("cache",))


def test_within_a_list(interrupt):
    interrupt(Bench, "fit", error := RuntimeError("the caller's"))
    assert_reaches_the_caller(error, lambda: eigh_many([A]))
