"""Accepting links that may come through a front: a reverse proxy, such as nginx or HAProxy.

A front names its client in a header of the PROXY protocol, version 1 or 2.
"""

import asyncio
import contextlib
import ipaddress
import re
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mobistream import log
from mobistream.links.acceptor import Acceptor
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import IP, Address, AddressUpdate, candidates, parse_ip
from mobistream.protocol.codec import Codec
from nameserver.limits import loop_time

# A front writes its header all at once, so this counts from the header's first byte.
HEADER_TIMEOUT = 2.0
V1_SIGNATURE, V2_SIGNATURE = b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"
# The protocol sets the first limit. Ours has room for the fields that cloud load balancers add.
MAX_V1_SIZE, MAX_V2_SIZE = 107, 1024

_V1_TCP = re.compile(rb"PROXY TCP([46]) ([\da-fA-F:.]+) ([\da-fA-F:.]+) (\d{1,5}) (\d{1,5})")
_V2_START = struct.Struct("!12sBBH")
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_TCP = {0x11: struct.Struct("!4s4xH2x"), 0x21: struct.Struct("!16s16xH2x")}
_V2_NOT_TCP = {0x00, 0x12, 0x22, 0x31, 0x32}


class HeaderError(ConnectionError):
    """The bytes begin as a header does, but are not a valid one."""


class Header(NamedTuple):
    """`client` is None in a health check, or if the client did not use TCP."""

    size: int
    client: Address | None


NO_HEADER = Header(0, None)


class Fronts:
    """The addresses whose PROXY headers are believed."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._networks = list(map(_parse_network, texts))
        self.log_limiter = log.LogLimiter(loop_time)

    def __contains__(self, source: Address | None) -> bool:
        ip = source.ip if source else None
        return ip is not None and any(ip in network for network in self._networks)


class AcceptedLink(Link):
    """A link that may begin with a PROXY header. It tells the acceptor whose link it is."""

    def __init__(
        self,
        tls_context: TlsContext,
        codec: Codec,
        fronts: Fronts,
        acceptor: Acceptor,
        on_connected: Callable[[Link], None],
    ) -> None:
        super().__init__(tls_context, codec, on_connected=on_connected)
        self._fronts, self._acceptor = fronts, acceptor
        self._header: Header | None = None
        self._header_timer: asyncio.TimerHandle | None = None
        self._unread = b""

    @property
    def remote_is_front(self) -> bool:
        """Is `remote` a front's address, which may stand for any client?"""
        return not (self._header and self._header.client) and self.remote in self._fronts

    @property
    def client_address(self) -> Address | None:
        return None if self.remote_is_front else self.remote

    def addresses_from(self, update: AddressUpdate) -> tuple[Address, ...]:
        """Where the endpoint that sent `update` may be dialled."""
        if self.remote_is_front:
            return candidates(update.addresses, self.remote)
        return update.seen_from(self.remote)

    def data_received(self, ciphertext: bytes | memoryview) -> None:
        if self._header:
            super().data_received(ciphertext)
        elif not self.error:
            self._unread += ciphertext
            if self._read_header():
                unread, self._unread = self._unread, b""
                super().data_received(unread)

    def _read_header(self) -> bool:
        """Return whether TLS comes next."""
        from_front = self.remote in self._fronts
        try:
            header = parse_header(self._unread)
        except HeaderError as error:
            self._refuse(error)
            return False
        if header is None:
            if not self._header_timer:
                late = HeaderError(f"its PROXY header took more than {HEADER_TIMEOUT:g} s")
                timer = self._loop.call_later(HEADER_TIMEOUT, self._refuse, late)
                self._header_timer = timer
                self.when_closed(lambda _: timer.cancel())
            return False
        if self._header_timer:
            self._header_timer.cancel()
        if header != NO_HEADER and not from_front:
            self._refuse_unnamed()
            return False
        self._header, self._unread = header, self._unread[header.size :]
        if from_front:
            self._acceptor.set_source(self, header.client or self.remote)
        return True

    def _refuse(self, error: HeaderError) -> None:
        # The operator can do nothing about garbage from anyone but a front.
        if self.remote_is_front:
            self._warn(error)
        self.fail(error)

    def _refuse_unnamed(self) -> None:
        error = HeaderError("it sent a PROXY header, but is not named as a front")
        # A connection that is reset before we accept it has no address. HAProxy's checks do that.
        if host := self.remote and self.remote.host:
            cure = f"if {host} is your own proxy, start the nameserver with --front {host}"
            self._warn(error, cure=cure)
        self.fail(error)

    def _warn(self, error: HeaderError, **fields: str) -> None:
        if self.remote and self._fronts.log_limiter.allows(self.remote.host):
            log.warning("header refused", source=str(self.remote), cause=str(error), **fields)


