"""Streams over sessions, through outages."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as m
from mobistream.protocol.checkpoints import REQUEST_DELAY
from mobistream.protocol.codec import ProtocolError
from mobistream.protocol.mux import MAX_UNANSWERED, WASTE_BURST
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Lifecycle
from mobistream.protocol.stream import FIRST_CREDIT
from tests.protocol.pair import cuts, payload
from tests.protocol.streams import FullPair, encode


@pytest.fixture
def pair():
    return FullPair.connected()


def test_a_stream_and_its_first_bytes_arrive_with_the_start():
    pair = FullPair()
    pair.start()
    near = pair.client.open()
    near.write(b"hello")
    pair.client.dial()
    pair.run(1.01 * pair.delay)
    assert near.far.got == b"hello"


def test_one_resume_serves_every_stream_and_an_echo_takes_one_round_trip(pair):
    streams = [pair.client.open() for _ in range(200)]
    pair.run(1)
    pair.outage()
    for near in streams:
        near.write(b"ping")
    pair.client.dial()
    pair.run(1.01 * pair.delay)
    for near in streams:
        near.far.write(near.far.got)
    pair.run(1.01 * pair.delay)
    assert {bytes(near.got) for near in streams} == {b"ping"} and len(pair.links) == 2


def converse(pair):
    """Each end opens a stream, and closes the other's after an echo. Then the client leaves."""
    pair.start()
    streams = [end.open() for end in pair.ends]
    for seed, near in enumerate(streams):
        near.write(payload(20, seed))
        near.write_eof()
    for near in streams:
        pair.run_until(lambda near=near: near.far and near.far.at_eof)
        near.far.write(bytes(near.far.got))
        near.far.close()
    pair.run_until(lambda: all(stream.state.over for stream in pair.client.streams.values()))
    pair.client.drain()
    pair.finish()
    for near in streams:
        assert near.got == near.written
        assert all(end.is_finished and end.is_flushed for end in (near, near.far))


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize(("wrap", "noticed"), [(f.MAX_WRAP, True), (f.MAX_WRAP, False), (64, True)])
def test_a_cut_at_any_byte_from_start_to_close_loses_nothing(side, wrap, noticed):
    for pair, end in cuts(lambda: FullPair(wrap=wrap), side):
        end.cut_noticed_by = None if noticed else []
        converse(pair)


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize("diallers", ["client", "server", "client server"])
def test_a_cut_at_any_byte_of_a_resume_with_opens_behind_it_opens_each_stream_once(side, diallers):
    def just_dialled():
        pair = FullPair.connected()
        pair.link.cut()
        for end in pair.ends:
            end.open().write(b"early")
        for name in diallers.split():
            getattr(pair, name).dial()
        return pair

    for pair, _ in cuts(just_dialled, side):
        pair.run(3)
        for end in pair.ends:
            assert sorted(stream.got for stream in end.streams.values()) == [b"", b"early"]
            assert all(stream.is_flushed for stream in end.streams.values())


def test_rule_13_a_flush_takes_one_round_trip_and_starts_no_checkpoint_in_return(pair):
    near, _ = pair.stream()
    pair.run(1)
    pair.server.sent.clear()
    pair.client.flushing = True
    near.write(b"hello")
    pair.run(2.01 * pair.delay)
    assert near.is_flushed
    pair.run(5)
    assert pair.server.count(f.Request) == 0


def test_rule_13_bytes_are_acknowledged_without_a_flush_too(pair):
    near, far = pair.stream()
    far.reading = False
    near.write(b"hello")
    pair.run(REQUEST_DELAY + 4.01 * pair.delay)
    assert near.is_flushed


def test_rule_13_bytes_that_the_peer_s_own_request_covers_are_acknowledged(pair):
    near, far = pair.stream()
    pair.run(1)
    pair.client.sent.clear()
    near.write(b"hello")
    pair.run(pair.delay)
    pair.server.flushing = True
    far.write(b"hi")
    pair.run(5)
    assert near.is_flushed and pair.client.count(f.Request) == 0


