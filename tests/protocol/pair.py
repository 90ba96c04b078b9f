"""Two sessions, with the clock and the wire between them.

    pair = Pair.connected()
    pair.client.write(b"hello")
    pair.link.cut()
    pair.run_until(lambda: pair.server.got == b"hello")

Each `End` stands in for the driver and whatever is above it. What must always hold is checked after
every input, so each test checks that too.
"""

import heapq
import itertools
import random
from math import inf

from mobistream.protocol import frames as f
from mobistream.protocol.checkpoints import largest_window
from mobistream.protocol.codec import Chunk, ProtocolError
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.rates import Backoff
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Dropped, Lifecycle, Phase, Session
from mobistream.protocol.windows import Budget, Share, Window
from tests.protocol.wires import Link

SESSION_ID = b"\x55" * f.TOKEN_SIZE
BUDGET = 1 << 30
MAX_STEPS = 200_000
SHUTDOWN = Loss(Reason.SHUTDOWN, by_peer=False)


def payload(size, seed=0):
    return random.Random(seed).randbytes(size)


def taken(events):
    while events:
        yield events.popleft()


class WatchedSession(Session):
    """It remembers what it was given, and shows the data that it gives."""

    def __init__(self, parameters, window, written, on_data):
        super().__init__(parameters, window)
        self.written, self._on_data = written, on_data
        self.needed = 0  # the end of the last write that was not lazy

    def write(self, chunks, *, lazily=False):
        assert all(chunks), "a session takes no empty chunk"
        self.written += b"".join(chunks)
        self.needed = self.needed if lazily else len(self.written)
        super().write(chunks, lazily=lazily)

    def _on_frame(self, frame, now):
        before = len(self.events)
        super()._on_frame(frame, now)
        if isinstance(frame, bytes) and len(self.events) > before:
            self._on_data(self.events[-1])


class End:
    def __init__(self, pair, name):
        self.pair, self.name = pair, name
        self.session = self.window = None
        self.budget = Budget(BUDGET)
        self.share = Share(self.budget)
        # For tests to set
        self.hello = f.SESSION.hello
        self.patience, self.heartbeat = 3600.0, None
        self.diallable = True
        self.refusal = None  # its answer to every greeting
        self.cut_at, self.cut_noticed_by = inf, None  # once `carried` gets this far
        # For tests to look at
        self.written, self.got = bytearray(), bytearray()
        self.sent = []  # frames
        self.events = []  # other than data
        self.carried = 0  # bytes of ours that the wire has delivered, on all links
        self._dialling, self._backoff = False, Backoff()

    def __repr__(self):
        return f"<{self.name} {self.session and (self.state.name, self.phase.name)}>"

    @property
    def other(self):
        return self.pair.server if self is self.pair.client else self.pair.client

    @property
    def state(self):
        return self.session.state

    @property
    def phase(self):
        return self.session.phase

    @property
    def loss(self):
        return self.session.loss

    @property
    def link(self):
        """The one that has had its handshake."""
        return self.session.link if self.session and self.phase is not Phase.RESUMING else None

    @property
    def data_sent(self):
        return [bytes(frame) for frame in self.frames(Chunk)]

    def frames(self, kind):
        return [frame for frame in self.sent if isinstance(frame, kind)]

    def count(self, kind):
        return len(self.frames(kind))

    # From above

    def write(self, data, *, lazily=False):
        self.session.write([data], lazily=lazily)
        self.pump()

    def flush(self):
        self._do(Session.flush)

    def drain(self):
        self.close(drain=True)

    def close(self, loss=SHUTDOWN, **options):
        self.session.close(loss, **options)
        self.pump()

    def give_up(self, loss=SHUTDOWN):
        self._do(Session.give_up, loss)

    def probe(self):
        self._do(Session.probe, self.pair.now)

    def inject(self, *frames):
        """Send frames, behind the session's back."""
        self.link.out_of(self).send(frames)

    # As the driver

    def start(self, wrap):
        pair, initiator = self.pair, self is self.pair.client
        parameters = Parameters(SESSION_ID, initiator, wrap, self.patience, self.heartbeat)
        ceiling = min(pair.max_window, largest_window(wrap))
        self.window = Window.create(pair.window, ceiling, self.share, pair.now)
        self.session = WatchedSession(parameters, self.window, self.written, self.on_data)

    def dial(self):
        """Make a link at once, wanted or not."""
        link = Link(self, self.other)
        self.pair.links.append(link)
        link.out_of(self).send([self.session.dialled(link, self.pair.now, 2 * self.pair.delay)])
        self.pump()
        return link

    @property
    def deadline(self):
        return self.session.deadline if self.session else inf

    def expire(self):
        self._do(Session.expire, self.pair.now)

    def pump(self):
        session = self.session
        if session is None:
            return
        self.take_events()
        if (link := session.link) and self in link.open_at:
            wire = link.out_of(self)
            while frames := self.pull(wire.room):
                wire.send(frames)
            if self.state is Lifecycle.CLOSED:
                link.close(self)
        if not session.wants_link:
            self._backoff = Backoff()
        elif not self._dialling:
            self._dialling = True
            # TCP and TLS take a round trip each.
            self.pair.at(
                max(self.pair.now, self._backoff.due) + 4 * self.pair.delay, self._dial_ends
            )
        if self.pair.honest and session.is_settled and self.other.session and not self.other.loss:
            assert len(self.other.got) >= session.needed

    def pull(self, room):
        return self.session.transmit(self.pair.now, room)

    def take_events(self):
        for event in taken(self.session.events):
            if not isinstance(event, bytes):
                self.on_event(event)

    def on_event(self, event):
        self.events.append(event)
        if isinstance(event, Dropped):
            event.link.close(self)

    def on_data(self, data):
        if self.pair.honest:
            assert data == self.other.written[len(self.got) : len(self.got) + len(data)]
        self.got += data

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
            self.give_up(Loss.of_error(error))
        else:
            link.out_of(self).send([])  # our hello, so that the dialler can tell why
        link.close(self)

    def _on_greeting(self, link, greeting):
        link.greeted = True
        if refusal := self.refusal or self._why_unknown(greeting):
            link.out_of(self).send([f.Close(refusal)])
            link.close(self)
            return False
        if self.session is None:
            self.start(greeting.wrap)
        self._do(Session.accepted, link, greeting, self.pair.now, 2 * self.pair.delay)
        return True

    def _why_unknown(self, greeting):
        if self.session is None:
            return isinstance(greeting, f.Resume) and Reason.UNKNOWN_STREAM
        if self.state is Lifecycle.CLOSED:
            return Reason.UNKNOWN_STREAM if self.loss.by_peer else self.loss.reason
        return None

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


