"""The parts of a running endpoint: how they are joined, and the order in which they stop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from mobistream.bridge.bridges import Bridges
from mobistream.bridge.forwarder import BaseForwarder
from mobistream.bridge.udp import UdpBridges
from mobistream.config import Config
from mobistream.discovery.directory import Directory
from mobistream.discovery.lan import Lan
from mobistream.fleet import entries as e
from mobistream.fleet.membership import Membership
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.peers.finder import Ways
from mobistream.peers.table import Table, never_raised
from mobistream.protocol.reasons import Loss, Reason
from mobistream.serial.lines import Lines
from mobistream.server import Services
from mobistream.settings import Settings
from mobistream.status import Status
from mobistream.stream import LiveStream
from mobistream.system.local import Place
from mobistream.tasks import Tasks

# We stay this many seconds, and a few round trips, only so that peers hear our `close`.
CLOSE_GRACE, LONGEST_CLOSE_GRACE = 1.0, 15.0
SHUTDOWN = Loss(Reason.SHUTDOWN, by_peer=False)


class Runtime:
    """Owns every part of a running endpoint. To stop it, `leave` and then `aclose`."""

    def __init__(
        self,
        identity: Identity,
        links: LinkManager,
        lines: Lines,
        config: Config,
        settings: Settings,
    ) -> None:
        self.links, self.lines = links, lines
        self.handlers = Tasks()
        self.bridges = Bridges(links.host)
        self.udp_bridges = UdpBridges(links.host.clock)
        self.forwarders: list[BaseForwarder] = []
        self.roster_subscribers: list[Callable[[], None]] = []
        self._own_id, self._config, self._linger = identity.id, config, settings.linger
        self._loop = asyncio.get_running_loop()
        self.directory = directory = Directory(links, settings.heartbeat, self._consents_to_relay)
        roster = config.members if isinstance(config.members, StoredRoster) else None
        self.membership = None
        if roster:
            self.membership = Membership(
                roster, identity, config, links, directory, self._on_roster_change
            )
        else:
            directory.use(config.nameservers)
        self.services = Services(identity.id, links, directory, self.bridges, settings, roster)
        self.lan = Lan(links, identity.id, directory.is_serving) if settings.lan else None
        ways = Ways(links, lines, directory, self.lan)
        exchange = self.membership.exchange if self.membership else None
        self.table = Table(identity.id, ways, settings, config.name_of, self.services, exchange)
        status = Status(self.table, self.services, self.forwarders)
        links.tasks.start(links.host.serve_status(status.answer))

    def on_network_event(self, event: NetworkEvent | Link) -> None:
        if isinstance(event, NetworkEvent):
            self.directory.on_network_event(event)
        if self.lan and event is NetworkEvent.CHANGED:
            self.lan.on_network_change()
        self.table.on_network_event(event)

    @contextlib.asynccontextmanager
    async def forwarding(
        self, forwarder: BaseForwarder, place: Place, any_user: bool
    ) -> AsyncIterator[tuple[str, int]]:
        """Listen, and have `status` show it."""
        async with forwarder.listening(place, any_user=any_user) as address:
            self.forwarders.append(forwarder)
            try:
                yield address
            finally:
                self.forwarders.remove(forwarder)

    # Access

    def check_access(self) -> None:
        for driver in list(self.table.drivers.values()):
            driver.check_access()

    def _consents_to_relay(self, id: str) -> bool:
        """A member gets a relay even without a grant, so that it can be told so."""
        is_member = self.membership and id in self.membership.roster.members
        return bool(is_member) or self.services.serves_any_to(id)

    def _on_roster_change(self, gained: list[e.Entry]) -> None:
        assert self.membership
        self.check_access()
        named = {entry.change.id for entry in gained if isinstance(entry.change, e.Remove)}
        removed = set(filter(self.membership.roster.was_removed, named))
        nicknamed = map(self._config.nickname, self._config.peers)
        removed -= {peer.id for peer in nicknamed if peer} - {self._own_id}
        for stream in list(self.table.streams.values()) if removed else ():
            link = stream.driver and stream.driver.link
            # A stolen device would not end our streams to it by itself. And once we are removed,
            # the relay may be gone before it has carried our peer's refusal.
            is_cut_off = self._own_id in removed and (not link or link.outer)
            if stream.core.opener and (stream.peer_id in removed or is_cut_off):
                stream.lose(Reason.NOT_ALLOWED, "that id was removed from the fleet")
        for subscriber in self.roster_subscribers:
            self._loop.call_soon(subscriber)

    # Leaving

    async def leave(self, *, in_good_order: bool) -> None:
        """End every stream while the network still works, so that streams can resume meanwhile."""
        try:
            self.services.stop_serving()
            if in_good_order:
                # The bridges go first, as they write to the streams.
                await self.bridges.wind_down()
                await self._deliver()
                if self.membership:
                    await self.membership.exchange.finish()
        finally:
            await self._close_sessions()

    async def aclose(self) -> None:
        """The network goes first, so that nothing new reaches the application's tasks."""
        self.table.give_up(SHUTDOWN)
        self.directory.close()
        if self.lan:
            self.lan.close()
        await self.links.aclose()
        await self.lines.aclose()
        await self.bridges.aclose()
        await self.udp_bridges.aclose()
        await self.handlers.aclose()

    async def _deliver(self) -> None:
        """No kernel sends our leftovers after exit, so we stay until the peers hold them.

        A program that writes, closes and leaves must still hear that its bytes were lost.
        """
        streams = list(self.table.streams.values())
        closing = [stream for stream in streams if stream.transport.end_with_endpoint()]
        await asyncio.gather(*map(self._linger_on, closing))
        lost = [stream.error for stream in closing if stream.undelivered and stream.error]
        if errors := never_raised(lost + self.table.unseen_losses):
            raise errors[0]

    async def _linger_on(self, stream: LiveStream) -> None:
        core = stream.core
        core.watched = True

        def has_progressed() -> bool:
            return core.over or (core.sent, core.delivered) != before

        # One without an end of file is aborted along with the sessions, once its bytes are there.
        while not core.over and (core.ending or stream.undelivered):
            before = core.sent, core.delivered
            if not await stream.waiters.within(self._linger, has_progressed):
                stream.lose(Reason.LINGER)

    async def _close_sessions(self) -> None:
        """Abort whatever is left, and give the peers a moment to hear of it."""
        drivers = self.table.drivers.values()
        for stream in list(self.table.streams.values()):
            stream.transport.fail(Reason.SHUTDOWN)
        slowest = max((driver.session.round_trip.smoothed for driver in drivers), default=0)
        await self._close_within(min(CLOSE_GRACE + 4 * slowest, LONGEST_CLOSE_GRACE))
        for driver in drivers:
            driver.connection.stop_draining(SHUTDOWN, LONGEST_CLOSE_GRACE, self._loop.time())
        await self._close_within(LONGEST_CLOSE_GRACE)

    async def _close_within(self, seconds: float) -> None:
        for driver in list(self.table.drivers.values()):
            driver.connection.close(SHUTDOWN, self._loop.time())
            driver.run()
        await self.table.waiters.within(seconds, lambda: not self.table.drivers)
