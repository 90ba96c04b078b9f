"""The library's front door."""

import asyncio
import contextlib
import dataclasses
import enum
import functools
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from types import TracebackType
from typing import Self, TypeVar

from mobistream import log
from mobistream.access import Allow, predicate_of
from mobistream.bridge.forwarder import Forwarder, OpenStream
from mobistream.bridge.udp import UdpForwarder
from mobistream.config import Config, Home, is_nickname, parse_place, parse_target
from mobistream.datagrams import Adapter
from mobistream.errors import PeerRefused, PeerUnreachable
from mobistream.fleet.listing import MemberInfo
from mobistream.fleet.storage import add_members
from mobistream.identity import Identity
from mobistream.ids import Contact
from mobistream.links.cache import last_addresses
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import Advertised, NetworkEvent, advertised_in_environment
from mobistream.peers.finder import Target
from mobistream.peers.peer import HOW_TO_FIND
from mobistream.protocol.addresses import Address, LineAddress, UdpAddress, names_line
from mobistream.protocol.mux_frames import check_service
from mobistream.protocol.reasons import Reason
from mobistream.reader import DEFAULT_LIMIT, Handler, HandlerReader, Reader, Writer
from mobistream.runtime import Runtime
from mobistream.saved import SavedState
from mobistream.serial.lines import Lines
from mobistream.server import Server
from mobistream.settings import Settings, allows_lan
from mobistream.stream import LiveStream, State, Stream
from mobistream.system.host import Host
from mobistream.system.proxy import ProxySettings

P = TypeVar("P", bound=asyncio.BaseProtocol)
D = TypeVar("D", bound=asyncio.DatagramProtocol)


class Default(enum.Enum):
    LISTEN = ":0"


