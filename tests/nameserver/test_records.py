"""Publishing, looking up and watching, frame by frame."""

import asyncio

import pytest

from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.protocol.frames import Ping, Pong
from tests.nameserver.support import ask, instance, now, publish

pytestmark = pytest.mark.virtual

ROBOT, LAPTOP = Identity.generate(), Identity.generate()


async def watching(world, id):
    link = await world.dial()
    return link, (await ask(link, m.Watch(id))).records


async def test_a_record_is_filed_under_the_key_that_published_it(world):
    await world.start()
    await world.published(ROBOT, services=("robot",))
    await world.published(LAPTOP, services=("laptop",), serial=2)
    assert [record.services for record in await world.lookup(ROBOT.id)] == [("robot",)]


async def test_the_address_seen_comes_first_and_unsafe_ones_are_left_out(world):
    await world.start()
    told = ["10.9.9.9:22", "127.0.0.1:22", "224.0.0.1:22"]
    link = await world.published(ROBOT, addresses=told, port=7401)
    [record] = await world.lookup(ROBOT.id)
    assert list(map(str, record.addresses)) == [f"{link.local.host}:7401", "10.9.9.9:22"]


async def test_a_watch_starts_with_the_present_and_follows_until_unwatched(world):
    await world.start()
    robot = await world.published(ROBOT)
    watcher, [first] = await watching(world, ROBOT.id)
    await ask(robot, publish(serial=2))
    [second] = (await watcher.receive()).records
    assert (first.serial, second.serial) == (1, 2)
    robot.send([m.Withdraw()])
    assert await watcher.receive() == m.Records(ROBOT.id, ())
    watcher.send([m.Unwatch(ROBOT.id)])
    await ask(watcher, Ping())
    await ask(robot, publish(serial=3))
    assert await ask(watcher, Ping()) == Pong()


async def test_a_late_publish_neither_overwrites_nor_withdraws_a_newer_one(world):
    await world.start()
    await world.published(ROBOT, serial=5)
    late = await world.published(ROBOT, serial=4)
    late.send([m.Withdraw()])
    late.finish()
    [record] = await world.lookup(ROBOT.id)
    assert (record.serial, record.attached) == (5, True)


async def test_an_older_links_end_does_not_detach_the_newer_one(world):
    await world.start()
    older = await world.published(ROBOT, serial=1, ttl=5)
    await world.published(ROBOT, serial=2)
    with pytest.raises(ConnectionResetError):
        await older.receive()
    await asyncio.sleep(10)
    [record] = await world.lookup(ROBOT.id)
    assert (record.serial, record.attached) == (2, True)


async def test_a_record_outlasts_its_link_until_ttl_after_the_last_frame(world):
    await world.start()
    robot = await world.published(ROBOT, ttl=30)
    watcher, _ = await watching(world, ROBOT.id)
    await asyncio.sleep(10)
    await ask(robot, Ping())
    last_frame = now()
    await asyncio.sleep(10)
    robot.drop()
    assert [record.attached for record in (await watcher.receive()).records] == [False]
    assert (await watcher.receive()).records == ()
    assert now() - last_frame == pytest.approx(30, abs=0.1)


async def test_a_silent_link_goes_with_its_record_at_the_capped_ttl(world):
    await world.start(longest_ttl=100)
    robot, start = await world.published(ROBOT, ttl=1e9), now()
    with pytest.raises(ConnectionResetError):
        await robot.receive()
    assert now() - start == pytest.approx(100, abs=0.1)
    assert await world.lookup(ROBOT.id) == ()


async def test_a_silent_link_that_never_published_is_dropped(world):
    await world.start(silence=7)
    (watcher, _), start = await watching(world, ROBOT.id), now()
    with pytest.raises(ConnectionResetError):
        await watcher.receive()
    assert now() - start == pytest.approx(7, abs=0.1)


async def test_removing_an_id_drops_its_links_and_records(world):
    await world.start()
    (await world.published(ROBOT, instance=instance(1))).drop()
    robot, laptop = await world.published(ROBOT), await world.published(LAPTOP)
    world.ban(ROBOT.id)
    assert "--allow" in (await robot.receive()).detail
    assert await ask(laptop, m.Lookup(ROBOT.id)) == m.Records(ROBOT.id, ())


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"data", "a data frame has no place"),
        (m.Spliced(), "a Spliced frame has no place"),
        (m.AcceptRelay(instance(1)), "AcceptRelay frame has no place"),
        (m.Decline("text"), "malformed Decline"),
        (m.Denied("x" * 5000), "oversized frame"),
        (publish(instance=instance(1)), "one instance"),
    ],
)
async def test_a_bad_frame_ends_only_its_own_link_and_is_named(world, frame, cause):
    await world.start()
    robot, laptop = await world.published(ROBOT), await world.published(LAPTOP)
    assert cause in (await ask(robot, frame)).detail
    assert await ask(laptop, Ping()) == Pong()
