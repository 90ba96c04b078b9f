"""An echo beside downloads, where something in the middle has a deep queue."""

import asyncio
import dataclasses
import statistics

import pytest

from mobistream import ANYONE
from mobistream.peers import table
from mobistream.testing import network
from mobistream.testing.pipe import PipeEnd
from tests.needs import slow
from tests.roaming.support import connected, now
from tests.roaming.test_bulk import MEGABIT, pour, transfer
from tests.traffic import echo, round_trip

pytestmark = pytest.mark.virtual

DEEP, FAST = 2 << 20, 1000 * MEGABIT


@dataclasses.dataclass
class Hop:
    """The laptop's own connections, which may change while they are open."""

    rate: float
    delay: float = 0.05
    largest_write = float("inf")

    def is_open(self):
        return True


class Scene:
    def __init__(self, world, monkeypatch, rate):
        def pipe_end(link, local, remote, wire, *rest):
            is_to_laptop = self.world.network.holder_of(remote.host) is self.machine
            if is_to_laptop or local.host in self.machine.ips:
                wire = self.hop if is_to_laptop else self.upward
            end = PipeEnd(link, local, remote, wire, *rest)
            end._capacity += DEEP * is_to_laptop
            return end

        self.world, self.hop, self.machine = world, Hop(rate), world.network.machine(nat=True)
        self.received, self.tasks, self.upward = 0, [], self.hop
        world.network.round_trip, world.network.rate = 0.1, FAST
        monkeypatch.setattr(network, "PipeEnd", pipe_end)

    async def start(self, *, relayed=True):
        self.robot = await self.world.endpoint(self.world.network.machine(nat=relayed))
        self.laptop = await self.world.endpoint(self.machine)
        for name, handler in ("echo", echo), ("bulk", pour):
            await self.robot.start_server(handler, name, allow=ANYONE)
        self.keys = await self.open("echo")
        self.tasks = [asyncio.create_task(self.download()) for _ in range(4)]

    def stop(self):
        for task in self.tasks:
            task.cancel()

    def open(self, service):
        return self.laptop.open_connection(self.robot.id, service)

    async def download(self):
        reader, _writer = await self.open("bulk")
        while data := await reader.read(DEEP):
            self.received += len(data)

    async def measure(self, seconds):
        """The share of the rate that downloads get, and the 90th percentile of an echo."""
        began, before, times = now(), self.received, []
        while (started := now()) < began + seconds:
            await round_trip(*self.keys)
            times.append(now() - started)
            await asyncio.sleep(0.07)
        share = (self.received - before) / (now() - began) / self.hop.rate
        return share, statistics.quantiles(times, n=10, method="inclusive")[-1]


@pytest.fixture
def scene(world, monkeypatch):
    scenes = []
    yield lambda rate: scenes.append(Scene(world, monkeypatch, rate)) or scenes[-1]
    scenes[-1].stop()


@pytest.mark.parametrize(("megabits", "longest"), [(0.064, 2.5), (0.256, 0.8), (1, 0.6), (8, 0.45)])
async def test_the_queue_stays_short_and_the_link_full(scene, megabits, longest):
    await (scene := scene(megabits * MEGABIT)).start()
    await scene.measure(3)
    share, echo = await scene.measure(30 if megabits < 8 else 10)
    assert share > 0.9 and echo < longest
    async with asyncio.timeout(2 * longest):
        await round_trip(*await scene.open("echo"))


@slow
@pytest.mark.parametrize(
    ("change", "longest"),
    [
        ({"delay": 0.1}, 0.7),
        ({"delay": 0.3}, 1.4),
        ({"delay": 0.005}, 0.35),
        ({"rate": MEGABIT / 4}, 0.8),
        ({"rate": 4 * MEGABIT}, 0.5),
    ],
    ids=["longer", "much longer", "shorter", "slower", "faster"],
)
async def test_it_follows_a_path_that_changes(scene, change, longest):
    await (scene := scene(2 * MEGABIT)).start()
    await scene.measure(5)
    vars(scene.hop).update(change)
    await scene.measure(12)
    share, echo = await scene.measure(25)
    assert share > 0.9 and echo < longest


async def start_upload(scene, upward):
    async def discard(reader, _writer):
        while await reader.read(DEEP):
            pass

    scene.upward = upward
    await scene.start()
    await scene.robot.start_server(discard, "upload", allow=ANYONE)
    scene.tasks.append(asyncio.create_task(pour(*await scene.open("upload"))))


async def beside_an_upload(scene, upward):
    await start_upload(scene, upward)
    await scene.measure(20)
    result = await scene.measure(20)
    scene.stop()
    return result


@slow
async def test_the_queue_of_an_upload_does_not_stop_downloads(scene):
    share, echo = await beside_an_upload(scene(4 * MEGABIT), Hop(MEGABIT))
    assert share > 0.9 and echo < 1


@slow
async def test_nor_does_that_of_a_very_slow_one(scene):
    """The two ends' rounds disturb each other, so one path alone would pass or fail by luck."""
    hops = [Hop(0.256 * MEGABIT, delay / 1000) for delay in range(40, 70, 5)]
    results = [await beside_an_upload(scene(4 * MEGABIT), hop) for hop in hops]
    shares, echoes = zip(*results, strict=True)
    assert statistics.mean(shares) > 0.9 and statistics.median(echoes) < 1


async def test_a_peer_whose_replies_have_no_time_is_not_paced(scene, monkeypatch):
    """Its own upload is not paced either, and that queue would pass for ours."""
    monkeypatch.setattr(table, "PACING", "unknown")
    await start_upload(scene := scene(MEGABIT), Hop(MEGABIT))
    await asyncio.sleep(60)
    assert scene.received > 0.5 * 60 * MEGABIT


async def test_the_first_burst_tells_a_fast_path_to_start_fast(scene):
    await (scene := scene(20 * MEGABIT)).start()
    await asyncio.sleep(0.65)  # The open takes one of these three round trips.
    assert scene.received > 60_000


async def test_a_middle_that_neither_end_knows_of_is_found_by_its_queue(scene):
    await (scene := scene(MEGABIT / 2)).start(relayed=False)
    await scene.measure(25)
    share, echo = await scene.measure(20)
    assert share > 0.9 and echo < 0.6


async def test_large_messages_now_and_then_keep_the_rate_that_the_path_has(world):
    async def message(size):
        return size / await transfer(pair.client, pair.server, size)

    world.network.rate = 20 * MEGABIT
    pair = await connected(world, nat=["client", "server"])
    stalled = asyncio.create_task(message(300_000))
    await asyncio.sleep(0.1)
    with pair.outage():
        await asyncio.sleep(0.15)
    await stalled
    for _ in range(60):
        took = await message(60_000)
        await asyncio.sleep(5)
    assert took < 0.1
