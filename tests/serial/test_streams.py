"""Whole endpoints on a simulated line, mostly at 9600 baud, on the virtual clock."""

import asyncio

import pytest

from mobistream import ANYONE, Endpoint, PeerUnreachable, Reason, Settings, StreamLost
from mobistream.serial.port import CHUNK_TIME
from mobistream.testing import World
from tests.roaming.support import now, one_way, there_and_back
from tests.serial.cable import DEVICE, Cable
from tests.traffic import echo, echoed, payload, send, stream_of, until

pytestmark = pytest.mark.virtual


@pytest.fixture
async def world():
    async with World(round_trip=0.02, rate=50_000) as world:
        yield world


async def line_only(world, cable, **options):
    """Two endpoints, and how the first names the second."""
    server = await world.endpoint(cable.far, nameserver=[], listen=cable.address, **options)
    client = await world.endpoint(cable.near, nameserver=[], listen=None, **options)
    return client, server, f"{server.id}@{cable.address}"


async def with_tcp(world, cable):
    server = await world.endpoint(cable.far, nameserver=[], listen=[":7401", cable.address])
    client = await world.endpoint(cable.near, nameserver=[])
    return client, server, f"{server.id}@{server.addresses[0]},{cable.address}"


async def on_path(pair, path, within):
    ends = pair.client, pair.server
    await until(lambda: all(e.stream.stats.path == path for e in ends), timeout=within, every=0.1)


@pytest.mark.parametrize(
    ("baud", "flip", "delay", "share"),
    [(9600, 0, 0, 0.78), (9600, 1e-4, 0.1, 0.55), (9600, 1e-3, 0.1, 0.25), (115_200, 0, 0, 0.9)],
)
async def test_a_transfer_needs_only_one_link(world, baud, flip, delay, share):
    cable = Cable(world.network, baud, flip=flip, delay=delay)
    pair = await world.connect(*await line_only(world, cable))
    data, started = payload(60_000), now()
    _, got = await asyncio.gather(send(pair.client.writer, data), pair.server.reader.read())
    assert got == data
    assert len(data) / (now() - started) > share * baud / 10
    stats = pair.client.stream.stats
    assert (stats.path, stats.resumes, stats.remote_address) == ("serial", 0, None)


async def test_a_stream_goes_to_the_line_and_back_in_mid_transfer(world):
    cable = Cable(world.network, 9600, flip=1e-4, delay=0.05)
    pair = await world.connect(*await with_tcp(world, cable), handler=echo)
    data = payload(600_000)
    transfer = asyncio.create_task(echoed(pair.client.reader, pair.client.writer, data))
    await asyncio.sleep(2)
    assert pair.client.stream.stats.path == "direct"
    with pair.outage():
        await on_path(pair, "serial", within=15)
        before = pair.server.stream.stats.received
        await asyncio.sleep(400)
        assert before + 100_000 < pair.server.stream.stats.received < len(data)
    await on_path(pair, "direct", within=12)
    assert await transfer == data
    assert pair.client.stream.stats.resumes == 2


async def test_the_relay_is_better_than_the_line(world):
    cable = Cable(world.network, 9600)
    cable.near.nat = cable.far.nat = True
    server = await world.endpoint(cable.far, listen=cable.address)
    client = await world.endpoint(cable.near)
    pair = await world.connect(client, server, f"{server.id}@{cable.address}")
    assert pair.client.stream.stats.path == "relay"
    with pair.outage():
        await there_and_back(pair, within=15)
        assert pair.client.stream.stats.path == "serial"
    await on_path(pair, "relay", within=15)


async def test_a_quick_resume_spends_nothing_on_the_line(world):
    cable = Cable(world.network, 9600)
    pair = await world.connect(*await with_tcp(world, cable))
    await asyncio.sleep(5)
    before = cable.carried
    cable.near.move()
    await there_and_back(pair)
    await asyncio.sleep(60)
    assert cable.carried == before < 500


async def test_the_end_that_listens_on_a_line_falls_back_to_it_too(world):
    cable = Cable(world.network, 9600)
    server, client = [
        await world.endpoint(machine, nameserver=[], listen=[":7401", cable.address])
        for machine in (cable.far, cable.near)
    ]
    pair = await world.connect(client, server, f"{server.id}@{server.addresses[0]}")
    await asyncio.sleep(2)
    with pair.outage():
        await one_way(pair.server, pair.client, within=10)


async def test_a_line_is_told_to_nobody_and_not_tried_for_other_peers(world):
    cable = Cable(world.network, 9600)
    client, server, peer = await with_tcp(world, cable)
    await world.connect(client, server, peer)
    third = Cable(world.network, 9600).near
    pair = await world.connect(
        await world.endpoint(third, nameserver=[]), server, peer.partition(",")[0]
    )
    await asyncio.sleep(5)
    before = cable.carried
    with pair.outage():
        pair.server.writer.write(b"hello")
        await asyncio.sleep(60)
    assert cable.carried == before and third.opened == []
    assert server.addresses == [f"{cable.far.ips[0]}:7401"] and server.lines == [cable.address]


