"""Reaching a peer without the nameserver's help, on real networks."""

import subprocess
import sys

import pytest

from mobistream.ids import key_of
from mobistream.system import multicast
from tests import needs
from tests.netns.fleet import Pair
from tests.netns.namespace import wait_for
from tests.netns.programs import PIPES, Site
from tests.netns.test_roaming import IPV6_ONLY, RATE

SNIFFER = """
import socket, sys
sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
sock.bind((sys.argv[1], 0))
with open(sys.argv[2], "wb", buffering=0) as file:
    while True:
        file.write(sock.recv(1 << 16))
"""
NO_WAY_IN = """
table inet carrier { chain input { type filter hook input priority 0; tcp flags == syn drop; }; }
"""
JUNK = f"""
import random, socket, sys
sock, source = socket.socket(type=socket.SOCK_DGRAM), random.Random(0)
sock.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(sys.argv[1]))
for size in [0, 1, 40, 74, 509, 1400, 60000] * 1000:
    packet = (source.choice([b"mbq1", b"mba1"]) + source.randbytes(size))[: size + 4 * bool(size)]
    sock.sendto(packet, {(multicast.GROUPS[2], multicast.PORT)!r})
"""


def run(site, *arguments, **variables):
    words = [f"{name}={value}" for name, value in variables.items()]
    command = "env", *words, "mobistream", *arguments
    process = site.start(site.laptop, *command, **PIPES, stderr=subprocess.STDOUT)
    return process.communicate(b"hello")[0].decode()


def off_the_internet(lab, *hosts, **cable):
    for host in hosts:
        host.unplug()
    return lab.cable(*hosts, **cable)


@pytest.mark.parametrize("ipv4", [True, False], ids=["IPv4", "link-local IPv6"])
def test_a_stream_goes_on_over_a_lan_with_no_gateway(lab, connect, ipv4):
    pair = connect(lab.host("client"), lab.host("server"))
    for _ in range(2):
        device, _ = off_the_internet(lab, pair.client.host, pair.server.host, ipv4=ipv4)
        pair.exchange()
        assert {pair.client.status.found, pair.server.status.found} == {"lan", "incoming"}
        last = pair.client.host
        last.ip(f"link set {device} down")
    last.ip(f"link set {device} up")


def test_a_name_works_on_such_a_lan_which_learns_no_id_and_may_send_junk(lab):
    site = Site(lab)
    device, subnet = off_the_internet(lab, site.laptop, site.robot)
    site.laptop.start(sys.executable, "-c", SNIFFER, device, heard := lab.folder / "heard")
    site.serve_echo()
    wait_for(heard.exists, "the sniffer")
    assert run(site, "connect", "robot", "echo") == "hello"
    traffic = heard.read_bytes()
    assert b"mbq1" in traffic and b"mba1" in traffic
    for id in site.fleet.ids.values():
        assert id[:8].encode() not in traffic and key_of(id)[:8] not in traffic
    site.laptop.run(sys.executable, "-c", JUNK, f"{subnet}1")
    report = run(site, "doctor", "robot")
    assert "which it gave on the LAN, leads to the peer's key" in report


@needs.slow
def test_the_lan_is_left_alone_once_it_is_turned_off(lab):
    site = Site(lab)
    off_the_internet(lab, site.laptop, site.robot)
    site.serve_echo()
    words = "connect", "--open-timeout=2", "robot", "echo"
    assert "could not reach" in run(site, *words, "--no-lan")
    assert "could not reach" in run(site, *words, MOBISTREAM_LAN=0)
    assert run(site, *words) == "hello"


@pytest.mark.parametrize("server_nat", [False, True], ids=["direct", "relay"])
def test_an_ipv6_only_carrier_reaches_ipv4_through_nat64(lab, server_nat):
    needs.program("tayga", "tayga")
    lab.add_nat64("fd64::")
    client, server = lab.host("client", **IPV6_ONLY), lab.host("server", nat=server_nat)
    client.nft(NO_WAY_IN)  # Unlike a carrier's translator, tayga would pass dials from outside.
    pair = Pair(lab, client, server, nameserver_ipv6=False)
    pair.exchange()
    pair.wait_for(path="relay" if server_nat else "direct")
    client.move(**IPV6_ONLY)
    pair.exchange()
    assert pair.finish()


def test_a_session_between_two_home_routers_leaves_the_relay_after_each_move(lab, connect):
    (client, box), (server, other_box) = lab.host_at_home("client"), lab.host_at_home("server")
    pair = connect(client, server)
    pair.flow(RATE)
    for moving in box, other_box:
        pair.wait_for(path="direct", found="punch")
        moving.move()
        far = pair.server if moving is box else pair.client
        new = moving.addresses[0]
        wait_for(lambda: (far.status.remote_address or "").startswith(f"{new}:"), "a new link")  # noqa: B023
    pair.fleet.kill_nameserver()
    pair.exchange()
