"""Runs one session and its multiplexer: gives them what links and the clock bring, and carries
out what they want."""

import asyncio
import functools
import logging
import operator
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol

from mobistream import log
from mobistream.errors import describe
from mobistream.links.flow import FREE_OVERHEAD
from mobistream.links.link import Link
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.frames import Notice, Resume, Start
from mobistream.protocol.mux import Mux
from mobistream.protocol.mux_frames import Open
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.pull import pull, pull_cancels
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.saved import SavedMux, SavedSession
from mobistream.protocol.session import Cancelled, Dropped, Event, Phase, Resumed, Session
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Window
from mobistream.tasks import Timer

IDLE_TIMEOUT = 60.0  # how long a session outlives its last stream
CLOSE_TIMEOUT = 30.0  # for telling the peer of a close that costs it nothing to miss
IDLE = Loss(Reason.IDLE, by_peer=False)

Allows = Callable[[str], bool]
_IS_ACCEPTED = operator.attrgetter("accepted")


class Supervisor(Protocol):
    """Whoever a driver reports to."""

    @property
    def name(self) -> str: ...

    @property
    def address_update(self) -> AddressUpdate: ...

    def refusal(self, service: str) -> Loss:
        """For a stream that the peer is not allowed."""

    def review(self, driver: "Driver") -> None:
        """Its links have changed, or it has got its first stream or lost its last."""

    def on_write_in_outage(self, driver: "Driver") -> None: ...

    def on_notice(self, driver: "Driver", notice: Notice) -> None: ...

    def on_open(self, driver: "Driver", number: int, request: Open) -> None:
        """Answer with `accept` or `refuse`."""


@dataclass(slots=True)
class Period:
    """A time with a link, or without one. Only those who follow the chain keep the old ones."""

    connected: bool
    handshakes: int
    since: float
    next: "Period | None" = None


