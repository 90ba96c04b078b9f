"""A nameserver restarts under far more endpoints than can be in their handshake at once."""

import asyncio

import pytest

from tests.nameserver.support import echoes, now, serve_echo
from tests.needs import slow

pytestmark = pytest.mark.virtual

SATELLITE = 0.6  # a round trip for which each handshake holds its place long


async def gather_fleet(world, size, *, one_address):
    await world.start()
    shared = world.network.machine(nat=True) if one_address else None
    for _ in range(size):
        await world.endpoint(shared, listen=None)
        await asyncio.sleep(0.005)
    await attached(world, size)


async def attached(world, count, within=60):
    async with asyncio.timeout(within):
        while world.nameserver.gauges.links < count:
            await asyncio.sleep(0.25)


async def stream(world, *, nat=False):
    server, client = [await world.endpoint(world.network.machine(nat=nat)) for _ in range(2)]
    await serve_echo(server)
    return await client.open_connection(server.id, "echo")


@slow
async def test_a_thousand_behind_one_nat_return_and_a_live_stream_does_not_notice(world):
    await gather_fleet(world, 1000, one_address=True)
    reader, writer = await stream(world)
    world.network.round_trip = SATELLITE
    await world.start()
    returning = asyncio.create_task(attached(world, 1002, within=20))
    while not returning.done():
        assert await echoes(reader, writer, within=0.03)
        await asyncio.sleep(0.1)
    await returning
    assert world.nameserver.totals.accepts < 4 * 1002
    assert writer.get_extra_info("stream").stats.resumes == 0


@pytest.fixture
def few_handshakes(monkeypatch):
    """With it, 32 endpoints press as hard as a thousand."""
    monkeypatch.setattr("mobistream.links.acceptor.max_strangers", lambda: 8)


@pytest.mark.parametrize("one_address", [False, True])
@pytest.mark.parametrize("down_for", [0, 30])
@slow
async def test_those_turned_away_spread_out(world, few_handshakes, one_address, down_for):
    await gather_fleet(world, 32, one_address=one_address)
    world.network.round_trip = SATELLITE
    await world.stop_nameserver()
    await asyncio.sleep(down_for)
    await world.start()
    await attached(world, 32, within=35)
    assert world.nameserver.totals.accepts < 5 * 32


@slow
async def test_relayed_streams_return_without_shutting_everyone_out(world, few_handshakes):
    await world.start()
    streams = [await stream(world, nat=True) for _ in range(16)]
    world.network.round_trip = SATELLITE
    await world.start()
    assert all(await asyncio.gather(*(echoes(*each, within=180) for each in streams)))


async def test_the_return_is_spread_even_if_the_nameserver_is_back_at_once(world):
    await gather_fleet(world, 32, one_address=False)
    await world.start()
    started = now()
    await asyncio.sleep(0.5)
    assert 0 < world.nameserver.totals.accepts < 16
    await attached(world, 32)
    assert now() - started < 2.5
    assert world.nameserver.totals.accepts == 32


async def test_a_move_ends_the_wait(world):
    await world.start()
    endpoint = await world.endpoint()
    await attached(world, 1)
    for _ in range(5):
        await world.start()
        await asyncio.sleep(0.02)
        world.machine_of(endpoint).move()
        await asyncio.sleep(0.1)
        assert world.nameserver.gauges.links == 1
