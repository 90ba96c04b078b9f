"""One channel of a line, as the pipe for a link."""

import asyncio
from collections.abc import Callable

from mobistream.links.link import Link
from mobistream.links.routes import Path
from mobistream.serial.line import Line

# A link's data goes in pieces of this many seconds. Its other frames wait behind one, and TLS
# shows nothing of it until all has come.
STRIDE_TIME, SMALLEST_STRIDE = 0.25, 384
# Ten times a handshake's bytes, for noise and for the other channels' turns.
HANDSHAKE_ALLOWANCE = 40_000
MAX_HELD = 1 << 16


class Channel(asyncio.Transport):
    def __init__(self, line: Line, number: int, link: Link, on_output: Callable[[], None]) -> None:
        rate = line.estimator.rate
        stride = max(int(rate * STRIDE_TIME), SMALLEST_STRIDE)
        super().__init__(
            {"path": Path.SERIAL, "stride": stride, "slowness": HANDSHAKE_ALLOWANCE / rate}
        )
        self.link = link
        self._loop = asyncio.get_running_loop()
        self._channels, self._number, self._on_output = line.channels, number, on_output
        self._low_water = line.estimator.largest  # so that no packet leaves half empty
        self._held = b""  # for a link that isn't reading, since the line can't wait for one
        self._reading = True
        self._full = self._closing = False

    # What the line calls

    def deliver(self, data: bytes) -> None:
        self._held += data
        if len(self._held) > MAX_HELD:
            self.link.fail(ConnectionAbortedError("too much came that was not read"))
        self._pass_on()

    def offer_room(self) -> None:
        if self._full and not self._closing and not self._is_full():
            self._full = False
            self.link.resume_writing()

    def lose(self, error: Exception | None) -> None:
        if not self._closing:
            self._reading = True
            self._pass_on()
        self._end(error)

    # The link's transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._closing:
            self._channels.write(self._number, bytes(data))
            self._on_output()
            if self._is_full():
                self._full = True
                self.link.pause_writing()

    def write_eof(self) -> None:
        self._close(discard=False)

    def abort(self) -> None:
        self._close(discard=True)

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        self._reading = False

    def resume_reading(self) -> None:
        if not self._reading:
            self._reading = True
            self._loop.call_soon(self._pass_on)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """The line's rate sets them."""

    def _is_full(self) -> bool:
        return self._channels.queued(self._number) > self._low_water

    def _pass_on(self) -> None:
        if self._held and self._reading and not self._closing:
            data, self._held = self._held, b""
            self.link.data_received(data)

    def _close(self, *, discard: bool) -> None:
        if not self._closing:
            self._channels.close(self._number, discard=discard)
            self._on_output()
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        if not self._closing:
            self._closing = True
            self._loop.call_soon(self.link.connection_lost, error)
