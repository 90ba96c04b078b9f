"""What must hold for any bytes that reach a frame parser, and real frames to start from."""

import itertools

from mobistream import Reason
from mobistream.discovery import messages as m
from mobistream.ids import id_of
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate
from mobistream.protocol.codec import Parser, ProtocolError
from mobistream.protocol.parameters import Parameters
from mobistream.protocol.session import Session
from mobistream.protocol.windows import Budget

TOKEN, ID = bytes(16), id_of(bytes(32))
WRAP, WINDOW = 11, 4
SOURCE = Address("192.0.2.1", 7401)
WHERE = AddressUpdate(3, (SOURCE, Address("2001:db8::1", 1), Address("::ffff:127.0.0.1", 22)), 7401)
START = f.ResumeState(TOKEN, 1, f.Checkpoint(0, 0, 0), 0, None, 60_000, None)
OPEN = f.Open(TOKEN, "ssh", WRAP, START)
RESUME = f.Resume(
    TOKEN, "ssh", True, TOKEN, f.ResumeState(TOKEN, 2, f.Checkpoint(0, 0, 0), 2, None, 60_000, 1000)
)
CONVERSATIONS = [
    [OPEN, f.Credit(4), b"abc", f.Request(f.Checkpoint(1, 3, 0)), f.Ping(), WHERE],
    [OPEN, f.Credit(9), f.Reply(1), f.Reply(2), f.Reply(0), b"a", f.Eof(), f.Closed()],
    [OPEN, f.Credit(4), RESUME, f.Credit(6), f.Pong(), f.Stop(2), f.Eof()],
    [OPEN, b"a", f.Abort(Reason.ABORTED, "größe", 0)],
    [f.ResumeOk(START), f.Refuse(Reason.BUSY)],
]
MESSAGES = [
    f.Ping(),
    f.Pong(),
    m.Publish(TOKEN, 1, ("ssh", "http"), WHERE, 60_000),
    m.Published(),
    m.Withdraw(),
    m.Lookup(ID),
    m.Watch(ID),
    m.Unwatch(ID),
    m.Records(ID, (m.Record(TOKEN, 1, 3, ("ssh",), WHERE.addresses, True),)),
    m.Denied("no"),
    m.Relay(ID, TOKEN),
    m.Incoming(ID, TOKEN),
    m.Accept(TOKEN),
    m.Decline(TOKEN),
    m.Spliced(),
    b"data",
]


def parse(codec, pieces):
    """The frames with their data joined, or else the error's text."""
    parser = Parser(codec)
    try:
        frames = [frame for piece in pieces for frame in parser.feed(piece)]
    except ProtocolError as error:
        return str(error)
    runs = itertools.groupby(frames, lambda frame: type(frame) is bytes)
    return [frame for is_data, run in runs for frame in ([b"".join(run)] if is_data else run)]


def check_frames(codec, data):
    frames = parse(codec, [data])
    for size in (1, 2 + sum(data) % 61):
        pieces = (data[at : at + size] for at in range(0, len(data), size))
        assert parse(codec, pieces) == frames
    if isinstance(frames, str):
        assert frames.isprintable() and len(frames) < 400
        return
    assert parse(codec, [codec.encode([codec.hello, *frames])]) == frames
    for frame in frames:
        if isinstance(where := getattr(frame, "address_update", frame), AddressUpdate):
            taken = where.seen_from(SOURCE)
            assert len(taken) <= MAX_CANDIDATES
            assert all(address.ip and not address.is_loopback for address in taken)


def check_session(data):
    """Whatever parses goes to an accepting end, with each `open` or `resume` as a new link."""
    frames = parse(f.STREAM, [data])
    if isinstance(frames, str) or not frames or not isinstance(frames[0], f.Open):
        return
    terms, budget = Parameters(TOKEN, "ssh", False, frames[0].wrap, TOKEN, 60.0), Budget(WINDOW)
    session = Session.create(terms, window=WINDOW, max_window=2 * WINDOW, budget=budget, open_by=9)
    offered = read = b""
    for step, frame in enumerate(frames, 1):
        now, link = step / 20, session.links.current
        if isinstance(frame, f.Open | f.Resume):
            session.accepted(step, frame, now, 0.1)
        elif link:
            session.received(link, [frame], now)
            offered += frame if type(frame) is bytes else b""
        if step == 1:
            session.write(b"123456789")
            session.write_eof()
        if now >= session.deadline:
            session.expire(now)
        while step % 3 == 0 and (piece := session.read(now)):
            read += piece
        while answer := session.transmit(now, room=3):
            assert isinstance(parse(f.STREAM, [f.STREAM.encode([f.STREAM.hello, *answer])]), list)
        inbox, outbox = session.inbox, session.outbox
        assert offered.startswith(read)
        assert inbox.received - inbox.ended - inbox.consumed <= inbox.window.size
        assert outbox.delivered <= min(outbox.furthest, outbox.written)
    session.give_up(Reason.SHUTDOWN)
    assert budget.left == WINDOW
