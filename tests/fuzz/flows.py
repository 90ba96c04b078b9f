"""What must hold for any frames that reach a connection with flows."""

from mobistream import Reason
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import MAX_INT
from mobistream.protocol.connection import Connection
from mobistream.protocol.datagrams import MAX_QUEUED, Flow
from mobistream.protocol.handshake import Parameters
from mobistream.protocol.mux import Requested
from mobistream.protocol.reasons import Loss
from mobistream.protocol.saved import FlowCounts
from mobistream.protocol.session import Phase
from mobistream.protocol.stream import StreamState
from mobistream.protocol.windows import Budget, Share, Window
from tests.fuzz.frames import TOKEN, parse
from tests.fuzz.session import check_parses

EXTENSIONS = f.PACING, f.DATAGRAMS
STATE = f.ResumeState(1, f.Checkpoint(0, 0, 0), 0, 60_000, None, EXTENSIONS)
OPEN = m.encode(1, m.OpenFlow("drive", 0, TOKEN, 500))
TIME = f.TimeReply(100, 5000)  # It answers the probe that follows the open.
CONVERSATIONS = [
    [OPEN, TIME, f.Datagram(1, 5100, b"go"), m.encode(1, m.Tally(2)), f.TimeRequest(7)],
    [OPEN, f.Datagram(1, MAX_INT, b""), TIME, m.encode(1, m.Receipt(1, 0))],
    [OPEN, TIME, f.Datagram(1, 0, b"old"), f.Datagram(3, 0, b"?"), m.encode(1, m.Eof())],
]


def check_flows(data):
    """Our end accepts each open as a flow, and echoes. Give how many datagrams it was given."""
    frames = parse(f.SESSION, [data])
    if isinstance(frames, str):
        return 0
    share, streams = Share(Budget(1 << 20)), []
    parameters = Parameters(TOKEN, False, f.MAX_WRAP, 60.0, extensions=EXTENSIONS)
    connection = Connection(parameters, Window.create(1 << 16, 1 << 16, share, 0), 0)
    connection.accepted("link", f.Start(TOKEN, f.MAX_WRAP, STATE), 0.1, {}, 0)
    for step, frame in enumerate([f.Seek(0), *frames], 1):
        now = step / 20
        if connection.flows:
            connection.flows.clock = now
        connection.received("link", [frame], now)
        while connection.events:
            if isinstance(event := connection.events.popleft(), Requested):
                window, flow = Window.create(4, 4, share, now), Flow(FlowCounts(0.5))
                streams.append(StreamState(TOKEN, "drive", False, window, flow))
                connection.accept(event, streams[-1], now)
            if event is connection.awaited:
                connection.proceed(now)
        if flows := connection.flows:
            flows.clock = now
        for stream in streams:
            while (echo := stream.flow.next_to_deliver(flows.peer, now)) is not None:
                stream.flow.send(echo, now)
                connection.sent_datagram(stream)
            assert max(stream.flow.incoming.size, stream.flow.outgoing.size) <= MAX_QUEUED
            check_parses([m.encode(1, stream.flow.receipt())])
        if now >= connection.deadline:
            connection.expire(now)
        while sent := connection.transmit(now, 1000):
            check_parses(sent)
        if connection.session.phase is Phase.CLOSED:
            break
    connection.give_up(Loss(Reason.SHUTDOWN, by_peer=False), now)
    received = sum(stream.flow.counts.received for stream in streams)
    assert received <= sum(isinstance(frame, f.Datagram) for frame in frames)
    return received
