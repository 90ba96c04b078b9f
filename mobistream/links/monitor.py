"""Noticing a move: which links it has broken, and where we can be dialled now."""

import contextlib
import errno
import functools
import ipaddress
from collections.abc import Callable, Sequence

from mobistream import log
from mobistream.links.host import Host
from mobistream.links.interfaces import LocalAddress
from mobistream.links.link import Link
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate, candidates


class NetworkMonitor:
    def __init__(self, host: Host, listening: Callable[[], list[Address]]) -> None:
        self.address_update = AddressUpdate(0, (), None)
        self.on_moved: list[Callable[[], None]] = []  # `address_update` has changed
        self.on_event: list[Callable[[], None]] = []  # a dial that failed may work now
        self.on_wake: list[Callable[[], None]] = []  # any link may have died unseen
        self._host = host
        self._listening = listening
        self._links: dict[Link, str | None] = {}  # each with the source that its route had
        self._local: dict[str, LocalAddress] = {}  # by IP
        self._stop_watching: Callable[[], None] = lambda: None

    def start(self) -> None:
        self._stop_watching = self._host.watch(self._on_change, self._on_wake)
        self._local = self._read_local()
        self.address_update = self._locate(0)

    def close(self) -> None:
        self._stop_watching()
        for link in list(self._links):
            link.drop()

    def break_all(self) -> None:
        """Act as if a move had touched every link."""
        self._on_move(list(self._links), changed=True)

    def track(self, link: Link) -> None:
        self._links[link] = link.local.host if link.local else None
        link.when_closed(self._untrack)
        if link.remote and not link.remote.is_loopback:
            with contextlib.suppress(OSError):
                self._links[link] = self._host.source_for(link.remote.host)

    def _untrack(self, link: Link) -> None:
        del self._links[link]

    def _on_change(self) -> None:
        try:
            local = self._read_local()
            touched = self._touched(local)
            self._local = local
            changed = self._locate(self.address_update.moves) != self.address_update
        except OSError as error:  # out of descriptors; silence will show any dead link
            log.warning("cannot read the network's state", cause=str(error))
        else:
            self._on_move(touched, changed=changed)

    def _on_move(self, touched: list[Link], *, changed: bool) -> None:
        """The owners of broken links dial again at once."""
        for link in touched:
            link.fail(OSError(errno.ENETRESET, "moved"))
        if touched or changed:
            self.address_update = self._locate(self.address_update.moves + 1)
            log.debug("moved", addresses=list(map(str, self.address_update.addresses)))
            _notify(self.on_moved)
        _notify(self.on_event)

    def _read_local(self) -> dict[str, LocalAddress]:
        return {address.ip: address for address in self._host.local_addresses()}

    def _touched(self, local: dict[str, LocalAddress]) -> list[Link]:
        """The links whose address has gone, or whose route now leads another way."""
        source_for, gone = functools.cache(self._host.source_for), self._local.keys() - local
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

    def _locate(self, moves: int) -> AddressUpdate:
        bound = self._listening()
        addresses = [reachable for address in bound for reachable in self._expand(address)]
        port = next((address.port for address in bound if not address.is_loopback), None)
        return AddressUpdate(moves, tuple(addresses[:MAX_CANDIDATES]), port)

    def _expand(self, bound: Address) -> Sequence[Address]:
        if not bound.is_wildcard:
            return [bound]
        served = (ip for ip in self._host.addresses() if bound.host != "0.0.0.0" or ":" not in ip)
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


def _notify(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
