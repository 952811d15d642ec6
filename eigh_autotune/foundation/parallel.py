"""Work spread over threads, at any point in a process's life.

`concurrent.futures` refuses work once the main thread has returned, though other threads and `atexit` functions still
run then. No thread outlives its call, since a forked child would wait for one in vain.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from eigh_autotune.foundation.interruptions import pass_on

T = TypeVar("T")
R = TypeVar("R")


def in_threads(function: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """The function's results in the order of the items, from up to `workers` threads, the calling one included.

    After an error no further item is begun, those under way are waited for, and the error is raised. The calling
    thread's own comes first, since it may be a signal handler's.
    """
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    ended = threading.Semaphore(0)

    def work() -> None:
        while True:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            results[place] = function(item)

    def assist() -> None:
        try:
            work()
        except BaseException as error:
            waiting.clear()
            errors.append(error)
        ended.release()

    helpers: list[threading.Thread] = []
    try:
        for _ in range(min(workers, len(waiting)) - 1):
            if helper := start_thread(assist):
                helpers.append(helper)
        work()
        for _ in helpers:  # If a signal ends this wait, the one below still keeps them from outliving the call.
            ended.acquire()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    try:
        if errors:
            raise errors[0]
    finally:
        errors.clear()  # Their frames hold this list, and tensors that a retry needs the memory of.
    return [results[place] for place in range(len(results))]


def start_thread(target: Callable[[], None]) -> threading.Thread | None:
    """A running thread, or None if the interpreter is shutting down or the system has no more to give."""
    if sys.is_finalizing():  # Python 3.11 would wait for ever for the thread to begin.
        return None
    thread = threading.Thread(target=target, name="eigh_autotune")
    try:
        thread.start()
    except RuntimeError as error:
        pass_on(error)
        return None
    return thread
