"""Runs one line: gives it what the device and the clock bring, and puts links on its channels."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from mobistream.links.link import Link
from mobistream.links.tasks import Timer
from mobistream.protocol.addresses import LineAddress
from mobistream.serial.channels import THEIRS, Closed, Received
from mobistream.serial.line import Event, Line, Reset
from mobistream.serial.port import Opener, Port
from mobistream.serial.transport import Channel

# How long closing waits for last words to cross: these seconds, and the time of these bytes.
LAST_WAIT, LAST_BYTES = 1.0, 2000


class LineDriver:
    def __init__(
        self,
        address: LineAddress,
        instance: bytes,
        opener: Opener,
        accept: Callable[[], Link],
        on_answer: Callable[[], None],
    ) -> None:
        self.port = Port(address, opener, self._on_data)
        self.line = Line(instance, address.rate)
        self._loop = asyncio.get_running_loop()
        self._accept, self._on_answer = accept, on_answer
        self._channels: dict[int, Channel] = {}
        self._timer = Timer(self._expire)
        self._progress = asyncio.Event()
        self._pump_pending = self._closing = self._closed = False

    async def connect(self, link: Link) -> None:
        """Wait for the other end, and for a turn: handshakes side by side would all be late."""
        await self._until(lambda: self.line.is_up and not self._is_shaking_hands())
        if (number := self.line.channels.open()) is None:
            raise ConnectionRefusedError(f"all {THEIRS} channels of the line are in use")
        self._attach(number, link)

    async def aclose(self) -> None:
        """No kernel sends our leftovers, so they get a moment first."""
        self._closing = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_WAIT + LAST_BYTES / self.line.estimator.rate):
                    await self._until(self._is_done)
        finally:
            self._closed = True
            self._timer.cancel()
            await self.port.aclose()

    def pump(self) -> None:
        """Carry out what the line wants. This follows every input."""
        self._pump_pending = False
        if self._closed:
            return
        self.port.write(self.line.transmit(self._loop.time()))
        for number, channel in list(self._channels.items()):
            if channel.is_closing():
                del self._channels[number]
            else:
                channel.offer_room()
        self._timer.set(self.line.deadline)
        self._progress.set()

    def _pump_soon(self) -> None:
        if not self._pump_pending:
            self._pump_pending = True
            self._loop.call_soon(self.pump)

    def _on_data(self, data: bytes) -> None:
        before = self.line.far_name
        self._act_on(self.line.receive(data, self._loop.time()))
        if self.line.far_name not in (None, before):
            self._on_answer()

    def _expire(self) -> None:
        self._act_on(self.line.expire(self._loop.time()))

    def _act_on(self, events: Iterable[Event]) -> None:
        for event in events:
            match event:
                case Received(number, data):
                    self._on_received(number, data)
                case Closed(number) if number in self._channels:
                    self._channels.pop(number).lose(None)
                case Reset(cause):
                    while self._channels:
                        self._channels.popitem()[1].lose(ConnectionResetError(cause))
        self.pump()

    def _on_received(self, number: int, data: bytes) -> None:
        channel = self._channels.get(number)
        if channel and not channel.is_closing():
            channel.deliver(data)
        elif self._closing:
            self.line.channels.close(number)
        else:
            self._attach(number, self._accept()).deliver(data)

    def _attach(self, number: int, link: Link) -> Channel:
        self._channels[number] = channel = Channel(self.line, number, link, self._pump_soon)
        link.connection_made(channel)
        return channel

    def _is_shaking_hands(self) -> bool:
        return any(not (each.link.peer_id or each.link.error) for each in self._channels.values())

    def _is_done(self) -> bool:
        return self.line.is_settled or not self.line.is_up or bool(self.port.problem)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()
