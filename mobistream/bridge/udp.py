"""Flows joined to UDP: each to a socket of its own at a target, or to one sender at a forward."""

import asyncio
import contextlib
import functools
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from mobistream import log
from mobistream.bridge.forwarder import Listener, OpenStream, is_trusted
from mobistream.datagrams import Adapter, DatagramTransport
from mobistream.errors import describe
from mobistream.protocol.addresses import Address, UdpAddress
from mobistream.protocol.reasons import Reason
from mobistream.saved import SavedUdpBridge
from mobistream.stream import LiveStream
from mobistream.system import local, udp
from mobistream.system.interfaces import socket_address
from mobistream.tasks import Tasks, Timer

MAX_SENDERS, MAX_EARLY = 1024, 64
# We forget a sender once its socket has closed, or it has been idle so long. One whose flow could
# not be opened may try again after the next sweep.
IDLE_LIMIT, SWEEP_EVERY = 120.0, 2.0
CHECK_USER_EVERY = 0.1  # Another user may get a port that a sender has given up.


class UdpBridge(asyncio.DatagramProtocol):
    """The protocol of one flow. It owns its socket, unless that is a forward's, for a `sender`."""

    def __init__(self, owner: "UdpBridges", place: str, sender: Address | None = None) -> None:
        self.place, self.sender = place, sender
        self.sock: socket.socket | None = None
        self.transport: DatagramTransport | None = None
        self.has_ended = False
        self._owner, self._loop = owner, asyncio.get_running_loop()
        self.answered_at = self._loop.time()
        self._may_answer: Callable[[], bool] = lambda: True
        self._early = deque[tuple[bytes, float]](maxlen=MAX_EARLY)

    def plug(self, sock: socket.socket, may_answer: Callable[[], bool] = lambda: True) -> None:
        self.sock, self._may_answer = sock, may_answer
        if not self.sender:
            self._loop.add_reader(sock.fileno(), self._on_readable)
        if self.transport:
            self.transport.resume_reading()

    def pass_on(self, data: bytes, waited: float) -> None:
        if self.transport:
            self.transport.sendto(data, waited=waited)
        else:
            self._early.append((data, self._owner.clock() - waited))

    def close(self) -> None:
        if self.transport:
            self.transport.close()
        if not self.has_ended:
            self.has_ended = True
            if self.sock and not self.sender:
                self._loop.remove_reader(self.sock.fileno())
                self.sock.close()
            self._owner.forget(self)

    def save(self, channel: int) -> SavedUdpBridge:
        descriptor = self.sock.fileno() if self.sock and not self.sender else None
        return SavedUdpBridge(descriptor, channel, self.place, self.sender)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(DatagramTransport, transport)
        if not self.sock:
            self.transport.pause_reading()
        while self._early:
            data, made_at = self._early.popleft()
            self.pass_on(data, self._owner.clock() - made_at)
        if self.has_ended:
            self.transport.close()

    def datagram_received(self, data: bytes, addr: Any) -> None:
        assert self.sock
        if not self._may_answer():
            return
        self.answered_at = self._loop.time()
        try:
            if self.sender:
                self.sock.sendto(data, socket_address(self.sender.host, self.sender.port))
            else:
                self.sock.send(data)
        except OSError as error:
            self.error_received(error)

    def error_received(self, exc: Exception) -> None:
        """As with UDP, the flow goes on, since its target may be about to start."""
        if self._owner.log_limiter.allows(self.place):
            log.warning("datagram dropped", at=self.place, cause=describe(exc))

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def _on_readable(self) -> None:
        assert self.sock
        try:
            for data, _, waited in udp.receive_all(self.sock):
                self.pass_on(data, waited)
        except OSError as error:
            self.error_received(error)


class UdpBridges:
    """Owns an endpoint's UDP bridges, and the tasks that set them up."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.tasks = clock, Tasks()
        self.log_limiter = log.LogLimiter(asyncio.get_running_loop().time)
        self._all: dict[UdpBridge, None] = {}

    def __iter__(self) -> Iterator[UdpBridge]:
        return iter(list(self._all))

    def new(self, place: str, sender: Address | None = None) -> UdpBridge:
        self._all[bridge := UdpBridge(self, place, sender)] = None
        return bridge

    def forget(self, bridge: UdpBridge) -> None:
        del self._all[bridge]

    def to_target(self, target: Address) -> UdpBridge:
        """A bridge for a flow that a peer has opened."""
        bridge = self.new(str(Address(target.host, target.port)))
        self.tasks.start(self._connect(bridge))
        return bridge

    def restore(self, saved: SavedUdpBridge, stream: LiveStream) -> None:
        """A sender's bridge gets its socket once its forward listens again."""
        bridge = self.new(saved.place, saved.sender)
        if saved.descriptor is not None:
            (sock := socket.socket(fileno=saved.descriptor)).setblocking(False)
            bridge.plug(sock)
        elif not saved.sender:
            self.tasks.start(self._connect(bridge))
        stream.transport.start(lambda: Adapter(bridge, self.clock))

    def close_without_forward(self) -> None:
        for bridge in self:
            if bridge.sender and not bridge.sock:
                bridge.close()

    async def aclose(self) -> None:
        for bridge in self:
            bridge.close()
        await self.tasks.aclose()

    async def _connect(self, bridge: UdpBridge) -> None:
        assert bridge.transport
        try:
            sock = await udp.connect(Address.parse(bridge.place))
        except OSError as error:
            log.warning("cannot reach the target", target=bridge.place, cause=describe(error))
            detail = f"cannot reach the target: {describe(error)}"
            bridge.transport.inner.fail(Reason.ABORTED, detail)
        else:
            sock.close() if bridge.has_ended else bridge.plug(sock)


