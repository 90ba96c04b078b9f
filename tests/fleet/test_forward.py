"""A forward has real sockets, so it needs a real clock."""

import asyncio
import contextlib

import pytest

from mobistream import FLEET

pytestmark = pytest.mark.one_loop


async def test_a_spare_takes_the_name_of_a_removed_robot_in_a_running_forward(site, world):
    async def start(device):
        def greet(reader, writer):
            writer.write(device.encode())
            writer.close()

        robot = await world.endpoint(home=site.home(device).path)
        await robot.start_server(greet, "ssh", allow=FLEET)
        return robot

    async def greeting(address):
        reader, writer = await asyncio.open_connection(*address)
        with contextlib.closing(writer):
            return await reader.read()

    alice, rover = await world.endpoint(home=site.home("alice").path), await start("rover")
    alice.on_roster_change((changed := asyncio.Event()).set)
    async with alice.forward("rover", "ssh", "127.0.0.1:0") as address:
        assert await greeting(address) == b"rover"
        await world.stop(rover)
        await site.edit("remove", "rover")
        await site.add("spare", "robots", "rover")
        spare = await start("spare")
        while alice.config.members.id_of("rover") != spare.id:
            changed.clear()
            await changed.wait()
        assert await greeting(address) == b"spare"
