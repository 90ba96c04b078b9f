"""What an allowed peer, or a nameserver, can make an endpoint hold and do."""

import asyncio

import pytest

from mobistream import ANYONE, Reason, Settings
from mobistream.discovery import messages as m
from mobistream.discovery.directory import MAX_ACCEPTING
from mobistream.links.flow import OVERHEAD_RATE
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import Address
from mobistream.protocol.stream import FIRST_CREDIT
from tests.internals import set_limit
from tests.limits.rogue import (
    KIB,
    MIB,
    Liar,
    Rogue,
    contact,
    echo_time,
    expect,
    holding_at_most,
    now,
    serve,
    stream_bytes,
)

pytestmark = pytest.mark.virtual

WINDOW = Settings().window
RESET = mux.Reset(Reason.ABORTED, "", 0)


@pytest.fixture
async def server(world):
    return await serve(await world.endpoint(nameserver=[]))


@pytest.fixture
def rogue(world, server):
    return Rogue(world.network.machine(), server)


async def fill(session, number=1):
    """Send data until no more credit comes, and give how much that was."""
    sent = 0
    await asyncio.sleep(1)  # or the window would grow, out of the budget
    while credit := session.credit[number]:
        session.say(number, bytes(credit))
        sent += credit
        await asyncio.sleep(0.1)
    return sent


def is_busy(answer):
    return isinstance(answer, mux.Refuse) and answer.reason is Reason.BUSY


async def test_streams_are_limited_for_each_peer_and_in_all(world):
    settings = Settings(max_streams=3, max_streams_per_peer=2)
    server = await serve(await world.endpoint(settings=settings))
    greedy, other = (Rogue(world.network.machine(), server) for _ in range(2))
    first = await greedy.open("ignore")
    answers = [await each.try_open("ignore") for each in [greedy, first, other, other]]
    assert list(map(is_busy, answers)) == [False, True, False, True]
    first.say(1, RESET)
    await other.open("ignore")


async def test_a_place_is_free_for_an_open_right_behind_the_reset(world):
    server = await serve(await world.endpoint(settings=Settings(max_streams=1)))
    session = await Rogue(world.network.machine(), server).open("ignore")
    again = mux.Open("ignore", 0, bytes(16))
    session.link.send([stream_bytes(1, RESET) + stream_bytes(3, again)])
    assert isinstance(await session.answer(3), mux.Accept)


async def test_only_so_many_streams_start_with_a_whole_window(world, server, rogue, monkeypatch):
    async def first_window(session):
        return session.credit[await session.open("ignore")]

    set_limit(monkeypatch, "MAX_ROOMY", 3)
    set_limit(monkeypatch, "MAX_ROOMY_PER_PEER", 2)
    one = await rogue.start()
    other, third = [await Rogue(world.network.machine(), server).start() for _ in range(2)]
    windows = [await first_window(each) for each in [one] * 3 + [other] * 2]
    assert windows == [WINDOW, WINDOW, FIRST_CREDIT, WINDOW, FIRST_CREDIT]
    one.say(1, RESET)
    assert await first_window(other) == FIRST_CREDIT  # it has its share of places already
    assert await first_window(third) == WINDOW


async def test_a_handler_that_does_not_read_takes_in_two_windows(rogue, monkeypatch):
    set_limit(monkeypatch, "MAX_ROOMY_PER_PEER", 1)
    assert await fill(await rogue.open("ignore")) == 2 * WINDOW
    assert await fill(await rogue.open("ignore")) == 2 * FIRST_CREDIT


async def test_a_stream_that_starts_small_grows_to_full_speed(world, server, monkeypatch):
    set_limit(monkeypatch, "MAX_ROOMY", 0)
    pair, start = await world.connect(await world.endpoint(), server, contact(server)), now()
    pair.client.writer.write(bytes(4 * MIB))
    assert await pair.server.reader.readexactly(4 * MIB) == bytes(4 * MIB)
    assert now() - start < 40 * world.network.round_trip  # where a fixed window would take 256


async def test_an_ended_stream_keeps_its_place_until_its_bytes_are_read(world):
    server = await world.endpoint(settings=Settings(max_streams_per_peer=1))
    ends, rogue = [], Rogue(world.network.machine(), server)
    await server.start_server(lambda *end: ends.append(end), "slow", allow=ANYONE)
    sent = await fill(session := await rogue.open("slow"))
    session.say(1, mux.Eof(), RESET)
    assert is_busy(await session.try_open("slow"))
    assert len(await ends[0][0].read()) == sent
    await session.open("slow")


async def test_tiny_data_frames_take_no_more_memory_than_their_bytes(rogue, server):
    session = await rogue.open("ignore")
    await asyncio.sleep(1)
    session.say(1, bytes(WINDOW))  # which the reader takes
    await session.until(lambda: session.credit[1])
    with holding_at_most(64 * KIB):
        session.say(1, *[b"ab"] * 8000)
        await asyncio.sleep(1)
    assert server.streams[0].stats.received == WINDOW + 16_000


async def test_tiny_credits_take_no_more_memory_than_their_bytes(rogue, server):
    session = await rogue.start()
    session.say(await session.open("echo", credit=0), bytes(2000))
    with holding_at_most(24 * KIB):
        for count in range(2, 2000, 2):
            session.say(1, mux.WindowUpdate(0, 2))
            await session.until(lambda: session.received[1] == count)  # noqa: B023


async def test_a_peer_that_pings_and_never_reads_is_owed_one_answer(world, rogue, server):
    world.network.rate = 1e6  # which gives its link a small buffer
    session = await rogue.open("echo")
    session.link.pause_reading()
    session.say(1, bytes(WINDOW))
    await asyncio.sleep(0.5)
    (pipe,) = world.machine_of(server).connections
    before = pipe.sent
    for _ in range(900):
        session.link.send([f.Ping()])
        await asyncio.sleep(0.001)
    assert pipe.sent - before < 100
    assert server.streams[0].state == "connected"


@pytest.mark.parametrize(
    "frame",
    [stream_bytes(1, b"x"), stream_bytes(1, mux.WindowUpdate(0, 1))],
    ids=["data", "credit"],
)
async def test_a_flood_of_tiny_frames_is_read_slowly_and_delays_nobody_else(
    world, rogue, server, frame
):
    async def flood(session):
        for _ in range(3):
            session.link.send([frame * 2500])
            await session.sync()
        assert not session.link.error

    client, sessions = await world.endpoint(), [await rogue.open("ignore") for _ in range(4)]
    await echo_time(client, server)
    usual, start = await echo_time(client, server), now()
    floods = asyncio.gather(*map(flood, sessions))
    assert await echo_time(client, server) == pytest.approx(usual)
    await floods
    rounds = 2  # the last is not waited for
    assert now() - start > rounds * len(sessions) * 2500 * 4 / OVERHEAD_RATE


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
