"""One end: a real session, with stand-ins for its application, driver and admission.

An end meets the same input in the same state again and again, whatever its peer is doing. So each
state is kept once, as an `End`, and the session runs once for each input to it.

The clock stands still. A timer fires by having its deadline moved to now, so in any order.
"""

from functools import cache
from itertools import groupby
from math import inf
from typing import NamedTuple

from mobistream.protocol import frames as f
from mobistream.protocol.lifecycle import State
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Session
from mobistream.protocol.windows import Budget
from tests.verify.search.checks import BUDGET, App, Facts, Violation, payload, require
from tests.verify.search.links import CURRENT, DIALLED, DROPPED, NEW, REFUSED, decode, encode
from tests.verify.search.snapshot import Snapshots

NOW = 0.0
PLENTY = 1000
TIMERS = {
    "request": ("checkpoints", "request_at"),
    "answer": ("links", "answer_by"),
    "ping": ("liveness", "_ping_at"),
    "silence": ("liveness", "_silent_at"),
    "assure": ("liveness", "_assure_at"),
}


class End:
    __slots__ = ("app", "counters", "facts", "saved", "timers")

    def __init__(self, saved, app, session):
        self.saved, self.app, self.facts = saved, app, Facts.of(session, app)
        self.counters = session.links.numbered, session.links.highest_taken
        self.timers = [
            timer
            for timer, (part, field) in TIMERS.items()
            if getattr(getattr(session, part), field) < inf
        ]


class Step(NamedTuple):
    end: End
    effects: tuple = ()  # for `links.carry`
    error: str = ""


class WatchedSession(Session):
    def abort(self, reason, detail=""):
        # Once the outcome is fixed, this would leave no other mark.
        require(reason is not Reason.PROTOCOL_ERROR, f"protocol error: {detail}")
        super().abort(reason, detail)


class Runner:
    """Runs one side's session. Its public methods are the inputs that `step` takes by name."""

    def __init__(self, side, scenario):
        self._side, self._scenario, self._ends = side, scenario, {}
        instance = bytes([side]) * f.TOKEN_SIZE
        self._session = WatchedSession.create(
            Parameters(
                bytes(f.TOKEN_SIZE), "test", side == 0, scenario.wrap, instance, patience=3600
            ),
            window=scenario.window,
            max_window=scenario.wrap,
            budget=Budget(BUDGET),
            open_by=30 if side == 0 else inf,
        )
        self._snapshots, self._app = Snapshots(self._session), App(exists=side == 0)
        self.first = self._end()
        self.step = cache(self._step)

    # The application

    def write(self, count):
        start = self._app.written
        self._session.write(payload(self._side, start, count))
        self._app = self._app._replace(written=start + count)

    def read(self):
        data, start = self._session.read(NOW), self._app.got
        expected = payload(1 - self._side, start, len(data))
        require(data == expected, f"read {data!r} where {expected!r} was written")
        self._app = self._app._replace(got=start + len(data))
        return data

    def flush(self):
        self._session.flush()

    def write_eof(self):
        self._session.write_eof()
        self._app = self._app._replace(ended=True)

    def close(self):
        self._session.close()
        self._app = self._app._replace(ended=True, closed=True)

    def abort(self):
        self._session.abort(Reason.ABORTED)
        self._app = self._app._replace(quit=True)

    # The network

    def dial(self):
        self._sent[NEW] += self._session.dialled(NEW, NOW, 0.0)

    def accept(self, encoded):
        session, greeting = self._session, decode(encoded)
        unknown = not self._app.exists and isinstance(greeting, f.Resume)
        if unknown or session.state is State.CLOSED:
            loss = session.loss
            reason = loss.reason if loss and not loss.by_peer else Reason.UNKNOWN_STREAM
            self._sent[NEW].append(f.Refuse(reason))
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
        self._session.probe()

    def send(self):
        """A congested link has room for one byte."""
        self._transmit(room=1)

    # The clock

    def expire(self, timer):
        part, field = TIMERS[timer]
        part = getattr(self._session, part)
        deadline = getattr(part, field)
        setattr(part, field, NOW)
        if self._session.deadline <= NOW:
            self._session.expire(NOW)
        else:  # the driver would not be woken
            setattr(part, field, deadline)

    def despair(self):
        self._session.expire(self._session.give_up_at)
        self._app = self._app._replace(quit=True)

    def renumber(self, counters):
        self._session.links.numbered, self._session.links.highest_taken = counters

    # The driver

    def _step(self, end, action):
        self._snapshots.restore(end.saved)
        self._app, self._fate_of_new = end.app, DROPPED
        self._sent = {CURRENT: [], DIALLED: [], NEW: []}
        try:
            getattr(self, action[0])(*action[1:])
            effects = () if action[0] == "renumber" else self._pump()
            return Step(self._end(), effects)
        except Violation as violation:
            return Step(end, error=str(violation))
        except Exception as error:
            return Step(end, error=f"the session raised {error!r}")

    def _pump(self):
        session, links = self._session, self._session.links
        while self._scenario.reads[self._side] == "at once" and self.read():
            pass
        while self._transmit(0 if self._scenario.congested else PLENTY):
            pass
        if session.state is State.CLOSED:
            links.drop(links.current)
        # Links are named by their roles, and we don't count handshakes, so that states recur.
        roles = {NEW: self._fate_of_new} | dict.fromkeys(links.dropped, DROPPED)
        roles |= {links.current: CURRENT, links.dialled: DIALLED}
        links.current, links.dialled = links.current and CURRENT, links.dialled and DIALLED
        links.dropped.clear()
        session.handshakes = 0
        if not self._scenario.times_links:
            self._stop_watching()
        return tuple((old, (roles.get(old, old), encode(sent))) for old, sent in self._sent.items())

    def _stop_watching(self):
        """Timers that will never fire would only tell equal states apart."""
        liveness = self._session.liveness
        liveness._ping_at = liveness._silent_at = liveness._assure_at = inf
        liveness._flowing = False

    def _transmit(self, room):
        if frames := self._session.transmit(NOW, room):
            self._sent[self._session.links.current] += frames
        return frames

    def _end(self):
        key = self._snapshots.save(), self._app
        if (end := self._ends.get(key)) is None:
            end = self._ends[key] = End(*key, self._session)
        return end
