"""Whatever an authenticated peer sends, the worst outcome is a stream lost for a named reason."""

import random
from dataclasses import replace

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.codec import Hello
from mobistream.protocol.frames import Checkpoint
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Reason
from tests.protocol.pair import STREAM_ID, Pair

STANDING = f.ResumeState(b"client".ljust(16), 99, Checkpoint(0, 0, 0), 0, None, 10**6, None)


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


def resume_with(pair, standing):
    """The client's next link begins with a forged `resume`."""
    pair.outage()
    link = pair.client.dial()
    link.hold()
    greeting = f.Resume(STREAM_ID, "test", True, pair.server.instance, standing)
    pair.server.session.accepted(link, greeting, pair.now, 0.02)
    pair.server.pump()
    return link


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([bytes(9)], "data beyond the credit"),
        ([f.Eof(), b"x"], "data after end of file"),
        ([f.Eof(), f.Eof()], "a second end of file"),
        ([f.Request(Checkpoint(2, 0, 0))], "out of turn"),
        ([f.Request(Checkpoint(4, 0, 0))], "out of turn"),
        ([f.Request(Checkpoint(1, 1, 0))], "impossible position 1"),
        ([f.Request(Checkpoint(1, 0, 1))], "impossible position 1"),
        ([f.Request(Checkpoint(1, 11, 0))], "impossible position 11"),
        ([f.Reply(1)], "not requested"),
        ([f.Credit(10)], "impossible position 10"),
        ([f.Credit(2**64 - 1)], "impossible position"),
        ([f.Stop(1)], "impossible position 1"),
        ([f.Closed()], "closed before end of file"),
        ([f.ResumeOk(STANDING)], "ResumeOk in the middle of a link"),
        ([f.Refuse(Reason.BUSY)], "Refuse in the middle of a link"),
        ([f.STREAM.hello], "hello must be the first frame"),
    ],
)
def test_an_impossible_frame_ends_the_stream_and_the_peer_is_told_why(pair, frames, cause):
    pair.client.inject(*frames)
    assert_told_why(pair, cause)


def test_a_second_request_before_the_reply_ends_the_stream(pair):
    pair.client.inject(f.Request(Checkpoint(1, 0, 0)), f.Request(Checkpoint(2, 0, 0)))
    pair.finish()
    assert pair.server.loss.detail == "a request for checkpoint 2 out of turn"


def test_garbage_ends_the_stream_and_the_peer_is_told_why(pair):
    pair.link.out_of(pair.client).send_raw(b"GET / HTTP/1.1\r\n")
    assert_told_why(pair, "unknown frame type 71")


@pytest.mark.parametrize(
    ("lie", "cause"),
    [
        ({"received": 1}, "impossible position 1"),
        ({"stopped_at": 1}, "impossible position 1"),
        ({"acked": Checkpoint(3, 0, 0)}, "impossible checkpoint id 3"),
        ({"acked": Checkpoint(0, 1, 0)}, "disagree about checkpoint 0"),
        ({"acked": Checkpoint(1, 1, 0)}, "impossible position 1"),
        ({"acked": Checkpoint(1, 0, 1)}, "impossible position 1"),
    ],
)
def test_an_impossible_standing_ends_the_stream(pair, lie, cause):
    resume_with(pair, replace(STANDING, **lie))
    assert [type(frame) for frame in pair.server.sent] == [f.ResumeOk, f.Abort, f.Ping]
    assert pair.server.loss.reason is Reason.PROTOCOL_ERROR and cause in pair.server.loss.detail


def test_a_resume_from_another_instance_only_loses_its_link(pair):
    link = resume_with(pair, replace(STANDING, instance=b"x" * 16))
    assert pair.server not in link.open_at
    assert (pair.server.state, pair.server.sent) == (State.ESTABLISHED, [])


def test_anything_but_an_answer_to_a_resume_ends_the_stream(pair):
    pair.outage()
    pair.client.dial().out_of(pair.server).send([f.Credit(1)])
    pair.run(pair.delay)
    assert str(pair.client.loss) == "this end saw a protocol error (Credit instead of an answer)"


def test_a_version_mismatch_names_both_versions():
    pair = Pair()
    pair.server.hello = Hello("mobistream", 2)
    pair.open()
    pair.run(1)
    assert (pair.client.state, pair.client.loss.reason) == (State.CLOSED, Reason.VERSION)
    assert "'mobistream' version 2, and we speak 'mobistream' version 1" in str(pair.client.loss)


def test_the_peers_text_cannot_drive_a_terminal(pair):
    pair.client.inject(f.Abort(Reason.ABORTED, "\x1b[2J\n" + "x" * 3000, 0))
    pair.finish()
    assert pair.server.loss.detail == "?[2J?" + "x" * 195


def test_well_formed_nonsense_raises_nothing():
    dice = random.Random(0)

    def position():
        return dice.randrange(4)

    def checkpoint():
        return Checkpoint(position(), position(), position())

    forgeries = [
        lambda: bytes(1 + position()),
        lambda: f.Request(checkpoint()),
        lambda: f.Reply(position()),
        lambda: f.Credit(position()),
        lambda: f.Stop(position()),
        f.Eof,
        f.Closed,
    ]
    for _ in range(400):
        pair = Pair.connected(wrap=4)
        pair.honest = False
        for end in pair.ends:
            end.write(bytes(dice.randrange(12)))
            end.write_eof()
        pair.run(dice.uniform(0, 0.1))
        if any(end.session.over for end in pair.ends):
            continue
        if dice.random() < 0.5:
            dice.choice(pair.ends).inject(dice.choice(forgeries)(), dice.choice(forgeries)())
        else:
            stopped_at = dice.choice([None, position()])
            lie = replace(STANDING, acked=checkpoint(), received=position(), stopped_at=stopped_at)
            resume_with(pair, lie)
        pair.run(1)
        assert {end.loss.reason for end in pair.ends if end.loss} <= {Reason.PROTOCOL_ERROR}
