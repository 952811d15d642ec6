"""The shape of a batch, and how people write one."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

_COUNT = re.compile(r"\d{1,3}(?:[,_]\d{3}){1,5}|\d{1,18}")


class Shape(NamedTuple):
    batch: int
    n: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.n}"


def of_tensor(sizes: Sequence[int]) -> Shape | None:
    """From (..., n, n). None if those are not square matrices."""
    return Shape(math.prod(sizes[:-2]), sizes[-1]) if len(sizes) >= 2 and sizes[-1] == sizes[-2] else None


def of_sizes(sizes: Sequence[int]) -> Shape | None:
    """From (batch, n), or a tensor's three or more sizes."""
    return Shape(*sizes) if len(sizes) == 2 else of_tensor(sizes)


def of_text(text: str) -> Shape | None:
    """From the same written out, such as `640x512` or `1,000,000 x 3 x 3`."""
    parts = [part.strip() for part in re.split("[xX*\u00d7]", text)]
    return of_sizes([int(part.replace(",", "")) for part in parts]) if all(map(_COUNT.fullmatch, parts)) else None