class Endpoint:
    """One program's presence on the network. Use it as `async with Endpoint() as endpoint`.

    It owns its settings and, while it runs, its listeners, sessions and streams.

    Without `identity`, the identity, nicknames and nameservers come from the config folder `home`,
    which by default is the user's. So does the fleet, if any.
    `nameserver` is `ID@host[:port]` or a list of those. `listen` is `host:port`,
    `serial:///dev/NAME?baud=N` or a list of those; by default any address and a free port, and
    with None the endpoint only dials. `advertise` is `[host]:port`, or a list of those, at which a
    router or container publishes that port. `proxy` is a URL that overrides the environment's, or
    "" for none.
    """

    def __init__(
        self,
        identity: Identity | None = None,
        *,
        nameserver: str | Sequence[str] | None = None,
        listen: str | Sequence[str] | Default | None = Default.LISTEN,
        advertise: str | Sequence[str] | None = None,
        proxy: str | None = None,
        home: str | os.PathLike[str] | None = None,
        settings: Settings | None = None,
        host: Host | None = None,
    ) -> None:
        if identity is None:
            folder = Home(home)
            self.identity, self.config = folder.identity(), add_members(folder.config(), folder)
        elif home is not None:
            raise ValueError("give either an identity, or the `home` that holds one")
        elif isinstance(identity, Identity):
            self.identity, self.config = identity, Config()
        else:
            raise TypeError("identity must be an Identity: Identity.load(path) reads one")
        if nameserver is not None:
            self.config.choose_nameservers(map(Contact.parse_nameserver, _listed(nameserver)))
        if isinstance(listen, Default):
            listen = (identity is None and os.environ.get("MOBISTREAM_LISTEN")) or listen.value
        self.settings = settings or Settings()
        self._listen = [
            LineAddress.parse(text) if names_line(text) else Address.parse(text, 0)
            for text in _listed(listen or [])
        ]
        listens = any(isinstance(each, Address) for each in self._listen)
        if advertise is None and identity is None and listens:
            advertise = advertised_in_environment()
        self._advertised = Advertised(_listed(advertise or []))
        if self._advertised and not listens:
            raise ValueError("an endpoint that listens on no port has none to advertise")
        self._host = host or Host()
        if not allows_lan(self._host.environment):
            self.settings = dataclasses.replace(self.settings, lan=False)
        self._proxies = ProxySettings.read(proxy, self._host.environment)
        self._runtime: Runtime | None = None
        self._saved: SavedState | None = None  # The program before a reload leaves this.
        self._leaving = False

    @property
    def id(self) -> str:
        return self.identity.id

    @property
    def port(self) -> int | None:
        """The port that it listens on now, or None."""
        listening = self._runtime.links.listening if self._runtime else []
        return listening[0].port if listening else None

    @property
    def addresses(self) -> list[str]:
        """Where it tells others that it can be dialled, the likeliest first."""
        addresses = self._runtime.links.monitor.address_update.addresses if self._runtime else ()
        return list(map(str, addresses))

    @property
    def advertised(self) -> list[str]:
        """The outside addresses that it was given, before any look-up."""
        return list(map(str, self._advertised.given))

    @property
    def lines(self) -> list[str]:
        """The serial lines that it uses. Nobody is told of them."""
        return list(map(str, self._runtime.lines.addresses)) if self._runtime else []

    @property
    def streams(self) -> list[Stream]:
        streams = self._runtime.table.streams.values() if self._runtime else ()
        return [stream for stream in streams if stream.state is not State.OPENING]

    async def open_connection(
        self, peer: str, service: str, *, limit: int = DEFAULT_LIMIT, wait: bool = True
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Open a stream to `peer`: a nickname, an id, or `ID@host[:port]`.

        Without `wait` it returns at once, and the first bytes go right behind the request, which
        saves a round trip. If the stream can't be opened, reads and writes raise the error.
        """
        await (await self._opener(peer, service))(reader := Reader(limit), wait=wait)
        reader.transport.opened_by = asyncio.current_task()
        return reader, Writer(reader)

    async def create_connection(
        self, protocol_factory: Callable[[], P], peer: str, service: str
    ) -> tuple[asyncio.Transport, P]:
        open, protocol = await self._opener(peer, service), protocol_factory()
        (transport := (await open(protocol)).transport).opened_by = asyncio.current_task()
        return transport, protocol

    async def start_server(
        self, handler: Handler, service: str, *, allow: Allow, limit: int = DEFAULT_LIMIT
    ) -> Server:
        """Call `handler(reader, writer)` for each stream that an allowed peer opens."""
        factory = functools.partial(HandlerReader, handler, self._running().handlers, limit)
        return await self.create_server(factory, service, allow=allow)

    async def create_server(
        self, protocol_factory: Callable[[], asyncio.BaseProtocol], service: str, *, allow: Allow
    ) -> Server:
        return await self._serve(protocol_factory, service, allow)

    async def create_datagram_endpoint(
        self,
        protocol_factory: Callable[[], D],
        peer: str,
        service: str,
        *,
        max_age: float | None = None,
    ) -> tuple[asyncio.DatagramTransport, D]:
        """Open a flow of datagrams, of which each is dropped rather than be `max_age` late."""
        open = await self._opener(peer, service, self._max_age(max_age))
        await open(adapter := Adapter(protocol := protocol_factory(), self._host.clock))
        return adapter.transport, protocol

    async def create_datagram_server(
        self,
        protocol_factory: Callable[[], asyncio.DatagramProtocol],
        service: str,
        *,
        allow: Allow,
        max_age: float | None = None,
    ) -> Server:
        """Make a protocol for each flow that an allowed peer opens."""
        return await self._serve(
            lambda: Adapter(protocol_factory(), self._host.clock),
            service,
            allow,
            self._max_age(max_age),
        )

    async def _serve(
        self,
        protocol_factory: Callable[[], asyncio.BaseProtocol],
        service: str,
        allow: Allow,
        max_age: float | None = None,
    ) -> Server:
        runtime = self._running()
        for peer in allow if isinstance(allow, list | tuple | set | frozenset) else ():
            await self._hear_of(peer)
        granted = None
        if runtime.membership:
            granted = functools.partial(
                runtime.membership.roster.allows, target=self.id, service=service
            )
        allows = predicate_of(allow, self.config.contact, granted)
        return runtime.services.add(service, protocol_factory, allows, max_age)

    async def open_socket(self, peer: str, service: str) -> socket.socket:
        """Open a stream as a real, blocking TCP socket. A loss shows on it as a reset."""
        return await self._running().bridges.open_socket(await self._opener(peer, service))

    async def start_socket_server(
        self, on_socket: Callable[[socket.socket, str], object], service: str, *, allow: Allow
    ) -> Server:
        """Call `on_socket(sock, peer_id)` for each stream that an allowed peer opens."""
        bridges = self._running().bridges
        return await self.create_server(
            lambda: bridges.to_application(on_socket), service, allow=allow
        )

    @contextlib.asynccontextmanager
    async def forward(
        self, peer: str, service: str, listen: str = "0", *, any_user: bool = False
    ) -> AsyncIterator[tuple[str, int]]:
        """Give a local `(host, port)` whose connections lead to the peer's service.

        `listen` is `[HOST:]PORT` or a Unix socket's path; by default a free port on loopback.
        There, only this user and root may connect, unless `any_user` is set.
        Leaving stops the listening, and the connections go on. With `udp:` before the address,
        each sender gets a flow of datagrams, which ends on leaving.
        """
        open = await self._opener(peer, service, self._max_age_at(listen))
        async with self._forward(open, peer, service, listen, any_user) as address:
            yield address

    async def expose(self, target: str, service: str, *, allow: Allow) -> Server:
        """Join each stream to a new connection to `target`: `[HOST:]PORT` or a socket's path.

        With `udp:` before the address, it serves datagrams.
        """
        bridges, place = self._running().bridges, parse_target(target)
        if isinstance(place, UdpAddress):
            factory = self._running().udp_bridges.serve(service, place)
            return await self.create_datagram_server(factory, service, allow=allow)
        return await self.create_server(lambda: bridges.to_target(place), service, allow=allow)

    async def members(self) -> list[MemberInfo]:
        """The fleet's members, with what the nameservers last saw of each."""
        if not (membership := self._running().membership):
            raise ValueError("this is no member of a fleet: run `mobistream join`")
        return await membership.members()

    def on_roster_change(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever the fleet's members or grants may have changed."""
        self._running().roster_subscribers.append(callback)

    async def migrate(self, to: str | None = None) -> None:
        """Drop every link as a move would, and with `to="host:port"` change the local address.

        Streams resume in the background. Real moves are noticed without this.
        """
        await self._running().links.migrate(None if to is None else Address.parse(to, 0))

    async def __aenter__(self) -> Self:
        if self._runtime:
            raise RuntimeError("this endpoint is running already")
        if self._proxies.fault:
            log.warning("proxy ignored", cause=self._proxies.fault)
        saved = self._saved.runtime if self._saved else None
        runtime, early = None, []

        def on_event(event: NetworkEvent | Link) -> None:
            """A peer may dial before we have started, as after a reload."""
            if runtime:
                runtime.on_network_event(event)
            elif isinstance(event, Link):
                early.append(event)

        instance = saved.instance if saved else None
        links = LinkManager(
            self._host, self.identity, self._proxies, self._advertised, instance, on_event
        )
        lines = Lines(links, self._saved.reloads if self._saved else 0)
        try:
            addresses = [each for each in self._listen if isinstance(each, Address)]
            await links.start(addresses, moves=saved.moves + 1 if saved else 0)
            for line in saved.lines if saved else ():
                await lines.open(line, required=False)
            for line in (each for each in self._listen if isinstance(each, LineAddress)):
                await lines.open(line)
        except BaseException:
            await links.aclose()
            await lines.aclose()
            raise
        self._runtime = runtime = Runtime(self.identity, links, lines, self.config, self.settings)
        while early:
            if not (link := early.pop(0)).error:
                runtime.on_network_event(link)
        self._leaving = False
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        runtime, self._leaving = self._running(), True
        try:
            await runtime.leave(in_good_order=kind is None)
        finally:
            self._runtime = None
            await runtime.aclose()

    def __repr__(self) -> str:
        return f"<Endpoint {self.id}>"

    def _forward(
        self, open: OpenStream, peer: str, service: str, listen: str, any_user: bool
    ) -> contextlib.AbstractAsyncContextManager[tuple[str, int]]:
        runtime, place = self._running(), parse_place(listen)
        if isinstance(place, UdpAddress):
            udp_forwarder = UdpForwarder(peer, service, runtime.udp_bridges, open)
            return runtime.forwarding(udp_forwarder, place, any_user)
        on_client = functools.partial(runtime.bridges.forward, open, peer, service)
        forwarder = Forwarder(service, runtime.bridges.check_room, on_client)
        return runtime.forwarding(forwarder, place, any_user)

    def _max_age_at(self, listen: str) -> float | None:
        return self.settings.max_age if isinstance(parse_place(listen), UdpAddress) else None

    def _max_age(self, given: float | None) -> float:
        return self.settings.max_age if given is None else Settings(max_age=given).max_age

    async def _opener(self, peer: str, service: str, max_age: float | None = None) -> OpenStream:
        """Check the arguments now. A member's name is looked up again for each stream."""
        runtime, service = self._running(), check_service(service)
        if runtime.membership:
            await self._hear_of(peer)
        checked = self._findable(peer)

        async def open(protocol: asyncio.BaseProtocol, *, wait: bool = True) -> LiveStream:
            contact = checked
            if runtime.membership:
                await (self._hear_of(peer) if "@" in peer else self._confirm(peer, service))
                contact = self._contact_now(peer)
            is_only_way = not (contact.address or runtime.directory.clients)
            line = contact.line and await runtime.lines.open(contact.line, required=is_only_way)
            if self._runtime is not runtime:
                raise PeerUnreachable(f"could not reach {peer}: this endpoint was left meanwhile")
            target = Target(contact.id, None, service, contact.address, line)
            stream = runtime.table.open(target, max_age)
            try:
                if wait and (error := await stream.answer()):
                    raise error
            except BaseException:
                stream.lose(Reason.ABORTED)
                raise
            stream.transport.start(lambda: protocol)
            return stream

        return open

    def _findable(self, peer: str) -> Contact:
        contact, can_ask = self.config.contact(peer), self.config.nameservers or self.settings.lan
        is_given = contact.address or contact.line
        if not (is_given or can_ask or last_addresses(self._host, contact.id)):
            raise PeerUnreachable(f"cannot find {self.config.name_of(contact.id)}: {HOW_TO_FIND}")
        return contact

    def _member_name(self, peer: object) -> str | None:
        """The name in `peer`, if only the fleet can say whose it is."""
        name = self.config.plain_name(peer.partition("@")[0]) if isinstance(peer, str) else ""
        is_member = self.config.members and is_nickname(name) and not self.config.nickname(name)
        return name if is_member else None

    async def _hear_of(self, peer: object) -> None:
        """A name that we don't know may be a new member's."""
        name, membership = self._member_name(peer), self._runtime and self._runtime.membership
        if name and membership and not membership.roster.id_of(name):
            await membership.wait_for_news(name)

    async def _confirm(self, peer: str, service: str) -> None:
        """A name may have a new holder. We dial the last while we ask, but open no stream."""
        name, runtime = self._member_name(peer), self._runtime
        if not (name and runtime and runtime.membership) or runtime.membership.is_current:
            return
        with contextlib.ExitStack() as stack:
            if id := runtime.membership.roster.id_of(name):
                stop_expecting = runtime.table.expect(Target(id, None, service))
                stack.callback(asyncio.get_running_loop().call_soon, stop_expecting)
            await runtime.membership.wait_for_news(name)

    def _contact_now(self, peer: str) -> Contact:
        membership = self._runtime.membership if self._runtime else None
        if membership and self._member_name(peer) and membership.roster.was_removed(self.id):
            message = f"cannot reach {peer}: our id was removed from the fleet"
            raise PeerRefused(message, Reason.NOT_ALLOWED)
        try:
            return self.config.contact(peer)
        except ValueError as error:  # It was a member's name when it was checked.
            raise PeerUnreachable(str(error)) from None

    def _running(self) -> Runtime:
        if self._runtime is None or self._leaving:
            raise RuntimeError("this endpoint is not running: use it inside `async with`")
        return self._runtime


def _listed(one_or_more: str | Sequence[str]) -> Sequence[str]:
    return [one_or_more] if isinstance(one_or_more, str) else one_or_more
