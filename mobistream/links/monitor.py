"""Noticing a move: which links it has broken, and where we can be dialled now."""

import asyncio
import contextlib
import enum
import errno
import functools
import ipaddress
import itertools
import os
from collections.abc import Callable, Sequence

from mobistream import log
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate, candidates
from mobistream.system.host import FAR_AWAY, Host
from mobistream.system.interfaces import LocalAddress, Uplink

LOOK_UP_EVERY, RETRY_AFTER = 60.0, 5.0
MAX_LANS = 16


class Advertised:
    """Owns the outside addresses that lead to us, as through a router's or container's port.

    Others dial only IP addresses on our word, so we look names up ourselves.
    """

    def __init__(self, texts: Sequence[str] = ()) -> None:
        self.given = list(dict.fromkeys(map(_parse, texts)))
        if len(self.given) > MAX_CANDIDATES:
            raise ValueError(f"at most {MAX_CANDIDATES} addresses can be advertised")
        self._found: dict[str, list[str]] = {}
        ports = [address.port for address in self.given if not address.host]
        if len(ports) > 1:
            raise ValueError("only one port can be advertised without a host")
        self.port = ports[0] if ports else None  # It is at whatever address others see us.

    def __bool__(self) -> bool:
        return bool(self.given)

    @property
    def addresses(self) -> list[Address]:
        return [
            Address(ip, address.port)
            for address in self.given
            for ip in ([address.host] if address.ip else self._found.get(address.host, ()))
        ]

    async def follow(self, host: Host, on_change: Callable[[], None]) -> None:
        names = dict.fromkeys(each.host for each in self.given if each.host and not each.ip)
        failing: set[str] = set()
        while names:
            for name in names:
                try:
                    found = sorted(await host.resolve(name))
                except OSError as error:
                    if name not in failing:
                        log.warning("advertised name not found", name=name, cause=describe(error))
                    failing.add(name)
                    continue
                failing.discard(name)
                if found != self._found.get(name):
                    self._found[name] = found
                    on_change()
            await asyncio.sleep(RETRY_AFTER if failing else LOOK_UP_EVERY)


def advertised_in_environment() -> list[str]:
    texts = os.environ.get("MOBISTREAM_ADVERTISE", "").replace(",", " ").split()
    try:
        Advertised(texts)
    except ValueError as error:
        raise ValueError(f"MOBISTREAM_ADVERTISE: {error}") from None
    return texts


def _parse(text: str) -> Address:
    try:
        address = Address.parse_local(text)
    except ValueError as error:
        raise ValueError(f"bad address to advertise: {error}") from None
    if not address.port:
        raise ValueError(f"{text!r} can't be advertised: nobody can dial port 0")
    if address.ip and not (address.is_loopback or candidates([address], source=None)):
        raise ValueError(
            f"{text!r} can't be advertised, as no other machine can dial it: "
            f"give the outside address, or :{address.port} for the one that the nameserver sees"
        )
    return address


class NetworkEvent(enum.Enum):
    MOVED = "our `address_update` has changed"
    CHANGED = "a dial that failed may work now"
    WOKE = "any link may have died unseen"
    LINE_ANSWERED = "a serial line has a new other end"


