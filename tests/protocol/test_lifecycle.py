"""Opening, the ways to end, and the timers behind them."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import TRY_AGAIN, Loss, Reason
from tests.protocol.pair import BUDGET, End, Pair, payload


def history(end):
    return " ".join(state.name for state in end.states)


def open_unanswered(pair):
    """The server takes the stream, but its answer never arrives."""
    pair.server.cut_at = 1
    pair.open()
    pair.run_until(lambda: pair.server.carried)


def test_an_open_repeated_after_a_lost_answer_yields_one_stream():
    pair = Pair()
    pair.client.diallable = False
    open_unanswered(pair)
    pair.server.write(b"hello")
    pair.deliver()
    assert [frame.standing.number for frame in pair.client.frames(f.Open)] == [1, 2]


def test_a_resume_that_overtakes_the_answer_stands_for_it():
    pair = Pair()
    open_unanswered(pair)
    pair.server.diallable = False
    pair.reconnect()
    assert (pair.client.state, pair.client.count(f.Open)) == (State.ESTABLISHED, 1)


@pytest.mark.parametrize("reason", Reason)
def test_a_refusal_is_final_unless_it_is_worth_trying_again(reason):
    pair = Pair()
    pair.server.refusal = reason
    pair.open()
    pair.run(1)
    pair.server.refusal = None
    pair.run(2)
    expected = (State.CLOSED, Loss(reason, by_peer=True))
    if reason in TRY_AGAIN:
        expected = (State.ESTABLISHED, None)
    assert (pair.client.state, pair.client.loss) == expected


def test_opening_gives_up_at_its_own_timeout():
    pair = Pair()
    pair.client.patience, pair.server.diallable = 1, False
    pair.open(timeout=30)
    pair.run(29.9)
    assert pair.client.state is State.OPENING
    pair.run(0.2)
    assert (pair.client.state, pair.client.loss.reason) == (State.CLOSED, Reason.PATIENCE)


def test_the_opening_timeout_means_nothing_once_answered():
    pair = Pair()
    pair.open(timeout=30)
    pair.reconnect()
    pair.outage()
    pair.run(60)
    assert pair.client.state is State.ESTABLISHED


def test_an_opening_aborted_before_any_dial_is_closed_at_once():
    pair = Pair()
    pair.open()
    pair.client.abort()
    assert history(pair.client) == "OPENING CLOSED"


def test_an_opening_aborted_after_a_lost_answer_tells_the_peer():
    pair = Pair()
    open_unanswered(pair)
    pair.client.abort()
    pair.finish(within=1)
    assert pair.server.loss == Loss(Reason.ABORTED, by_peer=True)


def test_an_aborted_opening_without_a_timeout_does_not_dial_for_ever():
    pair = Pair()
    pair.client.patience = 100
    open_unanswered(pair)
    pair.client.diallable = pair.server.diallable = False
    pair.client.abort()
    pair.finish(within=101)
    assert pair.client.loss.reason is Reason.ABORTED


def test_a_half_close_leaves_the_other_direction_open():
    pair = Pair.connected()
    client, server = pair.ends
    client.write_eof()
    pair.run(60)
    server.write(payload(50))
    server.write_eof()
    pair.finish(within=1)
    pair.assert_complete()
    assert history(client) == "OPENING ESTABLISHED FIN_WAIT_1 FIN_WAIT_2 TIME_WAIT CLOSED"
    assert history(server) == "OPENING ESTABLISHED CLOSE_WAIT LAST_ACK CLOSED"


@pytest.mark.parametrize("goodbye", [End.write_eof, End.close])
def test_both_ends_may_close_at_once(goodbye):
    pair = Pair.connected()
    for end in pair.ends:
        goodbye(end)
    pair.finish(within=0.1)
    for end in pair.ends:
        assert State.CLOSING in end.states
        assert (end.loss, end.count(f.Closed)) == (None, 1)


@pytest.mark.parametrize("cut", [False, True])
def test_closing_with_data_unread_delivers_our_bytes_and_fails_the_peers(cut):
    pair = Pair.connected()
    client, server = pair.ends
    client.reading = False
    server.write(b"abc")
    pair.run(pair.delay)
    server.write(payload(50))
    client.write(payload(50))
    client.close()
    if cut:
        pair.link.cut()
    pair.finish(within=1)
    assert (server.got, server.at_eof, client.loss) == (client.written, True, None)
    assert (server.session.outbox.abandoned, server.session.outbox.delivered) == (True, 3)


@pytest.mark.parametrize("during_outage", [False, True])
def test_an_abort_reaches_the_peer_and_is_no_end_of_file(during_outage):
    pair = Pair.connected()
    client, server = pair.ends
    if during_outage:
        pair.outage()
    client.write(payload(50))
    client.write_eof()
    client.abort("enough")
    pair.run(60)
    pair.heal()
    pair.finish()
    assert client.loss == Loss(Reason.ABORTED, by_peer=False, detail="enough")
    assert str(server.loss) == "the peer aborted the stream (enough)"
    assert not server.at_eof


def test_a_loss_after_end_of_file_leaves_the_reader_every_byte():
    pair = Pair.connected()
    client, server = pair.ends
    server.reading = False
    client.write(b"whole")
    client.write_eof()
    client.abort()
    pair.finish()
    server.resume_reading()
    assert (server.got, server.at_eof, server.loss.reason) == (b"whole", True, Reason.ABORTED)


def lose_the_last_reply(pair):
    client, server = pair.ends
    client.write_eof()
    pair.run(1)
    server.write(b"last")
    server.write_eof()
    pair.run_until(lambda: client.at_eof)
    pair.outage()
    assert (client.state, server.state) == (State.TIME_WAIT, State.LAST_ACK)


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_lost_last_reply_does_not_spoil_a_complete_transfer(side):
    pair = Pair.connected()
    lose_the_last_reply(pair)
    pair.run(600)
    getattr(pair, side).diallable = True
    pair.finish()
    pair.assert_complete()
    assert pair.client.count(f.Closed) == 2


def test_time_wait_ends_with_patience_and_without_a_loss():
    pair = Pair()
    pair.client.patience = 100
    lose_the_last_reply(pair.connect())
    pair.finish(within=101)
    assert (pair.client.loss, pair.server.loss.reason) == (None, Reason.PATIENCE)


@pytest.mark.parametrize("side", ["client", "server"])
def test_the_shorter_patience_wins_and_counts_from_the_latest_outage(side):
    pair = Pair()
    getattr(pair, side).patience = 100
    pair.connect().outage()
    pair.run(90)
    pair.heal()
    pair.reconnect()
    pair.outage()
    pair.run(99)
    assert [end.state for end in pair.ends] == [State.ESTABLISHED] * 2
    pair.finish(within=2)
    assert [end.loss for end in pair.ends] == [Loss(Reason.PATIENCE, by_peer=False)] * 2


def test_patience_runs_out_on_a_black_hole_too():
    pair = Pair()
    pair.client.patience = 100
    pair.connect().link.hold()
    pair.client.diallable = pair.server.diallable = False
    pair.finish(within=125)
    assert [end.loss.reason for end in pair.ends] == [Reason.PATIENCE] * 2


def test_a_stream_that_ends_gives_back_what_its_windows_borrowed():
    pair = Pair.connected(wrap=1000, max_window=500)
    pair.client.write(payload(5000))
    pair.deliver()
    assert all(end.budget.left < BUDGET for end in pair.ends)
    pair.client.abort()
    pair.finish()
    assert all(end.budget.left == BUDGET for end in pair.ends)
