"""What an allowed peer, or a nameserver, can make an endpoint hold and do."""

import asyncio

import pytest

from mobistream import ANYONE, Reason, Settings
from mobistream.discovery import messages as m
from mobistream.discovery.directory import MAX_ACCEPTING
from mobistream.links.flow import OVERHEAD_RATE
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import Address
from mobistream.streams import quota
from tests.limits.rogue import (
    KIB,
    MIB,
    Liar,
    Rogue,
    echo_time,
    expect,
    holding_at_most,
    now,
    serve,
)

pytestmark = pytest.mark.virtual

WINDOW = Settings().window


@pytest.fixture
async def server(world):
    return await serve(await world.endpoint(nameserver=[]))


@pytest.fixture
def rogue(world, server):
    return Rogue(world.network.machine(), server)


async def fill(link, credit):
    """Send data until no more credit comes, and give how much that was."""
    sent = 0
    await asyncio.sleep(1)  # or the window would grow, out of the budget
    try:
        while True:
            link.send([bytes(credit - sent)])
            sent = credit
            credit = (await asyncio.wait_for(expect(link, f.Credit), 0.1)).limit
    except TimeoutError:
        return sent


async def test_streams_are_limited_for_each_peer_and_in_all(world):
    settings = Settings(max_streams=3, max_streams_per_peer=2)
    server = await serve(await world.endpoint(settings=settings))
    greedy, other = (Rogue(world.network.machine(), server) for _ in range(2))
    answers = [await rogue.try_open("ignore") for rogue in [greedy] * 3 + [other] * 2]
    busy = [answer == f.Refuse(Reason.BUSY) for _, answer in answers]
    assert busy == [False, False, True, False, True]
    answers[0][0].send([f.Abort(Reason.ABORTED, "", 0)])
    await other.open("ignore")


async def test_only_so_many_streams_start_with_a_whole_window(world, server, rogue, monkeypatch):
    monkeypatch.setattr(quota, "MAX_ROOMY", 3)
    monkeypatch.setattr(quota, "MAX_ROOMY_PER_PEER", 2)
    other, small = Rogue(world.network.machine(), server), quota.SMALL_WINDOW
    opened = [await each.open("ignore") for each in [rogue] * 3 + [other] * 2]
    assert [credit for _, credit in opened] == [WINDOW, WINDOW, small, WINDOW, small]
    opened[0][0].send([f.Abort(Reason.ABORTED, "", 0)])
    assert (await other.open("ignore"))[1] == small  # it has its share of places already
    assert (await Rogue(world.network.machine(), server).open("ignore"))[1] == WINDOW


async def test_a_handler_that_does_not_read_takes_in_two_windows(rogue, monkeypatch):
    monkeypatch.setattr(quota, "MAX_ROOMY_PER_PEER", 1)
    assert await fill(*await rogue.open("ignore")) == 2 * WINDOW
    assert await fill(*await rogue.open("ignore")) == 2 * quota.SMALL_WINDOW


async def test_a_stream_that_starts_small_grows_to_full_speed(world, server, monkeypatch):
    monkeypatch.setattr(quota, "MAX_ROOMY", 0)
    pair, start = await world.connect(await world.endpoint(), server, contact(server)), now()
    pair.client.writer.write(bytes(4 * MIB))
    assert await pair.server.reader.readexactly(4 * MIB) == bytes(4 * MIB)
    assert now() - start < 40 * world.network.round_trip  # where a fixed window would take 256


async def test_an_ended_stream_keeps_its_place_until_its_bytes_are_read(world):
    server = await world.endpoint(settings=Settings(max_streams_per_peer=1))
    ends, rogue = [], Rogue(world.network.machine(), server)
    await server.start_server(lambda *end: ends.append(end), "slow", allow=ANYONE)
    link, credit = await rogue.open("slow")
    sent = await fill(link, credit)
    link.send([f.Eof(), f.Abort(Reason.ABORTED, "", 0)])
    assert (await rogue.try_open("slow"))[1] == f.Refuse(Reason.BUSY)
    assert len(await ends[0][0].read()) == sent
    await rogue.open("slow")


