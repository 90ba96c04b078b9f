"""A flow of datagrams as an `asyncio.DatagramTransport`."""

import asyncio
import errno
from collections.abc import Callable
from typing import Any, cast

from mobistream.protocol.datagrams import MAX_QUEUED
from mobistream.protocol.frames import MAX_DATAGRAM
from mobistream.tasks import Timer
from mobistream.transport import Buffer, OwnProtocol, StreamTransport


class DatagramTransport(asyncio.DatagramTransport):
    """Owns a flow's datagram protocol. The flow's own transport opens and ends it, by `Adapter`."""

    def __init__(
        self, inner: StreamTransport, protocol: asyncio.DatagramProtocol, clock: Callable[[], float]
    ) -> None:
        assert inner.core.flow
        self.inner, self._stream, self._flow = inner, inner.stream, inner.core.flow
        self._protocol, self._clock = protocol, clock
        self._is_reading, self._is_closing = True, False
        self._close_timer = Timer(inner.close)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "peername":
            return self._stream.peer_id
        return self.inner.get_extra_info(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.DatagramProtocol, protocol)

    def sendto(self, data: Buffer, addr: object = None, *, waited: float = 0.0) -> None:
        """It never blocks. `waited` is how long ago the datagram was made."""
        data, stream = bytes(memoryview(data)), self._stream
        if addr not in (None, stream.peer_id):
            raise ValueError(f"Invalid address: must be None or {stream.peer_id}")
        if len(data) > MAX_DATAGRAM:
            self._flow.counts.sent += 1
            self._flow.counts.dropped_unsent += 1
            text = f"a datagram of {len(data):,} bytes is over the limit of {MAX_DATAGRAM:,}"
            self._protocol.error_received(OSError(errno.EMSGSIZE, text))
        elif not (self.is_closing() or stream.core.abandoned):
            self._flow.send(data, self._clock() - waited)
            if stream.driver:
                stream.driver.sent_datagram(stream.core)

    def get_write_buffer_size(self) -> int:
        return self._flow.outgoing.size

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return 0, MAX_QUEUED

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """Writing is never paused, as the oldest are dropped instead."""

    def is_reading(self) -> bool:
        return self._is_reading and not self.is_closing()

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        self._is_reading = True
        self._stream.loop.call_soon(self.inner.catch_up)

    def is_closing(self) -> bool:
        return self._is_closing or self.inner.is_closing()

    def close(self) -> None:
        """What waits may still leave, for as long as it is fresh."""
        self._is_closing = True
        if self._flow.outgoing.items and not self._stream.core.over:
            self._stream.core.watched = True
            self._close_timer.set(self._stream.loop.time() + self._flow.counts.max_age)
        else:
            self._close_timer.cancel()
            self.inner.close()

    def abort(self) -> None:
        self.inner.abort()

    def catch_up(self) -> None:
        driver = self._stream.driver
        if self._is_closing and not self.inner.is_closing():
            self.close()
        while driver and (flows := driver.connection.flows) and self._may_deliver:
            # The clock is read for each, as the protocol may take its time.
            if (data := self._flow.next_to_deliver(flows.peer, self._clock())) is None:
                break
            try:
                self._protocol.datagram_received(data, cast(Any, self._stream.peer_id))
            except Exception as error:  # As in asyncio, one bad datagram ends nothing.
                context = {"message": "datagram_received() failed", "exception": error}
                self._stream.loop.call_exception_handler({**context, "transport": self})

    @property
    def _may_deliver(self) -> bool:
        core = self._stream.core
        return self.is_reading() and core.accepted and not core.loss


class Adapter(OwnProtocol):
    """The protocol of a flow's stream, which stands for a datagram protocol."""

    def __init__(self, protocol: asyncio.DatagramProtocol, clock: Callable[[], float]) -> None:
        self._protocol, self._clock = protocol, clock
        self.transport: DatagramTransport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        inner = cast(StreamTransport, transport)
        self.transport = DatagramTransport(inner, self._protocol, self._clock)
        self._protocol.connection_made(self.transport)

    def on_datagrams(self) -> None:
        self.transport.catch_up()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport.close()
        self.transport.get_protocol().connection_lost(exc)
