"""One client can't starve another, or grow the daemon."""

import asyncio

import pytest

from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.protocol.frames import Ping, Pong
from mobistream.protocol.mux_frames import MAX_SERVICES
from nameserver.limits import Limits
from tests.nameserver.support import ask, instance, now, publish

pytestmark = pytest.mark.virtual

GREEDY, OTHER = Identity.generate(), Identity.generate()


async def test_links_are_limited_for_each_id(world):
    await world.start(links=1)
    first = await world.published(GREEDY)
    assert "1 links" in (await ask(await world.dial(GREEDY), Ping())).detail
    await world.published(OTHER)
    first.drop()
    assert await ask(await world.dial(GREEDY), Ping()) == Pong()


async def test_only_a_detached_record_makes_way_for_a_new_instance(world):
    await world.start(records=2)
    links = [await world.published(GREEDY, instance=instance(n)) for n in (1, 2)]
    denied = await ask(await world.dial(GREEDY), publish(instance(3)))
    assert "2 instances" in denied.detail
    links[1].drop()
    await world.published(GREEDY, instance=instance(3))
    assert [r.instance for r in await world.lookup(GREEDY.id)] == [instance(1), instance(3)]


async def test_a_crowd_of_clients_does_not_hide_a_server_with_the_same_id(world):
    await world.start()
    for number in range(m.MAX_INSTANCES):
        await world.published(GREEDY, instance=instance(number + 1), services=())
    await world.published(GREEDY, services=("ssh",))
    records = await world.lookup(GREEDY.id)
    assert (len(records), records[0].services) == (m.MAX_INSTANCES, ("ssh",))


async def test_watches_are_limited_over_an_ids_links_and_pass_to_a_newer_link(world):
    await world.start(watches=1)
    await ask(await world.published(GREEDY), m.Watch(OTHER.id))
    assert "1 watches" in (await ask(await world.dial(GREEDY), m.Watch(OTHER.id))).detail
    newer = await world.published(GREEDY, serial=2)
    assert await ask(newer, m.Watch(OTHER.id)) == m.Records(OTHER.id, ())


async def test_a_flood_is_served_at_the_frame_rate_and_delays_nobody_else(world):
    await world.start(frame_rate=100)
    greedy, other = await world.dial(GREEDY), await world.dial(OTHER)
    greedy.send([Ping()] * 1200)
    start = now()
    await asyncio.sleep(0.1)
    assert await asyncio.wait_for(ask(other, Ping()), 0.03) == Pong()
    assert [await greedy.receive() for _ in range(1200)] == [Pong()] * 1200
    assert now() - start == pytest.approx(10, abs=1)


async def test_one_id_gets_the_whole_default_frame_rate_for_look_ups(world, monkeypatch):
    await world.start()
    monkeypatch.setattr("mobistream.links.flow.OVERHEAD_RATE", 1e9)  # the asker's own, for answers
    world.network.round_trip = 0.0001
    link, lookups = await world.dial(GREEDY), [m.Lookup(OTHER.id)] * 250
    start = now()
    for _ in range(20):
        link.send(lookups)
        assert [await link.receive() for _ in lookups] == [m.Records(OTHER.id, ())] * 250
    assert 5000 / (now() - start) >= Limits.frame_rate


async def test_a_watcher_that_does_not_read_is_owed_only_the_latest(world):
    await world.start()
    services = tuple(f"{number:060}" for number in range(MAX_SERVICES))
    robot = await world.published(OTHER)
    world.network.rate = 1e6  # which gives its link a small buffer
    watcher = await world.dial(GREEDY)
    await ask(watcher, m.Watch(OTHER.id))
    watcher.pause_reading()
    for serial in range(2, 301):
        await ask(robot, publish(serial=serial, services=services))
    serials = []
    while 300 not in serials:
        serials.append((await watcher.receive()).records[0].serial)
    assert len(serials) < 40
    assert serials == sorted(serials)


def test_a_limit_must_be_positive():
    with pytest.raises(ValueError, match="links must be positive"):
        Limits(links=0)