class Driver:
    def __init__(
        self,
        peer_id: str,
        instance: bytes,
        parameters: Parameters,
        window: Window,
        supervisor: Supervisor,
    ) -> None:
        """The caller goes on to `dialled`, `accepted` or `restore`."""
        self.peer_id, self.instance = peer_id, instance
        self.id, self.initiator = parameters.id, parameters.initiator
        self.parameters = parameters
        self.session = Session[Link](parameters, window)
        self.streams: dict[StreamState, Callable[[], None]] = {}  # each with whom to tell of news
        self.trusted = self.initiator  # or it has had a stream, so the peer is no stranger
        self.cause = ""  # why the last link broke
        self._reset_at = -inf  # when the peer last ended a link
        self.flushes = 0  # how many are waiting
        self.eager = True  # the next write leaves at once, and later ones at the end of the turn
        self.loop = asyncio.get_running_loop()
        self.period = Period(False, 0, self.loop.time())
        self.watchers: dict[object, Callable[[], None]] = {}  # told of each change of phase
        self.standby: Link | None = None  # of ours, while it is ready for a resume
        self.heard_at = self.period.since  # on any link
        self.on_traffic: Callable[[], None] | None = None  # the streams', in either direction
        self._mux = Mux(parameters.initiator)
        self._supervisor = supervisor
        self._allows: dict[StreamState, Allows] = {}
        self._timer = Timer(self._expire)
        self._idle_at = self.loop.time() + IDLE_TIMEOUT
        self._told: tuple[Link, AddressUpdate] | None = None
        self._unheeded: list[Notice] = []  # a stranger's last address update
        self._deferred: list[Callable[[], None]] | None = None
        self._gathering = self._taking_events = self._owes_pump = False

    @property
    def link(self) -> Link | None:
        """The one that has had its handshake."""
        return None if self.session.phase in (Phase.RESUMING, Phase.CLOSED) else self.session.link

    @property
    def takes_streams(self) -> bool:
        """Is its instance known to be there, just now?"""
        present = self.period.connected or self.session.phase is Phase.RESUMING
        return present and not self.session.loss and self._mux.can_open

    @property
    def is_unconfirmed(self) -> bool:
        """Have we taken streams from an initiator that may never have heard our answer?"""
        return self.trusted and not self.initiator and not self.session.was_heard

    # Streams

    def open(self, stream: StreamState, on_change: Callable[[], None]) -> None:
        self._mux.open(stream)
        self._add(stream, on_change)

    def accept(
        self,
        number: int,
        request: Open,
        stream: StreamState,
        on_change: Callable[[], None],
        allows: Allows,
    ) -> None:
        self._mux.accept(number, request, stream)
        self._allows[stream] = allows
        self._add(stream, on_change)

    def refuse(self, number: int, loss: Loss) -> None:
        self._mux.refuse(number, loss, self.loop.time())

    def wrote(self, stream: StreamState) -> None:
        self._mux.wrote(stream)
        if self.on_traffic:
            self.on_traffic()
        if not self.period.connected:
            self._supervisor.on_write_in_outage(self)
        if self._gathering:
            return
        link = None if self.eager else self.session.link
        if link and stream.unsent < min(link.room, stream.credit):
            self.defer()  # more may follow, and a whole chunk costs no more calls than a part
        else:
            self.eager = False
            self.pump()

    def read(self, stream: StreamState) -> bytes:
        data = stream.read(self.loop.time(), self.session.round_trip.latest)
        if data and stream.owes_credit:
            self.review(stream)
        return data

    def review(self, stream: StreamState) -> None:
        """The application has changed a stream, other than by writing."""
        self._mux.review(stream)
        self.defer()

    def defer(self, work: Callable[[], None] | None = None) -> None:
        """At the end of this turn of the loop, do `work` and then send all that has gathered."""
        self._owes_pump = True
        if self._deferred is None:
            self._deferred = []
            self.loop.call_soon(self._end_turn)
        if work:
            self._deferred.append(work)

    def check_access(self) -> None:
        """Rule 17: a peer that may use none of its streams any more is not even sent a replay."""
        ask = functools.cache(lambda allows: allows(self.peer_id))
        revoked = [stream for stream, allows in self._allows.items() if not ask(allows)]
        may_replay = any(stream.delivered < stream.sent for stream in revoked)
        if may_replay and len(revoked) == len(self.streams):
            self.session.close(self._supervisor.refusal(revoked[0].service))
        else:
            for stream in revoked:
                stream.lose(self._supervisor.refusal(stream.service))
                self._mux.review(stream)

    # The session

    def dialled(self, link: Link) -> None:
        self.check_access()
        link.send(
            [self.session.dialled(link, self.loop.time(), link.round_trip), *self._pull(link)]
        )
        self.pump()
        link.attach(self)

    def accepted(self, link: Link, greeting: Start | Resume) -> None:
        self.check_access()
        self.session.accepted(link, greeting, self.loop.time(), link.round_trip)
        self.pump()
        link.attach(self)

    def notify(self, notice: Notice) -> None:
        if self.link:
            self.session.notify(notice)
            self.defer()

    def probe(self) -> None:
        self.session.probe(self.loop.time())
        self.pump()

    def close(self, loss: Loss) -> None:
        """End the session once the peer has heard all that its streams had to say."""
        pull_cancels(self.session, self._mux, self.loop.time())
        self.session.write(self._mux.transmit(0))
        if self.link or not self.session.is_settled:
            self.session.close(loss, drain=True)
            self.pump()
        else:
            self.give_up(loss)

    def stop_draining(self, loss: Loss, within: float) -> None:
        """Rule 19: a `close` that waits behind cancelled bytes overtakes them on a new link.

        That may take until `within` seconds after the peer was last heard. One that has hung up
        since then has probably ended, so it is not waited for.
        """
        if not self.session.has_cancelled or self._reset_at >= self.heard_at:
            self.give_up(loss)
            return
        self.session.close(loss, by=self.heard_at + within)
        if link := self.session.link:
            link.fail(ConnectionAbortedError("replaced"))
        self.pump()

    def give_up(self, loss: Loss) -> None:
        self.session.give_up(loss)
        self.pump()

    # Reloading

    def save(self) -> tuple[SavedSession, SavedMux]:
        pull_cancels(self.session, self._mux, self.loop.time())
        return self.session.save(self.loop.time()), self._mux.save()

    def restore(self, saved: SavedSession) -> None:
        self.period.handshakes, self.cause = saved.handshakes, "no answer since the reload"
        self.session.restore(saved, self.loop.time())

    def adopt(
        self, stream: StreamState, on_change: Callable[[], None], allows: Allows | None
    ) -> None:
        """Take each of the saved session's streams, between `restore` and `carry_on`."""
        self.streams[stream], self._idle_at = on_change, inf
        if allows:
            self._allows[stream] = allows

    def carry_on(self, saved: SavedMux) -> None:
        self._mux.restore(saved, self.streams, self.loop.time())
        self._on_links_changed()
        self.pump()

    def abandon(self, loss: Loss) -> None:
        """Restoring has failed. We still dial to say so, as the peer may have no way to ask."""
        self.session.close(loss)
        self._on_links_changed()
        self.pump()

    # The links' owner

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        self.eager, self.heard_at = True, self.loop.time()
        self.session.received(link, frames, self.heard_at)
        self._take_events()
        if (loss := self.session.loss) and loss.reason is Reason.PROTOCOL_ERROR:
            self.session.give_up(loss)  # or it could keep its link by never saying `close`
        overhead, self._mux.overhead = self._mux.overhead, 0
        if overhead > FREE_OVERHEAD:
            link.charge(overhead)
        if self.period.connected:
            self.defer()  # the application may answer first, and our frames then go with that
        else:
            self.pump()

    def on_room(self, link: Link) -> None:
        self.pump()

    def on_broken(self, link: Link, error: Exception) -> None:
        self.cause = describe(error)
        if isinstance(error, ConnectionResetError):
            self._reset_at = self.loop.time()
        if isinstance(error, ProtocolError):
            self.session.give_up(Loss.of_error(error))
        else:
            self.session.broke(link, self.loop.time())
        self.pump()

    # The outputs

    def pump(self) -> None:
        """Carry out what the session and the multiplexer want. This follows every input."""
        session, self._owes_pump = self.session, False
        while (link := session.link) and (frames := self._pull(link)):
            link.send(frames)
            if not (self._mux.has_output or session.has_unsent):
                break
        if session.phase is not Phase.CLOSED:
            self._timer.set(min(session.deadline, self._mux.deadline, self._idle_at))
        self._take_events()

    def _pull(self, link: Link) -> list[Any]:
        return pull(self.session, self._mux, self.loop.time(), link.room, self.flushes > 0)

    def _take_events(self) -> None:
        """In order, though acting on one may cause more."""
        if self._taking_events:
            return
        self._taking_events, session = True, self.session
        try:
            while True:
                while events := session.events():
                    for event in events:
                        self._on_event(event)
                if session.loss and self.streams:
                    self._mux.close(session.loss)
                if not self._tell_news():
                    break
        finally:
            self._taking_events = False

    def _tell_news(self) -> bool:
        """Refusals go first, or a callback could write to a stream that has yet to be reopened."""
        news = self._mux.news()
        for stream in sorted(news, key=_IS_ACCEPTED) if len(news) > 1 else news:
            if on_change := self.streams.get(stream):
                if stream.over:
                    self._remove(stream)
                on_change()
        return bool(news)

    def _on_event(self, event: Event) -> None:
        match event:
            case bytes():
                self._on_data(event)
            case Cancelled(streams):
                try:
                    self._mux.cancel(streams)
                except ProtocolError as error:
                    self.session.close(Loss.of_error(error))
            case Dropped(link):
                link.drop()
                self._on_links_changed()
            case Resumed() | Phase():
                self._on_links_changed()
            case AddressUpdate() if not self.trusted:
                self._unheeded = [event]
            case _:
                self._supervisor.on_notice(self, event)

    def _on_data(self, data: bytes) -> None:
        session, mux = self.session, self._mux
        if self.on_traffic:
            self.on_traffic()
        self._gathering = True  # or a checkpoint could cover bytes that no stream has had yet
        try:
            for number, request in mux.receive(data, self.loop.time(), session.round_trip.latest):
                self._tell_news()  # streams that have ended give up their places first
                if not session.loss:
                    self._supervisor.on_open(self, number, request)
        except ProtocolError as error:
            session.close(Loss.of_error(error))
        finally:
            self._gathering = False

    def _on_links_changed(self) -> None:
        session, now = self.session, self.loop.time()
        if session.phase is Phase.CLOSED:
            self._timer.cancel()
            if link := session.link:
                link.send(session.transmit(now, 0))
                link.finish()
        connected = session.phase in (Phase.CONNECTED, Phase.PROBING)
        if not connected or session.handshakes != self.period.handshakes:
            self._begin_period(connected=False)
        if connected:
            self._begin_period(connected=True)
        self.tell_address()
        self._supervisor.review(self)
        for watcher in list(self.watchers.values()):
            watcher()
        self._close_if_useless()

    def tell_address(self) -> None:
        link, update = self.session.link, self._supervisor.address_update
        if self.trusted and link and (link, update) != self._told and not self.session.loss:
            self._told = link, update
            self.session.notify(update)
            self.defer()

    def _begin_period(self, *, connected: bool) -> None:
        last, session = self.period, self.session
        if connected == last.connected or session.phase is Phase.CLOSED:
            return
        last.next = self.period = Period(connected, session.handshakes, self.loop.time())
        if session.loss or not (
            self.streams and last.handshakes and log.logger.isEnabledFor(logging.INFO)
        ):
            return
        services = ",".join(sorted({stream.service for stream in self.streams}))
        about = {"peer": self._supervisor.name, "service": services}
        if link := connected and self.link:
            after = round(self.period.since - last.since, 3)
            log.info("link up", **about, path=str(link.path), after=after)
        else:
            log.info("link down", **about, cause=self.problem)

    @property
    def problem(self) -> str:
        """Why it has no link."""
        return "silence" if self.session.phase is Phase.SILENT else self.cause or "replaced"

    def _end_turn(self) -> None:
        self._gathering = True
        for work in self._deferred or ():
            work()
            self._owes_pump = True
        self._deferred, self._gathering, self.eager = None, False, True
        if self._owes_pump:
            self.pump()

    def _expire(self) -> None:
        now = self.loop.time()
        if now >= self.session.deadline:
            self.session.expire(now)
        self._mux.expire(now, self.session.round_trip.latest)
        if now >= self._idle_at:
            self._idle_at = now + IDLE_TIMEOUT
            if self._is_settled or (self.session.loss and self.period.connected):
                self.session.close(IDLE, by=now + CLOSE_TIMEOUT)
        self.pump()

    # Having streams, and having none

    def _add(self, stream: StreamState, on_change: Callable[[], None]) -> None:
        self.streams[stream] = on_change
        if len(self.streams) == 1:
            self.trusted, self._idle_at = True, inf
            self._supervisor.review(self)
            self.defer(self.tell_address)
            if self._unheeded:
                self._supervisor.on_notice(self, self._unheeded.pop())
        self.defer()

    def _remove(self, stream: StreamState) -> None:
        del self.streams[stream]
        self._allows.pop(stream, None)
        if not self.streams:
            self._idle_at = self.loop.time() + IDLE_TIMEOUT
            self._supervisor.review(self)
            self.defer(self._close_if_useless)

    @property
    def _is_settled(self) -> bool:
        """Does the peer know how each stream has ended?"""
        return self.session.is_settled and not self._mux.has_output

    def _close_if_useless(self) -> None:
        """A session is resumed only for streams, or for their ends, which the peer may lack."""
        present = self.period.connected or self.session.phase is Phase.RESUMING
        if self.streams or present:
            return
        if not self.trusted or (self._is_settled and self.session.loss in (None, IDLE)):
            self.give_up(IDLE)