class NetworkMonitor:
    """Owns what we know of this machine's addresses and uplinks, and tracks every link."""

    def __init__(
        self,
        host: Host,
        listening: Callable[[], list[Address]],
        advertised: Advertised,
        on_event: Callable[[NetworkEvent], None],
    ) -> None:
        self.address_update = AddressUpdate(0, (), None)
        self._on_event = on_event
        self._host = host
        self._listening = listening
        self._advertised = advertised
        self._links: dict[Link, str | None] = {}  # Each has the source that its route had.
        self._local: dict[str, LocalAddress] = {}
        self._uplinks: list[Uplink] = []
        self._stop_watching: Callable[[], None] = lambda: None

    def start(self, moves: int) -> None:
        self._stop_watching = self._host.watch(self.reread, self._on_wake)
        self._local, self._uplinks = self._read_local(), self._host.uplinks()
        self.address_update = self._locate(moves)

    def close(self) -> None:
        self._stop_watching()
        for link in list(self._links):
            link.drop()

    def break_all(self) -> None:
        """Act as if a move had touched every link."""
        self._on_move(list(self._links), changed=True)

    @property
    def uplinks(self) -> set[str]:
        return {each.interface for each in self._uplinks}

    def interface_for(self, ip: str) -> str | None:
        """The one that the routing table picks."""
        with contextlib.suppress(OSError):
            return self._interface_of(self._host.source_for(ip))
        return None

    def backups_for(self, ip: str) -> list[str]:
        """The uplinks that may carry `ip`, besides the one that the routing table picks."""
        with contextlib.suppress(OSError):
            if len(self.uplinks) > 1 and (first := self.interface_for(ip)):
                return [interface for interface in self._uplinks_for(ip) if interface != first]
        return []

    def _uplinks_for(self, ip: str) -> list[str]:
        """A socket that is bound to an uplink takes its default route, whatever overrules that.

        So there are none if `ip`, or the internet at large, is blocked or routed elsewhere.
        """
        ipv6 = ":" in ip
        uplinks = {each.interface: each for each in self._uplinks if each.ipv6 == ipv6}
        for source in map(self._host.source_for, (ip, FAR_AWAY[ipv6])):
            picked = self._interface_of(source)  # It is unknown if it has lost its carrier.
            if not source or (picked and picked not in uplinks):
                return []
        return [interface for interface, uplink in uplinks.items() if uplink.may_carry(ip)]

    def has_only_ipv6_for(self, ipv4: str) -> bool:
        with contextlib.suppress(OSError):
            has_ipv6 = any(":" in ip for ip in self._local) and self._host.source_for(FAR_AWAY[1])
            # Where DHCP has failed, a link-local address may have a default route to nowhere.
            source = self._host.source_for(ipv4) if has_ipv6 else None
            return bool(has_ipv6 and (not source or source.startswith("169.254.")))
        return False

    def lan_addresses(self) -> list[LocalAddress]:
        """Those of the first few LAN interfaces. Many that have only a link-local one are ports."""
        uplinks = self.uplinks
        local = sorted(
            self._local.values(),
            key=lambda each: (each.interface not in uplinks, each.ip.startswith("fe80:")),
        )
        with contextlib.suppress(OSError):
            interfaces = filter(self._host.is_lan, dict.fromkeys(each.interface for each in local))
            lans = set(itertools.islice(interfaces, MAX_LANS))
            return [each for each in local if each.interface in lans]
        return []

    def source_for(self, ip: str, interface: str | None) -> str | None:
        """The local address that a dial would have."""
        if interface is None:
            return self._host.source_for(ip)
        held = (each.ip for each in self._local.values() if each.interface == interface)
        return next((own for own in held if (":" in own) == (":" in ip)), None)

    def track(self, link: Link) -> None:
        self._links[link] = link.local.host if link.local else None
        link.when_closed(self._links.__delitem__)
        self._place(link)
        if link.next_hop and not link.next_hop.is_loopback:
            with contextlib.suppress(OSError):
                self._links[link] = self._host.source_for(link.next_hop.host)

    def _place(self, link: Link) -> None:
        if link.local and link.next_hop:
            link.interface = _bound_to(link) or self._interface_of(link.local.host)
            link.on_backup = link.interface in self.backups_for(link.next_hop.host)

    def _interface_of(self, ip: str | None) -> str | None:
        return self._local[ip].interface if ip in self._local else None

    def reread(self) -> None:
        """The network, or an advertised address, may have changed."""
        try:
            local, self._uplinks = self._read_local(), self._host.uplinks()
            gone, self._local = self._local.keys() - local, local
            touched = self._touched(gone)
            for link in self._links:
                self._place(link)
            changed = self._locate(self.address_update.moves) != self.address_update
        except OSError as error:  # We are out of descriptors, and silence will show any dead link.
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
            self._on_event(NetworkEvent.MOVED)
        self._on_event(NetworkEvent.CHANGED)

    def _read_local(self) -> dict[str, LocalAddress]:
        return {address.ip: address for address in self._host.local_addresses()}

    def _touched(self, gone: set[str]) -> list[Link]:
        """The links whose address has gone, or whose route now leads another way."""
        source_for, local, touched = functools.cache(self._host.source_for), self._local, []
        for link, old in self._links.items():
            if link.local and link.next_hop and not link.next_hop.is_loopback and not link.error:
                own, new = link.local.host, source_for(link.next_hop.host)
                if new == own or (old and new and _is_renewal(local.get(old), local.get(new))):
                    self._links[link] = new
                if bound := _bound_to(link):
                    # It must not go around a VPN or a kill switch that has come up since.
                    has_changed = bound not in self._uplinks_for(link.next_hop.host)
                else:
                    has_changed = new != self._links[link]
                if own in gone or has_changed:
                    touched.append(link)
        return touched

    def _on_wake(self) -> None:
        self.reread()
        self._on_event(NetworkEvent.WOKE)

    def _locate(self, moves: int) -> AddressUpdate:
        bound = self._listening()
        own = [reachable for address in bound for reachable in self._expand(address)]
        addresses = tuple(dict.fromkeys(self._advertised.addresses + own))
        port = next((address.port for address in bound if not address.is_loopback), None)
        return AddressUpdate(moves, addresses[:MAX_CANDIDATES], self._advertised.port or port)

    def _expand(self, bound: Address) -> Sequence[Address]:
        if not bound.is_wildcard:
            return [bound]
        served = (ip for ip in self._host.addresses() if bound.host != "0.0.0.0" or ":" not in ip)
        return candidates((Address(ip, bound.port) for ip in served), source=None)


def _bound_to(link: Link) -> str | None:
    return link.route.interface if link.route else None


def _is_renewal(old: LocalAddress | None, new: LocalAddress | None) -> bool:
    """Whether a route's source has changed only because IPv6 replaces addresses as they age.

    The old one works on. A temporary address gets its successor just before it is deprecated.
    """
    if not old or not new or old == new or ":" not in old.ip:
        return False
    subnet = ipaddress.IPv6Network((old.ip, 64), strict=False)
    succeeds = new.interface == old.interface and ipaddress.IPv6Address(new.ip) in subnet
    return old.deprecated or succeeds