def test_rule_13_an_acknowledgement_that_is_lost_with_its_reply_comes_on_the_next_link(pair):
    near, far = pair.stream()
    pair.run(1)
    pair.client.flushing = True
    near.write(b"hello")
    pair.run_until(lambda: far.got)
    pair.run(pair.delay / 2)
    pair.link.cut()
    pair.run_until(lambda: near.is_flushed, within=1)


def test_rule_13_a_checkpoint_that_overtakes_a_stop_counts_no_byte_as_delivered():
    pair = FullPair.connected(window=100)
    near, far = pair.stream()
    pair.run(1)
    pair.client.flushing = True
    near.write(b"discarded")
    far.write(payload(1000))  # which fills the session's window
    far.stop()
    pair.run_until(lambda: pair.client.session.is_settled)
    assert (near.state.delivered, near.state.abandoned) == (0, False)
    pair.run(1)
    assert (near.state.delivered, near.state.abandoned) == (0, True)


def test_rule_13_only_acknowledgements_go_without_a_checkpoint(pair):
    near, far = pair.stream()
    pair.run(1)
    client = pair.client
    pair.link.hold()
    near.write(payload(52))
    pair.outage()
    near.abort()
    # The replay fills the link's room exactly, so the request behind it misses the reset.
    pair.room, client.flushing = (52 + m.HEADER.size) // 2, True
    pair.server.dial()
    pair.run(5)
    assert far.loss and client.session.room == client.window.size


def test_a_stalled_reader_blocks_no_checkpoint_and_causes_no_resume(pair):
    near, far = pair.stream()
    far.reading = False
    near.write(payload(3 * FIRST_CREDIT))
    pair.run(600)
    assert pair.client.session.is_settled and near.state.delivered == FIRST_CREDIT
    far.resume_reading()
    pair.run_until(lambda: near.is_flushed)
    assert len(pair.links) == 1


def test_a_keystroke_waits_behind_little_of_three_downloads():
    pair = FullPair.connected(rate=100_000, room=2000, max_window=1 << 20)
    (_, shell), *downloads = [pair.stream() for _ in range(4)]
    for _, far in downloads:
        far.write(bytes(200_000))
    pair.run(2)
    shell.write(b"$")
    pair.run_until(lambda: shell.far.got, within=pair.delay + 2 * pair.room / pair.rate)


def test_many_bulk_streams_on_a_slow_link_cause_no_resume():
    pair = FullPair.connected(rate=20_000, room=2000)
    for stream in [stream for _ in range(32) for stream in pair.stream()]:
        stream.write(bytes(20_000))
    pair.run(25)
    assert len(pair.links) == 1


@pytest.mark.parametrize("during_outage", [False, True])
def test_an_abort_reaches_the_peer_and_is_no_end_of_file(pair, during_outage):
    near, far = pair.stream()
    if during_outage:
        pair.outage()
    near.write(payload(3 * FIRST_CREDIT))
    near.write_eof()
    near.abort()
    pair.run(60)
    pair.heal()
    pair.run_until(lambda: far.loss)
    assert (far.loss, far.at_eof) == (Loss(Reason.ABORTED, by_peer=True), False)


def test_a_long_reply_follows_a_request_a_half_close_and_a_cut(pair):
    near, far = pair.stream()
    near.write(b"GET")
    near.write_eof()
    pair.run_until(lambda: far.at_eof)
    pair.link.cut()
    far.write(payload(100_000))
    far.close()
    pair.run_until(lambda: far.is_finished)
    assert (near.got, near.is_finished) == (far.written, True)


