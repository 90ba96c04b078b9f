"""The multiplexer's rules, 11 to 16 of docs/spec/protocol.md, over a pipe that never fails."""

import pytest

from mobistream.protocol import mux_frames as m
from mobistream.protocol.codec import MAX_DATA
from mobistream.protocol.mux import MAX_UNANSWERED, SHORT
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.stream import FIRST_CREDIT
from tests.protocol.pair import payload
from tests.protocol.streams import MuxPair

WINDOW = 4 * FIRST_CREDIT


@pytest.fixture
def pair():
    return MuxPair(window=WINDOW)


def bytes_by_stream(frames):
    counts = {}
    for number, frame in frames:
        counts[number] = counts.get(number, 0) + (len(frame) if type(frame) is bytes else 0)
    return counts


def test_rule_11_the_initiator_s_numbers_are_odd_the_other_s_even_and_none_is_used_again(pair):
    numbers = []
    for opener in [*pair.ends, *pair.ends]:
        near, far = pair.stream(opener)
        numbers.append((near.state.number, far.state.number))
        near.abort()
    assert numbers == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_rule_11_opens_that_cross_make_two_streams(pair):
    streams = [end.open(service) for end, service in zip(pair.ends, "ab", strict=True)]
    for stream in streams:
        stream.write(stream.state.service.encode())
    pair.cross()
    assert [(each.far.state.service, each.far.got) for each in streams] == [
        ("a", b"a"),
        ("b", b"b"),
    ]


def test_rule_11_only_the_first_credit_goes_behind_open(pair):
    near = pair.client.open()
    near.write(payload(WINDOW))
    pair.client.send()
    assert (len(near.far.got), near.state.accepted) == (FIRST_CREDIT, False)
    assert pair.client.send() == []
    pair.exchange()
    assert near.far.got == near.written


def test_rule_11_a_whole_exchange_fits_in_one_round_trip(pair):
    near = pair.client.open()
    near.write(b"GET")
    near.write_eof()
    pair.client.send()
    near.far.write(b"200")
    near.far.close()
    pair.server.send()
    assert (near.got, near.at_eof, near.is_flushed, near.is_finished) == (b"200", True, True, True)


def test_rule_11_opens_beyond_the_limit_wait_for_answers(pair):
    streams = [pair.client.open() for _ in range(MAX_UNANSWERED + 2)]
    streams[-1].write(b"patient")
    assert len(pair.client.send()) == MAX_UNANSWERED
    pair.exchange()
    assert all(stream.state.accepted for stream in streams) and streams[-1].far.got == b"patient"


def test_rule_11_an_open_that_is_aborted_still_counts_until_it_is_answered(pair):
    for _ in range(MAX_UNANSWERED):
        pair.client.open().abort()
    last = pair.client.open()
    pair.client.send()
    assert last.far is None
    pair.exchange()
    assert last.state.accepted


def test_rule_11_a_stream_aborted_while_it_waits_is_never_heard_of(pair):
    *_, aborted, last = [pair.client.open() for _ in range(MAX_UNANSWERED + 2)]
    aborted.abort()
    assert aborted.state in pair.client.mux.news
    pair.exchange()
    assert (aborted.far, last.state.accepted, pair.client.controls(m.Reset)) == (None, True, [])


def test_rule_11_a_refusal_says_why_and_no_application_sees_a_byte(pair):
    pair.server.refusals["test"] = Reason.NOT_ALLOWED
    near = pair.client.open()
    near.write(b"secret")
    pair.exchange()
    assert (near.loss, near.far) == (Loss(Reason.NOT_ALLOWED, by_peer=True), None)


@pytest.mark.parametrize("size", [0, 5, WINDOW])
@pytest.mark.parametrize("ending", ["write_eof", "close"])
def test_rule_11_a_refused_stream_is_opened_elsewhere_with_all_that_was_written(pair, size, ending):
    pair.server.refusals["test"] = Reason.NO_SERVICE
    near = pair.client.open()
    near.write(payload(size))
    getattr(near, ending)()
    pair.exchange()
    elsewhere = MuxPair()
    elsewhere.client.reopen(near)
    elsewhere.exchange()
    near.far.close()
    elsewhere.exchange()
    assert (near.far.got, near.far.at_eof, near.is_finished) == (near.written, True, True)


def test_rule_11_unanswered_streams_keep_their_bytes_when_the_pipe_ends(pair):
    first, *_, waiting = [pair.client.open() for _ in range(MAX_UNANSWERED + 1)]
    for stream in first, waiting:
        stream.write(b"kept")
    pair.client.mux.transmit(1000)
    pair.client.mux.close(idle := Loss(Reason.IDLE, by_peer=True))
    assert (first.loss, waiting.loss, pair.client.mux.has_output) == (idle, idle, False)
    elsewhere = MuxPair()
    for stream in first, waiting:
        elsewhere.client.reopen(stream)
    elsewhere.exchange()
    assert first.far.got == waiting.far.got == b"kept"


