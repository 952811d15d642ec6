"""Work on side streams that starts after what a main stream holds, and that the main stream then waits for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.cuda import Stream


def fork(main: Stream, sides: Sequence[Stream]) -> None:
    for side in sides:
        side.wait_stream(main)


def join(main: Stream, sides: Sequence[Stream]) -> None:
    for side in sides:
        main.wait_stream(side)


@contextmanager
def forked(main: Stream, sides: Sequence[Stream]) -> Iterator[Sequence[Stream]]:
    """Joins after an error too, since memory that the sides use is about to be freed for the main stream."""
    fork(main, sides)
    try:
        yield sides
    finally:
        join(main, sides)
