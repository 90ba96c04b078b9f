"""One nameserver at several addresses."""

import asyncio
import errno

import pytest

from mobistream import ANYONE
from nameserver.daemon import Nameserver
from tests.nameserver.support import echoes, serve_echo

pytestmark = pytest.mark.virtual

PORTS = 7400, 7500


@pytest.fixture
async def site(world):
    """The nameserver, and its contacts."""
    await world.start()  # its own, which no endpoint here is given
    machine, listen = world.network.machine(), [f":{port}" for port in PORTS]
    async with Nameserver(
        world.identity(), listen=listen, allow=ANYONE, relay=True, host=machine
    ) as nameserver:
        yield nameserver, [f"{nameserver.id}@{machine.ips[0]}:{port}" for port in PORTS]


async def test_an_endpoint_that_knows_both_keeps_one_link(world, site):
    nameserver, contacts = site
    await world.endpoint(nameserver=contacts)
    await asyncio.sleep(60)
    assert (nameserver.gauges.connections, nameserver.totals.publishes) == (1, 1)


async def test_peers_that_know_one_each_are_relayed(world, site):
    server, client = [
        await world.endpoint(world.network.machine(nat=True), nameserver=each) for each in site[1]
    ]
    await serve_echo(server)
    assert await echoes(*await client.open_connection(server.id, "echo"))


@pytest.mark.parametrize("code", [None, errno.ECONNREFUSED, errno.ECONNRESET])
@pytest.mark.parametrize("dead", PORTS)
async def test_either_address_is_enough(world, site, monkeypatch, dead, code):
    nameserver, contacts = site
    machine = world.network.machine()
    connect = machine.connect

    async def connect_unless_dead(address, *rest):
        if address.port != dead:
            return await connect(address, *rest)
        await (asyncio.sleep(0.001) if code else asyncio.Future())
        raise OSError(code, "dead")

    monkeypatch.setattr(machine, "connect", connect_unless_dead)
    await world.endpoint(machine, nameserver=contacts)
    for publishes in 1, 2:
        await asyncio.sleep(1)
        assert (nameserver.gauges.links, nameserver.totals.publishes) == (1, publishes)
        machine.move()


async def test_an_address_that_is_taken_frees_the_others(world):
    machine = world.network.machine()
    with pytest.raises(OSError, match="in use"):
        async with Nameserver(world.identity(), listen=[":1", ":1"], allow=ANYONE, host=machine):
            pass
    async with Nameserver(world.identity(), listen=":1", allow=ANYONE, host=machine) as again:
        assert again.port == 1
