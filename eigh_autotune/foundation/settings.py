"""The `EIGH_AUTOTUNE_*` variables and their Python equivalent. The environment is read once, at first use."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from platformdirs import user_cache_path

from eigh_autotune.foundation.overrides import Overrides

Mode = Literal["tune", "replay", "strict", "off"]
Folder = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)  # Part of every call's look-up, so it hashes by identity.
class Settings:
    """What is in force. A `mode` of None means `tune`, except that replicas then follow the fixed rule."""

    cache: Path
    mode: Mode | None = None
    plans: tuple[Path, ...] = ()
    budget: float | None = None
    total_budget: float | None = None
    quiet: bool = False

    def budget_for(self, device: torch.device) -> float:
        """Seconds for one first-use search."""
        return self.budget or (5.0 if device.type == "cpu" else 20.0)

    @property
    def process_limit(self) -> float:
        """Seconds for all the first-use searches of a process."""
        return self.total_budget or max(25.0, self.budget or 0.0)


def _mode(value: object) -> str:
    mode = str(value).strip().lower()
    if mode not in get_args(Mode):
        raise ValueError
    return mode


def _folder(value: Folder) -> Path:
    text = os.fspath(value).strip()
    if not text:
        raise ValueError
    return Path(os.path.abspath(os.path.expanduser(text)))


def _folders(value: Folder | Iterable[Folder]) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = [part for part in value.split(os.pathsep) if part.strip()]
    return (_folder(value),) if isinstance(value, os.PathLike) else tuple(map(_folder, value))


def _seconds(value: float | str) -> float:
    seconds = float(value.strip().lower().removesuffix("s") if isinstance(value, str) else value)
    if not 0 < seconds < math.inf:
        raise ValueError
    return seconds


def _switch(value: object) -> bool:
    return ["0", "1", "false", "true", "no", "yes", "off", "on"].index(str(value).strip().lower()) % 2 == 1


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "mode": (_mode, "one of " + ", ".join(get_args(Mode))),
    "cache": (_folder, "a folder"),
    "plans": (_folders, "one or more folders"),
    "budget": (_seconds, "a positive number of seconds"),
    "total_budget": (_seconds, "a positive number of seconds"),
    "quiet": (_switch, "one of 1, 0, true, false, yes, no, on, off"),
}
_resolved: list[Settings] = []  # Replaced at each change, so that a thread which is still resolving fills a stale one.


def parse(name: str, value: object, label: str | None = None) -> Any:
    """The value of a setting in its own type, or a ValueError that names it and the choices."""
    parser, choices = _PARSERS[name]
    try:
        return parser(value)
    except (TypeError, ValueError):
        raise ValueError(f"{label or name} must be {choices}, not {value!r}") from None


def current() -> Settings:
    """The environment, with whatever `configure` set on top. Cheap enough for every call."""
    resolved = _resolved
    if not resolved:
        resolved.append(_resolve())
    return resolved[0]


def _resolve() -> Settings:
    given = _overrides.merged()
    values = {"cache": user_cache_path("eigh-autotune", appauthor=False), **given}
    for name in _PARSERS:
        variable = f"EIGH_AUTOTUNE_{name.upper()}"
        if name not in given and os.environ.get(variable, "").strip():
            values[name] = parse(name, os.environ[variable], variable)
    return Settings(**values)


def configure(
    *,
    mode: Mode | None = None,
    cache: Folder | None = None,
    plans: Folder | Iterable[Folder] | None = None,
    budget: float | None = None,
    total_budget: float | None = None,
    quiet: bool | None = None,
) -> AbstractContextManager[object]:
    """Overrides the `EIGH_AUTOTUNE_*` variables of the same names for the whole process, from now on.

    In a `with` statement, the end of the block undoes this call and the plain ones that its thread made inside.
    Other blocks and other threads' calls stay in force, and the newest value of a setting wins.
    """
    given = dict(mode=mode, cache=cache, plans=plans, budget=budget, total_budget=total_budget, quiet=quiet)
    return _overrides.add({name: parse(name, value) for name, value in given.items() if value is not None})


def reset() -> None:
    """Forgets what `configure` set, and reads the environment again at the next use."""
    _overrides.clear()


def _forget() -> None:
    global _resolved
    _resolved = []


_overrides = Overrides(_forget)
