"""Leaving the relay by TCP hole punching. docs/spec/protocol.md has the exchange.

Each end learns from the relay at which address and port its link arrives. They tell each other, and
then connect to each other at once from the ports of those links. A router that gives both
connections the same outside port takes the other end's SYN for an answer, and lets it in.
"""

import asyncio
import contextlib
from collections.abc import Callable

from mobistream import log
from mobistream.driver import Driver, DriverEvent
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Found, Route
from mobistream.protocol.addresses import Address, candidates
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.connection import Use
from mobistream.protocol.frames import PUNCH, Punch
from mobistream.protocol.rates import TokenBucket
from mobistream.protocol.session import Resumed

HEAD_START = 0.2  # Plain dials to the peer get to go first.
# We try for so many seconds and round trips, which covers one repeat of a lost SYN.
TIME_LIMIT, TIME_LIMIT_ROUND_TRIPS = 1.5, 3
RETRY_AFTER = 0.2  # A router may refuse a SYN that comes before its own side's.
# A pair of routers gets a try a minute after the first few, and none for an hour after a failure.
TRY_RATE, TRY_BURST, FAILURE_COST = 1 / 60, 4, 60
MAX_REMEMBERED = 4096


class PunchHistory:
    """Owns what an endpoint has tried between each pair of outside IP addresses."""

    def __init__(self) -> None:
        self._tries: dict[tuple[str, str], TokenBucket] = {}

    def tries(self, ours: Address, theirs: Address) -> TokenBucket:
        tries = self._tries.setdefault((ours.host, theirs.host), TokenBucket(TRY_RATE, TRY_BURST))
        if len(self._tries) > MAX_REMEMBERED:
            del self._tries[next(iter(self._tries))]
        return tries


class Puncher:
    """Owns one session's attempt, of which each relayed link gets at most one.

    The initiator proposes, is the new link's TLS client, and gives it to `on_link`.
    """

    def __init__(
        self,
        driver: Driver,
        links: LinkManager,
        history: PunchHistory,
        on_link: Callable[[Link, Route], None],
    ) -> None:
        self._driver, self._links, self._history, self._on_link = driver, links, history, on_link
        self._task: asyncio.Task[None] | None = None
        self._link: Link | None = None  # The attempt is for this one.
        self._proposed = self._tried = False

    def on_event(self, event: DriverEvent) -> None:
        if self._link is not self._driver.link:
            self.close()
            self._link = self._driver.link
        if not (outer := self._outer()):
            return
        match event:
            case Resumed() | Use.BUSY if self._driver.initiator and not self._proposed:
                self._proposed = True
                self._task = self._links.tasks.start(self._propose(outer))
            case Punch(address) if not self._tried:
                self._tried = True
                for theirs in candidates([address], source=None):
                    self._task = self._links.tasks.start(self._punch(outer, theirs))

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._task, self._proposed, self._tried = None, False, False

    def _outer(self) -> Link | None:
        """The session's link to a relay, if we can punch from its port."""
        connection, link = self._driver.connection, self._driver.link
        outer = link and link.outer
        if not (outer and outer.route and outer.seen_as and PUNCH in connection.parameters.agreed):
            return None
        is_own_port = not (outer.route.proxy or outer.route.nat64)
        return outer if is_own_port and connection.streams else None

    async def _propose(self, outer: Link) -> None:
        assert outer.seen_as
        await asyncio.sleep(HEAD_START)
        self._driver.notify(Punch(outer.seen_as))

    async def _punch(self, outer: Link, theirs: Address) -> None:
        assert outer.seen_as and outer.route
        driver, tries = self._driver, self._history.tries(outer.seen_as, theirs)
        if not tries.try_take(driver.loop.time()):
            return
        round_trip = driver.session.round_trip.lowest
        if not driver.initiator:
            driver.notify(Punch(outer.seen_as))
            await asyncio.sleep(round_trip / 2)  # Both SYNs then leave as our answer arrives.
        route = Route(theirs, interface=outer.route.interface, found=Found.PUNCH)
        try:
            async with asyncio.timeout(TIME_LIMIT + TIME_LIMIT_ROUND_TRIPS * round_trip):
                link = await self._connect(outer, route)
        except (OSError, ProtocolError) as error:
            tries.take(FAILURE_COST + TRY_BURST, driver.loop.time())
            log.debug("hole punching failed", peer=driver.peer_id, cause=describe(error))
        else:
            if driver.initiator:
                self._on_link(link, route)

    async def _connect(self, outer: Link, route: Route) -> Link:
        expected = self._driver.peer_id if self._driver.initiator else None
        while True:
            with contextlib.suppress(ConnectionRefusedError):
                return await self._links.connect_beside(outer, route, expected)
            await asyncio.sleep(RETRY_AFTER)
