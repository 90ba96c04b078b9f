"""Flows joined to UDP: each to a socket of its own at a target, or to one sender at a forward."""

import asyncio
import contextlib
import functools
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

from mobistream import log
from mobistream.bridge.forwarder import BaseForwarder, OpenStream, is_trusted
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
    """The protocol of one flow. It owns a socket to a target, or stands for a forward's `sender`.

    `route` names the service or the forward that it belongs to.
    """

    def __init__(self, owner: "UdpBridges", route: str, sender: Address | None = None) -> None:
        self.route, self.sender = route, sender
        self.sock: socket.socket | None = None
        self.transport: DatagramTransport | None = None
        self.has_ended = False
        self._owner, self._loop = owner, asyncio.get_running_loop()
        self._send: Callable[[bytes], object] | None = None
        self._early = deque[tuple[bytes, float]](maxlen=MAX_EARLY)

    def plug(self, sock: socket.socket) -> None:
        self.sock = sock
        self._loop.add_reader(sock.fileno(), self._on_readable)
        self.deliver_to(sock.send)

    def deliver_to(self, send: Callable[[bytes], object]) -> None:
        self._send = send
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
            if self.sock:
                self._loop.remove_reader(self.sock.fileno())
                self.sock.close()
            self._owner.forget(self)

    def save(self, channel: int) -> SavedUdpBridge:
        descriptor = self.sock.fileno() if self.sock else None
        return SavedUdpBridge(descriptor, channel, self.route, self.sender)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(DatagramTransport, transport)
        if not self._send:
            self.transport.pause_reading()
        while self._early:
            data, made_at = self._early.popleft()
            self.pass_on(data, self._owner.clock() - made_at)
        if self.has_ended:
            self.transport.close()

    def datagram_received(self, data: bytes, addr: Any) -> None:
        assert self._send
        try:
            self._send(data)
        except OSError as error:
            self.error_received(error)

    def error_received(self, exc: Exception) -> None:
        """As with UDP, the flow goes on, since its target may be about to start."""
        if self._owner.log_limiter.allows(self.route):
            log.warning("datagram dropped", route=self.route, cause=describe(exc))

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def _on_readable(self) -> None:
        assert self.sock
        try:
            for packet in udp.receive_all(self.sock):
                self.pass_on(packet.data, packet.waited)
        except OSError as error:
            self.error_received(error)


