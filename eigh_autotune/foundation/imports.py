"""Imports that are put off until a call needs them, and that nothing may cut in half.

After a signal handler's exception in mid-import, a package such as Optuna or Triton can never be imported again. After
a fork in mid-import, the child waits for ever for the module's lock. So such imports run in a thread of their own,
where no handler does, and a fork waits for them.
"""

import os
import threading
from functools import cache
from importlib import import_module

import filelock  # noqa: F401  Now, so that its fork hooks neither appear during our wait nor hold locks throughout it.

from eigh_autotune.foundation.parallel import start_thread

PATIENCE = 60.0  # Seconds that a fork waits. The import may itself be waiting for the thread that forks.

_importing: list[int] = []  # Threads.
_changed = threading.Condition()


@cache
def load(*names: str) -> None:
    """Imports modules, ahead of the `import` statements that name them. Raises what those would."""
    errors: list[BaseException] = []
    ended = threading.Event()

    def work() -> None:
        with _changed:
            _importing.append(threading.get_ident())
        try:
            for name in names:
                import_module(name)
        except BaseException as error:
            errors.append(error)
        finally:
            with _changed:
                _importing.remove(threading.get_ident())
                _changed.notify_all()
            ended.set()

    if not start_thread(work):
        work()
    ended.wait()
    if errors:
        raise errors[0]


def load_triton() -> None:
    """Goes ahead of the first import of a kernel."""
    load("triton", "triton.experimental.gluon")


def _before_fork() -> None:
    """Keeps the lock, so that no import begins before the fork."""
    _changed.acquire()
    _changed.wait_for(lambda: set(_importing) <= {threading.get_ident()}, PATIENCE)


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _importing[:] = [thread for thread in _importing if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)
