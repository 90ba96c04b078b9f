import msgpack
import pytest

from mobistream.protocol import frames as f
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
STANDING = f.ResumeState(TOKEN, 2**40, f.Checkpoint(2, 2**32 - 1, 0), 7, 5, 1000, None)
ONE_OF_EACH = [
    f.Ping(),
    f.Pong(),
    f.Open(TOKEN, "ssh", 2**32, STANDING),
    f.Resume(TOKEN, "ssh", True, None, STANDING),
    f.ResumeOk(STANDING),
    f.Refuse(Reason.BUSY),
    f.Request(STANDING.acked),
    f.Reply(0),
    f.Credit(300),
    f.Eof(),
    f.Stop(4),
    f.Closed(),
    f.Abort(Reason.ABORTED, "größe", 7),
    AddressUpdate(3, (Address("2001:db8::1", 7401),), None),
]
RAW_STANDING = [TOKEN, 1, [0, 0, 0], 0, None, 1, None]


def header(kind, length):
    return bytes([kind]) + length.to_bytes(3)


def frame(kind, body):
    body = body if isinstance(body, bytes) else msgpack.packb(body)
    return header(kind, len(body)) + body


def parse(data):
    return Parser(f.STREAM, greeted=True).feed(data)


def test_every_frame_survives_a_split_at_any_byte():
    assert {Hello, *map(type, ONE_OF_EACH)} == set(f.STREAM.messages.values())
    data = f.STREAM.encode([f.STREAM.hello, b"x", *ONE_OF_EACH])
    for split in range(len(data)):
        parser = Parser(f.STREAM)
        assert parser.feed(data[:split]) + parser.feed(data[split:]) == [b"x", *ONE_OF_EACH]
        assert not parser.mid_frame


def test_data_is_passed_on_before_its_frame_is_whole():
    parser = Parser(f.STREAM, greeted=True)
    assert parser.feed(header(0, MAX_DATA) + b"abc") == [b"abc"]
    assert parser.mid_frame


def test_extra_fields_are_ignored():
    assert parse(frame(10, [5, "from a later release"])) == [f.Credit(5)]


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
        (10, {"limit": 1}, "dict where tuple belongs"),
        (10, [], "0 fields instead of 1"),
        (10, [-1], "a negative number"),
        (10, [1.0], "float where int belongs"),
        (10, [True], "bool where int belongs"),
        (10, [None], "NoneType where int belongs"),
        (14, ["bored", "", 0], "not a valid Reason"),
        (14, b"\x92\xa7aborted\xa1\xff", "can't decode"),
        (4, [b"short", "ssh", 11, RAW_STANDING], "a token of 5 bytes"),
        (4, [TOKEN, "../ssh", 11, RAW_STANDING], "is no service name"),
        (4, [TOKEN, "ssh", 2, RAW_STANDING], "a wrap of 2"),
        (4, [TOKEN, "ssh", 2**32 + 1, RAW_STANDING], "a wrap of"),
        (5, [TOKEN, "ssh", True, b"", RAW_STANDING], "a token of 0 bytes"),
        (6, [[TOKEN, 0, *RAW_STANDING[2:]]], "numbered from 1"),
        (15, [0, [["192.0.2.1", 65536]], None], "above 65535"),
        (15, [0, [], 65536], "above 65535"),
    ],
)
def test_a_malformed_frame_is_a_protocol_error_that_names_the_cause(kind, body, cause):
    with pytest.raises(ProtocolError, match=f"^malformed .* frame: .*{cause}"):
        parse(frame(kind, body))


def test_nothing_may_come_before_hello():
    with pytest.raises(ProtocolError, match="hello must be the first frame"):
        Parser(f.STREAM).feed(b"HTTP/1.1 302 Found\r\n")


@pytest.mark.parametrize("hello", [Hello("mobistream", 2), Hello("other", 1)])
def test_another_protocol_or_version_is_a_mismatch(hello):
    with pytest.raises(VersionMismatch, match=f"it speaks {hello}, and we speak"):
        Parser(f.STREAM).feed(f.STREAM.encode([hello]))


def test_every_reason_has_its_own_wording():
    assert len({str(Loss(reason, by_peer=True)) for reason in Reason}) == len(Reason)
