"""The ten numbered rules of docs/protocol.md."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.checkpoints import REQUEST_DELAY
from mobistream.protocol.codec import MAX_DATA
from mobistream.protocol.frames import Checkpoint, Reply, Request
from mobistream.protocol.resume import Phase
from tests.protocol.pair import Pair, payload


@pytest.fixture
def pair():
    """A checkpoint is worth asking for after 10 bytes."""
    return Pair.connected(wrap=43, window=40)


def acked(end):
    return end.session.checkpoints.acked


def test_rule_1_a_request_goes_behind_a_triggers_worth_of_data(pair):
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


def test_rule_2_the_replier_commits_first_and_only_a_commit_frees(pair):
    client, server = pair.ends
    client.write(payload(10))
    pair.deliver()
    assert (acked(client), acked(server)) == (Checkpoint(0, 0, 0), Checkpoint(1, 0, 10))
    assert client.session.outbox.freed == 0
    pair.run(pair.delay)
    assert server.frames(Reply) == [Reply(1)]
    assert (acked(client), client.session.outbox.freed) == (Checkpoint(1, 10, 0), 10)


def test_rule_2_a_checkpoint_frees_both_directions(pair):
    client, server = pair.ends
    server.write(b"abc")
    pair.deliver()
    client.write(payload(10))
    pair.run(1)
    assert (server.session.outbox.freed, server.count(Request)) == (3, 0)


def test_rule_3_when_requests_cross_the_initiators_stands(pair):
    client, server = pair.ends
    client.write(payload(10))
    server.write(payload(12))
    pair.deliver()
    assert (client.frames(Reply), server.frames(Reply)) == ([], [Reply(1)])
    assert (acked(server), server.session.outbox.freed) == (Checkpoint(1, 0, 10), 0)
    pair.run(1)
    assert (acked(client), acked(server)) == (Checkpoint(2, 10, 12), Checkpoint(2, 12, 10))


@pytest.mark.parametrize("side", ["client", "server"])
def test_rule_4_either_end_dials_and_data_follows_right_behind_the_answer(pair, side):
    dialler = getattr(pair, side)
    pair.outage()
    dialler.other.write(b"abc")
    link = dialler.dial()
    assert dialler.session.phase is Phase.SENT_RESUME
    pair.run(2.01 * pair.delay)
    assert (dialler.got, pair.link) == (b"abc", link)
    assert [type(frame) for frame in dialler.sent[:2]] == [f.Resume, f.Credit]


def test_rule_5_what_comes_on_the_old_link_after_a_resume_is_not_counted(pair):
    client, server = pair.ends
    old = pair.link
    server.write(b"abc")
    client.dial()
    client.session.received(old, [b"abc"], pair.now)
    assert client.session.inbox.received == 0
    pair.run(1)
    assert (client.got, server.frames(bytes)) == (b"abc", [b"abc", b"abc"])


def test_rule_6_one_counter_numbers_all_handshake_frames(pair):
    for end in [*pair.ends, *pair.ends]:
        end.dial()
        pair.reconnect()
    for end in pair.ends:
        assert [frame.standing.number for frame in end.frames(f.Handshake)] == [2, 3, 4, 5]


def test_rule_6_an_overtaken_resume_closes_its_link_and_changes_nothing(pair):
    client, server = pair.ends
    pair.outage()
    slow = client.dial()
    slow.hold()
    fast = client.dial()
    pair.reconnect()
    slow.release()
    client.write(payload(100))
    pair.deliver()
    assert (pair.link, slow.open_at, server.count(f.ResumeOk)) == (fast, {}, 1)


def test_rule_7_crossing_resumes_settle_on_the_initiators_link(pair):
    client, server = pair.ends
    pair.outage()
    client.write(payload(100, seed=1))
    server.write(payload(100, seed=2))
    initiators = client.dial()
    server.dial()
    pair.deliver()
    assert (pair.link, len(pair.links)) == (initiators, 3)


def test_rule_7_the_noninitiators_link_serves_if_the_initiators_leads_nowhere(pair):
    client, server = pair.ends
    pair.outage()
    stuck = client.dial()
    stuck.hold()
    noninitiators = server.dial()
    client.write(payload(100))
    pair.deliver(within=0.5)
    stuck.release()
    pair.run(60)
    assert (pair.link, len(pair.links), stuck.open_at) == (noninitiators, 3, {})


def test_rule_8_a_checkpoint_whose_reply_was_lost_is_adopted(pair):
    client, server = pair.ends
    client.write(payload(10))
    pair.deliver()
    pair.link.cut()
    pair.reconnect()
    assert (acked(client), acked(server)) == (Checkpoint(1, 10, 0), Checkpoint(1, 0, 10))
    assert client.count(Request) == 1


def test_rule_8_only_what_the_peer_lacks_is_sent_again(pair):
    client = pair.client
    client.diallable = False
    client.cut_at = client.carried + 4 + 5  # a header, and some of the data
    client.write(b"abcdefgh")
    pair.deliver()
    assert client.frames(bytes) == [b"abcdefgh", b"fgh"]


def test_rule_8_credit_does_not_outlive_its_link(pair):
    client = pair.client
    pair.outage()
    client.write(b"abc")
    link = client.dial()
    link.out_of(pair.server).hold()
    pair.run(pair.delay)
    client.session.received(link, pair.server.frames(f.ResumeOk), pair.now)
    client.pump()
    assert client.session.phase is Phase.ACTIVE and client.count(bytes) == 0


def test_rule_9_a_stalled_reader_blocks_neither_checkpoints_nor_the_other_direction(pair):
    client, server = pair.ends
    server.reading = False
    client.write(payload(200, seed=1))
    server.write(payload(200, seed=2))
    pair.run(5)
    assert client.got == server.written
    assert server.session.inbox.received == client.session.outbox.freed == pair.window


def test_rule_9_credit_waits_for_a_useful_growth(pair):
    client, server = pair.ends
    client.write(payload(9))
    pair.deliver()
    assert server.count(f.Credit) == 0
    client.write(payload(1))
    pair.deliver()
    assert server.frames(f.Credit) == [f.Credit((10 + 40) % 43)]


def test_rule_9_end_of_file_needs_no_credit(pair):
    pair.server.reading = False
    pair.client.write(payload(pair.window))
    pair.client.write_eof()
    pair.run(1)
    assert pair.client.session.outbox.eof_acked


@pytest.mark.parametrize("wrap", [3, 4, 11])
def test_rule_10_buffers_stay_below_wrap_whatever_was_asked_for(wrap):
    pair = Pair.connected(wrap=wrap, window=1000)
    for seed, end in enumerate(pair.ends):
        end.write(payload(10 * wrap, seed))
        end.write_eof()
    pair.finish()
    pair.assert_complete()
    assert pair.client.session.inbox.window.size == wrap - 2
    assert {request.checkpoint.id for request in pair.client.frames(Request)} == {0, 1, 2}


def test_no_data_frame_is_oversized_however_much_room_the_link_has():
    pair = Pair.connected(wrap=1 << 32, window=2 * MAX_DATA, room=2 * MAX_DATA)
    pair.client.write(bytes(MAX_DATA + 1))
    pair.deliver()
    assert list(map(len, pair.client.frames(bytes | memoryview))) == [MAX_DATA, 1]
