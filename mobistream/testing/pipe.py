"""A TCP connection in memory, with delay, a rate, retransmission and resets."""

import asyncio
import errno
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, inf
from typing import Any

from mobistream.links.flow import CHUNK_TIME, SMALLEST_CHUNK
from mobistream.links.link import Link
from mobistream.protocol.addresses import Address
from mobistream.system.tcp import TcpState

SEGMENT = 1400
OVERHEAD = 78  # Each segment costs its headers, and half of an ack.
SOCKET_BUFFER = 1 << 15
FASTEST = 1 << 20  # With no rate set, this many bytes may be in flight.
FIRST_RETRANSMISSION, LONGEST_RETRANSMISSION = 0.2, 120.0
GIVE_UP_AFTER = 900.0
FIN = b""  # An empty segment ends the data.


@dataclass(frozen=True, slots=True)
class Wire:
    """What lies between a connection's two ends. Its rate is in bytes a second."""

    delay: float
    rate: float | None
    is_open: Callable[[], bool]
    largest_write: float = inf  # A larger write makes a packet that vanishes.


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class PipeEnd(asyncio.Transport):
    """Owns one end's segments until they arrive. `meter` is told the IP bytes of each write."""

    def __init__(
        self,
        link: Link,
        local: Address,
        remote: Address,
        wire: Wire,
        on_close: Callable[["PipeEnd"], None],
        meter: Callable[[int], None] = lambda size: None,
    ) -> None:
        extra: dict[str, object] = {
            "sockname": (local.host, local.port),
            "peername": (remote.host, remote.port),
            "tcp": self._tcp_state,
        }
        if wire.rate:  # A real socket would come to this size.
            extra["chunk_size"] = max(int(wire.rate * CHUNK_TIME), SMALLEST_CHUNK)
        super().__init__(extra)
        self.other: PipeEnd
        self.sent = 0
        self._loop = asyncio.get_running_loop()
        self._link, self._wire, self._on_close, self._meter = link, wire, on_close, meter
        self._capacity = SOCKET_BUFFER + wire.rate * 2 * wire.delay if wire.rate else FASTEST
        self._queue: deque[tuple[float, bytes]] = deque()
        self._queued = 0
        self._wire_free_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._stuck_for = 0.0
        self._acked_at = self._loop.time()  # The latest acknowledgement gets back to us then.
        self._reading = True
        self._paused = self._finished = self._closed = False

    def write(self, data: Any) -> None:
        if self._closed or not data:
            return
        self.sent += len(data)
        if not self._stuck_for:  # While TCP is stuck, it sends no new data.
            self._meter(len(data) + OVERHEAD * ceil(len(data) / SEGMENT))
        self._queued += len(data)
        size = SEGMENT if self._wire.rate else len(data)
        for at in range(0, len(data), size):
            self._enqueue(bytes(data[at : at + size]))
        if self._queued > self._capacity and not self._paused:
            self._paused = True
            self._link.pause_writing()

    def write_eof(self) -> None:
        self._finished = True
        self._enqueue(FIN)

    def abort(self) -> None:
        self.fail(None)

    def fail(self, error: OSError | None, *, tell: bool = True) -> None:
        """Close this end. Unless it had said FIN, what it had queued is lost."""
        if self._closed:
            return
        self._closed = True
        if error or not self._finished or not tell:
            self._queue.clear()
            self._wire_free_at = 0.0
            if tell and self._wire.is_open():
                self._loop.call_later(self._wire.delay, self.other._reset)
        self._on_close(self)
        self._loop.call_soon(self._link.connection_lost, error)

    def is_closing(self) -> bool:
        return self._closed

    def pause_reading(self) -> None:
        self._reading = False

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self.other._arm(0)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """Only the socket's own buffer is simulated."""

    def _tcp_state(self) -> TcpState:
        """A peer whose window is closed still answers."""
        now, is_held_back = self._loop.time(), self._wire.is_open() and not self.other._reading
        quiet_for = 0.0 if is_held_back else max(now - self._acked_at, 0.0)
        round_trip = 2 * self._wire.delay + SEGMENT / (self._wire.rate or inf)
        return TcpState(quiet_for, bool(self._queue), round_trip)

    def _enqueue(self, segment: bytes) -> None:
        now, rate = self._loop.time(), self._wire.rate
        duration = len(segment) / rate if rate else 0
        self._wire_free_at = max(now, self._wire_free_at) + duration
        self._queue.append((self._wire_free_at + self._wire.delay, segment))
        self._arm(self._queue[0][0] - now)

    def _arm(self, wait: float) -> None:
        if self._timer is None:
            self._timer = self._loop.call_later(max(wait, 0), self._arrive)

    def _arrive(self) -> None:
        self._timer = None
        if not self._queue:
            return
        if not self._wire.is_open() or len(self._queue[0][1]) > self._wire.largest_write:
            self._retransmit()
            return
        self._stuck_for = 0.0
        if self.other._closed:
            self._queue.clear()
            self._loop.call_later(self._wire.delay, self._reset)
            return
        self._deliver()

    def _deliver(self) -> None:
        other, now = self.other, self._loop.time() + 1e-6
        arrived: list[bytes] = []
        while other._reading and self._queue and self._queue[0][0] <= now:
            if len(self._queue[0][1]) > self._wire.largest_write:
                break
            arrived.append(self._queue.popleft()[1])
        if self._queue and other._reading:
            self._arm(self._queue[0][0] - self._loop.time())
        if data := b"".join(arrived):
            self._queued -= len(data)
            if other._wire.is_open():
                self._acked_at = now + other._wire.delay
            other._link.data_received(data)
        if FIN in arrived and not other._closed:
            other._link.eof_received()
        if self._paused and self._queued <= self._capacity and not self._closed:
            self._paused = False
            self._link.resume_writing()

    def _retransmit(self) -> None:
        if self._stuck_for >= GIVE_UP_AFTER:
            self._queue.clear()
            self.fail(os_error(errno.ETIMEDOUT), tell=False)
            return
        wait = min(self._stuck_for + FIRST_RETRANSMISSION, LONGEST_RETRANSMISSION)
        self._stuck_for += wait
        self._arm(wait)

    def _reset(self) -> None:
        self.fail(os_error(errno.ECONNRESET), tell=False)
