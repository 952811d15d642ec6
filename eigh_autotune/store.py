"""Plans on disk: pinned folders, the user's cache and the shipped plans, each laid out as `<device>/<key>.json`.

The cache also keeps, beside the plans, `<key>.lock`, `<key>.missed` and `<key>.<digest>.checked`.
"""

import hashlib
import logging
import math
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from eigh_autotune import log, settings
from eigh_autotune.interruptions import pass_on, suppress
from eigh_autotune.plan import Count, Device, ForeignPlanError, Key, Plan, PlanError, Record, versions
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Solver

_PACKAGE = Path(__file__).parent
SHIPPED = (_PACKAGE if (_PACKAGE / "plans").is_dir() else _PACKAGE.parent) / "plans"  # In a wheel, or in a checkout.
LARGEST_FILE = 1 << 20
_OURS = re.compile(
    r"\.?(float|complex)\d+-n\d+-b\d+-(vectors|values)-(full|fast)(\.\w+)*\.(json|damaged|missed|checked|tmp)"
)

Source = Literal["memory", "pinned", "cache", "shipped"]
ON_DISK: tuple[Source, ...] = ("pinned", "cache", "shipped")
READ_ONLY: tuple[Source, ...] = ("pinned", "shipped")


class Stored(NamedTuple):
    plan: Plan
    source: Source
    path: Path | None


class Missed(Record):
    """A problem that had no plan of its own."""

    key: Key
    batch: Count
    too_short: float = 0.0  # A first-use budget that proved too short for one matrix.


def folders(sources: tuple[Source, ...] = ON_DISK) -> list[tuple[Source, Path]]:
    """Where plans are looked for, in order."""
    config = settings.current()
    places = {"pinned": config.plans, "cache": (config.cache,), "shipped": (SHIPPED,)}
    for folder in config.plans:
        if not os.path.isdir(folder):
            log.once(logging.WARNING, f"the folder of pinned plans {folder} does not exist")
    return [(source, folder) for source in sources for folder in places[source]]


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


def _plans(folder: Path, pattern: str, device: Device | None = None) -> Iterator[tuple[Plan, Path]]:
    """The sound plans among the files that match. Each other file is reported once."""
    paths: list[Path] = []
    with suppress(OSError):
        paths = sorted(folder.glob(pattern))
    for path in paths:
        try:
            plan = read(path)
            if device not in (None, plan.key.device):
                raise ForeignPlanError(f"it was measured on {plan.key.device}, not on {device}")
        except PlanError as error:
            log.once(logging.WARNING, f"ignoring {path}: {error}")
        else:
            yield plan, path


def _on_device(key: Key, pattern: str, sources: tuple[Source, ...]) -> Iterator[Stored]:
    for source, root in folders(sources):
        # People pin a device's own folder as readily as the folder above it.
        for folder in (root / key.device.folder, root) if source == "pinned" else (root / key.device.folder,):
            for plan, path in _plans(folder, f"{pattern}*.json", key.device):
                yield Stored(plan, source, path)


def find(key: Key, sources: tuple[Source, ...] = ON_DISK) -> Iterator[Stored]:
    """The plans for exactly this key, in the order of look-up."""
    return (stored for stored in _on_device(key, key.stem, sources) if stored.plan.key == key)


def neighbours(key: Key, sources: tuple[Source, ...] = ON_DISK) -> list[Stored]:
    """This device's plans for the same kind of problem at other shapes, nearest first."""
    others = [each for each in _on_device(key, key.pattern(), sources) if each.plan.key != key]
    return _nearest_first(key, others)


def _nearest_first(key: Key, plans: list[Stored]) -> list[Stored]:
    def distance(stored: Stored) -> tuple[float, int, int]:
        # Work grows as the cube of n. On a tie take the larger shape, whose tiles are sure to cover this one.
        other = stored.plan.key
        return 3 * abs(math.log2(other.n / key.n)) + abs(math.log2(other.batch / key.batch)), -other.n, -other.batch

    return sorted((each for each in plans if each.plan.key.pattern() == key.pattern()), key=distance)


def seeds(problem: Problem) -> list[Solver]:
    """Where a search starts besides the defaults: the winners at the nearest shapes, here and on other cards."""
    key = Key.of(problem)
    shipped = [Stored(plan, "shipped", path) for plan, path in _plans(SHIPPED, f"*/{key.pattern()}.json")]
    similar = [each for each in shipped if each.plan.key.device.type == key.device.type]
    nearest = [*neighbours(key)[:2], *_nearest_first(key, similar)[:2]]
    return list(dict.fromkeys(filter(None, (each.plan.solver_for(problem) for each in nearest))))


