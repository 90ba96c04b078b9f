"""asyncio's `StreamReader` and `StreamWriter` over a stream, with the stream's promises kept."""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Callable
from typing import cast

from mobistream.errors import StreamLost
from mobistream.protocol.reasons import Reason
from mobistream.streams.reader import Reader
from mobistream.tasks import Tasks
from mobistream.transport import Intermediary, StreamTransport

DEFAULT_LIMIT = 1 << 16

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], object]


class Writer(asyncio.StreamWriter):
    def __init__(self, transport: StreamTransport, protocol: "ReaderProtocol") -> None:
        super().__init__(transport, protocol, protocol.reader, transport.channel.loop)
        self._stream_transport = transport
        self._state = transport.channel.state
        self.write = transport.write  # type: ignore[method-assign]  # saves a call on each write

    async def drain(self) -> None:
        transport, state = self._stream_transport, self._state
        if transport.writing_paused or state.heard_stop or state.loss or transport.closing:
            channel = transport.channel
            transport.send_batch()
            await channel.until(lambda: not transport.writing_paused or state.abandoned)
            if channel.error:
                raise channel.error
            if transport.is_closing() and state.over:
                raise ConnectionResetError("this end has closed the stream")
            if transport.is_closing():
                await asyncio.sleep(0)  # so that a loop of writes can't keep it from closing

    async def wait_closed(self) -> None:
        """Return once the peer's process holds every byte, and our end of file."""
        transport, state, channel = (
            self._stream_transport,
            self._state,
            self._stream_transport.channel,
        )
        await channel.until(lambda: state.over and (transport.is_closing() or channel.error))
        settled = state.heard_stop or channel.aborted_on_purpose
        if channel.error and (channel.undelivered or not settled):
            raise channel.error

    async def start_tls(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError("for TLS inside a stream, use Endpoint.open_socket")

    def __del__(self) -> None:
        """Unlike asyncio's, a writer that is merely forgotten says nothing to the peer."""


class ReaderProtocol(Intermediary):
    finds_write_errors = True  # `drain` raises them
    reads_after_close = True

    def __init__(self, limit: int) -> None:
        self.reader = Reader(limit, lambda: self.transport.deliver())
        self.transport: StreamTransport

    def wants_data(self) -> bool:
        return self.reader.wants_data

    def may_miss_a_loss(self) -> bool:
        return True  # nothing makes a writer wait for its close

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(StreamTransport, transport)

    def data_received(self, data: bytes) -> None:
        self.reader.feed_data(data)

    def eof_received(self) -> bool:
        self.reader.feed_eof()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        transport = self.transport
        if transport.at_eof:
            return  # the reader has everything, whatever became of our writes
        if error := transport.read_error:
            self.reader.set_exception(error)
        else:
            self.reader.feed_eof()  # the application's own close()


class HandlerProtocol(ReaderProtocol):
    """Runs a server's handler. If that fails, half a reply must not look whole."""

    def __init__(self, limit: int, handler: Handler, tasks: Tasks) -> None:
        super().__init__(limit)
        self._handler = handler
        self._tasks = tasks

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._tasks.start(self._handle()).add_done_callback(self._handled)

    async def _handle(self) -> None:
        writer = Writer(self.transport, self)
        try:
            if inspect.isawaitable(work := self._handler(self.reader, writer)):
                await work
        except StreamLost as error:
            if error is not self.transport.channel.error:  # the peer's leaving is no bug of ours
                raise
        else:
            self.finished = True
            # As in asyncio, a handler may hand its writer on and return.
            if not self.transport.is_closing():
                weakref.finalize(writer, _close_soon, self.transport).atexit = False

    def _handled(self, task: "asyncio.Task[None]") -> None:
        if not self.finished and not self.transport.is_closing():
            self.transport.fail(Reason.HANDLER_FAILED)


def _close_soon(transport: StreamTransport) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        transport.channel.loop.call_soon_threadsafe(transport.close)
