"""What must hold for any bytes that begin a connection to the nameserver."""

import ipaddress
import struct

from mobistream.protocol.addresses import Address
from nameserver.fronts import MAX_V2_SIZE, V2_SIGNATURE, HeaderError, parse_header


def v1(ip, port=5000):
    family, own = ("TCP6", "::1") if ":" in ip else ("TCP4", "127.0.0.1")
    return f"PROXY {family} {ip} {own} {port} 443\r\n".encode()


def v2(ip, port=5000, extra=b""):
    packed = ipaddress.ip_address(ip).packed
    body = packed + bytes(len(packed)) + struct.pack("!HH", port, 443) + extra
    return raw_v2(0x21, 0x21 if ":" in ip else 0x11, body)


def raw_v2(command, family, body=b""):
    return V2_SIGNATURE + struct.pack("!BBH", command, family, len(body)) + body


UNKNOWN, LOCAL = b"PROXY UNKNOWN\r\n", raw_v2(0x20, 0)
IPS = "192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1"
HEADERS = [b"", UNKNOWN, LOCAL, *map(v1, IPS), *map(v2, IPS), v2(IPS[0], extra=b"\4\0\1\0")]
SEEDS = [header + b"\x16\x03\x01" for header in HEADERS]


def outcome(data):
    try:
        return parse_header(data)
    except HeaderError as error:
        assert str(error).isprintable()
        return str(error)


def check_header(data):
    whole = outcome(data)
    if whole is None:
        assert len(data) < MAX_V2_SIZE
    elif not isinstance(whole, str):
        assert whole.size <= min(len(data), MAX_V2_SIZE)
        if client := whole.client:
            assert Address.parse(str(client)) == client and client.host == str(client.ip)
    # Where TCP splits the bytes must make no difference.
    for size in range(min(len(data), MAX_V2_SIZE)):
        assert outcome(data[:size]) in (None, whole)
