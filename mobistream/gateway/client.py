"""One local program's connection to the gateway."""

import asyncio
import contextlib
import enum
import re
import socket
from collections.abc import Coroutine
from http import HTTPStatus
from math import inf
from typing import Any, Protocol, cast

from mobistream import log
from mobistream.bridge.bridge import HIGH_WATER, POLL_INTERVAL
from mobistream.bridge.bridges import Bridges
from mobistream.bridge.forwarder import OpenStream
from mobistream.errors import PeerRefused, describe
from mobistream.gateway import http, socks
from mobistream.gateway.http import HttpError, HttpExchange, HttpRequest
from mobistream.gateway.pages import Pages
from mobistream.gateway.socks import ReplyCode, SocksError, SocksRequest
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Chunks, printable
from mobistream.protocol.reasons import Reason
from mobistream.saved import SavedClient
from mobistream.stream import LiveStream
from mobistream.system import local, tcp
from mobistream.tasks import Tasks, Timer
from mobistream.transport import OwnProtocol, StreamTransport

# A request's head may take so many seconds. So long we also wait for a client to close after our
# last words, and for a response to a client that has ended its output, and has probably gone.
TIME_LIMIT = 10.0
IDLE_LIMIT = 120.0
# A browser names the page behind each request that could change something.
_OWN_ORIGIN = re.compile(r"(?i)https?://([\w.-]+\.fleet\.?|localhost|127\.0\.0\.1|\[::1\])(:\d+)?")

_SOCKS_CODES = {
    HTTPStatus.FORBIDDEN: ReplyCode.NOT_ALLOWED,
    HTTPStatus.NOT_FOUND: ReplyCode.HOST_UNREACHABLE,
    HTTPStatus.GATEWAY_TIMEOUT: ReplyCode.HOST_UNREACHABLE,
    HTTPStatus.BAD_GATEWAY: ReplyCode.REFUSED,
}


class ClientPhase(enum.StrEnum):
    WAITING = "waiting"  # A request is yet to come, or is being looked into.
    EXCHANGING = "exchanging"
    OPENING_TUNNEL = "opening tunnel"
    TUNNELLING = "tunnelling"  # Once our output has left, a bridge takes over.
    CLOSING = "closing"


class ClientOwner(Protocol):
    bridges: Bridges
    tasks: Tasks
    pages: Pages
    log_limiter: log.LogLimiter

    async def opener(self, host: str, port: int) -> OpenStream:
        """Raise `HttpError` unless that is a service of a known peer."""

    def is_own(self, request: HttpRequest) -> bool: ...

    def forget(self, client: "ProxyClient") -> None: ...


