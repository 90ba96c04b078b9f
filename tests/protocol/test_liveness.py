"""Telling a quiet link from a dead one."""

import pytest

from mobistream.protocol import frames as f
from tests.protocol.pair import Pair, payload


@pytest.mark.parametrize(
    ("client", "server", "period"), [(None, None, 15), (5, None, 5), (5, 60, 60), (60, 5, 60)]
)
def test_the_longer_heartbeat_wins_and_one_ends_pings_serve_both(client, server, period):
    pair = Pair()
    pair.client.heartbeat, pair.server.heartbeat = client, server
    pair.connect().run(10.5 * period)
    assert (pair.client.sent, pair.server.sent) == ([f.Ping()] * 10, [f.Pong()] * 10)


def test_an_idle_black_hole_is_found_by_the_heartbeat():
    pair = Pair.connected()
    pair.link.hold()
    pair.run(15)
    assert len(pair.links) == 1
    pair.run(1)
    assert pair.link is pair.links[1]


@pytest.mark.parametrize("undiallable", ["client", "server"])
def test_sender_and_receiver_each_find_a_black_hole_under_a_flow_within_seconds(undiallable):
    pair = Pair.connected()
    getattr(pair, undiallable).diallable = False
    pair.client.write(payload(100))
    pair.run(0.05)
    pair.link.hold()
    pair.deliver(within=2)
    assert len(pair.links) == 2


def test_the_end_of_lazy_data_raises_no_question():
    pair = Pair.connected(wrap=43, window=40)
    pair.client.write(b"hi")
    pair.run(pair.delay)
    pair.server.write(b"ho", lazily=True)
    pair.run(0.2)
    pair.client.sent.clear()
    pair.run(10)
    assert pair.client.count(f.Ping) == 0


def test_a_probe_of_a_live_link_costs_one_ping():
    pair = Pair.connected()
    pair.client.probe()
    pair.run(5)
    assert (pair.client.sent, len(pair.links)) == ([f.Ping()], 1)


def test_a_probe_of_a_dead_link_waits_for_no_timer():
    pair = Pair.connected()
    pair.link.hold()
    pair.client.probe()
    pair.run(6.1 * pair.delay)  # TCP, TLS and resume
    assert pair.link is pair.links[1]


def test_the_wait_for_an_answer_grows_until_a_slow_peer_gets_through():
    pair = Pair.connected()
    pair.outage()
    client, server = pair.ends
    for _ in range(4):
        link = client.dial()
        link.out_of(server).hold()
        pair.at(pair.now + 2, link.out_of(server).release)
        pair.run_until(lambda: not client.session.is_dialling)
        if client.link:
            break
    assert client.link and client.count(f.Resume) == 3


def test_a_peer_that_asks_and_never_reads_is_not_answered_into_a_full_link():
    pair = Pair.connected()
    pair.room = 0
    pair.client.inject(*[f.Ping()] * 100)
    pair.run(0.1)
    assert pair.server.sent == []
    pair.room = 1000
    pair.server.pump()
    assert pair.server.sent == [f.Pong()]
