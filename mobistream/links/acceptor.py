"""Where strangers wait until they have shown a key, and been let in."""

import asyncio
import ipaddress
from collections.abc import Callable
from typing import Any

from mobistream import log
from mobistream.errors import describe
from mobistream.links.link import HANDSHAKE_TIMEOUT, Link
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.rates import TokenBucket
from mobistream.system.lifecycle import max_strangers
from mobistream.tasks import Tasks, Timer

FAILURE_RATE = 100  # So many handshakes a second may lead to nothing. Each takes a millisecond.

BySource = dict[object, dict[Link, None]]


class Acceptor:
    """Owns each incoming link until it is `release`d, and calls `on_greeting(link, first_frame)`.

    Past `max_strangers()`, the source with the most loses its oldest, so a flood or a slow drip
    only crowds out itself. The first half are never dropped, or no honest rush would get in.
    Past `FAILURE_RATE`, handshakes wait, and their sources take turns.
    """

    def __init__(self, tasks: Tasks, on_greeting: Callable[[Link, Any], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks
        self._on_greeting = on_greeting
        self._most = max_strangers()
        self._time_limits: dict[Link, asyncio.TimerHandle] = {}  # Every stranger's link has one.
        self._protected: set[Link] = set()
        self._unprotected: BySource = {}
        self._unstarted: BySource = {}
        self._heard: set[Link] = set()
        self._failures = TokenBucket(FAILURE_RATE, self._most)
        self._next_start = Timer(self._start_some)
        self._log_limiter = log.LogLimiter(self._loop.time)

    def admit(self, link: Link, *, from_proxy: bool = False) -> None:
        """A proxy's link counts as the proxy's, and its handshake waits, until `set_source`."""
        limit = HANDSHAKE_TIMEOUT + link.slowness
        self._time_limits[link] = self._loop.call_later(limit, link.fail, TimeoutError())
        if len(self._protected) < self._most // 2:
            self._protected.add(link)
        else:
            _add(self._unprotected, link)
        link.when_closed(self._forget)
        if not from_proxy:
            self._queue(link)
        if len(self._time_limits) > self._most:
            self._drop_one()

    def set_source(self, link: Link, source: Address | None) -> None:
        """Make `source` the `remote` of a proxy's link, and count the link as that source's."""
        if link in self._time_limits:
            _remove(self._unprotected, link)
            link.remote = source
            if link not in self._protected:
                _add(self._unprotected, link)
            self._queue(link)

    def release(self, link: Link) -> None:
        if link in self._time_limits:
            self._forget(link)
            self._failures.take(-1, self._loop.time())
            self._start_some()

    def _queue(self, link: Link) -> None:
        _add(self._unstarted, link)
        self._start_some()
        if link in self._unstarted.get(_source_of(link), ()):
            link.pause_reading()

    def _drop_one(self) -> None:
        """To waste no work, an answered one goes first, and then one that has not started."""
        crowds, unstarted = self._unprotected, self._unstarted
        source = max(crowds, key=lambda source: (len(crowds[source]), source in unstarted))
        waiting = unstarted.get(source, ())
        link = max(crowds[source], key=lambda link: (link in self._heard, link in waiting))
        self._forget(link)
        link.fail(ConnectionAbortedError("too many handshakes at once"))

    def _start_some(self) -> None:
        now = self._loop.time()
        while self._unstarted:
            if wait := self._failures.take(0, now):
                self._next_start.set(now + wait)
                return
            self._failures.take(1, now)
            source = next(iter(self._unstarted))
            self._unstarted[source] = links = self._unstarted.pop(source)
            _remove(self._unstarted, link := next(iter(links)))
            self._tasks.start(self._hear(link))
        self._next_start.cancel()

    async def _hear(self, link: Link) -> None:
        try:
            with link.dropped_on_error(unless=ProtocolError):
                greeting = await link.receive()
                if link.round_trip > HANDSHAKE_TIMEOUT + link.slowness:
                    raise TimeoutError  # We were frozen, and that would pass for the path's delay.
        except ProtocolError as error:
            if self._log_limiter.allows(peer := link.peer_id):
                log.info("link refused", peer=peer, source=str(link.remote), cause=str(error))
        except OSError as error:
            log.debug("handshake failed", source=str(link.remote), cause=describe(error))
        else:
            if link in self._time_limits:
                self._heard.add(link)
            self._on_greeting(link, greeting)

    def _forget(self, link: Link) -> None:
        if time_limit := self._time_limits.pop(link, None):
            time_limit.cancel()
            self._protected.discard(link)
            self._heard.discard(link)
            _remove(self._unprotected, link)
            _remove(self._unstarted, link)
            if not self._unstarted:
                self._next_start.cancel()


def _add(groups: BySource, link: Link) -> None:
    groups.setdefault(_source_of(link), {})[link] = None


def _remove(groups: BySource, link: Link) -> None:
    if link in groups.get(source := _source_of(link), ()):
        del groups[source][link]
        if not groups[source]:
            del groups[source]


def _source_of(link: Link) -> object:
    ip = link.remote and link.remote.ip
    # One IPv6 host has a whole /64 to choose from.
    return ip.packed[:8] if isinstance(ip, ipaddress.IPv6Address) else ip
