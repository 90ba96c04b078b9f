"""Two sessions, with the clock and the wire between them.

    pair = Pair.connected()
    pair.client.write(b"hello")
    pair.link.cut()
    pair.run_until(lambda: pair.server.got == b"hello")

Each `End` stands in for the application, the driver and admission. What must always hold is
checked after every input, so each test checks that too.
"""

import heapq
import itertools
import random
from math import inf

from mobistream.protocol import frames as f
from mobistream.protocol.codec import ProtocolError, VersionMismatch
from mobistream.protocol.lifecycle import State
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.rates import Backoff
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Session
from mobistream.protocol.windows import Budget
from tests.protocol.wires import Link

STREAM_ID = b"\x55" * f.TOKEN_SIZE
BUDGET = 1 << 30
MAX_STEPS = 200_000


def payload(size, seed=0):
    return random.Random(seed).randbytes(size)


class End:
    def __init__(self, pair, name):
        self.pair, self.name = pair, name
        self.session = None
        self.instance = name.encode().ljust(f.TOKEN_SIZE)
        self.budget = Budget(BUDGET)
        # For tests to set
        self.hello = f.STREAM.hello
        self.patience, self.heartbeat = 3600.0, None
        self.reading = self.diallable = True
        self.refusal = None  # its answer to every greeting
        self.cut_at, self.cut_noticed_by = inf, None  # once `carried` gets this far
        # For tests to look at
        self.written, self.got = bytearray(), bytearray()
        self.sent = []  # frames
        self.carried = 0  # bytes of ours that the wire has delivered, on all links
        self.states = [State.OPENING]
        self._dialling, self._backoff = False, Backoff()

    def __repr__(self):
        return f"<{self.name} {self.session and self.state.name}>"

    @property
    def other(self):
        return self.pair.server if self is self.pair.client else self.pair.client

    @property
    def state(self):
        return self.session.state

    @property
    def loss(self):
        return self.session.loss

    @property
    def link(self):
        return self.session.links.current

    @property
    def at_eof(self):
        return self.session.inbox.at_eof

    def frames(self, kind):
        return [frame for frame in self.sent if isinstance(frame, kind)]

    def count(self, kind):
        return len(self.frames(kind))

    # As the application

    def write(self, data):
        self.written += data
        self._do(Session.write, data)

    def write_eof(self):
        self._do(Session.write_eof)

    def flush(self):
        self._do(Session.flush)

    def close(self):
        self._do(Session.close)

    def abort(self, detail=""):
        self._do(Session.abort, Reason.ABORTED, detail)

    def probe(self):
        self._do(Session.probe)

    def read(self):
        """Take one piece, even if not `reading`."""
        self._take()
        self.pump()

    def resume_reading(self):
        self.reading = True
        self.pump()

    def inject(self, *frames):
        """Send frames, behind the session's back."""
        self.link.out_of(self).send(frames)

    # As the driver

    def start(self, wrap, open_by=inf):
        pair, initiator = self.pair, self is self.pair.client
        terms = Parameters(
            STREAM_ID, "test", initiator, wrap, self.instance, self.patience, self.heartbeat
        )
        self.session = Session.create(
            terms,
            window=pair.window,
            max_window=pair.max_window,
            budget=self.budget,
            open_by=open_by,
        )

    def dial(self):
        """Make a link at once, wanted or not."""
        link = Link(self, self.other)
        self.pair.links.append(link)
        link.out_of(self).send(self.session.dialled(link, self.pair.now, 2 * self.pair.delay))
        self.pump()
        return link

    def pump(self):
        session, now = self.session, self.pair.now
        if session is None:
            return
        while self.reading and self._take():
            pass
        if link := self.link:
            wire = link.out_of(self)
            while (frames := session.transmit(now, wire.room)) and self in link.open_at:
                wire.send(frames)
        while session.links.dropped:
            session.links.dropped.pop().close(self)
        if link and self.state is State.CLOSED:
            link.close(self)
        if not session.wants_link:
            self._backoff = Backoff()
        elif not self._dialling:
            self._dialling = True
            # TCP and TLS take a round trip each.
            self.pair.at(max(now, self._backoff.due) + 4 * self.pair.delay, self._dial_ends)
        if self.state is not self.states[-1]:
            self.states.append(self.state)
        self._check()

    def on_bytes(self, link, parser, data):
        if self not in link.open_at:
            return
        try:
            frames = parser.feed(data)
        except ProtocolError as error:
            self._on_garbage(link, error)
            return
        if self is link.listener and not link.greeted:
            taken = frames and self._on_greeting(link, frames.pop(0))
            if not taken or not frames:
                return
        self._do(Session.received, link, frames, self.pair.now)

    def on_broken(self, link):
        link.close(self)
        if self.session:
            self._do(Session.broke, link, self.pair.now)

    def _on_garbage(self, link, error):
        if self is link.dialler or link.greeted:
            reason = Reason.VERSION if type(error) is VersionMismatch else Reason.PROTOCOL_ERROR
            self._do(Session.give_up, reason, str(error))
        else:
            link.out_of(self).send([])  # our hello, so that the dialler can tell why
        link.close(self)

    def _on_greeting(self, link, greeting):
        link.greeted = True
        unknown = self.state is State.CLOSED if self.session else isinstance(greeting, f.Resume)
        if refusal := self.refusal or (unknown and Reason.UNKNOWN_STREAM):
            link.out_of(self).send([f.Refuse(refusal)])
            link.close(self)
            return False
        if self.session is None:
            self.start(greeting.wrap)
        self._do(Session.accepted, link, greeting, self.pair.now, 2 * self.pair.delay)
        return True

    def _dial_ends(self):
        self._dialling = False
        if self.session and self.session.wants_link:
            self._backoff.schedule(self.pair.now, urgent=True, jitter=self.pair.dice.random())
            if self.other.diallable:
                self.dial()
        self.pump()

    def _do(self, method, *arguments):
        method(self.session, *arguments)
        self.pump()

    def _take(self):
        data = self.session.read(self.pair.now)
        if self.pair.honest:
            assert data == self.other.written[len(self.got) : len(self.got) + len(data)]
        self.got += data
        return data

    def _check(self):
        session, peer = self.session, self.other.session
        inbox, outbox = session.inbox, session.outbox
        assert inbox.received - inbox.ended - inbox.consumed <= inbox.window.size
        assert outbox.furthest - outbox.freed <= outbox.window.size + 1 < session.terms.wrap
        if self.pair.honest and peer:
            assert outbox.delivered <= peer.inbox.received
            if inbox.ended:
                assert peer.outbox.ended and inbox.received == len(self.other.written) + 1


