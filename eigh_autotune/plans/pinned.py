"""Why a pinned folder is of no use. Whoever pins one expects its plans to run, so that must not pass in silence."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from eigh_autotune.foundation.interruptions import pass_on
from eigh_autotune.foundation.text import printable
from eigh_autotune.plans import reading
from eigh_autotune.plans.format import Device, PlanError


def faults(folders: tuple[Path, ...], device: Device | None = None) -> list[str]:
    """A sentence for each pinned folder that holds no plan for the device, or for any if none is given."""
    found = ((root, _fault(root, device)) for root in folders)
    return [printable(f"the folder of pinned plans {root} {fault}") for root, fault in found if fault]


def _fault(root: Path, device: Device | None) -> str | None:
    if device and any(reading.any_in(root / device.folder)):
        return None
    try:
        os.scandir(root).close()
    except FileNotFoundError:
        return "does not exist"
    except OSError as error:
        pass_on(error)
        return f"is a file: pin {root.parent}" if os.path.isfile(root) else f"cannot be read: {error.strerror}"

    # People pin a device's own folder as readily as the folder above it.
    others = set()
    for path in reading.any_in(root):
        with suppress(PlanError):
            measured_on = reading.read(path).key.device
            if device in (None, measured_on):
                return None
            others.add(measured_on.folder)
    others |= {folder.name for folder in reading.matching(root, "*/") if any(reading.any_in(folder))}
    if not others:
        return f"holds no plans{_hint_at_depth(root)}"
    if device is None:
        return None
    return f"holds no plans for {device.folder}, only for {', '.join(sorted(others))}{_hint_at_threads(device, others)}"


@lru_cache(maxsize=64)  # A folder that is too high can be a large one.
def _hint_at_depth(root: Path) -> str:
    deeper = next((folder for folder in reading.matching(root, "*/*/") if any(reading.any_in(folder))), None)
    return f", but {deeper.parent} does: pin that" if deeper else ""


def _hint_at_threads(device: Device, folders: set[str]) -> str:
    model = device.folder.rsplit("-", 2)[0]
    is_same_cpu = device.type == "cpu" and any(folder.rsplit("-", 2)[0] == model for folder in folders)
    return ". A CPU's plans serve one number of threads, which OMP_NUM_THREADS sets" * is_same_cpu
