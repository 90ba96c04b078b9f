"""An endpoint's bridges: how each kind starts, and what leaving does to them."""

import asyncio
import contextlib
import errno
import inspect
import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Iterator

from mobistream import log
from mobistream.bridge.bridge import Bridge
from mobistream.bridge.forwarder import OpenStream
from mobistream.errors import describe
from mobistream.protocol.addresses import Address
from mobistream.protocol.reasons import Reason
from mobistream.saved import SavedBridge
from mobistream.stream import LiveStream
from mobistream.system import local
from mobistream.system.host import Host
from mobistream.system.local import Place
from mobistream.tasks import Tasks

TARGET_TIMEOUT = 30.0
# On leaving: more than the kernel holds between a program and us, and how long it may take to come.
LEFTOVERS = 16 << 20
QUIET = 0.25


class Bridges:
    """Owns an endpoint's bridges, and the tasks that set them up."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._tasks = Tasks()
        self._all: dict[Bridge, asyncio.Task[None] | None] = {}  # Each has its set-up task.
        _everyone.add(self)

    def has_descriptors(self) -> bool:
        """A bridge that has no socket yet is promised one."""
        return self._host.has_descriptors(lambda: sum(not bridge.sock for bridge in self._all))

    def check_room(self, others: int = 0) -> None:
        """Raise if one more bridge would take descriptors that links need to resume.

        The first is exempt, or a program that holds many as our own clients would wait for ever.
        So many `others` have sockets, and may yet become bridges.
        """
        if (self._all or others) and not self.has_descriptors():
            raise OSError(errno.EMFILE, "too few file descriptors are left: raise `ulimit -n`")

    def new(self) -> Bridge:
        self._all[bridge := Bridge(self._forget)] = None
        return bridge

    async def open_socket(self, open: OpenStream) -> socket.socket:
        self.check_room()
        bridge = self.new()
        try:
            await open(bridge)
            return bridge.lend()
        except BaseException:
            bridge.abort()
            raise

    def forward(
        self, open: OpenStream, peer: str, service: str, sock: socket.socket, input_complete: bool
    ) -> None:
        """Carry a connection that a local program has made."""
        bridge = self.new()
        bridge.peer, bridge.service, bridge.input_complete = peer, service, input_complete
        bridge.plug(sock)
        self._request(bridge, open)

    def to_target(self, target: Place) -> Bridge:
        """A bridge for a stream that a peer has opened."""
        bridge = self.new()
        bridge.target = str(target)
        self._connect(bridge, target)
        return bridge

    def to_application(self, on_socket: Callable[[socket.socket, str], object]) -> Bridge:
        """A bridge for such a stream, with a socket that the application is given."""

        async def hand_over() -> None:
            assert bridge.transport
            work = on_socket(bridge.lend(), bridge.transport.stream.peer_id)
            if inspect.isawaitable(work):
                self._tasks.start(_handle(work, bridge))  # Unlike a set-up, it outlives the bridge.

        bridge = self.new()
        self._set_up(bridge, hand_over, "cannot accept")
        return bridge

    def __iter__(self) -> Iterator[Bridge]:
        return iter(self._all)

    def restore(self, saved: SavedBridge, stream: LiveStream | None, open: OpenStream) -> None:
        """`open` is for one that had yet to ask for its stream."""
        (bridge := self.new()).restore(saved)
        if not bridge.sock:
            target = saved.target  # No user typed this, so a path is taken as it is.
            self._connect(bridge, target if "/" in target else Address.parse(target))
        elif not (stream and stream.core.accepted):
            self._request(bridge, open)
        if stream:
            stream.transport.start(lambda: bridge)

    async def wind_down(self) -> None:
        """Take in all that local programs have sent."""
        await asyncio.gather(*map(self._wind_down, list(self._all)))

    async def aclose(self) -> None:
        for bridge in list(self._all):
            bridge.abort(Reason.SHUTDOWN)
        await self._tasks.aclose()

    def _request(self, bridge: Bridge, open: OpenStream) -> None:
        async def request() -> None:
            if not bridge.transport:
                await open(bridge, wait=False)  # Its first bytes then follow at once.
            assert bridge.transport
            if error := await bridge.transport.stream.answer():
                log.warning("cannot forward", cause=describe(error))

        self._set_up(bridge, request, "cannot forward")

    def _connect(self, bridge: Bridge, target: Place) -> None:
        async def connect() -> None:
            async with asyncio.timeout(TARGET_TIMEOUT):
                bridge.plug(await local.connect(target))

        self._set_up(bridge, connect, "cannot reach the target", target=str(target))

    def _set_up(
        self, bridge: Bridge, step: Callable[[], Awaitable[object]], failure: str, **about: str
    ) -> None:
        async def run() -> None:
            try:
                await step()
            except OSError as error:
                log.warning(failure, **about, cause=describe(error))
                bridge.abort(detail=f"{failure}: {describe(error)}")
            except Exception:
                bridge.abort(Reason.HANDLER_FAILED)
                raise

        self._all[bridge] = self._tasks.start(run())

    async def _wind_down(self, bridge: Bridge) -> None:
        if bridge.transport and bridge.sock:
            await self._take_leftovers(bridge)
        if not bridge.input_over.is_set() and not bridge.lent:
            bridge.abort(Reason.SHUTDOWN)  # Another program's upload must not look whole.

    async def _take_leftovers(self, bridge: Bridge) -> None:
        assert bridge.transport
        bridge.transport.set_write_buffer_limits(LEFTOVERS, LEFTOVERS)
        theirs = bridge.lent() if bridge.lent and not bridge.ended else None
        if theirs and bridge.transport.stream.core.opener:
            with contextlib.suppress(OSError):
                theirs.shutdown(socket.SHUT_WR)
        before, enough = -1, bridge.receiver.count + LEFTOVERS
        while before < bridge.receiver.count < enough and not bridge.input_over.is_set():
            before = bridge.receiver.count
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(bridge.input_over.wait(), QUIET)

    def _forget(self, bridge: Bridge) -> None:
        if (set_up := self._all.pop(bridge)) and set_up is not asyncio.current_task():
            set_up.cancel()


async def _handle(work: Awaitable[object], bridge: Bridge) -> None:
    """Run a server's handler. If that fails, half a reply must not look whole."""
    try:
        await work
    except BaseException:
        if not bridge.input_over.is_set():
            bridge.abort(Reason.HANDLER_FAILED)
        raise


def _let_go_in_child() -> None:
    """A copy of our end in a forked child would keep the parent's resets from being sent."""
    for bridges in _everyone:
        for bridge in bridges:
            if bridge.sock:
                bridge.sock.close()


_everyone: weakref.WeakSet[Bridges] = weakref.WeakSet()
os.register_at_fork(after_in_child=_let_go_in_child)
