"""All of an endpoint's nameservers as one. It is attached to each, so none is waited for."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from mobistream import log
from mobistream.discovery import messages as m
from mobistream.discovery.client import Client, Follower
from mobistream.discovery.relay import splice
from mobistream.errors import describe
from mobistream.ids import Contact
from mobistream.links.link import HANDSHAKE_TIMEOUT, Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import Found, Route
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.handshake import milliseconds
from mobistream.protocol.liveness import DEFAULT_HEARTBEAT
from mobistream.protocol.mux_frames import find_service
from mobistream.version import VERSION

HEARTBEATS_TO_EXPIRY = 4
SHORTEST_TTL = 60.0
MAX_ACCEPTING = 128


class Directory:
    """Owns an endpoint's nameserver clients, and who watches which id.

    `consents` says whether we agree to being relayed to an id.
    """

    def __init__(
        self, links: LinkManager, heartbeat: float | None, consents: Callable[[str], bool]
    ) -> None:
        # This numbers our `Publish` frames.
        self.serial = 0
        self._started_at = asyncio.get_running_loop().time()
        self._consents = consents
        self._links = links
        self._heartbeat = heartbeat or DEFAULT_HEARTBEAT
        self._services: tuple[str, ...] = ()
        self._accepting = 0
        self._watchers: dict[str, dict[Callable[[], None], None]] = {}
        self._records: dict[str, dict[bytes, m.Record]] = {}
        self._served_twice: dict[str, set[str]] = {}
        self.clients: list[Client] = []

    def use(self, nameservers: Sequence[Contact], follower: Follower | None = None) -> None:
        """Attach to these from now on."""
        old = {(client.id, *client.addresses): client for client in self.clients}
        self.clients = [
            old.pop(key)
            if (key := (id, *addresses)) in old
            else Client(self._links, id, addresses, self._heartbeat, self, follower)
            for id, addresses in _addresses_by_id(nameservers).items()
        ]
        for client in old.values():
            client.close()
        for id in list(self._watchers) if old else ():
            self.on_records(id)

    @property
    def proven_links(self) -> list[Link]:
        """These show which of our uplinks work."""
        return [link for client in self.clients if (link := client.proven_link)]

    @property
    def is_heard(self) -> bool:
        """Does any nameserver answer, if only with a refusal?"""
        return any(client.attached or client.refused for client in self.clients)

    def is_serving(self) -> bool:
        return bool(self._services)

    def offer(self, services: Collection[str]) -> None:
        self._services = tuple(services)
        self._publish()

    def watch(self, id: str, on_change: Callable[[], None]) -> None:
        if id not in self._watchers:
            for client in self.clients:
                client.ask(m.Watch(id))
            self.retry_now()
        self._watchers.setdefault(id, {})[on_change] = None

    def unwatch(self, id: str, on_change: Callable[[], None]) -> None:
        del self._watchers[id][on_change]
        if not self._watchers[id]:
            del self._watchers[id]
            self._served_twice.pop(id, None)
            self._records.pop(id, None)
            for client in self.clients:
                client.records.pop(id, None)
                client.send(m.Unwatch(id))

    def records(self, id: str) -> Mapping[bytes, m.Record]:
        """The newest record of each instance of a watched id."""
        return self._records.get(id, {})

    def relays(self, id: str, instance: bytes) -> list[Route]:
        return [
            replace(client.route.plain, relay=client.id, instance=instance, found=Found.NAMESERVER)
            for client in self.clients
            for record in client.records.get(id, ())
            if client.route and record.instance == instance and record.attached
        ]

    def early_relays(self) -> list[Route]:
        """The routes that need no record. They may be in vain, so only a first search has them."""
        is_starting = asyncio.get_running_loop().time() < self._started_at + HANDSHAKE_TIMEOUT
        return [
            Route(client.addresses[0], client.id, m.ONLY_SERVER, found=Found.NAMESERVER)
            for client in self.clients
            if is_starting and not self._watchers
        ]

    def report(self, id: str, service: str | None, *, only_answers: bool = False) -> list[str]:
        """Why the nameservers don't lead to `id` or, for an opening, to its `service`."""

        def outcome(client: Client) -> str | None:
            records = client.records.get(id)
            if not client.attached:
                return client.problem if client.refused or not only_answers else None
            if records is None or not service:
                return None
            if not records:
                return "it has no record of the peer, which is offline or uses another"
            if not any(record.attached for record in records):
                return None if only_answers else "it has lost the peer, which is probably offline"
            if not any(find_service(service, record.services) for record in records):
                return f"the peer is online, but does not serve {service!r}"
            return None

        outcomes = ((client.address, outcome(client)) for client in self.clients)
        return [f"nameserver {address}: {text}" for address, text in outcomes if text]

    def note_clones(self, id: str, name: str) -> None:
        """Warn, once for as long as `id` is watched, of each name that two machines serve."""
        twice = m.names_served_twice(self.records(id).values())
        for service in sorted(twice - self._served_twice.get(id, set())):
            log.warning("two machines hold one id", peer=name, service=service, cure=m.CLONE_CURE)
            self._served_twice.setdefault(id, set()).add(service)

    def on_network_event(self, event: NetworkEvent) -> None:
        match event:
            case NetworkEvent.MOVED:
                self._publish()
            case NetworkEvent.WOKE:
                self.probe()
            case NetworkEvent.CHANGED:
                for client in self.clients:
                    client.hurry()

    def retry_now(self) -> None:
        for client in self.clients:
            client.retry_now()

    def check(self) -> None:
        for client in self.clients:
            client.check()

    def probe(self) -> None:
        for client in self.clients:
            client.probe()

    def close(self) -> None:
        for client in self.clients:
            client.close()

    # What the clients ask

    @property
    def watched(self) -> Collection[str]:
        return self._watchers

    def publication(self, client: Client) -> m.Publish:
        self.serial += 1
        ttl = milliseconds(max(HEARTBEATS_TO_EXPIRY * self._heartbeat, SHORTEST_TTL))
        update = self._links.monitor.address_update
        fleet = (client.follower.follow(client), VERSION) if client.follower else (None, "")
        return m.Publish(self._links.instance, self.serial, self._services, update, ttl, *fleet)

    def on_records(self, id: str) -> None:
        known = [record for client in self.clients for record in client.records.get(id, ())]
        known.sort(key=lambda record: record.serial)
        self._records[id] = {record.instance: record for record in known}
        for on_change in list(self._watchers.get(id, ())):
            on_change()

    def on_incoming(self, client: Client, incoming: m.Incoming) -> None:
        has_room = self._accepting < MAX_ACCEPTING
        if has_room and (incoming.id in self._watchers or self._consents(incoming.id)):
            self._accepting += 1
            self._links.tasks.start(self._accept(client, incoming))
        else:
            client.send(m.Decline(incoming.ticket))

    async def _accept(self, client: Client, incoming: m.Incoming) -> None:
        assert client.route
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                route = replace(client.route, relay=client.id)
                link = await splice(self._links, route, m.AcceptRelay(incoming.ticket))
        except (OSError, ProtocolError) as error:
            log.debug("relay failed", peer=incoming.id, cause=describe(error))
        else:
            if not link.error:
                self._links.on_event(link)
        finally:
            self._accepting -= 1

    def _publish(self) -> None:
        for client in self.clients:
            client.ask(self.publication(client))


def _addresses_by_id(nameservers: Sequence[Contact]) -> dict[str, list[Address]]:
    """A nameserver gets one link, however many addresses it has: a second would end the first."""
    addresses: dict[str, list[Address]] = {}
    for nameserver in dict.fromkeys(nameservers):
        assert nameserver.address
        addresses.setdefault(nameserver.id, []).append(nameserver.address)
    return addresses
