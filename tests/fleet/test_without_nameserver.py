"""Members' names, while the nameserver is slow, down or out of reach."""

import asyncio

import pytest

from mobistream import PeerUnreachable
from tests.fleet.support import reaches
from tests.roaming.support import now

pytestmark = pytest.mark.virtual


async def time_to_reach(site, machine, name="rover"):
    started, alice = now(), await site.world.endpoint(machine, home=site.home("alice").path)
    assert await reaches(alice, name)
    took = now() - started
    await asyncio.sleep(1)
    await site.world.stop(alice)
    return took


@pytest.mark.parametrize(("nameserver", "longest"), [("stopped", 0.1), ("silent", 1.1)])
async def test_a_member_that_has_not_moved_is_reached_by_name(site, world, nameserver, longest):
    await site.start("rover")
    await time_to_reach(site, laptop := world.network.machine())
    if nameserver == "stopped":
        await world.stop_nameserver()
    world.nameserver_machine.silenced = nameserver == "silent"
    assert await time_to_reach(site, laptop) < longest


async def test_a_member_is_reached_by_name_on_a_lan_with_no_gateway(site, world):
    rover, laptop = await site.start("rover"), world.network.machine()
    await site.synced("alice")
    for machine in world.machine_of(rover), laptop:
        machine.move(lan="site", gateway=False)
    assert await time_to_reach(site, laptop) < 1.1


async def test_its_last_address_is_dialled_while_the_nameserver_is_asked(site, world):
    await site.start("rover")
    world.network.round_trip, laptop = 0.1, world.network.machine()
    first = await time_to_reach(site, laptop)
    assert await time_to_reach(site, laptop) < first - 0.19


async def test_the_former_holder_of_a_name_gets_nothing_of_the_stream(site, world):
    old = await site.start("rover")
    await time_to_reach(site, laptop := world.network.machine())
    world.machine_of(old).silenced = True  # It never hears of its removal.
    await site.edit("remove", "rover")
    await site.add("spare", "robots", "rover")
    spare = await site.start("spare")
    for machine in world.machine_of(old), laptop:
        machine.lan = "site"
    world.machine_of(old).silenced, world.machine_of(old).has_gateway = False, False
    alice = await world.endpoint(laptop, home=site.home("alice").path)
    _, writer = await alice.open_connection("rover", "ssh")
    assert writer.get_extra_info("stream").peer_id == spare.id and not old.streams


async def test_an_endpoint_that_is_left_while_it_waits_for_news_opens_nothing(site, world):
    rover = await site.start("rover")
    await time_to_reach(site, laptop := world.network.machine())
    world.nameserver_machine.silenced = True
    alice = await world.endpoint(laptop, home=site.home("alice").path)
    opening = asyncio.create_task(alice.open_connection("rover", "ssh"))
    await asyncio.sleep(0.1)
    await world.stop(alice)
    with pytest.raises(PeerUnreachable, match="was left"):
        await opening
    await asyncio.sleep(10)
    assert not (rover.streams or laptop.connections)
