"""One endpoint's links: listening for them, and dialling them."""

import asyncio
from collections.abc import Callable, Sequence

from mobistream.identity import Identity
from mobistream.links.host import Host, Listener
from mobistream.links.limits import BACKGROUND_ROUNDS, DialLimit
from mobistream.links.link import Link
from mobistream.links.monitor import NetworkMonitor
from mobistream.links.tasks import Tasks
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec
from mobistream.protocol.frames import SESSION


class LinkManager:
    def __init__(self, host: Host, identity: Identity) -> None:
        self.host = host
        self.instance, self._unregister = host.register()
        self.tls_context = TlsContext(identity, self.instance)
        self.tasks = Tasks()
        self.monitor = NetworkMonitor(host, lambda: self.listening)
        self.dials, self.background_dials = DialLimit(), DialLimit(BACKGROUND_ROUNDS)
        self.on_accepted: Callable[[Link], None] = Link.drop
        self._listeners: list[Listener] = []
        self._source: Address | None = None

    @property
    def listening(self) -> list[Address]:
        return [listener.address for listener in self._listeners]

    async def start(self, addresses: Sequence[Address]) -> None:
        for address in addresses:
            self._listeners.append(await self.host.listen(address, self.incoming))
        self.monitor.start()

    async def aclose(self) -> None:
        self._close_listeners()
        self.monitor.close()
        await self.tasks.aclose()
        self._unregister()
        await asyncio.sleep(0)  # transports close on the next turn of the loop

    def is_dead(self, instance: bytes) -> bool:
        return self.host.is_dead(instance, self.instance)

    def incoming(self) -> Link:
        """A link for a connection that another end has made."""
        return Link(self.tls_context, SESSION, on_connected=self._accepted)

    def outgoing(self, peer_id: str, codec: Codec) -> Link:
        return Link(self.tls_context, codec, expect=peer_id, on_connected=self.monitor.track)

    async def dial(self, address: Address, peer_id: str, codec: Codec) -> Link:
        """A link to the holder of `peer_id` at an IP address."""
        link, source = self.outgoing(peer_id, codec), self._source
        pinned = source.host if source and (":" in source.host) == (":" in address.host) else None
        with link.dropped_on_error():
            await self.host.connect(address, link, pinned)
            await link.secured()
        return link

    async def migrate(self, to: Address | None) -> None:
        """Act as if the address had changed, and with `to`, change it."""
        if to is not None:
            await self._relocate(to)
        self.monitor.break_all()

    async def _relocate(self, to: Address) -> None:
        if not self._listeners:
            (trial := await self.host.listen(Address(to.host, 0), self.incoming)).close()
            to = trial.address
        elif [to] != self.listening:
            listener = await self.host.listen(to, self.incoming)
            self._close_listeners()
            self._listeners, to = [listener], listener.address
        self._source = None if to.is_wildcard else to

    def _close_listeners(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def _accepted(self, link: Link) -> None:
        self.monitor.track(link)
        self.on_accepted(link)
