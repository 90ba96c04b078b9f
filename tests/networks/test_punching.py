"""Leaving the relay between two NATs."""

import asyncio

import pytest

from mobistream.peers import table
from tests.roaming.support import HOUR, MINUTE, ROUND_TRIP, now, there_and_back
from tests.traffic import until

pytestmark = pytest.mark.virtual


async def behind_routers(world, *keep_ports):
    machines = [world.network.machine(nat=True) for _ in keep_ports]
    for machine, keeps in zip(machines, keep_ports, strict=True):
        machine.keeps_ports = keeps
    return await world.connect(*[await world.endpoint(each) for each in machines])


async def goes_direct(pair, within=3):
    """Give the longest that an echo took meanwhile."""
    longest, deadline = 0.0, now() + within
    while pair.client.stream.stats.path != "direct" or pair.server.stream.stats.path != "direct":
        longest = max(longest, await there_and_back(pair))
        assert now() < deadline
    assert pair.client.stream.stats.found == pair.server.stream.stats.found == "punch"
    return longest


@pytest.mark.parametrize("rate", [None, 8000], ids=["fast", "64 kbit/s"])
async def test_a_relayed_session_goes_direct_with_no_pause(world, rate):
    world.network.rate = rate
    pair = await behind_routers(world, True, True)
    assert pair.client.stream.stats.path == "relay"
    assert await goes_direct(pair) < 3.1 * ROUND_TRIP + (0.3 if rate else 0)
    await world.stop_nameserver()
    assert await there_and_back(pair) < 1.1 * ROUND_TRIP + (0.1 if rate else 0)


@pytest.mark.parametrize("event", ["move", "rebind", "cut"])
@pytest.mark.parametrize("end", ["client", "server"])
async def test_it_goes_direct_again_after_a_move(world, end, event):
    pair = await behind_routers(world, True, True)
    for _ in range(3):
        await goes_direct(pair)
        getattr(getattr(pair, end).machine, event)()
        await there_and_back(pair)
        assert pair.client.stream.stats.path == "relay"


@pytest.mark.parametrize("keep_ports", [(False, False), (True, False), (False, True)])
async def test_a_failure_is_remembered_for_an_hour(world, keep_ports):
    pair, tries = await behind_routers(world, *keep_ports), []
    for machine in pair.client.machine, pair.server.machine:
        punch = machine._punch
        machine._punch = lambda *given, punch=punch: tries.append(now()) or punch(*given)
    await asyncio.sleep(3)
    assert len(tries) == 2 and not pair.client.machine._punching
    for pause in [5 * MINUTE] * 4 + [HOUR]:
        assert len(tries) == 2
        await asyncio.sleep(pause)
        pair.client.machine.cut()
        assert await there_and_back(pair) < 3
        await asyncio.sleep(3)
    assert len(tries) == 4 and pair.client.stream.stats.path == "relay"


async def test_a_punched_link_that_keeps_breaking_is_given_up(world):
    pair, breaks = await behind_routers(world, True, True), 0
    for _ in range(60):
        await asyncio.sleep(1)
        if pair.client.stream.stats.found == "punch":
            breaks += 1
            pair.client.machine.cut()
    assert 2 < breaks <= 6


async def test_a_peer_without_the_extension_stays_on_the_relay(world, monkeypatch):
    monkeypatch.setattr(table, "PUNCH", "another")
    pair = await behind_routers(world, True, True)
    with pytest.raises(TimeoutError):
        await until(lambda: pair.client.stream.stats.path == "direct", timeout=10, every=0.1)
    assert await there_and_back(pair) < 1
