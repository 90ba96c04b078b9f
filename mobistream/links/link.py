"""A link: frames over TLS over any reliable pipe of bytes."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, cast

from mobistream.ids import short
from mobistream.links import tls
from mobistream.links.flow import (
    LARGEST_CHUNK,
    ChunkSize,
    InnerChunkSize,
    ReadThrottle,
    TcpChunkSize,
)
from mobistream.links.routes import Found, Path, Rank, Route
from mobistream.links.tls import RECORD_SIZE, RecordEnds, TlsContext, TlsError, WrongKey
from mobistream.protocol.addresses import Address, parse_ip
from mobistream.protocol.codec import Chunk, Codec, Parser, ProtocolError, Unwrap
from mobistream.protocol.frames import Datagram
from mobistream.system import tcp
from mobistream.tasks import Waiters

STEP = 1 << 16  # Whoever feeds a link in bulk handles this much at once.
HANDSHAKE_TIMEOUT = 20.0
FINISH_TIMEOUT = 5.0
ANY_KEY = "any"  # A caller that checks the key itself dials this in place of an id.
MAX_HELD = 16  # A link that has no owner yet holds this many frames.


class Owner(Protocol):
    def on_frames(self, link: "Link", frames: list[Any]) -> None:
        """Bytes came in, and completed these frames, if any."""

    def on_room(self, link: "Link") -> None:
        """`link.room` is no longer zero."""

    def on_broken(self, link: "Link", error: Exception) -> None:
        """Nothing more will come. After a `ProtocolError`, the owner may still send a last word."""


class Link(asyncio.BufferedProtocol):
    """Owns one pipe, its TLS state and its parser.

    Await `secured()`, then `receive()` frame by frame, or `attach()` an owner for the rest.

    A link that only carries another needs no TLS of its own. Each direction may then `unwrap()`.

    A pipe that is not TCP gives its `path` as extra info. A slow one also gives its largest
    `chunk_size`, and its `slowness`.
    """

    # Python shares the keys of at most 30 attributes, and strangers can make many links.
    __slots__ = (
        "__weakref__", "_codec", "_connected", "_expect", "_greeted", "_held", "_loop",
        "_on_closed", "_on_connected", "_owner", "_parser", "_record_ends", "_sends_bare",
        "_throttle", "_tls", "_tls_context", "_transport", "_waiters", "_writable", "chunk",
        "error", "expects_unwrap", "interface", "local", "next_hop", "on_backup", "outer", "path",
        "peer_id", "peer_instance", "remote", "room", "round_trip", "route", "seen_as", "slowness",
        "spoke_at",
    )  # fmt: skip

    def __init__(
        self,
        tls_context: TlsContext,
        codec: Codec,
        *,
        expect: str | None = None,
        route: Route | None = None,
        on_connected: Callable[["Link"], None] | None = None,
    ) -> None:
        """`expect` is the id that we dial. Without it, we are the end that was dialled."""
        self.route = route  # It has one only if we made its TCP connection.
        self.outer: Link | None = None  # That link to a relay carries this one.
        self.peer_id = ""
        self.peer_instance = b""
        self.path = Path.DIRECT
        self.slowness = 0.0  # These seconds are added to a handshake's time limit.
        self.local: Address | None = None  # Only a pipe that is TCP has addresses.
        self.remote: Address | None = None
        self.next_hop: Address | None = None  # This is `remote`, or a proxy on the way there.
        self.seen_as: Address | None = None  # A relay has said that the link comes from here.
        self.interface: str | None = None  # The network monitor keeps this and `on_backup`.
        self.on_backup = False
        self.round_trip = 0.0
        self.room = 0  # This much data may be sent next, and none while the pipe is full.
        self.error: Exception | None = None  # This says why the link is over.
        self._loop = asyncio.get_running_loop()
        self._tls_context = tls_context
        self._expect = expect
        self._tls = tls_context.start(
            dialling=expect is not None, address=route.named if route else None
        )
        self.spoke_at = self._loop.time()  # Our last flight of the handshake left then.
        self._codec = codec
        self._parser = Parser(codec)
        # It follows the records for as long as their TLS may be unwrapped.
        self._record_ends = RecordEnds() if codec.may_unwrap else None
        self.expects_unwrap = self._sends_bare = False
        self._owner: Owner | None = None
        self._held: list[Any] = []
        self._waiters = Waiters()
        self._on_connected = on_connected
        self._on_closed: list[Callable[[Link], None]] = []
        self._connected = self._greeted = False
        self._writable = True
        # These come with the pipe.
        self._transport: asyncio.Transport
        self._throttle: ReadThrottle
        self.chunk: ChunkSize

    @property
    def carrier(self) -> "Link":
        """The link that meets the network."""
        return self.outer or self

    @property
    def rank(self) -> Rank:
        carrier = self.carrier
        return Rank.of(self.path, on_backup=carrier.on_backup, dialled=carrier.route is not None)

    @property
    def proxy(self) -> str | None:
        route = self.carrier.route
        return str(route.proxy) if route and route.proxy else None

    @property
    def found(self) -> Found | None:
        if self.outer:
            return Found.NAMESERVER
        return self.route.found if self.route else Found.INCOMING if self.remote else None

    @property
    def tcp_state(self) -> tcp.TcpState:
        sock = self._transport.get_extra_info("socket")
        return tcp.state(sock) if sock else self._transport.get_extra_info("tcp", tcp.TcpState)()

    async def secured(self) -> None:
        await self._until(lambda: self.peer_id)

    async def receive(self) -> Any:
        await self._until(lambda: self._held)
        return self._held.pop(0)

    def attach(self, owner: Owner) -> None:
        """Hand `owner` all that has come so far, and all that follows."""
        held, self._held = self._held, []
        error, self._owner = self.error, owner
        self.resume_reading()
        if held:
            owner.on_frames(self, held)
        if error and self._owner:
            self._owner = None
            owner.on_broken(self, error)

    def charge(self, overhead: int) -> None:
        """The owner has found this much besides data in what was last read."""
        self._throttle.charge(self.peer_id, overhead)

    def limit_stalls(self, seconds: int) -> None:
        if sock := self._transport.get_extra_info("socket"):
            tcp.limit_stalls(sock, seconds)

    def keep_queue_in_kernel(self) -> None:
        """Where nothing overtakes, a short queue gains nothing, and TCP paces a full one better."""
        if sock := self._transport.get_extra_info("socket"):
            self.chunk.close()
            self.chunk = ChunkSize(LARGEST_CHUNK)
            tcp.limit_unsent(sock, LARGEST_CHUNK)
            self.resume_writing()

    def share_port(self) -> None:
        if sock := self._transport.get_extra_info("socket"):
            tcp.share_port(sock)

    def when_closed(self, callback: Callable[["Link"], None]) -> None:
        self._on_closed.append(callback)

    def unwrap(self) -> None:
        """From now on, only data may be sent."""
        if not self._sends_bare:
            self.send([Unwrap()])
            self._sends_bare = True

    def send(self, frames: Sequence[Any]) -> None:
        if not self._writable or self._transport.is_closing():
            self.room = 0
            return
        if not self._greeted:
            self._greeted, frames = True, [self._codec.hello, *frames]
        elif not frames:
            return
        try:
            if self._sends_bare:
                ciphertext = b"".join(frames)
            else:
                ciphertext = self._tls.encrypt(self._codec.pieces(frames))
        except TlsError:
            self.room = 0
            self._transport.abort()
            return
        self._transport.write(ciphertext)
        if self.room:
            self.room = self.chunk.size if self.chunk.sent(len(ciphertext)) else 0
        if self._tls.records > tls.MAX_RECORDS:
            self.room = 0
            self._loop.call_soon(self.fail, ConnectionAbortedError("its TLS keys are used up"))

    def pause_reading(self) -> None:
        self._throttle.pause()

    def resume_reading(self) -> None:
        was_paused = self._throttle.is_paused
        self._throttle.resume()
        if was_paused and not self.peer_id:
            self.data_received(b"")

    def finish(self) -> None:
        """Close once the other end has, because closing at once could destroy our last frames."""
        self._owner = None
        self._end(_closed_by_us())
        if self._writable and not self._transport.is_closing():
            if self.peer_id and not self._greeted:
                self.send([])
            self._writable, self.room = False, 0
            self._reset_on_close(False)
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
    def dropped_on_error(self, unless: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except BaseException:
            if self._connected:
                self.drop()
            else:
                self._end(_closed_by_us())
            raise

    def fail(self, error: Exception) -> None:
        """Close now, and tell the owner why."""
        self._writable, self.room = False, 0
        self._transport.abort()
        self._end(error)

    # What the pipe calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._throttle = ReadThrottle(self._transport, self._tls_context.rate_limiter)
        if tcp.TELLS_QUEUE and (sock := transport.get_extra_info("socket")):
            self.chunk = TcpChunkSize(sock, self.resume_writing)
        elif outer := transport.get_extra_info("outer_chunk"):
            self.chunk = InnerChunkSize(outer)
        else:
            self.chunk = ChunkSize(transport.get_extra_info("chunk_size", LARGEST_CHUNK))
        self._connected = True
        if self.error:  # The dial was given up just as it succeeded.
            self._transport.abort()
            return
        # Rule 19: even after a reload or a kill, the kernel must not go on sending our bytes.
        self._reset_on_close(True)
        self._transport.set_write_buffer_limits(high=0)
        self.local = _address(transport.get_extra_info("sockname"))
        self.next_hop = _address(transport.get_extra_info("peername"))
        is_indirect = self.route and (self.route.proxy or self.route.nat64)
        self.remote = self.route.address if self.route and is_indirect else self.next_hop
        self.path = transport.get_extra_info("path", Path.DIRECT)
        self.slowness = transport.get_extra_info("slowness", 0.0)
        self.room = self.chunk.size
        if self._on_connected:
            self._on_connected(self)
        if self._expect:
            self._shake_hands()

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = self._tls_context.receive_buffer
        return buffer if self.peer_id and not self._throttle.is_flooded else buffer[:RECORD_SIZE]

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._tls_context.receive_buffer[:nbytes])

    def data_received(self, ciphertext: bytes | memoryview) -> None:
        if self.error:
            return
        try:
            if not self.peer_id:
                self._tls.feed(ciphertext)
                is_secured = self._shake_hands()
                if self._record_ends:
                    self._record_ends.skip(ciphertext)
                if not is_secured:
                    return
                ciphertext = b""
            if self.expects_unwrap:
                size, frames = self._read_by_record(ciphertext)
            else:
                size = len(plaintext := self._tls.decrypt(ciphertext))
                frames = self._parser.feed(plaintext)
                if self._record_ends:  # TLS goes first, as it is quicker to refuse garbage.
                    self._record_ends.skip(ciphertext)
        except TlsError as error:
            self.fail(error)
        except ProtocolError as error:
            self._end(error)
            self.finish()
        else:
            if len(frames) > 1 or self._throttle.is_flooded:
                data = (each.data if type(each) is Datagram else each for each in frames)
                self.charge(size - sum(len(each) for each in data if type(each) is bytes))
            if self._owner:
                self._owner.on_frames(self, frames)
            else:
                self._hold(frames)

    def pause_writing(self) -> None:
        self.room = 0

    def resume_writing(self) -> None:
        if self._writable:
            self.room = self.chunk.size
        if self.remote and isinstance(self._loop, asyncio.SelectorEventLoop):
            # asyncio closes a socket twice if it breaks inside this call, as a write could make it.
            self._loop.call_soon(self._offer_room)
        else:
            self._offer_room()

    def eof_received(self) -> None:
        self._reset_on_close(False)
        self._end(self._closed_by_peer())
        self._transport.abort()  # A plain close would wait for a queue that may never drain.

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable, self.room = False, 0
        self._end(exc or self._closed_by_peer())
        self._throttle.forget(self.peer_id)
        self.chunk.close()
        while self._on_closed:
            self._on_closed.pop()(self)
        # Its buffers are large, and unseen by the collector that would have to break our cycles.
        del self._tls

    # Internals

    def _shake_hands(self) -> bool:
        if self._throttle.is_paused:  # uvloop ignores a pause from within `connection_made`.
            self.pause_reading()
            return False
        if (peer := self._tls.shake_hands()) is None:
            if output := self._tls.output():
                self.spoke_at = self._loop.time()
                self._transport.write(output)
            return False
        if self._expect not in (None, ANY_KEY, peer[0]):
            raise wrong_key(peer[0])
        # A dialler's last flight, which shows its own key, leaves with its first frame.
        self.peer_id, self.peer_instance = peer
        self.round_trip = self._loop.time() - self.spoke_at
        return True

    def _read_by_record(self, ciphertext: Chunk) -> tuple[int, list[Any]]:
        """Give the size of the plaintext, and its frames."""
        frames: list[Any] = []
        size, ends = 0, self._record_ends.find(ciphertext) if self._record_ends else ()
        for start, end in itertools.pairwise(itertools.chain([0], ends, [len(ciphertext)])):
            if not self._record_ends:
                return size + len(ciphertext) - start, [*frames, bytes(ciphertext[start:])]
            size += len(plaintext := self._tls.decrypt(ciphertext[start:end]))
            frames += (found := self._parser.feed(plaintext))
            if Unwrap in map(type, found):
                if Unwrap in map(type, found[:-1]) or self._parser.mid_frame:
                    raise ProtocolError("a frame after Unwrap")
                self._record_ends = None
        return size, frames

    def _reset_on_close(self, reset: bool) -> None:
        if sock := self._transport.get_extra_info("socket"):
            tcp.reset_on_close(sock, reset)

    def _offer_room(self) -> None:
        if self._owner and self.room:
            self._owner.on_room(self)

    def _hold(self, frames: list[Any]) -> None:
        self._held += frames
        self._waiters.check()
        if len(self._held) > MAX_HELD:
            self.pause_reading()

    def _closed_by_peer(self) -> Exception:
        where = " in the middle of a frame" if self._parser.mid_frame else ""
        return ConnectionResetError(f"closed by the other end{where}")

    def _end(self, error: Exception) -> None:
        if self.error is None:
            self.error = error
            self._waiters.check()
            owner, self._owner = self._owner, None
            if owner:
                owner.on_broken(self, error)

    async def _until(self, ready: Callable[[], object]) -> None:
        if not (ready() or self.error):
            self.resume_reading()
            await self._waiters.until(lambda: ready() or self.error)
        if not ready() and self.error:
            raise self.error


def wrong_key(id: str) -> WrongKey:
    return WrongKey(f"wrong key: {short(id)} answered")


def _closed_by_us() -> Exception:
    return ConnectionAbortedError("closed by this end")


def _address(name: tuple[Any, ...] | None) -> Address | None:
    return Address(str(parse_ip(name[0])), name[1]) if name else None
