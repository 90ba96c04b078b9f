"""An endpoint's file descriptors: how many may go to dials, and keeping some for resuming."""

import asyncio
import contextlib
import os
import resource
from collections.abc import AsyncIterator, Callable
from math import inf

from mobistream.links.link import HANDSHAKE_TIMEOUT
from mobistream.protocol.rates import TokenBucket

CONTESTED_TIMEOUT = 3.0  # for an attempt while others wait
BACKGROUND_ROUNDS = 20  # a second, after the first of each need
COUNT_EVERY, COUNT_WHEN_FULL = 1.0, 0.05


def max_dials() -> int:
    """Of each of the two kinds."""
    return min(max(_limit() // 16, 8), 256)


def max_strangers() -> int:
    """Incoming links that are not yet known to be for a stream, as every resume is at first."""
    return min(2 * max_dials(), 256)


class DialLimit:
    def __init__(self, rounds_a_second: float = inf) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = asyncio.Semaphore(max_dials())
        self._unhurried: dict[asyncio.Timeout, float] = {}  # each with its start
        self._rounds = TokenBucket(rounds_a_second, burst=100)

    def next_round(self) -> float:
        """When the caller's next round may start."""
        now = self._loop.time()
        return now + self._rounds.take(1, now)

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Wait for a place, and limit the time for which it is held."""
        while self._free.locked() and self._unhurried:
            timeout, start = self._unhurried.popitem()
            if not timeout.expired():
                timeout.reschedule(start + CONTESTED_TIMEOUT)
        async with self._free, asyncio.timeout(HANDSHAKE_TIMEOUT) as timeout:
            if self._free.locked():
                timeout.reschedule(self._loop.time() + CONTESTED_TIMEOUT)
            else:
                self._unhurried[timeout] = self._loop.time()
            try:
                yield
            finally:
                self._unhurried.pop(timeout, None)


class Descriptors:
    """Admits a stream only if enough descriptors stay free for dials and pending connections.

    Counting them takes time, so between counts each new stream is assumed to take two. So is each
    of the `promised` streams, which have been admitted and have yet to open their sockets.
    """

    def __init__(self) -> None:
        self.promised: Callable[[], int] = lambda: 0
        self._spare = 0
        self._count_at = -inf

    def admit_stream(self, now: float) -> bool:
        if now >= self._count_at:
            reserve = 2 * max_dials() + max_strangers()
            self._spare = _limit() - _in_use() - 2 * self.promised() - reserve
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
