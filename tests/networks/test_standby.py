"""A standby link on a second uplink."""

import asyncio

import pytest

from mobistream import Settings
from mobistream.protocol import frames as f
from mobistream.protocol.rates import NOTICE_BURST
from mobistream.protocol.reasons import Reason
from tests.limits.rogue import Rogue
from tests.networks.robots import any_path, either_end, start
from tests.networks.test_uplinks import on_modem
from tests.roaming.support import HOUR, ROUND_TRIP, now, one_way
from tests.traffic import payload, send, until

pytestmark = pytest.mark.virtual
STANDBY = Settings(standby=True)


async def with_standby(world, *arguments, **options):
    robot = await start(world, *arguments, modem=True, settings=STANDBY, **options)
    assert (robot.stats.interface, robot.stats.standby) == ("eth0", "wwan0")
    return robot


@either_end
@any_path
async def test_losing_the_first_uplink_costs_one_round_trip(world, role, path):
    robot = await with_standby(world, role, path)
    usual = await robot.drive(1)
    robot.machine.unplug()
    assert await robot.drive(5) < 1.05 * usual
    assert (robot.stats.interface, robot.stats.resumes) == ("wwan0", 1)


@either_end
@any_path
async def test_a_silent_failure_costs_about_four(world, role, path):
    robot = await with_standby(world, role, path)
    usual = await robot.drive(1)
    robot.machine.dead_uplinks = {"eth0"}
    assert await robot.drive(5) < 3 * usual + 0.1
    assert (robot.stats.interface, robot.stats.resumes) == ("wwan0", 1)


async def test_a_robot_that_only_receives_notices_too(world):
    robot = await with_standby(world)
    await one_way(robot.operator, robot.end)
    robot.machine.dead_uplinks = {"eth0"}
    assert await one_way(robot.operator, robot.end) < 4 * ROUND_TRIP + 0.08


async def test_after_an_idle_hour_the_peer_calls_for_it(world):
    robot = await with_standby(world)
    await asyncio.sleep(HOUR)
    assert robot.machine.dials_on["wwan0"] == 1
    robot.machine.dead_uplinks = {"eth0"}
    assert await one_way(robot.operator, robot.end) < 1.3
    assert robot.stats.resumes == 1


@any_path
async def test_it_goes_back_and_is_ready_again(world, path):
    robot = await with_standby(world, path=path)
    for _ in range(3):
        usual = await robot.drive(0.5)
        robot.machine.dead_uplinks = {"eth0"}
        assert await robot.drive(1) < 3 * usual + 0.1
        robot.machine.dead_uplinks = set()
        await asyncio.sleep(20)
        assert (robot.stats.interface, robot.stats.standby) == ("eth0", "wwan0")
        assert len(on_modem(robot.machine)) == 1


async def test_no_byte_is_lost_in_the_switch(world):
    world.network.rate = 500_000
    robot = await with_standby(world)
    data = payload(1_000_000)
    asyncio.get_running_loop().call_later(0.7, robot.machine.dead_uplinks.add, "eth0")
    ends = robot.end, robot.operator
    sending = (send(end.writer, data) for end in ends)
    assert (await asyncio.gather(*sending, *(end.reader.read() for end in ends)))[2:] == [data] * 2


async def test_a_standby_link_that_died_unseen_delays_nothing(world):
    robot = await with_standby(world)
    robot.machine.dead_uplinks = {"wwan0"}
    robot.machine.move()
    assert await robot.echo() < 3.5 * ROUND_TRIP


async def test_one_that_dies_is_replaced(world):
    robot = await with_standby(world)
    robot.machine.dead_uplinks = {"wwan0"}
    await until(lambda: robot.stats.standby is None, every=0.5)
    robot.machine.dead_uplinks = set()
    await until(lambda: robot.stats.standby == "wwan0", timeout=5, every=0.1)
    robot.operator.machine.move()
    await asyncio.sleep(30)
    assert (robot.stats.interface, robot.stats.standby) == ("eth0", "wwan0")


async def test_both_ends_may_have_one(world):
    machines = [world.network.machine() for _ in range(2)]
    for machine in machines:
        machine.add_modem()
    pair = await world.connect(*[await world.endpoint(each, settings=STANDBY) for each in machines])
    await asyncio.sleep(2)
    assert pair.client.stream.stats.standby == pair.server.stream.stats.standby == "wwan0"
    for machine in machines:
        machine.dead_uplinks = {"eth0"}
    assert await one_way(pair.client, pair.server) < 3
    assert await one_way(pair.server, pair.client) < 3


async def test_with_one_uplink_it_changes_nothing(world):
    robot = await start(world, settings=STANDBY)
    dials = robot.machine.dials
    await robot.drive(1)
    await asyncio.sleep(HOUR)
    assert (robot.machine.dials, robot.stats.standby) == (dials, None)


async def test_it_is_quiet_when_idle_and_ends_with_the_streams(world):
    robot = await with_standby(world)
    await asyncio.sleep(10)
    before, started = sum(end.sent for end in robot.machine.connections), now()
    await asyncio.sleep(HOUR)
    pings = 3 * (now() - started) / 15  # to the nameserver, and on each link to the peer
    assert sum(end.sent for end in robot.machine.connections) - before < 30 * pings
    robot.end.stream.abort()
    await asyncio.sleep(1)
    assert not on_modem(robot.machine)
    assert len(robot.operator.machine.connections) == 2


async def test_nobody_gets_a_standby_link_for_another_s_session(world):
    robot = await with_standby(world)
    session = robot.end.stream.driver.id
    link = await Rogue(world.network.machine(), robot.operator.endpoint).dial()
    link.send([f.Standby(session, True)])
    assert await link.receive() == f.Close(Reason.UNKNOWN_STREAM)
    link.drop()


@pytest.mark.parametrize("frames", [[b"data"], [f.Ping()] * 2 * NOTICE_BURST])
async def test_misuse_ends_only_the_standby_link(world, frames):
    robot = await with_standby(world)
    link = robot.end.stream.driver.standby
    link.send(frames)
    await until(lambda: link.error, timeout=1)
    await robot.echo()
    assert robot.stats.resumes == 0
