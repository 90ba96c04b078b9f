"""asyncio's `StreamReader` and `StreamWriter` over a stream, with the stream's promises kept."""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Callable

from mobistream.errors import StreamLost
from mobistream.protocol.reasons import Reason
from mobistream.tasks import Tasks
from mobistream.transport import OwnProtocol, StreamTransport

DEFAULT_LIMIT = 1 << 16

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], object]


class Reader(asyncio.StreamReader, OwnProtocol):
    """It is its transport's protocol, and differs from asyncio's reader in two more ways.

    An error waits behind the bytes that came before it, since the peer was told that they arrived.
    And it takes in more only when it is empty or a read is waiting, so that unread bytes stay in
    the stream's window, which is budgeted.
    """

    is_passive = True

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.wants_data = True
        self._longest_line = limit
        self.transport: StreamTransport
        # A whole piece passes through as `bytes`, without a copy.
        self._held: bytes | bytearray = b""
        self._ended = False
        self._error: BaseException | None = None
        self._arrival: asyncio.Future[bool] | None = None

    def connection_made(self, transport: StreamTransport) -> None:  # type: ignore[override]
        self.transport = transport

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        if self._held:
            self._resizable().extend(data)
        else:
            self._held = data
        self.wants_data = False
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(True)

    data_received = feed_data

    def eof_received(self) -> bool:
        self.feed_eof()
        return True

    def before_close(self) -> None:
        self.transport.deliver(regardless=True)

    def may_miss_a_loss(self) -> bool:
        """Nothing makes a writer wait for its close."""
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        """After the end of file we have everything, whatever became of our writes."""
        if not self.transport.gave_eof and (error := self.transport.read_error):
            self.set_exception(error)
        else:
            self.feed_eof()

    def feed_eof(self) -> None:
        self._ended = True
        self.feed_data(b"")

    def set_exception(self, exc: BaseException) -> None:
        self._error = exc
        self.feed_data(b"")

    def exception(self) -> BaseException | None:  # type: ignore[override]
        return None if self._held else self._error

    def at_eof(self) -> bool:
        return self._ended and not self._held

    async def read(self, n: int = -1) -> bytes:
        while (n < 0 or (n and not self._held)) and await self._more():
            pass
        return self._take(len(self._held) if n < 0 else n)

    async def readexactly(self, n: int) -> bytes:
        if n < 0:
            raise ValueError("readexactly size can not be less than zero")
        while len(self._held) < n:
            if not await self._more():
                raise asyncio.IncompleteReadError(self._take(n), n)
        return self._take(n)

    async def readuntil(self, separator: bytes | tuple[bytes, ...] = b"\n") -> bytes:  # type: ignore[override]
        return self._take(await self._find(separator))

    async def readline(self) -> bytes:
        try:
            return self._take(await self._find(b"\n"))
        except asyncio.IncompleteReadError as ended:
            return ended.partial
        except asyncio.LimitOverrunError as overrun:
            self._take(self._held.find(b"\n") + 1 or len(self._held))
            raise ValueError(overrun.args[0]) from None

    async def _find(self, separator: bytes | tuple[bytes, ...]) -> int:
        """Wait for the separator that ends first, and give the position behind it."""
        separators = separator if isinstance(separator, tuple) else (separator,)
        if not (separators and all(separators)):
            raise ValueError("Separator should be at least one-byte string")
        searched = 0
        while not (
            found := [
                (start + len(each), start)
                for each in separators
                if (start := self._held.find(each, searched)) >= 0
            ]
        ):
            searched = max(len(self._held) + 1 - max(map(len, separators)), 0)
            if searched > self._longest_line:
                message = "Separator is not found, and chunk exceed the limit"
                raise asyncio.LimitOverrunError(message, searched)
            if not await self._more():
                raise asyncio.IncompleteReadError(self._take(len(self._held)), None)
        end, start = min(found)
        if start > self._longest_line:
            message = "Separator is found, but chunk is longer than limit"
            raise asyncio.LimitOverrunError(message, start)
        return end

    def _more(self) -> asyncio.Future[bool]:
        """This is done once something has changed, and gives False at the end of file."""
        if self._arrival and not self._arrival.done():
            raise RuntimeError("a read was called while another is already waiting for data")
        if self._error:
            raise self._error
        self._arrival = arrival = asyncio.get_running_loop().create_future()
        if self._ended:
            arrival.set_result(False)
        elif not self.wants_data:
            self.wants_data = True
            self.transport.catch_up()
        return arrival

    def _take(self, count: int) -> bytes:
        if count < len(self._held):
            held = self._resizable()
            data = bytes(held[:count])
            del held[:count]
            return data
        data, self._held, self.wants_data = bytes(self._held), b"", True
        core = self.transport.core
        if core.unread or core.heard_eof or core.loss:
            self.transport.catch_up()
        return data

    def _resizable(self) -> bytearray:
        if not isinstance(self._held, bytearray):
            self._held = bytearray(self._held)
        return self._held


