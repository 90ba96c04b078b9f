"""What networks do to sessions, and what must come of it."""

import pytest

from mobistream.protocol import frames as f
from mobistream.protocol.reasons import Loss, Reason
from mobistream.protocol.session import Lifecycle, Phase
from tests.protocol.pair import Pair, cuts, payload


def test_ten_windows_written_during_an_outage_wait_and_then_all_arrive():
    pair = Pair.connected()
    pair.outage()
    pair.client.write(payload(10 * pair.window))
    pair.run(600)
    assert pair.client.session.buffer.unsent and not pair.client.session.room
    pair.heal()
    pair.deliver()
    assert pair.server.got == pair.client.written


@pytest.mark.parametrize("side", ["client", "server"])
def test_a_backlog_crosses_a_slow_link_that_never_lasts_for_a_checkpoint(side):
    pair = Pair.connected(wrap=60_000, window=50_000, rate=2000)
    getattr(pair, side).diallable = False
    pair.client.write(payload(100_000))
    for _ in range(25):
        pair.run(3)
        pair.links[-1].cut()
    assert pair.server.got == pair.client.written
    assert pair.client.carried < 1.1 * 100_000


def converse(pair):
    """From the first byte of the start to the last of the close."""
    client, server = pair.ends
    pair.start()
    client.write(payload(25, seed=1))
    pair.run_until(lambda: server.got)
    server.write(payload(25, seed=2))
    pair.run_until(lambda: server.got == client.written)
    server.drain()
    pair.finish()
    assert (client.got, client.loss) == (server.written, Loss(Reason.SHUTDOWN, by_peer=True))


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize("noticed", [True, False])
def test_a_cut_at_any_byte_from_start_to_close_loses_nothing(side, noticed):
    for pair, end in cuts(Pair, side):
        end.cut_noticed_by = None if noticed else []
        converse(pair)


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize("diallers", ["client", "server", "client server"])
def test_a_cut_at_any_byte_of_a_resume_and_the_data_behind_it_loses_nothing(side, diallers):
    def just_dialled():
        pair = Pair.connected()
        for seed, end in enumerate(pair.ends):
            end.write(payload(3, seed))
        pair.run(1.5 * pair.delay)
        pair.link.cut()
        for seed, end in enumerate(pair.ends):
            end.write(payload(20, seed))
        for name in diallers.split():
            getattr(pair, name).dial()
        return pair

    for pair, _ in cuts(just_dialled, side):
        pair.settle()
        assert [end.loss for end in pair.ends] == [None, None]


@pytest.mark.parametrize("both_ways", [False, True])
def test_a_saturated_slow_link_is_left_alone(both_ways):
    # A request waits 20 seconds behind the data before it.
    pair = Pair.connected(wrap=60_000, window=50_000, rate=2500, room=50_000)
    pair.client.write(payload(100_000))
    if both_ways:
        pair.server.write(payload(100_000))
    pair.deliver(within=120)
    assert len(pair.links) == 1


def test_a_link_that_recovers_from_a_delay_spike_before_any_dial_succeeds_is_kept():
    pair = Pair.connected()
    pair.client.diallable = pair.server.diallable = False
    pair.link.hold()
    pair.client.write(payload(100))
    pair.run(5)
    assert pair.client.phase is Phase.SILENT
    pair.link.release()
    pair.run(2 * pair.delay)
    pair.heal()
    pair.deliver()
    pair.run(60)
    assert len(pair.links) == 1


@pytest.mark.parametrize("reason", [Reason.RESTARTED, Reason.UNKNOWN_STREAM])
def test_a_restart_of_the_server_is_a_loss(reason):
    pair = Pair.connected()
    client, server = pair.ends
    client.write(b"held")
    pair.run(1)
    client.write(b"lost")
    link, server.session, server.refusal = pair.link, None, reason
    link.cut(noticed_by=[])
    pair.run_until(lambda: client.state is Lifecycle.CLOSED, within=2)
    assert (client.loss.reason, client.session.is_settled) == (reason, False)


def test_a_resume_wins_over_a_link_that_looks_alive_and_its_late_failure_is_ignored():
    pair = Pair.connected()
    client, server = pair.ends
    old = pair.link
    old.hold()
    client.write(payload(20))
    new = client.dial()
    pair.reconnect()
    server.session.received(old, [b"late", f.Close(Reason.ABORTED)], pair.now)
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
