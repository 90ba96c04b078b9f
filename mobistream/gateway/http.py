"""HTTP/1.1 as a proxy sees it, with no I/O.

h11 reads each head. A body passes unchanged, and we only look for its end. h11 could do that too,
but what it knows in the middle of a body can't be saved for a reload.
"""

import enum
import re
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

import h11

from mobistream.protocol.codec import MAX_INT, printable
from mobistream.saved import SavedBody, SavedExchange

MAX_HEAD, MAX_LINE = 64 << 10, 8 << 10
MAX_HEADS = 100
CONNECTED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"}
_FRAMING = {b"content-length", b"transfer-encoding"}
_NO_BODY = HTTPStatus.NO_CONTENT, HTTPStatus.NOT_MODIFIED
_URL = re.compile(r"(?i)http://(?:[^/?#]*@)?([^/?#]+)([^#]*)(?:#.*)?")
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(?:;[^\r\n]*)?\r\n")
_TRAILER = re.compile(rb"[^\r\n]+\r\n")

Header = tuple[bytes, bytes]


class HttpError(Exception):
    """The client is to get this status, and this text."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        super().__init__(text)
        self.status = status


class ChunkLine(enum.StrEnum):
    """The lines of a chunked body."""

    SIZE = "size"
    CHUNK_END = "chunk end"
    TRAILER = "trailer"


@dataclass(slots=True)
class Body:
    """What is still to come of a body: so many bytes, and then maybe a line."""

    left: int | None  # None means that it ends with its connection.
    line: ChunkLine | None = None

    @classmethod
    def of(cls, head: h11.Request | h11.Response, otherwise: int | None) -> "Body":
        headers = dict(head.headers)
        length = headers.get(b"content-length")
        if b"transfer-encoding" in headers:
            # Servers disagree on where a request with both ends.
            if length and isinstance(head, h11.Request):
                raise ValueError("it has both a Content-Length and a Transfer-Encoding")
            return cls(0, ChunkLine.SIZE)
        if length and int(length) > MAX_INT:
            raise ValueError("its Content-Length is too large")
        return cls(int(length) if length else otherwise)

    def save(self) -> SavedBody:
        return SavedBody(self.left, self.line)

    @classmethod
    def restore(cls, saved: SavedBody) -> "Body":
        return cls(saved.left, ChunkLine(saved.line) if saved.line else None)

    @property
    def is_complete(self) -> bool:
        return self.left == 0 and not self.line

    def take(self, data: bytearray) -> bytes:
        """Remove and give the start of `data` that belongs to it, short of any unfinished line."""
        at = len(data) if self.left is None else 0
        while self.left is not None:
            step = min(self.left, len(data) - at)
            at, self.left = at + step, self.left - step
            if self.left or not self.line:
                break
            if not (end := data.find(b"\n", at, at + MAX_LINE) + 1):
                if len(data) - at >= MAX_LINE:
                    raise ValueError(f"its chunked body has a line of over {MAX_LINE} bytes")
                break
            self._on_line(bytes(data[at:end]))
            at = end
        taken = bytes(memoryview(data)[:at])
        del data[:at]
        return taken

    def _on_line(self, line: bytes) -> None:
        if self.line is ChunkLine.SIZE and (size := _CHUNK_SIZE.fullmatch(line)):
            self.left = int(size[1], 16)
            self.line = ChunkLine.CHUNK_END if self.left else ChunkLine.TRAILER
        elif self.line is not ChunkLine.SIZE and line == b"\r\n":
            self.line = ChunkLine.SIZE if self.line is ChunkLine.CHUNK_END else None
        elif not (self.line is ChunkLine.TRAILER and _TRAILER.fullmatch(line)):
            raise ValueError("its chunked body is malformed")


@dataclass(slots=True)
class HttpExchange:
    """One request and its response, as far as they have passed."""

    method: str
    wants_upgrade: bool
    keeps_alive: bool  # The client's connection may carry another exchange afterwards.
    request: Body
    response: Body | None = None  # It has one once the final head has passed.
    _heads: int = 0

    def save(self) -> SavedExchange:
        request, response = self.request.save(), self.response.save() if self.response else None
        return SavedExchange(self.method, self.wants_upgrade, self.keeps_alive, request, response)

    @classmethod
    def restore(cls, saved: SavedExchange) -> "HttpExchange":
        request = Body.restore(saved.request)
        response = Body.restore(saved.response) if saved.response else None
        return cls(saved.method, saved.wants_upgrade, saved.keeps_alive, request, response)

    def take_response_head(self, data: bytearray) -> tuple[int, bytes] | None:
        """Remove a whole head from `data`, and give its status and what to tell the client."""
        connection = h11.Connection(h11.CLIENT, MAX_HEAD)
        headers = [("Host", "any"), *[("Upgrade", "any")] * self.wants_upgrade]
        connection.send(h11.Request(method=self.method, target="/", headers=headers))
        try:
            head, size = _next_head(connection, data)
        except h11.RemoteProtocolError as error:
            raise ValueError(_complaint(error)) from None
        if not isinstance(head, h11.Response | h11.InformationalResponse):
            return None
        del data[:size]
        self._heads += 1
        if self._heads > MAX_HEADS:
            raise ValueError(f"it has sent over {MAX_HEADS} interim responses")
        option = b"upgrade" * (head.status_code == HTTPStatus.SWITCHING_PROTOCOLS)
        if isinstance(head, h11.Response):
            has_body = self.method != "HEAD" and head.status_code not in _NO_BODY
            self.response = Body.of(head, None) if has_body else Body(0)
            self.keeps_alive &= self.response.left is not None
            option = b"" if self.keeps_alive else b"close"
        line = b"HTTP/1.1 %d %s" % (head.status_code, head.reason)
        return head.status_code, _head(line, _end_to_end(head), option)


class HttpRequest:
    """The head of a client's request, which takes up `size` bytes."""

    def __init__(self, head: h11.Request, size: int) -> None:
        self._head, self.size, headers = head, size, dict(head.headers)
        self.method, target = head.method.decode(), head.target.decode()
        self.origin = headers.get(b"origin", b"").decode("latin-1")
        self.is_for_proxy = not target.startswith("/")
        if self.method == "CONNECT":
            self.authority, self.path = target, ""
        elif not self.is_for_proxy:
            self.authority, self.path = headers.get(b"host", b"").decode("latin-1"), target
        elif url := _URL.fullmatch(target):
            self.authority, self.path = url[1], url[2] if url[2].startswith("/") else f"/{url[2]}"
        else:
            raise ValueError("its target is no http:// URL, and other schemes need CONNECT")
        options, is_current = _options(head), head.http_version == b"1.1"
        self.exchange = HttpExchange(
            self.method,
            wants_upgrade=b"upgrade" in options and b"upgrade" in headers,
            keeps_alive=is_current and b"close" not in options,
            request=Body.of(head, 0),
        )

    @classmethod
    def read(cls, data: bytearray) -> "HttpRequest | None":
        """Give the request at the start of `data`, once its head is whole."""
        try:
            head, size = _next_head(h11.Connection(h11.SERVER, MAX_HEAD), data)
            return cls(head, size) if isinstance(head, h11.Request) else None
        except (h11.RemoteProtocolError, ValueError) as error:
            status = HTTPStatus(getattr(error, "error_status_hint", HTTPStatus.BAD_REQUEST))
            raise HttpError(status, f"this request is refused: {_complaint(error)}") from None

    def for_server(self) -> bytes:
        head = self._head
        line = b"%s %s HTTP/%s" % (head.method, self.path.encode(), head.http_version)
        headers = [each for each in _end_to_end(head) if each[0].lower() != b"host"]
        option = b"upgrade" * self.exchange.wants_upgrade
        return _head(line, [(b"Host", self.authority.encode()), *headers], option)


