"""Datagrams that say when they were made, and a protocol that notes when they came."""

import asyncio
import itertools
import struct
from dataclasses import dataclass

from mobistream import ANYONE, Endpoint
from tests.roaming.support import now

HEAD = struct.Struct("!Id")


class Noting(asyncio.DatagramProtocol):
    def __init__(self):
        self.got, self.errors, self.times = [], [], []
        self.ended = asyncio.get_running_loop().create_future()
        self._numbers = itertools.count()

    def connection_made(self, transport):
        self.transport, self.stream = transport, transport.get_extra_info("stream")

    def datagram_received(self, data, addr):
        assert addr == self.transport.get_extra_info("peername") == self.stream.peer_id
        self.got.append(data)
        self.times.append(now())

    def error_received(self, exc):
        self.errors.append(exc)

    def connection_lost(self, exc):
        self.ended.set_result(exc)

    @property
    def counts(self):
        return self.stream.stats.datagrams

    async def send(self, seconds, rate=20, size=40):
        for _ in range(round(seconds * rate)):
            self.transport.sendto(HEAD.pack(next(self._numbers), now()).ljust(size))
            await asyncio.sleep(1 / rate)

    def delays(self, since=0):
        """Of those that were made since then. It checks that all came once, and in order."""
        heads = [HEAD.unpack_from(data) for data in self.got]
        assert heads == sorted(set(heads))
        return [at - made for at, (_, made) in zip(self.times, heads, strict=True) if made >= since]


@dataclass
class Drive:
    desk: Noting
    robot: Noting
    client: Endpoint
    server: Endpoint

    async def both_send(self, seconds, **options):
        await asyncio.gather(
            self.desk.send(seconds, **options), self.robot.send(seconds, **options)
        )

    def worst_delay(self):
        return max(self.desk.delays() + self.robot.delays())


async def drive_between(client, server, peer=None, *, there=None, here=None):
    made = []
    factory = lambda: made.append(Noting()) or made[-1]  # noqa: E731
    await server.create_datagram_server(factory, "drive", allow=ANYONE, max_age=there)
    _, desk = await client.create_datagram_endpoint(
        Noting, peer or server.id, "drive", max_age=here
    )
    return Drive(desk, made[0], client, server)


async def drive(world, *, nat=False, **options):
    ends = [await world.endpoint(world.network.machine(nat=nat)) for _ in range(2)]
    return await drive_between(*ends, **options)
