"""Whatever an authenticated peer sends, the worst outcome is a session lost for a named reason."""

import random
from dataclasses import replace

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.codec import Hello
from mobistream.protocol.frames import Checkpoint
from mobistream.protocol.rates import NOTICE_BURST, NOTICE_RATE
from mobistream.protocol.reasons import Reason
from mobistream.protocol.session import Lifecycle
from tests.protocol.pair import SESSION_ID, Pair, payload

STATE = f.ResumeState(99, Checkpoint(0, 0, 0), 0, 10**6, None)


@pytest.fixture
def pair():
    pair = Pair.connected()
    pair.honest = False
    return pair


def assert_told_why(pair, cause):
    pair.finish(within=1)
    for end in pair.ends:
        assert end.loss.reason is Reason.PROTOCOL_ERROR and cause in end.loss.detail
    assert pair.client.loss.by_peer and not pair.server.loss.by_peer


def resume_with(pair, state, *frames):
    """The client's next link begins with a forged `resume`, and these frames behind it."""
    pair.outage()
    link = pair.client.dial()
    link.hold()
    pair.server.session.accepted(link, f.Resume(SESSION_ID, True, state), pair.now, 0.02)
    pair.server.session.received(link, frames, pair.now)
    pair.server.pump()


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([f.Request(Checkpoint(2, 0, 0))], "out of turn"),
        ([f.Request(Checkpoint(4, 0, 0))], "out of turn"),
        ([f.Request(Checkpoint(1, 1, 0))], "impossible position 1"),
        ([f.Request(Checkpoint(1, 0, 1))], "impossible position 1"),
        ([f.Request(Checkpoint(1, 11, 0))], "impossible position 11"),
        ([b"ab", f.Request(Checkpoint(1, 1, 0))], "impossible position 1"),
        ([f.Request(Checkpoint(1, 0, 0)), f.Request(Checkpoint(2, 0, 0))], "2 out of turn"),
        ([f.Reply(1, idle=False)], "not requested"),
        ([f.Seek(1)], "impossible position 1"),
        ([f.Seek(2**64 - 1)], "impossible position"),
        ([b""], "empty data in the middle of a link"),
        ([f.ResumeOk(STATE)], "ResumeOk in the middle of a link"),
        ([f.Resume(SESSION_ID, True, STATE)], "Resume in the middle of a link"),
        ([f.Start(SESSION_ID, 11, STATE)], "Start in the middle of a link"),
        ([f.SESSION.hello], "hello must be the first frame"),
    ],
)
def test_an_impossible_frame_ends_the_session_and_the_peer_is_told_why(pair, frames, cause):
    pair.client.inject(*frames)
    assert_told_why(pair, cause)


def test_garbage_ends_the_session_and_the_peer_is_told_why(pair):
    pair.link.out_of(pair.client).send_raw(b"GET / HTTP/1.1\r\n")
    assert_told_why(pair, "unknown frame type 71")


def test_no_data_is_taken_after_a_protocol_error(pair):
    pair.client.inject(b"good", f.Reply(1, idle=False), b"bad")
    pair.finish()
    assert pair.server.got == b"good"


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        ({"received": 1}, "impossible position 1"),
        ({"acked": Checkpoint(3, 0, 0)}, "impossible checkpoint id 3"),
        ({"acked": Checkpoint(0, 1, 0)}, "disagree about checkpoint 0"),
        ({"acked": Checkpoint(1, 1, 0)}, "impossible position 1"),
        ({"acked": Checkpoint(1, 0, 1)}, "impossible position 1"),
    ],
)
def test_an_impossible_resume_ends_the_session(pair, lie, cause):
    resume_with(pair, replace(STATE, **lie))
    assert [type(frame) for frame in pair.server.sent] == [f.ResumeOk, f.Close, f.Ping]
    assert pair.server.loss.reason is Reason.PROTOCOL_ERROR and cause in pair.server.loss.detail


@pytest.mark.parametrize(
    ("frame", "cause"),
    [(b"x", "data before seek"), (f.Request(Checkpoint(1, 0, 0)), "out of turn")],
)
def test_nothing_that_needs_a_position_may_come_before_seek(pair, frame, cause):
    resume_with(pair, STATE, frame)
    assert cause in pair.server.loss.detail


def test_seeking_back_cannot_change_or_repeat_what_was_delivered(pair):
    pair.client.inject(b"abc", f.Seek(1), b"XYd")
    pair.run(pair.delay)
    assert pair.server.got == b"abcd"


def test_anything_but_an_answer_to_a_resume_ends_the_session(pair):
    pair.outage()
    pair.client.dial().out_of(pair.server).send([f.Seek(0)])
    pair.run(pair.delay)
    assert str(pair.client.loss) == "this end saw a protocol error (Seek instead of an answer)"


