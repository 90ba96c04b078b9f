"""The blocking form of a server."""

import contextlib
import errno
import socket
from collections import deque
from typing import Self

import mobistream
from mobistream.blocking.thread import LoopThread, Stopped
from mobistream.streams import local
from mobistream.streams.access import Allow


class Backlog:
    """The connections that nobody has accepted yet. Only `take` is for the program's threads."""

    def __init__(self) -> None:
        self._server: mobistream.Server | None = None
        self._waiting: deque[tuple[socket.socket, str]] = deque()
        # Each waiting connection is one byte in here, so the kernel does the waiting.
        self.bell, self._button = socket.socketpair()
        self._button.setblocking(False)

    def take(self) -> tuple[socket.socket, str]:
        with contextlib.suppress(IndexError):
            if self.bell.recv(1):
                return self._waiting.popleft()
        raise OSError(errno.EBADF, "this listener is closed")

    async def serve(self, endpoint: mobistream.Endpoint, service: str, allow: Allow) -> None:
        try:
            self._server = await endpoint.start_socket_server(self._ring, service, allow=allow)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        if self._server:
            self._server.close()
        self._button.close()  # which wakes every thread that is in `take`
        self.bell.close()
        with contextlib.suppress(IndexError):
            while True:
                local.reset(self._waiting.pop()[0])

    def _ring(self, sock: socket.socket, peer_id: str) -> None:
        self._waiting.append((sock, peer_id))
        try:
            self._button.send(b"!")
        except OSError:  # closed, or hundreds are waiting already
            local.reset(self._waiting.pop()[0])


class Listener:
    """Like a listening socket, it has `accept`, `settimeout` and `close`, and `select` takes it."""

    def __init__(self, thread: LoopThread, backlog: Backlog) -> None:
        self._thread = thread
        self._backlog = backlog

    def accept(self) -> tuple[socket.socket, str]:
        """The next connection, and its peer's id."""
        if not self._thread.is_running:
            raise Stopped
        return self._backlog.take()

    def settimeout(self, seconds: float | None) -> None:
        self._backlog.bell.settimeout(seconds)

    def fileno(self) -> int:
        return self._backlog.bell.fileno()

    def close(self) -> None:
        """Stop serving, and reset the connections that nobody has accepted."""
        with contextlib.suppress(Stopped):
            self._thread.call(self._backlog.aclose)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
