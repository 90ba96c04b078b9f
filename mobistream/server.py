"""The services that an endpoint offers: who may have a stream, and how many."""

import asyncio
import contextvars
import errno
import functools
from collections.abc import Callable, Iterable

from mobistream import log
from mobistream.bridge.bridges import Bridges
from mobistream.discovery.directory import Directory
from mobistream.fleet.roster import Roster
from mobistream.links.manager import LinkManager
from mobistream.protocol.mux_frames import MAX_SERVICES, Open, OpenFlow, check_service, find_service
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.settings import Settings
from mobistream.stream import LiveStream

# A first window is not charged to the budget, so only this many accepted streams start with
# `Settings.window`. The rest start small, and grow like any other.
MAX_ROOMY, MAX_ROOMY_PER_PEER = 1024, 512

Allows = Callable[[str], bool]


class Server(asyncio.AbstractServer):
    """Closing it refuses new streams. Those that it accepted go on, and still resume."""

    def __init__(
        self,
        service: str,
        factory: Callable[[], asyncio.BaseProtocol],
        allows: Allows,
        max_age: float | None,
        on_close: Callable[["Server"], None],
    ) -> None:
        self.max_age = max_age  # Only a server of datagrams has one.
        self.service = service
        self.factory = factory
        # As in asyncio, callbacks run in the context of whoever started the server.
        self.context = contextvars.copy_context()
        self.allows: Allows = lambda id: self.context.copy().run(allows, id)
        self.sockets = ()
        self.streams: dict[LiveStream, None] = {}
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._loop

    def is_serving(self) -> bool:
        return not self._closed.is_set()

    async def start_serving(self) -> None:
        if not self.is_serving():
            raise RuntimeError(f"the server for {self.service!r} is closed")

    async def serve_forever(self) -> None:
        """As in asyncio, cancelling this closes the server, and closing the server cancels this."""
        await self.start_serving()
        try:
            await self._closed.wait()
        finally:
            self.close()
        raise asyncio.CancelledError

    def close(self) -> None:
        if self.is_serving():
            self._closed.set()
            self._on_close(self)

    async def wait_closed(self) -> None:
        await self._closed.wait()

    def close_clients(self) -> None:
        for stream in list(self.streams):
            stream.transport.close()

    def abort_clients(self) -> None:
        for stream in list(self.streams):
            stream.abort()

    def check_access(self) -> None:
        """Ask `allow` again now, and end the streams of the peers that it no longer lets in."""
        for driver in dict.fromkeys(stream.driver for stream in self.streams):
            if driver:
                driver.check_access()


