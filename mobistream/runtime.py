"""The parts of a running endpoint: the order in which they start, and in which they stop."""

from collections.abc import Callable, Sequence

from mobistream.bridge.bridges import Bridges
from mobistream.bridge.forwarder import Forwarder
from mobistream.config import Config
from mobistream.discovery.directory import Directory
from mobistream.fleet.enforcement import Enforcement
from mobistream.fleet.membership import Membership
from mobistream.fleet.storage import StoredRoster
from mobistream.identity import Identity
from mobistream.links.manager import LinkManager
from mobistream.peers.channel import Channel
from mobistream.peers.driver import Allows
from mobistream.peers.finder import Network
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Loss
from mobistream.saved import SavedRuntime
from mobistream.serial.lines import Lines
from mobistream.server import Services
from mobistream.settings import Settings
from mobistream.stream import Stream, Streams
from mobistream.streams.admission import Admission
from mobistream.streams.opening import Opening
from mobistream.streams.saving import Saving
from mobistream.streams.shutdown import SHUTDOWN, Shutdown
from mobistream.streams.status import Status
from mobistream.tasks import Tasks


class Runtime:
    """Built on links that have started. To stop it, `leave` and then `aclose`."""

    def __init__(
        self,
        identity: Identity,
        links: LinkManager,
        lines: Lines,
        config: Config,
        settings: Settings,
    ) -> None:
        own_id = identity.id
        self.links, self.lines, self._own_id = links, lines, own_id
        self.streams: Streams = {}
        self.handlers = Tasks()
        self.bridges = Bridges(links.host)
        self.forwarders: list[Forwarder] = []
        self._directory = directory = Directory(links, config.nameservers, settings.heartbeat)
        network = Network(links, lines, directory)
        self.services = Services(own_id, links, directory)
        roster = config.members if isinstance(config.members, StoredRoster) else None
        describe = roster.describe if roster else str
        admission = Admission(links, self.services, self.streams, settings, describe)

        def why_refused(id: str, service: str) -> str:
            return roster.why_refused(id, own_id, service) if roster else ""

        # A member gets a relay even without a grant, so that it can be told so.
        directory.consents = lambda id: (
            id in directory.watched
            or bool(roster and id in roster.members)
            or admission.serves_any_to(id)
        )
        self.membership = Membership(roster, identity, config, links, directory) if roster else None
        exchange = self.membership.exchange if self.membership else None
        self._table = Table(
            network, settings, config.name_of, admission.on_open, why_refused, exchange
        )
        if self.membership:
            enforcement = Enforcement(
                own_id, self.membership.roster, config, self._table, self.streams
            )
            self.membership.on_change.append(enforcement.on_change)
        self.opening = Opening(own_id, network, self._table, self.streams, settings)
        self._shutdown = Shutdown(self._table, self.streams, settings.linger)
        self.opening.on_loss = self._shutdown.note_loss
        self._saving = Saving(self._table, admission, self.opening)
        status = Status(
            links, directory, self.services, self.streams, self.opening, self.forwarders
        )
        links.tasks.start(links.host.serve_status(status.answer))

    def check_access(self) -> None:
        self._table.check_access()

    def save(self, channels: Sequence[Channel]) -> SavedRuntime:
        """It holds only until the loop's next turn, when a link may send or receive again."""
        moves, lines = self.links.monitor.address_update.moves, tuple(self.lines.addresses)
        drivers, saved_channels = self._saving.save(channels)
        return SavedRuntime(
            self._own_id,
            self.links.instance,
            moves,
            self._directory.serial,
            lines,
            drivers,
            self._table.endings.save(),
            saved_channels,
            tuple(self._table.endings.unconfirmed),
        )

    def restore(self, saved: SavedRuntime, allows: Callable[[str], Allows]) -> list[Stream]:
        """Call this before the loop's next turn, or peers hear that their streams are lost."""
        self._directory.serial = saved.serial
        return self._saving.restore(saved, allows)

    def abandon(self, loss: Loss) -> None:
        """End the sessions of a `restore` that has failed."""
        self._table.abandon(loss)

    async def leave(self, *, in_good_order: bool) -> None:
        """End every stream while the network still works, so that streams can resume meanwhile."""
        try:
            self.services.stop_serving()
            if in_good_order:
                await self.bridges.wind_down()  # first, as it writes to the streams
                await self._shutdown.deliver()
                if self.membership:
                    await self.membership.exchange.finish()
        finally:
            await self._shutdown.close_sessions()

    async def aclose(self) -> None:
        """The network goes first, so that nothing new reaches the application's tasks."""
        self._table.give_up(SHUTDOWN)
        self._directory.close()
        await self.links.aclose()
        await self.lines.aclose()
        await self.bridges.aclose()
        await self.handlers.aclose()
