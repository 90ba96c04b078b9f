"""The `StreamReader` of a stream."""

import asyncio
from collections.abc import Callable


class Reader(asyncio.StreamReader):
    """It differs from asyncio's in two ways, and so has a buffer of its own.

    An error waits behind the bytes that came before it, since the peer was told that they arrived.
    And it takes in more only when it is empty or a read is waiting, so that unread bytes stay in
    the stream's window, which is budgeted.
    """

    def __init__(self, limit: int, refill: Callable[[], None]) -> None:
        super().__init__(limit)
        self.wants_data = True
        self._longest_line = limit
        self._refill = refill
        self._held: bytes | bytearray = b""  # a whole piece passes through without a copy
        self._ended = False
        self._error: BaseException | None = None
        self._arrival: asyncio.Future[None] | None = None

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        if self._held:
            self._resizable().extend(data)
        else:
            self._held = data
        self._wake()

    def feed_eof(self) -> None:
        self._ended = True
        self._wake()

    def set_exception(self, exc: BaseException) -> None:
        self._error = exc
        self._wake()

    def exception(self) -> BaseException | None:  # type: ignore[override]
        return None if self._held else self._error

    def at_eof(self) -> bool:
        return self._ended and not self._held

    async def read(self, n: int = -1) -> bytes:
        while (n < 0 or (n and not self._held)) and await self._more():
            pass
        return self._take(len(self._held) if n < 0 else n)

    async def readexactly(self, n: int) -> bytes:
        if n < 0:
            raise ValueError("readexactly size can not be less than zero")
        while len(self._held) < n:
            if not await self._more():
                raise asyncio.IncompleteReadError(self._take(n), n)
        return self._take(n)

    async def readuntil(self, separator: bytes | tuple[bytes, ...] = b"\n") -> bytes:  # type: ignore[override]
        return self._take(await self._find(separator))

    async def readline(self) -> bytes:
        try:
            return self._take(await self._find(b"\n"))
        except asyncio.IncompleteReadError as ended:
            return ended.partial
        except asyncio.LimitOverrunError as overrun:
            self._take(self._held.find(b"\n") + 1 or len(self._held))
            raise ValueError(overrun.args[0]) from None

    async def _find(self, separator: bytes | tuple[bytes, ...]) -> int:
        """Wait for the separator that ends first, and give the position behind it."""
        separators = separator if isinstance(separator, tuple) else (separator,)
        if not (separators and all(separators)):
            raise ValueError("Separator should be at least one-byte string")
        searched = 0
        while not (
            found := [
                (start + len(each), start)
                for each in separators
                if (start := self._held.find(each, searched)) >= 0
            ]
        ):
            searched = max(len(self._held) + 1 - max(map(len, separators)), 0)
            if searched > self._longest_line:
                message = "Separator is not found, and chunk exceed the limit"
                raise asyncio.LimitOverrunError(message, searched)
            if not await self._more():
                raise asyncio.IncompleteReadError(self._take(len(self._held)), None)
        end, start = min(found)
        if start > self._longest_line:
            message = "Separator is found, but chunk is longer than limit"
            raise asyncio.LimitOverrunError(message, start)
        return end

    async def _more(self) -> bool:
        """Wait until something changes. False at end of file."""
        if self._arrival:
            raise RuntimeError("a read was called while another is already waiting for data")
        if self._error:
            raise self._error
        if self._ended:
            return False
        if not self.wants_data:
            self.wants_data = True
            self._refill()
        if self.wants_data:
            self._arrival = asyncio.get_running_loop().create_future()
            try:
                await self._arrival
            finally:
                self._arrival = None
        return True

    def _take(self, count: int) -> bytes:
        if count < len(self._held):
            held = self._resizable()
            data = bytes(held[:count])
            del held[:count]
            return data
        data, self._held, self.wants_data = bytes(self._held), b"", True
        self._refill()
        return data

    def _resizable(self) -> bytearray:
        if not isinstance(self._held, bytearray):
            self._held = bytearray(self._held)
        return self._held

    def _wake(self) -> None:
        self.wants_data = False
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)
