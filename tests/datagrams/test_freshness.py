"""A datagram is fresh or dropped, whatever the path and the clocks do."""

import asyncio

import pytest

from mobistream import ANYONE
from mobistream.protocol import datagrams
from tests.datagrams.support import Noting, drive, drive_between
from tests.networks.test_queues import Scene
from tests.roaming.support import HOUR, ROUND_TRIP, now
from tests.roaming.test_bulk import MEGABIT, pour
from tests.serial.cable import Cable
from tests.serial.test_streams import line_only

pytestmark = pytest.mark.virtual

MAX_AGE = 0.5
either_path = pytest.mark.parametrize("nat", [False, True], ids=["direct", "relayed"])


def one_way(nat):
    return ROUND_TRIP / 2 * (1 + nat) + 0.005


async def assert_recovered(flow, nat=False):
    since = now()
    await flow.both_send(2)
    await asyncio.sleep(2)
    for end, other in (flow.desk, flow.robot), (flow.robot, flow.desk):
        assert len(delays := end.delays(since)) == 40 and max(delays) <= one_way(nat)
        assert other.counts.delivered == end.counts.received == len(end.got)
        assert other.counts.delivered + other.counts.dropped == other.counts.sent


@either_path
@pytest.mark.parametrize("seconds", [0.3, 0.45, 0.7, 1.5, 4, 30])
async def test_nothing_old_arrives_after_a_black_hole(world, nat, seconds):
    flow = await drive(world, nat=nat)
    sending = asyncio.create_task(flow.both_send(2 * seconds + 5))
    await asyncio.sleep(1)
    with world.machine_of(flow.server).outage():
        await asyncio.sleep(seconds)
    await sending
    assert flow.worst_delay() <= MAX_AGE + one_way(nat)
    await assert_recovered(flow, nat)


async def test_a_black_hole_in_the_first_moments_does_not_pass_for_the_usual_delay(world):
    for step in range(12):
        ends = [await world.endpoint() for _ in range(2)]
        flow = await drive_between(*ends, here=0.2)
        sending = asyncio.create_task(flow.both_send(3))
        await asyncio.sleep(step * ROUND_TRIP / 4)
        with world.machine_of(flow.server).outage():
            await asyncio.sleep(0.5)
        await sending
        assert flow.worst_delay() <= 0.2 + one_way(False)


@either_path
async def test_a_flow_goes_on_through_moves(world, nat):
    flow = await drive(world, nat=nat)
    sending = asyncio.create_task(flow.both_send(12))
    for movers in [flow.client], [flow.server], [flow.client, flow.server]:
        await asyncio.sleep(3)
        for each in movers:
            world.machine_of(each).move()
    await sending
    assert flow.worst_delay() <= MAX_AGE + one_way(nat) and len(flow.robot.got) > 200
    await assert_recovered(flow, nat)


@pytest.mark.parametrize("speed", [0.99, 0.9999, 1.0001, 1.01])
async def test_the_clocks_need_not_agree(world, speed):
    (machine := world.network.machine()).clock = lambda: 1e9 + speed * now()
    flow = await drive_between(await world.endpoint(), await world.endpoint(machine))
    await flow.both_send(120, rate=5)
    assert len(flow.robot.got) == len(flow.desk.got) == 600
    with machine.outage():
        await flow.both_send(0.7)
    await flow.both_send(5)
    assert flow.worst_delay() <= MAX_AGE + one_way(False) + 0.01


@pytest.mark.parametrize("speed", [0.9998, 1.0002])
async def test_a_lone_datagram_after_hours_is_judged_rightly(world, speed):
    (machine := world.network.machine()).clock = lambda: speed * now()
    flow = await drive_between(await world.endpoint(), await world.endpoint(machine))
    await asyncio.sleep(2 * HOUR)
    with machine.outage():
        await flow.both_send(0.05)
        await asyncio.sleep(0.5)  # TCP tries again after 0.2 s and 0.6 s.
    await asyncio.sleep(2 * HOUR)
    await flow.both_send(0.05)
    assert len(flow.robot.got) == len(flow.desk.got) == 1 and flow.worst_delay() < 0.1