class UdpBridges:
    """Owns an endpoint's UDP bridges, and the tasks that set them up.

    A UDP program never connects anew. So a flow from before a reload goes on only if its route is
    claimed again, and its sender's next datagram otherwise takes the new one.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock, self.tasks = clock, Tasks()
        self.log_limiter = log.LogLimiter(asyncio.get_running_loop().time)
        self._all: dict[UdpBridge, None] = {}
        self._unclaimed: dict[str, list[UdpBridge]] = {}

    def __iter__(self) -> Iterator[UdpBridge]:
        return iter(list(self._all))

    def new(self, route: str, sender: Address | None = None) -> UdpBridge:
        self._all[bridge := UdpBridge(self, route, sender)] = None
        return bridge

    def forget(self, bridge: UdpBridge) -> None:
        del self._all[bridge]

    def serve(self, service: str, target: UdpAddress) -> Callable[[], UdpBridge]:
        """Give what makes a bridge for each flow that a peer opens."""

        def to_target() -> UdpBridge:
            self.tasks.start(self._connect(bridge := self.new(route), target))
            return bridge

        for each in self.claim(route := f"{service}={target}"):
            if not each.sock:
                self.tasks.start(self._connect(each, target))
        return to_target

    def restore(self, saved: SavedUdpBridge, stream: LiveStream) -> None:
        bridge = self.new(saved.route, saved.sender)
        self._unclaimed.setdefault(saved.route, []).append(bridge)
        if saved.descriptor is not None:
            (sock := socket.socket(fileno=saved.descriptor)).setblocking(False)
            bridge.plug(sock)
        stream.transport.start(lambda: Adapter(bridge, self.clock))

    def claim(self, route: str) -> list[UdpBridge]:
        return self._unclaimed.pop(route, [])

    def close_unclaimed(self) -> None:
        while self._unclaimed:
            for bridge in self._unclaimed.popitem()[1]:
                bridge.close()

    async def aclose(self) -> None:
        for bridge in self:
            bridge.close()
        await self.tasks.aclose()

    async def _connect(self, bridge: UdpBridge, target: UdpAddress) -> None:
        assert bridge.transport
        try:
            sock = await udp.connect(target)
        except OSError as error:
            log.warning("cannot reach the target", target=str(target), cause=describe(error))
            detail = f"cannot reach the target: {describe(error)}"
            bridge.transport.inner.fail(Reason.ABORTED, detail)
        else:
            sock.close() if bridge.has_ended else bridge.plug(sock)


@dataclass(slots=True)
class _Sender:
    bridge: UdpBridge
    active_at: float
    checked_at: float
    destination: udp.Notes = field(default_factory=list)


class UdpForwarder(BaseForwarder):
    """Owns a local UDP port, and gives each of its senders a flow."""

    def __init__(self, peer: str, service: str, bridges: UdpBridges, open: OpenStream) -> None:
        super().__init__(service)
        self._peer, self._bridges, self._open = peer, bridges, open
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
            self._route = f"{self._peer} {self.address}={self.service}"
            self._sees_senders = local.TELLS_USERS and bound.is_loopback
            self._checks_users = self._sees_senders and not any_user
            for bridge in self._bridges.claim(self._route):
                self._add(bridge)
            self._loop.add_reader(self._sock.fileno(), self._on_readable)
            try:
                yield host, port
            finally:
                self._loop.remove_reader(self._sock.fileno())
                self._sweeps.cancel()
                for sender in self._senders.values():
                    sender.bridge.close()

    def _on_readable(self) -> None:
        with contextlib.suppress(OSError):
            for packet in udp.receive_all(self._sock):
                if sender := self._admitted(packet.source):
                    sender.active_at, sender.destination = self._loop.time(), packet.destination
                    sender.bridge.pass_on(packet.data, packet.waited)

    def _answer(self, source: Address, data: bytes) -> None:
        if self._is_still_there(source):
            sender = self._senders[source]
            if self._sees_senders:  # Otherwise answers could keep one that has gone for ever.
                sender.active_at = self._loop.time()
            to = socket_address(source.host, source.port)
            self._sock.sendmsg([data], sender.destination, 0, to)

    def _admitted(self, source: Address) -> _Sender | None:
        if source in self._senders and (not self._checks_users or self._is_still_there(source)):
            return self._senders[source]
        if self._checks_users and not self._admits(local.udp_user_of(self._sock, source)):
            return None
        if len(self._senders) >= MAX_SENDERS:
            self._note_problem(f"it has {MAX_SENDERS} senders already")
            return None
        bridge = self._bridges.new(self._route, source)
        self._bridges.tasks.start(self._request(bridge))
        return self._add(bridge)

    def _is_still_there(self, source: Address) -> bool:
        """Forget a sender if we can see that it has closed, or that another user has its port."""
        sender, now = self._senders.get(source), self._loop.time()
        if sender and self._sees_senders and now >= sender.checked_at + CHECK_USER_EVERY:
            user, sender.checked_at = local.udp_user_of(self._sock, source), now
            if user is None or (self._checks_users and not is_trusted(user)):
                self._forget(source)
        return source in self._senders

    def _add(self, bridge: UdpBridge) -> _Sender:
        assert bridge.sender
        bridge.deliver_to(functools.partial(self._answer, bridge.sender))
        self._sweeps.set((now := self._loop.time()) + SWEEP_EVERY)
        return self._senders.setdefault(bridge.sender, _Sender(bridge, now, now))

    async def _request(self, bridge: UdpBridge) -> None:
        try:
            stream = await self._open(Adapter(bridge, self._bridges.clock), wait=False)
            if (error := await stream.answer()) and not stream.aborted_on_purpose:
                raise error
        except OSError as error:
            bridge.close()
            self.problem = describe(error)
            if self._log_limiter.allows(self.service):
                log.warning("cannot forward", cause=self.problem)
        else:
            if len(self._senders) < MAX_SENDERS:
                self.problem = None

    def _sweep(self) -> None:
        now = self._loop.time()
        for source, sender in list(self._senders.items()):
            is_idle = now >= sender.active_at + IDLE_LIMIT
            if is_idle or sender.bridge.has_ended or not self._is_still_there(source):
                self._forget(source)
        if self._senders:
            self._sweeps.set(now + SWEEP_EVERY)

    def _forget(self, source: Address) -> None:
        if sender := self._senders.pop(source, None):
            sender.bridge.close()