class Pair:
    def __init__(self, *, wrap=11, window=8, max_window=None, delay=0.01, rate=inf, room=1000):
        self.wrap, self.window, self.max_window = wrap, window, max_window or window
        self.delay, self.rate, self.room = delay, rate, room  # one way; bytes a second; a frame
        self.honest = True  # False once a test forges frames
        self.now = 1000.0
        self.dice = random.Random(0)
        self.links = []
        self.transcript = []  # every frame, with its sender
        self.client, self.server = self.ends = End(self, "client"), End(self, "server")
        self._events, self._order = [], itertools.count()

    @classmethod
    def connected(cls, **options):
        return cls(**options).connect()

    @property
    def link(self):
        """The link that both ends are on."""
        assert self.client.link and self.client.link is self.server.link
        return self.client.link

    def open(self, timeout=inf):
        self.client.start(self.wrap, self.now + timeout)
        self.client.pump()

    def connect(self):
        self.open()
        self.reconnect()
        self.run(2 * self.delay)
        for end in self.ends:
            end.sent.clear()
        return self

    def outage(self):
        self.client.diallable = self.server.diallable = False
        self.link.cut()

    def heal(self):
        self.client.diallable = self.server.diallable = True

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def run(self, seconds):
        self._run(lambda: False, self.now + seconds)

    def run_until(self, condition, within=60.0):
        assert self._run(condition, self.now + within), f"still waiting: {self.ends}"

    def reconnect(self, within=60.0):
        client, server = self.ends
        self.run_until(
            lambda: client.session.connected and client.link.greeted and client.link is server.link,
            within,
        )

    def deliver(self, within=60.0):
        """Run until each end has read all that the other wrote."""
        self.run_until(lambda: all(len(e.got) == len(e.other.written) for e in self.ends), within)

    def finish(self, within=60.0):
        self.run_until(
            lambda: all(end.session and end.state is State.CLOSED for end in self.ends), within
        )

    def assert_complete(self):
        for end in self.ends:
            assert (end.state, end.loss) == (State.CLOSED, None)
            assert end.got == end.other.written and end.at_eof
            assert end.session.outbox.delivered == len(end.written)
            assert end.budget.left == BUDGET

    def _run(self, condition, until):
        for _ in range(MAX_STEPS):
            if condition():
                return True
            if not self._step(until):
                self.now = until
                return False
        raise AssertionError(f"spinning: {self.ends}")

    def _step(self, until):
        due, end = until, None
        for candidate in self.ends:
            if candidate.session and (deadline := candidate.session.deadline) <= due:
                due, end = deadline, candidate
        if self._events and self._events[0][0] <= due:
            self.now, _, action = heapq.heappop(self._events)
            action()
        elif end:
            self.now = max(self.now, due)
            end.session.expire(self.now)
            end.pump()
        else:
            return False
        return True
