"""The library's log: events with fields, on the standard logger `mobistream`.

It is silent until the application configures logging. The commands render it with structlog,
which is too slow to import for every program that only wants a stream.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable

logger = logging.getLogger("mobistream")
logger.addHandler(logging.NullHandler())

LINES_A_MINUTE, LINES_A_MINUTE_PER_PEER = 100, 5


class Event:
    """A log message that keeps its fields, for structured handlers."""

    def __init__(self, name: str, fields: dict[str, object]) -> None:
        self.name = name
        self.fields = fields

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{key}={value!r}" for key, value in self.fields.items())])


def _log(level: int, name: str, /, **fields: object) -> None:
    if logger.isEnabledFor(level):
        logger.log(level, Event(name, fields), stacklevel=2)


debug = functools.partial(_log, logging.DEBUG)
info = functools.partial(_log, logging.INFO)
warning = functools.partial(_log, logging.WARNING)


class LogLimiter:
    """Limits the log lines that peers can cause, so that they can't fill the disk."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lines: Counter[str] = Counter()
        self._minute_ends = 0.0

    def allows(self, peer_id: str) -> bool:
        if (now := self._clock()) >= self._minute_ends:
            self._lines, self._minute_ends = Counter(), now + 60
        if self._lines[peer_id] >= LINES_A_MINUTE_PER_PEER or self._lines.total() >= LINES_A_MINUTE:
            return False
        self._lines[peer_id] += 1
        if self._lines.total() == LINES_A_MINUTE:
            warning("too many refusals, logging no more for up to a minute")
        return True
