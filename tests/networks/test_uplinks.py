"""A second uplink, which is used only while the preferred one passes nothing."""

import asyncio
import itertools

import pytest

from mobistream import PeerUnreachable
from mobistream.links.dialler import LONGEST_HOLD
from mobistream.system.host import Host
from tests.needs import slow
from tests.networks.robots import any_path, either_end, start
from tests.roaming.support import HOUR, MINUTE, ROUND_TRIP, now
from tests.traffic import until

pytestmark = pytest.mark.virtual


def on_modem(machine):
    return [
        end for end in machine.connections if end.get_extra_info("sockname")[0] == machine.modem
    ]


def block_direct_links(robot):
    """As a firewall on the first uplink would."""
    reach = robot.machine._reach
    blocked = set(robot.machine.ips), set(robot.operator.machine.ips)

    def firewall(source, target):
        between = all({source, target} & each for each in blocked)
        return None if between else reach(source, target)

    robot.machine._reach = robot.operator.machine._reach = firewall
    robot.machine.cut()


@either_end
@any_path
@pytest.mark.parametrize("dead_for", [0, 10 * MINUTE])
async def test_it_takes_the_modem_and_goes_back(world, role, path, dead_for):
    robot = await start(world, role, path, modem=True)
    assert robot.stats.interface == "eth0"
    robot.machine.dead_uplinks = {"eth0"}
    assert await robot.echo() < (1.3 if path == "direct" else 2)
    assert (robot.stats.interface, robot.stats.path) == ("wwan0", path)
    await asyncio.sleep(dead_for)
    robot.machine.dead_uplinks = set()
    await until(lambda: not on_modem(robot.machine), timeout=15, every=0.1)
    assert await robot.drive(1) < 8 * ROUND_TRIP
    assert robot.stats.interface == "eth0"


@either_end
async def test_it_needs_no_nameserver(world, role):
    robot = await start(world, role, modem=True, nameserver=[])
    robot.machine.dead_uplinks = {"eth0"}
    assert await robot.echo() < 1.3
    await asyncio.sleep(10 * MINUTE)
    robot.machine.dead_uplinks = set()
    await until(lambda: robot.stats.interface == "eth0", timeout=15, every=0.1)


@pytest.mark.parametrize("robot_opens", [True, False])
async def test_a_program_that_starts_on_a_dead_uplink_is_reached(world, robot_opens):
    machine = world.network.machine()
    machine.add_modem()
    machine.dead_uplinks = {"eth0"}
    ends = await world.endpoint(machine), await world.endpoint()
    async with asyncio.timeout(2):
        await world.connect(*(ends if robot_opens else reversed(ends)))


async def test_a_nameserver_s_name_is_remembered_for_such_a_start(world):
    world.network.names["ns.example"] = world.nameserver_machine.ips
    machine, nameserver = world.network.machine(), f"{world.nameserver.id}@ns.example"
    machine.add_modem()
    for dead in set(), {"eth0"}:
        machine.dead_uplinks = dead
        robot = await world.endpoint(machine, nameserver=nameserver)
        async with asyncio.timeout(2):
            await world.connect(await world.endpoint(), robot)
        await world.stop(robot)


async def test_what_is_remembered_outlasts_the_process():
    assert Host().recall("dns", "ns.example") == []
    Host().remember("dns", "ns.example", ["192.0.2.1", "2001:db8::1"])
    assert Host().recall("dns", "ns.example") == ["192.0.2.1", "2001:db8::1"]
    assert Host().recall("dns", "other.example") == []


async def test_an_idle_nameserver_link_does_not_hide_that_the_uplink_has_died(world):
    robot = await start(world, modem=True)
    other = await world.endpoint()
    robot.machine.dead_uplinks = {"eth0"}
    async with asyncio.timeout(2):
        await world.connect(robot.end.endpoint, other)


@either_end
@any_path
@slow
async def test_the_modem_carries_nothing_while_the_first_uplink_works(world, role, path):
    robot = await start(world, role, path, modem=True)
    for disturb in robot.machine.cut, robot.operator.machine.cut, robot.operator.machine.move:
        disturb()
        await robot.drive(2)
        await asyncio.sleep(5)
    robot.operator.machine.unplug()
    robot.end.writer.write(b"x")
    await asyncio.sleep(HOUR)
    with pytest.raises(PeerUnreachable):
        await robot.end.endpoint.open_connection(world.identity().id, "offline")
    assert robot.machine.dials_on["wwan0"] == 0


async def test_a_nameserver_that_refuses_is_no_reason_to_use_the_modem(world):
    robot = await start(world, modem=True)
    await world.stop_nameserver()
    await asyncio.sleep(5 * MINUTE)
    assert robot.machine.dials_on["wwan0"] == 0


async def test_a_relay_on_the_first_uplink_beats_a_direct_link_on_the_modem(world):
    robot = await start(world, modem=True)
    robot.machine.dead_uplinks = {"eth0"}
    await robot.echo()
    block_direct_links(robot)
    robot.machine.dead_uplinks = set()
    await asyncio.sleep(15)
    assert (robot.stats.interface, robot.stats.path) == ("eth0", "relay")
    resumes = robot.stats.resumes
    await asyncio.sleep(10 * MINUTE)
    assert robot.stats.resumes == resumes


async def test_without_a_relay_the_modem_gets_around_a_firewall(world):
    await world.start_nameserver(relay=False)
    robot = await start(world, modem=True)
    block_direct_links(robot)
    assert await robot.echo() < 2
    assert robot.stats.interface == "wwan0"


@slow
async def test_an_uplink_that_comes_and_goes_is_trusted_ever_less(world):
    robot = await start(world, modem=True)

    async def flap():
        for dead in itertools.cycle([{"eth0"}, set()]):
            robot.machine.dead_uplinks = dead
            await asyncio.sleep(2)

    flapping = asyncio.create_task(flap())
    await robot.drive(2 * MINUTE)
    resumes, started = robot.stats.resumes, now()
    await robot.drive(2 * MINUTE)
    flapping.cancel()
    assert robot.stats.resumes - resumes <= 2 * (1 + (now() - started) // LONGEST_HOLD)


async def test_a_link_on_the_modem_outlives_changes_to_the_first_uplink(world):
    robot = await start(world, modem=True)
    robot.machine.dead_uplinks = {"eth0"}
    await robot.echo()
    resumes = robot.stats.resumes
    for change in robot.machine.move, robot.machine.unplug, robot.machine.move:
        change()
        assert await robot.drive(3) < 1.5 * ROUND_TRIP
    assert robot.stats.resumes == resumes
