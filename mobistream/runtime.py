"""The parts of a running endpoint: the order in which they start, and in which they stop."""

from mobistream.config import Config
from mobistream.discovery.directory import Directory
from mobistream.links.manager import LinkManager
from mobistream.links.tasks import Tasks
from mobistream.serial.lines import Lines
from mobistream.settings import Settings
from mobistream.streams.admission import Admission
from mobistream.streams.bridges import Bridges
from mobistream.streams.opening import Opening
from mobistream.streams.services import Services
from mobistream.streams.shutdown import Shutdown
from mobistream.streams.status import Status
from mobistream.streams.table import Table
from mobistream.streams.unseen import UnseenLosses


class Runtime:
    """Built on a presence that has started. To stop it, `leave` and then `aclose`."""

    def __init__(
        self, own_id: str, links: LinkManager, lines: Lines, config: Config, settings: Settings
    ) -> None:
        self.links, self.lines = links, lines
        self.handlers = Tasks()
        self.bridges = Bridges(settings.linger)
        self._directory = directory = Directory(links, config.nameservers, settings.heartbeat)
        self.services = services = Services(own_id, links, directory)
        self.table = table = Table(links, lines, directory, settings, config.name_of)
        unseen = UnseenLosses()
        self.opening = Opening(own_id, links, directory, table, unseen, settings)
        self._departure = Shutdown(table, unseen, settings.linger)
        Admission(links, directory, services, table, settings).start()
        status = Status(links, directory, services, table)
        links.tasks.start(links.host.serve_status(status.answer))

    async def leave(self, *, in_good_order: bool) -> None:
        """End every stream while the network still works, so that streams can resume meanwhile."""
        try:
            self.services.stop_serving()
            if in_good_order:
                stranded = await self.bridges.wind_down()  # first, as it writes to the streams
                await self._departure.deliver()
                if stranded:
                    raise stranded
        finally:
            await self._departure.say_farewell()

    async def aclose(self) -> None:
        """The network goes first, so that nothing new reaches the application's tasks."""
        self.table.shut()
        self._directory.close()
        self.services.stop_serving()
        await self.links.aclose()
        await self.lines.aclose()
        await self.bridges.aclose()
        await self.handlers.aclose()