async def test_a_bulk_stream_does_not_starve_a_keystroke(world):
    cable = Cable(world.network, 9600, delay=0.05)
    ends = await line_only(world, cable)
    bulk = await world.connect(*ends)
    bulk.client.writer.write(payload(100_000))
    keys = await world.connect(*ends)
    for _ in range(10):
        assert await there_and_back(keys) < 5 * CHUNK_TIME
        await asyncio.sleep(1.7)
    assert bulk.client.stream.stats.unacked > 10_000
    assert cable.near.opened == cable.far.opened == [DEVICE]


async def test_all_streams_fall_back_with_one_handshake(world):
    cable = Cable(world.network, 9600)
    ends = await with_tcp(world, cable)
    pairs = [await world.connect(*ends) for _ in range(10)]
    with pairs[0].outage():
        times = await asyncio.gather(*(one_way(p.client, p.server) for p in pairs))
        assert max(times) < 10
        await one_way(pairs[0].server, pairs[0].client)
        assert [pair.client.stream.stats.resumes for pair in pairs] == [1] * 10
        assert cable.carried < 7000


@pytest.mark.parametrize(("seconds", "resumes"), [(20, 0), (600, 1)])
async def test_unplugging_is_an_outage(world, seconds, resumes):
    cable = Cable(world.network, 9600)
    pair = await world.connect(*await line_only(world, cable))
    cable.near.socket.unplug()
    waiting = asyncio.create_task(one_way(pair.client, pair.server))
    await asyncio.sleep(seconds)
    assert pair.client.stream.state == "resuming"
    cable.near.socket.is_plugged = True
    assert await waiting < seconds + 12
    await one_way(pair.server, pair.client)
    assert pair.client.stream.stats.resumes >= resumes


async def test_a_missing_device_is_an_error_only_if_there_is_no_other_way(world):
    cable = Cable(world.network, 9600)
    client, server, peer = await with_tcp(world, cable)
    cable.near.socket.unplug()
    with pytest.raises(FileNotFoundError, match=DEVICE):
        await client.open_connection(f"{server.id}@{cable.address}", "any")
    pair = await world.connect(client, server, peer)
    cable.near.socket.is_plugged = True
    with pair.outage():
        await there_and_back(pair, within=15)


async def test_a_restart_of_the_other_end_loses_the_stream(world):
    cable = Cable(world.network, 9600)
    client, server, peer = await line_only(world, cable)
    await server.start_server(echo, "echo", allow=ANYONE)
    reader, _ = await client.open_connection(peer, "echo")
    cable.wires[1].is_cut = True
    await world.stop(server)
    cable.wires[1].is_cut = False
    again = await world.endpoint(cable.far, server.identity, nameserver=[], listen=cable.address)
    await again.start_server(echo, "echo", allow=ANYONE)
    with pytest.raises(StreamLost) as lost:
        await asyncio.wait_for(reader.read(), 10)
    assert lost.value.reason is Reason.RESTARTED


async def test_the_wrong_key_is_named_and_asked_ever_less_often(world):
    cable = Cable(world.network, 9600)
    client, _, _ = await line_only(world, cable, settings=Settings(open_timeout=600))
    with pytest.raises(PeerUnreachable, match=f"{DEVICE}.*wrong key"):
        await client.open_connection(f"{world.identity().id}@{cable.address}", "echo")
    assert cable.carried < 0.1 * 600 * 960


async def test_one_device_has_one_speed(world):
    client, server, _ = await line_only(world, Cable(world.network, 9600))
    with pytest.raises(ValueError, match="in use at 9600 baud"):
        await server.open_connection(f"{client.id}@serial://{DEVICE}?baud=57600", "echo")


@pytest.mark.parametrize("fails", [False, True])
async def test_the_close_frame_crosses_before_an_endpoint_leaves(world, fails):
    cable = Cable(world.network, 9600, delay=0.1)
    server = await world.endpoint(cable.far, nameserver=[], listen=cable.address)
    accepted = asyncio.Queue()
    await server.start_server(lambda *ends: accepted.put_nowait(ends), "sink", allow=ANYONE)
    client = await Endpoint(world.identity(), listen=None, host=cable.near).__aenter__()
    _, writer = await client.open_connection(f"{server.id}@{cable.address}", "sink")
    reader, far_writer = await accepted.get()
    writer.write(data := payload(50_000))
    await asyncio.sleep(10)
    started = now()
    await client.__aexit__(RuntimeError if fails else None, None, None)
    await asyncio.sleep(0.2)
    if fails:
        assert now() - started < 5 and stream_of(far_writer).state == "lost"
    else:
        assert await reader.read() == data and stream_of(far_writer).state == "closed"
    before = cable.carried
    await asyncio.sleep(600)
    assert cable.carried == before
