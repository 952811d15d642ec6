"""Keeps OpenMP usable in a forked child.

GNU OpenMP, which torch uses on Linux, keeps a team of workers for each thread that has run a parallel region. A forked
child inherits the team but not its threads, and waits for them for ever in its own first region. Our checks and
searches run such regions at sizes where torch's `eigh` runs none, and so does whatever else the parent or the child
computes. So the forking thread dismisses its team first. Each process starts a new one when it next needs it.
"""

import ctypes
import os
import sys
from functools import partial
from pathlib import Path

from eigh_autotune.foundation.interruptions import suppress
from eigh_autotune.foundation.torch_internals import EXTENSION_FILE

PAUSE_SOFT = 1  # omp_pause_resource_t: keeps the settings, such as the number of threads.
FORKED_WITHOUT_EXEC = 0x40  # Among the flags in /proc/self/stat.


def dismiss_team_before_forks() -> None:
    """Does nothing in a process that was forked before this call: dismissing an inherited team would hang too."""
    if sys.platform != "linux":  # Other OpenMP libraries start afresh in a child by themselves.
        return
    with suppress(OSError, AttributeError):  # No /proc, or a torch without OpenMP 5.
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & FORKED_WITHOUT_EXEC:
            pause = ctypes.CDLL(EXTENSION_FILE).omp_pause_resource_all  # Of the library that torch is linked to.
            os.register_at_fork(before=partial(pause, PAUSE_SOFT))