async def test_a_clock_that_has_stood_still_costs_a_moment_and_lets_nothing_old_in(world):
    lost = 0
    (machine := world.network.machine()).clock = lambda: 100 + now() - lost
    flow = await drive_between(await world.endpoint(), await world.endpoint(machine))
    await flow.both_send(2)
    lost = 60
    await flow.both_send(2)
    with machine.outage():
        await flow.both_send(0.55)
    await flow.both_send(3)
    assert flow.worst_delay() <= MAX_AGE + one_way(False)
    await assert_recovered(flow)


async def test_a_clock_that_stood_still_while_idle_lets_nothing_old_in_later(world):
    lost = 0
    (machine := world.network.machine()).clock = lambda: 100 + now() - lost
    flow = await drive_between(await world.endpoint(), await world.endpoint(machine))
    await flow.both_send(2)
    await asyncio.sleep(1)
    lost = 60
    await asyncio.sleep(600)
    with machine.outage():
        await flow.desk.send(0.05)
        await asyncio.sleep(0.5)
    await asyncio.sleep(5)
    assert len(flow.robot.got) == 40


@pytest.mark.parametrize("outage", [1.0, 1.4, 1.8])
async def test_an_idle_move_to_a_longer_path_adds_no_slack(world, outage):
    flow = await drive(world)
    await flow.both_send(1)
    world.network.round_trip = 1.4
    world.machine_of(flow.client).move()
    await asyncio.sleep(30)
    with world.machine_of(flow.server).outage():
        await flow.desk.send(0.05)
        await asyncio.sleep(outage)
    await asyncio.sleep(10)
    await flow.desk.send(0.05)
    await asyncio.sleep(1)
    assert 0.7 <= flow.worst_delay() <= MAX_AGE + 0.7


async def test_a_slow_reader_gets_only_what_is_still_fresh(world):
    flow = await drive(world)
    flow.robot.transport.pause_reading()
    await flow.desk.send(20, rate=100, size=1000)
    assert flow.robot.stream.core.flow.incoming.size <= datagrams.MAX_QUEUED
    flow.robot.transport.resume_reading()
    await asyncio.sleep(0)
    assert len(delays := flow.robot.delays()) >= 45 and max(delays) <= MAX_AGE + one_way(False)


@pytest.mark.parametrize(("here", "there"), [(0.1, None), (None, 0.1), (5, 5)])
async def test_the_shorter_max_age_wins(world, here, there):
    flow = await drive(world, here=here, there=there)
    await flow.both_send(1)
    with world.machine_of(flow.server).outage():
        await flow.both_send(0.55)
    await flow.both_send(2)
    assert len(flow.robot.got) == 71 if here == 5 else flow.worst_delay() <= 0.1 + one_way(False)


async def test_a_much_longer_path_soon_counts_as_usual(world):
    flow = await drive(world)
    await flow.both_send(1)
    world.network.round_trip = 1.4
    world.machine_of(flow.client).move()
    await flow.both_send(10)
    since = now()
    await flow.both_send(2)
    await asyncio.sleep(1)
    assert len(flow.robot.delays(since)) == 40 and flow.worst_delay() <= MAX_AGE + 0.71


async def test_a_serial_line_that_is_too_slow_delivers_the_newest(world):
    flow = await drive_between(*await line_only(world, Cable(world.network, 57_600, flip=1e-5)))
    await flow.desk.send(10)
    assert len(flow.robot.got) >= 195
    since = now()
    await flow.desk.send(20, rate=100, size=200)
    assert len(delays := flow.robot.delays(since)) > 0.5 * 20 * 5760 / 200 and max(delays) < 0.7


@pytest.mark.parametrize("size", [4000, 8000, 20_000])
async def test_datagrams_that_are_too_large_for_a_line_leave_it_to_the_commands(world, size):
    client, server, peer = await line_only(world, Cable(world.network, 57_600))
    flow = await drive_between(client, server, peer)
    await server.create_datagram_server(Noting, "video", allow=ANYONE)
    _, video = await client.create_datagram_endpoint(Noting, peer, "video")
    await asyncio.gather(video.send(120, rate=2, size=size), flow.desk.send(120, rate=5))
    assert len(flow.robot.got) > 480 and flow.worst_delay() < MAX_AGE + 0.1


@pytest.fixture
async def scene(world, monkeypatch):
    """The laptop's link has 1 Mbit/s and a deep queue."""
    scene = Scene(world, monkeypatch, MEGABIT)
    yield scene
    scene.stop()


async def drive_over(scene, nat, **options):
    robot = await scene.world.endpoint(scene.world.network.machine(nat=nat))
    return await drive_between(await scene.world.endpoint(scene.machine), robot, **options)


