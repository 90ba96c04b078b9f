"""The session's rules, 1 to 10 of docs/spec/protocol.md."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.checkpoints import REQUEST_DELAY
from mobistream.protocol.codec import MAX_DATA
from mobistream.protocol.frames import Checkpoint, Reply, Request, Seek
from mobistream.protocol.session import EARLY_DATA, Phase
from tests.protocol.pair import Pair, payload


@pytest.fixture
def pair():
    """A checkpoint is worth asking for after 10 bytes."""
    return Pair.connected(wrap=43, window=40)


def kept(end):
    """How many bytes it has not freed."""
    return end.window.size - end.session.room


def checkpoint_ids(pair):
    return [end.session.checkpoint_id for end in pair.ends]


def test_rule_1_a_request_goes_behind_a_quarter_of_the_window(pair):
    pair.client.write(b"123456789")
    pair.client.write(b"0")
    assert pair.client.sent == [b"123456789", b"0", Request(Checkpoint(1, 10, 0))]


def test_rule_1_less_than_that_waits_for_the_timer_or_a_flush(pair):
    client = pair.client
    client.write(b"a")
    pair.run(0.9 * REQUEST_DELAY)
    assert client.count(Request) == 0
    pair.run(REQUEST_DELAY)
    assert client.count(Request) == 1
    client.write(b"b")
    client.flush()
    assert client.sent[-1] == Request(Checkpoint(2, 2, 0))


def test_rule_1_one_request_is_outstanding_at_a_time(pair):
    for _ in range(4):
        pair.client.write(payload(10))
    assert pair.client.count(Request) == 1


def test_rule_1_ping_pong_pays_for_few_checkpoints():
    pair = Pair.connected(wrap=5000, window=4000, delay=0.0005)
    for _ in range(200):
        for end in pair.ends:
            end.write(b"x")
            pair.deliver()
    assert sum(len(end.sent) - end.count(bytes) for end in pair.ends) <= 8


def test_rule_1_lazy_bytes_leave_at_once_and_wait_for_the_next_checkpoint(pair):
    client, server = pair.ends
    client.write(b"ack", lazily=True)
    client.flush()
    pair.run(5)
    assert (server.got, client.count(Request), kept(client)) == (b"ack", 0, 3)
    assert client.session.is_settled
    client.write(b"!")
    pair.settle()
    assert (client.frames(Request), kept(client)) == ([Request(Checkpoint(1, 4, 0))], 0)


def test_rule_1_lazy_bytes_cannot_fill_the_window_for_good(pair):
    pair.client.write(payload(200), lazily=True)
    pair.deliver(within=1)


def test_rule_2_the_replier_commits_first_and_only_a_commit_frees(pair):
    client, server = pair.ends
    client.write(payload(10))
    pair.deliver()
    assert (checkpoint_ids(pair), kept(client), client.session.is_settled) == ([0, 1], 10, False)
    pair.run(pair.delay)
    assert server.frames(Reply) == [Reply(1, idle=True)]
    assert (checkpoint_ids(pair), kept(client), client.session.is_settled) == ([1, 1], 0, True)


def test_rule_2_a_checkpoint_frees_both_directions(pair):
    client, server = pair.ends
    server.write(b"abc")
    pair.deliver()
    client.write(payload(10))
    pair.run(1)
    assert (kept(server), server.count(Request)) == (0, 0)


def test_rule_3_when_requests_cross_the_initiator_s_stands(pair):
    client, server = pair.ends
    client.write(payload(10))
    server.write(payload(12))
    pair.deliver()
    assert (client.frames(Reply), server.frames(Reply)) == ([], [Reply(1, idle=False)])
    assert kept(server) == 12
    pair.run(1)
    assert server.frames(Request)[-1] == Request(Checkpoint(2, 12, 10))
    assert (checkpoint_ids(pair), kept(client), kept(server)) == ([2, 2], 0, 0)


@pytest.mark.parametrize("side", ["client", "server"])
def test_rule_4_either_end_dials_and_data_follows_right_behind_the_answer(pair, side):
    dialler = getattr(pair, side)
    pair.outage()
    dialler.other.write(b"abc")
    link = dialler.dial()
    assert dialler.phase is Phase.RESUMING
    pair.run(2.01 * pair.delay)
    assert (dialler.got, pair.link) == (b"abc", link)
    assert [type(frame) for frame in dialler.other.sent] == [f.ResumeOk, Seek, bytes]


def test_rule_5_what_comes_on_the_old_link_after_a_resume_is_not_counted(pair):
    client, server = pair.ends
    old = pair.link
    server.write(b"abc")
    client.dial()
    client.session.received(old, [b"abc"], pair.now)
    client.pump()
    assert client.got == b""
    pair.run(1)
    assert (client.got, server.data_sent) == (b"abc", [b"abc", b"abc"])


def test_rule_6_one_counter_numbers_all_handshake_frames(pair):
    for end in [*pair.ends, *pair.ends]:
        end.dial()
        pair.reconnect()
    for end in pair.ends:
        assert [frame.state.number for frame in end.frames(f.Resume | f.ResumeOk)] == [2, 3, 4, 5]


def test_rule_6_an_overtaken_resume_closes_its_link_and_changes_nothing(pair):
    client, server = pair.ends
    pair.outage()
    client.write(payload(100))
    slow = client.dial()
    slow.hold()
    fast = client.dial()
    pair.reconnect()
    slow.release()
    pair.deliver()
    assert (pair.link, slow.open_at, server.count(f.ResumeOk)) == (fast, {}, 1)


def test_rule_7_crossing_resumes_settle_on_the_initiator_s_link(pair):
    client, server = pair.ends
    pair.outage()
    client.write(payload(100, seed=1))
    server.write(payload(100, seed=2))
    link = client.dial()
    server.dial()
    pair.deliver()
    assert (pair.link, len(pair.links)) == (link, 3)


def test_rule_7_the_noninitiator_s_link_serves_if_the_initiator_s_leads_nowhere(pair):
    client, server = pair.ends
    pair.outage()
    client.write(payload(100))
    stuck = client.dial()
    stuck.hold()
    link = server.dial()
    pair.deliver(within=0.5)
    stuck.release()
    pair.run(60)
    assert (pair.link, len(pair.links), stuck.open_at) == (link, 3, {})


def test_rule_8_a_checkpoint_whose_reply_was_lost_is_adopted(pair):
    client = pair.client
    client.write(payload(10))
    pair.deliver()
    pair.link.cut()
    pair.reconnect()
    assert (checkpoint_ids(pair), kept(client), client.count(Request)) == ([1, 1], 0, 1)


def test_rule_8_the_end_that_is_dialled_sends_only_what_the_dialler_lacks(pair):
    client = pair.client
    pair.server.diallable = False
    client.cut_at = client.carried + 4 + 5  # a header, and some of the data
    client.write(b"abcdefgh")
    pair.deliver()
    assert (client.data_sent, client.frames(Seek)) == ([b"abcdefgh", b"fgh"], [Seek(5)])


@pytest.mark.parametrize("side", ["client", "server"])
def test_rule_9_data_behind_a_resume_arrives_with_it(pair, side):
    dialler = getattr(pair, side)
    pair.outage()
    dialler.write(b"abc")
    dialler.dial()
    pair.run(1.01 * pair.delay)
    assert dialler.other.got == b"abc"
    pair.settle()
    assert [type(frame) for frame in dialler.sent] == [f.Resume, Seek, bytes, Request]


def test_rule_9_data_behind_a_start_arrives_with_it():
    pair = Pair()
    pair.start()
    pair.client.write(b"abc")
    pair.client.dial()
    pair.run(1.01 * pair.delay)
    assert pair.server.got == b"abc"
    assert [type(frame) for frame in pair.client.sent] == [f.Start, Seek, bytes]


def test_rule_9_the_receiver_drops_the_part_that_it_has(pair):
    client, server = pair.ends
    client.diallable = False
    client.cut_at = client.carried + 4 + 5
    client.write(b"abcdefgh")
    pair.settle()
    assert (client.data_sent, client.frames(Seek)) == ([b"abcdefgh"] * 2, [Seek(0)])
    assert server.got == b"abcdefgh"


@pytest.fixture
def wide():
    return Pair.connected(wrap=f.MAX_WRAP, window=40 * EARLY_DATA)


def test_rule_9_no_more_than_the_limit_goes_before_the_answer(wide):
    client = wide.client
    wide.outage()
    client.write(payload(2 * EARLY_DATA))
    client.dial()
    assert (sum(map(len, client.data_sent)), client.count(Request)) == (EARLY_DATA, 0)
    wide.deliver()
    assert (b"".join(client.data_sent), client.count(Seek)) == (client.written, 1)


def test_rule_9_nothing_goes_before_the_answer_if_it_could_all_be_repeats(wide):
    client = wide.client
    client.write(payload(EARLY_DATA))
    wide.deliver()
    wide.outage()
    client.sent.clear()
    client.write(b"new")
    client.dial()
    assert client.data_sent == []
    wide.deliver()
    assert (client.frames(Seek), client.data_sent) == ([Seek(0), Seek(EARLY_DATA)], [b"new"])


def test_rule_9_early_data_starts_from_what_the_peer_last_reported(pair):
    client = pair.client
    client.write(b"abcde")
    pair.deliver()
    pair.outage()
    client.dial()
    pair.reconnect()
    pair.link.cut()
    client.sent.clear()
    client.write(b"f")
    client.dial()
    assert client.sent[1:] == [Seek(5), b"f"]


def test_rule_9_a_request_names_the_link_s_position_and_not_all_that_was_received(pair):
    client, server = pair.ends
    client.write(b"abcde")
    pair.deliver()
    pair.outage()
    server.write(payload(10))
    client.dial()
    pair.settle()
    assert server.frames(Request)[0] == Request(Checkpoint(1, 10, 0))


@pytest.mark.parametrize("lag", [-1.5, -0.5, 0, 0.5, 1.5])
@pytest.mark.parametrize("received", [1, 8, 12])
def test_rule_9_crossing_dials_with_early_data_deliver_each_byte_once(pair, lag, received):
    for end in pair.ends:
        end.write(payload(received))
    pair.deliver()
    pair.outage()
    for seed, end in enumerate(pair.ends):
        end.write(payload(100, seed))
    first, second = pair.ends if lag >= 0 else reversed(pair.ends)
    first.dial()
    pair.run(abs(lag) * pair.delay)
    second.dial()
    pair.settle(within=1)
    assert len(pair.links) == 3


def test_rule_9_early_data_still_counts_after_the_initiator_has_used_another_link(pair):
    client, server = pair.ends
    pair.outage()
    client.write(b"early")
    link = client.dial()
    server.dial()
    pair.run(1.01 * pair.delay)
    server.write(payload(10))  # its request counts the early data
    pair.settle()
    assert (pair.link, client.loss, server.loss) == (link, None, None)


@pytest.mark.parametrize("wrap", [3, 4, 11])
def test_rule_10_less_than_wrap_is_unfreed_whatever_window_was_asked_for(wrap):
    pair = Pair.connected(wrap=wrap, window=1000)
    for seed, end in enumerate(pair.ends):
        end.write(payload(10 * wrap, seed))
        assert len(end.data_sent[0]) == wrap - 1
    pair.settle()
    requests = pair.client.frames(Request)
    assert {request.checkpoint.id for request in requests} == {0, 1, 2}
    assert max(request.checkpoint.sent for request in requests) < wrap


def test_no_data_frame_is_oversized_however_much_room_the_link_has():
    pair = Pair.connected(wrap=1 << 32, window=2 * MAX_DATA, room=2 * MAX_DATA)
    pair.client.write(bytes(MAX_DATA + 1))
    pair.deliver()
    assert list(map(len, pair.client.data_sent)) == [MAX_DATA, 1]
