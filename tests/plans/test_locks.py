"""Caches on file systems that have no `flock`."""

import errno
import fcntl
import os

import pytest
from ahead_of_time import Local, tune
from stand_ins import assert_solves, shape, store, use_solvers

from eigh_autotune.dispatch import first_use, select
from eigh_autotune.plans.format import Key
from eigh_autotune.plans.store import listing_of


@pytest.fixture(autouse=True, params=["ENOSYS", "ENOLCK", "EOPNOTSUPP"])
def no_flock(request, monkeypatch):
    def refuse(*arguments):
        code = getattr(errno, request.param)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    use_solvers(monkeypatch)


@pytest.mark.parametrize("left", [None, "", "1\nanother-host\n"], ids=["fresh", "empty lock", "dead holder"])
def test_a_first_call_tunes_without_waiting(left, monkeypatch, recwarn):
    monkeypatch.setattr(first_use, "GRACE", 0.0)
    if left is not None:
        path = store.beside(Key.of(shape()), ".lock")
        path.parent.mkdir()
        path.write_text(left)
    assert_solves(select.executor(shape()), shape())
    assert select.explain(shape()).source == "cache"
    assert not [each for each in recwarn if "flock" in str(each.message)]


def test_searches_that_cannot_take_turns_share_no_journal(tmp_path):
    journals = []
    (outcome,) = tune(
        tmp_path, Local(), budget=0.1, progress=lambda *_: journals.append([*tmp_path.glob("*/*.journal")])
    )
    assert journals and not any(journals)
    assert [stored.plan for stored in listing_of(tmp_path)] == [outcome.plan]