def test_a_version_mismatch_names_both_versions():
    pair = Pair()
    pair.server.hello = Hello("mobistream", 1)
    pair.start()
    pair.run(1)
    assert (pair.client.state, pair.client.loss.reason) == (Lifecycle.CLOSED, Reason.VERSION)
    assert "'mobistream' version 1, and we speak 'mobistream' version 2" in str(pair.client.loss)


def test_the_peer_s_text_cannot_drive_a_terminal(pair):
    pair.client.inject(f.Close(Reason.ABORTED, "\x1b[2J\n" + "x" * 3000))
    pair.finish()
    assert pair.server.loss.detail == "?[2J?" + "x" * 195


NOTICES = [f.Ping(), f.Pong(), f.Seek(0), AddressUpdate(1, (), None), f.Query(()), f.Dead(())]


@pytest.mark.parametrize("frame", NOTICES, ids=lambda frame: type(frame).__name__)
def test_a_flood_of_pings_or_notices_is_refused_at_once(pair, frame):
    pair.client.inject(*[frame] * (NOTICE_BURST + 1))
    assert_told_why(pair, f"more than {NOTICE_RATE} pings and notices a second")


def test_pings_within_the_rate_are_answered_for_ever(pair):
    for _ in range(3 * NOTICE_BURST // NOTICE_RATE):
        pair.client.inject(*[f.Ping()] * NOTICE_RATE)
        pair.run(1)
    assert pair.server.loss is None


def test_a_peer_that_never_commits_is_sent_one_window_and_one_request(pair):
    client, server = pair.ends
    link = pair.link
    link.out_of(server).hold()
    client.diallable = server.diallable = False
    server.write(payload(100))
    for _ in range(600):
        server.session.received(link, [f.Pong()], pair.now)
        pair.run(0.5)
    assert (len(b"".join(server.data_sent)), server.count(f.Request)) == (pair.window, 1)
    assert server.session.room == 0


def test_a_peer_that_requests_and_never_reads_is_refused(pair):
    pair.room = 0
    for checkpoint_id in 1, 2:
        pair.client.inject(f.Request(Checkpoint(checkpoint_id, 0, 0)))
        pair.run(1)
    assert_told_why(pair, "out of turn")
    assert pair.server.count(f.Reply) == 0


@pytest.mark.parametrize("value", [0, 2**64 - 1])
def test_any_patience_and_heartbeat_that_a_peer_offers_are_safe(pair, value):
    resume_with(pair, replace(STATE, patience_ms=value, heartbeat_ms=value), f.Seek(0))
    pair.run(60)
    assert pair.server.count(f.Ping) <= 1
    assert pair.server.deadline > pair.now
    pair.run_until(lambda: pair.server.state is Lifecycle.CLOSED, within=2 * pair.server.patience)


def test_well_formed_nonsense_raises_nothing():
    dice = random.Random(0)

    def position():
        return dice.randrange(4)

    def checkpoint():
        return Checkpoint(position(), position(), position())

    def forgeries():
        data, reply = bytes(1 + position()), f.Reply(position(), idle=False)
        return dice.choices([data, reply, f.Request(checkpoint()), f.Seek(position())], k=3)

    for _ in range(400):
        pair = Pair.connected(wrap=4)
        pair.honest = False
        for end in pair.ends:
            end.write(bytes(dice.randrange(1, 12)))
        pair.run(dice.uniform(0, 0.1))
        if dice.random() < 0.5:
            dice.choice(pair.ends).inject(*forgeries())
        else:
            resume_with(pair, replace(STATE, acked=checkpoint(), received=position()), *forgeries())
        pair.run(1)
        assert {end.loss.reason for end in pair.ends if end.loss} <= {Reason.PROTOCOL_ERROR}


def test_an_end_that_resumes_without_a_pause_is_not_taken_for_a_flood():
    pair = Pair.connected(delay=0.0001)
    for moves in range(2 * NOTICE_BURST):
        pair.client.dial()
        for end in pair.ends:
            end.session.notify(AddressUpdate(moves, (), None))
            end.write(b"x")
        pair.deliver()
    assert [end.state for end in pair.ends] == [Lifecycle.OPEN] * 2


def test_notices_stop_before_they_are_a_flood_for_a_peer_that_is_frozen():
    pair = Pair()
    pair.client.heartbeat = 3600.0
    pair.connect()
    pair.client.diallable = pair.server.diallable = False
    pair.link.hold()
    for moves in range(2 * NOTICE_BURST):
        pair.client.session.notify(AddressUpdate(moves, (), None))
        pair.client.pump()
        pair.run(2 / NOTICE_RATE)
    assert 0 < pair.client.count(AddressUpdate) < NOTICE_BURST / 2
