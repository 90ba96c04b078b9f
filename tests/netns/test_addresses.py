"""Which of a real kernel's addresses are published, and what their ageing does to a link."""

import json
import subprocess
import sys

import pytest

from tests.netns.namespace import wait_for
from tests.netns.programs import PIPES, ask
from tests.netns.test_roaming import IPV6_ONLY, NO_HEARTBEAT, follow, wait_until_linked_from

# For each line of input, it prints what it publishes.
PUBLISHER = """
import asyncio, json, sys, mobistream
async def main():
    async with mobistream.Endpoint(listen=":7401") as endpoint:
        while await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(endpoint.addresses), flush=True)
asyncio.run(main())
"""
READER = """
import dataclasses, json, psutil, sys
from mobistream.system import interfaces
sys.platform = sys.argv[1]
print(json.dumps([dataclasses.astuple(address) for address in interfaces.addresses()]))
"""
# Every socket in it has a zone: the link's two ends, the forwarded port and the target.
ZONED = """
import asyncio, importlib, sys
from socket import create_connection
from mobistream import ANYONE, Endpoint, Identity
async def greet(reader, writer):
    writer.write(b"hello")
    writer.close()
async def main(ip):
    async with (
        await asyncio.start_server(greet, "::", 7),
        Endpoint(Identity.generate(), listen=f"[{ip}]:7401") as server,
        Endpoint(Identity.generate(), listen=None) as client,
    ):
        await server.expose(f"[{ip}]:7", "greet", allow=ANYONE)
        async with client.forward(f"{server.id}@{server.addresses[0]}", "greet", f"[{ip}]:7007"):
            reader, writer = await asyncio.open_connection(sock=create_connection((ip, 7007)))
            print(server.addresses[0], (await reader.read()).decode())
            writer.close()
importlib.import_module(sys.argv[1]).run(main(sys.argv[2]))
"""


@pytest.fixture(params=["netlink", "sandbox"])
def any_lab(lab, request):
    lab.netlink = request.param == "netlink"
    return lab


def publisher(host, *prefix):
    """A function that gives the IPs that an endpoint on `host` publishes now."""
    process = host.start(*prefix, sys.executable, "-c", PUBLISHER, **PIPES)
    return lambda: [each.rpartition(":")[0].strip("[]") for each in json.loads(ask(process, ""))]


def test_deprecated_addresses_and_bridges_crowd_out_no_good_address(any_lab):
    robot = any_lab.host("robot", **IPV6_ONLY)
    robot.ip("link add br0 up type bridge", "link add v0 up master br0 type veth peer name v1")
    robot.ip("link set v1 up", *(f"address add 172.16.{n}.1/24 dev br0" for n in range(40)))
    robot.plug("wlan0", ipv6=True)
    robot.ip(*(f"address add fd00:2::{n}/64 dev wlan0 preferred_lft 0" for n in range(1, 11)))
    published = publisher(robot)()
    assert set(published[:3]) == set(robot.addresses)
    assert published[3:] == [f"172.16.{n}.1" for n in range(5)]


def test_a_deprecated_address_is_published_last(any_lab):
    robot = any_lab.host("robot")
    robot.ip("address add fd00:2::1/64 dev eth0", "address add fd00:2::2/64 dev eth0")
    published = publisher(robot)
    for old, new in ("fd00:2::1", "fd00:2::2"), ("fd00:2::2", "fd00:2::1"):
        robot.ip(
            f"address change {new}/64 dev eth0 preferred_lft forever",
            f"address change {old}/64 dev eth0 preferred_lft 0",
        )
        expected = [*robot.addresses, new, old]
        wait_for(lambda: published() == expected, f"{old} to come last")  # noqa: B023


def test_a_labelled_address_is_published_and_one_without_a_carrier_is_not(any_lab):
    robot = any_lab.host("robot")
    robot.ip(
        "address add 10.2.0.1/24 dev eth0 label eth0:1",
        "address add 10.2.0.2/24 dev eth0 label eth0vip",
        "link add v0 up type veth peer name v1",
        "address add 10.3.0.1/24 dev v0 label v0:1",
        "address add fd00:3::1/64 dev v0",
    )
    assert publisher(robot)() == [*robot.addresses, "10.2.0.1", "10.2.0.2"]


