"""Plans on disk: pinned folders, the user's cache and the shipped plans, each laid out as `<device>/<key>.json`.

The cache also keeps, beside the plans, `<key>.lock`, `<key>.missed` and `<key>.<digest>.checked`.
"""

import hashlib
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import torch

from eigh_autotune.foundation import log, settings
from eigh_autotune.foundation.interruptions import pass_on, suppress
from eigh_autotune.plans import pinned, reading
from eigh_autotune.plans.format import Count, Device, ForeignPlanError, Key, Plan, PlanError, Record, versions
from eigh_autotune.problem import Problem
from eigh_autotune.solvers import Solver

_IN_WHEEL, _IN_CHECKOUT = Path(__file__).parent / "shipped", Path(__file__).parents[2] / "plans"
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


@dataclass(frozen=True)
class Store:
    """The plans that can be seen from one `folder`, the only place where plans are written."""

    folder: Path
    pinned: tuple[Path, ...] = ()
    misses: Path | None = None  # Another folder, in which a new plan settles the record of a miss.
    shipped: ClassVar[Path] = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT

    @classmethod
    def current(cls) -> Self:
        """That of the settings in force."""
        return cls(settings.current().cache, settings.current().plans)

    def writing_to(self, folder: Path) -> Self:
        """For tuning ahead of time: `folder` takes the cache's place."""
        return replace(self, folder=folder, misses=self.folder)

    def folders(self, sources: tuple[Source, ...] = ON_DISK, device: Device | None = None) -> list[tuple[Source, Path]]:
        """Where plans are looked for, in order. A pinned folder with none, or none for `device`, is reported once."""
        places = {"pinned": self.pinned, "cache": (self.folder,), "shipped": (self.shipped,)}
        for fault in pinned.faults(self.pinned, device) if "pinned" in sources else ():
            log.once(logging.WARNING, fault)
        return [(source, folder) for source in sources for folder in places[source]]

    def _folders_of(self, device: Device, sources: tuple[Source, ...]) -> list[tuple[Source, Path]]:
        """People pin a device's own folder as readily as the folder above it."""
        return [
            (source, folder)
            for source, root in self.folders(sources, device)
            for folder in ((root / device.folder, root) if source == "pinned" else (root / device.folder,))
        ]

    def find(self, key: Key, sources: tuple[Source, ...] = ON_DISK) -> Iterator[Stored]:
        """The plans for exactly this key, in the order of look-up."""
        for source, folder in self._folders_of(key.device, sources):
            for path in reading.named_for(key, folder):
                if (plan := reading.sound(path, key.device)) and plan.key == key:
                    yield Stored(plan, source, path)

    def nearest(
        self, key: Key, sources: tuple[Source, ...] = ON_DISK, is_within: Callable[[int, int], bool] | None = None
    ) -> Iterator[Stored]:
        """This device's plans for the same kind of problem at another n and batch that `is_within`, nearest first.

        A file is read only when its turn comes.
        """
        places = self._folders_of(key.device, sources)
        for place, path in reading.named_near(key, [folder for _, folder in places], is_within):
            if (plan := reading.sound(path, key.device)) and plan.key != key and plan.key.pattern() == key.pattern():
                yield Stored(plan, places[place][0], path)

    def seeds(self, problem: Problem) -> list[Solver]:
        """Where a search starts besides the defaults: the winners at the nearest shapes, here and on other cards."""
        key = Key.of(problem)
        here = (each.plan for each in self.nearest(key))
        shipped = (reading.sound(path) for _, path in reading.named_near(key, reading.matching(self.shipped, "*/")))
        similar = (plan for plan in shipped if plan and plan.key.device.type == key.device.type)
        return list(
            dict.fromkeys(filter(None, (plan.solver_for(problem) for plan in [*islice(here, 2), *islice(similar, 2)])))
        )

    def listing(self, sources: tuple[Source, ...] = ON_DISK) -> list[Stored]:
        """Every sound plan, for any device."""
        return [each for source, folder in self.folders(sources) for each in listing_of(folder, source)]

    def beside(self, key: Key, suffix: str) -> Path:
        """The path of a key's file of some kind, in the folder."""
        return self.folder / key.device.folder / f"{key.stem}{suffix}"

    def write(self, plan: Plan) -> Path:
        """Saves a plan in place of an older one for its key. Raises OSError if it cannot.

        Nothing else is lost: a damaged file is renamed, and a foreign one keeps its name while the plan takes the next.
        """
        for number in count():
            path = self.beside(plan.key, f".{number}.json" if number else ".json")
            try:
                if not path.exists() or reading.read(path).key == plan.key:
                    break
            except ForeignPlanError:
                continue
            except PlanError:
                path.replace(path.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged"))
                break
        _write_atomically(path, plan.to_json())
        with suppress(OSError):
            Store(self.misses or self.folder).beside(plan.key, ".missed").unlink()
        return path

    @contextmanager
    def lock(self, key: Key, timeout: float) -> Iterator[bool]:
        """Holds the right to search for a key, or raises TimeoutError. The system frees the lock if its holder dies.

        Yields False where there is no lock to be had: the cache cannot be written, or its file system has no `flock`.
        A marker file is no substitute, since that of a job killed on another host would make everyone wait, for good.
        """
        from filelock import FileLock

        path = self.beside(key, ".lock")
        with ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path, timeout=timeout, fallback_to_soft=False))
                held = True
            except TimeoutError:
                raise
            except OSError as error:
                pass_on(error)
                log.logger.debug("cannot lock %s: %s", path, error)
                held = False
            yield held

    def record_miss(self, problem: Problem, too_short: float = 0.0) -> None:
        """Notes a problem for `eigh-tune --missed`, until a plan is written for its key."""
        key = Key.of(problem)
        path = self.beside(key, ".missed")
        with suppress(OSError):
            if too_short or not path.exists():
                _write_atomically(path, Missed(key=key, batch=problem.batch, too_short=too_short).model_dump_json())

    def is_too_short(self, key: Key, budget: float) -> bool:
        """Whether some process has found that a first use with this budget cannot tune the key."""
        miss = _read_miss(self.beside(key, ".missed"))
        return miss is not None and budget <= miss.too_short

    def missed(self, device: torch.device) -> list[Problem]:
        """The problems that had no plan of their own on this kind of device.

        On a CPU that includes those of applications that ran with another number of threads.
        """
        here, problems = Device.of(device), []
        for miss in filter(None, map(_read_miss, sorted(self.folder.glob("*/*.missed")))):
            if miss.key.device == here or (here.type == "cpu" and miss.key.device.name == here.name):
                problems.append(miss.key.problem(device, miss.batch))
        return list(dict.fromkeys(problems))

    def _verdict_file(self, key: Key, subject: str) -> Path:
        digest = hashlib.sha256(f"{subject} {versions(key.device.type)}".encode()).hexdigest()
        return self.beside(key, f".{digest[:16]}.checked")

    def verdict(self, key: Key, subject: str) -> str | None:
        """Why something missed the gate with the installed libraries: nothing if it passed, None if not known."""
        with suppress(OSError):
            return self._verdict_file(key, subject).read_text(encoding="utf-8", errors="replace")
        return None

    def has_verdict(self, key: Key) -> bool:
        """On anything, with any libraries."""
        return bool(reading.matching(self.folder / key.device.folder, f"{key.stem}.*.checked"))

    def record_verdict(self, key: Key, subject: str, fault: str) -> None:
        with suppress(OSError):
            _write_atomically(self._verdict_file(key, subject), fault)

    def clear(self) -> int:
        """Empties the folder of the files that a store writes, and returns how many were plans.

        Other files stay, as does a folder that is also pinned. So do the locks, which a running search may hold.
        """
        kept = {folder.resolve() for _, folder in self.folders(READ_ONLY)}
        paths = [path for path in self.folder.glob("*/*") if _OURS.fullmatch(path.name) and path.is_file()]
        paths = [path for path in paths if kept.isdisjoint(path.resolve().parents[:2])]
        for path in paths:
            path.unlink(missing_ok=True)
        return sum(path.suffix == ".json" for path in paths)


def listing_of(folder: Path, source: Source = "pinned") -> list[Stored]:
    """The sound plans in one folder and in its devices' folders."""
    return [Stored(plan, source, path) for path in reading.all_in(folder) if (plan := reading.sound(path))]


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


def _read_miss(path: Path) -> Missed | None:
    try:
        return Missed.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        pass_on(error)
        return None
