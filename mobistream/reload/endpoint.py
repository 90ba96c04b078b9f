"""An endpoint whose streams are all joined to sockets, so that another program can go on."""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from mobistream import saved as s
from mobistream.bridge.forwarder import OpenStream
from mobistream.driver import Driver
from mobistream.endpoint import Endpoint
from mobistream.errors import PeerUnreachable
from mobistream.peers.finder import Target
from mobistream.peers.table import Table
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import StreamState
from mobistream.runtime import Runtime
from mobistream.server import Allows
from mobistream.stream import LiveStream
from mobistream.system.lifecycle import handover
from mobistream.transport import StreamTransport

SETTLE_TIME, SETTLE_STEP = 0.1, 0.002


class LocalClient(Protocol):
    sock: socket.socket

    def abort(self) -> None: ...

    @property
    def transport(self) -> StreamTransport | None: ...

    def save(self, channel: int | None) -> s.SavedClient: ...


class Clients(Protocol):
    """A gateway's local connections, other than those that have become bridges."""

    def __iter__(self) -> Iterator[LocalClient]: ...

    def restore(self, saved: s.SavedClient, stream: LiveStream | None) -> None: ...


class ReloadableEndpoint(Endpoint):
    """An endpoint that can save its sessions, streams and bridges, and take over saved ones."""

    clients: Clients | None = None

    @property
    def runtime(self) -> Runtime:
        return self._running()

    async def opener(self, peer: str, service: str) -> OpenStream:
        return await self._opener(peer, service)

    def forward_whenever_known(
        self, peer: str, service: str, listen: str, *, any_user: bool
    ) -> contextlib.AbstractAsyncContextManager[tuple[str, int]]:
        """Like `forward`, but `peer` need not be known until a client comes."""
        open = functools.partial(self._open, peer, service, self._max_age_at(listen))
        return self._forward(open, peer, service, listen, any_user)

    def continue_from(self, saved: s.SavedState) -> None:
        """Be the instance that saved this. Then enter the endpoint, and at once `restore`."""
        if saved.runtime.id != self.id:
            raise ValueError("the identity has changed, which takes a restart")
        self._saved = saved

    def check_access(self) -> None:
        """Check every stream, even one whose service was removed by a reload."""
        self._running().check_access()

    def check_findable(self, peer: str) -> None:
        self._findable(peer)

    async def settle(self) -> None:
        """Let connections to targets finish, as one that is cut off is made a second time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SETTLE_TIME):
                while not all(bridge.sock for bridge in self._running().bridges):
                    await asyncio.sleep(SETTLE_STEP)

    def save(self, reloads: int) -> s.SavedState:
        """The result holds only until the loop's next turn."""
        runtime = self._running()
        flush_pending(runtime.table)
        clients = list(self.clients or ())
        transports = [each.transport for each in runtime.bridges] + [c.transport for c in clients]
        flows = {each: each.transport.inner for each in runtime.udp_bridges if each.transport}
        transports += flows.values()
        joined = (transport.stream for transport in transports if transport)
        streams = list(dict.fromkeys([*runtime.table.streams.values(), *joined]))
        places: dict[object, int] = {each.transport: place for place, each in enumerate(streams)}
        return s.SavedState(
            reloads,
            save_runtime(runtime, streams),
            tuple(bridge.save(places.get(bridge.transport)) for bridge in runtime.bridges),
            handover.kept(),
            tuple(client.save(places.get(client.transport)) for client in clients),
            tuple(bridge.save(places[transport]) for bridge, transport in flows.items()),
        )

    def restore(self, allows: Callable[[str, str], bool]) -> None:
        """`allows` takes a service and an id. If this raises, the streams are lost, and reset."""
        runtime, saved, self._saved = self._running(), self._saved, None
        assert saved
        streams: list[LiveStream] = []
        try:
            predicates = functools.cache(lambda service: functools.partial(allows, service))
            streams = restore_runtime(runtime, saved.runtime, predicates)
            for bridge in saved.bridges:
                stream = None if bridge.channel is None else streams[bridge.channel]
                open = functools.partial(self._open, bridge.peer, bridge.service, None)
                runtime.bridges.restore(bridge, stream, open)
            for client in saved.clients:
                assert self.clients is not None
                stream = None if client.channel is None else streams[client.channel]
                self.clients.restore(client, stream)
            for each in saved.udp_bridges:
                runtime.udp_bridges.restore(each, streams[each.channel])
        except Exception:
            self._abandon(saved, streams)
            raise
        joined = {each.channel for each in saved.locals}
        for place, stream in enumerate(streams):
            if place not in joined:  # Whatever read and wrote it has gone with the old program.
                stream.transport.fail(Reason.ABORTED, "its program was reloaded")

    def _abandon(self, saved: s.SavedState, streams: list[LiveStream]) -> None:
        """Undo a `restore`, however far it got."""
        runtime = self._running()
        untaken = set(saved.sockets)
        for client in list(self.clients or ()):
            untaken.discard(client.sock.fileno())
            client.abort()
        for udp_bridge in runtime.udp_bridges:
            untaken.discard(udp_bridge.sock.fileno() if udp_bridge.sock else -1)
            udp_bridge.close()
        for bridge in list(runtime.bridges):
            if bridge.sock:
                untaken.discard(bridge.sock.fileno())
            bridge.abort(Reason.UNKNOWN_STREAM)
        for descriptor in untaken:
            with contextlib.suppress(OSError):  # A bad one may be what failed.
                os.close(descriptor)  # Closing it resets it.
        # Before their sessions end, or those that await an answer would be opened again.
        for stream in [*streams, *runtime.table.streams.values()]:
            stream.transport.fail(Reason.UNKNOWN_STREAM)
            stream.core.window.close()
        # We still dial to say so, as the peer may have no way to ask.
        for driver in list(runtime.table.drivers.values()):
            driver.connection.abandon(Loss(Reason.UNKNOWN_STREAM, False), driver.loop.time())
            driver.run()

    async def _open(
        self,
        peer: str,
        service: str,
        max_age: float | None,
        protocol: asyncio.BaseProtocol,
        *,
        wait: bool = True,
    ) -> LiveStream:
        try:
            open = await self._opener(peer, service, max_age)
        except ValueError as error:
            raise PeerUnreachable(str(error)) from None
        return await open(protocol, wait=wait)