def own_response(
    status: HTTPStatus, kind: str, body: bytes, *, method: str = "GET", keeps_alive: bool = False
) -> bytes:
    """A response of the gateway's. No page of another origin may read it, or show it."""
    headers = {
        "Content-Type": f"{kind}; charset=utf-8",
        "Content-Length": str(len(body)),
        "Cache-Control": "no-store",
        "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }
    line = f"HTTP/1.1 {status.value} {status.phrase}".encode()
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    return _head(line, encoded, b"" if keeps_alive else b"close") + body * (method != "HEAD")


def _next_head(connection: h11.Connection, data: bytearray) -> tuple[object, int]:
    if not data:  # h11 would take that for the end of the connection.
        return None, 0
    connection.receive_data(start := bytes(data[:MAX_HEAD]))
    if (head := connection.next_event()) is h11.NEED_DATA and len(start) == MAX_HEAD:
        status = HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
        raise h11.RemoteProtocolError(f"its head has over {MAX_HEAD} bytes", status)
    return head, len(start) - len(connection.trailing_data[0])


def _complaint(error: Exception) -> str:
    text = printable(re.sub(r"bytearray\(b(.*)\)", r"\1", str(error)))
    return f"{text} (SOCKS and CONNECT pass any bytes)"


def _options(head: h11.Request | h11.Response | h11.InformationalResponse) -> set[bytes]:
    lists = (value for name, value in head.headers if name in (b"connection", b"proxy-connection"))
    return {option.strip().lower() for each in lists for option in each.split(b",")}


def _end_to_end(head: h11.Request | h11.Response | h11.InformationalResponse) -> list[Header]:
    dropped = (_HOP_BY_HOP | _options(head)) - _FRAMING - {b"upgrade"}
    if b"transfer-encoding" in dict(head.headers):
        dropped.add(b"content-length")
    return [each for each in head.headers.raw_items() if each[0].lower() not in dropped]


def _head(line: bytes, headers: Iterable[Header], option: bytes) -> bytes:
    every = [*headers, *[(b"Connection", option)] * bool(option)]
    return b"\r\n".join([line, *map(b": ".join, every), b"", b""])
