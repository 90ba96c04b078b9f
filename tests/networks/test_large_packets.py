"""Paths that drop large packets without a word."""

import asyncio
import logging

import pytest

from mobistream.links.segments import REMEMBER_FOR, SMALL, SMALLEST
from mobistream.testing import Machine
from tests.networks.robots import any_path, either_end, start
from tests.roaming.support import ROUND_TRIP, now
from tests.traffic import payload, send

pytestmark = pytest.mark.virtual


@pytest.fixture
def sizes(monkeypatch):
    """The segment size of each dial, by any machine."""
    sizes, connect = [], Machine.connect

    async def recorded(machine, address, link, options=None):
        sizes.append(options.segment_size)
        await connect(machine, address, link, options)

    monkeypatch.setattr(Machine, "connect", recorded)
    return sizes


async def bulk_passes(robot):
    data = payload(200_000)
    for sender, receiver in (robot.end, robot.operator), (robot.operator, robot.end):
        async with asyncio.timeout(10):
            reading = receiver.reader.readexactly(len(data))
            _, received = await asyncio.gather(send(sender.writer, data, eof=False), reading)
        assert received == data


@either_end
@any_path
@pytest.mark.parametrize(("mtu", "size"), [(1380, SMALL), (700, SMALLEST)])
async def test_a_stream_opens_and_carries_bulk(world, sizes, role, path, mtu, size):
    robot = await start(world, role, path, mtu=mtu)
    await bulk_passes(robot)
    assert robot.stats.path == path
    assert min(filter(None, sizes)) == size


@either_end
@any_path
async def test_a_stream_moves_onto_such_a_network(world, role, path):
    robot = await start(world, role, path)
    robot.machine.mtu = 1380
    robot.machine.move()
    assert await robot.echo() < 3
    await bulk_passes(robot)


@either_end
@any_path
async def test_handshakes_pass_and_only_data_stalls(world, sizes, role, path):
    """As with jumbo frames at the ends, and none between."""
    robot = await start(world, role, path, mtu=4000)
    assert not any(sizes)
    await bulk_passes(robot)
    assert SMALL in sizes


async def test_it_works_on_a_long_path_too(world):
    world.network.round_trip = 1.2
    robot = await start(world, mtu=1380, nameserver=[])
    assert await robot.echo() < 1.3


async def test_the_size_is_remembered_for_the_whole_network_and_logged_once(world, caplog):
    caplog.set_level(logging.INFO, "mobistream")
    robot = await start(world, mtu=1380)
    stranger = await world.endpoint()
    started = now()
    await world.connect(robot.end.endpoint, stranger, f"{stranger.id}@{stranger.addresses[0]}")
    assert now() - started < 3.5 * ROUND_TRIP
    robot.machine.cut()
    assert await robot.echo() < 3.5 * ROUND_TRIP
    own = [line for line in caplog.messages if f"source={robot.machine.ips[0]!r}" in line]
    assert len(own) == 1 and own[0].startswith("path drops large packets")


@pytest.mark.parametrize("because", ["it has moved", "it was long ago"])
async def test_full_segments_are_tried_again(world, sizes, because):
    robot = await start(world, mtu=1380, nameserver=[])
    robot.machine.mtu = None
    await asyncio.sleep(REMEMBER_FOR if because == "it was long ago" else 0)
    sizes.clear()
    (robot.machine.cut if because == "it was long ago" else robot.machine.move)()
    await robot.echo()
    assert sizes and not any(sizes)


async def test_one_peer_s_network_is_not_taken_for_ours(world, sizes):
    robot = await start(world, "server", mtu=1380)
    other = await world.endpoint()
    await asyncio.sleep(1)
    sizes.clear()
    await world.connect(robot.operator.endpoint, other)
    assert sizes and not any(sizes)


@pytest.mark.parametrize("length", [0.1, 0.3, 0.6, 1, 2, 4, 30])
@pytest.mark.parametrize("after", [0.5, 1.2, 1.8, 2.5, 50])
async def test_an_outage_leaves_a_sound_path_its_full_segments(world, sizes, after, length):
    """The outage begins `after` so many round trips, which may be in the middle of a handshake."""
    robot = await start(world)
    robot.machine.cut()
    await asyncio.sleep(after * ROUND_TRIP)
    robot.end.writer.write(b"x")
    with robot.pair.outage():
        await asyncio.sleep(length)
    assert await robot.operator.reader.readexactly(1) == b"x"
    await asyncio.sleep(10)
    sizes.clear()
    robot.machine.cut()
    await robot.echo()
    assert sizes and not any(sizes)


@pytest.mark.parametrize("gap", [0.3, 0.6, 1])
async def test_nor_do_two_outages_in_a_row_shrink_them(world, sizes, gap):
    robot = await start(world)
    driving = asyncio.create_task(robot.drive(10))
    for length in 2, 1.5:
        with robot.pair.outage():
            await asyncio.sleep(length)
        await asyncio.sleep(gap)
    await driving
    sizes.clear()
    robot.machine.cut()
    await robot.echo()
    assert sizes and not any(sizes)
