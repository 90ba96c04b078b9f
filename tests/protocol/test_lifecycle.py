"""How a session starts and ends, and the timers behind that."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.addresses import AddressUpdate
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Dropped, Interrupted, Lifecycle, Phase, Resumed
from tests.protocol.pair import BUDGET, SHUTDOWN, End, Pair, payload

PEER_SHUT_DOWN = Loss(Reason.SHUTDOWN, by_peer=True)


def start_unanswered(pair):
    """The server takes the session, but its answer never arrives."""
    pair.server.cut_at = 1
    pair.start()
    pair.client.write(b"early")
    pair.run_until(lambda: pair.server.carried)


def test_a_start_repeated_after_a_lost_answer_yields_one_session():
    pair = Pair()
    pair.client.diallable = False
    start_unanswered(pair)
    pair.server.write(b"hello")
    pair.deliver()
    assert [frame.state.number for frame in pair.client.frames(f.Start)] == [1, 2]
    assert (pair.client.data_sent, pair.server.got) == ([b"early"] * 2, b"early")


def test_a_resume_that_overtakes_the_answer_stands_for_it():
    pair = Pair()
    start_unanswered(pair)
    pair.server.diallable = False
    pair.reconnect()
    pair.client.dial()
    assert (pair.client.count(f.Start), pair.client.count(f.Resume)) == (1, 1)


@pytest.mark.parametrize("reason", Reason)
def test_a_refusal_is_final(reason):
    pair = Pair()
    pair.server.refusal = reason
    pair.start()
    pair.run(1)
    assert (pair.client.state, pair.client.loss) == (Lifecycle.CLOSED, Loss(reason, by_peer=True))
    assert len(pair.links) == 1


def test_a_refusal_means_nothing_once_another_link_carries_the_session():
    pair = Pair.connected()
    client, server = pair.ends
    pair.outage()
    refused = client.dial()
    refused.hold()
    server.dial()
    pair.reconnect()
    client.session.received(refused, [f.Close(Reason.UNKNOWN_STREAM)], pair.now)
    client.write(b"hello")
    pair.deliver()
    assert client not in refused.open_at


def test_each_change_of_link_and_phase_is_an_event():
    pair = Pair.connected()
    old = pair.link
    pair.outage()
    new = pair.client.dial()
    pair.reconnect()
    pair.client.give_up()
    assert pair.client.events == [
        Dropped(old),
        Interrupted(),
        Phase.DISCONNECTED,
        Phase.RESUMING,
        Resumed(new),
        Phase.CONNECTED,
        Phase.CLOSED,
    ]


def test_notices_are_passed_on_unread():
    pair = Pair.connected()
    notices = [AddressUpdate(1, (), 7401), f.Query((bytes(16),)), f.Dead(())]
    pair.client.inject(*notices)
    pair.run(pair.delay)
    assert pair.server.events == notices


def test_a_session_closed_after_a_lost_answer_tells_the_peer():
    pair = Pair()
    start_unanswered(pair)
    pair.client.close()
    pair.finish(within=1)
    assert pair.server.loss == PEER_SHUT_DOWN


def test_a_session_closed_after_a_lost_answer_does_not_dial_for_ever():
    pair = Pair()
    pair.client.patience = 100
    start_unanswered(pair)
    pair.client.diallable = pair.server.diallable = False
    pair.client.close()
    pair.finish(within=101)
    assert pair.client.loss == SHUTDOWN


def test_a_closing_end_keeps_a_silent_link_that_has_none_of_its_data():
    pair = Pair.connected()
    client, server = pair.ends
    pair.outage()
    client.write(b"lost")
    client.close()
    link = client.dial()
    pair.run_until(lambda: client.phase is Phase.CONNECTED)
    client.diallable = server.diallable = False
    link.hold()
    pair.run(5)
    assert (client.phase, client.link) == (Phase.SILENT, link)


def test_a_close_with_a_time_limit_stops_trying_then():
    pair = Pair.connected()
    pair.outage()
    pair.client.close(by=pair.now + 30)
    pair.run(29.9)
    assert pair.client.state is Lifecycle.CLOSING
    pair.run(0.2)
    assert (pair.client.state, pair.client.loss) == (Lifecycle.CLOSED, SHUTDOWN)


@pytest.mark.parametrize("goodbye", [End.drain, End.close])
def test_both_ends_may_close_at_once(goodbye):
    pair = Pair.connected()
    for end in pair.ends:
        end.write(payload(50))
        goodbye(end)
    pair.finish(within=1)
    for end in pair.ends:
        assert (end.loss, end.count(f.Close), end.got) == (SHUTDOWN, 1, b"")


@pytest.mark.parametrize("during_outage", [False, True])
def test_draining_delivers_all_that_was_written_before_the_close(during_outage):
    pair = Pair.connected()
    client, server = pair.ends
    if during_outage:
        pair.outage()
    client.write(payload(50))
    client.drain()
    assert (client.state, client.session.room) == (Lifecycle.DRAINING, 0)
    pair.run(60)
    pair.heal()
    pair.finish()
    assert (server.got, server.loss, client.loss) == (client.written, PEER_SHUT_DOWN, SHUTDOWN)


def test_a_close_during_an_outage_reaches_the_peer_with_no_data_before_it():
    pair = Pair.connected()
    client, server = pair.ends
    pair.outage()
    client.write(payload(50))
    client.close(Loss(Reason.NOT_ALLOWED, False, "revoked"))
    pair.run(60)
    pair.heal()
    pair.finish()
    assert str(server.loss) == "the peer does not allow that identity (revoked)"
    assert client.data_sent == []


def test_a_close_cuts_draining_short_and_the_first_reason_stays():
    pair = Pair.connected()
    client, server = pair.ends
    client.write(payload(50))
    client.drain()
    client.close(Loss(Reason.LINGER, by_peer=False))
    pair.finish()
    assert (len(server.got), server.loss) == (pair.window, PEER_SHUT_DOWN)


def test_giving_up_says_why_once_and_waits_for_nothing():
    pair = Pair.connected()
    pair.client.give_up()
    assert (pair.client.state, pair.client.sent) == (Lifecycle.CLOSED, [f.Close(Reason.SHUTDOWN)])
    pair.finish(within=2 * pair.delay)
    assert pair.server.loss == PEER_SHUT_DOWN


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_close_that_is_lost_is_said_again_on_the_next_link(side):
    pair = Pair.connected()
    pair.client.write(b"last")
    pair.client.drain()
    pair.outage()
    pair.run(600)
    getattr(pair, side).diallable = True
    pair.finish()
    assert (pair.server.got, pair.client.count(f.Close)) == (b"last", 2)


def test_a_close_that_falls_into_a_black_hole_is_missed_within_seconds():
    pair = Pair.connected()
    pair.link.hold()
    pair.client.close()
    pair.finish(within=2)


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
    assert [end.state for end in pair.ends] == [Lifecycle.OPEN] * 2
    pair.finish(within=2)
    assert [end.loss for end in pair.ends] == [Loss(Reason.PATIENCE, by_peer=False)] * 2


def test_patience_runs_out_on_a_black_hole_too():
    pair = Pair()
    pair.client.patience = 100
    pair.connect().link.hold()
    pair.client.diallable = pair.server.diallable = False
    pair.finish(within=125)
    assert [end.loss.reason for end in pair.ends] == [Reason.PATIENCE] * 2


def test_a_session_that_ends_gives_back_what_its_window_borrowed():
    pair = Pair.connected(wrap=1000, max_window=500)
    pair.client.write(payload(5000))
    pair.deliver()
    assert pair.client.budget.left < BUDGET
    pair.client.close()
    assert pair.client.budget.left == BUDGET