def listing(sources: tuple[Source, ...] = ON_DISK) -> list[Stored]:
    """Every sound plan, for any device."""
    return [each for source, folder in folders(sources) for each in listing_of(folder, source)]


def listing_of(folder: Path, source: Source = "pinned") -> list[Stored]:
    """The sound plans in one folder and in its devices' folders."""
    patterns = ("*-n*-b*.json", "*/*-n*-b*.json")
    return [Stored(plan, source, path) for pattern in patterns for plan, path in _plans(folder, pattern)]


def beside(key: Key, suffix: str, folder: Path | None = None) -> Path:
    """The path of a key's file of some kind, in the cache or in `folder`."""
    return (folder or settings.current().cache) / key.device.folder / f"{key.stem}{suffix}"


def write(plan: Plan, folder: Path | None = None) -> Path:
    """Saves a plan in the cache or in `folder`, in place of an older one for its key. Raises OSError if it cannot.

    Nothing else is lost: a damaged file is renamed, and a foreign one keeps its name while the plan takes the next.
    """
    for number in count():
        path = beside(plan.key, f".{number}.json" if number else ".json", folder)
        try:
            if not path.exists() or read(path).key == plan.key:
                break
        except ForeignPlanError:
            continue
        except PlanError:
            path.replace(path.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged"))
            break
    _write_atomically(path, plan.to_json())
    with suppress(OSError):
        beside(plan.key, ".missed").unlink()
    return path


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def lock(key: Key, timeout: float) -> Iterator[None]:
    """Holds the right to search for a key, or raises TimeoutError. The system frees the lock if its holder dies.

    Where the cache cannot be written there is no plan to share, and so no lock.
    """
    from filelock import FileLock

    path = beside(key, ".lock")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path, timeout=timeout))
        except TimeoutError:
            raise
        except OSError as error:
            pass_on(error)
            log.logger.debug("cannot lock %s: %s", path, error)
        yield


def record_miss(problem: Problem, too_short: float = 0.0) -> None:
    """Notes a problem for `eigh-tune --missed`, until a plan is written for its key."""
    key = Key.of(problem)
    path = beside(key, ".missed")
    with suppress(OSError):
        if too_short or not path.exists():
            _write_atomically(path, Missed(key=key, batch=problem.batch, too_short=too_short).model_dump_json())


def is_too_short(key: Key, budget: float) -> bool:
    """Whether some process has found that a first use with this budget cannot tune the key."""
    miss = _read_miss(beside(key, ".missed"))
    return miss is not None and budget <= miss.too_short


def _read_miss(path: Path) -> Missed | None:
    try:
        return Missed.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        pass_on(error)
        return None


def missed(device: torch.device) -> list[Problem]:
    """The problems that had no plan of their own on this kind of device.

    On a CPU that includes those of programs that ran with another number of threads.
    """
    here, problems = Device.of(device), []
    for miss in filter(None, map(_read_miss, sorted(settings.current().cache.glob("*/*.missed")))):
        if miss.key.device == here or (here.type == "cpu" and miss.key.device.name == here.name):
            problems.append(miss.key.problem(device, miss.batch))
    return list(dict.fromkeys(problems))


def _check_mark(plan: Plan) -> Path:
    digest = hashlib.sha256(f"{plan.label} {versions(plan.key.device.type)}".encode()).hexdigest()
    return beside(plan.key, f".{digest[:16]}.checked")


def was_checked(plan: Plan) -> bool:
    """Whether a stale or edited plan has passed its accuracy check with the installed libraries."""
    return os.path.exists(_check_mark(plan))


def record_check(plan: Plan) -> None:
    with suppress(OSError):
        _write_atomically(_check_mark(plan), "")


def clear() -> int:
    """Empties the cache of the files that this module wrote, and returns how many were plans.

    Other files stay, as does a folder that is also pinned. So do the locks, which a running search may hold.
    """
    kept = {folder.resolve() for _, folder in folders(READ_ONLY)}
    paths = [path for path in settings.current().cache.glob("*/*") if _OURS.fullmatch(path.name) and path.is_file()]
    paths = [path for path in paths if kept.isdisjoint(path.resolve().parents[:2])]
    for path in paths:
        path.unlink(missing_ok=True)
    return sum(path.suffix == ".json" for path in paths)
