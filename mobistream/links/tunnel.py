"""A link's data frames as the pipe for another link, which is how a relay carries TLS unread."""

import asyncio
from typing import Any

from mobistream.links.link import Link
from mobistream.links.routes import Path


class Tunnel(asyncio.Transport):
    def __init__(self, outer: Link, inner: Link) -> None:
        super().__init__({"path": Path.RELAY, "outer_chunk": outer.chunk})
        self._outer, self._inner = outer, inner
        self._closing = False
        inner.outer = outer

    def open(self) -> None:
        self._inner.connection_made(self)
        self._outer.attach(self)

    # The outer link's owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        # An empty batch is passed on too, as a sign of life.
        self._inner.data_received(b"".join(frame for frame in frames if type(frame) is bytes))

    def on_room(self, link: Link) -> None:
        self._inner.resume_writing()

    def on_broken(self, link: Link, error: Exception) -> None:
        # Only the peer can end a stream, so whatever the relay did is just a broken pipe.
        self._close(ConnectionResetError(f"the relay failed: {error}"))

    # The inner link's transport

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._outer.send([bytes(data)])
        if not self._outer.room:
            self._inner.pause_writing()

    def write_eof(self) -> None:
        self._outer.finish()
        self._close(None)

    def abort(self) -> None:
        if not self._closing:
            self._outer.drop()
            self._close(None)

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        self._outer.pause_reading()

    def resume_reading(self) -> None:
        self._outer.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        """The outer link's limits hold for both."""

    def _close(self, error: Exception | None) -> None:
        if not self._closing:
            self._closing = True
            asyncio.get_running_loop().call_soon(self._inner.connection_lost, error)
