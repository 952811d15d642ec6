"""Which exceptions are the caller's."""

import signal
from functools import partial

import pytest

from eigh_autotune.foundation.interruptions import pass_on, suppress


def plain(number, where):
    raise TimeoutError("the caller's")


def starred(*arguments):
    raise ValueError("the caller's")


def once(number, where):
    signal.signal(number, signal.SIG_IGN)
    raise RuntimeError("the caller's")


def tidy(signum, frame):
    signal.signal(signum, signal.SIG_IGN)
    del signum, frame
    raise KeyError("the caller's")


class Watchdog:
    def __call__(self, *arguments, message="the caller's"):
        self.bark(message)

    def bark(self, message):
        raise OSError(message)


@pytest.fixture
def interrupt():
    def interrupt(handler=plain):
        signal.signal(signal.SIGUSR1, handler)
        signal.raise_signal(signal.SIGUSR1)

    before = signal.getsignal(signal.SIGUSR1)
    yield interrupt
    signal.signal(signal.SIGUSR1, before)


def is_passed_on(work):
    try:
        work()
    except Exception as error:
        try:
            pass_on(error)
        except BaseException:
            return True
        return False
    pytest.fail("nothing was raised")


@pytest.mark.parametrize("handler", [plain, starred, once, tidy, Watchdog(), partial(Watchdog(), message="late")])
def test_any_kind_of_handler_is_recognised(interrupt, handler):
    assert is_passed_on(lambda: interrupt(handler))


def test_a_wrapped_interruption_is_raised_as_it_was(interrupt):
    def library():
        try:
            interrupt()
        except Exception:
            raise SyntaxError("cannot compile") from None

    with pytest.raises(TimeoutError, match="the caller's"):
        try:
            library()
        except SyntaxError as error:
            pass_on(error)
    with pytest.raises(TimeoutError, match="the caller's"), suppress(SyntaxError):
        library()


def test_a_failure_is_no_interruption_even_while_the_caller_handles_one(interrupt):
    assert not is_passed_on(lambda: plain(1, None))
    try:
        interrupt()
    except TimeoutError:
        assert not is_passed_on(lambda: plain(1, None))
        assert is_passed_on(interrupt)


def test_suppress_takes_only_failures_of_its_kinds(interrupt):
    with suppress(OSError):
        plain(1, None)
    with pytest.raises(ValueError, match="the caller's"), suppress(OSError):
        starred()
    with pytest.raises(TimeoutError, match="the caller's"), suppress(OSError):
        interrupt()
