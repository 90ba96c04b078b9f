"""Streams between two multiplexers: alone in a `MuxPair`, or over two sessions in a `FullPair`.

    pair = MuxPair()
    near, far = pair.stream()
    near.write(b"hello")
    pair.exchange()
    assert far.got == b"hello"

A `Stream` stands in for the application, and checks what must always hold whenever it has news.
"""

import itertools

from mobistream.protocol import mux_frames as m
from mobistream.protocol.connection import Connection, Returned
from mobistream.protocol.frames import MAX_WRAP, TOKEN_SIZE
from mobistream.protocol.mux import Mux, Requested
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.protocol.windows import Budget, Share, Window
from tests.protocol.pair import BUDGET, SHUTDOWN, End, Pair

PLENTY = 1 << 30
ROUND_TRIP = 0.1
_ids = itertools.count()


class Stream:
    def __init__(self, owner, id, service, *, opener):
        self.owner = owner
        window = Window.create(owner.stream_window, owner.max_stream_window, owner.share, owner.now)
        self.state = StreamState(id, service, opener, window)
        self.reading = owner.reading
        self.written, self.got = bytearray(), bytearray()
        owner.streams[id] = self

    @property
    def far(self):
        """Its other end, once that exists."""
        return self.owner.other.streams.get(self.state.id)

    @property
    def loss(self):
        return self.state.loss

    @property
    def at_eof(self):
        return self.state.heard_eof and not self.state.unread

    @property
    def is_flushed(self):
        return self.state.delivered == len(self.written)

    @property
    def is_finished(self):
        return self.state.over and not self.loss

    def write(self, data):
        self.written += data
        self.state.write(data)
        self.owner.mux.wrote(self.state)
        self.owner.pump()

    def write_eof(self):
        self.state.write_eof()
        self._changed()

    def stop(self, taken=None):
        self.state.stop(taken)
        self._changed()

    def close(self):
        self.state.write_eof()
        self.stop()

    def abort(self, detail=""):
        self.state.lose(Loss(Reason.ABORTED, False, detail))
        self._changed()

    def resume_reading(self):
        self.reading = True
        self.on_news()
        self.owner.pump()

    def on_news(self):
        owner, state, far = self.owner, self.state, self.far
        while self.reading and (data := state.read(owner.now, owner.round_trip)):
            assert not owner.honest or data == far.written[len(self.got) : state.consumed]
            self.got += data
            owner.mux.changed(state)
        if owner.honest and far:
            assert state.delivered <= far.state.received
            assert not state.heard_eof or (far.state.ending and state.received == len(far.written))

    def _changed(self):
        self.owner.mux.changed(self.state)
        self.owner.pump()


class WatchedMux(Mux):
    """It remembers each frame that it gave, with its stream's number."""

    def __init__(self, initiator, said):
        super().__init__(initiator)
        self.said, self.own_parser = said, m.MuxParser()

    def transmit(self, room):
        chunks = super().transmit(room)
        self.said += self.own_parser.feed(b"".join(chunks))
        return chunks


class Multiplexing:
    """What an end does with its `Mux`, whatever the pipe is."""

    def start_mux(self, initiator):
        self.streams = {}  # by id
        self.said = []
        self.mux = WatchedMux(initiator, self.said)
        # For tests to set
        self.stream_window = self.max_stream_window = FIRST_CREDIT
        self.refusals = {}  # by service
        self.reading, self.confirms = True, False  # of new streams

    def open(self, service="test"):
        stream = Stream(self, next(_ids).to_bytes(TOKEN_SIZE), service, opener=True)
        self.send_open(stream.state)
        self.pump()
        return stream

    def reopen(self, stream):
        stream.state.rewind()
        stream.owner, self.streams[stream.state.id] = self, stream
        self.send_open(stream.state)
        self.pump()

    def controls(self, kind=m.Control):
        return [frame for _, frame in self.said if isinstance(frame, kind)]

    @property
    def mux_deadline(self):
        return min(self.mux.open_at, self.mux.release_at)

    def answer(self, request):
        """Give the state of the stream that takes this `open`, or else the refusal."""
        if reason := self.refusals.get(request.service):
            return Loss(reason, by_peer=False)
        assert not self.honest or request.id not in self.streams, "it was opened twice"
        stream = Stream(self, request.id, request.service, opener=False)
        stream.state.confirms = self.confirms
        return stream.state


