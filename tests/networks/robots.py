"""A robot on an awkward network, and its operator on a plain one."""

import asyncio
from dataclasses import dataclass

import pytest

from mobistream.testing import Machine, Pair
from tests.roaming.support import ROUND_TRIP, now, one_way

either_end = pytest.mark.parametrize("role", ["client", "server"])
any_path = pytest.mark.parametrize("path", ["direct", "relay"])


@dataclass
class Robot:
    pair: Pair
    role: str
    machine: Machine

    def __post_init__(self):
        ends = self.pair.client, self.pair.server
        self.end, self.operator = ends if self.role == "client" else reversed(ends)

    @property
    def stats(self):
        return self.end.stream.stats

    async def echo(self):
        """How long a message takes to the operator and back."""
        return await one_way(self.end, self.operator, 60) + await one_way(
            self.operator, self.end, 60
        )

    async def drive(self, seconds):
        """Exchange messages without a pause, and give the longest that one took."""
        until, longest = now() + seconds, 0.0
        while now() < until:
            longest = max(longest, await self.echo())
        return longest


async def start(
    world, role="client", path="direct", *, modem=False, mtu=None, settings=None, **options
):
    machine = world.network.machine(nat=path == "relay")
    machine.mtu = mtu
    if modem:
        machine.add_modem()
    robot = await world.endpoint(machine, settings=settings, **options)
    operator = await world.endpoint(world.network.machine(nat=path == "relay"), **options)
    client, server = (robot, operator) if role == "client" else (operator, robot)
    peer = f"{server.id}@{server.addresses[0]}" if options.get("nameserver") == [] else None
    pair = await world.connect(client, server, peer)
    await asyncio.sleep(50 * ROUND_TRIP)
    return Robot(pair, role, machine)
