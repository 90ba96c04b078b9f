"""The library's log, which is events with fields, and keeping secrets out of what is shown.

It uses the standard logger `mobistream`, and is silent until the application configures logging.
The commands render it with structlog, which is too slow to import for every program.
"""

import functools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable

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

    def __init__(
        self,
        clock: Callable[[], float],
        most: int | None = None,
        too_many: str = "too many refusals, logging no more for up to a minute",
    ) -> None:
        self._clock, self._most, self._too_many = clock, most, too_many
        self._lines: Counter[str] = Counter()
        self._minute_ends = 0.0

    def allows(self, peer_id: str) -> bool:
        if (now := self._clock()) >= self._minute_ends:
            self._lines, self._minute_ends = Counter(), now + 60
        most = self._most or LINES_A_MINUTE
        if self._lines[peer_id] >= LINES_A_MINUTE_PER_PEER or self._lines.total() >= most:
            return False
        self._lines[peer_id] += 1
        if self._lines.total() == most:
            warning(self._too_many)
        return True


# A token is read with any punctuation or white space in it, even in its prefix.
_TOKEN = re.compile(r"(?ais)(m\W*o\W*b\W*i\W*(?:\d\W*)+_).*")


def redacted(arguments: Iterable[str]) -> list[str]:
    """Mask each URL's login, of which even the user may be a secret, and each fleet's token."""
    masked = (re.sub(r"(?s)^([^:]*:(?://)?).*@", r"\1***@", each) for each in arguments)
    return [_TOKEN.sub(r"\1***", each) for each in masked]


def without_tokens(message: str) -> str:
    """An error may repeat an argument, and a token may have been pasted in its place."""
    return re.sub(r"(?i)(mobi\d+_)[a-z2-7]{20,}", r"\1***", message)
