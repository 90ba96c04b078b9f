"""Running one `Connection` on the event loop, with real links and a real clock."""

import asyncio
import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from mobistream.errors import describe
from mobistream.links.flow import FREE_OVERHEAD
from mobistream.links.link import Link
from mobistream.protocol import connection as c
from mobistream.protocol.frames import Notice, Resume, Start
from mobistream.protocol.reasons import Loss
from mobistream.protocol.session import LINKED, Dropped, Phase, Resumed
from mobistream.protocol.stream import StreamState
from mobistream.tasks import Timer, Waiters


@dataclass(slots=True)
class Period:
    """A time with a working link, or without one. Only those who follow the chain keep old ones."""

    connected: bool
    handshakes: int
    since: float
    next: "Period | None" = None


@dataclass(frozen=True, slots=True)
class LinkUp:
    outage: Period


@dataclass(frozen=True, slots=True)
class LinkDown:
    pass


class Activity(enum.Enum):
    """These are frequent, so each is reported only while it matters."""

    WROTE = "the application has written during an outage"
    TRAFFIC = "an unwatched link has sent, or has received beside a standby link"


DriverEvent = c.Event | LinkUp | LinkDown | Activity


class DriverOwner(Protocol):
    clock: Callable[[], float]

    def on_event(self, driver: "Driver", event: DriverEvent) -> None: ...

    def revoked(self, driver: "Driver") -> c.Revoked:
        """The driver's streams that the peer may no longer use."""


