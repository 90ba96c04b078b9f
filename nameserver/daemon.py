"""The daemon: it listens, decides whom to admit, and passes links to the server or the relay."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Self

from mobistream import log
from mobistream.access import ANYONE, predicate_of
from mobistream.discovery import messages as m
from mobistream.identity import Identity
from mobistream.ids import NAMESERVER_PORT, Contact, parse_id
from mobistream.links.acceptor import Acceptor
from mobistream.links.flow import OVERHEAD_RATE
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address, candidates
from mobistream.protocol.codec import ProtocolError
from mobistream.system.host import Host
from mobistream.tasks import Tasks
from nameserver.fleets import (
    REMOVED,
    KeptFleet,
    KeptFleets,
    is_about_fleet,
    refuse_follower,
    serve_stranger,
)
from nameserver.fronts import AcceptedLink, Fronts
from nameserver.limits import Gauges, Limits, Refusal
from nameserver.relay import CODEC, RelayFor, RelayService, ReplicaLinks
from nameserver.server import ClientHandler, Registry
from nameserver.store import RecordTable, Store

NOT_RELAYING = "relaying is off: start the nameserver with --relay"
# For this long, a removed member's peers can still tell it why, through the relay.
REMOVAL_GRACE = 1.0
# We read so many bytes for each frame of `frame_rate`, which is twice what a look-up takes.
REQUEST_SIZE = 128


class Nameserver:
    """Owns the listeners and all that serves their links. Use it with `async with`.

    `allow` is a predicate on ids: call `check_access()` when its answers change. The members of the
    fleets that `admins` founded are admitted too. Without `store`, records are kept in memory.
    Without `relay`, it relays unless `allow` is `ANYONE`. `advertise` is where other replicas dial
    it, if not where it listens. `front` is the `IP[/PREFIX]` of a proxy whose PROXY headers are
    believed. Those two and `listen` may be lists.
    """

    def __init__(
        self,
        identity: Identity,
        *,
        listen: str | Sequence[str] = f":{NAMESERVER_PORT}",
        allow: Callable[[str], bool] = lambda id: False,
        admins: str | Sequence[str] | None = None,
        store: Store | None = None,
        advertise: str | Sequence[str] | None = None,
        front: str | Sequence[str] | None = None,
        relay: bool | None = None,
        host: Host | None = None,
        limits: Limits | None = None,
    ) -> None:
        self.id = identity.id
        self.relays = allow is not ANYONE if relay is None else relay
        self._addresses = [Address.parse_local(text, NAMESERVER_PORT) for text in _listed(listen)]
        if not self._addresses:
            raise ValueError("a nameserver needs an address to listen on")
        self._advertised = [Address.parse(text, 0) for text in _listed(advertise)]
        if not all(address.host for address in self._advertised):
            raise ValueError("an address without a host can't be advertised: expected HOST[:PORT]")
        self._fronts = Fronts(_listed(front))
        self._allowed = predicate_of(allow, Contact.parse)
        self._store = store or Store()
        self.table = RecordTable(self._store, self._on_change)
        self._tasks = Tasks()
        self._fleets = KeptFleets(
            KeptFleet(parse_id(id), self.table, self._tasks, self._on_removal)
            for id in _listed(admins)
        )
        self._registry = Registry(self.table, self._fleets, limits or Limits())
        self.totals = self._registry.totals
        self._host = host or Host()
        self._identity = identity
        self._tls_context = TlsContext(identity)
        self._read_rate = max(REQUEST_SIZE * self._registry.limits.frame_rate, OVERHEAD_RATE)
        self._tls_context.rate_limiter.rate = self._read_rate
        self._links: dict[Link, None] = {}

    @property
    def port(self) -> int:
        """The port of the first address."""
        return self._addresses[0].port

    @property
    def contact(self) -> str:
        """`ID@host:port` for the first address, with one of our own in place of a wildcard."""
        return self._contact_at(self._addresses[0])

    @property
    def problem(self) -> str | None:
        """What is wrong with the store, if anything."""
        return self._store.problem or self._fleets.problem

    @property
    def gauges(self) -> Gauges:
        accounts = self._registry.accounts.values()
        return Gauges(
            store_up=int(not self.problem),
            connections=len(self._links),
            ids=len(accounts),
            links=sum(account.links for account in accounts),
            watches=sum(account.watches for account in accounts),
            relays=sum(account.relays for account in accounts),
        )

    async def listing(self) -> Iterable[tuple[str, m.Record, float]]:
        """Every record in the store, with its id and the Unix time of its first publish."""
        return self.table.listing()

    def check_access(self) -> None:
        """Drop the links, relays and records of every id that `allow` no longer admits."""
        for id, account in list(self._registry.accounts.items()):
            if not self._allows(id):
                for connection in list(account.connections):
                    connection.revoke(Refusal(self._not_admitted(id)))
        self._tasks.start(self._forget_unadmitted())

    async def __aenter__(self) -> Self:
        self._acceptor = Acceptor(self._tasks, self._on_first_frame)
        async with contextlib.AsyncExitStack() as stack:
            self._replicas = ReplicaLinks(self._store, self._host, self._identity, self._read_rate)
            stack.push_async_callback(self._replicas.aclose)
            self._relay = RelayService(self._registry, self._tasks, self._replicas, self._allows)
            await self.table.open()
            stack.push_async_callback(self.table.aclose)
            for fleet in self._fleets:
                stack.push_async_callback(fleet.renew_sightings)
            stack.push_async_callback(self._close_links)
            await self._forget_unadmitted()
            for fleet in self._fleets:
                fleet.start()
            bound = []
            for address in self._addresses:
                listener = await self._host.listen(address, self._accept)
                stack.callback(listener.close)
                bound.append(listener.address)
            self._addresses, self._running = bound, stack.pop_all()
        self._store.introduce(self.id, self._addresses_for_replicas())
        for address in self._addresses:
            contact = self._contact_at(address)
            log.info("listening", port=address.port, contact=contact, relay=self.relays)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._running.aclose()

    def _contact_at(self, listening: Address) -> str:
        return str(Contact(self.id, self._own_addresses(listening)[0]))

    def _own_addresses(self, listening: Address) -> tuple[Address, ...]:
        if listening.host and not (listening.ip and listening.ip.is_unspecified):
            return (listening,)
        ips = [ip for ip in self._host.addresses() if listening.host != "0.0.0.0" or "." in ip]
        own = candidates((Address(ip, listening.port) for ip in ips), source=None)
        return own or (Address("127.0.0.1", listening.port),)

    def _addresses_for_replicas(self) -> list[Address]:
        if self._advertised:
            return [Address(given.host, given.port or self.port) for given in self._advertised]
        own = [each for listening in self._addresses for each in self._own_addresses(listening)]
        return [each for each in own if not each.is_loopback] or own

    async def _close_links(self) -> None:
        await self._tasks.aclose()
        for link in list(self._links):
            link.drop()
        # Transports close on the next turn of the loop.
        await asyncio.sleep(0)

    def _allows(self, id: str) -> bool:
        return self._fleets.admits(id) or self._allowed(id)

    def _not_admitted(self, id: str) -> str:
        if any(fleet.roster.was_removed(id) for fleet in self._fleets):
            return REMOVED
        if self._fleets.problem:
            return f"this id is not known to be admitted, as its store is failing: {self.problem}"
        cure = f"add {id} to the nameserver's --allow or --allow-file"
        return f"this id is not admitted: {'join its fleet, or ' * any(self._fleets)}{cure}"

    def _on_removal(self) -> None:
        self._tasks.start(self._check_access_soon())

    async def _check_access_soon(self) -> None:
        await asyncio.sleep(REMOVAL_GRACE)
        self.check_access()

    async def _forget_unadmitted(self, ids: Iterable[str] | None = None) -> None:
        # Another replica may just have admitted an id, so the rosters must be current.
        if await self._fleets.refresh():
            for id in ids or self.table.ids():
                if not self._allows(id):
                    self.table.forget(id)

    def _on_change(self, id: str) -> None:
        for handler in self._registry.watchers.get(id, ()):
            handler.on_change(id)
        # A replica may have died before it dropped an id that is no longer admitted.
        if not self._allows(id):
            self._tasks.start(self._forget_unadmitted([id]))

    def _accept(self) -> Link:
        return AcceptedLink(
            self._tls_context, CODEC, self._fronts, self._acceptor, self._on_connected
        )

    def _on_connected(self, link: Link) -> None:
        self.totals.accepts += 1
        self._links[link] = None
        link.when_closed(self._links.__delitem__)
        self._acceptor.admit(link, from_proxy=link.remote in self._fronts)

    def _on_first_frame(self, link: Link, first_frame: object) -> None:
        self.totals.handshakes += 1
        # Another replica may just have let it join. A replica's own id is never admitted.
        may_be_new = any(self._fleets) and not isinstance(first_frame, RelayFor)
        if (may_be_new or is_about_fleet(first_frame)) and not self._allows(link.peer_id):
            self._tasks.start(self._hear_stranger(link, first_frame))
        else:
            self._dispatch(link, first_frame)

    async def _hear_stranger(self, link: Link, frame: object) -> None:
        try:
            self._dispatch(link, await serve_stranger(link, frame, self._fleets))
        except Refusal as refusal:
            self._registry.refuse(link, refusal)
        except (OSError, ProtocolError):
            link.drop()

    def _dispatch(self, link: Link, first_frame: object) -> None:
        """Decide whether to admit a link, and what serves it."""
        assert isinstance(link, AcceptedLink)
        try:
            sender = self._replicas.sender(link, first_frame)
            match first_frame:
                case _ if not self._allows(sender):
                    refuse_follower(link, first_frame, self._fleets)
                    raise Refusal(self._not_admitted(sender))
                case m.Relay() | m.AcceptRelay() if not self.relays:
                    raise Refusal(NOT_RELAYING, m.Code.NOT_RELAYING)
                case m.Relay():
                    self._relay.request(link, sender, first_frame)
                case m.AcceptRelay():
                    self._relay.accept(link, sender, first_frame)
                case _:
                    handler = ClientHandler(link, self._registry, self._relay.decline)
                    self._tasks.start(handler.run(first_frame))
        except Refusal as refusal:
            self._registry.refuse(link, refusal)
        else:
            self._acceptor.release(link)


def _listed(texts: str | Sequence[str] | None) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts or []
