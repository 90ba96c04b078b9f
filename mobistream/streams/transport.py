"""A stream as an `asyncio.Transport`."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from mobistream.errors import StreamLost
from mobistream.links.link import STEP
from mobistream.peers.driver import Driver
from mobistream.protocol.reasons import Reason
from mobistream.streams.unseen import UnseenLosses

HIGH_WATER = 1 << 16

Buffer = bytes | bytearray | memoryview


class Intermediary(asyncio.Protocol):
    """A protocol of the library's own. It can say how the application behind it meets a loss."""

    finds_write_errors = False  # by itself, so it need not wait for `connection_lost`
    reads_after_close = False  # what had arrived by then

    def wants_data(self) -> bool:
        return True

    def may_miss_a_loss(self) -> bool:
        return False


class StreamTransport(asyncio.Transport):
    def __init__(
        self, driver: Driver, protocol: asyncio.BaseProtocol, unseen: UnseenLosses | None
    ) -> None:
        self.driver = driver
        self.extra: dict[str, Any] = {"socket": None}
        self._unseen = unseen
        self._intermediary = protocol if isinstance(protocol, Intermediary) else Intermediary()
        self._session = driver.session
        self._loop = driver.loop
        self._protocol: Any = protocol
        self._context = contextvars.copy_context()  # of the protocol's callbacks
        self._in_callback = False
        # Writing
        self.writing_paused = False
        self._batch: list[bytes] | None = None  # later writes of this turn of the loop
        self._batched = 0
        self._high, self._low = HIGH_WATER, HIGH_WATER // 4
        # Reading
        self.at_eof = False  # the protocol has had the end of file
        self._leftover: Buffer = b""  # that a buffered protocol had no room for
        self._reading = True
        self._delivering = False
        self._cut_short: StreamLost | None = None  # reading was ended early, with no loss
        # Ending. Each of these implies those before it.
        self._sealed = False  # it takes no more writes
        self.closing = False  # it delivers no more
        self._lost = False  # `connection_lost` is on its way
        super().__init__(self.extra)

    def start(self) -> None:
        self._call(self._protocol.connection_made, self)
        self.driver.on_input, self.driver.on_progress = self._deliver, self._review
        self._catch_up()

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol  # type: ignore[no-any-return]

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol
        self._intermediary = protocol if isinstance(protocol, Intermediary) else Intermediary()
        self._loop.call_soon(self._catch_up)

    # Writing

    def write(self, data: Buffer) -> None:
        """The first write in a turn of the loop leaves at once, and the rest leave together."""
        if type(data) is not bytes:
            data = bytes(memoryview(data))  # the caller may reuse its buffer
        if self._sealed:
            if not self.closing:
                raise RuntimeError("Cannot call write() after write_eof()")
        elif self._batch is None:
            self._batch = []
            self._send(data)
            self._loop.call_soon(self._end_batch)
        else:
            self._batch.append(data)
            self._batched += len(data)
            if self._batched >= STEP:
                self.send_batch()

    def writelines(self, list_of_data: Iterable[Buffer]) -> None:
        self.write(b"".join(list_of_data))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not self._sealed:
            self._seal()
            self._session.write_eof()
            self.driver.pump()

    def send_batch(self) -> None:
        if self._batch:
            self._send(self._take_batch())

    def get_write_buffer_size(self) -> int:
        return self._session.outbox.unsent + self._batched

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._low, self._high

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = HIGH_WATER if low is None else 4 * low
        if low is None:
            low = high // 4
        if not high >= low >= 0:
            raise ValueError(f"high ({high!r}) must be >= low ({low!r}) must be >= 0")
        self._high, self._low = high, low
        self._review()

    @property
    def _sendfile_compatible(self) -> NoReturn:
        """`loop.sendfile` asks this. Libraries fall back to writing on uvloop's answer only."""
        raise NotImplementedError("a stream has no sendfile: read the file and write it")

    def _take_batch(self) -> bytes:
        if not self._batch:
            return b""
        data, self._batch, self._batched = b"".join(self._batch), [], 0
        return data

    def _end_batch(self) -> None:
        data, self._batch = self._take_batch(), None
        if data:
            self._send(data)

    def _seal(self) -> None:
        if not self._sealed:
            self._sealed = True
            self._session.write(self._take_batch())

    def _send(self, data: bytes) -> None:
        self._session.write(data)
        if self._session.over:
            self.note_loss()
        elif not self._session.connected:
            self.driver.peer.dialler.hope()
        self.driver.pump()

    # Reading

    def is_reading(self) -> bool:
        return self._reading and not self.closing

    def pause_reading(self) -> None:
        self._reading = False
        if self.writing_paused and self._session.outbox.abandoned:
            self._loop.call_soon(self._review)

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self._loop.call_soon(self._catch_up)

    def deliver(self) -> None:
        """An intermediary wants data again."""
        if self._session.inbox.has_input and not self.at_eof:
            self._deliver()
            self.driver.pump_soon()

    def _catch_up(self) -> None:
        self._deliver()
        self.driver.pump()

    def _deliver(self, *, regardless: bool = False) -> None:
        if self._delivering:
            return
        self._delivering = True
        session, now = self._session, self._loop.time()
        while not self.closing and (
            regardless or (self._reading and self._intermediary.wants_data())
        ):
            if data := self._leftover or session.read(now):
                self._call(self._feed, data)
                continue
            if session.inbox.ended and not self.at_eof:
                self.at_eof = True
                if not self._call(self._protocol.eof_received):
                    self.close()
            break
        self._delivering = False

    def _feed(self, data: Buffer) -> None:
        self._leftover = b""
        if not isinstance(self._protocol, asyncio.BufferedProtocol):
            self._protocol.data_received(bytes(data))
            return
        with memoryview(self._protocol.get_buffer(len(data))) as view, view.cast("B") as buffer:
            if not (count := min(len(buffer), len(data))):
                raise RuntimeError("get_buffer() returned an empty buffer")
            buffer[:count] = memoryview(data)[:count]
        self._leftover = memoryview(data)[count:]
        self._protocol.buffer_updated(count)

    # Ending

    def is_closing(self) -> bool:
        return self.closing

    def close(self) -> None:
        if not self.closing:
            self._stop_delivering()
            self._session.close()
            self.driver.pump()

    def close_with_endpoint(self) -> None:
        """The application did not ask for this, so its reader must not see an end of file."""
        if not self.closing:
            self._cut_reading_short(Reason.SHUTDOWN, "was closed with its endpoint")
            self.close()

    def abort(self) -> None:
        self.fail(Reason.ABORTED)

    def fail(self, reason: Reason, detail: str = "") -> None:
        self._stop_delivering()
        self.driver.abort(reason, detail)

    def _stop_delivering(self) -> None:
        if self._intermediary.reads_after_close:
            self._deliver(regardless=True)
        self._seal()
        self.closing = True
        self._session.inbox.discard()

    @property
    def read_error(self) -> StreamLost | None:
        """Once the connection is lost short of the end of file: why, unless it was `close()`."""
        return self._cut_short or self.driver.error

    def note_loss(self) -> None:
        """The stream is over. If bytes are lost and nobody may notice, leaving will raise that."""
        driver = self.driver
        if not driver.undelivered or not driver.error or driver.aborted_on_purpose:
            return
        if self._unseen and self._intermediary.may_miss_a_loss():
            self._unseen.add(driver.error)

    def _cut_reading_short(self, reason: Reason, what_happened: str) -> None:
        message = f"the stream with {self.driver.peer.name} {what_happened}"
        self._cut_short = StreamLost(message, reason, self._session.outbox.delivered)

    # Telling the protocol

    def _review(self) -> None:
        """Tell the protocol of whatever has changed, other than input."""
        outbox = self._session.outbox
        if outbox.abandoned:
            self._review_ending()
        elif not self.writing_paused:
            if outbox.written - outbox.cursor > self._high:
                self._pause_writing()
        elif outbox.written - outbox.cursor <= self._low:
            self.writing_paused = False
            self._call(self._protocol.resume_writing)

    def _pause_writing(self) -> None:
        self.writing_paused = True
        self._call(self._protocol.pause_writing)

    def _review_ending(self) -> None:
        session, error = self._session, self.driver.error
        if self._lost:
            return
        if error and self.driver.undelivered > self._high and not self.writing_paused:
            self._pause_writing()
        paused_both_ways = self.writing_paused and not self._reading
        if error and paused_both_ways and not self._intermediary.finds_write_errors:
            # It would wait for ever to hear that its writes are failing.
            if not (session.inbox.ended or session.over):
                self.driver.abort(Reason.PEER_CLOSED)
            self._deliver(regardless=True)
        nothing_to_read = self.at_eof or not (self._leftover or session.inbox.has_input)
        if session.over and not self._lost and (self.closing or (error and nothing_to_read)):
            self._seal()
            self._lost = self.closing = True
            self._loop.call_soon(self._say_lost)

    def _say_lost(self) -> None:
        driver = self.driver
        error = None if driver.aborted_on_purpose else driver.error
        self._context.run(self._protocol.connection_lost, error)

    def _call(self, callback: Callable[..., Any], *arguments: object) -> Any:
        nested, self._in_callback = self._in_callback, True
        try:
            return callback(*arguments) if nested else self._context.run(callback, *arguments)
        except (Exception, asyncio.CancelledError) as error:  # a cancelled future's `result()`
            self._loop.call_exception_handler(
                {"message": "A protocol's callback failed", "exception": error, "transport": self}
            )
            self.fail(Reason.HANDLER_FAILED)
            return None
        finally:
            self._in_callback = nested