def test_an_address_is_published_only_once_it_is_known_to_be_no_duplicate(any_lab):
    robot = any_lab.host("robot")
    robot.ip("link add v0 up type veth peer name v1", "link set v1 up")
    robot.run("sysctl", "net.ipv6.conf.v0.accept_dad=1", "net.ipv6.conf.eth0.accept_dad=1")
    robot.run("sysctl", "net.ipv6.conf.eth0.dad_transmits=1000")
    any_lab.router.ip(f"address add fd00:2::1/64 dev {robot.router_port()}")
    robot.ip("address add fd00:2::1/64 dev eth0", "address add fd00:2::2/64 dev eth0")
    wait_for(lambda: robot.run("ip", "address", "show", "dadfailed"), "the duplicate to be found")
    published = publisher(robot)
    assert published() == robot.addresses
    robot.ip("address add fd00:3::1/64 dev v0")
    wait_for(lambda: published() == [*robot.addresses, "fd00:3::1"], "the check to pass")


def test_with_neither_netlink_nor_proc_the_default_routes_addresses_are_followed(lab):
    lab.netlink, robot = False, lab.host("robot", ipv6=True)
    published = publisher(robot, "sh", "-c", 'mount -t tmpfs tmpfs /proc && exec "$@"', "sh")
    assert published() == robot.addresses
    robot.move(**IPV6_ONLY)
    wait_for(lambda: published() == robot.addresses, "the move to be noticed")


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_each_address_is_read_with_its_interface(lab, platform):
    robot = lab.host("robot", ipv6=True)
    robot.ip("address add fe80::5/64 dev eth0")
    found = json.loads(robot.run(sys.executable, "-c", READER, platform))
    for ip in *robot.addresses, "fe80::5":
        assert [ip, "eth0", False] in found
    assert ["127.0.0.1", "lo", False] in found


@pytest.mark.parametrize("successor", ["temporary", "renumbered", "on a bridge"])
def test_a_link_outlasts_the_deprecation_of_its_address_but_not_its_removal(
    lab, connect, successor
):
    client, server = lab.host("client", **IPV6_ONLY), lab.host("server", **IPV6_ONLY)
    [old], new = client.addresses, "fd00:1::8000" if successor == "temporary" else "fd00:2::1"
    pair = connect(client, server, **NO_HEARTBEAT)
    follow(pair)
    pair.exchange()
    resumes = [end.status.resumes for end in pair.ends]
    lab.router.ip(f"route add {new} via {old} dev {client.router_port()} onlink")
    client.ip("link add v0 up type veth peer name v1", "link set v1 up")
    device = "v0" if successor == "on a bridge" else "eth0"
    client.ip(f"address add {new} dev {device}")
    pair.exchange()
    client.ip(f"address change {old} dev eth0 preferred_lft 0")
    assert f"src {new} " in client.run("ip", "route", "get", server.addresses[0])
    pair.exchange()
    client.ip("link add br0 up type bridge")  # a later event
    pair.exchange()
    assert [end.status.resumes for end in pair.ends] == resumes
    client.ip(f"address delete {old}/128 dev eth0")
    wait_until_linked_from(pair.client, new)


@pytest.mark.parametrize(("loop", "zone"), [("asyncio", "v0"), ("uvloop", "v0"), ("uvloop", 9)])
def test_a_link_local_address_works_with_its_zone(lab, loop, zone):
    robot = lab.host("robot")
    robot.ip("link add v0 index 9 up type veth peer name v1", "link set v1 up")
    # The first interface has the same address, and would be a guess's choice.
    robot.ip("address add fe80::5/64 dev eth0", "address add fe80::5/64 dev v0")
    output = robot.run(sys.executable, "-c", ZONED, loop, f"fe80::5%{zone}")
    assert output == f"[fe80::5%{zone}]:7401 hello\n"


@pytest.mark.parametrize("zone", ["nosuch0", "999", "9" * 30])
def test_a_zone_that_names_no_interface_gets_one_line(lab, zone):
    command = sys.executable, "-m", "mobistream", "serve", f"--listen=[fe80::5%{zone}]:7401", "a=7"
    serve = lab.host("robot").start(*command, stderr=subprocess.PIPE, text=True)
    [line] = serve.communicate()[1].splitlines()
    assert f"cannot listen on [fe80::5%{zone}]:7401: No such device" in line