class MuxEnd(Multiplexing):
    round_trip = ROUND_TRIP

    def __init__(self, initiator):
        self.start_mux(initiator)
        self.now, self.honest = 1000.0, True
        self.other = None
        self.budget = Budget(BUDGET)
        self.share = Share(self.budget)

    def pump(self):
        """Nothing leaves until the test says so."""

    def send(self, room=PLENTY):
        """Give the frames that this took to the other end."""
        before = len(self.said)
        self.other.hear(b"".join(self.mux.transmit(room)))
        return self.said[before:]

    def hear(self, data):
        self.receive(data)
        news, self.mux.news = self.mux.news, {}
        for state in news:
            self.streams[state.id].on_news()

    def receive(self, data):
        self.mux.receive(data)
        while request := self.mux.next_request(self.now, self.round_trip):
            if isinstance(answer := self.answer(request.open), Loss):
                self.mux.refuse(request.number, answer, self.now)
            else:
                self.mux.accept(request, answer)

    def send_open(self, state):
        self.mux.open(state)

    def inject(self, *frames):
        """Send frames, each with its stream's number, behind the multiplexer's back."""
        self.other.honest = False
        self.other.hear(b"".join(encode(*each) for each in frames))


def encode(number, frame):
    if isinstance(frame, bytes):
        return m.HEADER.pack(len(frame), number) + frame
    return m.encode(number, frame)


class MuxPair:
    def __init__(self, *, window=FIRST_CREDIT, max_window=None):
        self.client, self.server = self.ends = MuxEnd(initiator=True), MuxEnd(initiator=False)
        self.client.other, self.server.other = self.server, self.client
        for end in self.ends:
            end.stream_window, end.max_stream_window = window, max_window or window

    def stream(self, opener=None):
        """Both ends of a stream that has been accepted."""
        near = (opener or self.client).open()
        self.exchange()
        for end in self.ends:
            end.said.clear()
        return near, near.far

    def exchange(self):
        """Pass frames until neither end has any."""
        while self.client.mux.has_output or self.server.mux.has_output:
            self.client.send()
            self.server.send()

    def cross(self):
        """What both ends have to say passes in mid-air."""
        for end, data in [(end, b"".join(end.mux.transmit(PLENTY))) for end in self.ends]:
            end.other.hear(data)

    def wait(self, seconds, *, exchange=True):
        until = self.client.now + seconds
        while (now := min(until, *(end.mux_deadline for end in self.ends))) < until:
            self._set_clock(now)
            if exchange:
                self.exchange()
        self._set_clock(until)

    def _set_clock(self, now):
        for end in self.ends:
            end.now = now
            end.mux.expire(now, ROUND_TRIP)


class LastingConnection(Connection):
    """It outlives an outage without streams, so that a test can open one afterwards."""

    _is_useless = False


class FullEnd(Multiplexing, End):
    """A `Connection` joins a multiplexer to its session."""

    def __init__(self, pair, name):
        super().__init__(pair, name)
        self.start_mux(initiator=name == "client")
        self.connection, self._early = None, []  # the latter are opened before it has started
        self.flushing = False  # is a `flush()` waiting?

    @property
    def now(self):
        return self.pair.now

    @property
    def honest(self):
        return self.pair.honest

    @property
    def round_trip(self):
        return self.session.round_trip.latest

    @property
    def deadline(self):
        return min(super().deadline, self.mux_deadline)

    def expire(self):
        self.mux.expire(self.now, self.round_trip)
        super().expire()

    def start(self, wrap):
        super().start(wrap)
        self.connection = LastingConnection(self.session._parameters, self.window, self.now)
        self.connection.session, self.connection.mux = self.session, self.mux
        while self._early:
            self.connection.open(self._early.pop(0), 0.0)

    def send_open(self, state):
        self.connection.open(state, 0.0) if self.connection else self._early.append(state)

    def drain(self):
        self.connection.close(SHUTDOWN, self.now)
        self.pump()

    def pull(self, link_room):
        self.connection.flushes = int(self.flushing)
        return self.connection.transmit(self.now, link_room)

    def take_events(self):
        connection = self.connection
        connection._advance(self.now)
        while connection.events:
            match event := connection.events.popleft():
                case Requested() if isinstance(answer := self.answer(event.open), Loss):
                    connection.refuse(event, answer, self.now)
                case Requested():
                    connection.accept(event, answer, 0.0)
                case Returned(state, loss):
                    state.lose(loss)  # until the test opens it again
                case StreamState():
                    self.streams[event.id].on_news()
                case _:
                    self.on_event(event)
            if event is connection.awaited:
                connection.proceed(self.now)


class FullPair(Pair):
    End = FullEnd

    def __init__(self, *, stream_window=FIRST_CREDIT, max_stream_window=None, **options):
        super().__init__(**{"wrap": MAX_WRAP, "window": 2 * stream_window, **options})
        for end in self.ends:
            end.stream_window = stream_window
            end.max_stream_window = max_stream_window or stream_window

    def stream(self, opener=None):
        """Both ends of a stream that has been accepted."""
        near = (opener or self.client).open()
        self.run_until(lambda: near.state.accepted)
        return near, near.far