class Services:
    """Owns an endpoint's servers, and the places of the streams that they have accepted."""

    def __init__(
        self,
        own_id: str,
        links: LinkManager,
        directory: Directory,
        bridges: Bridges,
        settings: Settings,
        roster: Roster | None,
    ) -> None:
        self.servers: dict[str, Server] = {}
        self._own_id, self._links, self._directory = own_id, links, directory
        self._bridges, self._settings, self._roster = bridges, settings, roster
        self._claims: dict[str, Callable[[], None]] = {}
        self._withdrawing = False
        self._admitted: dict[LiveStream, tuple[Allows, Server | None]] = {}
        self._places_by_peer: dict[str, int] = {}
        self._roomy: set[LiveStream] = set()
        self._log_limiter = log.LogLimiter(asyncio.get_running_loop().time)

    # Names

    def add(
        self,
        service: str,
        factory: Callable[[], asyncio.BaseProtocol],
        allows: Allows,
        max_age: float | None,
    ) -> Server:
        """On one machine, an identity serves a name only once."""
        check_service(service)
        if len(self.servers) >= MAX_SERVICES:
            raise ValueError(f"an endpoint serves at most {MAX_SERVICES} names")
        if (release := self._links.host.claim(f"{self._own_id}-{service}")) is None:
            raise OSError(
                errno.EADDRINUSE,
                f"address in use: this identity already serves {service!r} on this machine",
            )
        self._claims[service] = release
        self.servers[service] = server = Server(service, factory, allows, max_age, self._remove)
        self._directory.offer(self.servers)
        return server

    def stop_serving(self) -> None:
        for server in list(self.servers.values()):
            server.close()

    def _remove(self, server: Server) -> None:
        del self.servers[server.service]
        self._claims.pop(server.service)()
        # Servers that close together are withdrawn together. The nameserver remembers the last
        # services that it heard of, and would otherwise keep only the last to close.
        if not self._withdrawing:
            self._withdrawing = True
            server.get_loop().call_soon(self._withdraw)

    def _withdraw(self) -> None:
        self._withdrawing = False
        self._directory.offer(self.servers)

    # Access

    def server_for(self, peer_id: str, open: Open) -> Server | Loss:
        """The server that takes a new stream, or else the refusal."""
        service = open.service
        if not (server := self.servers.get(service) or self._spelled_otherwise(service)):
            return Loss(Reason.NO_SERVICE, False, repr(service))
        settings = self._settings
        if not server.allows(peer_id):
            self._log_refusal(peer_id, service=service)
            return self._refusal(peer_id, service)
        if (is_flow := isinstance(open, OpenFlow)) == (server.max_age is None):
            kinds = "streams, not datagrams" if is_flow else "datagrams, not streams"
            cure = "without" if is_flow else "with"
            return Loss(Reason.WRONG_KIND, False, f"it carries {kinds}: forward it {cure} udp:")
        if len(self._admitted) >= settings.max_streams:
            return Loss(Reason.BUSY, by_peer=False)
        if self._places_by_peer.get(peer_id, 0) >= settings.max_streams_per_peer:
            return Loss(Reason.BUSY, False, "for one identity")
        if not self._bridges.has_descriptors():
            return Loss(Reason.BUSY, False, "it has too few file descriptors left")
        return server

    def _spelled_otherwise(self, service: str) -> Server | None:
        return self.servers.get(find_service(service, self.servers) or "")

    def serves_any_to(self, peer_id: str) -> bool:
        if any(server.allows(peer_id) for server in self.servers.values()):
            return True
        if self.servers:
            self._log_refusal(peer_id)
        return False

    def revoked(self, streams: Iterable[LiveStream]) -> dict[StreamState, Loss]:
        """Those of these streams that their peer may no longer use, each with its refusal."""
        ask = functools.cache(lambda allows, peer_id: allows(peer_id))
        return {
            stream.core: self._refusal(stream.peer_id, stream.service)
            for stream in streams
            if stream in self._admitted and not ask(self._admitted[stream][0], stream.peer_id)
        }

    def _refusal(self, peer_id: str, service: str) -> Loss:
        why = self._roster.why_refused(peer_id, self._own_id, service) if self._roster else ""
        return Loss(Reason.NOT_ALLOWED, False, why)

    def _log_refusal(self, peer_id: str, **about: str) -> None:
        if self._log_limiter.allows(peer_id):
            name = self._roster.describe(peer_id) if self._roster else peer_id
            log.warning("peer refused", peer=name, **about)

    # Places

    def first_window(self, peer_id: str) -> int:
        places = self._places_by_peer.get(peer_id, 0)
        is_roomy = len(self._roomy) < MAX_ROOMY and places < MAX_ROOMY_PER_PEER
        return self._settings.window if is_roomy else min(self._settings.window, FIRST_CREDIT)

    def admit(self, stream: LiveStream, allows: Allows, server: Server | None = None) -> None:
        """Give an accepted stream its place. One from before a reload has no server."""
        self._admitted[stream] = allows, server
        self._places_by_peer[stream.peer_id] = self._places_by_peer.get(stream.peer_id, 0) + 1
        if stream.core.window.floor >= self._settings.window:
            self._roomy.add(stream)
        if server:
            server.streams[stream] = None

    def on_over(self, stream: LiveStream) -> None:
        if server := self._admitted[stream][1]:
            del server.streams[stream]
        if stream.core.unread:
            self._links.tasks.start(self._release_once_read(stream))
        else:
            self._release(stream)

    async def _release_once_read(self, stream: LiveStream) -> None:
        """A stream that is over still counts while we hold its bytes, or a peer could pile up."""
        core, window = stream.core, stream.core.window
        window.share.charge(held := max(core.received - core.consumed - window.floor, 0))
        try:
            await stream.waiters.until(lambda: not core.unread)
        finally:
            window.share.charge(-held)
            self._release(stream)

    def _release(self, stream: LiveStream) -> None:
        del self._admitted[stream]
        self._roomy.discard(stream)
        if places := self._places_by_peer.pop(stream.peer_id) - 1:
            self._places_by_peer[stream.peer_id] = places
