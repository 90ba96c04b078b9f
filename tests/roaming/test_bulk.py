"""Windows, and how bulk shares a session."""

import asyncio
import dataclasses

import pytest

from mobistream import ANYONE, Settings
from mobistream.testing import network
from mobistream.testing.pipe import FASTEST
from tests.roaming.support import ROUND_TRIP, connected, now, there_and_back
from tests.traffic import send

pytestmark = pytest.mark.virtual

MIB, MEGABIT = 1 << 20, 125_000


async def transfer(sender, receiver, size):
    """Give the bytes a second."""

    async def receive():
        left = size
        while left:
            left -= len(await receiver.reader.read(left))

    start = now()
    await asyncio.gather(send(sender.writer, bytes(size), piece=1 << 16, eof=False), receive())
    return size / (now() - start)


async def pour(reader, writer):
    while True:
        writer.write(bytes(1 << 16))
        await writer.drain()


async def swallow(reader):
    while await reader.read(1 << 16):
        pass


@pytest.mark.parametrize("upload", [False, True], ids=["downloads", "uploads"])
async def test_idle_streams_give_their_windows_back_to_the_budget(world, upload):
    async def visit():
        pair = await world.connect(await world.endpoint(), server)
        ends = (pair.client, pair.server) if upload else (pair.server, pair.client)
        kept.append(pair)
        return await transfer(*ends, 3 * MIB)

    server, kept = await world.endpoint(settings=Settings(window_budget=4 * MIB)), []
    alone = await visit()
    assert alone > 2 * Settings.window / ROUND_TRIP  # so it has used the budget
    for _ in range(3):
        await asyncio.gather(*(visit() for _ in range(8)))
    await asyncio.sleep(8)
    assert await visit() >= 0.95 * alone


@pytest.mark.parametrize("by_a_move", [False, True], ids=["same link", "new link"])
async def test_bulk_fills_a_path_whose_round_trip_has_risen(world, monkeypatch, by_a_move):
    @dataclasses.dataclass
    class Wire:
        rate: None
        is_open: object
        largest_write: float
        delay = property(lambda _: world.network.round_trip / 2)

    monkeypatch.setattr(network, "Wire", lambda _, *rest: Wire(*rest))
    world.network.round_trip = 0.02
    pair = await connected(world)
    await transfer(pair.server, pair.client, MIB // 8)
    await asyncio.sleep(5)
    world.network.round_trip = 0.1
    if by_a_move:
        pair.client.machine.move()
    await transfer(pair.server, pair.client, 8 * MIB)
    most = FASTEST / 0.1  # what a simulated connection carries
    assert await transfer(pair.server, pair.client, 16 * MIB) > 0.9 * most


@pytest.mark.parametrize("both_ways", [False, True])
async def test_many_bulk_streams_on_a_slow_link_share_it_and_never_resume(world, both_ways):
    async def serve(reader, writer):
        await asyncio.gather(pour(reader, writer), swallow(reader))

    world.network.rate = MEGABIT
    client, server = await world.endpoint(), await world.endpoint()
    await server.start_server(serve, "bulk", allow=ANYONE)
    ends = await asyncio.gather(*(client.open_connection(server.id, "bulk") for _ in range(32)))
    work = [swallow(reader) for reader, _ in ends] + [pour(*end) for end in ends if both_ways]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*work), 25)
    every = [stream.stats for stream in client.streams]
    assert [stats.resumes for stats in every] == [0] * 32
    assert min(stats.received for stats in every) > 0.85 * 25 * MEGABIT / 32


async def test_a_stalled_reader_stalls_nobody(world):
    world.network.rate = 10 * MEGABIT
    stalled = await connected(world)
    other = await world.connect(stalled.client.endpoint, stalled.server.endpoint)
    for end in stalled.client, stalled.server:
        end.writer.write(bytes(4 * MIB))
    await asyncio.sleep(2)
    assert await there_and_back(other) < 1.1 * ROUND_TRIP
    assert await transfer(other.server, other.client, 4 * MIB) > 0.9 * world.network.rate
    stalled.client.machine.move()
    assert await there_and_back(other) < 5 * ROUND_TRIP
    assert stalled.client.stream.stats.received < MIB
    assert len(await stalled.client.reader.readexactly(4 * MIB)) == 4 * MIB


@pytest.mark.parametrize("high", [0, 1 << 16])
async def test_every_writer_over_its_limit_is_paused_when_many_write_in_one_turn(world, high):
    first = await world.connect(await world.endpoint(), await world.endpoint())
    await transfer(first.client, first.server, 5_000_000)
    ends = first.client.endpoint, first.server.endpoint
    pairs = [await world.connect(*ends) for _ in range(30)]
    transports = [each.client.writer.transport for each in pairs]
    with first.outage():
        for transport in transports:
            transport.set_write_buffer_limits(high)
            transport.write(bytes(70_000))
        await asyncio.sleep(5)
        over = [each for each in transports if each.get_write_buffer_size() > high]
        assert over and all(each.writing_paused for each in over)
