"""What must hold for any bytes from a gateway's client, or from a server behind it."""

import contextlib

import h11

from mobistream.gateway import http, socks

CHUNKS = b"3;note\r\nabc\r\n0\r\nTrailer: 1\r\n\r\nnext"
SEEDS = [
    b"GET http://a.fleet:81?q HTTP/1.1\r\nHost: b\r\nConnection: upgrade\r\nUpgrade: c\r\n\r\n",
    b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
    b"CONNECT a.fleet:22 HTTP/1.0\n\n",
    b"HTTP/1.1 100 Go on\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nabc",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS,
    b"\5\1\0\5\1\0\3\7a.fleet\0\x50",
]


def check_gateway(data):
    with contextlib.suppress(socks.SocksError):
        if socks.take_greeting(rest := bytearray(data)) and (
            tunnel := socks.SocksRequest.read(rest)
        ):
            assert tunnel.size <= len(rest)
    with contextlib.suppress(http.HttpError):
        if request := http.HttpRequest.read(bytearray(data)):
            assert request.size <= len(data) and request.for_server().endswith(b"\r\n\r\n")
    assert passed_on([data]) == passed_on([bytes([byte]) for byte in data[:2000]] + [data[2000:]])
    if passed := passed_on([data]):
        check_ends_where_a_client_thinks(passed)


def passed_on(pieces):
    """What the client gets of a response, if that is whole. It is saved after each piece."""
    exchange = http.HttpExchange("GET", False, True, http.Body(0))
    received, passed = bytearray(), b""
    with contextlib.suppress(ValueError):
        for piece in pieces:
            received += piece
            while not exchange.response and (head := exchange.take_response_head(received)):
                passed += head[1]
            passed += exchange.response.take(received) if exchange.response else b""
            exchange = http.HttpExchange.restore(exchange.save())
        if exchange.response and exchange.response.is_complete:
            return passed
    return None


def check_ends_where_a_client_thinks(response):
    client = h11.Connection(h11.CLIENT, 1 << 20)
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    client.receive_data(response)
    with contextlib.suppress(h11.RemoteProtocolError):  # It may be stricter about trailers.
        while not isinstance(event := client.next_event(), h11.EndOfMessage):
            assert event is not h11.NEED_DATA
        assert client.trailing_data[0] == b""
