import asyncio
import logging
import os

import pytest

from mobistream import Endpoint, Identity, blocking
from mobistream.links.monitor import LOOK_UP_EVERY, RETRY_AFTER
from mobistream.protocol.addresses import Address
from mobistream.testing import World
from tests.cli.processes import Command
from tests.loopback import endpoint
from tests.nameserver.support import echoes, serve_echo
from tests.networks.proxies import Isolated, Scripted, carry_to, nameserver

one_loop, virtual = pytest.mark.one_loop, pytest.mark.virtual


def recorded(listing, id):
    return [str(each) for owner, record, _ in listing if owner == id for each in record.addresses]


@pytest.mark.parametrize(
    ("advertise", "cause"),
    [
        ("robot.example", "bad address to advertise: 'robot.example' lacks a port"),
        ("http://robot:1", "bad address to advertise: 'http://robot:1' is no address"),
        (":65536", "above 65535"),
        (":0", "nobody can dial port 0"),
        ("0.0.0.0:7401", "no other machine can dial it: give the outside address, or :7401"),
        ("[fe80::1]:1", "no other machine can dial it"),
        ("224.0.0.1:1", "no other machine can dial it"),
        ([":1", ":2"], "only one port can be advertised without a host"),
        ([f"192.0.2.1:{port}" for port in range(1, 10)], "at most 8 addresses"),
    ],
)
def test_a_bad_address_gets_an_error_that_names_the_cause(advertise, cause):
    with pytest.raises(ValueError, match=cause):
        endpoint(advertise=advertise)


def test_an_endpoint_that_does_not_listen_has_nothing_to_advertise():
    with pytest.raises(ValueError, match="listens on no port"):
        endpoint(listen=None, advertise=":1")


def test_the_variable_is_for_the_users_own_endpoint_if_that_listens(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", " Robot.Example:1, [2001:DB8::1]:2 3,:3\r\n")
    assert Endpoint().advertised == ["robot.example:1", "[2001:db8::1]:2", ":3"]
    assert Endpoint(advertise=":4").advertised == [":4"]
    for other in Endpoint(advertise=[]), Endpoint(listen=None), Endpoint(Identity.generate()):
        assert other.advertised == []


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", "robot")
    with pytest.raises(ValueError, match=r"^MOBISTREAM_ADVERTISE: .* lacks a port"):
        Endpoint()


@virtual
async def test_a_port_without_a_host_follows_the_address_that_the_nameserver_sees():
    async with World() as world:
        machine = world.network.machine(nat=True)
        server = await world.endpoint(machine, advertise=":9000")
        outside = set()
        for _ in range(2):
            await asyncio.sleep(60)
            first, *own = recorded(await world.nameserver.listing(), server.id)
            address = Address.parse(first)
            assert own == server.addresses and address.port == 9000
            assert world.network.holder_of(address.host) is machine
            outside.add(address)
            machine.rebind()
        assert len(outside) == 2


@virtual
async def test_a_name_is_followed_and_its_last_address_outlasts_a_failure(caplog):
    async def published_after(seconds):
        await asyncio.sleep(seconds + 1)
        return recorded(await world.nameserver.listing(), server.id)

    caplog.set_level(logging.WARNING, "mobistream")
    async with World() as world:
        server, names = await world.endpoint(advertise="home.test:9000"), world.network.names
        own = server.addresses
        assert await published_after(3 * RETRY_AFTER) == own
        assert caplog.text.count("advertised name not found") == 1
        names["home.test"] = ["192.0.2.1"]
        assert await published_after(RETRY_AFTER) == [*own, "192.0.2.1:9000"]
        names["home.test"] = ["192.0.2.2"]
        assert await published_after(LOOK_UP_EVERY) == [*own, "192.0.2.2:9000"]
        names.clear()
        assert await published_after(LOOK_UP_EVERY) == [*own, "192.0.2.2:9000"]


@one_loop
@pytest.mark.parametrize("host", ["", "127.0.0.1"])
async def test_a_peer_is_dialled_at_its_published_port(host):
    class Outside(Isolated):
        async def connect(self, address, link, options=None):
            if address.port == server.port:
                raise ConnectionRefusedError
            await super().connect(address, link, options)

    async def forward(reader, writer):
        await carry_to(server.port)(reader, writer)

    async with nameserver(relay=False) as ns, Scripted(then=forward) as router:
        async with (
            endpoint(nameserver=ns.contact, advertise=f"{host}:{router.port}") as server,
            endpoint(nameserver=ns.contact, listen=None, host=Outside(direct=True)) as client,
        ):
            await serve_echo(server)
            reader, writer = await client.open_connection(server.id, "echo")
            assert await echoes(reader, writer, within=30)
            assert writer.get_extra_info("stream").stats.remote_address == router.address
            writer.close()


@one_loop
async def test_the_blocking_endpoint_advertises_too():
    async with nameserver() as ns:
        options = {"listen": "127.0.0.1:0", "nameserver": ns.contact, "advertise": ":9000"}
        server = await asyncio.to_thread(blocking.Endpoint, Identity.generate(), **options)
        try:
            while not (addresses := recorded(await ns.listing(), server.id)):
                await asyncio.sleep(0.005)
        finally:
            await asyncio.to_thread(server.close)
    assert addresses[0] == "127.0.0.1:9000"


async def announcement(*options):
    with Command("serve", "--json-logs", *options, "web=9") as serve:
        event = await serve.logged("serving")
        return event, serve.output.decode()


@one_loop
async def test_serve_prints_an_advertised_name_for_the_other_side(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", "192.0.2.1:1")
    event, output = await announcement("--advertise", "localhost:9000")
    assert f"  mobistream connect {event['id']}@localhost:9000 web\n" in output
    assert f"127.0.0.1:{event['port']}" in output and "192.0.2.1" not in output


@one_loop
async def test_serve_says_how_to_use_a_port_that_has_no_host(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", "9000")
    event, output = await announcement()
    assert f"  mobistream connect {event['id']}@127.0.0.1:{event['port']} web\n" in output
    assert output.endswith("From outside, use the router's or host's address, with port 9000.\n")


@one_loop
async def test_the_variable_does_not_stop_a_serve_that_has_only_a_line(monkeypatch):
    monkeypatch.setenv("MOBISTREAM_ADVERTISE", "9000")
    far, near = os.openpty()
    with open(far), open(near):
        event, output = await announcement("--listen", f"serial://{os.ttyname(near)}")
    assert event["port"] is None and "From outside" not in output