async def test_tiny_data_frames_take_no_more_memory_than_their_bytes(rogue, server):
    link, credit = await rogue.open("ignore")
    await asyncio.sleep(1)
    link.send([bytes(credit)])  # which the reader takes
    await expect(link, f.Credit)
    with holding_at_most(64 * KIB):
        link.send([b"ab"] * 8000)
        await asyncio.sleep(1)
    assert server.streams[0].stats.received == credit + 16_000


async def test_tiny_credits_take_no_more_memory_than_their_bytes(rogue, server):
    link, _ = await rogue.open("echo")
    link.send([bytes(2000)])
    with holding_at_most(24 * KIB):
        for limit in range(2, 2000, 2):
            link.send([f.Credit(limit)])
            assert await expect(link, bytes) == bytes(2)


async def test_a_peer_that_pings_and_never_reads_is_owed_one_answer(world, rogue, server):
    world.network.rate = 1e6  # which gives its link a small buffer
    link, _ = await rogue.open("echo")
    link.pause_reading()
    link.send([f.Credit(WINDOW), bytes(WINDOW)])
    await asyncio.sleep(0.5)
    (pipe,) = world.machine_of(server).connections
    before = pipe.sent
    for _ in range(1000):
        link.send([f.Ping()])
        await asyncio.sleep(0.001)
    assert pipe.sent - before < 100
    assert server.streams[0].state == "connected"


@pytest.mark.parametrize("frame", [b"", b"x", f.Pong()], ids=["empty", "tiny", "control"])
async def test_a_flood_of_frames_is_read_slowly_and_delays_nobody_else(world, rogue, server, frame):
    async def flood(link):
        for _ in range(3):
            link.send([bytearray(f.STREAM.encode([frame]) * 2500), f.Ping()])
            await expect(link, f.Pong)

    client, links = await world.endpoint(), [(await rogue.open("ignore"))[0] for _ in range(4)]
    usual, start = await echo_time(client, server), now()
    floods = asyncio.gather(*map(flood, links))
    assert await echo_time(client, server) == pytest.approx(usual)
    await floods
    assert (
        now() - start > 2 * len(links) * 2500 * 4 / OVERHEAD_RATE
    )  # the last round is not waited for


async def test_a_nameservers_endless_records_are_not_kept(world):
    liar = await Liar(world.network.machine()).start()
    client, peer = await world.endpoint(nameserver=liar.contact), world.identity().id
    link, opening = await liar.attach(), asyncio.create_task(client.open_connection(peer, "echo"))
    await expect(link, m.Watch)
    with holding_at_most(640 * KIB):
        for serial in range(12):
            addresses = tuple(Address(f"10.9.{serial}.{n}", 1) for n in range(10))
            records = tuple(
                m.Record(bytes([serial, n] * 8), serial, 0, ("echo",), addresses, False)
                for n in range(80)
            )
            link.send([m.Records(peer if serial % 2 else world.identity().id, records)])
            await asyncio.sleep(0.2)
    assert 0 < len(asyncio.all_tasks()) < 50
    opening.cancel()


async def test_a_nameserver_can_start_only_so_many_relays(world):
    liar = await Liar(world.network.machine()).start()
    server = await serve(await world.endpoint(nameserver=liar.contact))
    link = await liar.attach()
    with holding_at_most(8 * MIB):
        link.send([m.Incoming(server.id, n.to_bytes(16)) for n in range(1000)])
        await asyncio.sleep(0.5)
    assert liar.links.qsize() == MAX_ACCEPTING
    assert await echo_time(await world.endpoint(), server) < 0.1


def contact(endpoint):
    return f"{endpoint.id}@{endpoint.addresses[0]}"
