"""All of an endpoint's peers, sessions and streams, and where each event and link goes."""

import asyncio
from collections.abc import Callable
from typing import Any

from mobistream.driver import Driver, DriverEvent
from mobistream.fleet.exchange import Exchange
from mobistream.links.acceptor import Acceptor
from mobistream.links.link import Link
from mobistream.links.monitor import NetworkEvent
from mobistream.peers.finder import Target, Ways
from mobistream.peers.peer import Peer
from mobistream.protocol.checkpoints import largest_window
from mobistream.protocol.connection import Accepted, Connection, Returned, Revoked, Use
from mobistream.protocol.datagrams import Flow
from mobistream.protocol.endings import Endings, Key
from mobistream.protocol.frames import (
    DATAGRAMS,
    PACING,
    PUNCH,
    ROSTER,
    Close,
    Dead,
    Query,
    Resume,
    Standby,
    Start,
)
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.mux import Requested
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import FlowCounts
from mobistream.protocol.session import Phase, Resumed
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Budget
from mobistream.server import Server, Services
from mobistream.settings import Settings
from mobistream.stream import LiveStream
from mobistream.tasks import Timer, Waiters

MAX_IDLE_SESSIONS = 4096
MAX_UNSEEN_LOSSES = 16


class Table:
    """Owns an endpoint's peers and drivers, and each stream until it is over."""

    def __init__(
        self,
        own_id: str,
        ways: Ways,
        settings: Settings,
        name_of: Callable[[str], str],
        services: Services,
        exchange: Exchange | None,
    ) -> None:
        self.own_id, self.ways, self.settings, self.name_of = own_id, ways, settings, name_of
        self.clock: Callable[[], float] = ways.links.host.clock
        self.budget = Budget(settings.window_budget)
        # If not, an open fails early once nobody that could take it is in sight.
        self.waits_for_peers = True
        self.peers: dict[str, Peer] = {}
        self.drivers: dict[Key, Driver] = {}
        self.streams: dict[StreamState, LiveStream] = {}
        # Each unanswered stream of ours has its target, and the time when it was asked for.
        self.opening: dict[LiveStream, tuple[Target, float]] = {}
        self.endings = Endings()
        self.unseen_losses: list[OSError] = []
        # These are checked whenever a session has closed.
        self.waiters = Waiters()
        self._loop = asyncio.get_running_loop()
        self._links, self._services, self._exchange = ways.links, services, exchange
        self._expecting: set[Callable[[], None]] = set()
        self._idle: dict[Driver, None] = {}
        self._acceptor = Acceptor(ways.links.tasks, self._on_greeting)
        self._open_timer = Timer(self._time_out)

    def peer(self, id: str) -> Peer:
        """Give it a session or a stream to open at once, or else call `forget_if_unused`."""
        if id not in self.peers:
            self.peers[id] = Peer(id, self)
        return self.peers[id]

    def forget_if_unused(self, peer: Peer) -> None:
        if not (peer.drivers or peer.openers):
            self.peers.pop(peer.id, None)

    def give_up(self, loss: Loss) -> None:
        self._open_timer.cancel()
        for stop_expecting in list(self._expecting):
            stop_expecting()
        for driver in list(self.drivers.values()):
            driver.give_up(loss)
            driver.run()

    # The network

    def on_network_event(self, event: NetworkEvent | Link) -> None:
        if isinstance(event, Link):
            self._acceptor.admit(event)
            return
        for driver in self.drivers.values():
            if event is NetworkEvent.MOVED:
                driver.connection.announce(self._links.monitor.address_update)
                driver.wake()
            elif event is NetworkEvent.WOKE:
                driver.probe()
        for peer in self.peers.values():
            for finder in filter(None, [*peer.drivers.values(), *peer.openers.values()]):
                finder.on_network_event(event)

    def _on_greeting(self, link: Link, greeting: Any) -> None:
        match greeting:
            case Start() | Resume():
                self._on_handshake(link, greeting)
            case Standby():
                self._on_standby(link, greeting)
            case Query((instance,)):
                _answer(link, Dead((instance,) if self._links.is_dead(instance) else ()))
            case _:
                _answer(link, Close(Reason.PROTOCOL_ERROR, "expected start or resume"))

    def _on_handshake(self, link: Link, greeting: Start | Resume) -> None:
        we_initiated = isinstance(greeting, Resume) and not greeting.from_initiator
        key = link.peer_id, link.peer_instance, greeting.session, we_initiated
        if driver := self.drivers.get(key):
            driver.accepted(link, greeting)
        elif reason := self.endings.refusal(key, greeting):
            _answer(link, Close(reason))
        elif isinstance(greeting, Start) and not self.endings.may_be_overtaken(link.spoke_at):
            peer, instance = self.peer(link.peer_id), link.peer_instance
            driver = self.add_session(peer, instance, key[2], greeting.wrap, initiator=False)
            driver.accepted(link, greeting)
        else:
            link.drop()

    def _on_standby(self, link: Link, greeting: Standby) -> None:
        key = link.peer_id, link.peer_instance, greeting.session, not greeting.from_initiator
        driver = self.drivers.get(key)
        if driver and (resumer := self.peers[driver.peer_id].drivers[driver]):
            self._acceptor.release(link)
            resumer.peers_standby.hold(link, self._on_handshake)
        else:
            _answer(link, Close(Reason.UNKNOWN_STREAM))

    # Sessions

    def add_session(
        self, peer: Peer, instance: bytes, id: bytes, wrap: int, *, initiator: bool
    ) -> Driver:
        """The caller goes on to give it a link, or to restore it."""
        settings = self.settings
        known = PUNCH, PACING, DATAGRAMS, *([ROSTER] if self._exchange else [])
        parameters = Parameters(id, initiator, wrap, settings.patience, settings.heartbeat, known)
        # A checkpoint frees bytes a round trip later than a stream's reader can.
        window = peer.window(2 * settings.window, largest_window(wrap))
        connection = Connection[Link](parameters, window, self._loop.time())
        connection.announce(self._links.monitor.address_update)
        driver = Driver(peer.id, instance, connection, self)
        self.drivers[peer.id, instance, id, initiator] = driver
        peer.drivers[driver] = None
        self._note_idle(driver)
        return driver

    def revoked(self, driver: Driver) -> Revoked:
        streams = map(self.streams.get, driver.connection.streams)
        return self._services.revoked(list(filter(None, streams)))  # An `allow` may end some.

    def on_event(self, driver: Driver, event: DriverEvent) -> None:
        match event:
            case StreamState():
                if stream := self.streams.get(event):
                    stream.on_news()
            case Requested():
                self._on_request(driver, event)
            case Accepted(core):
                if stream := self.streams.get(core):
                    stream.on_accepted()
                    self._on_answered(stream)
            case Returned(core, loss):
                if stream := self.streams.get(core):
                    self.peer(stream.peer_id).reopen(self.opening[stream][0], stream, loss)
            case _ if (peer := self.peers.get(driver.peer_id)) and driver in peer.drivers:
                self._on_session_event(peer, driver, event)

    def _on_session_event(self, peer: Peer, driver: Driver, event: DriverEvent) -> None:
        peer.on_event(driver, event)
        if self._exchange:
            self._exchange.on_event(driver, event)
        match event:
            case Use.BUSY | Resumed() if driver.connection.trusted:
                if driver.connection.streams:
                    self._idle.pop(driver, None)
                if driver.link:
                    self._acceptor.release(driver.link)
            case Use.IDLE if not driver.connection.streams:
                self._note_idle(driver)
            case Phase.CLOSED:
                key = driver.peer_id, driver.instance, driver.id, driver.initiator
                del self.drivers[key]
                self._idle.pop(driver, None)
                self.endings.add(key, driver.connection, self._loop.time())
                self.forget_if_unused(peer)
                self.waiters.check()

    def _note_idle(self, driver: Driver) -> None:
        self._idle[driver] = None
        if len(self._idle) > MAX_IDLE_SESSIONS:
            del self._idle[oldest := next(iter(self._idle))]
            if not oldest.connection.streams:
                oldest.give_up(Loss(Reason.UNKNOWN_STREAM, by_peer=False))

    # Streams

    def add_stream(self, peer: Peer, core: StreamState) -> LiveStream:
        stream = self.streams[core] = LiveStream(core, peer.id, peer.name, self)
        return stream

    def open(self, target: Target, max_age: float | None = None) -> LiveStream:
        """With a `max_age`, it is a flow of datagrams."""
        assert target.service
        peer, id = self.peer(target.id), self._links.host.token()
        window = peer.window(self.settings.window)
        core = StreamState(id, target.service, True, window, _flow(max_age))
        stream = self.add_stream(peer, core)
        self.await_answer(target, stream)
        peer.open(target, stream)
        return stream

    def expect(self, target: Target) -> Callable[[], None]:
        """Dial for a stream that is likely to follow, until the result is called."""
        (peer := self.peer(target.id)).expect(target, 1)

        def stop() -> None:
            if stop in self._expecting:
                self._expecting.remove(stop)
                peer.expect(target, -1)
                self.forget_if_unused(peer)

        self._expecting.add(stop)
        return stop

    def await_answer(self, target: Target, stream: LiveStream) -> None:
        self.opening[stream] = target, (now := self._loop.time())
        if timeout := self.settings.open_timeout:
            self._open_timer.set(now + timeout)

    def report(self, stream: LiveStream) -> str:
        return self.peers[stream.peer_id].report(self.opening[stream][0], stream)

    def on_over(self, stream: LiveStream) -> None:
        del self.streams[stream.core]
        if not stream.core.opener:
            self._services.on_over(stream)
        elif stream in self.opening:
            self._on_answered(stream)

    def on_unseen_loss(self, error: OSError) -> None:
        unseen = never_raised(self.unseen_losses)[-MAX_UNSEEN_LOSSES:]
        self.unseen_losses = list(dict.fromkeys([*unseen, error]))

    def _on_request(self, driver: Driver, request: Requested) -> None:
        server = self._services.server_for(driver.peer_id, request.open)
        if isinstance(server, Loss):
            driver.connection.refuse(request, server, self._loop.time())
        else:
            server.context.copy().run(self._accept, driver, request, server)

    def _accept(self, driver: Driver, request: Requested, server: Server) -> None:
        peer, open = self.peers[driver.peer_id], request.open
        window = peer.window(self._services.first_window(peer.id))
        core = StreamState(open.id, server.service, False, window, _flow(server.max_age))
        stream = self.add_stream(peer, core)
        self._services.admit(stream, server.allows, server)
        stream.driver = driver
        driver.connection.accept(request, core, self._loop.time())
        stream.on_accepted()
        stream.transport.start(server.factory)

    def _on_answered(self, stream: LiveStream) -> None:
        peer = self.peers[stream.peer_id]
        peer.on_answered(self.opening.pop(stream)[0], stream)
        self.forget_if_unused(peer)

    def _time_out(self) -> None:
        """Every open waits equally long, so one timer serves them all, oldest first."""
        while self.opening and (timeout := self.settings.open_timeout):
            stream, (_, asked_at) = next(iter(self.opening.items()))
            if self._loop.time() < asked_at + timeout:
                self._open_timer.set(asked_at + timeout)
                return
            stream.time_out(timeout, self.report(stream))


def never_raised(errors: list[OSError]) -> list[OSError]:
    return [error for error in errors if error.__traceback__ is None]


def _flow(max_age: float | None) -> Flow | None:
    return None if max_age is None else Flow(FlowCounts(float(max_age)))


def _answer(link: Link, frame: Close | Dead) -> None:
    link.send([frame])
    link.finish()