@pytest.mark.parametrize("writer", [0, 1], ids=["opener", "acceptor"])
def test_rule_12_a_stalled_reader_is_sent_one_window_and_stalls_nobody_else(pair, writer):
    ends, (near, far) = pair.stream(), pair.stream()
    sender, stalled = ends[writer], ends[1 - writer]
    stalled.reading = False
    for stream in sender, stalled, near, far:
        stream.write(payload(3 * WINDOW))
    pair.exchange()
    assert (stalled.state.received, sender.state.unsent) == (WINDOW, 2 * WINDOW)
    assert sender.got == near.got == far.got == payload(3 * WINDOW)
    stalled.resume_reading()
    pair.exchange()
    assert stalled.got == sender.written


def test_rule_12_credit_waits_until_a_quarter_of_the_window_is_read(pair):
    near, _ = pair.stream()
    near.write(payload(WINDOW // 4 - 1))
    pair.exchange()
    assert pair.server.said == []
    near.write(b"x")
    pair.exchange()
    assert pair.server.controls() == [m.WindowUpdate(received=WINDOW // 4, credit=WINDOW // 4)]


def test_rule_12_end_of_file_needs_no_credit(pair):
    near, far = pair.stream()
    far.reading = False
    near.write(payload(WINDOW))
    near.write_eof()
    pair.exchange()
    assert far.state.heard_eof and near.is_flushed


def test_rule_12_a_window_below_the_first_credit_still_takes_all_of_that():
    pair = MuxPair(window=1)
    pair.server.reading = False
    near = pair.client.open()
    near.write(payload(FIRST_CREDIT + 3))
    pair.exchange()
    assert near.far.state.received == FIRST_CREDIT
    near.far.resume_reading()
    pair.exchange()
    assert near.far.got == near.written


def test_rule_13_acknowledging_tells_of_each_stream_that_took_bytes_once(pair):
    (first, _), _, (third, stalled) = pair.stream(), pair.stream(), pair.stream()
    stalled.reading = False
    first.write(b"abc")
    third.write(b"de")
    pair.exchange()
    assert (first.state.delivered, third.state.delivered) == (0, 0)
    for _ in range(2):
        pair.server.mux.acknowledge()
        pair.exchange()
    assert pair.server.said == [(1, m.WindowUpdate(3, 3)), (5, m.WindowUpdate(2, 0))]
    assert first.is_flushed and third.is_flushed


def test_rule_13_bytes_that_came_after_a_stop_are_never_acknowledged(pair):
    near, far = pair.stream()
    near.write(b"abc")
    pair.exchange()
    near.write(b"late")
    far.stop()
    pair.cross()
    pair.server.mux.acknowledge()
    pair.exchange()
    assert (far.got, near.state.delivered, near.state.abandoned) == (b"abc", 3, True)


def test_rule_14_a_half_close_leaves_the_other_direction_open(pair):
    near, far = pair.stream()
    near.write(b"GET")
    near.write_eof()
    pair.exchange()
    assert (far.at_eof, pair.server.controls(), near.state.over) == (True, [m.Stop(3)], False)
    far.write(payload(3 * WINDOW))
    far.write_eof()
    pair.exchange()
    assert (near.got, near.at_eof) == (far.written, True)
    assert near.is_finished and far.is_finished and far.is_flushed


@pytest.mark.parametrize("ending", ["write_eof", "close"])
def test_rule_14_both_ends_may_end_at_once(pair, ending):
    streams = pair.stream()
    for stream in streams:
        getattr(stream, ending)()
    pair.cross()
    pair.exchange()
    assert all(stream.is_finished for stream in streams)
    assert [end.controls(m.Stop) for end in pair.ends] == [[m.Stop(0)]] * 2


def test_rule_14_closing_with_data_unread_delivers_our_bytes_and_fails_the_peer_s(pair):
    near, far = pair.stream()
    near.reading = False
    far.write(b"abc")
    pair.exchange()
    far.write(payload(3 * WINDOW))
    near.write(payload(3 * WINDOW))
    near.close()
    pair.cross()
    pair.exchange()
    assert (far.got, far.at_eof, near.is_finished) == (near.written, True, True)
    assert (far.state.abandoned, far.state.delivered, bool(near.state.unread)) == (True, 3, False)


def test_rule_14_two_ends_that_close_on_each_other_s_full_windows_both_finish(pair):
    streams = pair.stream()
    for stream in streams:
        stream.reading = False
        stream.write(payload(2 * WINDOW))
    pair.exchange()
    for stream in streams:
        stream.close()
    pair.exchange()
    assert [(each.is_finished, each.state.delivered) for each in streams] == [(True, WINDOW)] * 2


def test_rule_14_a_reset_is_no_end_of_file_and_ends_no_other_stream(pair):
    (near, far), (other, _) = pair.stream(), pair.stream()
    far.write(b"abc")
    pair.exchange()
    near.write(b"unsent")
    near.write_eof()
    near.abort("enough")
    other.write(b"fine")
    pair.exchange()
    assert str(far.loss) == "the peer aborted the stream (enough)"
    assert (far.got, far.at_eof, far.state.delivered, other.far.got) == (b"", False, 3, b"fine")


def test_rule_14_a_reset_after_end_of_file_leaves_the_reader_every_byte(pair):
    near, far = pair.stream()
    far.reading = False
    near.write(b"whole")
    near.write_eof()
    pair.client.send()
    near.abort()
    pair.exchange()
    far.resume_reading()
    assert (far.got, far.at_eof, far.loss.reason) == (b"whole", True, Reason.ABORTED)


def test_rule_14_a_finished_stream_cannot_be_lost(pair):
    near, far = pair.stream()
    near.close()
    pair.exchange()
    far.abort()
    pair.client.mux.close(Loss(Reason.PATIENCE, by_peer=False))
    assert near.is_finished and far.is_finished and not pair.server.mux.has_output


def test_rule_14_a_bridge_answers_end_of_file_itself_and_may_lower_the_count(pair):
    pair.server.confirms = True
    near, far = pair.stream()
    near.write(b"abcde")
    near.write_eof()
    pair.exchange()
    pair.server.mux.acknowledge()
    pair.exchange()
    assert (near.state.delivered, pair.server.controls(m.Stop)) == (5, [])
    far.stop(3)
    pair.exchange()
    assert (near.state.heard_stop, near.state.delivered) == (True, 3)


def test_rule_14_a_peer_that_closed_before_a_bridge_s_end_of_file_does_not_wait_for_it(pair):
    pair.server.confirms = True
    near, _ = pair.stream()
    near.write(b"abcde")
    near.close()
    pair.exchange()
    assert near.is_finished and near.is_flushed


def test_rule_15_frames_that_cross_a_reset_are_ignored(pair):
    near, far = pair.stream()
    far.write(b"late")
    far.close()
    near.abort()
    pair.cross()
    pair.exchange()
    assert (near.got, near.at_eof, far.loss.reason) == (b"", False, Reason.ABORTED)


def test_rule_15_resets_that_cross_are_not_answered(pair):
    for stream in pair.stream():
        stream.abort()
    pair.cross()
    pair.exchange()
    assert [len(end.said) for end in pair.ends] == [1, 1]


@pytest.mark.parametrize(("service", "answer"), [("test", m.Accept), ("none", m.Refuse)])
def test_rule_15_an_open_gets_its_one_answer_even_with_a_reset_behind_it(pair, service, answer):
    pair.server.refusals["none"] = Reason.NO_SERVICE
    near = pair.client.open(service)
    near.abort()
    pair.exchange()
    assert list(map(type, pair.server.controls())) == [answer]
    assert near.loss == Loss(Reason.ABORTED, by_peer=False)


def test_rule_16_control_goes_first_then_short_writes_and_then_the_rest(pair):
    (bulk, _), (keys, _), (closed, _) = pair.stream(), pair.stream(), pair.stream()
    bulk.write(payload(SHORT + 1))
    keys.write(payload(SHORT))
    closed.stop()
    assert [number for number, _ in pair.client.send()] == [5, 3, 1]


def test_rule_16_with_no_room_only_control_goes(pair):
    near = pair.client.open()
    near.write(b"x")
    assert [type(frame) for _, frame in pair.client.send(room=0)] == [m.Open]
    assert pair.client.mux.has_output


def test_rule_16_bulk_streams_take_equal_turns(pair):
    for near, _ in [pair.stream() for _ in range(3)]:
        near.write(payload(WINDOW))
    turns = [bytes_by_stream(pair.client.send(room=2000)) for _ in range(6)]
    assert turns == [{1: 2000}, {3: 2000}, {5: 2000}] * 2


def test_rule_16_short_writes_leave_the_others_half_of_the_room(pair):
    (bulk, _), *others = [pair.stream() for _ in range(21)]
    bulk.write(payload(WINDOW))
    for near, _ in others:
        near.write(payload(SHORT))
    counts = bytes_by_stream(pair.client.send(room=8000))
    assert counts[1] == pytest.approx(4000, abs=16) and sum(counts.values()) <= 8000


def test_rule_16_a_stream_that_writes_more_keeps_its_place(pair):
    (first, _), (second, _) = pair.stream(), pair.stream()
    for stream in first, second, first:
        stream.write(payload(2 * SHORT))
    assert list(bytes_by_stream(pair.client.send())) == [1, 3]


def test_no_data_frame_is_oversized_however_much_room_the_pipe_has():
    pair = MuxPair(window=2 * MAX_DATA)
    near, _ = pair.stream()
    near.write(bytes(MAX_DATA + 1))
    pair.exchange()
    assert [len(data) for _, data in pair.client.said] == [MAX_DATA, 1]


def test_when_the_pipe_ends_every_stream_is_lost_and_what_arrived_can_be_read(pair):
    near, far = pair.stream()
    far.reading = False
    near.write(b"arrived")
    pair.exchange()
    pair.server.mux.close(loss := Loss(Reason.PATIENCE, by_peer=False))
    assert list(pair.server.mux.news) == [far.state]
    far.resume_reading()
    assert (far.loss, far.got, far.at_eof) == (loss, b"arrived", False)
