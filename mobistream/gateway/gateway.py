"""The gateway's port, and where each name leads."""

import asyncio
import contextlib
import re
import socket
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from mobistream import log
from mobistream.bridge.forwarder import Forwarder, OpenStream
from mobistream.config import FLEET_SUFFIX, Home
from mobistream.gateway.client import ProxyClient
from mobistream.gateway.http import HttpError, HttpRequest
from mobistream.gateway.pages import Pages
from mobistream.protocol.addresses import Address
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.saved import SavedClient
from mobistream.stream import LiveStream
from mobistream.tasks import Tasks

PORT = 7480
NICKNAMES_EVERY = 0.5
SERVICE_AT = {80: "web", 22: "ssh"}
_FLEET_NAME = re.compile(rf"([\w.-]+){re.escape(FLEET_SUFFIX)}\.?")


class Gateway:
    """Owns the clients of one local port. Make it before its endpoint restores a saved state."""

    def __init__(self, endpoint: ReloadableEndpoint, place: Address) -> None:
        self._endpoint, self._runtime, self._place = endpoint, endpoint.runtime, place
        self.bridges, self.tasks = self._runtime.bridges, Tasks()
        self.log_limiter = log.LogLimiter(asyncio.get_running_loop().time)
        self._clients: dict[ProxyClient, None] = {}
        self.pages = Pages(endpoint, self.tasks)
        self._runtime.table.waits_for_peers = False
        endpoint.clients = self

    @contextlib.asynccontextmanager
    async def listening(self, *, any_user: bool) -> AsyncIterator[Address]:
        forwarder = Forwarder(f"*{FLEET_SUFFIX}", self._check_room, self._add)
        try:
            async with self._runtime.forwarding(forwarder, self._place, any_user) as (_, port):
                self._place = Address(self._place.host, port)
                yield Address.parse(forwarder.address)
        finally:
            for client in list(self._clients):
                client.abort()
            await self.tasks.aclose()

    async def follow_nicknames(self, home: Home) -> None:
        while True:
            await asyncio.sleep(NICKNAMES_EVERY)
            if (peers := home.stored_config().peers) != self._endpoint.config.peers:
                self._endpoint.config.peers = peers
                self.pages.forget_list()

    # What the endpoint asks, for a reload

    def __iter__(self) -> Iterator[ProxyClient]:
        return iter(self._clients)

    def restore(self, saved: SavedClient, stream: LiveStream | None) -> None:
        self._add(socket.socket(fileno=saved.descriptor)).restore(saved, stream)

    # What the clients ask

    async def opener(self, host: str, port: int) -> OpenStream:
        if not (found := _FLEET_NAME.fullmatch(host.lower())):
            text = f"{host!r} is no name under {FLEET_SUFFIX}, and nothing else is reached here"
            raise HttpError(HTTPStatus.FORBIDDEN, text)
        service, peer = self._split(found[1])
        service = service or SERVICE_AT.get(port, str(port))
        try:
            return await self._endpoint.opener(peer, service)
        except ValueError as error:
            raise HttpError(HTTPStatus.NOT_FOUND, str(error)) from None

    def is_own(self, request: HttpRequest) -> bool:
        """Is it for one of our pages? Raise if it is, and comes under a name that isn't ours.

        Whoever owns such a name could point it here, and have a page of theirs read the list.
        """
        try:
            address = Address.parse(request.authority, 80)
        except ValueError:
            address = None
        if request.is_for_proxy:
            return request.method != "CONNECT" and bool(address and is_at(address, self._place))
        if not (address and (address.ip or address.host in ("localhost", self._place.host))):
            text = f"the pages are at this machine's address, and not at {request.authority!r}"
            raise HttpError(HTTPStatus.FORBIDDEN, text)
        return True

    def forget(self, client: ProxyClient) -> None:
        del self._clients[client]

    # Internals

    def _check_room(self) -> None:
        self.bridges.check_room(others=len(self._clients))

    def _add(self, sock: socket.socket, input_complete: bool = False) -> ProxyClient:
        self._clients[client := ProxyClient(sock, self)] = None
        return client

    def _split(self, name: str) -> tuple[str, str]:
        """Give the service, if any, and the peer. Services and nicknames may both have dots."""
        labels = name.split(".")
        # The peer is the longest ending that is a nickname, or else the last label.
        for at in range(len(labels)):
            if (peer := ".".join(labels[at:])) in self._endpoint.config.peers:
                break
        return ".".join(labels[:at]), peer


def is_at(address: Address, place: Address) -> bool:
    """Does `address` lead to a listener at `place`, as far as can be told without DNS?"""
    is_here = address.is_loopback or address.is_wildcard or address.host == "localhost"
    return address.port == place.port and (is_here or address.host == place.host)
