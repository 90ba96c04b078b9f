"""One endpoint's links: listening for them, and dialling them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from math import inf

from mobistream.identity import Identity
from mobistream.links.budget import FreeAt
from mobistream.links.link import HANDSHAKE_TIMEOUT, Link
from mobistream.links.monitor import Advertised, NetworkEvent, NetworkMonitor
from mobistream.links.routes import Route
from mobistream.links.segments import Hop, SegmentSizes
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec
from mobistream.protocol.frames import SESSION
from mobistream.protocol.rates import TokenBucket
from mobistream.system.host import BoundPort, DialOptions, Host
from mobistream.system.lifecycle import max_dials
from mobistream.system.proxy import ProxySettings
from mobistream.tasks import Tasks

CONTESTED_TIMEOUT = 3.0  # An attempt gets only this long while others wait.
BACKGROUND_ROUNDS = 20  # So many rounds may start each second, after the first of each need.


class DialLimit:
    """Limits how many attempts its diallers have under way, and how often they start a round."""

    def __init__(self, rounds_a_second: float = inf) -> None:
        self._loop = asyncio.get_running_loop()
        self._free = asyncio.Semaphore(max_dials())
        self._unhurried: dict[asyncio.Timeout, float] = {}  # Each has its start time.
        self._rounds = TokenBucket(rounds_a_second, burst=100)

    def next_round(self) -> float:
        """When the caller's next round may start."""
        now = self._loop.time()
        return now + self._rounds.take(1, now)

    @contextlib.asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Wait for a place, and limit the time for which it is held."""
        while self._free.locked() and self._unhurried:
            timeout, start = self._unhurried.popitem()
            if not timeout.expired():
                timeout.reschedule(start + CONTESTED_TIMEOUT)
        async with self._free, asyncio.timeout(HANDSHAKE_TIMEOUT) as timeout:
            if self._free.locked():
                timeout.reschedule(self._loop.time() + CONTESTED_TIMEOUT)
            else:
                self._unhurried[timeout] = self._loop.time()
            try:
                yield
            finally:
                self._unhurried.pop(timeout, None)


class LinkManager:
    """Owns an endpoint's listeners, its TLS context, and what all of its dials share.

    `on_event` is told of each change of the network, and given each incoming link.
    """

    def __init__(
        self,
        host: Host,
        identity: Identity,
        proxies: ProxySettings | None = None,
        advertised: Advertised | None = None,
        instance: bytes | None = None,
        on_event: Callable[[NetworkEvent | Link], None] = lambda event: None,
    ) -> None:
        self.host, self.on_event = host, on_event
        self.proxies = proxies or ProxySettings()
        self.connections = 0  # We have made this many on the preferred uplink.
        self.needs_proxy = False  # The last link that we dialled and used needed it.
        self._advertised = advertised or Advertised()
        self.instance, self._unregister = host.register(instance)
        self.tls_context = TlsContext(identity, self.instance)
        self.tasks = Tasks()
        self.monitor = NetworkMonitor(host, lambda: self.listening, self._advertised, on_event)
        self.segments = SegmentSizes(self.tasks)
        self.dials, self.background_dials = DialLimit(), DialLimit(BACKGROUND_ROUNDS)
        self.dial_slots: FreeAt = {}
        self._observers: dict[Route, list[Callable[[], None]]] = {}
        self._listeners: list[BoundPort] = []
        self._source: Address | None = None

    @property
    def listening(self) -> list[Address]:
        return [listener.address for listener in self._listeners]

    async def start(self, addresses: Sequence[Address], moves: int = 0) -> None:
        for address in addresses:
            self._listeners.append(await self.host.listen(address, self.incoming))
        self.monitor.start(moves)
        self.tasks.start(self._advertised.follow(self.host, self.monitor.reread))

    async def aclose(self) -> None:
        self._close_listeners()
        self.monitor.close()
        await self.tasks.aclose()
        self._unregister()
        await asyncio.sleep(0)  # Transports close on the next turn of the loop.

    def is_dead(self, instance: bytes) -> bool:
        return self.host.is_dead(instance, self.instance)

    def incoming(self, route: Route | None = None) -> Link:
        """A link on which the other end speaks first."""
        return Link(self.tls_context, SESSION, route=route, on_connected=self._accepted)

    def outgoing(self, peer_id: str, codec: Codec, route: Route | None = None) -> Link:
        return Link(
            self.tls_context, codec, expect=peer_id, route=route, on_connected=self.monitor.track
        )

    def backups_for(self, route: Route) -> list[str]:
        """The other uplinks that `route` could take. There are none after `migrate(to)`."""
        if route.path.is_narrow or route.name or self._source:
            return []
        return self.monitor.backups_for(route.next_hop.host)

    def needs_nat64(self, route: Route) -> bool:
        """Is its next hop an IPv4 address that we have no route to, while we have IPv6?"""
        ip = None if route.path.is_narrow else route.next_hop.ip
        return bool(ip and ip.version == 4 and self.monitor.has_only_ipv6_for(str(ip)))

    async def dial(self, route: Route, peer_id: str, codec: Codec) -> Link:
        """A link to the holder of `peer_id`, by a route that needs no look-up."""
        connect = functools.partial(self.connect, route, peer_id, codec)
        return await self.segments.secure(self.hop_of(route), connect)

    @contextlib.contextmanager
    def observing(self, route: Route, on_connection: Callable[[], None]) -> Iterator[None]:
        """Tell of each TCP connection that is made on `route`, as one dial may make several."""
        (observers := self._observers.setdefault(route, [])).append(on_connection)
        try:
            yield
        finally:
            observers.remove(on_connection)
            if not observers:
                del self._observers[route]

    def hop_of(self, route: Route) -> Hop:
        ip = route.next_hop.host
        return self._pinned_source(ip) or self.monitor.source_for(ip, route.interface), ip

    async def connect(
        self, route: Route, peer_id: str, codec: Codec, segment_size: int | None = None
    ) -> Link:
        """The first half of `dial`: a link whose handshake has only begun."""
        link = self.outgoing(peer_id, codec, route)
        source = self._pinned_source(route.next_hop.host)
        with link.dropped_on_error():
            proxy = route.proxy and replace(route.proxy, address=route.next_hop)
            options = DialOptions(source, route.interface, segment_size, proxy)
            await self.host.connect(route.address if proxy else route.next_hop, link, options)
        self.connections += route.interface is None
        for on_connection in self._observers.get(route, ()):
            on_connection()
        return link

    async def connect_beside(self, other: Link, route: Route, peer_id: str | None) -> Link:
        """Connect from the port of an `other` link. Without `peer_id`, be the TLS server."""
        assert other.local
        other.share_port()
        link = self.outgoing(peer_id, SESSION, route) if peer_id else self.incoming(route)
        size, local = self.segments.size_for(self.hop_of(route)), other.local
        with link.dropped_on_error():
            options = DialOptions(local.host, route.interface, size, source_port=local.port)
            await self.host.connect(route.address, link, options)
            if peer_id:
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

    def _pinned_source(self, ip: str) -> str | None:
        source = self._source
        return source.host if source and (":" in source.host) == (":" in ip) else None

    def _close_listeners(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def _accepted(self, link: Link) -> None:
        self.monitor.track(link)
        self.on_event(link)
