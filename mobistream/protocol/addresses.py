"""Addresses of hosts and serial lines, and which of those that others tell us may be dialled."""

import contextlib
import functools
import ipaddress
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

MAX_CANDIDATES = 8
MAX_HOST = 253
LOOPBACK = "127.0.0.1"
_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[\w:.]+(?:%[\w.-]+)?)\]|(?P<host>[\w.-]*))(?::(?P<port>[0-9]+))?"
)
_NUMBERS = re.compile(r"(?:(?:[0-9]+|0x[0-9a-f]*)(?:\.|$))+")

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


@functools.lru_cache(maxsize=1024)
def parse_ip(host: str) -> IP | None:
    """The IP address that `host` spells, with IPv4-mapped ones unmapped. None for a name."""
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


@dataclass(frozen=True, slots=True)
class Address:
    host: str  # It is an IP address or a DNS name, or empty for any local address.
    port: int

    def __post_init__(self) -> None:
        if self.port > 65535:
            raise ValueError(f"port {self.port} is above 65535")
        if len(self.host) > MAX_HOST:
            raise ValueError(f"{self.host[:80]!r} is no host name: it is too long")

    @classmethod
    def parse(cls, text: str, default_port: int | None = None) -> "Address":
        """Read `host:port` or `[ipv6]:port`."""
        name, percent, rest = text.strip().partition("%")
        text = name.lower() + percent + rest  # Only an interface's name minds its case.
        match = _HOST_AND_PORT.fullmatch(f"[{text}]" if ":" in text and parse_ip(text) else text)
        if not match or (match["ipv6"] and not parse_ip(match["ipv6"])):
            raise ValueError(f"{text!r} is no address: expected HOST:PORT or [IPV6]:PORT")
        host = match["ipv6"] or _unambiguous(match["host"])
        if not all(0 < len(part) < 64 for part in _labels(host)):
            raise ValueError(f"{host!r} is no host name")
        port = int(match["port"]) if match["port"] else default_port
        if port is None:
            raise ValueError(f"{text!r} lacks a port: expected HOST:PORT")
        return cls(host, port)

    @classmethod
    def parse_local(
        cls, text: str, default_port: int | None = None, *, default_host: str = ""
    ) -> "Address":
        """Read `[HOST:]PORT`, as users name an address on their own machine."""
        text = text.strip()
        address = cls.parse(f":{text}" if text.isdecimal() else text, default_port)
        return cls(address.host or default_host, address.port)

    @property
    def ip(self) -> IP | None:
        return parse_ip(self.host)

    @property
    def ascii_host(self) -> str:
        """The host as other protocols carry it. A name that IDNA rules out raises `OSError`."""
        if self.host.isascii():
            return self.host
        with contextlib.suppress(UnicodeError):
            if re.fullmatch(rf"[\w.-]{{1,{MAX_HOST}}}", name := self.host.encode("idna").decode()):
                return name
        raise OSError("that is no valid host name")

    @property
    def is_wildcard(self) -> bool:
        return self.ip.is_unspecified if self.ip else not self.host

    @property
    def is_loopback(self) -> bool:
        return self.ip is not None and self.ip.is_loopback

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class UdpAddress(Address):
    """A local UDP port. It never equals the TCP port of the same number."""

    __slots__ = ()

    def __str__(self) -> str:
        return f"udp:{Address.__str__(self)}"


def _unambiguous(host: str) -> str:
    """Resolvers take any numbers for an IPv4 address: 127.0.0.010 is 127.0.0.8, and 10.1 works."""
    if not _NUMBERS.fullmatch(unicodedata.normalize("NFKC", host).lower()):
        return host
    plain = re.sub(r"\b0+(?=[0-7]\b)", "", host)  # These are the same in octal.
    if not parse_ip(plain):
        raise ValueError(
            f"{host!r} is no IPv4 address: expected four numbers up to 255, without leading zeros"
        )
    return plain


def _labels(host: str) -> list[str]:
    return host.removesuffix(".").split(".") if host else []


@dataclass(frozen=True, slots=True)
class AddressUpdate:
    """Where an endpoint listens, as it tells its peers and its nameservers."""

    moves: int  # It rises with each change, so that old news can be told from new.
    addresses: tuple[Address, ...]
    port: int | None  # In case of a NAT, it is worth trying at whatever IP the hearer sees.

    def __post_init__(self) -> None:
        if self.port is not None and self.port > 65535:
            raise ValueError(f"port {self.port} is above 65535")

    def seen_from(self, source: Address | None) -> tuple[Address, ...]:
        """The candidates to take from this, given where it came from."""
        seen = [Address(source.host, self.port)] if source and self.port else []
        return candidates([*seen, *self.addresses], source)


def candidates(told: Iterable[Address], source: Address | None) -> tuple[Address, ...]:
    """Keep what is safe to dial on the word of `source`, which must not aim us at ourselves."""
    from_loopback = source is not None and source.is_loopback
    safe = (
        Address(str(ip), address.port)
        for address in told
        if (ip := address.ip) and address.port and "%" not in address.host
        if (from_loopback if ip.is_loopback else _is_routable(ip))
    )
    return tuple(dict.fromkeys(safe))[:MAX_CANDIDATES]


def _is_routable(ip: IP) -> bool:
    broadcast = ip.packed == b"\xff" * 4
    return not (ip.is_link_local or ip.is_multicast or ip.is_unspecified or broadcast)


DEFAULT_BAUD, LOWEST_BAUD, HIGHEST_BAUD = 115_200, 1200, 12_000_000
BITS_PER_BYTE = 10  # Each has a start bit and a stop bit.
_ADDRESS = re.compile(
    r"(?ai:serial)://(?P<device>(?:/[\w.:+=@-]+)+)(?:\?(?ai:baud)=(?P<baud>[0-9]{1,9}))?"
)


@dataclass(frozen=True, slots=True)
class LineAddress:
    device: str  # This is an absolute path.
    baud: int = DEFAULT_BAUD

    @classmethod
    def parse(cls, text: str) -> "LineAddress":
        """Read `serial:///dev/ttyUSB0?baud=57600`."""
        if not (match := _ADDRESS.fullmatch(text.strip())):
            raise ValueError(
                f"{text.strip()[:200]!r} is no serial line: expected serial:///dev/NAME[?baud=N]"
            )
        baud = int(match["baud"] or DEFAULT_BAUD)
        if not LOWEST_BAUD <= baud <= HIGHEST_BAUD:
            raise ValueError(f"baud must be from {LOWEST_BAUD} to {HIGHEST_BAUD}, not {baud}")
        return cls(match["device"], baud)

    @property
    def rate(self) -> float:
        """The bytes that it carries each second."""
        return self.baud / BITS_PER_BYTE

    def __str__(self) -> str:
        return f"serial://{self.device}?baud={self.baud}"


def names_line(text: str) -> bool:
    """Is `text` meant as a line? `serial:7401` is a host and a port."""
    return text.strip().lower().startswith("serial:/")
