"""One serial line on asyncio: its device, its timer, and a transport for each channel."""

import asyncio
from collections.abc import Callable, Iterable
from typing import cast

from mobistream import log
from mobistream.errors import describe
from mobistream.links.link import Link
from mobistream.links.manager import LinkManager
from mobistream.links.monitor import NetworkEvent
from mobistream.links.routes import Path
from mobistream.protocol.addresses import LineAddress
from mobistream.serial.line import THEIRS, Closed, Event, Line, LineReset, Received
from mobistream.tasks import Tasks, Timer, Waiters

REOPEN_EVERY = 1.0
# Closing waits for the last frames to cross: this many seconds, plus the time of this many bytes.
CLOSE_GRACE, CLOSE_GRACE_BYTES = 1.0, 2000
# A link sends its data in chunks that take this many seconds. They are short because its other
# frames wait behind a chunk, and TLS delivers none of a chunk until all of it has come.
CHUNK_TIME, SMALLEST_CHUNK = 0.25, 384
# We allow ten times a handshake's size, for noise and for the other channels' turns.
HANDSHAKE_BYTES = 40_000
MAX_UNREAD = 1 << 16


class SerialPort(asyncio.Protocol):
    """Owns a serial device, the `Line` that runs over it, and a transport for each channel.

    A device that fails is reopened, and what is written until then is dropped.
    """

    def __init__(self, address: LineAddress, links: LinkManager, epoch: int) -> None:
        self.line = Line(links.instance, address.rate, epoch)
        self.problem = ""  # While the device is not open, this says why.
        self._address, self._links = address, links
        self._loop = asyncio.get_running_loop()
        self._device: asyncio.Transport | None = None
        self._channels: dict[int, ChannelTransport] = {}
        self._timer = Timer(lambda: self._act_on(self.line.expire(self._loop.time())))
        self._tasks = Tasks()
        self._waiters = Waiters()
        self._flush_pending = self._closing = self._closed = False

    async def start(self, *, required: bool) -> None:
        await self._open(required=required)
        self._tasks.start(self._keep_open())
        self._flush()

    async def connect(self, link: Link) -> None:
        """Give `link` a channel. Handshakes take turns, or they would all time out."""
        await self._waiters.until(lambda: self.line.is_up and not self._is_shaking_hands())
        if (number := self.line.channels.open()) is None:
            raise ConnectionRefusedError(f"all {THEIRS} channels of the line are in use")
        self._attach(number, link)

    async def aclose(self) -> None:
        """Wait briefly for unsent packets, since no kernel will send them after we close."""
        self._closing = True
        try:
            await self._tasks.aclose()
            grace = CLOSE_GRACE + CLOSE_GRACE_BYTES / self.line.rate
            await self._waiters.within(grace, self._is_done)
        finally:
            self._closed = True
            self._timer.cancel()
            if self._device:
                self._device.abort()
                await self._waiters.until(lambda: not self._device)

    # The device

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._device, self.problem = cast(asyncio.Transport, transport), ""

    def data_received(self, data: bytes) -> None:
        before = self.line.far_name
        self._act_on(self.line.receive(data, self._loop.time()))
        if self.line.far_name not in (None, before):
            self._links.on_event(NetworkEvent.LINE_ANSWERED)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._device:
            self._device = None
            self.problem = f"the device is gone ({describe(exc)})" if exc else "closed"
            self._waiters.check()

    async def _open(self, *, required: bool) -> None:
        try:
            await self._links.host.open_device(self._address, self)
        except OSError as error:
            self.problem = error.strerror or str(error)
            if required:
                raise

    async def _keep_open(self) -> None:
        """Reopen the path until cancelled. It may lead to a new device each time."""
        while True:
            await self._waiters.until(lambda: not self._device)
            log.warning("line unusable", device=self._address.device, cause=self.problem)
            while not self._device:
                await asyncio.sleep(REOPEN_EVERY)
                await self._open(required=False)
            log.info("line reopened", device=self._address.device)

    # The line

    def _flush(self) -> None:
        """Write the line's output, and set its timer. This follows every input."""
        self._flush_pending = False
        if self._closed:
            return
        data, device = self.line.transmit(self._loop.time()), self._device
        # If even the kernel's queue is full, ours would only hold bytes until they are stale.
        if data and device and not device.is_closing() and not device.get_write_buffer_size():
            device.write(data)
        for number, channel in list(self._channels.items()):
            if channel.is_closing():
                del self._channels[number]
            else:
                channel.offer_room()
        self._timer.set(self.line.deadline)
        self._waiters.check()

    def _flush_soon(self) -> None:
        if not self._flush_pending:
            self._flush_pending = True
            self._loop.call_soon(self._flush)

    def _act_on(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Received(number, data):
                    self._on_received(number, data)
                case Closed(number) if number in self._channels:
                    self._channels.pop(number).lose(None)
                case LineReset(cause):
                    while self._channels:
                        self._channels.popitem()[1].lose(ConnectionResetError(cause))
        self._flush()

    def _on_received(self, number: int, data: bytes) -> None:
        channel = self._channels.get(number)
        if channel and not channel.is_closing():
            channel.deliver(data)
        elif self._closing:
            self.line.channels.close(number)
        else:
            self._attach(number, self._links.incoming()).deliver(data)

    def _attach(self, number: int, link: Link) -> "ChannelTransport":
        channel = ChannelTransport(self.line, number, link, self._flush_soon)
        self._channels[number] = channel
        link.connection_made(channel)
        return channel

    def _is_shaking_hands(self) -> bool:
        return any(not (each.link.peer_id or each.link.error) for each in self._channels.values())

    def _is_done(self) -> bool:
        return self.line.is_settled or not self.line.is_up or bool(self.problem)


class ChannelTransport(asyncio.Transport):
    """One channel of a line, as the transport under a link."""

    def __init__(self, line: Line, number: int, link: Link, on_output: Callable[[], None]) -> None:
        rate = line.rate
        chunk = max(int(rate * CHUNK_TIME), SMALLEST_CHUNK)
        super().__init__(
            {"path": Path.SERIAL, "chunk_size": chunk, "slowness": HANDSHAKE_BYTES / rate}
        )
        self.link = link
        self._loop = asyncio.get_running_loop()
        self._channels, self._number, self._on_output = line.channels, number, on_output
        self._unread = b""  # The line can't pause, so input waits here while the link is paused.
        self._reading = True
        self._full = self._closing = False

    # What the line calls

    def deliver(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) > MAX_UNREAD:
            self.link.fail(ConnectionAbortedError("too much came that was not read"))
        self._pass_on()

    def offer_room(self) -> None:
        if self._full and not self._closing and not self._channels.queued(self._number):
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
            if self._channels.queued(self._number):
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
        """Do nothing: the limits follow from the line's rate."""

    def _pass_on(self) -> None:
        if self._unread and self._reading and not self._closing:
            data, self._unread = self._unread, b""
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
