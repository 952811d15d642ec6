"""Messages between the programs of one launch, through global memory and without fences.

A word holds 32 bits of a number and a tag, so it is its own ready flag. Boxes start as zeros, and no tag is zero or is
used twice in a box. A message must have a word for each thread that receives it: threads that polled the same word
could see different things.
"""

import torch
import triton
import triton.language as tl

from eigh_autotune.kernels.common.clearing import cleared
from eigh_autotune.kernels.common.numbers import by_width
from eigh_autotune.kernels.runtime.schedule import Buffer, Schedule

PATIENCE = tl.constexpr(1 << 23)  # Polls in one wait before a program gives up: some seconds.


@triton.jit
def _words(Mail: tl.tensor, places: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return Mail + (2 * places.expand_dims(-1) + tl.arange(0, 2) if by_width(REAL, False, True) else places)


@triton.jit
def send(Mail: tl.tensor, places: tl.tensor, x: tl.tensor, tag: tl.tensor) -> None:
    if x.dtype == tl.float64:
        bits = x.to(tl.int64, bitcast=True)
        bits = tl.join(bits, bits >> 32)
    else:
        bits = x.to(tl.int32, bitcast=True).to(tl.int64)
    tl.store(_words(Mail, places, x.dtype), bits << 32 | tag, cache_modifier=".cg")


@triton.jit
def receive(
    Mail: tl.tensor, places: tl.tensor, mask: tl.tensor, tag: tl.tensor, is_heard: tl.tensor, REAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers, or 0 where masked, and whether every message so far has come. Once one has not, it waits no more."""
    Words, mask = _words(Mail, places, REAL), mask.expand_dims(-1) if REAL == tl.float64 else mask
    words, polls, is_late = tl.zeros(Words.shape, tl.int64), tl.where(is_heard, PATIENCE, 1), tag == tag
    while is_late & (polls > 0):
        words = tl.load(Words, mask, tag, volatile=True)
        is_late, polls = tl.max((words.to(tl.int32) != tag).to(tl.int32)) > 0, polls - 1
    if REAL == tl.float64:
        low, high = tl.split(words)
        return (high >> 32 << 32 | low >> 32 & 0xFFFFFFFF).to(REAL, bitcast=True), is_heard & ~is_late
    else:
        return (words >> 32).to(tl.int32).to(REAL, bitcast=True), is_heard & ~is_late


def boxes(schedule: Schedule, numbers: int) -> Buffer:
    return cleared(schedule, torch.int64, numbers * (1 + schedule.double))


def launch_teams(schedule: Schedule, kernel: object, team: int, size: int, *arguments: Buffer | int, **settings: int) -> None:
    """A team for each of `size` matrices, as many at a time as the chip holds. The kernel is first told where they start."""
    at_once = room(schedule, settings["num_warps"], settings["maxnreg"]) // team
    for first in range(0, size, at_once):
        grid = (team, min(at_once, size - first))
        schedule.launch(kernel, grid, first, *arguments, launch_cooperative_grid=True, **settings)


def room(schedule: Schedule, warps: int, registers: int) -> int:
    """The programs that the chip holds at once."""
    return 65536 // (32 * warps * registers) * schedule.hardware.processors