@either_path
async def test_a_flood_fills_the_path_with_fresh_datagrams(scene, nat):
    flow = await drive_over(scene, nat)
    await flow.robot.send(5, rate=500, size=1200)
    since = now()
    await flow.robot.send(15, rate=500, size=1200)
    assert len(delays := flow.desk.delays(since)) * 1200 > 0.8 * 15 * MEGABIT
    assert max(delays) <= MAX_AGE + 0.11
    assert flow.robot.transport.get_write_buffer_size() <= datagrams.MAX_QUEUED


@pytest.mark.parametrize("sender", ["opener", "server"])
async def test_a_patient_sender_queues_no_longer_than_its_receiver_allows(scene, sender):
    flow = await drive_over(scene, False, **{"here" if sender == "opener" else "there": 5})
    source, sink = (flow.desk, flow.robot) if sender == "opener" else (flow.robot, flow.desk)
    await source.send(20, rate=200, size=1200)
    assert len(sink.got) * 1200 > 0.8 * 20 * MEGABIT


async def start_download(scene, flow):
    await flow.server.start_server(pour, "bulk", allow=ANYONE)
    scene.laptop, scene.robot = flow.client, flow.server
    scene.tasks.append(asyncio.create_task(scene.download()))
    await asyncio.sleep(5)


@either_path
async def test_commands_go_ahead_of_a_download(scene, nat):
    await start_download(scene, flow := await drive_over(scene, nat))
    before = scene.received
    await flow.robot.send(20)
    await asyncio.sleep(0.5)
    assert len(delays := sorted(flow.desk.delays())) == 400 and delays[200] < 0.15 * (1 + nat)
    assert scene.received - before > 0.85 * 20 * MEGABIT


@either_path
async def test_a_flood_leaves_streams_half_of_the_path(scene, nat):
    await start_download(scene, flow := await drive_over(scene, nat))
    before = scene.received
    await flow.robot.send(20, rate=500, size=1200)
    shares = [
        each / (20 * MEGABIT) for each in (scene.received - before, 1200 * len(flow.desk.got))
    ]
    assert min(shares) > 0.35


@either_path
@pytest.mark.parametrize("kilobits", [64, 200])
@pytest.mark.parametrize("beside", ["a download", "video"])
async def test_commands_get_through_a_slow_link_that_is_overloaded(scene, nat, kilobits, beside):
    scene.hop.rate = kilobits * MEGABIT / 1000
    flow = await drive_over(scene, nat)
    await flow.robot.send(3)
    since = now()
    if beside == "video":
        await flow.client.create_datagram_server(Noting, "video", allow=ANYONE)
        _, video = await flow.server.create_datagram_endpoint(Noting, flow.client.id, "video")
        load = video.send(30, rate=kilobits // 5, size=1000)
    else:
        load = start_download(scene, flow)
    await asyncio.gather(load, flow.robot.send(30))
    delays = flow.desk.delays(since)
    assert len(delays) > 500 and max(delays) <= MAX_AGE + 0.06 * (1 + nat)


@either_path
@pytest.mark.parametrize("delay", [0.001, 0.05])
async def test_commands_soon_get_through_again_when_the_link_slows_under_video(scene, nat, delay):
    scene.hop.rate, scene.hop.delay = 50 * MEGABIT, delay
    flow = await drive_over(scene, nat)
    await flow.client.create_datagram_server(Noting, "video", allow=ANYONE)
    _, video = await flow.server.create_datagram_endpoint(Noting, flow.client.id, "video")
    sending = asyncio.gather(video.send(30, rate=100, size=1000), flow.robot.send(30))
    await asyncio.sleep(5)
    scene.hop.rate, since = MEGABIT / 5, now() + 5
    await sending
    assert len(flow.desk.delays(since)) > 0.9 * 400


async def test_commands_do_not_wait_for_the_replay_after_a_move_to_a_slow_link(world):
    world.network.rate = 100 * MEGABIT
    flow = await drive(world)
    await flow.server.start_server(pour, "bulk", allow=ANYONE)
    reader, _writer = await flow.client.open_connection(flow.server.id, "bulk")
    for _ in range(200):
        await reader.readexactly(100_000)
    world.network.rate = MEGABIT
    world.machine_of(flow.client).move()
    await flow.robot.send(3)
    assert len(flow.desk.got) > 50
