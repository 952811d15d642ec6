"""A process that runs functions for its parent, and is replaced when one of them crashes or hangs."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

import torch

Result = TypeVar("Result")

START_SECONDS = 300.0  # Importing torch from a cold network drive takes minutes.
LONGEST_WAIT = (2**31 - 1) // 1000  # Seconds, nearly 25 days: the system takes a timeout as 32 bits of milliseconds.


class WorkerError(RuntimeError):
    """A call in the worker raised."""


class WorkerLost(WorkerError):
    """A call crashed the worker, ran out of time or spoiled its device, so the next call gets a new one."""


class Worker:
    """Starts on the first call, because that costs seconds, and serves later calls until one breaks it.

    As it starts it imports those of `modules` that it can.
    """

    def __init__(self, modules: Sequence[str] = ()) -> None:
        self._modules = modules
        self._running: tuple[BaseProcess, Connection] | None = None
        self._ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def launch(self) -> tuple[BaseProcess, Connection]:
        """Lets the process start in the background, ahead of the first call."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, torch.get_num_threads(), self._modules), daemon=True)
            process.start()
            theirs.close()
            self._running, self._ready = (process, ours), False
        return self._running

    def start(self) -> tuple[BaseProcess, Connection]:
        """Launches the process and waits until it takes calls."""
        running = self.launch()
        if not self._ready:
            self._receive(*running, START_SECONDS)
            self._ready = True
        return running

    def stop(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def call(self, function: Callable[..., Result], *arguments: Any, timeout: float | None = None) -> Result:
        """`function(*arguments)` in the worker. All three of function, arguments and result must pickle."""
        result, error, usable = self._ask(function, arguments, timeout)
        if not usable:
            self.stop()
            raise WorkerLost(error or "a kernel faulted")
        if error:
            raise WorkerError(error)
        return result

    def last_call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """A call that ends the process. A result stands even if it left the device spoiled, and so can say why."""
        with self:
            result, error, _ = self._ask(function, arguments, None)
        if error:
            raise WorkerError(error)
        return result

    def _ask(self, function: Callable[..., Any], arguments: tuple[Any, ...], timeout: float | None) -> Any:
        process, connection = self.start()
        if not process.is_alive():  # Killed while idle, which is no fault of this call.
            self.stop()
            process, connection = self.start()
        connection.send((function, arguments))
        return self._receive(process, connection, timeout)

    def _receive(self, process: BaseProcess, connection: Connection, timeout: float | None) -> Any:
        timeout = timeout and min(timeout, LONGEST_WAIT)
        try:
            if connection.poll(timeout):
                return connection.recv()
            reason = f"no answer within {timeout:g} s"
        except (EOFError, ConnectionError):
            process.join(5)
            code = process.exitcode or 0
            reason = f"the worker crashed ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
        except BaseException:  # After Ctrl-C, the next call must not be given this one's answer.
            self.stop()
            raise
        self.stop()
        raise WorkerLost(reason)


def _serve(connection: Connection, threads: int, modules: Sequence[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to both; the parent decides.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)  # Part of a CPU plan's key.
    for module in modules:
        with suppress(Exception):  # A call that needs it will meet the same error, and report it.
            import_module(module)
    connection.send(None)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            result, error = function(*arguments), ""
        except Exception as raised:
            result, error = None, f"{type(raised).__name__}: {raised}"
        connection.send((result, error, _device_is_usable()))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)


def _device_is_usable() -> bool:
    """A kernel's fault spoils the process's CUDA context for good."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