class ProxyClient:
    """Owns a socket, and the stream of its present request, until a tunnel takes both.

    Each plain HTTP request gets a stream of its own, so a kept connection may change hosts, and
    costs no peer anything meanwhile. A request stays in `_input` until it has its stream or its
    page. So a reload may cut off any wait, and the next program reads the request again.
    """

    def __init__(self, sock: socket.socket, owner: ClientOwner) -> None:
        sock.setblocking(False)
        self.sock, self._owner, self._loop = sock, owner, asyncio.get_running_loop()
        self._phase = ClientPhase.WAITING
        self._input, self._output = bytearray(), bytearray()
        self._is_socks = self._input_ended = self._output_ended = self._is_over = False
        self._is_reading = self._is_writing = self._is_idle = False
        self._upstream: _Upstream | None = None
        self._exchange: HttpExchange | None = None
        self._task: asyncio.Task[None] | None = None
        self._receiver = local.LocalReceiver()
        self._timer = Timer(self._expire)
        self._since = self._loop.time()  # Its present wait began then.
        self._loop.call_soon(self.advance)

    @property
    def transport(self) -> StreamTransport | None:
        return self._upstream.transport if self._upstream else None

    def abort(self) -> None:
        self._end(reset=True)

    # Reloading

    def save(self, channel: int | None) -> SavedClient:
        return SavedClient(
            self.sock.fileno(),
            channel,
            self._phase,
            self._is_socks,
            Chunks((self._input,)),
            Chunks((self._output,)),
            Chunks((self._upstream.received,) if self._upstream else ()),
            self._exchange.save() if self._exchange else None,
        )

    def restore(self, saved: SavedClient, stream: LiveStream | None) -> None:
        self._phase, self._is_socks = ClientPhase(saved.phase), saved.is_socks
        self._input, self._output, received = (
            bytearray().join(each.chunks) for each in (saved.input, saved.output, saved.received)
        )
        self._exchange = HttpExchange.restore(saved.exchange) if saved.exchange else None
        self._is_idle = self._phase is ClientPhase.WAITING and not self._input
        if stream:
            upstream = _Upstream(self, received)
            stream.transport.start(lambda: upstream)
            self._use(upstream, self._phase)

    # Taking requests

    def _take_request(self) -> None:
        if self._is_idle and self._input:
            self._is_idle, self._since = False, self._loop.time()
        if not self._is_socks and self._input[:1] == bytes([socks.VERSION]):
            if answer := socks.take_greeting(self._input):
                self._is_socks = True
                self._output += answer
                if answer == socks.NO_METHOD:
                    self._close()
                    return
        elif not self._is_socks:
            if self._input.startswith((b"\r", b"\n")):  # Old programs add that to a body.
                self._input = self._input.lstrip(b"\r\n")
            if request := HttpRequest.read(self._input):
                self._start(self._serve(request))
        if self._is_socks and (tunnel := SocksRequest.read(self._input)):
            self._start(self._open_tunnel(tunnel.host, tunnel.port, tunnel.size))
        if self._input_ended and not self._task:
            self._close()

    async def _serve(self, request: HttpRequest) -> None:
        exchange = request.exchange
        if self._owner.is_own(request):
            kind, content = await self._owner.pages.get(request)
            keeps_alive = exchange.keeps_alive and exchange.request.is_complete
            del self._input[: request.size]
            self._output += http.own_response(
                HTTPStatus.OK, kind, content, method=request.method, keeps_alive=keeps_alive
            )
            self._wait_for_request() if keeps_alive else self._close()
            return
        try:
            address = Address.parse(request.authority, 80)
        except ValueError as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, str(error)) from None
        if request.method == "CONNECT":
            await self._open_tunnel(address.host, address.port, request.size)
        elif request.origin and not _OWN_ORIGIN.fullmatch(request.origin):
            text = f"a page of {request.origin!r} may not send requests to the fleet"
            raise HttpError(HTTPStatus.FORBIDDEN, text)
        else:
            upstream = await self._open(address.host, address.port, request.size)
            self._exchange = exchange
            self._use(upstream, ClientPhase.EXCHANGING)
            upstream.transport.write(request.for_server())

    async def _open_tunnel(self, host: str, port: int, size: int) -> None:
        self._use(await self._open(host, port, size), ClientPhase.OPENING_TUNNEL)

    async def _open(self, host: str, port: int, size: int) -> "_Upstream":
        open = await self._owner.opener(host, port)
        await open(upstream := _Upstream(self, bytearray()), wait=False)
        del self._input[:size]
        return upstream

    def _use(self, upstream: "_Upstream", phase: ClientPhase) -> None:
        self._upstream, self._phase = upstream, phase
        if phase is ClientPhase.OPENING_TUNNEL:
            self._start(self._answer_tunnel(upstream.transport.stream))

    async def _answer_tunnel(self, stream: LiveStream) -> None:
        if error := await stream.answer():
            raise error
        self._output += ReplyCode.SUCCEEDED.reply if self._is_socks else http.CONNECTED
        self._phase = ClientPhase.TUNNELLING

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                await work
            except (HttpError, OSError) as error:
                self._refuse(error)
            if self._task is task:
                self._task = None
            self.advance()

        self._task = task = self._owner.tasks.start(run())
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.

    # An exchange

    def _pass_request(self, exchange: HttpExchange, transport: StreamTransport) -> None:
        try:
            data = b"" if transport.writing_paused else exchange.request.take(self._input)
        except ValueError as error:
            raise HttpError(HTTPStatus.BAD_REQUEST, f"this request is refused: {error}") from None
        if data:
            transport.write(data)
        if self._input_ended and not (exchange.request.is_complete or transport.writing_paused):
            raise HttpError(HTTPStatus.BAD_REQUEST, "this request ends in the middle of its body")

    def _pass_response(self, exchange: HttpExchange, upstream: "_Upstream") -> None:
        received, stream = upstream.received, upstream.transport.stream
        try:
            while not exchange.response and (head := exchange.take_response_head(received)):
                self._output += head[1]
                if head[0] == HTTPStatus.SWITCHING_PROTOCOLS:
                    self._phase, self._exchange = ClientPhase.TUNNELLING, None
                    return
            if response := exchange.response:
                self._output += response.take(received)
        except ValueError as error:
            text = f"{stream.service!r} on {stream.peer_name} does not answer in HTTP: {error}"
            raise HttpError(HTTPStatus.BAD_GATEWAY, text) from None
        if response and (response.is_complete or (response.left is None and upstream.has_ended)):
            self._finish(exchange, upstream.transport)
        elif upstream.has_ended or upstream.is_lost:
            text = f"{stream.service!r} on {stream.peer_name} closed without a whole response"
            raise stream.error or HttpError(HTTPStatus.BAD_GATEWAY, text)

    def _finish(self, exchange: HttpExchange, transport: StreamTransport) -> None:
        self._upstream = self._exchange = None
        if not exchange.request.is_complete:  # Half an upload must not look whole.
            transport.abort()
            self._close()
            return
        transport.close()
        self._wait_for_request() if exchange.keeps_alive else self._close()

    def _wait_for_request(self) -> None:
        self._phase, self._is_idle = ClientPhase.WAITING, True
        self._since = self._loop.time()

    # The socket

    def advance(self) -> None:
        """Do all that the buffers allow, and wait for just what can happen next."""
        if self._is_over:
            return
        try:
            if self._phase is ClientPhase.EXCHANGING:
                assert self._exchange and self._upstream
                self._pass_request(self._exchange, self._upstream.transport)
                self._pass_response(self._exchange, self._upstream)
            self._send()
            is_busy = self._task or self._output
            if self._phase is ClientPhase.WAITING and not (is_busy or self._is_over):
                self._take_request()
        except (HttpError, SocksError, OSError) as error:
            self._refuse(error)
        self._send()
        if not (self._is_over or self._output):
            self._on_output_sent()
        if not self._is_over:
            is_full = len(self._input) >= http.MAX_HEAD
            self._watch(read=not (self._input_ended or is_full), write=bool(self._output))
            poll_at = inf if self._is_reading else self._loop.time() + POLL_INTERVAL
            self._timer.set(min(self._deadline, poll_at))

    def _on_output_sent(self) -> None:
        if self._phase is ClientPhase.TUNNELLING:
            assert self._upstream
            upstream, self._upstream = self._upstream, None
            self._leave()
            bridge = self._owner.bridges.new()
            bridge.take_over(self.sock, upstream.transport, self._input, upstream.received)
        elif self._phase is ClientPhase.CLOSING and self._input_ended:
            self._end(reset=False)
        elif self._phase is ClientPhase.CLOSING and not self._output_ended:
            # Closing beside unread input would bring a reset, and destroy our last words.
            self._output_ended, self._since = True, self._loop.time()
            with contextlib.suppress(OSError):
                self.sock.shutdown(socket.SHUT_WR)

    def _receive(self) -> None:
        try:
            data = self._receiver.receive(self.sock)
        except BlockingIOError:
            return
        except OSError:
            self.abort()
            return
        if not data:
            self._input_ended, self._since = True, self._loop.time()
        if self._phase is not ClientPhase.CLOSING:
            self._input += data
        self.advance()

    def _send(self) -> None:
        if self._output and not self._is_over:
            try:
                del self._output[: self.sock.send(self._output)]
            except BlockingIOError:
                pass
            except OSError:
                self.abort()
            self._since = self._loop.time()

    def _watch(self, *, read: bool, write: bool) -> None:
        loop, descriptor = self._loop, self.sock.fileno()
        if read != self._is_reading:
            loop.add_reader(descriptor, self._receive) if read else loop.remove_reader(descriptor)
        if write != self._is_writing:
            loop.add_writer(descriptor, self.advance) if write else loop.remove_writer(descriptor)
        self._is_reading, self._is_writing = read, write
        if transport := self.transport:
            wants_more = self._phase is ClientPhase.EXCHANGING and not write
            transport.resume_reading() if wants_more else transport.pause_reading()

    # Ending

    @property
    def _deadline(self) -> float:
        """There is none while the client is slow to read, or waits for a peer."""
        is_our_turn = self._upstream and not (self._exchange and self._input_ended)
        if self._output or self._task or is_our_turn:
            return inf
        return self._since + (IDLE_LIMIT if self._is_idle else TIME_LIMIT)

    def _expire(self) -> None:
        if self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.abort()
        elif self._loop.time() >= self._deadline:
            if self._phase is ClientPhase.WAITING and self._input:
                text = f"this request's head took over {TIME_LIMIT:g} s"
                self._refuse(HttpError(HTTPStatus.REQUEST_TIMEOUT, text))
            else:
                self._end(reset=self._phase is ClientPhase.EXCHANGING)
        self.advance()

    def _refuse(self, error: Exception) -> None:
        cause, status = printable(describe(error), 1000), _status_of(error)
        if self._owner.log_limiter.allows(cause):
            log.warning("request failed", cause=cause)
        if self._exchange and self._exchange.response:  # Half a response must not look whole.
            self.abort()
            return
        if isinstance(error, SocksError):
            self._output += error.code.reply
        elif self._is_socks:
            self._output += _SOCKS_CODES.get(status, ReplyCode.FAILURE).reply
        else:
            page = f"mobistream gateway: {cause}\n".encode()
            self._output += http.own_response(status, "text/plain", page)
        self._close()

    def _close(self) -> None:
        self._drop_stream()
        self._phase, self._is_idle = ClientPhase.CLOSING, False
        self._input.clear()

    def _end(self, *, reset: bool) -> None:
        if not self._is_over:
            self._drop_stream()
            self._leave()
            tcp.reset_on_close(self.sock, reset)
            self.sock.close()

    def _drop_stream(self) -> None:
        transport, self._upstream, self._exchange = self.transport, None, None
        if transport:
            transport.abort()

    def _leave(self) -> None:
        self._is_over = True
        self._watch(read=False, write=False)
        self._timer.cancel()
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        self._owner.forget(self)


class _Upstream(OwnProtocol):
    """The protocol of one request's stream. It keeps what has come, and wakes its client."""

    transport: StreamTransport

    def __init__(self, client: ProxyClient, received: bytearray) -> None:
        self.received = received
        self.has_ended = self.is_lost = False
        self._client = client

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(StreamTransport, transport)
        self.transport.set_write_buffer_limits(HIGH_WATER)
        self.transport.core.confirms = True  # A bridge may take over.
        self.transport.pause_reading()

    def data_received(self, data: bytes) -> None:
        self.received += data
        self._client.advance()

    def eof_received(self) -> bool:
        self.has_ended = True
        self._client.advance()
        return True

    def resume_writing(self) -> None:
        self._client.advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        self._client.advance()


def _status_of(error: Exception) -> HTTPStatus:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, PeerRefused) and error.reason is Reason.NOT_ALLOWED:
        return HTTPStatus.FORBIDDEN
    return HTTPStatus.GATEWAY_TIMEOUT if isinstance(error, TimeoutError) else HTTPStatus.BAD_GATEWAY
