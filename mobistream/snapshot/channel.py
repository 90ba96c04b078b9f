"""Frames to and from one member: over a stream, or through the loop if that member is us."""

import abc
import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from mobistream.errors import StreamLost
from mobistream.protocol.codec import Parser, ProtocolError
from mobistream.protocol.reasons import Reason
from mobistream.snapshot.frames import GROUP, Message
from mobistream.stream import Stream


class Channel(abc.ABC):
    """It calls `on_change(channel)` when it has frames, has room or ends, but never in `send`."""

    def __init__(self, peer_id: str, on_change: Callable[[Any], None]) -> None:
        self.peer_id = peer_id
        self.on_change = on_change
        self.frames: deque[object] = deque()
        self.ending: str | None = None  # why the channel ended, after those frames
        self._room = asyncio.Event()
        self._room.set()

    @property
    def full(self) -> bool:
        return not self._room.is_set()

    async def room(self) -> None:
        """Wait until it is not `full`, or has ended."""
        if not self.ending:
            await self._room.wait()

    @abc.abstractmethod
    def send(self, frame: object) -> None: ...

    def close(self) -> None:
        self._end("left")

    def abort(self, ending: str = "left") -> None:
        self.frames.clear()
        self._end(ending)

    def _end(self, ending: str) -> None:
        self.ending = self.ending or ending
        self._room.set()
        self._notify_soon()

    def _notify_soon(self) -> None:
        asyncio.get_running_loop().call_soon(lambda: self.on_change(self))


class OwnChannel(Channel):
    def send(self, frame: object) -> None:
        if not self.ending:
            if not self.frames:
                self._notify_soon()
            self.frames.append(frame)


class StreamChannel(Channel, asyncio.Protocol):
    def __init__(self, on_change: Callable[[Any], None], linger: float) -> None:
        super().__init__("", on_change)
        self._linger = linger
        self._stream: Stream
        self._transport: asyncio.Transport
        self.closed = asyncio.Event()
        self.dropped_messages = False  # it was lost before the peer held every `Message`
        self._parser = Parser(GROUP)
        self._written = self._messages_end = 0

    @property
    def unacked(self) -> int:
        stats = self._stream.stats
        return stats.unacked

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def send(self, frame: object) -> None:
        if not self.ending:
            data = GROUP.encode([frame])
            self._written += len(data)
            if isinstance(frame, Message):
                self._messages_end = self._written
            self._transport.write(data)

    def close(self) -> None:
        super().close()
        self._transport.close()

    def abort(self, ending: str = "left") -> None:
        super().abort(ending)
        self._note_loss(self._written - self.unacked)
        self._stream.abort()

    async def deliver(self) -> None:
        """After `close`, wait for as long as what was sent keeps arriving."""
        while (unacked := self.unacked) and not self.closed.is_set():
            try:
                async with asyncio.timeout(self._linger):
                    await self.closed.wait()
            except TimeoutError:
                if self.unacked == unacked:
                    self.abort()
                    return

    # The stream's protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._stream = transport.get_extra_info("stream")
        self.peer_id = self._stream.peer_id
        self.send(GROUP.hello)
        self.on_change(self)

    def data_received(self, data: bytes) -> None:
        try:
            self.frames += self._parser.feed(data)
        except ProtocolError as error:
            self.frames.append(error)  # the reader of the frames handles it in order
        self.on_change(self)

    def eof_received(self) -> None:
        self._end("left")

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        if isinstance(exc, StreamLost) and exc.reason is not Reason.PEER_CLOSED:
            self._note_loss(exc.acked)
            self._end(f"is gone: {exc}")
        else:
            self._end("left")

    def pause_writing(self) -> None:
        self._room.clear()

    def resume_writing(self) -> None:
        self._room.set()
        self._notify_soon()

    def _note_loss(self, acked: int) -> None:
        self.dropped_messages = acked < self._messages_end
