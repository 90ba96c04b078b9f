"""A stream as an `asyncio.Transport`."""

import asyncio
import contextvars
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NoReturn, cast

from mobistream.errors import StreamLost
from mobistream.links.link import STEP
from mobistream.protocol.reasons import Reason

if TYPE_CHECKING:
    from mobistream.stream import LiveStream

HIGH_WATER = 1 << 16

Buffer = bytes | bytearray | memoryview


class OwnProtocol(asyncio.Protocol):
    """A protocol of the library's, which finds a failed write without `connection_lost`."""

    wants_data = True
    is_passive = False  # If so, its `data_received` only stores the data, and can't fail.

    def before_close(self) -> None:
        """What has not been delivered when this returns is thrown away."""

    def on_datagrams(self) -> None:
        """Its stream is a flow, and datagrams may have come or left."""

    def may_miss_a_loss(self) -> bool:
        """Could the application behind it fail to hear that its bytes were lost?"""
        return False


# This stands in where the protocol is the application's own.
_PLAIN = OwnProtocol()


class StreamTransport(asyncio.Transport):
    """Owns a stream's asyncio protocol, and makes every call to it."""

    def __init__(self, stream: "LiveStream") -> None:
        self.stream = stream
        self.core = stream.core
        self._protocol: Any = None
        self._own = _PLAIN
        self._context = contextvars.copy_context()
        self._in_callback = False
        self.writing_paused = False
        # Writes that follow another in one turn of the event loop gather here.
        self._batch: list[bytes] | None = None
        self._batched = 0
        self._high, self._low = HIGH_WATER, HIGH_WATER // 4
        self.gave_eof = False
        # A buffered protocol may have had no room for all of a piece.
        self._leftover: Buffer = b""
        self._reading = True
        self._delivering = False
        self._cut_short: StreamLost | None = None
        self.handler_returned = False
        self.opened_by: asyncio.Task[Any] | None = None
        self.drain_cancelled_at: int | None = None  # So many bytes had been written by then.
        # It ends in three steps: it takes no writes, it delivers nothing, and it says so.
        self._sealed = self.core.flow is not None
        self.closing = self._said_lost = False

    def start(self, factory: Callable[[], asyncio.BaseProtocol]) -> None:
        protocol = self._call(factory)
        self._use(_PLAIN if protocol is None else protocol)
        self._call(self._protocol.connection_made, self)
        self.catch_up()

    def restart(self, protocol: asyncio.BaseProtocol) -> None:
        """Another protocol takes over, and is told anew of a full buffer or an ending."""
        self.gave_eof = self.writing_paused = self._said_lost = False
        self._reading = True
        self.start(lambda: protocol)
        self.stream.loop.call_soon(self.catch_up)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name in ("sockname", "peername"):
            address = self.stream.first_addresses.get(name)
            return (address.host, address.port) if address else ("0.0.0.0", 0)
        return {"stream": self.stream, "socket": None}.get(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return _PLAIN if self._protocol is None else cast(asyncio.BaseProtocol, self._protocol)

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._use(protocol)
        self.stream.loop.call_soon(self.catch_up)

    def _use(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol
        self._own = protocol if isinstance(protocol, OwnProtocol) else _PLAIN

    # Writing

    def write(self, data: Buffer) -> None:
        """A lone write leaves at once. Those that follow it leave together, as the turn ends."""
        if type(data) is not bytes:
            # The caller may use its buffer again.
            data = bytes(memoryview(data))
        if self._batch is not None:
            self._batch.append(data)
            self._batched += len(data)
            if self._batched >= STEP:
                self.send_batch()
        elif self._sealed:
            if not self.closing:
                when = "on a flow of datagrams" if self.core.flow else "after write_eof()"
                raise RuntimeError(f"Cannot call write() {when}")
        elif (driver := self.stream.driver) and not driver.eager and len(data) < STEP:
            self._batch, self._batched = [data], len(data)
            driver.wake(self._end_batch)
        else:
            self._send(data)

    def writelines(self, list_of_data: Iterable[Buffer]) -> None:
        self.write(b"".join(list_of_data))

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not self._sealed:
            self._seal()
            self.core.write_eof()
            self.stream.on_change()

    def send_batch(self) -> None:
        if self._batch:
            self._send(self._take_batch())

    def get_write_buffer_size(self) -> int:
        return self.core.unsent + self._batched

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
        self._tell_of_writes()

    @property
    def _sendfile_compatible(self) -> NoReturn:
        """`loop.sendfile` asks this. Libraries fall back to writing on uvloop's answer only."""
        raise NotImplementedError("a stream has no sendfile: read the file and write it")

    def _take_batch(self) -> bytes:
        data, self._batch, self._batched = b"".join(self._batch or ()), [], 0
        return data

    def _end_batch(self) -> None:
        data, self._batch = self._take_batch(), None
        if data:
            self._send(data)

    def _seal(self) -> None:
        if self._batch:
            self.core.write(self._take_batch())
        self._sealed, self._batch = True, None

    def _send(self, data: bytes) -> None:
        core, stream = self.core, self.stream
        core.write(data)
        is_gathering = stream.driver and stream.driver.wrote(core)
        if core.abandoned:
            stream.note_loss()
            stream.on_news()
        elif core.written - core.sent > self._high and not self.writing_paused:
            if is_gathering and self._high >= HIGH_WATER:
                stream.loop.call_soon(self._tell_of_writes)  # Other streams may take the room.
            else:
                self._pause_writing()

    # Reading

    def is_reading(self) -> bool:
        return self._reading and not self.closing

    def pause_reading(self) -> None:
        self._reading = False
        if self.writing_paused and self.core.abandoned:
            self.stream.loop.call_soon(self._tell_of_ending)

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self.stream.loop.call_soon(self.catch_up)

    def stop_reading(self, taken: int | None = None) -> None:
        """A protocol that confirms its input says how much of it has reached its goal."""
        self._leftover = b""
        self.core.stop(taken)
        self.stream.on_change()

    def deliver(self, *, regardless: bool = False) -> None:
        """Give the protocol what has come, while it wants more or else `regardless`."""
        if self._delivering or self._protocol is None:
            return
        self._delivering, core = True, self.core
        while not self.closing and (regardless or (self._reading and self._own.wants_data)):
            if self._leftover or core.unread:
                data, self._leftover = self._leftover or self._read(), b""
                if self._own.is_passive:
                    self._own.data_received(bytes(data))
                elif isinstance(self._protocol, asyncio.BufferedProtocol):
                    self._call(self._fill_buffer, data)
                else:
                    self._call(methodcaller("data_received", bytes(data)), self._protocol)
                continue
            if core.heard_eof and not self.gave_eof:
                self.gave_eof = True
                if not self._call(methodcaller("eof_received"), self._protocol):
                    self.close()
            break
        self._delivering = False

    def _read(self) -> bytes:
        # A stream that was over before a reload has no session, and may still have bytes.
        core, driver = self.core, self.stream.driver
        round_trip = driver.session.round_trip.latest if driver else 1.0
        data = core.read(self.stream.loop.time(), round_trip)
        if core.over:
            self.stream.waiters.check()
        elif driver and core.owes_credit:
            driver.changed(core)
        return data

    def _fill_buffer(self, data: Buffer) -> None:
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
            self.core.write_eof()
            self.stop_reading()

    def end_with_endpoint(self) -> bool:
        """Close it, or abort it and give False. An end of file is sent only if it is the truth."""
        core = self.core
        whole = core.opener or core.ending or self.handler_returned
        if not (whole and (core.accepted or core.written or self._batched)):
            self.fail(Reason.SHUTDOWN)
            return False
        if not self.closing:
            # The application did not ask for this, so its reader must see no end of file.
            message = f"the stream with {self.stream.peer_name} was closed with its endpoint"
            self._cut_short = StreamLost(message, Reason.SHUTDOWN, core.delivered)
            self._stop_delivering()
            if not self._was_interrupted:
                core.write_eof()
            self.stop_reading()
        return True

    @property
    def _was_interrupted(self) -> bool:
        """Has the task that opened it failed or been cancelled, or its last `drain`?"""
        task = self.opened_by
        # Unlike `exception`, `get_stack` leaves an error that nobody has seen to be logged.
        has_failed = task and task.done() and (task.cancelled() or task.get_stack())
        return bool(has_failed) or self.drain_cancelled_at == self.core.written

    def abort(self) -> None:
        self.fail(Reason.ABORTED)

    def fail(self, reason: Reason, detail: str = "") -> None:
        self._stop_delivering()
        self.stream.lose(reason, detail)

    def _stop_delivering(self) -> None:
        self._own.before_close()
        self._seal()
        self.closing = True
        self.core.unread.clear()

    @property
    def read_error(self) -> OSError | None:
        """Why the connection was lost short of the end of file, unless it was by `close()`."""
        return self._cut_short or self.stream.error

    def may_miss_a_loss(self) -> bool:
        return self._own.may_miss_a_loss()

    # Telling the protocol

    def catch_up(self) -> None:
        """Make each call that the protocol is owed."""
        core = self.core
        if core.flow and not self._said_lost:
            self._call(self._own.on_datagrams)
        if core.unread or self._leftover or (core.heard_eof and not self.gave_eof):
            self.deliver()
        if core.abandoned:
            self._tell_of_ending()
        elif self.writing_paused or core.written - core.sent > self._high:
            self._tell_of_writes()

    def _tell_of_writes(self) -> None:
        core = self.core
        if self._protocol is None or core.abandoned:
            return
        if not self.writing_paused:
            if core.written - core.sent > self._high:
                self._pause_writing()
        elif core.written - core.sent <= self._low:
            self.writing_paused = False
            self._call(self._protocol.resume_writing)

    def _pause_writing(self) -> None:
        self.writing_paused = self.core.watched = True
        self._call(self._protocol.pause_writing)

    def _tell_of_ending(self) -> None:
        if self._protocol is None or self._said_lost:
            return
        core, error = self.core, self.stream.error
        if error and self.stream.undelivered > self._high and not self.writing_paused:
            self._pause_writing()
        if error and self.writing_paused and not self._reading and self._own is _PLAIN:
            # It would wait for ever to hear that its writes are failing.
            if not (core.heard_eof or core.over):
                self.stream.lose(Reason.PEER_CLOSED)
            self.deliver(regardless=True)
        nothing_to_read = self.gave_eof or not (self._leftover or core.unread or core.heard_eof)
        if core.over and not self._said_lost and (self.closing or (error and nothing_to_read)):
            self._seal()
            self._said_lost = self.closing = True
            self.stream.loop.call_soon(self._say_lost)

    def _say_lost(self) -> None:
        error = self.stream.error
        if error and self.stream.aborted_on_purpose:
            error = None
        self._context.run(self._protocol.connection_lost, error)

    def _call(self, callback: Callable[..., Any], *arguments: object) -> Any:
        nested, self._in_callback = self._in_callback, True
        try:
            return callback(*arguments) if nested else self._context.run(callback, *arguments)
        # A callback raises the latter if it asks a cancelled future for its result.
        except (Exception, asyncio.CancelledError) as error:
            self.stream.loop.call_exception_handler(
                {"message": "A protocol's callback failed", "exception": error, "transport": self}
            )
            self.fail(Reason.HANDLER_FAILED)
            return None
        finally:
            self._in_callback = nested
