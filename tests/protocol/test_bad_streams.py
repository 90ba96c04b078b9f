"""Whatever a peer says of its streams, the worst outcome is a `ProtocolError` that names it."""

import tracemalloc

import msgpack
import pytest

from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import MAX_CONTROL, MAX_DATA, ProtocolError
from mobistream.protocol.mux import MAX_UNANSWERED, WASTE_BURST, WASTE_RATE
from mobistream.protocol.reasons import Reason
from mobistream.protocol.stream import FIRST_CREDIT
from tests.protocol.pair import payload
from tests.protocol.streams import PLENTY, MuxPair, encode

OPEN = m.Open("test", 100, bytes(16))
REFUSE, RESET = m.Refuse(Reason.BUSY), m.Reset(Reason.ABORTED, "", 0)
HUGE = 2**64 - 1


@pytest.fixture
def pair():
    """Stream 1 is open, and the server has sent 5 bytes on it. The server's stream 2 has no
    answer yet."""
    pair = MuxPair()
    _, far = pair.stream()
    far.write(b"hello")
    pair.server.open()
    pair.server.mux.transmit(PLENTY)
    return pair


def on(number, *frames):
    return [(number, frame) for frame in frames]


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        (on(0, OPEN), "an open with the number 0"),
        (on(1, OPEN), "an open with the number 1"),
        (on(4, OPEN), "an open with the number 4"),
        (on(7, OPEN) + on(5, OPEN), "an open with the number 5"),
        (on(0, b"x"), "stream 0, which was never opened"),
        (on(3, b"x"), "stream 3, which was never opened"),
        (on(4, RESET), "stream 4, which was never opened"),
        (on(2, b"x"), "before accept"),
        (on(2, m.Eof()), "Eof instead of an answer"),
        (on(2, m.Stop(0)), "Stop instead of an answer"),
        (on(2, RESET), "Reset instead of an answer"),
        (on(2, m.WindowUpdate(0, 1)), "WindowUpdate instead of an answer"),
        (on(2, m.Accept(0), m.Accept(0)), "Accept out of turn"),
        (on(2, m.Accept(0), REFUSE), "Refuse out of turn"),
        (on(2, REFUSE, m.Accept(0)), "stream 2, which awaits none"),
        (on(1, m.Accept(0)), "Accept out of turn"),
        (on(1, RESET, REFUSE), "stream 1, which awaits none"),
        (on(1, bytes(FIRST_CREDIT), b"x"), "beyond the credit"),
        (on(3, OPEN, bytes(FIRST_CREDIT + 1)), "beyond the credit"),
        (on(1, m.Release(FIRST_CREDIT - 1), b"xx"), "beyond the credit"),
        (on(1, b"x", m.Release(FIRST_CREDIT)), "Release out of turn"),
        (on(1, m.Eof(), b"x"), "data after end of file"),
        (on(1, m.Eof(), m.Eof()), "Eof out of turn"),
        (on(1, m.Stop(0), m.Stop(0)), "Stop out of turn"),
        (on(1, m.Stop(0), m.WindowUpdate(0, 1)), "WindowUpdate out of turn"),
        (on(1, m.Stop(6)), "a count of 6 bytes, of 5"),
        (on(1, m.WindowUpdate(6, 0)), "a count of 6 bytes, of 5"),
        (on(1, m.Reset(Reason.ABORTED, "", 6)), "a count of 6 bytes, of 5"),
        (on(1, m.WindowUpdate(3, 0), m.WindowUpdate(2, 0)), "a count of 2 bytes"),
        (on(1, m.WindowUpdate(3, 0), RESET), "a count of 0 bytes"),
        (on(1, b""), "data frame with 0 bytes"),
    ],
)
def test_a_frame_that_breaks_a_rule_is_refused(pair, frames, cause):
    with pytest.raises(ProtocolError, match=cause):
        pair.client.inject(*frames)


def raw(kind, fields):
    body = msgpack.packb(fields)
    return m.HEADER.pack(kind << 24 | len(body), 3) + body


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (m.HEADER.pack(MAX_DATA + 1, 1), f"data frame with {MAX_DATA + 1} bytes"),
        (m.HEADER.pack(1 << 24 | MAX_CONTROL + 1, 3), f"type 1 with {MAX_CONTROL + 1} bytes"),
        (raw(99, []), "frame of type 99"),
        (raw(1, ["../ssh", 1, bytes(16)]), "is no service name"),
        (raw(1, ["ssh\n", 1, bytes(16)]), "is no service name"),
        (raw(1, ["ssh", 1, b"short"]), "a token of 5 bytes"),
        (raw(1, ["ssh", -1, bytes(16)]), "a negative number"),
        (raw(4, [1]), "1 fields instead of 2"),
    ],
)
def test_a_malformed_frame_is_refused(pair, data, cause):
    with pytest.raises(ProtocolError, match=cause):
        pair.server.hear(data)


