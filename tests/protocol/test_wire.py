import msgpack
import pytest

from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.codec import (
    MAX_CONTROL,
    MAX_DATA,
    Hello,
    Parser,
    ProtocolError,
    VersionMismatch,
)
from mobistream.protocol.reasons import Loss, Reason

TOKEN = bytes(16)
STATE = f.ResumeState(2**40, f.Checkpoint(2, 2**32 - 1, 0), 7, 1000, None, ("later",))
ONE_OF_EACH = [
    f.Ping(),
    f.Pong(),
    f.Start(TOKEN, 2**32, STATE),
    f.Resume(TOKEN, True, STATE),
    f.ResumeOk(STATE),
    f.Close(Reason.ABORTED, "größe"),
    f.Request(STATE.acked),
    f.Reply(0, idle=True),
    f.Seek(300),
    AddressUpdate(3, (Address("2001:db8::1", 7401),), None),
    f.Query((TOKEN,) * f.MAX_QUERY),
    f.Dead(()),
    f.Standby(TOKEN, False),
    f.Summary(f.Cursor(2, bytes(16)), (f.Cursor(1, bytes(16)),)),
    f.Entries((b"entry",), f.Cursor(1, bytes(16)), more=True),
    f.Next(f.Cursor(1, bytes(16))),
    f.Punch(Address("192.0.2.1", 40000)),
    f.Datagram(1, 2**40, b"go"),
    f.TimeRequest(2**40),
    f.TimeReply(2**40, 0),
]
ONE_OF_EACH_ON_A_STREAM = [
    m.Open("ssh", 2**32, TOKEN),
    m.Accept(0),
    m.Refuse(Reason.BUSY),
    m.WindowUpdate(2**40, 300),
    m.Release(1),
    m.Eof(),
    m.Stop(4),
    m.Reset(Reason.ABORTED, "größe", 7),
    m.Tally(9),
    m.Receipt(8, 1),
    m.OpenFlow("drive", 0, TOKEN, 500),
    m.AcceptFlow(0, 500),
]
RAW_STATE = [1, [0, 0, 0], 0, 1, None]


def header(kind, length):
    return bytes([kind]) + length.to_bytes(3)


def frame(kind, body):
    body = body if isinstance(body, bytes) else msgpack.packb(body)
    return header(kind, len(body)) + body


def parse(data):
    return Parser(f.SESSION, greeted=True).feed(data)


def test_every_frame_survives_a_split_at_any_byte():
    assert {Hello, *map(type, ONE_OF_EACH)} == set(f.SESSION.messages.values())
    data = f.SESSION.encode([f.SESSION.hello, b"x", *ONE_OF_EACH])
    for split in range(len(data)):
        parser = Parser(f.SESSION)
        assert parser.feed(data[:split]) + parser.feed(data[split:]) == [b"x", *ONE_OF_EACH]
        assert not parser.mid_frame


def test_data_is_passed_on_before_its_frame_is_whole():
    parser = Parser(f.SESSION, greeted=True)
    assert parser.feed(header(0, MAX_DATA) + b"abc") == [b"abc"]
    assert parser.mid_frame


def test_every_frame_of_a_stream_survives_a_split_at_any_byte():
    assert set(map(type, ONE_OF_EACH_ON_A_STREAM)) == set(m.MESSAGES.values())
    frames = [(m.MAX_NUMBER, frame) for frame in ONE_OF_EACH_ON_A_STREAM]
    data = m.HEADER.pack(1, 5) + b"x" + b"".join(m.encode(*each) for each in frames)
    for split in range(len(data)):
        parser = m.MuxParser()
        assert parser.feed(data[:split]) + parser.feed(data[split:]) == [(5, b"x"), *frames]


def test_a_stream_s_data_is_passed_on_before_its_frame_is_whole():
    parser = m.MuxParser()
    assert parser.feed(m.HEADER.pack(MAX_DATA, 7) + b"abc") == [(7, b"abc")]
    assert parser.feed(b"def") == [(7, b"def")]


def test_a_field_with_a_default_may_be_missing():
    assert parse(frame(7, ["idle"])) == [f.Close(Reason.IDLE, "")]
    assert parse(frame(6, [RAW_STATE]))[0].state.extensions == ()


def test_extra_fields_are_ignored():
    assert parse(frame(10, [5, [], "from a later release"])) == [f.Seek(5)]


@pytest.mark.parametrize(("kind", "limit"), [(0, MAX_DATA), (10, MAX_CONTROL)])
def test_an_oversized_frame_is_refused_by_its_header(kind, limit):
    assert parse(header(kind, limit)) == []
    with pytest.raises(ProtocolError, match=f"oversized frame: {limit + 1} bytes"):
        parse(header(kind, limit + 1))


@pytest.mark.parametrize(
    ("kind", "body", "cause"),
    [
        (10, b"", "incomplete input"),
        (10, b"\xc1", "FormatError"),
        (10, b"\x91\x01\x01", "extra data"),
        (10, b"\xdd\xff\xff\xff\xff", "exceeds max_array_len"),
        pytest.param(10, b"\x91" * 4000, "StackError", id="nested deeply"),
        (10, b"\x91\xd6\xff\x00\x00\x00\x00", "Timestamp where int belongs"),
        (10, {"position": 1}, "dict where tuple belongs"),
        (10, [], "0 fields instead of 1"),
        (10, [-1], "a negative number"),
        (10, [1.0], "float where int belongs"),
        (10, [True], "bool where int belongs"),
        (10, [None], "NoneType where int belongs"),
        (7, ["bored", ""], "not a valid Reason"),
        (7, b"\x92\xa7aborted\xa1\xff", "can't decode"),
        (4, [b"short", 11, RAW_STATE], "a token of 5 bytes"),
        (4, [TOKEN, 2, RAW_STATE], "a wrap of 2"),
        (4, [TOKEN, 2**32 + 1, RAW_STATE], "a wrap of"),
        (5, [b"", True, RAW_STATE], "a token of 0 bytes"),
        (6, [[0, *RAW_STATE[1:]]], "numbered from 1"),
        (11, [0, [["192.0.2.1", 65536]], None], "above 65535"),
        (11, [0, [], 65536], "above 65535"),
        (12, [[TOKEN, b"short"]], "a token of 5 bytes"),
    ],
)
def test_a_malformed_frame_is_a_protocol_error_that_names_the_cause(kind, body, cause):
    with pytest.raises(ProtocolError, match=f"^malformed .* frame: .*{cause}"):
        parse(frame(kind, body))


def test_nothing_may_come_before_hello():
    with pytest.raises(ProtocolError, match="hello must be the first frame"):
        Parser(f.SESSION).feed(b"HTTP/1.1 302 Found\r\n")


@pytest.mark.parametrize("hello", [Hello("mobistream", 1), Hello("other", 2)])
def test_another_protocol_or_version_is_a_mismatch(hello):
    with pytest.raises(VersionMismatch, match=f"it speaks {hello}, and we speak"):
        Parser(f.SESSION).feed(f.SESSION.encode([hello]))


def test_every_reason_has_its_own_wording():
    assert len({str(Loss(reason, by_peer=True)) for reason in Reason}) == len(Reason)
