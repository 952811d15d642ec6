"""Work on side streams that starts after what a main stream holds, and that the main stream then waits for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.cuda import Stream


def waiter(device: torch.device) -> Callable[[], object]:
    """Waits for the current stream alone, which all our work joins. Another thread's may be capturing a graph.

    It raises if the device's context is spoiled.
    """
    return torch.cuda.current_stream(device).synchronize if device.type == "cuda" else int


def reader(scalar: torch.Tensor) -> Callable[[], float]:
    """Gives its value, without waiting for what is queued meanwhile."""
    if not scalar.is_cuda:
        return scalar.item
    copy, arrived = scalar.to("cpu", non_blocking=True), torch.Event(scalar.device)
    arrived.record(torch.accelerator.current_stream(scalar.device))

    def read() -> float:
        arrived.synchronize()
        return copy.item()

    return read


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