@dataclass(slots=True)
class _Sender:
    bridge: UdpBridge
    heard_at: float
    checked_at: float


class UdpForwarder(Listener):
    """Owns a local UDP port, and gives each of its senders a flow."""

    def __init__(self, service: str, bridges: UdpBridges, open: OpenStream) -> None:
        super().__init__(service)
        self._bridges, self._open = bridges, open
        self._senders: dict[Address, _Sender] = {}
        self._sweeps = Timer(self._sweep)

    @contextlib.asynccontextmanager
    async def listening(
        self, place: local.Place, *, any_user: bool
    ) -> AsyncIterator[tuple[str, int]]:
        assert isinstance(place, UdpAddress)
        with await udp.listen(place) as self._sock:
            host, port = self._sock.getsockname()[:2]
            self.address = str(bound := UdpAddress(host, port))
            self._sees_senders = local.TELLS_USERS and bound.is_loopback
            self._checks_users = self._sees_senders and not any_user
            for bridge in self._bridges:
                if bridge.sender and bridge.place == self.address:
                    self._add(bridge.sender, bridge)
            self._loop.add_reader(self._sock.fileno(), self._on_readable)
            try:
                yield host, port
            finally:
                self._loop.remove_reader(self._sock.fileno())
                self._sweeps.cancel()
                for sender in self._senders.values():
                    sender.bridge.close()

    def _on_readable(self) -> None:
        now = self._loop.time()
        with contextlib.suppress(OSError):
            for data, source, waited in udp.receive_all(self._sock):
                if sender := self._admitted(source, now):
                    sender.heard_at = now
                    sender.bridge.pass_on(data, waited)

    def _admitted(self, source: Address, now: float) -> _Sender | None:
        if source in self._senders and (not self._checks_users or self._is_still_there(source)):
            return self._senders[source]
        if self._checks_users and not self._admits(local.udp_user_of(self._sock, source)):
            return None
        if len(self._senders) >= MAX_SENDERS:
            self._note_problem(f"it has {MAX_SENDERS} senders already")
            return None
        self.problem, bridge = None, self._bridges.new(self.address, source)
        self._bridges.tasks.start(self._request(bridge))
        return self._add(source, bridge)

    def _is_still_there(self, source: Address) -> bool:
        """Forget a sender if we can see that it has closed, or that another user has its port."""
        sender, now = self._senders.get(source), self._loop.time()
        if sender and self._sees_senders and now >= sender.checked_at + CHECK_USER_EVERY:
            user, sender.checked_at = local.udp_user_of(self._sock, source), now
            if user is None or (self._checks_users and not is_trusted(user)):
                self._forget(source)
        return source in self._senders

    def _add(self, source: Address, bridge: UdpBridge) -> _Sender:
        bridge.plug(self._sock, functools.partial(self._is_still_there, source))
        self._sweeps.set((now := self._loop.time()) + SWEEP_EVERY)
        return self._senders.setdefault(source, _Sender(bridge, now, now))

    async def _request(self, bridge: UdpBridge) -> None:
        try:
            stream = await self._open(Adapter(bridge, self._bridges.clock), wait=False)
            if (error := await stream.answer()) and not stream.aborted_on_purpose:
                raise error
        except OSError as error:
            bridge.close()
            if self._log_limiter.allows(self.service):
                log.warning("cannot forward", cause=describe(error))

    def _sweep(self) -> None:
        """Answers keep a sender only while we can see that it is there to get them."""
        now = self._loop.time()
        for source, sender in list(self._senders.items()):
            answered_at = sender.bridge.answered_at if self._sees_senders else sender.heard_at
            is_idle = now >= max(sender.heard_at, answered_at) + IDLE_LIMIT
            if is_idle or sender.bridge.has_ended or not self._is_still_there(source):
                self._forget(source)
        if self._senders:
            self._sweeps.set(now + SWEEP_EVERY)

    def _forget(self, source: Address) -> None:
        if sender := self._senders.pop(source, None):
            sender.bridge.close()