class Driver:
    """Owns a connection, its timer and its links.

    `run` is the loop: it hands the events to the owner, transmits, and sets the timer. It never
    runs inside itself: what an application or the owner asks for while an event is handled
    changes the connection at once, and only adds events to the queue.
    """

    def __init__(
        self, peer_id: str, instance: bytes, connection: c.Connection[Link], owner: DriverOwner
    ) -> None:
        self.peer_id, self.instance = peer_id, instance
        self.connection, self.session = connection, connection.session
        self.id, self.initiator = connection.parameters.id, connection.parameters.initiator
        self.loop = asyncio.get_running_loop()
        self.period = Period(False, 0, self.loop.time())
        # Each of these is checked when a new period begins.
        self.followers: dict[object, Waiters] = {}
        self.standby: Link | None = None
        self.is_unwatched = False
        self.link_error = ""
        # The first write of a turn leaves at once, and later ones leave together as it ends.
        self.eager = True
        self._owner = owner
        self._timer = Timer(self._expire)
        self._end_of_turn: list[Callable[[], None]] | None = None
        self._owes_run = False

    @property
    def link(self) -> Link | None:
        return self.session.current_link

    @property
    def problem(self) -> str:
        """Why it has no link."""
        return "silence" if self.session.phase is Phase.SILENT else self.link_error or "replaced"

    # From above

    def wrote(self, stream: StreamState) -> bool:
        """Return whether its bytes wait only for the end of this turn."""
        self.connection.mux.wrote(stream)
        if not self.period.connected:
            self._owner.on_event(self, Activity.WROTE)
        link = None if self.eager else self.session.link
        if link and (unsent := stream.unsent) < min(link.room, stream.credit):
            # More may follow, and a whole chunk costs no more calls than a part.
            self.wake()
            return unsent < self.session.room
        self.eager = False
        self._transmit()
        if self.connection.events:
            self.wake()
        return False

    def sent_datagram(self, stream: StreamState) -> None:
        self.connection.sent_datagram(stream)
        if not self.period.connected:
            self._owner.on_event(self, Activity.WROTE)
        if self.eager:
            self.eager = False
            self._transmit()
        self.wake()

    def changed(self, stream: StreamState) -> None:
        self.connection.changed(stream, self.loop.time())
        self.wake()

    def notify(self, notice: Notice) -> None:
        self.connection.notify(notice)
        self.wake()

    def check_access(self) -> None:
        self.connection.revoke(revoked := self._owner.revoked(self), self.loop.time())
        self.wake()
        for stream in revoked:  # Its application must find it lost as soon as this returns.
            self._owner.on_event(self, stream)

    def probe(self) -> None:
        self.connection.probe(self.loop.time())
        self.wake()

    def give_up(self, loss: Loss) -> None:
        self.connection.give_up(loss, self.loop.time())
        self.wake()

    def wake(self, before: Callable[[], None] | None = None) -> None:
        """Run at the end of this turn of the event loop, after calling `before`."""
        self._owes_run = True
        if self._end_of_turn is None:
            self._end_of_turn = []
            self.loop.call_soon(self._end_turn)
        if before:
            self._end_of_turn.append(before)

    # From the network

    def dialled(self, link: Link) -> None:
        connection, now = self.connection, self.loop.time()
        revoked, split = self._owner.revoked(self), bool(link.outer or link.proxy)
        greeting = connection.dialled(link, link.round_trip, revoked, now, split=split)
        link.send([greeting, *connection.transmit(now, link.room)])
        self.run()
        link.attach(self)

    def accepted(self, link: Link, greeting: Start | Resume) -> None:
        revoked = self._owner.revoked(self)
        self.connection.accepted(link, greeting, link.round_trip, revoked, self.loop.time())
        self.run()
        link.attach(self)

    def on_frames(self, link: Link, frames: list[Any]) -> None:
        connection, self.eager = self.connection, True
        if connection.flows:
            connection.flows.clock = self._owner.clock()
        connection.received(link, frames, self.loop.time())
        if self.standby and self.is_unwatched:
            self._owner.on_event(self, Activity.TRAFFIC)
        self._handle_events()
        overhead, connection.mux.overhead = connection.mux.overhead, 0
        if overhead > FREE_OVERHEAD:
            link.charge(overhead)
        if self.period.connected and not self.session.loss:
            # The application may answer first, and our frames then leave with its answer.
            self.wake()
        else:
            self.run()

    def on_room(self, link: Link) -> None:
        self._transmit()
        if self.connection.events:
            self.wake()

    def on_broken(self, link: Link, error: Exception) -> None:
        self.link_error = describe(error)
        self.connection.broke(link, error, self.loop.time())
        self.run()

    # The loop

    def run(self) -> None:
        while True:
            if self.connection.events:
                self._handle_events()
            self._transmit()
            if not self.connection.events:
                return

    def _handle_events(self) -> None:
        connection = self.connection
        while connection.events:
            event = connection.events.popleft()
            if isinstance(event, Dropped):
                event.link.drop()
            elif isinstance(event, Resumed):
                self._begin_period(connected=False)
                self._begin_period(connected=True)
                self.link_error = ""
            elif isinstance(event, Phase):
                self._begin_period(connected=event in LINKED)
            is_awaited = event is connection.awaited
            try:
                self._owner.on_event(self, event)
            except Exception as error:  # The session's other streams must go on.
                context = {"message": "Unhandled exception in a session", "exception": error}
                self.loop.call_exception_handler(context)
            if is_awaited:
                connection.proceed(self.loop.time())

    def _transmit(self) -> None:
        connection, session, self._owes_run = self.connection, self.session, False
        if flows := connection.flows:
            flows.clock = self._owner.clock()
        while link := session.links.sending:
            if not (frames := connection.transmit(self.loop.time(), link.room)):
                break
            link.send(frames)
            if self.is_unwatched:
                self._owner.on_event(self, Activity.TRAFFIC)
            has_more = session.buffer.unsent or connection.mux.has_output
            if not (has_more or (flows and flows.has_output)):
                break
        if session.phase is not Phase.CLOSED:
            self._timer.set(connection.deadline)
            return
        self._timer.cancel()
        if link:
            link.finish()

    def _end_turn(self) -> None:
        work, self._end_of_turn = self._end_of_turn, None
        for before in work or ():
            before()
        if work or self._owes_run or self.connection.events:
            self.run()
        self.eager = True

    def _expire(self) -> None:
        self.connection.expire(self.loop.time())
        self.run()

    def _begin_period(self, *, connected: bool) -> None:
        last = self.period
        if connected == last.connected or self.session.phase is Phase.CLOSED:
            return
        last.next = self.period = Period(connected, self.session.handshakes, self.loop.time())
        self._owner.on_event(self, LinkUp(last) if connected else LinkDown())
        for waiters in self.followers.values():
            waiters.check()
