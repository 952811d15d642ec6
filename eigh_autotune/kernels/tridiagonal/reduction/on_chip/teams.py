"""Shares a batch among the teams of the resident reduction, so that the chip stays full.

A round is one block of rows of as many matrices as the chip holds. It takes much the same time however few they are,
so the matrices left over from whole rounds share theirs with others that go on to the next block.
"""

from collections.abc import Iterator
from typing import NamedTuple

from eigh_autotune.kernels.common.numbers import tiles


class Rounds(NamedTuple):
    """One launch: `teams` teams take `matrices` in turn, and `ahead` more take one each, a block further on."""

    blocks: int
    matrices: range
    teams: int
    ahead: int

    @property
    def programs(self) -> int:
        return self.teams * tiles(self.blocks) + self.ahead * tiles(self.blocks - 1)


def share_out(size: int, first: int, last: int, slots: int, apart: int) -> Iterator[Rounds]:
    """Takes `size` matrices through block counts `first` down to `last`, with room for `slots` tiles.

    None goes ahead to block count `apart`, whose kernel rounds otherwise than the one before it.
    """
    done = 0  # The first matrices, which went ahead.
    for blocks in range(first, last - 1, -1):
        teams = slots // tiles(blocks)
        rest = (size - done) % teams
        if done < size - rest:
            yield Rounds(blocks, range(done, size - rest), teams, 0)
        room = (slots - rest * tiles(blocks)) // tiles(blocks - 1)
        done = min(room, size - rest) if rest and blocks not in (last, apart + 1) else 0
        if rest:
            yield Rounds(blocks, range(size - rest, size), rest, done)
