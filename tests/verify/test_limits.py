"""The limits at their full size, with default settings."""

import asyncio

import pytest

from mobistream import Settings
from mobistream.testing import World
from tests.limits import crowd
from tests.limits.rogue import serve
from tests.limits.test_killed_clients import kill_clients, redial, return_after_a_lock_out
from tests.verify.simulation.plain_tls import in_place_of_tls

pytestmark = pytest.mark.timeout(900)


@pytest.mark.one_loop
async def test_one_peer_that_fills_all_its_streams_stays_under_the_cap():
    streams = Settings().max_streams_per_peer
    cap = crowd.allowance(streams)
    assert await crowd.crowd(streams, cap) < cap


@pytest.mark.virtual
async def test_one_peer_can_use_ten_thousand_streams_at_once():
    async def echoes(number, reader, writer):
        writer.write(data := number.to_bytes(4) * 5000)
        return await reader.readexactly(len(data)) == data

    async with World() as world:
        client, server = await world.endpoint(), await serve(await world.endpoint())
        opening = (client.open_connection(server.id, "echo") for _ in range(10_000))
        ends = await asyncio.gather(*opening)
        assert all(await asyncio.gather(*(echoes(n, *end) for n, end in enumerate(ends))))


@pytest.mark.virtual
async def test_a_thousand_killed_clients_leave_an_idle_server_and_then_nothing(monkeypatch):
    async with World() as world:
        await kill_clients(world, 1000, monkeypatch)


@pytest.mark.virtual
async def test_twelve_thousand_killed_clients_do_not_lock_their_identity_out():
    with in_place_of_tls():
        async with World() as world:
            await return_after_a_lock_out(world, Settings().max_streams_per_peer)


@pytest.mark.virtual
@pytest.mark.parametrize("refused", [True, False], ids=["refused", "silent"])
async def test_three_thousand_killed_clients_are_redialled_at_a_bounded_rate(refused):
    with in_place_of_tls():
        async with World() as world:
            await redial(world, 3000, refused=refused)
