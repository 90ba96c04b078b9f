"""A link: frames over TLS over any reliable pipe of bytes."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

from mobistream.ids import short
from mobistream.links.flow import (
    FRAMING,
    FREE_OVERHEAD,
    WIDEST_STRIDE,
    Backlog,
    ChunkSize,
    ReadThrottle,
)
from mobistream.links.routes import Path
from mobistream.links.tls import RECORD_SIZE, TlsContext, TlsError, WrongKey
from mobistream.protocol.addresses import Address, parse_ip
from mobistream.protocol.codec import Codec, Parser, ProtocolError

STEP = 1 << 16  # how much to handle at once, for whoever feeds a link in bulk
FINISH_TIMEOUT = 5.0


class Owner(Protocol):
    def on_frames(self, link: "Link", frames: list[Any]) -> None:
        """Bytes came in, and completed these frames, if any."""

    def on_room(self, link: "Link") -> None:
        """`link.room` is no longer zero."""

    def on_broken(self, link: "Link", error: Exception) -> None:
        """Nothing more will come. After a `ProtocolError`, the owner may still send a last word."""


class Link(asyncio.BufferedProtocol):
    """Await `secured()`, then `receive()` frame by frame, or `attach()` an owner for the rest.

    A pipe that is not TCP gives its `path` as extra info. A slow one also gives its widest
    `stride`, and its `slowness`.
    """

    def __init__(
        self,
        tls_context: TlsContext,
        codec: Codec,
        *,
        expect: str | None = None,
        on_connected: Callable[["Link"], None] | None = None,
    ) -> None:
        """`expect` is the id that we dial. Without it, we are the end that was dialled."""
        self.peer_id = ""
        self.path = Path.DIRECT
        self.slowness = 0.0  # the seconds to add to a handshake's time limit
        self.local: Address | None = None  # None unless the pipe is TCP
        self.remote: Address | None = None
        self.round_trip = 0.0
        self.room = 0  # how much data to send next: none while the pipe is full
        self.error: Exception | None = None  # why the link is over
        self._loop = asyncio.get_running_loop()
        self._tls_context = tls_context
        self._expect = expect
        self._tls = tls_context.start(dialling=expect is not None)
        self._spoke_at = self._loop.time()  # last, in the handshake
        self._codec = codec
        self._parser = Parser(codec)
        self._owner: Owner | None = None
        self._backlog = Backlog()
        self._on_connected = on_connected
        self._on_closed: list[Callable[[Link], None]] = []
        self._connected = self._greeted = False
        self._writable = True
        # These come with the pipe.
        self._transport: asyncio.Transport
        self._throttle: ReadThrottle
        self._stride: ChunkSize

    async def secured(self) -> None:
        await self._until(lambda: bool(self.peer_id))

    async def receive(self) -> Any:
        await self._until(lambda: bool(self._backlog.frames))
        return self._backlog.frames.pop(0)

    def attach(self, owner: Owner) -> None:
        """Hand `owner` all that has come so far, and all that follows."""
        backlog = self._backlog.take_all()
        error, self._owner = self.error, owner
        self.resume_reading()
        if backlog:
            owner.on_frames(self, backlog)
        if error and self._owner:
            self._owner = None
            owner.on_broken(self, error)

    def widen(self, stride: int) -> None:
        """Move more at once. It is faster, but TLS keeps a buffer of that size each way."""
        if stride > self._stride.width:
            self._stride.widen(stride)

    def when_closed(self, callback: Callable[["Link"], None]) -> None:
        self._on_closed.append(callback)

    def send(self, frames: Sequence[object]) -> None:
        if not self._writable or self._transport.is_closing():
            self.room = 0
            return
        if not self._greeted:
            self._greeted, frames = True, [self._codec.hello, *frames]
        elif not frames:
            return
        try:
            ciphertext = self._tls.encrypt(self._codec.pieces(frames))
        except TlsError:
            self.room = 0
            self._transport.abort()
            return
        if self._stride.sending < self._stride.width:
            self._stride.ramp_up(len(ciphertext))
            self.room = self.room and self._stride.sending
        self._transport.write(ciphertext)
        if self._tls.is_worn_out:
            self.room = 0
            self._loop.call_soon(self.fail, ConnectionAbortedError("its TLS keys are used up"))

    def pause_reading(self) -> None:
        self._throttle.pause()

    def resume_reading(self) -> None:
        self._throttle.resume()

    def finish(self) -> None:
        """Close once the other end has, because closing at once could destroy our last frames."""
        self._owner = None
        self._end(_closed_by_us())
        if self._writable and not self._transport.is_closing():
            if self.peer_id and not self._greeted:
                self.send([])
            self._writable, self.room = False, 0
            timer = self._loop.call_later(FINISH_TIMEOUT, self._transport.abort)
            self.when_closed(lambda _: timer.cancel())
            self.resume_reading()
            with contextlib.suppress(OSError):
                self._transport.write_eof()

    def drop(self) -> None:
        """Close now, without telling the owner."""
        self._owner = None
        self.fail(_closed_by_us())

    @contextlib.contextmanager
    def dropped_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._connected:
                self.drop()
            else:
                self._end(_closed_by_us())
            raise

    def fail(self, error: Exception) -> None:
        """Close now, and tell the owner why."""
        sock = self._transport.get_extra_info("socket")
        if sock is not None and self._writable and not self._transport.is_closing():
            # Otherwise the kernel would spend a slow path on bytes that the next link repeats.
            reset_on_close(sock)
        self._writable, self.room = False, 0
        self._transport.abort()
        self._end(error)

    # What the pipe calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._throttle = ReadThrottle(self._transport, self._tls_context.pace)
        self._stride = ChunkSize(transport.get_extra_info("stride", WIDEST_STRIDE))
        self._connected = True
        if self.error:  # the dial was given up just as it succeeded
            self._transport.abort()
            return
        self._transport.set_write_buffer_limits(high=0)
        self.local = _address(transport.get_extra_info("sockname"))
        self.remote = _address(transport.get_extra_info("peername"))
        self.path = transport.get_extra_info("path", Path.DIRECT)
        self.slowness = transport.get_extra_info("slowness", 0.0)
        self.room = self._stride.sending
        if self._on_connected:
            self._on_connected(self)
        if self._expect:
            self._shake_hands()

    def get_buffer(self, sizehint: int) -> memoryview:
        size = RECORD_SIZE if self._throttle.has_flooded else self._stride.width + FRAMING
        return self._tls_context.receive_buffer[:size]

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._tls_context.receive_buffer[:nbytes])

    def data_received(self, ciphertext: bytes | memoryview) -> None:
        if self.error:
            return
        try:
            self._tls.feed(ciphertext)
            if not self.peer_id and not self._shake_hands():
                return
            plaintext = self._tls.decrypt()
            frames = self._parser.feed(plaintext)
        except TlsError as error:
            self.fail(error)
        except ProtocolError as error:
            self._end(error)
            self.finish()
        else:
            if len(plaintext) > FREE_OVERHEAD:
                self._throttle.charge(self.peer_id, len(plaintext), frames)
            if self._owner:
                self._owner.on_frames(self, frames)
            else:
                self._hold(frames)

    def pause_writing(self) -> None:
        self.room = 0

    def resume_writing(self) -> None:
        if self._writable:
            self.room = self._stride.sending
        if self.remote and isinstance(self._loop, asyncio.SelectorEventLoop):
            # asyncio closes a socket twice if it breaks inside this call, as a write could make it.
            self._loop.call_soon(self._offer_room)
        else:
            self._offer_room()

    def eof_received(self) -> None:
        self._end(self._closed_by_peer())
        self._transport.abort()  # a plain close would wait for a queue that may never drain

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable, self.room = False, 0
        self._end(exc or self._closed_by_peer())
        self._throttle.forget(self.peer_id)
        while self._on_closed:
            self._on_closed.pop()(self)
        # Its buffers are large, and unseen by the collector that would have to break our cycles.
        del self._tls

    # Internals

    def _shake_hands(self) -> bool:
        peer_id = self._tls.shake_hands()
        if peer_id is None:
            if output := self._tls.output():
                self._spoke_at = self._loop.time()
                self._transport.write(output)
            return False
        if self._expect not in (None, peer_id):
            raise WrongKey(f"wrong key: {short(peer_id)} answered")
        # A dialler's last flight, which shows its own key, leaves with its first frame.
        self.peer_id = peer_id
        self.round_trip = self._loop.time() - self._spoke_at
        return True

    def _offer_room(self) -> None:
        if self._owner and self.room:
            self._owner.on_room(self)

    def _hold(self, frames: list[Any]) -> None:
        self._backlog.add(frames)
        if self._backlog.is_full:
            self.pause_reading()

    def _closed_by_peer(self) -> Exception:
        where = " in the middle of a frame" if self._parser.mid_frame else ""
        return ConnectionResetError(f"closed by the other end{where}")

    def _end(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._backlog.wake()
            owner, self._owner = self._owner, None
            if owner:
                owner.on_broken(self, error)

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self.error:
                raise self.error
            self.resume_reading()
            await self._backlog.wait()


def reset_on_close(sock: socket.socket, reset: bool = True) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))


def _closed_by_us() -> Exception:
    return ConnectionAbortedError("closed by this end")


def _address(name: tuple[Any, ...] | None) -> Address | None:
    return Address(str(parse_ip(name[0])), name[1]) if name else None
