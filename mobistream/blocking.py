"""mobistream without asyncio. A thread runs the endpoint, and the program gets real sockets."""

import asyncio
import atexit
import contextlib
import errno
import os
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from types import TracebackType
from typing import Any, Self, TypeVar

from mobistream.access import Allow
from mobistream.endpoint import Endpoint as AsyncEndpoint
from mobistream.identity import Identity
from mobistream.server import Server
from mobistream.system import local

__all__ = ["Endpoint", "Listener"]

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, T]]


class Endpoint:
    """Takes the arguments of `mobistream.Endpoint`, and runs until it is closed.

    Any thread may call it. A forked child may use its sockets, but needs an endpoint of its own.
    """

    def __init__(self, identity: Identity | None = None, **options: Any) -> None:
        self._endpoint = AsyncEndpoint(identity, **options)
        self._listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self._thread = _LoopThread()
        try:
            self._thread.call(self._endpoint.__aenter__)
        except BaseException:
            self._thread.call(lambda: asyncio.sleep(0), last=True)
            raise
        atexit.register(self._close_at_exit)

    @property
    def id(self) -> str:
        return self._endpoint.id

    @property
    def port(self) -> int | None:
        return self._endpoint.port

    def connect(self, peer: str, service: str) -> socket.socket:
        return self._thread.call(lambda: self._endpoint.open_socket(peer, service))

    def listen(self, service: str, *, allow: Allow) -> "Listener":
        """`allow`, if it is a function, is called on the endpoint's thread."""

        async def start() -> Listener:
            self._listeners.add(listener := Listener(self._thread))
            await listener._start(self._endpoint, service, allow)
            return listener

        return self._thread.call(start)

    @contextlib.contextmanager
    def forward(
        self, peer: str, service: str, listen: str = "0", *, any_user: bool = False
    ) -> Iterator[tuple[str, int]]:
        forwarding = self._endpoint.forward(peer, service, listen, any_user=any_user)
        address = self._thread.call(forwarding.__aenter__)
        try:
            yield address
        finally:
            with contextlib.suppress(_Closed):
                self._thread.call(lambda: forwarding.__aexit__(None, None, None))

    def migrate(self, to: str | None = None) -> None:
        self._thread.call(lambda: self._endpoint.migrate(to))

    def close(self) -> None:
        """Return once the peers hold all that was sent, or raise `StreamLost`."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        async def leave() -> None:
            for listener in self._listeners:
                await listener._stop()
            await self._endpoint.__aexit__(kind, error, traceback)

        atexit.unregister(self._close_at_exit)
        with contextlib.suppress(_Closed):
            self._thread.call(leave, last=True)

    def _close_at_exit(self) -> None:
        """After an uncaught exception, abort the streams, as their data may be incomplete."""
        crash: BaseException | None = getattr(sys, "last_value", None)
        self.__exit__(type(crash) if crash else None, crash, None)


class Listener:
    """Like a listening socket, it has `accept`, `settimeout` and `close`, and `select` takes it."""

    def __init__(self, thread: "_LoopThread") -> None:
        self._thread = thread
        self._server: Server | None = None
        self._backlog: deque[tuple[socket.socket, str]] = deque()
        # `_ready` holds a byte for each connection in the backlog, so that threads can wait on it.
        self._ready, self._notifier = socket.socketpair()
        self._notifier.setblocking(False)

    def accept(self) -> tuple[socket.socket, str]:
        """The next connection, and its peer's id."""
        if not self._thread.is_running:
            raise _Closed
        with contextlib.suppress(IndexError):
            if self._ready.recv(1):
                return self._backlog.popleft()
        raise OSError(errno.EBADF, "this listener is closed")

    def settimeout(self, seconds: float | None) -> None:
        self._ready.settimeout(seconds)

    def fileno(self) -> int:
        return self._ready.fileno()

    def close(self) -> None:
        """Stop serving, and reset the connections that nobody has accepted."""
        with contextlib.suppress(_Closed):
            self._thread.call(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # These run on the endpoint's thread.

    async def _start(self, endpoint: AsyncEndpoint, service: str, allow: Allow) -> None:
        try:
            self._server = await endpoint.start_socket_server(self._enqueue, service, allow=allow)
        except BaseException:
            await self._stop()
            raise

    async def _stop(self) -> None:
        if self._server:
            self._server.close()
        self._notifier.close()  # This wakes every thread that is in `accept`.
        self._ready.close()
        with contextlib.suppress(IndexError):
            while True:
                local.reset(self._backlog.pop()[0])

    def _enqueue(self, sock: socket.socket, peer_id: str) -> None:
        self._backlog.append((sock, peer_id))
        try:
            self._notifier.send(b"!")
        except OSError:  # The listener is closed, or hundreds are waiting already.
            local.reset(self._backlog.pop()[0])


class _Closed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("this endpoint is closed, or belongs to the parent process")


class _LoopThread:
    """An event loop on a thread of its own."""

    def __init__(self) -> None:
        self._pid: int | None = os.getpid()  # It becomes None when we take no more work.
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="mobistream", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._pid == os.getpid()

    def call(self, work: Work[T], *, last: bool = False) -> T:
        """Run `work()` on the loop, and wait for it. After the `last`, the thread ends."""
        future = self._submit(work, last)
        try:
            return future.result()
        except CancelledError:
            raise _Closed from None
        finally:
            future.cancel()  # A KeyboardInterrupt leaves the work running.
            if last:
                self._loop.call_soon_threadsafe(self._loop.stop)
                self._thread.join()

    def _submit(self, work: Work[T], last: bool) -> Future[T]:
        if self.is_running:  # Check first, as a forked child may inherit the lock held.
            with self._lock:
                if self.is_running:
                    self._pid = None if last else self._pid
                    return asyncio.run_coroutine_threadsafe(work(), self._loop)
        raise _Closed

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):  # It ends the tasks that are left.
            self._loop.run_forever()