class Pair:
    End = End

    def __init__(self, *, wrap=11, window=8, max_window=None, delay=0.01, rate=inf, room=1000):
        self.wrap, self.window, self.max_window = wrap, window, max_window or window
        self.delay, self.rate, self.room = delay, rate, room  # one way; bytes a second; a frame
        self.honest = True  # False once a test forges frames
        self.now = 1000.0
        self.dice = random.Random(0)
        self.links = []
        self.transcript = []  # every frame, with its sender
        self.client, self.server = self.ends = self.End(self, "client"), self.End(self, "server")
        self._events, self._order = [], itertools.count()

    @classmethod
    def connected(cls, **options):
        return cls(**options).connect()

    @property
    def link(self):
        """The link that both ends are on."""
        assert self.client.link and self.client.link is self.server.link
        return self.client.link

    def start(self):
        self.client.start(self.wrap)
        self.client.pump()

    def connect(self):
        self.start()
        self.reconnect()
        self.run(2 * self.delay)
        for end in self.ends:
            end.sent.clear()
            end.events.clear()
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
            lambda: client.phase is Phase.CONNECTED and client.link is server.link, within
        )

    def deliver(self, within=60.0):
        """Run until each end has got all that the other wrote."""
        self.run_until(lambda: all(len(e.got) == len(e.other.written) for e in self.ends), within)

    def settle(self, within=60.0):
        """Run until each end knows that too."""
        self.deliver(within)
        self.run_until(lambda: all(end.session.is_settled for end in self.ends), within)

    def finish(self, within=60.0):
        """Run until both ends are closed, by when they must have repaid their budgets."""
        self.run_until(
            lambda: all(end.session and end.state is Lifecycle.CLOSED for end in self.ends), within
        )
        assert [end.budget.left for end in self.ends] == [BUDGET, BUDGET]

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
            if (deadline := candidate.deadline) <= due:
                due, end = deadline, candidate
        if self._events and self._events[0][0] <= due:
            self.now, _, action = heapq.heappop(self._events)
            action()
        elif end:
            self.now = max(self.now, due)
            end.expire()
        else:
            return False
        return True


def cuts(prepare, side):
    """Pairs that are to be cut at each offset in turn, until the cut falls beyond the end."""
    for offset in itertools.count(1):
        pair = prepare()
        end = getattr(pair, side)
        end.cut_at = cut_at = end.carried + offset
        yield pair, end
        if end.carried < cut_at:
            assert offset > 50
            return
