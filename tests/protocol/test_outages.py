"""What networks do to streams, and what must come of it."""

import itertools

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.lifecycle import State
from mobistream.protocol.reasons import Reason
from mobistream.protocol.resume import Phase
from tests.protocol.pair import End, Pair, payload


def test_ten_buffers_written_during_an_outage_wait_and_then_all_arrive():
    pair = Pair.connected()
    pair.outage()
    pair.client.write(payload(10 * pair.window))
    pair.run(600)
    assert pair.client.session.outbox.unsent == 10 * pair.window  # what holds `drain()` back
    pair.heal()
    pair.deliver()
    assert pair.server.got == pair.client.written


def test_a_backlog_crosses_a_slow_link_that_never_lasts_for_a_checkpoint():
    pair = Pair.connected(wrap=60_000, window=50_000, rate=2000)
    pair.client.write(payload(100_000))
    for _ in range(25):
        pair.run(3)
        pair.links[-1].cut()
    assert pair.server.got == pair.client.written
    assert pair.client.carried < 1.1 * 100_000


def converse(pair, goodbye):
    """From the first byte of the opening to the last of the close."""
    client, server = pair.ends
    pair.open()
    pair.run_until(lambda: client.state is not State.OPENING)
    client.write(payload(25, seed=1))
    client.write_eof()
    pair.run_until(lambda: server.got)
    server.write(payload(25, seed=2))
    if goodbye is End.close:
        pair.run_until(lambda: server.at_eof)
    goodbye(server)
    pair.finish()
    pair.assert_complete()


def cuts(prepare, side):
    """Pairs that are to be cut at each offset in turn, until the cut falls beyond the end."""
    for offset in itertools.count(1):
        pair = prepare()
        end = getattr(pair, side)
        end.cut_at = cut_at = end.carried + offset
        yield pair, end
        if end.carried < cut_at:
            assert offset > 100
            return


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize(
    ("noticed", "goodbye"), [(True, End.write_eof), (True, End.close), (False, End.write_eof)]
)
def test_a_cut_at_any_byte_from_opening_to_close_loses_nothing(side, noticed, goodbye):
    for pair, end in cuts(Pair, side):
        end.cut_noticed_by = None if noticed else []
        converse(pair, goodbye)


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_cut_at_any_byte_of_a_resume_and_what_follows_loses_nothing(side):
    def just_cut():
        pair = Pair.connected()
        for seed, end in enumerate(pair.ends):
            end.write(payload(20, seed))
            end.write_eof()
        pair.run(1.5 * pair.delay)
        pair.link.cut()
        return pair

    for pair, _ in cuts(just_cut, side):
        pair.finish()
        pair.assert_complete()


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_saturated_slow_link_is_left_alone(both_ways):
    # A request waits 20 seconds behind the data before it.
    pair = Pair.connected(wrap=60_000, window=50_000, rate=2500, room=50_000)
    pair.client.write(payload(100_000))
    if both_ways:
        pair.server.write(payload(100_000))
    pair.deliver(within=120)
    assert len(pair.links) == 1


def test_a_stalled_reader_causes_no_resume():
    pair = Pair.connected()
    pair.server.reading = False
    pair.client.write(payload(100))
    pair.run(600)
    pair.server.resume_reading()
    pair.deliver()
    assert len(pair.links) == 1


def test_a_link_that_recovers_from_a_delay_spike_before_any_dial_succeeds_is_kept():
    pair = Pair.connected()
    pair.client.diallable = pair.server.diallable = False
    pair.link.hold()
    pair.client.write(payload(100))
    pair.run(5)
    assert pair.client.session.phase is Phase.USER_RESUME
    pair.link.release()
    pair.run(2 * pair.delay)
    pair.heal()
    pair.deliver()
    pair.run(60)
    assert len(pair.links) == 1


@pytest.mark.parametrize("reason", [Reason.RESTARTED, Reason.UNKNOWN_STREAM])
def test_a_restart_of_the_server_is_a_loss_and_not_an_end_of_file(reason):
    pair = Pair.connected()
    client, server = pair.ends
    client.write(b"held")
    pair.run(1)
    client.write(b"lost")
    link, server.session, server.refusal = pair.link, None, reason
    link.cut(noticed_by=[])
    pair.run_until(lambda: client.state is State.CLOSED, within=2)
    assert (client.loss.reason, client.at_eof) == (reason, False)
    assert client.session.outbox.delivered == 4


def test_a_resume_wins_over_a_link_that_looks_alive_and_its_late_failure_is_ignored():
    pair = Pair.connected()
    client, server = pair.ends
    old = pair.link
    old.hold()
    client.write(payload(20))
    new = client.dial()
    pair.reconnect()
    server.session.received(old, [b"late", f.Abort(Reason.ABORTED, "", 0)], pair.now)
    server.on_broken(old)
    pair.deliver()
    assert pair.link is new and server.loss is None


@pytest.mark.parametrize("noticed_by", ["client", "server"])
@pytest.mark.parametrize("undiallable", ["client", "server"])
def test_an_error_at_one_end_leads_to_a_resume_whichever_end_can_dial(noticed_by, undiallable):
    pair = Pair.connected()
    getattr(pair, undiallable).diallable = False
    pair.link.cut(noticed_by=[getattr(pair, noticed_by)])
    pair.client.write(payload(30, seed=1))
    pair.server.write(payload(30, seed=2))
    pair.deliver(within=3)
    assert pair.link.dialler.name == undiallable


def test_a_long_reply_follows_a_request_a_half_close_and_a_cut():
    pair = Pair.connected()
    client, server = pair.ends
    client.write(b"GET")
    client.write_eof()
    pair.run_until(lambda: server.at_eof)
    pair.link.cut()
    server.write(payload(1000))
    server.close()
    pair.finish()
    pair.assert_complete()
    assert server.count(f.Eof) == client.count(f.Eof) == 1