class Writer(asyncio.StreamWriter):
    def __init__(self, reader: Reader) -> None:
        self._stream = stream = reader.transport.stream
        super().__init__(stream.transport, reader, reader, stream.loop)
        # This saves a call on each write.
        self.write = stream.transport.write  # type: ignore[method-assign]

    async def drain(self) -> None:
        stream = self._stream
        transport, core = stream.transport, stream.core
        if transport.writing_paused or core.abandoned or transport.closing:
            transport.send_batch()
            try:
                await stream.waiters.until(lambda: not transport.writing_paused or core.abandoned)
            except asyncio.CancelledError:
                transport.drain_cancelled_at = core.written
                raise
            if stream.error:
                raise stream.error
            if transport.closing and core.over:
                raise ConnectionResetError("this end has closed the stream")
            if transport.closing:
                # Otherwise a loop of writes could keep it from closing.
                await asyncio.sleep(0)

    async def wait_closed(self) -> None:
        """Return once the peer's process holds every byte, and our end of file."""
        stream, core = self._stream, self._stream.core
        await stream.waiters.until(lambda: core.over and (stream.transport.closing or stream.error))
        if error := stream.error:
            is_settled = core.heard_stop or stream.aborted_on_purpose
            if stream.undelivered or not is_settled:
                raise error

    async def start_tls(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError("for TLS inside a stream, use Endpoint.open_socket")

    def __del__(self) -> None:
        """Unlike asyncio's, a writer that is merely forgotten says nothing to the peer."""


class HandlerReader(Reader):
    """Runs a server's handler. If that fails, half a reply must not look whole."""

    def __init__(self, handler: Handler, tasks: Tasks, limit: int) -> None:
        super().__init__(limit)
        self._handler, self._tasks = handler, tasks

    def connection_made(self, transport: StreamTransport) -> None:  # type: ignore[override]
        self.transport = transport
        self._tasks.start(self._handle()).add_done_callback(self._handled)

    async def _handle(self) -> None:
        transport, writer = self.transport, Writer(self)
        try:
            if inspect.isawaitable(work := self._handler(self, writer)):
                await work
        except StreamLost as error:
            # The peer's leaving is no bug of the handler's.
            if error is not transport.stream.error:
                raise
        else:
            transport.handler_returned = True
            # As in asyncio, a handler may hand its writer on and return.
            if not transport.closing:
                weakref.finalize(writer, _close_soon, transport).atexit = False

    def _handled(self, task: "asyncio.Task[None]") -> None:
        if not (self.transport.handler_returned or self.transport.closing):
            self.transport.fail(Reason.HANDLER_FAILED)


def _close_soon(transport: StreamTransport) -> None:
    """The loop may have closed by now."""
    with contextlib.suppress(RuntimeError):
        transport.stream.loop.call_soon_threadsafe(transport.close)
