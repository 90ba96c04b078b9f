"""One endpoint on the network: where it listens, its links, and what a move does to them."""

import asyncio
import contextlib
import errno
import functools
import ipaddress
from collections.abc import Callable, Sequence

from mobistream import log
from mobistream.core.addresses import MAX_CANDIDATES, Address, Whereabouts, candidates
from mobistream.core.frames import STREAM
from mobistream.core.line.address import LineAddress
from mobistream.core.wire import Vocabulary
from mobistream.identity import Identity
from mobistream.net.gate import HANDSHAKE_TIMEOUT
from mobistream.net.host import Host, Listener
from mobistream.net.interfaces import LocalAddress
from mobistream.net.link import Link
from mobistream.net.serial.lines import Lines
from mobistream.net.tasks import Tasks
from mobistream.net.tls import Credentials


class Presence:
    def __init__(self, host: Host, identity: Identity) -> None:
        self.host = host
        self.instance, self._unregister = host.register()
        self.credentials = Credentials(identity)
        self.tasks = Tasks()
        self.listeners: list[Listener] = []
        self.lines = Lines(self.instance, host.open_device, self._accept)
        self.whereabouts = Whereabouts(0, (), None)
        self.on_accepted: Callable[[Link], None] = Link.drop
        self.on_moved: list[Callable[[], None]] = []  # `whereabouts` has changed
        self.on_event: list[Callable[[], None]] = []  # a dial that failed may work now
        self.on_wake: list[Callable[[], None]] = []  # any link may have died unseen
        self._links: dict[Link, str | None] = {}  # each with the source that its route had
        self._source: Address | None = None
        self._local: dict[str, LocalAddress] = {}  # by IP
        self._stop_watching: Callable[[], None] | None = None

    async def start(self, addresses: Sequence[Address | LineAddress]) -> None:
        self._stop_watching = self.host.watch(self._on_change, self._on_wake)
        for address in addresses:
            if isinstance(address, LineAddress):
                await self.lines.open(address)
            else:
                self.listeners.append(await self.host.listen(address, self._accept))
        self._local = self._read_local()
        self.whereabouts = self._locate(0)

    async def aclose(self) -> None:
        if self._stop_watching:
            self._stop_watching()
        self._close_listeners()
        for link in list(self._links):
            link.drop()
        await self.tasks.aclose()
        await self.lines.aclose()
        self._unregister()
        await asyncio.sleep(0)  # transports close on the next turn of the loop

    async def dial(self, address: Address, peer_id: str, vocabulary: Vocabulary) -> Link:
        """A link to the holder of `peer_id` at an IP address."""
        link = Link(self.credentials, vocabulary, expect=peer_id, on_connected=self._track)
        source = self._source
        pinned = source.host if source and (":" in source.host) == (":" in address.host) else None
        with link.dropped_on_error():
            await self.host.connect(address, link, pinned)
            await link.secured()
        return link

    async def dial_line(self, address: LineAddress, peer_id: str) -> Link:
        """Likewise on one of `lines`. The time limit starts when the handshake gets its turn."""
        link = Link(self.credentials, STREAM, expect=peer_id, on_connected=self._track)
        with link.dropped_on_error():
            await self.lines.connect(address, link)
            async with asyncio.timeout(HANDSHAKE_TIMEOUT + link.slowness):
                await link.secured()
        return link

    async def migrate(self, to: Address | None) -> None:
        """Act as if the address had changed, and with `to`, change it."""
        if to is not None:
            await self._relocate(to)
        for link in list(self._links):
            link.fail(OSError(errno.ENETRESET, "moved"))
        self._announce_move()
        _notify(self.on_event)

    async def _relocate(self, to: Address) -> None:
        if not self.listeners:
            (trial := await self.host.listen(Address(to.host, 0), self._accept)).close()
            to = trial.address
        elif [to] != [listener.address for listener in self.listeners]:
            listener = await self.host.listen(to, self._accept)
            self._close_listeners()
            self.listeners, to = [listener], listener.address
        self._source = None if _is_wildcard(to) else to

    def _close_listeners(self) -> None:
        while self.listeners:
            self.listeners.pop().close()

    def _accept(self) -> Link:
        return Link(self.credentials, STREAM, on_connected=self._accepted)

    def _accepted(self, link: Link) -> None:
        self._track(link)
        self.on_accepted(link)

    def _track(self, link: Link) -> None:
        self._links[link] = link.local.host if link.local else None
        link.when_closed(self._untrack)
        if link.remote and not link.remote.is_loopback:
            with contextlib.suppress(OSError):
                self._links[link] = self.host.source_for(link.remote.host)

    def _untrack(self, link: Link) -> None:
        del self._links[link]

    def _on_change(self) -> None:
        """Break the links that the event touched. Their owners dial again at once."""
        try:
            local = self._read_local()
            touched = self._touched(local)
            self._local = local
            changed = self._locate(self.whereabouts.moves) != self.whereabouts
        except OSError as error:  # out of descriptors; silence will show any dead link
            log.warning("cannot read the network's state", cause=str(error))
            return
        for link in touched:
            link.fail(OSError(errno.ENETRESET, "moved"))
        if touched or changed:
            self._announce_move()
        _notify(self.on_event)

    def _read_local(self) -> dict[str, LocalAddress]:
        return {address.ip: address for address in self.host.local_addresses()}

    def _touched(self, local: dict[str, LocalAddress]) -> list[Link]:
        """The links whose address has gone, or whose route now leads another way."""
        source_for, gone = functools.cache(self.host.source_for), self._local.keys() - local
        touched = []
        for link, old in self._links.items():
            if link.local and link.remote and not link.remote.is_loopback and not link.error:
                own, new = link.local.host, source_for(link.remote.host)
                if new == own or (old and new and _is_renewal(local.get(old), local.get(new))):
                    self._links[link] = new
                if own in gone or new != self._links[link]:
                    touched.append(link)
        return touched

    def _on_wake(self) -> None:
        self._on_change()
        _notify(self.on_wake)

    def _announce_move(self) -> None:
        self.whereabouts = self._locate(self.whereabouts.moves + 1)
        log.debug("moved", addresses=[str(address) for address in self.whereabouts.addresses])
        _notify(self.on_moved)

    def _locate(self, moves: int) -> Whereabouts:
        bound = [listener.address for listener in self.listeners]
        addresses = [reachable for address in bound for reachable in self._expand(address)]
        port = next((address.port for address in bound if not address.is_loopback), None)
        return Whereabouts(moves, tuple(addresses[:MAX_CANDIDATES]), port)

    def _expand(self, bound: Address) -> Sequence[Address]:
        if not _is_wildcard(bound):
            return [bound]
        served = (ip for ip in self.host.addresses() if bound.host != "0.0.0.0" or ":" not in ip)
        return candidates((Address(ip, bound.port) for ip in served), source=None)


def _is_renewal(old: LocalAddress | None, new: LocalAddress | None) -> bool:
    """Whether a route's source has changed only because IPv6 replaces addresses as they age.

    The old one works on. A temporary address gets its successor just before it is deprecated.
    """
    if not old or not new or old == new or ":" not in old.ip:
        return False
    subnet = ipaddress.IPv6Network((old.ip, 64), strict=False)
    succeeds = new.interface == old.interface and ipaddress.IPv6Address(new.ip) in subnet
    return old.deprecated or succeeds


def _is_wildcard(address: Address) -> bool:
    return address.ip.is_unspecified if address.ip else not address.host


def _notify(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
