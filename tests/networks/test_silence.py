"""Dialling beside a link as soon as TCP hears nothing, and seldom in vain."""

import asyncio

import pytest

from tests.networks.robots import either_end, start
from tests.roaming.support import HOUR, MINUTE, connected, one_way, there_and_back

pytestmark = pytest.mark.virtual


async def test_a_nat_that_rebinds_costs_under_half_a_second(world):
    pair = await connected(world, nat=["client"])
    for _ in range(3):
        await there_and_back(pair)
        pair.client.machine.rebind()
        assert await there_and_back(pair) < 0.45


@either_end
async def test_so_does_wifi_that_dies_beside_a_modem(world, role):
    robot = await start(world, role, modem=True)
    await robot.drive(1)
    robot.machine.dead_uplinks = {"eth0"}
    assert await robot.echo() < 0.5
    assert robot.stats.interface == "wwan0"


async def test_a_link_that_keeps_stalling_causes_less_than_a_dial_a_minute(world):
    pair = await connected(world, nameserver=[])
    machines = pair.client.machine, pair.server.machine
    before = sum(each.dials for each in machines)
    for _ in range(10 * MINUTE // 3):
        with pair.outage():
            echo = asyncio.gather(
                one_way(pair.client, pair.server), one_way(pair.server, pair.client)
            )
            await asyncio.sleep(0.22)
        await echo
        await asyncio.sleep(2.5)
    assert 0 < sum(each.dials for each in machines) - before < 10


async def test_a_heartbeat_that_is_late_causes_no_dial(world):
    pair = await connected(world, nameserver=[])
    before = pair.client.machine.dials + pair.server.machine.dials
    for _ in range(HOUR // 4):
        with pair.outage():
            await asyncio.sleep(0.22)
        await asyncio.sleep(0.61)
    assert pair.client.machine.dials + pair.server.machine.dials == before
