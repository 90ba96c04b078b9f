"""The ways that a link can take."""

import enum
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mobistream.links.nat64 import translate
from mobistream.protocol.addresses import Address, LineAddress
from mobistream.system.proxy import Proxy


class Path(enum.StrEnum):
    """The best first."""

    DIRECT = "direct"
    RELAY = "relay"
    SERIAL = "serial"

    @property
    def is_narrow(self) -> bool:
        """All its links share one slow pipe, which mends itself.

        So a handshake is dear, and a second link gets through no sooner than the first.
        """
        return self is Path.SERIAL


class Found(enum.StrEnum):
    """How we came to have a link to a peer."""

    GIVEN = "given"
    CACHE = "cache"
    NAMESERVER = "nameserver"
    PEER = "peer"
    LAN = "lan"
    PUNCH = "punch"
    INCOMING = "incoming"


_ORDER = {path: place for place, path in enumerate(Path)}


class Rank(NamedTuple):
    """The lower, the better. A backup uplink may be metered, so a relay beats dialling on it."""

    narrow: bool
    dialled_on_backup: bool
    path: int
    on_backup: bool  # A link that the other end dialled may be on a backup too.

    @classmethod
    def of(cls, path: Path, *, on_backup: bool = False, dialled: bool = True) -> "Rank":
        return cls(path.is_narrow, on_backup and dialled, _ORDER[path], on_backup)


BEST = Rank.of(Path.DIRECT)


@dataclass(frozen=True, slots=True)
class Route:
    """One way to dial: a place, and any relay, proxy or uplink on the way there."""

    place: Address | LineAddress
    relay: str | None = None  # The nameserver with this id is at `place`, and splices us.
    instance: bytes | None = None  # It splices us to this instance.
    looked_up: str | None = None  # This DNS name gave `place`.
    proxy: Proxy | None = None
    # This backup uplink takes the place of the routing table's choice.
    interface: str | None = None
    # This IPv6 address stands for the next hop's IPv4 address. At first it is a name to look up.
    nat64: str | None = None
    found: Found = field(default=Found.GIVEN, compare=False)

    @property
    def address(self) -> Address:
        """The place of a route over TCP."""
        assert isinstance(self.place, Address)
        return self.place

    @property
    def path(self) -> Path:
        if isinstance(self.place, LineAddress):
            return Path.SERIAL
        return Path.RELAY if self.relay else Path.DIRECT

    @property
    def rank(self) -> Rank:
        return Rank.of(self.path, on_backup=self.interface is not None)

    @property
    def next_hop(self) -> Address:
        """What the socket connects to."""
        hop = self.proxy.address if self.proxy else self.address
        return Address(self.nat64, hop.port) if self.nat64 else hop

    @property
    def named(self) -> Address:
        """`place` as it was given, before any look-up."""
        return Address(self.looked_up, self.address.port) if self.looked_up else self.address

    @property
    def name(self) -> str | None:
        """The DNS name to look up first, if any. A proxy looks up the names behind it."""
        return None if self.path.is_narrow or self.next_hop.ip else self.next_hop.host

    @property
    def plain(self) -> "Route":
        return replace(self, proxy=None, interface=None, nat64=None)

    def at(self, ip: str) -> "Route":
        """The same route, with `ip` in place of `name`."""
        address = Address(ip, self.next_hop.port)
        if self.proxy:
            return replace(self, proxy=replace(self.proxy, address=address))
        return replace(self, place=address, looked_up=self.name)

    def translated(self, answer: str) -> "Route | None":
        """The same route through NAT64, given an answer that shows the prefix."""
        ip = translate(str(self.next_hop.ip), answer)
        return replace(self, nat64=ip) if ip else None

    def __str__(self) -> str:
        text = f"the relay at {self.place}" if self.relay else str(self.place)
        text += f" through {self.proxy}" if self.proxy else ""
        text += " through NAT64" if self.nat64 else ""
        return f"{text} on {self.interface}" if self.interface else text
