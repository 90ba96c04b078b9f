"""An endpoint's serial lines. Each is opened once, for listening and for every peer."""

import asyncio
import os
from typing import TYPE_CHECKING

from mobistream.links.link import HANDSHAKE_TIMEOUT, Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import Route
from mobistream.protocol.addresses import LineAddress
from mobistream.protocol.frames import SESSION

if TYPE_CHECKING:
    from mobistream.serial.driver import LineDriver

EPOCHS_A_RELOAD = 1 << 16


class Lines:
    def __init__(self, links: LinkManager, reloads: int = 0) -> None:
        self._epoch = reloads * EPOCHS_A_RELOAD  # as our name on a line stays the same
        self._links = links
        self._drivers: dict[LineAddress, LineDriver] = {}
        self._opening = asyncio.Lock()

    @property
    def addresses(self) -> list[LineAddress]:
        return list(self._drivers)

    async def open(self, address: LineAddress, *, required: bool = True) -> LineAddress:
        """Open a device that the user named, and return the address that it was first opened by.

        If it is not `required`, a failure counts as its first outage.
        """
        from mobistream.serial.driver import LineDriver  # most programs never need the protocol

        links = self._links
        async with self._opening:
            if known := self._known_as(address):
                return known
            driver = LineDriver(
                address,
                links.instance,
                self._epoch,
                links.host.open_device,
                links.incoming,
                lambda: links.on_event(NetworkEvent.LINE_ANSWERED),
            )
            await driver.start(required=required)
            self._drivers[address] = driver
            return address

    async def dial(self, address: LineAddress, peer_id: str) -> Link:
        """Dial over an open line. The time limit starts when the handshake gets its turn."""
        link = self._links.outgoing(peer_id, SESSION)
        with link.dropped_on_error():
            await self._drivers[address].connect(link)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT + link.slowness):
                await link.secured()
        return link

    def leading_to(self, instance: bytes) -> list[LineAddress]:
        """The lines whose other end claims to be `instance`."""
        return [at for at, driver in self._drivers.items() if driver.far_name == instance]

    def problem(self, route: Route) -> str:
        return self._drivers[route.place].problem if isinstance(route.place, LineAddress) else ""

    async def aclose(self) -> None:
        async with self._opening:
            await asyncio.gather(*(driver.aclose() for driver in self._drivers.values()))

    def _known_as(self, address: LineAddress) -> LineAddress | None:
        for known in self._drivers:
            if os.path.realpath(known.device) == os.path.realpath(address.device):
                if known.baud != address.baud:
                    raise ValueError(f"{address.device} is in use at {known.baud} baud already")
                return known
        return None
