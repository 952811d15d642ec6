"""The package's logger. A first call can pause for a search, so its lines show even where logging was never set up."""

import logging
import sys
from functools import lru_cache

from eigh_autotune.foundation import settings
from eigh_autotune.foundation.interruptions import pass_on

logger = logging.getLogger("eigh_autotune")


class _UnlessHandled(logging.StreamHandler):
    """Writes to standard error for as long as the application has no handler of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers and logger.propagate:
            self.stream = sys.stderr  # It may have been redirected since.
            super().emit(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if error := sys.exception():
            pass_on(error)
        super().handleError(record)


_handler = _UnlessHandled()
_handler.setFormatter(logging.Formatter("eigh_autotune: %(message)s"))
logger.addHandler(_handler)
logger.addFilter(lambda record: record.levelno > logging.INFO or not settings.current().quiet)
logger.setLevel(logger.level or logging.INFO)


def is_talkative() -> bool:
    return logger.isEnabledFor(logging.INFO) and not settings.current().quiet


@lru_cache(maxsize=1024)
def once(level: int, message: str) -> None:
    """Logs a message the first time that this process has it."""
    logger.log(level, "%s", message)