def _parse_network(text: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    host, slash, prefix = text.strip().partition("/")
    try:
        given = ipaddress.ip_interface(f"{parse_ip(host)}{slash}{prefix}")
    except ValueError:
        raise ValueError(f"{text!r} is no front: expected IP or IP/PREFIX") from None
    if not given.network.prefixlen or (given.ip.is_unspecified and not slash):
        raise ValueError(
            f"{text!r} is no front: name the address that the proxy connects from, "
            "as a front can claim any address for a client"
        )
    if given.ip != given.network.network_address:
        raise ValueError(f"{text!r} is ambiguous as a front: use {given.ip} or {given.network}")
    return given.network


def parse_header(data: bytes) -> Header | None:
    """Read the header at the start of a connection's bytes, or return None if it takes more."""
    if data.startswith(V1_SIGNATURE):
        return _parse_v1(data)
    if data.startswith(V2_SIGNATURE):
        return _parse_v2(data)
    return None if V1_SIGNATURE.startswith(data) or V2_SIGNATURE.startswith(data) else NO_HEADER


def _parse_v1(data: bytes) -> Header | None:
    line, newline, _ = data[:MAX_V1_SIZE].partition(b"\n")
    if not newline:
        if len(line) == MAX_V1_SIZE:
            raise HeaderError(f"its PROXY header is longer than {MAX_V1_SIZE} bytes")
        return None
    if not line.endswith(b"\r"):
        raise HeaderError("its PROXY header does not end with CR LF")
    size, line = len(line) + 1, line[:-1]
    if line.split(b" ")[1] == b"UNKNOWN":
        return Header(size, None)
    if match := _V1_TCP.fullmatch(line):
        version, *hosts, port, own_port = map(bytes.decode, match.groups())
        with contextlib.suppress(ValueError):
            ip, _own_ip = map(ipaddress.ip_address, hosts)
            if ip.version == int(version) and int(own_port) <= 65535:
                return Header(size, _address(ip, int(port)))
    raise HeaderError(f"its PROXY header has no valid TCP addresses: {line!r}")


def _parse_v2(data: bytes) -> Header | None:
    if len(data) < _V2_START.size:
        return None
    _, command, family, length = _V2_START.unpack_from(data)
    if command not in (_V2_LOCAL, _V2_PROXY):
        raise HeaderError(f"its PROXY header has the unknown version or command {command:#04x}")
    if (size := _V2_START.size + length) > MAX_V2_SIZE:
        raise HeaderError(f"its PROXY header is longer than {MAX_V2_SIZE} bytes")
    if len(data) < size:
        return None
    if command == _V2_LOCAL or family in _V2_NOT_TCP:
        return Header(size, None)
    if not (addresses := _V2_TCP.get(family)):
        raise HeaderError(f"its PROXY header has the unknown address family {family:#04x}")
    if length < addresses.size:
        raise HeaderError("its PROXY header is too short for its addresses")
    packed, port = addresses.unpack_from(data, _V2_START.size)
    return Header(size, _address(ipaddress.ip_address(packed), port))


def _address(ip: IP, port: int) -> Address:
    # A front with one socket for both families sees IPv4 clients as mapped, all in one /64.
    return Address(str(getattr(ip, "ipv4_mapped", None) or ip), port)