def flush_pending(table: Table) -> None:
    """Do now what waits for the end of the turn, as neither batches nor events are saved."""
    for stream in list(table.streams.values()):
        stream.transport.send_batch()
    while drivers := [each for each in table.drivers.values() if each.connection.events]:
        for driver in drivers:
            driver.run()


def save_runtime(runtime: Runtime, streams: Sequence[LiveStream]) -> s.SavedRuntime:
    """`streams` are all that are open, and any that are over and still have bytes to give."""
    table, links = runtime.table, runtime.links
    places = {driver: place for place, driver in enumerate(table.drivers.values())}

    def save_driver(driver: Driver) -> s.SavedDriver:
        resumer = table.peers[driver.peer_id].drivers[driver]
        session, mux = driver.connection.save(driver.loop.time())
        candidates = resumer.candidates.save() if resumer else None
        return s.SavedDriver(driver.peer_id, driver.instance, session, mux, candidates)

    def save_stream(stream: LiveStream) -> s.SavedLiveStream:
        # Once it is over, its multiplexer has said all that there is to say.
        place = places[stream.driver] if stream.driver and not stream.core.over else None
        target, _ = table.opening.get(stream, (Target(stream.peer_id), 0))
        core = stream.core.save()
        return s.SavedLiveStream(
            target.id, core, place, target.address, target.line, stream.resumes, stream.age
        )

    return s.SavedRuntime(
        table.own_id,
        links.instance,
        links.monitor.address_update.moves,
        runtime.directory.serial,
        tuple(runtime.lines.addresses),
        tuple(map(save_driver, places)),
        table.endings.save(),
        tuple(map(save_stream, streams)),
        tuple(table.endings.unconfirmed),
    )


def restore_runtime(
    runtime: Runtime, saved: s.SavedRuntime, allows: Callable[[str], Allows]
) -> list[LiveStream]:
    """Call this before the loop's next turn, or peers hear that their streams are lost.

    `allows` gives each service's predicate. The caller starts the streams' transports.
    """
    table, now = runtime.table, asyncio.get_running_loop().time()
    runtime.directory.serial = saved.serial
    table.endings.restore(saved.endings, saved.unconfirmed, now)
    drivers = [_restore_driver(table, each, now) for each in saved.drivers]
    carried: list[list[StreamState]] = [[] for _ in drivers]
    streams = []
    for each in saved.channels:
        driver = None if each.driver is None else drivers[each.driver]
        streams.append(stream := _restore_stream(runtime, each, driver, allows))
        if each.driver is not None:
            carried[each.driver].append(stream.core)
    for driver, each_driver, cores in zip(drivers, saved.drivers, carried, strict=True):
        driver.connection.restore_streams(each_driver.mux, cores, now)
    for stream in streams:
        if stream.core.over:
            # It keeps its place until its bytes are read.
            stream.on_news()
        elif stream in table.opening and not stream.driver:
            table.peer(stream.peer_id).open(table.opening[stream][0], stream)
    for driver in drivers:
        driver.run()
    for peer in list(table.peers.values()):
        table.forget_if_unused(peer)
    return streams


def _restore_driver(table: Table, saved: s.SavedDriver, now: float) -> Driver:
    peer, session = table.peer(saved.peer_id), saved.session
    driver = table.add_session(
        peer, saved.instance, session.id, session.wrap, initiator=session.initiator
    )
    if saved.candidates:
        driver.connection.trusted = True
        peer.resumer(driver).candidates.restore(saved.candidates)
    driver.period.handshakes, driver.link_error = session.handshakes, "no answer since the reload"
    driver.session.restore(session, now)
    peer.inquiry.on_link_down(driver)
    return driver


def _restore_stream(
    runtime: Runtime,
    saved: s.SavedLiveStream,
    driver: Driver | None,
    allows: Callable[[str], Allows],
) -> LiveStream:
    table, peer = runtime.table, runtime.table.peer(saved.peer_id)
    core = StreamState.restore(saved.state, peer.window(saved.state.window_floor))
    stream = table.add_stream(peer, core)
    stream.driver, stream.resumes_before_reload = driver, saved.resumes
    if driver and core.accepted:
        stream.on_accepted(age=saved.age)
    if not core.opener:
        runtime.services.admit(stream, allows(core.service))
    elif not (core.accepted or core.over):
        table.await_answer(Target(peer.id, None, core.service, saved.address, saved.line), stream)
    return stream
