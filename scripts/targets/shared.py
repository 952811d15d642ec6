"""What the sections of `measure_targets.py` share."""

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch

from eigh_autotune.families import generate
from eigh_autotune.measure import clock

Rows = Iterator[dict[str, Any]]
Options = argparse.Namespace


def in_turns(calls: list[Callable[[], object]], device: torch.device, allowance: float = 0.15) -> list[float]:
    """The median seconds of each call, warm. They take turns, forwards and backwards, so that drift hits all alike."""
    turns: list[tuple[Callable[[], object], list[float]]] = [(call, []) for call in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + allowance
    while len(turns[0][1]) < 3 or time.perf_counter() < deadline:
        for call, samples in turns[:: -1 if len(turns[0][1]) % 2 else 1]:
            samples.append(clock.seconds(call, device))
    return [median(samples) for _, samples in turns]


def matrices(options: Options, batch: int, n: int, family: str = "dense(0)") -> torch.Tensor:
    return generate(family, *shrunk(options, batch, n), device=options.device)


def shrunk(options: Options, batch: int, n: int) -> tuple[int, int]:
    return (min(batch, 4), n // 64 + 2 + n % 2) if options.small else (batch, n)


def shape(a: torch.Tensor) -> str:
    return "x".join(map(str, a.shape[:-1]))
