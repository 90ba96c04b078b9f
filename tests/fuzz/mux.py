"""What must hold for any bytes that reach a multiplexer, and real frames to start from."""

import enum
import itertools
from collections import Counter, defaultdict

from mobistream import Reason
from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import MAX_INT, ProtocolError
from mobistream.protocol.datagrams import Flow
from mobistream.protocol.mux import Mux
from mobistream.protocol.reasons import Loss
from mobistream.protocol.saved import FlowCounts
from mobistream.protocol.stream import FIRST_CREDIT, StreamState
from mobistream.protocol.windows import Budget, Share, Window

WINDOW, BUDGET, ROUND_TRIP = 4, 100, 0.5


class Deed(enum.IntEnum):
    """What our application does with a stream. Its id says which, so a fuzzer can choose."""

    ECHO = 0
    STALL = 1
    CONFIRM = 2
    CLOSE = 3
    ABORT = 4
    REFUSE = 5


def opening(deed, credit):
    return m.Open("ssh", credit, bytes([deed]) * 16)


def on(number, *frames):
    return [(number, frame) for frame in frames]


RESET = m.Reset(Reason.ABORTED, "größe", 0)
CONVERSATIONS = [  # we have opened streams 2 and 4
    on(1, opening(Deed.ECHO, 9), b"abc", m.Release(FIRST_CREDIT - 9), b"d", m.Eof(), m.Stop(0)),
    on(2, m.Accept(5), b"abcd", m.WindowUpdate(1, MAX_INT), *[m.WindowUpdate(2, 1)] * 9, b"e"),
    on(4, m.Refuse(Reason.NO_SERVICE), b"late") + on(6, m.Accept(0), b"abcd", RESET),
    on(1, opening(Deed.CONFIRM, 1), b"ab", m.Eof()) + on(5, opening(Deed.REFUSE, 0), b"x", RESET),
    on(1, m.OpenFlow("drive", 0, bytes(16), 500), m.Tally(1), m.Receipt(0, 0)),
    on(2, m.AcceptFlow(0, 500)),
    on(1, opening(Deed.CLOSE, 1), b"a", b"b") + on(3, opening(Deed.ABORT, 1), b"a", m.Stop(0)),
]


def encode(frames):
    return b"".join(
        m.HEADER.pack(len(frame), number) + frame
        if type(frame) is bytes
        else m.encode(number, frame)
        for number, frame in frames
    )


def parse(pieces):
    """The frames with each stream's runs of data joined, or else the error's text."""
    parser = m.MuxParser()
    try:
        frames = [frame for piece in pieces for frame in parser.feed(piece)]
    except ProtocolError as error:
        return str(error)
    joined = []
    for (number, kind), run in itertools.groupby(frames, lambda each: (each[0], type(each[1]))):
        run = list(run)
        joined += [(number, b"".join(data for _, data in run))] if kind is bytes else run
    return joined


def check_mux(data):
    """Give the multiplexer's complaint, if it has one."""
    size = 1 + sum(data) % 23
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    frames = parse([data])
    assert parse(pieces) == frames
    if not isinstance(frames, str):
        assert parse([encode(frames)]) == frames
    end, complaint = End(), None
    try:
        for step, piece in enumerate(pieces, 1):
            end.receive(piece, now=step / 2)
    except ProtocolError as error:
        complaint = str(error)
        assert complaint.isprintable() and len(complaint) < 400
    end.close()
    return complaint


class End:
    """A noninitiator's multiplexer, with an application that checks what it reads and sends."""

    def __init__(self):
        self._mux, self._share = Mux(initiator=False), Share(Budget(BUDGET))
        self._heard, self._said = m.MuxParser(), m.MuxParser()
        self._streams = []
        self._offered = defaultdict(bytes)  # data, by stream number
        self._credit = Counter()  # likewise
        self._unanswered = set()
        for deed in Deed.ECHO, Deed.STALL:
            stream = self._new_stream(opening(deed, 0).id, opener=True)
            stream.write(b"early")
            self._mux.open(stream)
        self._transmit()

    def receive(self, data, now):
        for number, frame in self._heard.feed(data):
            if type(frame) is bytes:
                self._offered[number] += frame
            elif isinstance(frame, m.Open | m.Accept | m.WindowUpdate):
                self._credit[number] += frame.credit
        self._mux.receive(data)
        while request := self._mux.next_request(now, ROUND_TRIP):
            self._unanswered.add(number := request.number)
            if request.open.id[0] % len(Deed) == Deed.REFUSE:
                self._mux.refuse(number, Loss(Reason.BUSY, by_peer=False), now)
            else:
                stream = self._new_stream(request.open.id, opener=False)
                if isinstance(request.open, m.OpenFlow):
                    stream.flow = Flow(FlowCounts(0.5))
                self._mux.accept(request, stream)
        news, self._mux.news = self._mux.news, {}
        for stream in news:
            self._act(stream, now)
        self._mux.expire(now, ROUND_TRIP)
        self._mux.acknowledge()
        self._transmit()

    def close(self):
        self._mux.close(Loss(Reason.SHUTDOWN, by_peer=False))
        assert all(stream.over for stream in self._streams)
        assert self._share.budget.left == BUDGET and not self._mux.has_output

    def _new_stream(self, id, *, opener):
        stream = StreamState(id, "ssh", opener, Window.create(WINDOW, 64, self._share, 0))
        stream.confirms = id[0] % len(Deed) == Deed.CONFIRM
        self._streams.append(stream)
        return stream

    def _act(self, stream, now):
        deed = stream.id[0] % len(Deed)
        assert stream.delivered <= stream.sent <= stream.written
        if stream.stopped_at is None and not stream.over:
            assert stream.received - stream.consumed <= max(stream.window.size, FIRST_CREDIT)
        while deed != Deed.STALL and (data := stream.read(now, ROUND_TRIP)):
            assert self._offered[stream.number][: stream.consumed].endswith(data)
            if not stream.ending:
                stream.write(data)
        if not stream.accepted and stream.loss and stream.loss.reason is Reason.NO_SERVICE:
            stream.rewind()
            self._mux.open(stream)
        elif stream.heard_eof or (deed == Deed.CLOSE and stream.received):
            stream.write_eof()
            stream.stop(stream.consumed)
        elif deed == Deed.ABORT and stream.received:
            stream.lose(Loss(Reason.ABORTED, by_peer=False))
        self._mux.changed(stream)

    def _transmit(self):
        while self._mux.has_output:
            for number, frame in self._said.feed(b"".join(self._mux.transmit(20))):
                if isinstance(frame, m.Open):
                    self._credit[number] = FIRST_CREDIT
                elif isinstance(frame, m.Accept | m.Refuse):
                    self._unanswered.remove(number)
                elif isinstance(frame, bytes | m.Release):
                    self._credit[number] -= len(frame) if type(frame) is bytes else frame.credit
                    assert self._credit[number] >= 0
        assert not self._unanswered
