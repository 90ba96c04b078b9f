"""What must hold for any bytes that reach a frame parser, and real frames to start from."""

import itertools

from mobistream import Reason
from mobistream.discovery import messages as m
from mobistream.ids import id_of
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import MAX_CANDIDATES, Address, AddressUpdate
from mobistream.protocol.codec import Parser, ProtocolError

TOKEN, ID = bytes(16), id_of(bytes(32))
WRAP = 11
CURSOR = f.Cursor(7, bytes(f.DIGEST_SIZE))
SOURCE = Address("192.0.2.1", 7401)
WHERE = AddressUpdate(3, (SOURCE, Address("2001:db8::1", 1), Address("::ffff:127.0.0.1", 22)), 7401)
STATE = f.ResumeState(1, f.Checkpoint(0, 0, 0), 0, 60_000, None)
LATER_STATE = f.ResumeState(2, f.Checkpoint(1, 0, 3), 4, 60_000, 1000, ("later",))
START, RESUME = f.Start(TOKEN, WRAP, STATE), f.Resume(TOKEN, True, LATER_STATE)
REPLIES = [f.Reply(number % 3, idle=number == 3) for number in (1, 2, 3)]
CONVERSATIONS = [
    [START, f.Seek(0), *REPLIES, b"abc", f.Request(f.Checkpoint(1, 3, 9)), f.Ping(), WHERE],
    [START, f.Seek(0), b"ab", RESUME, f.Seek(1), b"bc", f.Pong(), f.Query((TOKEN,))],
    [START, f.Seek(0), f.Dead(()), *REPLIES, f.Close(Reason.ABORTED, "größe")],
    [f.ResumeOk(STATE), f.Seek(0), b"a", f.ResumeOk(LATER_STATE), f.Seek(0), b"ab"],
    [f.ResumeOk(STATE), f.Query(()), RESUME, f.Close(Reason.IDLE)],
    [f.Standby(TOKEN, True), f.Ping(), f.Punch(Address("192.0.2.1", 40000))],
    [f.TimeRequest(1), f.TimeReply(1, 2), f.Datagram(1, 2, b"go")],
    [f.Summary(CURSOR, (CURSOR,)), f.Entries((b"one",), CURSOR, True), f.Next(CURSOR)],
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
    m.AcceptRelay(TOKEN),
    m.Decline(TOKEN),
    m.Spliced(Address("192.0.2.1", 40000), may_unwrap=True),
    m.MayUnwrap(),
    m.Unwrap(),
    m.Publish(TOKEN, 2, (), WHERE, 60_000, m.Follow(ID, CURSOR), "0.2.0"),
    m.Denied("no", wants_roster=True),
    m.Follow(ID, CURSOR),
    m.Entries((b"one", b"two"), CURSOR, more=True),
    m.Describe(ID),
    m.Outline(CURSOR, (bytes(32),)),
    m.Append(ID, b"entry"),
    m.Appended(CURSOR, "no"),
    m.Census(ID, (ID, ID)),
    m.Presences((m.Presence(True, m.Sighting(1, ("ssh",), "0.2.0")), m.Presence(False, None))),
    m.RosterReceipt(bytes(16), True, bytes(64)),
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
