"""A stream as an `asyncio.Transport`."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from mobistream.errors import StreamLost
from mobistream.links.link import STEP
from mobistream.peers.channel import Channel
from mobistream.protocol.reasons import Reason

HIGH_WATER = 1 << 16

Buffer = bytes | bytearray | memoryview


class Intermediary(asyncio.Protocol):
    """A protocol of the library's own. It can say how the application behind it meets a loss."""

    finds_write_errors = False  # by itself, so it need not wait for `connection_lost`
    reads_after_close = False  # what had arrived by then
    finished = False  # its handler has returned

    def wants_data(self) -> bool:
        return True

    def may_miss_a_loss(self) -> bool:
        return False


_PLAIN = Intermediary()  # what holds for an application's own protocol


class StreamTransport(asyncio.Transport):
    def __init__(
        self, channel: Channel, stream: object, on_loss: Callable[[OSError], None] | None
    ) -> None:
        self.channel = channel
        self._stream = stream
        self._on_loss = on_loss
        self._state = channel.state
        self._loop = channel.loop
        self._protocol: Any = _PLAIN
        self._intermediary = _PLAIN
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

    def start(self, factory: Callable[[], asyncio.BaseProtocol]) -> None:
        self._use(self._call(factory) or _PLAIN)
        self._call(self._protocol.connection_made, self)
        self.channel.on_change = self._catch_up
        self._catch_up()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name in ("sockname", "peername"):
            address = self.channel.first_addresses[name == "peername"]
            return (address.host, address.port) if address else ("0.0.0.0", 0)
        return {"stream": self._stream, "socket": None}.get(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol  # type: ignore[no-any-return]

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._use(protocol)
        self._loop.call_soon(self._catch_up)

    def _use(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol
        self._intermediary = protocol if isinstance(protocol, Intermediary) else _PLAIN

    # Writing

    def write(self, data: Buffer) -> None:
        """A lone write leaves at once. Those that follow it leave together, as the turn ends."""
        if type(data) is not bytes:
            data = bytes(memoryview(data))  # the caller may reuse its buffer
        if self._batch is not None:
            self._batch.append(data)
            self._batched += len(data)
            if self._batched >= STEP:
                self.send_batch()
        elif self._sealed:
            if not self.closing:
                raise RuntimeError("Cannot call write() after write_eof()")
        elif (driver := self.channel.driver) and not driver.eager and len(data) < STEP:
            self._batch, self._batched = [data], len(data)
            driver.defer(self._end_batch)
        else:
            self._send(data)

    def writelines(self, list_of_data: Iterable[Buffer]) -> None:
        self.write(b"".join(list_of_data))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not self._sealed:
            self._seal()
            self.channel.write_eof()

    def send_batch(self) -> None:
        if self._batch:
            self._send(self._take_batch())

    def get_write_buffer_size(self) -> int:
        return self._state.unsent + self._batched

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
            self._state.write(self._take_batch())
            self._batch = None

    def _send(self, data: bytes) -> None:
        self.channel.write(data)
        if self._state.abandoned:
            self.note_loss()
            self.channel.notify()
        elif not self.writing_paused and self._state.unsent > self._high:
            self._pause_writing()

    # Reading

    def is_reading(self) -> bool:
        return self._reading and not self.closing

    def pause_reading(self) -> None:
        self._reading = False
        if self.writing_paused and self._state.abandoned:
            self._loop.call_soon(self._review)

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self._loop.call_soon(self._catch_up)

    def stop_reading(self, taken: int | None = None) -> None:
        """For a protocol that confirms its input: say how much of it has reached its goal."""
        self._leftover = b""
        self.channel.stop(taken)

    def deliver(self) -> None:
        """An intermediary wants data again."""
        state = self._state
        if state.has_unread or state.heard_eof or state.loss:
            self._catch_up()

    def _catch_up(self) -> None:
        state = self._state
        if state.has_unread or self._leftover or (state.heard_eof and not self.at_eof):
            self._deliver()
        self._review()

    def _deliver(self, *, regardless: bool = False) -> None:
        if self._delivering:
            return
        self._delivering = True
        while not self.closing and (
            regardless or (self._reading and self._intermediary.wants_data())
        ):
            if data := self._leftover or self.channel.read():
                self._call(self._feed, data)
                continue
            if self._state.heard_eof and not self.at_eof:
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
            self._state.write_eof()
            self.channel.stop()

    def end_with_endpoint(self) -> bool:
        """Close it if an end of file would be the truth. If not, abort it and give False."""
        state = self._state
        whole = state.opener or state.ending or self._intermediary.finished
        if not (whole and (state.accepted or state.written or self._batched)):
            self.fail(Reason.SHUTDOWN)
            return False
        if not self.closing:  # the application did not ask, so its reader must see no end of file
            message = f"the stream with {self.channel.peer_name} was closed with its endpoint"
            self._cut_short = StreamLost(message, Reason.SHUTDOWN, state.delivered)
            self.close()
        return True

    def abort(self) -> None:
        self.fail(Reason.ABORTED)

    def fail(self, reason: Reason, detail: str = "") -> None:
        self._stop_delivering()
        self.channel.abort(reason, detail)

    def _stop_delivering(self) -> None:
        if self._intermediary.reads_after_close:
            self._deliver(regardless=True)
        self._seal()
        self.closing = True
        self._state.discard()

    @property
    def read_error(self) -> OSError | None:
        """Once the connection is lost short of the end of file: why, unless it was `close()`."""
        return self._cut_short or self.channel.error

    def note_loss(self) -> None:
        """The stream is over. If bytes are lost and nobody may notice, leaving will raise that."""
        channel = self.channel
        if not channel.undelivered or not channel.error or channel.aborted_on_purpose:
            return
        if self._on_loss and self._intermediary.may_miss_a_loss():
            self._on_loss(channel.error)

    # Telling the protocol

    def _review(self) -> None:
        """Tell the protocol of whatever has changed, other than input."""
        state = self._state
        if state.abandoned:
            self._review_ending()
        elif not self.writing_paused:
            if state.written - state.sent > self._high:
                self._pause_writing()
        elif state.written - state.sent <= self._low:
            self.writing_paused = False
            self._call(self._protocol.resume_writing)

    def _pause_writing(self) -> None:
        self.writing_paused = True
        self._call(self._protocol.pause_writing)

    def _review_ending(self) -> None:
        state, error = self._state, self.channel.error
        if self._lost:
            return
        if error and self.channel.undelivered > self._high and not self.writing_paused:
            self._pause_writing()
        paused_both_ways = self.writing_paused and not self._reading
        if error and paused_both_ways and not self._intermediary.finds_write_errors:
            # It would wait for ever to hear that its writes are failing.
            if not (state.heard_eof or state.over):
                self.channel.abort(Reason.PEER_CLOSED)
            self._deliver(regardless=True)
        nothing_to_read = self.at_eof or not (self._leftover or state.has_unread or state.heard_eof)
        if state.over and not self._lost and (self.closing or (error and nothing_to_read)):
            self._seal()
            self._lost = self.closing = True
            self._loop.call_soon(self._say_lost)

    def _say_lost(self) -> None:
        error = None if self.channel.aborted_on_purpose else self.channel.error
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
