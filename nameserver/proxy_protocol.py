"""The header of the PROXY protocol, versions 1 and 2, in which a front names its client."""

import contextlib
import ipaddress
import re
import struct
from typing import NamedTuple

from mobistream.protocol.addresses import IP, Address

V1_SIGNATURE, V2_SIGNATURE = b"PROXY ", b"\r\n\r\n\0\r\nQUIT\n"
MAX_V1_SIZE = 107  # the protocol's own limit
MAX_V2_SIZE = 1024  # ours, with room for the optional fields that cloud load balancers add

_V1_TCP = re.compile(rb"PROXY TCP([46]) ([\da-fA-F:.]+) ([\da-fA-F:.]+) (\d{1,5}) (\d{1,5})")
_V2_START = struct.Struct("!12sBBH")
_V2_LOCAL, _V2_PROXY = 0x20, 0x21
_V2_TCP = {0x11: struct.Struct("!4s4xH2x"), 0x21: struct.Struct("!16s16xH2x")}
_V2_OTHER = {0x00, 0x12, 0x22, 0x31, 0x32}  # unspecified, UDP and Unix sockets


class HeaderError(ConnectionError):
    """The bytes begin as a header does, but are not a valid one."""


class Header(NamedTuple):
    size: int
    client: Address | None  # None in a health check, or if the client did not use TCP


NO_HEADER = Header(0, None)


def parse(data: bytes) -> Header | None:
    """Read the header at the start of a connection's bytes. None if it takes more to tell."""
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
    if command == _V2_LOCAL or family in _V2_OTHER:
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
