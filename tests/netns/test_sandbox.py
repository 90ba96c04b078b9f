"""Where netlink sockets are forbidden, everything runs, and moves are found by polling."""

import subprocess
import sys

import pytest

from tests.needs import slow
from tests.netns.fleet import Fleet
from tests.netns.host import GATEWAY
from tests.netns.programs import PIPES, ask
from tests.netns.test_roaming import (
    IPV6_ONLY,
    NO_HEARTBEAT,
    follow,
    let_fall_idle,
    wait_until_linked_from,
)

MOBISTREAM = sys.executable, "-m", "mobistream"
ECHO_SERVER = """
import socketserver
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            self.wfile.write(line)
socketserver.ThreadingTCPServer(("127.0.0.1", 7), Echo).serve_forever()
"""
ECHO_CLIENT = "bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/7007; cat <&3 & cat >&3"


@pytest.fixture
def lab(lab):
    lab.netlink = False
    return lab


def test_the_sandbox_forbids_netlink_to_c_libraries_too(lab):
    listing = lab.host("robot").start("ip", "address", stderr=subprocess.PIPE, text=True)
    assert "Address family not supported" in listing.communicate()[1]


def test_every_command_runs_and_streams_follow_a_move_of_both_ends(lab):
    laptop, robot = lab.host("laptop"), lab.host("robot", ipv6=True)
    fleet = Fleet(lab, laptop, robot, verbose=True)

    def start(host, *arguments):
        return host.start(*MOBISTREAM, *arguments, env=fleet.environment(host), **PIPES)

    robot.start(sys.executable, "-c", ECHO_SERVER)
    robot.wait_for_port(7)
    start(robot, "serve", f"--allow={fleet.ids[laptop]}", "echo=7")
    start(laptop, "forward", fleet.ids[robot], "7007=echo")
    laptop.wait_for_port(7007)
    clients = (
        start(laptop, "connect", fleet.ids[robot], "echo"),
        laptop.start(*ECHO_CLIENT, **PIPES),
    )
    assert [ask(client, "before") for client in clients] == ["before"] * 2
    lab.move(laptop, robot, ipv6=True)
    assert [ask(client, "after") for client in clients] == ["after"] * 2

    doctor = start(laptop, "doctor", fleet.ids[robot], "echo")
    report = doctor.communicate()[0].decode()
    assert doctor.returncode == 0, report
    assert ", ".join(laptop.addresses) in report


@pytest.mark.parametrize("network", [{}, IPV6_ONLY], ids=["ipv4", "ipv6"])
@slow
def test_an_idle_stream_follows_a_move(lab, connect, network):
    client, server = lab.host("client", **network), lab.host("server", **network)
    pair = connect(client, server, **NO_HEARTBEAT)
    let_fall_idle(pair)
    server.move(**network)
    follow(pair)
    pair.exchange()


def test_an_idle_stream_follows_a_route_to_its_peer_alone(lab, connect):
    client, server = lab.host("client", nat=True), lab.host("server")
    [home] = client.addresses
    client.plug("vpn0", nat=True, default_route=False)
    pair = connect(client, server, **NO_HEARTBEAT)
    wait_until_linked_from(pair.client, home)
    let_fall_idle(pair)
    client.ip(f"route add {server.addresses[0]} via {GATEWAY[4]} dev vpn0 onlink")
    follow(pair)
