"""An endpoint's file descriptors: how many may go to dials, and keeping some for resuming."""

import os
import resource
from collections.abc import Callable
from math import inf

COUNT_EVERY, COUNT_WHEN_FULL = 1.0, 0.05


def max_dials() -> int:
    """Of each of the two kinds."""
    return min(max(_limit() // 16, 8), 256)


def max_strangers() -> int:
    """Incoming links that are not yet known to be for a stream, as every resume is at first."""
    return min(2 * max_dials(), 256)


class Descriptors:
    """Admits a stream only if enough descriptors stay free for dials and pending connections.

    Counting them takes time, so between counts each new stream is assumed to take two. So is each
    of the `promised` streams, which have been admitted and have yet to open their sockets.
    """

    def __init__(self) -> None:
        self._spare = 0
        self._count_at = -inf

    def admit_stream(self, now: float, promised: Callable[[], int]) -> bool:
        if now >= self._count_at:
            reserve = 2 * max_dials() + max_strangers()
            self._spare = _limit() - _in_use() - 2 * promised() - reserve
            self._count_at = now + (COUNT_EVERY if self._spare > 0 else COUNT_WHEN_FULL)
        if self._spare <= 0:
            return False
        self._spare -= 2
        if self._spare <= 0:
            self._count_at = now
        return True


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft if soft > 0 else 1 << 20


def _in_use() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except (FileNotFoundError, PermissionError):  # a sandbox hides them
        return 0
    except OSError:  # not even one is left
        return _limit()
