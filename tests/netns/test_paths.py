"""Paths that drop large packets, and ports that a NAT forwards."""

import pytest

from mobistream.links.segments import SMALL, SMALLEST
from mobistream.protocol.addresses import Address
from tests.netns.namespace import wait_for
from tests.netns.test_roaming import IPV6_ONLY, RATE


@pytest.mark.parametrize(
    ("network", "role", "mtu", "limit", "direction", "segment_size"),
    [
        pytest.param(IPV6_ONLY, "client", 9000, 1500, "outbound", SMALL, id="data, IPv6"),
        pytest.param(
            {"nat": True}, "server", 1500, 576, "inbound", SMALLEST, id="handshake, relay"
        ),
    ],
)
def test_a_path_that_drops_large_packets_gets_small_segments(
    lab, connect, network, role, mtu, limit, direction, segment_size
):
    lab.mtu = mtu
    hosts = {name: lab.host(name, **network) for name in ("client", "server")}
    hosts[role].drop_over(limit, direction)
    pair = connect(**hosts)
    pair.wait_for(path="relay" if network.get("nat") else "direct")
    wait_for(lambda: max(hosts[role].segment_sizes()) <= segment_size, "only small segments")
    pair.exchange()


def test_a_published_port_is_dialled_at_each_address_that_the_router_has(lab, connect):
    client, server = lab.host("client", nat=True), lab.host("server", nat=True)
    server.publish(outside=17401, inside=7401)
    pair = connect(client, server)
    pair.flow(RATE)

    def is_direct():
        return pair.client.status.remote_address == str(Address(server.public_address, 17401))

    wait_for(is_direct, "a link to the published port")
    server.rebind()
    wait_for(is_direct, "a link to the router's new address")
    pair.exchange()
