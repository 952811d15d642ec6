"""Finding and reading the plan files of a folder. A name says which key its file is for, so few need to be read."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

from eigh_autotune.foundation import log
from eigh_autotune.foundation.interruptions import pass_on, suppress
from eigh_autotune.foundation.text import printable
from eigh_autotune.plans.format import Device, ForeignPlanError, Key, Plan, PlanError

LARGEST_FILE = 1 << 20
_ANY_NAME = "*-n*-b*.json"
_SIZE = "([1-9][0-9]*)"


def read(path: Path) -> Plan:
    """The plan in a file, with its knobs checked. Raises `PlanError`, saying what is wrong."""
    try:
        status = path.stat()
        if status.st_size > LARGEST_FILE or not path.is_file():
            raise PlanError(f"a plan is a regular file of at most {LARGEST_FILE} bytes")
        return _parse(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except OSError as error:
        pass_on(error)
        raise ForeignPlanError(f"cannot be read: {error.strerror}") from None


@lru_cache(maxsize=512)
def _parse(path: Path, signature: tuple[int, ...]) -> Plan:
    plan = Plan.from_json(path.read_bytes())
    plan.build()
    return plan


def sound(path: Path, device: Device | None = None) -> Plan | None:
    """The plan in a file, if it can run, and on `device` if one is given. Any other file is reported once."""
    try:
        plan = read(path)
        if device not in (None, plan.key.device):
            raise ForeignPlanError(f"it was measured on {plan.key.device}, not on {device}")
    except PlanError as error:
        log.once(logging.WARNING, printable(f"ignoring {path}: {error}"))
        return None
    return plan


def matching(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob(pattern))
    return []


def all_in(folder: Path) -> list[Path]:
    """The files that are named like plans, in a folder and in its devices' folders."""
    return [*matching(folder, _ANY_NAME), *matching(folder, f"*/{_ANY_NAME}")]


def any_in(folder: Path) -> Iterator[Path]:
    """The files that are named like plans, in no order. Lists no more of the folder than is asked for."""
    with suppress(OSError), os.scandir(folder) as entries:
        yield from (folder / entry.name for entry in entries if fnmatch(entry.name, _ANY_NAME))


def _names(folder: Path) -> list[str]:
    """Strings, because a cache has thousands of files and a `Path` for each would cost more than the listing."""
    with suppress(OSError):
        return os.listdir(folder)
    return []


def named_for(key: Key, folder: Path) -> list[Path]:
    """The files whose names are for exactly this key."""
    stem = key.stem
    return sorted(folder / name for name in _names(folder) if stem in name and fnmatch(name, f"{stem}*.json"))


def named_near(
    key: Key, folders: Sequence[Path], is_within: Callable[[int, int], bool] | None = None
) -> Iterator[tuple[int, Path]]:
    """The files whose names are for this kind of problem, at an n and a batch that `is_within`, nearest first.

    Each comes with its folder's place in `folders`, which also decides between files for one shape.
    """
    named = re.compile(rf"{key.pattern(_SIZE, _SIZE)}.*\.json")
    own_n, own_batch, ranked = key.n, key.batch, []
    for place, folder in enumerate(folders):
        for match in filter(None, map(named.fullmatch, _names(folder))):
            other_n, other_batch = int(match[1]), int(match[2])
            if is_within is None or is_within(other_n, other_batch):
                # Work grows as the cube of n. On a tie take the larger shape, whose tiles are sure to cover this one.
                distance = 3 * abs(math.log2(other_n / own_n)) + abs(math.log2(other_batch / own_batch))
                ranked.append((distance, -other_n, -other_batch, place, match.string))
    return ((place, folders[place] / name) for *_, place, name in sorted(ranked))
