"""A standby link: idle on another uplink, so that a resume on it takes one round trip.

Only the end that dialled it resumes on it. The other end pings it to say that it hears nothing.
"""

import asyncio
import contextlib
from collections.abc import Callable

from mobistream import log
from mobistream.driver import Driver, DriverEvent
from mobistream.errors import describe
from mobistream.links.dialler import Dialler, Goal, Routes
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.peers.finder import Finder
from mobistream.peers.watchdog import Watchdog
from mobistream.protocol import frames as f
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.connection import Use
from mobistream.protocol.rates import NOTICE_BURST, NOTICE_RATE, TokenBucket
from mobistream.protocol.session import Phase, Resumed
from mobistream.tasks import Tasks

ANSWER_TIMEOUT = 5.0  # An idle modem has to wake first.
HEARTBEATS_TO_EXPIRY = 4


class StandbyKeeper(Goal):
    """Owns one session's standby link, at the end that dials it."""

    def __init__(
        self, driver: Driver, finder: Finder, links: LinkManager, watchdog: Watchdog
    ) -> None:
        self.dialler = Dialler(links, self)
        self._driver, self._finder, self._links = driver, finder, links
        # It is ready, or awaits its answer.
        self._kept: tuple[Link, asyncio.Task[None]] | None = None
        self._watchdog = watchdog

    def take(self) -> Link | None:
        """Give up the link for a resume, if it is ready."""
        link = self._driver.standby
        if link:
            self._release()
        return link

    def on_event(self, event: DriverEvent) -> None:
        match event:
            case Resumed(main):
                if self._kept and main.carrier.interface == self._kept[0].carrier.interface:
                    self.close()
                self.dialler.restart()
            case Use.IDLE:
                self.close()
            case Use.BUSY | Phase():
                self.dialler.update()

    def close(self) -> None:
        """Drop the link. Another is dialled if the session has a use for it."""
        if self._kept:
            self._kept[0].drop()
        self._release()

    # The dialler's goal

    def routes(self) -> Routes | None:
        if self._driver.standby or not self._other_uplinks():
            return None
        routes = self._finder.candidates.routes(with_others=False)
        return {route: delay for route, delay in routes.items() if not route.path.is_narrow}

    def backup_delay(self) -> float | None:
        return 0.0

    def wants(self, route: Route) -> bool:
        if self._kept or route.name:
            return not self._kept
        interface = route.interface or self._links.monitor.interface_for(route.next_hop.host)
        return interface in self._other_uplinks()

    async def connect(self, route: Route) -> Link:
        return await self._finder.connect(route)

    def use(self, link: Link, route: Route) -> None:
        self._kept = link, self._links.tasks.start(self._keep(link))

    # Internals

    def _other_uplinks(self) -> set[str]:
        main = self._finder.working_link
        hop = main and main.carrier.next_hop
        if not (main and hop and self._driver.connection.streams) or hop.is_loopback:
            return set()
        return self._links.monitor.uplinks - {main.carrier.interface}

    async def _keep(self, link: Link) -> None:
        driver = self._driver
        try:
            await self._ask(link, f.Standby(driver.id, driver.initiator))
            driver.standby = link
            self._watchdog.alert()
            self.dialler.restart()  # The next one then starts afresh.
            log.debug("standby up", interface=link.carrier.interface, path=str(link.path))
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(driver.connection.parameters.idle_time):
                        await self._until_pong(link)
                await self._ask(link, f.Ping())
        except (OSError, ProtocolError) as error:
            log.debug("standby down", interface=link.carrier.interface, cause=describe(error))
            if driver.standby:
                self.dialler.restart()
            self.close()

    async def _ask(self, link: Link, question: f.Standby | f.Ping) -> None:
        link.send([question])
        async with asyncio.timeout(ANSWER_TIMEOUT + link.round_trip):
            await self._until_pong(link)

    async def _until_pong(self, link: Link) -> None:
        while isinstance(frame := await link.receive(), f.Ping):
            self._watchdog.alert()
        if not isinstance(frame, f.Pong):
            raise ProtocolError(f"{type(frame).__name__} on a standby link")

    def _release(self) -> None:
        if self._kept:
            self._kept[1].cancel()
        self._kept = self._driver.standby = None
        self._watchdog.stop()
        self.dialler.update()


class StandbyHolder:
    """Owns one session's standby link, at the end that was dialled."""

    def __init__(self, driver: Driver, tasks: Tasks) -> None:
        self._driver, self._tasks = driver, tasks
        self._link: Link | None = None

    def hold(self, link: Link, on_resume: Callable[[Link, f.Resume], None]) -> None:
        """It replaces any earlier one, and is given up if the peer resumes on it."""
        self.close()
        self._link = link
        self._tasks.start(self._hold(link, on_resume))

    def ping(self) -> None:
        if self._link:
            self._link.send([f.Ping()])

    def close(self) -> None:
        if self._link:
            self._link.drop()

    async def _hold(self, link: Link, on_resume: Callable[[Link, f.Resume], None]) -> None:
        with contextlib.suppress(OSError, ProtocolError), link.dropped_on_error():
            greeting = await self._answer_until_resume(link)
            if link is self._link:
                self._link = None
            on_resume(link, greeting)

    async def _answer_until_resume(self, link: Link) -> f.Resume:
        driver, pings = self._driver, TokenBucket(NOTICE_RATE, NOTICE_BURST)
        while not pings.take(1, driver.loop.time()):
            if link.room:
                link.send([f.Pong()])
            expiry = HEARTBEATS_TO_EXPIRY * driver.connection.parameters.idle_time
            async with asyncio.timeout(expiry + ANSWER_TIMEOUT):
                frame = await link.receive()
            if isinstance(frame, f.Resume):
                return frame
            if not isinstance(frame, f.Ping):
                raise ProtocolError("expected resume")
        raise ProtocolError(f"more than {NOTICE_RATE} pings a second")
