"""Getting through paths that drop large packets without a word, by using smaller TCP segments.

A stalled handshake is raced against one with smaller segments, and the outcome is remembered.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from math import inf
from typing import Generic, TypeVar

from mobistream import log
from mobistream.links.link import HANDSHAKE_TIMEOUT, Link
from mobistream.protocol.codec import ProtocolError
from mobistream.tasks import Tasks

# The first fits IPv6's smallest MTU, and the second IPv4's.
SMALL, SMALLEST = 1200, 536
SMALLER = {None: SMALL, SMALL: SMALLEST}
STALLED_AFTER = 0.4  # Within this and two round trips, TCP makes good a single loss.
MAX_RACES = 8  # Each takes a descriptor more.
STALLS_WITHIN = 1.5  # A link that carries no data stalls within this and six round trips.
REMEMBER_FOR, MAX_REMEMBERED = 3600.0, 1024

Hop = tuple[str | None, str | None]  # It is our IP address, and the other end's or None for any.
Connect = Callable[[int | None], Awaitable[Link]]
T = TypeVar("T")


class SegmentSizes:
    """Owns what an endpoint has learnt of the segment size that each hop passes."""

    def __init__(self, tasks: Tasks) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks
        self._sizes = _Cache[int | None]()
        self._stalls = _Cache[float]()
        self._small_until = _Cache[float]()
        self._racing: set[tuple[Hop, int]] = set()

    def size_for(self, hop: Hop) -> int | None:
        """None means full segments."""
        return self._sizes.get(hop, None) or self._sizes.get((hop[0], None), None)

    async def secure(self, hop: Hop, connect: Connect) -> Link:
        """Give a link that has had its handshake. `connect` takes a segment size."""
        size, small_until = self.size_for(hop), self._small_until.get(hop, -inf)
        if self._loop.time() < small_until:
            size = size or SMALL
        link = await self._secure(hop, connect, size)
        if self._loop.time() < small_until and self._remember(hop, SMALL):
            self._log(hop)
        elif size is None and self.size_for(hop) is None:
            self._sizes.put((hop[0], None), None)  # This network is then not to blame for others.
        return link

    def note_stall(self, link: Link) -> None:
        """`link` has gone silent.

        If two links in a row do, and each time a handshake passes at once, then there is no
        outage, and only data fails to get through.
        """
        link = link.carrier
        if not (link.local and link.next_hop):
            return
        hop, now = (link.local.host, link.next_hop.host), self._loop.time()
        last, at_once = self._stalls.get(hop, now), STALLED_AFTER + 6 * link.round_trip
        never_worked = now - link.spoke_at < STALLS_WITHIN + 6 * link.round_trip
        if never_worked and 0 < link.spoke_at - last < at_once:
            self._small_until.put(hop, now + at_once)
        self._stalls.put(hop, now)

    async def _secure(self, hop: Hop, connect: Connect, size: int | None) -> Link:
        link, patience = await self._connect(connect, size)
        winners: list[Link] = []
        race = self._tasks.start(self._race(hop, connect, size, link, patience, winners))
        try:
            with link.dropped_on_error():
                await link.secured()
            return link
        except OSError:
            if winners:
                return winners.pop()
            raise
        finally:
            race.cancel()
            for unwanted in winners:
                unwanted.drop()

    async def _race(
        self,
        hop: Hop,
        connect: Connect,
        size: int | None,
        stalled: Link,
        patience: float,
        winners: list[Link],
    ) -> None:
        await asyncio.sleep(patience)
        smaller = SMALLER.get(size)
        if not smaller or (hop, smaller) in self._racing or len(self._racing) >= MAX_RACES:
            return
        self._racing.add((hop, smaller))
        try:
            with contextlib.suppress(OSError, ProtocolError):
                winners.append(await self._secure(hop, connect, smaller))
                if self._remember(hop, smaller):
                    self._tasks.start(self._confirm(hop, connect, size))
                stalled.drop()
        finally:
            self._racing.remove((hop, smaller))

    async def _confirm(self, hop: Hop, connect: Connect, larger: int | None) -> None:
        """A brief outage stalls a handshake too, but not the next one."""
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT) as timeout:
                link, patience = await self._connect(connect, larger)
                timeout.reschedule(self._loop.time() + patience)
                with link.dropped_on_error():
                    await link.secured()
        except (OSError, ProtocolError):
            self._log(hop)
        else:
            link.drop()
            self._sizes.put(hop, larger)
            self._sizes.put((hop[0], None), larger)

    async def _connect(self, connect: Connect, size: int | None) -> tuple[Link, float]:
        """Give a link, and the time after which its handshake counts as stalled."""
        started = self._loop.time()
        link = await connect(size)
        return link, STALLED_AFTER + 2 * (self._loop.time() - started)

    def _remember(self, hop: Hop, size: int) -> bool:
        """Return whether that is news."""
        if size >= (self.size_for(hop) or inf):
            return False
        self._sizes.put(hop, size)
        if self._sizes.get((hop[0], None), size):
            self._sizes.put((hop[0], None), SMALL)
        return True

    def _log(self, hop: Hop) -> None:
        size = self.size_for(hop)
        log.info("path drops large packets", source=hop[0], to=hop[1], segment_size=size)


class _Cache(Generic[T]):
    def __init__(self) -> None:
        self._time = asyncio.get_running_loop().time
        # Each has its expiry, and the oldest comes first.
        self._entries: dict[Hop, tuple[T, float]] = {}

    def get(self, hop: Hop, default: T) -> T:
        value, expires_at = self._entries.get(hop, (default, 0.0))
        return value if self._time() < expires_at else default

    def put(self, hop: Hop, value: T) -> None:
        self._entries.pop(hop, None)
        self._entries[hop] = value, self._time() + REMEMBER_FOR
        if len(self._entries) > MAX_REMEMBERED:
            del self._entries[next(iter(self._entries))]
