"""The PROXY protocol's header."""

import pytest

from mobistream.protocol.addresses import Address
from nameserver.fronts import NO_HEADER, V2_SIGNATURE, HeaderError, parse_header
from tests.fuzz.proxy_protocol import LOCAL, UNKNOWN, raw_v2, v1, v2

TLS = b"\x16\x03\x01"


@pytest.mark.parametrize(
    ("header", "client"),
    [
        (v1("192.0.2.1"), "192.0.2.1:5000"),
        (v2("192.0.2.1"), "192.0.2.1:5000"),
        (v1("2001:DB8:0::1"), "[2001:db8::1]:5000"),
        (v2("2001:db8::1"), "[2001:db8::1]:5000"),
        (v1("::ffff:192.0.2.1"), "192.0.2.1:5000"),
        (v2("::ffff:192.0.2.1"), "192.0.2.1:5000"),
        (v2("192.0.2.1", extra=b"\4\0\2\0\0"), "192.0.2.1:5000"),
        (UNKNOWN, None),
        (b"PROXY UNKNOWN ::1 ::1 1 2\r\n", None),
        (LOCAL, None),
        (raw_v2(0x20, 0x11, bytes(range(12))), None),
        (raw_v2(0x21, 0x31, bytes(216)), None),
    ],
)
def test_a_header_gives_its_size_and_its_client_once_it_is_whole(header, client):
    assert parse_header(header + TLS) == (len(header), client and Address.parse(client))
    assert {parse_header(header[:size]) for size in range(len(header))} == {None}


@pytest.mark.parametrize("data", [TLS[:1], b"POST", b"\r\n\r\nx"])
def test_other_bytes_are_no_header(data):
    assert parse_header(data) == NO_HEADER


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PROXY " + b"x" * 101, "longer than 107 bytes"),
        (b"PROXY UNKNOWN\n", "CR LF"),
        (b"PROXY \r\n", "no valid TCP addresses"),
        (b"PROXY TCP4 ::1 ::1 1 2\r\n", "no valid TCP addresses"),
        (v1("192.0.2.256"), "no valid TCP addresses"),
        (v1("192.0.2.1", 65536), "no valid TCP addresses"),
        (v1("fe80::1%\x1b[2J"), r"fe80::1%\\x1b"),
        (raw_v2(0x31, 0x11), "version or command 0x31"),
        (raw_v2(0x21, 0x41), "address family 0x41"),
        (raw_v2(0x21, 0x21, bytes(12)), "too short"),
        (V2_SIGNATURE + b"\x21\x11\xff\xff", "longer than 1024 bytes"),
    ],
)
def test_a_bad_header_is_refused_with_its_cause(data, cause):
    with pytest.raises(HeaderError, match=cause):
        parse_header(data)
