"""Wall time from an idle device to a finished result."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

import torch

from eigh_autotune.foundation import streams

ALLOWANCE = 0.1  # Seconds of repeats for one median.
PATIENCE = 1.5  # Seconds after which fewer than three samples will do.
ROTATED_BYTES = 256 << 20  # Well past any GPU's cache.
MOST_COPIES = 16


def seconds(run: Callable[[], object], device: torch.device) -> float:
    wait = streams.waiter(device)
    wait()
    began = time.perf_counter()
    result = run()
    wait()
    elapsed = time.perf_counter() - began
    del result  # Freed off the clock.
    return elapsed


def median_seconds(
    run: Callable[[Any], object], inputs: Sequence[object], device: torch.device, allowance: float | None = None
) -> float:
    """The median over the inputs in rotation. The first call may be a cold one, so it does not use up the allowance."""
    rotation = cycle(inputs)
    samples = [seconds(partial(run, next(rotation)), device)]
    began = time.perf_counter()
    while (spent := time.perf_counter() - began) < (allowance or ALLOWANCE) or (
        len(samples) < 3 and samples[0] + spent < PATIENCE
    ):
        samples.append(seconds(partial(run, next(rotation)), device))
    return statistics.median_low(samples)


def rotated(a: torch.Tensor) -> list[torch.Tensor]:
    """The batch at several addresses and in several orders, so that no call finds its input in a cache."""
    return [a, *(a.roll(shift, 0) for shift in range(1, min(-(-ROTATED_BYTES // a.nbytes), MOST_COPIES)))]
