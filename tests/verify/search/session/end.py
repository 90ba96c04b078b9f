"""One end: a real session, with stand-ins for what is above it, its driver and its clock."""

from itertools import groupby
from math import inf
from operator import attrgetter

from mobistream.protocol import frames as f
from mobistream.protocol import session as session_module
from mobistream.protocol.checkpoints import largest_window
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Dropped, Lifecycle, Phase, Session
from mobistream.protocol.windows import Budget, Share, Window
from tests.protocol.pair import taken
from tests.verify.search.moves import BUDGET, NOW, PLENTY, Runner, payload, require
from tests.verify.search.session.checks import App, Facts
from tests.verify.search.session.links import (
    CURRENT,
    DIALLED,
    DROPPED,
    NEW,
    REFUSED,
    decode,
    encode,
)

PATIENCE = 3600
TIMERS = {
    "request": (attrgetter("_checkpoints"), "request_at"),
    "trim": (lambda session: session, "_trim_at"),
    "answer": (attrgetter("links"), "answer_by"),
    "ping": (attrgetter("_liveness"), "_ping_at"),
    "silence": (attrgetter("_liveness"), "_silent_at"),
    "pong": (attrgetter("_liveness"), "_pong_at"),
}


class WatchedSession(Session):
    def _end(self, loss, state):
        # In a session that is closing already, this would leave no other mark.
        require(loss.reason is not Reason.PROTOCOL_ERROR, f"protocol error: {loss.detail}")
        super()._end(loss, state)


class SessionRunner(Runner):
    def __init__(self, side, scenario):
        session_module.EARLY_DATA = scenario.early
        self._side, self._scenario = side, scenario
        ceiling = min(scenario.max_window or scenario.window, largest_window(scenario.wrap))
        self._window = Window.create(scenario.window, ceiling, Share(Budget(BUDGET)), NOW)
        parameters = Parameters(bytes(f.TOKEN_SIZE), side == 0, scenario.wrap, PATIENCE)
        self._session = WatchedSession(parameters, self._window)
        super().__init__(self._session, App(exists=side == 0))

    # From above

    def write(self, count, lazily):
        app = self._app
        self._session.write([payload(2 * self._side, app.written, count)], lazily=lazily)
        written = app.written + count
        self._app = app._replace(written=written, needed=app.needed if lazily else written)

    def flush(self):
        self._session.flush()

    def drain(self):
        self._session.close(Loss(Reason.SHUTDOWN, by_peer=False), drain=True)
        self._app = self._app._replace(drained=True)

    def close(self):
        self._session.close(Loss(Reason.ABORTED, by_peer=False))
        self._app = self._app._replace(quit=True)

    # From the network

    def dial(self):
        self._sent[NEW].append(self._session.dialled(NEW, NOW, 0.0))

    def accept(self, encoded):
        session, greeting = self._session, decode(encoded)
        unknown = not self._app.exists and isinstance(greeting, f.Resume)
        if unknown or session.state is Lifecycle.CLOSED:
            loss = session.loss
            reason = loss.reason if loss and not loss.by_peer else Reason.UNKNOWN_STREAM
            self._sent[NEW].append(f.Close(reason))
            self._fate_of_new = REFUSED
        else:
            self._app = self._app._replace(exists=True)
            session.accepted(NEW, greeting, NOW, 0.0)

    def receive(self, role, *encoded):
        frames = []
        for kind, run in groupby(map(decode, encoded), type):
            run = list(run)
            frames += [b"".join(run)] if kind is bytes else run
        self._session.received(role, frames, NOW)

    def lose(self, role):
        self._session.broke(role, NOW)

    def probe(self):
        self._session.probe(NOW)

    def send(self):
        """A congested link has room for one byte."""
        self._transmit(room=1)

    # From the clock

    def expire(self, timer):
        reach, field = TIMERS[timer]
        part = reach(self._session)
        deadline = getattr(part, field)
        setattr(part, field, NOW)
        if self._session.deadline <= NOW:
            self._session.expire(NOW)
        else:  # the driver would not be woken
            setattr(part, field, deadline)

    def despair(self):
        self._session.expire(NOW + PATIENCE)
        self._app = self._app._replace(quit=True)

    def renumber(self, counters):
        self._session.links.numbered, self._session.links.highest_taken = counters

    # The driver

    def _run(self, action):
        self._sent, self._fate_of_new = {CURRENT: [], DIALLED: [], NEW: []}, DROPPED
        getattr(self, action[0])(*action[1:])
        if action[0] == "renumber":
            return ()
        while self._transmit(0 if self._scenario.congested else PLENTY):
            pass
        roles = {NEW: self._fate_of_new}
        for event in taken(self._session.events):
            if isinstance(event, Dropped):
                roles[event.link] = DROPPED
            elif isinstance(event, bytes):
                self._take(event)
        roles |= self._rename_links()
        self._forget_history()
        return tuple((old, (roles.get(old, old), encode(sent))) for old, sent in self._sent.items())

    def _transmit(self, room):
        if frames := self._session.transmit(NOW, room):
            self._sent[self._session.link] += frames
        return frames

    def _take(self, data):
        expected = payload(2 * (1 - self._side), self._app.got, len(data))
        require(data == expected, f"got {data!r} where {expected!r} was written")
        self._app = self._app._replace(got=self._app.got + len(data))

    def _rename_links(self):
        """Links are named by their roles, so that states recur. Give each one's next role."""
        links = self._session.links
        if self._session.state is Lifecycle.CLOSED:
            current, links.current, links.sending = links.current, None, None
            return {current: DROPPED}
        roles = {links.current: CURRENT, links.dialled: DIALLED, None: None}
        links.current, links.dialled = roles[links.current], roles[links.dialled]
        links.sending = roles[links.sending]
        return roles

    def _forget_history(self):
        """These would only tell equal states apart."""
        session = self._session
        session.handshakes = min(session.handshakes, 1)
        session._notices._received._full_at = session._notices._sent._full_at = -inf
        if not self._scenario.times_links:
            liveness = session._liveness
            liveness._ping_at = liveness._silent_at = liveness._pong_at = inf
            liveness._flowing = False
        if self._window.floor == self._window.ceiling:
            self._window._position = self._window._lap_position = 0

    def _facts(self):
        session, checkpoints = self._session, self._session._checkpoints
        unfreed = checkpoints.buffer.furthest - checkpoints.buffer.freed
        if session.state < Lifecycle.CLOSING:
            require(unfreed <= self._window.size, "it sent beyond its window")
        require(unfreed < checkpoints.wrap, "its window outgrew wrap")
        return Facts(
            session.state,
            session.loss,
            session.wants_link and self._app.exists,
            session.phase in (Phase.CONNECTED, Phase.PROBING),
            bool(session.handshakes),
            session.is_settled,
            checkpoints.acked,
            checkpoints.received,
            self._window.share.held,
            (session.links.numbered, session.links.highest_taken),
            [name for name, (reach, at) in TIMERS.items() if getattr(reach(session), at) < inf],
        )
