"""Why one of our kernels cannot be used on a machine, and what its owner can do about it."""

from enum import Enum
from typing import NoReturn

import torch

from eigh_autotune.foundation.interruptions import pass_on


class Failure(Enum):
    """What went wrong, and the remedy."""

    COMPILING = (
        "did not compile",
        "Triton needs a C compiler and Python's headers (on Debian, gcc and python3-dev). If it has them, "
        "upgrade eigh_autotune, or install a release of torch that its README lists.",
    )
    LAUNCHING = (
        "could not be launched",
        "They need a whole card or MIG slice, with no limit set by MPS, and a driver as new as torch's CUDA.",
    )
    PROVING = (
        "failed their proof",
        "Upgrade eigh_autotune, or install a release of torch that its README lists. "
        "After `eigh-tune clear` the proof is run again.",
    )


class KernelError(RuntimeError):
    """Dispatch takes the next solver, unless this one was forced or a graph is being captured."""

    failure: Failure

    @classmethod
    def of(cls, failure: Failure, cause: str) -> "KernelError":
        what, remedy = failure.value
        error = cls(f"eigh_autotune's kernels {what} ({cause}). {remedy}")
        error.failure = failure
        return error


def blame_kernels(failure: Failure, error: Exception) -> NoReturn:
    """Raises `error` as a `KernelError`, unless it says nothing of the kernels.

    A lack of memory does not, and a rank that took it for a verdict would part ways with its replicas.
    """
    pass_on(error)
    if isinstance(error, KernelError | torch.OutOfMemoryError):
        raise error
    cause: BaseException = error
    while cause.__cause__:  # Triton wraps an error once for each function around it, and quotes their source.
        cause = cause.__cause__
    text = " ".join(str(cause).split())
    if "out of memory" in text:
        raise torch.OutOfMemoryError(text) from error
    raise KernelError.of(failure, f"{type(cause).__name__}: {text[-300:]}") from error
