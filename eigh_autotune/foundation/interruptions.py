"""Tells the exceptions that the caller's application raises into a call from the call's own failures.

A signal handler runs on top of whatever the main thread is doing, so its exception, of any class, seems to come from a
solver or a file. It says nothing about either, and belongs to the caller. So an `except` clause that goes on after an
error begins with `pass_on(error)`, and `suppress` here stands in for that of `contextlib`.
"""

import contextlib
import inspect
import traceback
from types import FrameType
from typing import Any

SIGNAL_PARAMETERS = ("sig", "signo", "signum", "sig_num", "signal_number")


def pass_on(error: BaseException) -> None:
    """Raises the caller's exception, if `error` is one or a library has wrapped one in it."""
    if (interruption := _find(error)) is not None:
        raise interruption


class suppress(contextlib.suppress):
    """Never suppresses an interruption."""

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if error is None or not super().__exit__(kind, error, trace):
            return False
        pass_on(error)
        return True


def _find(error: BaseException) -> BaseException | None:
    # What a frame above the catching one is handling came before this call, though it is every error's context.
    catcher = error.__traceback__ and error.__traceback__.tb_frame
    above = {frame for frame, _ in traceback.walk_stack(catcher.f_back)} if catcher and catcher.f_back else set()
    chain = [error]
    for each in chain:
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        if frames and frames[0] in above:
            continue
        if any(map(_is_handler, frames[1:])):
            return each
        links = (each.__cause__, each.__context__)
        chain += [link for link in links if link is not None and not any(link is seen for seen in chain)]
    return None


def _is_handler(frame: FrameType) -> bool:
    """A handler is handed the frame that it interrupts, which shows even after another has taken its place."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    if frame.f_back and any(argument is frame.f_back for argument in arguments):
        return True
    # One that has deleted or rebound that argument is known by the name of the one before it.
    return len(names) > 1 and names[-2].strip("_") in SIGNAL_PARAMETERS
