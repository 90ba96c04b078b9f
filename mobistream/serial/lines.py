"""An endpoint's serial lines. Each is opened once, for listening and for every peer."""

import asyncio
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from mobistream.links.acceptor import HANDSHAKE_TIMEOUT
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.routes import Route
from mobistream.links.tasks import Tasks
from mobistream.protocol.addresses import LineAddress
from mobistream.protocol.frames import STREAM

if TYPE_CHECKING:
    from mobistream.serial.driver import LineDriver


class Lines:
    def __init__(self, links: LinkManager) -> None:
        self.on_answer: Callable[[], None] = lambda: None  # `leading_to` has more to say
        self._links = links
        self._carriers: dict[LineAddress, LineDriver] = {}
        self._opening = asyncio.Lock()
        self._tasks = Tasks()

    @property
    def addresses(self) -> list[LineAddress]:
        return list(self._carriers)

    async def open(self, address: LineAddress, *, required: bool = True) -> LineAddress:
        """Open a device that the user named, and give the address that it goes by from now on.

        If it is not `required`, a failure counts as its first outage.
        """
        from mobistream.serial.driver import LineDriver  # most programs never need the protocol

        links = self._links
        async with self._opening:
            if known := self._known_as(address):
                return known
            carrier = LineDriver(
                address,
                links.instance,
                links.host.open_device,
                links.incoming,
                lambda: self.on_answer(),
            )
            try:
                await carrier.port.open()
            except OSError:
                if required:
                    raise
            self._carriers[address] = carrier
            self._tasks.start(carrier.port.keep_open())
            carrier.pump()
            return address

    async def dial(self, address: LineAddress, peer_id: str) -> Link:
        """The time limit starts when the handshake gets its turn."""
        link = self._links.outgoing(peer_id, STREAM)
        with link.dropped_on_error():
            await self._carriers[address].connect(link)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT + link.slowness):
                await link.secured()
        return link

    def leading_to(self, instance: bytes) -> list[LineAddress]:
        """The lines whose other end claims to be `instance`."""
        return [at for at, carrier in self._carriers.items() if carrier.line.far_name == instance]

    def problem(self, route: Route) -> str:
        return (
            self._carriers[route.place].port.problem if isinstance(route.place, LineAddress) else ""
        )

    async def aclose(self) -> None:
        async with self._opening:
            await self._tasks.aclose()
            await asyncio.gather(*(carrier.aclose() for carrier in self._carriers.values()))

    def _known_as(self, address: LineAddress) -> LineAddress | None:
        for known in self._carriers:
            if os.path.realpath(known.device) == os.path.realpath(address.device):
                if known.baud != address.baud:
                    raise ValueError(f"{address.device} is in use at {known.baud} baud already")
                return known
        return None