def lose_the_last_stop(pair):
    near, far = pair.stream()
    near.write_eof()
    pair.run(1)
    far.write(b"last")
    far.write_eof()
    pair.run_until(lambda: near.at_eof)
    pair.outage()
    assert near.is_finished and not far.state.over and not pair.client.session.is_settled
    return near, far


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_lost_last_stop_does_not_spoil_a_complete_transfer(pair, side):
    _, far = lose_the_last_stop(pair)
    pair.client.drain()
    pair.run(600)
    getattr(pair, side).diallable = True
    pair.finish()
    assert far.is_finished and far.is_flushed


def test_patience_loses_only_the_streams_that_had_not_finished():
    pair = FullPair()
    pair.client.patience = 100
    near, far = lose_the_last_stop(pair.connect())
    pair.finish(within=101)
    assert (near.loss, far.loss.reason) == (None, Reason.PATIENCE)


def test_an_open_that_crosses_an_idle_close_was_not_taken_and_goes_on_a_new_session(pair):
    near = pair.client.open()
    near.write(b"once")
    pair.server.close(Loss(Reason.IDLE, by_peer=False))
    pair.finish()
    assert (near.loss.reason, near.far) == (Reason.IDLE, None)
    pair = FullPair.connected()
    pair.client.reopen(near)
    pair.run_until(lambda: near.is_flushed)
    assert near.far.got == b"once"


def test_a_broken_rule_of_one_stream_ends_the_session_and_the_peer_is_told_why(pair):
    streams = [*pair.stream(), *pair.stream()]
    pair.honest = False
    pair.client.write(encode(1, m.Eof()) * 2)
    pair.finish(within=1)
    losses = {(stream.loss.reason, stream.loss.detail) for stream in streams}
    assert losses == {(Reason.PROTOCOL_ERROR, "Eof out of turn")}


def test_a_peer_that_opens_and_never_commits_is_refused_once_its_answers_pile_up():
    pair = FullPair.connected(window=1000)
    server, link = pair.server, pair.link
    pair.honest, server.refusals = False, {"test": Reason.BUSY}
    link.hold()
    for number in range(1, 4 * MAX_UNANSWERED, 2):
        server.session.received(link, [encode(number, m.Open("test", 0, bytes(16)))], pair.now)
        server.pump()
    assert server.state is Lifecycle.CLOSED and "opens without an answer" in server.loss.detail
    assert len(server.written) < 1100


@pytest.mark.parametrize("aborted", [False, True])
def test_an_honest_burst_of_opens_that_come_to_nothing_is_paced_and_loses_no_stream(aborted):
    pair = FullPair.connected(delay=0.001)
    pair.server.refusals = {"none": Reason.BUSY}
    near, _ = pair.stream()
    for _ in range(WASTE_BURST // 1000 + 2):
        for _ in range(1000):
            stream = pair.client.open("none")
            if aborted:
                stream.abort()
        pair.run(0.01)
    last = pair.client.open()
    pair.run_until(lambda: last.state.accepted or last.loss)
    assert (near.loss, last.loss) == (None, None)


def test_a_cancel_is_said_only_until_a_checkpoint_covers_its_stream(pair):
    near, _ = pair.stream()
    near.write(b"lost")
    pair.link.cut()
    near.abort()
    pair.run(1)
    assert {seek.cancelled for seek in pair.client.frames(f.Seek)} == {(near.state.number,)}
    pair.client.sent.clear()
    pair.link.cut()
    pair.run(1)
    assert {seek.cancelled for seek in pair.client.frames(f.Seek)} == {()}


def test_aborts_on_a_working_link_need_no_seek_and_no_new_link(pair):
    for _ in range(100):
        near, far = pair.stream()
        near.write(b"in time")
        near.abort()
        pair.run_until(lambda: far.loss)  # noqa: B023
        assert far.got == b"in time"
    assert (pair.client.count(f.Seek), len(pair.links)) == (0, 1)


def test_more_cancels_than_could_be_opens_are_refused(pair):
    pair.server.mux.cancel(range(1, 2 * MAX_UNANSWERED, 2))
    with pytest.raises(ProtocolError, match="cancelled opens"):
        pair.server.mux.cancel([2 * MAX_UNANSWERED + 1])
