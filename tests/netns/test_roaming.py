"""Addresses and routes really change under running programs, and nobody calls `migrate()`."""

import time

import pytest

from mobistream.protocol.addresses import Address
from mobistream.protocol.liveness import PING_AFTER_FLOW
from tests.netns.fleet import Pair
from tests.netns.host import GATEWAY
from tests.netns.namespace import wait_for

RATE = 200_000
IPV6_ONLY = {"ipv4": False, "ipv6": True}
# With this, an idle stream that resumes has noticed the move itself, and not the silence.
NO_HEARTBEAT = {"heartbeat": 3600}


@pytest.fixture
def client(lab):
    return lab.host("client")


@pytest.fixture
def server(lab):
    return lab.host("server")


def wait_until_linked_from(end, ip):
    def linked():
        status = end.status
        return (
            status.state == "connected" and Address.parse(status.local_address or ":0").host == ip
        )

    wait_for(linked, f"the {end.host.label} to have a link from {ip}")


def follow(pair):
    """Wait for a direct link between the addresses that the hosts now prefer."""
    for end in pair.ends:
        wait_until_linked_from(end, end.host.addresses[0])


def let_fall_idle(pair):
    """Wait until the ping that follows data has come and gone, as it too would show a move."""
    pair.wait_for(unacked=0)
    traffic = pair.client.host.meter()

    def quiet():
        before = traffic()
        time.sleep(1.2 * PING_AFTER_FLOW)
        return traffic() == before

    wait_for(quiet, "the link to fall idle")


def test_a_busy_stream_follows_the_client_the_server_and_both(lab, client, server, connect):
    pair = connect(client, server)
    pair.flow(RATE)
    for movers in [client], [server], [client, server], [server, client]:
        lab.move(*movers)
        pair.exchange()
        follow(pair)


def test_a_new_network_may_come_before_the_old_one_goes(client, server, connect):
    pair = connect(client, server)
    pair.flow(RATE)
    resumes = pair.client.status.resumes
    client.plug("wlan0")
    # Either end's dial may win, and the server's may go to the old address, which still works.
    wait_for(lambda: pair.client.status.resumes > resumes, "the new route to be noticed")
    pair.exchange()
    client.unplug("eth0")
    pair.exchange()
    follow(pair)


def test_an_idle_stream_follows_moves_and_works_afterwards(lab, client, server, connect):
    pair = connect(client, server, **NO_HEARTBEAT)
    let_fall_idle(pair)
    for movers in [server], [client], [client, server]:
        lab.move(*movers)
    follow(pair)
    pair.exchange()


@pytest.mark.parametrize("direction", ["inbound", "outbound"])
def test_a_one_way_black_hole_is_noticed_and_outlasted(client, server, connect, direction):
    pair = connect(client, server)
    pair.flow(RATE)
    with client.black_hole(inbound=direction == "inbound", outbound=direction == "outbound"):
        pair.wait_for(state="resuming")
    pair.exchange()
    pair.wait_for(state="connected")


def test_a_stream_goes_from_ipv4_only_to_ipv6_only_and_back(lab, client, connect):
    server = lab.host("server", ipv6=True)
    pair = connect(client, server)
    pair.flow(RATE)
    for network in IPV6_ONLY, {}:
        client.move(**network)
        pair.exchange()
        wait_until_linked_from(pair.client, client.addresses[0])


def test_ends_that_share_no_family_meet_at_the_relay(client, server, connect):
    pair = connect(client, server)
    server.move(**IPV6_ONLY)
    pair.exchange()
    pair.wait_for(path="relay")
    client.move(**IPV6_ONLY)
    follow(pair)


def test_a_vpn_that_changes_routes_and_no_address_is_followed(client, server, connect):
    [home] = client.addresses
    client.plug("vpn0", default_route=False)
    pair = connect(client, server, **NO_HEARTBEAT)
    wait_until_linked_from(pair.client, home)
    let_fall_idle(pair)
    halves = "0.0.0.0/1", "128.0.0.0/1"
    with client.black_hole("eth0"):  # its kill switch
        client.ip(*(f"route add {half} via {GATEWAY[4]} dev vpn0 onlink" for half in halves))
        follow(pair)
        pair.exchange()


def test_bridges_and_interfaces_that_come_and_go_cause_no_resume(lab, client, server, connect):
    def add_bridges(host):
        for n in range(10):
            host.ip(f"link add br{n} up type bridge", f"address add 172.16.{n}.1/24 dev br{n}")

    add_bridges(server)
    pair = connect(client, server)
    follow(pair)
    pair.exchange()
    resumes = [end.status.resumes for end in pair.ends]
    pair.flow(RATE)
    add_bridges(client)  # with the same addresses, as with Docker
    for host in client, server:
        host.ip("link add veth0 up type veth peer name veth1", "link set veth0 master br0")
        pair.exchange()
        host.ip("link delete veth0", "link delete br0")
        pair.exchange()
    assert [end.status.resumes for end in pair.ends] == resumes

    lab.move(client, server)  # the one real address is not crowded out
    follow(pair)


def test_ends_that_boot_offline_meet_once_they_have_a_network(lab, client, server):
    client.unplug()
    server.unplug()
    pair = Pair(lab, client, server, verbose=True)
    assert [end.status.state for end in pair.ends] == ["opening", "opening"]
    client.plug()
    server.plug()
    pair.exchange()
    assert pair.finish()


def test_either_end_can_move_while_the_nameserver_is_down(lab, client, server, connect):
    pair = connect(client, server)
    pair.fleet.kill_nameserver()
    for mover in server, client, server:
        mover.move()
        pair.exchange()
        follow(pair)

    lab.move(client, server)  # but not both
    pair.wait_for(state="resuming")
    pair.fleet.start_nameserver()
    follow(pair)


def test_two_nats_are_crossed_by_the_relay_until_one_end_leaves_its_own(lab, connect):
    client, server = lab.host("client", nat=True), lab.host("server", nat=True)
    pair = connect(client, server)
    pair.flow(RATE)
    pair.wait_for(path="relay")

    server.rebind()
    pair.exchange()
    pair.wait_for(path="relay")

    client.plug("wlan0", default_route=False)  # which leaves the relayed link intact
    pair.wait_for(path="direct")
    pair.exchange()
