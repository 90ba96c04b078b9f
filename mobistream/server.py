"""The services that an endpoint offers."""

import asyncio
import contextvars
import errno
from collections.abc import Callable

from mobistream.discovery.directory import Directory
from mobistream.links.manager import LinkManager
from mobistream.protocol.mux_frames import MAX_SERVICES, check_service
from mobistream.stream import Stream


class Server(asyncio.AbstractServer):
    """Closing it refuses new streams. Those that it accepted go on, and still resume."""

    def __init__(
        self,
        service: str,
        factory: Callable[[], asyncio.BaseProtocol],
        allows: Callable[[str], bool],
        on_close: Callable[["Server"], None],
    ) -> None:
        self.service = service
        self.factory = factory
        self.context = contextvars.copy_context()  # of whoever started it, as in asyncio
        self.allows: Callable[[str], bool] = lambda id: self.context.copy().run(allows, id)
        self.sockets = ()
        self.streams: dict[Stream, None] = {}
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
        for driver in {stream.transport.channel.driver: None for stream in self.streams}:
            if driver:
                driver.check_access()
                driver.pump()


class Services:
    """On one machine, an identity serves a name only once."""

    def __init__(self, own_id: str, links: LinkManager, directory: Directory) -> None:
        self.servers: dict[str, Server] = {}
        self.own_id = own_id
        self._links = links
        self._directory = directory
        self._releases: dict[str, Callable[[], None]] = {}
        self._withdrawing = False

    def add(
        self,
        service: str,
        factory: Callable[[], asyncio.BaseProtocol],
        allows: Callable[[str], bool],
    ) -> Server:
        check_service(service)
        if len(self.servers) >= MAX_SERVICES:
            raise ValueError(f"an endpoint serves at most {MAX_SERVICES} names")
        if (release := self._links.host.claim(f"{self.own_id}-{service}")) is None:
            raise OSError(
                errno.EADDRINUSE,
                f"address in use: this identity already serves {service!r} on this machine",
            )
        self._releases[service] = release
        self.servers[service] = server = Server(service, factory, allows, self._remove)
        self._directory.offer(self.servers)
        return server

    def stop_serving(self) -> None:
        for server in list(self.servers.values()):
            server.close()

    def _remove(self, server: Server) -> None:
        del self.servers[server.service]
        self._releases.pop(server.service)()
        # Servers that close together are withdrawn together. The nameserver remembers the last
        # services that it heard of, and would otherwise keep only the last to close.
        if not self._withdrawing:
            self._withdrawing = True
            server.get_loop().call_soon(self._withdraw)

    def _withdraw(self) -> None:
        self._withdrawing = False
        self._directory.offer(self.servers)