def test_a_stream_that_has_stopped_still_refuses_data_beyond_its_credit():
    pair = MuxPair()
    _, far = pair.stream()
    far.stop()
    with pytest.raises(ProtocolError, match="beyond the credit"):
        pair.client.inject((1, bytes(FIRST_CREDIT + 1)))


def test_the_peer_s_text_cannot_drive_a_terminal():
    pair = MuxPair()
    near, far = pair.stream()
    near.abort("\x1b[2J\n" + "x" * 3000)
    pair.exchange()
    assert far.loss.detail == "?[2J?" + "x" * 195


def opens(start, count, *behind):
    numbers = range(2 * start + 3, 2 * (start + count) + 3, 2)
    return [frame for number in numbers for frame in on(number, OPEN, *behind)]


@pytest.mark.parametrize("refusals", [{}, {"test": Reason.BUSY}])
def test_a_flood_of_opens_from_a_peer_that_takes_no_answers_is_refused(pair, refusals):
    pair.server.refusals = refusals
    pair.client.inject(*opens(0, MAX_UNANSWERED))
    with pytest.raises(ProtocolError, match=f"more than {MAX_UNANSWERED} opens without an answer"):
        pair.client.inject(*opens(MAX_UNANSWERED, 1))


WASTE = {"refused": ({"test": Reason.BUSY}, []), "reset": ({}, [RESET])}


@pytest.mark.parametrize(("refusals", "behind"), WASTE.values(), ids=WASTE)
def test_a_flood_of_opens_that_come_to_nothing_is_refused(pair, refusals, behind):
    pair.server.refusals = refusals
    for start in range(0, WASTE_BURST - 512, 512):
        pair.client.inject(*opens(start, 512, *behind))
        pair.server.mux.transmit(0)
    with pytest.raises(ProtocolError, match=f"more than {WASTE_RATE} opens a second"):
        pair.client.inject(*opens(WASTE_BURST, 513, *behind))


def test_opens_that_come_to_nothing_may_go_on_for_ever_within_the_rate(pair):
    pair.server.refusals = {"test": Reason.BUSY}
    for start in range(0, 2 * WASTE_BURST, WASTE_RATE):
        pair.client.inject(*opens(start, WASTE_RATE))
        pair.server.mux.transmit(0)
        pair.wait(1)
    assert len(pair.server.controls(m.Refuse)) > 2 * WASTE_BURST


@pytest.mark.parametrize("frame", [RESET, b"x", m.WindowUpdate(0, 0)], ids=repr)
def test_frames_that_are_ignored_cost_no_answer_and_count_as_overhead(pair, frame):
    pair.client.inject((1, RESET))
    pair.server.mux.overhead = 0
    pair.client.inject(*on(1, frame) * 1000)
    assert not pair.server.mux.has_output and pair.server.mux.overhead >= 8 * 1000


def test_bulk_data_is_next_to_no_overhead():
    pair = MuxPair(window=MAX_DATA)
    near, _ = pair.stream()
    pair.server.mux.overhead = 0
    near.write(payload(MAX_DATA))
    pair.client.send()
    assert pair.server.mux.overhead < 100


def test_data_that_comes_a_byte_at_a_time_takes_little_more_memory_than_its_bytes():
    pair = MuxPair()
    _, far = pair.stream()
    far.reading, data = False, encode(1, b"xy")
    pair.server.honest = False
    tracemalloc.start()
    for _ in range(FIRST_CREDIT // 2):
        pair.server.hear(data)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert far.state.received == FIRST_CREDIT and held < 2 * FIRST_CREDIT


def test_credit_that_adds_up_to_more_than_a_frame_can_say_raises_nothing(pair):
    pair.client.inject(*on(1, m.WindowUpdate(0, HUGE)) * 3)
    pair.wait(10, exchange=False)
    pair.server.mux.transmit(0)
    assert pair.server.controls(m.Release)


def test_a_peer_that_gives_credit_and_never_reads_is_owed_one_release(pair):
    for _ in range(100):
        pair.client.inject((1, m.WindowUpdate(0, 1000)))
        pair.wait(10, exchange=False)
    pair.server.mux.transmit(0)
    assert pair.server.controls(m.Release) == [m.Release(100 * 1000 - 5)]


def test_a_peer_that_writes_and_never_reads_is_owed_one_update(pair):
    for _ in range(100):
        pair.client.inject((1, b"x"))
        pair.server.mux.acknowledge()
    pair.server.mux.transmit(0)
    assert pair.server.controls(m.WindowUpdate) == [m.WindowUpdate(100, 100)]


def test_an_open_that_is_both_refused_and_reset_counts_once(pair):
    pair.server.refusals = {"test": Reason.BUSY}
    for start in range(0, WASTE_BURST - 512, 512):
        pair.client.inject(*opens(start, 512, RESET))
        pair.server.mux.transmit(0)
    assert len(pair.server.controls(m.Refuse)) == WASTE_BURST - 512
