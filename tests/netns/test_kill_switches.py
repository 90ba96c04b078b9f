"""Routes that keep traffic off the uplinks while a VPN is down, or from a family that it lacks."""

import subprocess
import sys
import time

import pytest

from tests.needs import slow
from tests.netns.test_roaming import IPV6_ONLY, RATE
from tests.netns.test_uplinks import wait_until_on, with_backup

__all__ = ["with_backup"]

PEERS = {4: "10.1.9.9", 6: "fd00:1::999"}
NETWORKS = {4: "10.1.0.0/16", 6: "fd00:1::/64"}
OWN = {4: "100.85.0.1/24", 6: "fdeb::1/64"}
LIST_BACKUPS = """
import asyncio, sys
from mobistream import Identity
from mobistream.system.host import Host
from mobistream.links.manager import LinkManager

async def main():
    await (links := LinkManager(Host(), Identity.generate())).start([])
    print(*(",".join(links.monitor.backups_for(ip)) or "none" for ip in sys.argv[1:]))
    await links.aclose()

asyncio.run(main())
"""
COUNT_DIALS = """
table inet leaks {
    chain sent {
        type filter hook postrouting priority raw
        oifname { eth0, wwan0 } tcp flags & (syn | ack) == syn counter
    }
}
"""
ADDRESS = "address add {own} dev sink"
SWITCHES = {
    "a dummy": [ADDRESS, "route add default dev sink metric 1"],
    "a dummy without an address": ["route add default dev sink metric 1"],
    "a dummy in its own table": [ADDRESS, "route add default dev sink table 7", "rule add table 7"],
    "a dummy for one network": ["route add {network} dev sink"],
    "a tunnel without an address": ["route add default dev tun0 metric 1"],
    "a blackhole": ["route add blackhole default metric 1"],
    "unreachable": ["route add unreachable default metric 1"],
    "prohibit": ["route add prohibit default metric 1"],
    "a rule": ["rule add prohibit"],
    "all but the LAN": ["route add prohibit default metric 1", "route add {network} dev eth0"],
}


def switch_on(host, steps, family):
    """A kernel without the dummy driver has ifb, which has the same type and flags."""
    try:
        host.ip("link add sink up type dummy")
    except subprocess.CalledProcessError:
        host.ip("link add sink up type ifb")
    host.ip("tuntap add tun0 mode tun", "link set tun0 up")
    steps = (step.format(own=OWN[family], network=NETWORKS[family]) for step in steps)
    host.ip(*steps, family=family)


def backups(host):
    listed = host.run(sys.executable, "-c", LIST_BACKUPS, *PEERS.values())
    return dict(zip(PEERS, listed.split(), strict=True))


@pytest.mark.parametrize("family", PEERS)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_kill_switch_leaves_no_backup_for_its_family(lab, switch, family):
    host = lab.host("host", backup=True, ipv6=True)
    switch_on(host, SWITCHES[switch], family)
    assert backups(host) == dict.fromkeys(PEERS, "wwan0") | {family: "none"}


def test_a_tunnel_in_its_own_table_blocks_ipv6_whatever_its_metric(lab):
    host = lab.host("host", backup=True, ipv6=True)
    switch_on(host, ["route add default dev tun0 table 7 metric 2000000", "rule add table 7"], 6)
    assert backups(host) == {4: "wwan0", 6: "none"}


@pytest.mark.parametrize("route", ["default dev sink metric 2000000", "10.2.0.0/16 dev tun0"])
def test_a_route_that_does_not_take_the_peer_leaves_the_backup(lab, route):
    host = lab.host("host", backup=True, ipv6=True)
    switch_on(host, [f"route add {route}"], 4)
    assert backups(host) == {4: "wwan0", 6: "wwan0"}


@slow
@pytest.mark.parametrize("family", PEERS)
@pytest.mark.parametrize("switch", ["a dummy", "a dummy without an address", "a blackhole"])
def test_a_kill_switch_stops_a_stream_on_the_backup_until_it_is_lifted(with_backup, switch, family):
    pair, client = with_backup("client", IPV6_ONLY if family == 6 else {"nat": True})
    pair.flow(RATE)
    with client.host.black_hole("eth0"):
        wait_until_on(client, "wwan0")
        switch_on(client.host, SWITCHES[switch], family)
        pair.wait_for(state="resuming")
    client.host.nft(COUNT_DIALS)
    time.sleep(2)  # in which an uplink would have been dialled
    assert client.status.state == "resuming"
    assert "packets 0 " in client.host.run("nft", "list table inet leaks")
    client.host.ip("route delete default metric 1", family=family)
    pair.exchange()


@slow
def test_a_preferred_uplink_that_loses_its_carrier_is_no_kill_switch(lab, with_backup):
    pair, client = with_backup("client", {"nat": True})
    pair.flow(RATE)
    with client.host.black_hole("eth0"):
        wait_until_on(client, "wwan0")
        lab.router.ip(f"link set {client.host.router_port('eth0')} down")
        time.sleep(1.5)  # the kernel reports a lost carrier within a second
        pair.exchange()
        assert client.status.interface == "wwan0"
