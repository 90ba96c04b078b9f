"""A serial device that is kept open."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import cast

from mobistream import log
from mobistream.errors import describe
from mobistream.protocol.addresses import LineAddress

REOPEN_EVERY = 1.0

Opener = Callable[[LineAddress, asyncio.Protocol], Awaitable[None]]


class Port(asyncio.Protocol):
    """While the device is unplugged, what is written is lost, as on a very bad line."""

    def __init__(self, address: LineAddress, opener: Opener, on_data: Callable[[bytes], None]):
        self.address = address
        self.problem = ""  # why it is not open
        self._opener, self._on_data = opener, on_data
        self._transport: asyncio.Transport | None = None
        self._gone = asyncio.Event()
        self._gone.set()

    async def open(self) -> None:
        try:
            await self._opener(self.address, self)
        except OSError as error:
            self.problem = error.strerror or str(error)
            raise

    async def keep_open(self) -> None:
        """Until cancelled. It goes by the path, which may lead to a new device each time."""
        while True:
            await self._gone.wait()
            log.warning("line unusable", device=self.address.device, cause=self.problem)
            while self._gone.is_set():
                await asyncio.sleep(REOPEN_EVERY)
                with contextlib.suppress(OSError):
                    await self.open()
            log.info("line reopened", device=self.address.device)

    async def aclose(self) -> None:
        if self._transport:
            self._transport.abort()
            await self._gone.wait()

    def write(self, data: bytes) -> None:
        device = self._transport
        # If even the kernel's queue is full, ours would only hold bytes until they are stale.
        if data and device and not device.is_closing() and not device.get_write_buffer_size():
            device.write(data)

    # What the device calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.problem = cast(asyncio.Transport, transport), ""
        self._gone.clear()

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._transport:
            self._transport = None
            self.problem = f"the device is gone ({describe(exc)})" if exc else "closed"
            self._gone.set()
