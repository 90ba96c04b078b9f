"""The names that an endpoint serves. On one machine, an identity serves a name only once."""

import asyncio
import errno
from collections.abc import Callable

from mobistream.discovery.directory import Directory
from mobistream.discovery.messages import MAX_SERVICES
from mobistream.links.manager import LinkManager
from mobistream.protocol.frames import check_service
from mobistream.streams.server import Server


class Services:
    def __init__(self, own_id: str, links: LinkManager, directory: Directory) -> None:
        self.servers: dict[str, Server] = {}
        self.own_id = own_id
        self._links = links
        self._directory = directory
        self._releases: dict[str, Callable[[], None]] = {}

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
        self._directory.offer(self.servers)
