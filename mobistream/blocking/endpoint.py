"""The blocking form of an endpoint."""

import asyncio
import atexit
import contextlib
import socket
import sys
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import mobistream
from mobistream.blocking.listener import Backlog, Listener
from mobistream.blocking.thread import LoopThread, Stopped
from mobistream.streams.access import Allow


class Endpoint:
    """Takes the arguments of `mobistream.Endpoint`, and runs until it is closed.

    Any thread may call it. A forked child may use its sockets, but needs an endpoint of its own.
    """

    def __init__(self, identity: mobistream.Identity | None = None, **options: Any) -> None:
        self._endpoint = mobistream.Endpoint(identity, **options)
        self._backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()
        self._thread = LoopThread()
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

    def listen(self, service: str, *, allow: Allow) -> Listener:
        """`allow`, if it is a function, is called on the endpoint's thread."""

        async def start() -> Listener:
            self._backlogs.add(backlog := Backlog())
            await backlog.serve(self._endpoint, service, allow)
            return Listener(self._thread, backlog)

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
            with contextlib.suppress(Stopped):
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
            for backlog in self._backlogs:
                await backlog.aclose()
            await self._endpoint.__aexit__(kind, error, traceback)

        atexit.unregister(self._close_at_exit)
        with contextlib.suppress(Stopped):
            self._thread.call(leave, last=True)

    def _close_at_exit(self) -> None:
        """A program that dies of an exception has not finished what it was sending."""
        crash: BaseException | None = getattr(sys, "last_value", None)
        self.__exit__(type(crash) if crash else None, crash, None)
