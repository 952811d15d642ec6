"""`in_threads`: order, errors, and a process that can start no thread."""

import gc
import threading
import weakref

import pytest
import torch

from eigh_autotune.foundation.parallel import in_threads


def test_results_keep_their_order_and_the_caller_is_one_of_the_workers():
    together = threading.Barrier(3)

    def meet(item):
        together.wait(60)
        return item, threading.get_ident()

    items, threads = zip(*in_threads(meet, range(9), 3), strict=True)
    assert items == tuple(range(9))
    assert len(set(threads)) == 3
    assert threading.get_ident() in threads
    assert in_threads(meet, [], 3) == []


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_is_raised_once_every_thread_has_ended_and_holds_no_memory(in_caller):
    together, caller, threads, held = threading.Barrier(2), threading.current_thread(), [], []

    def fail(item):
        workspace = torch.empty(1)
        held.append(weakref.ref(workspace))
        threads.append(threading.current_thread())
        together.wait(60)
        if (threading.current_thread() is caller) == in_caller:
            raise torch.OutOfMemoryError("no room")

    gc.disable()
    try:
        with pytest.raises(torch.OutOfMemoryError, match="no room"):
            in_threads(fail, range(2), 2)
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
    assert [thread for thread in threads if thread.is_alive()] == [caller]


def test_the_caller_works_alone_if_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert in_threads(abs, [-1, -2, -3], 3) == [1, 2, 3]
