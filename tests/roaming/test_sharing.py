"""Many streams on one session: what that saves, and that it costs them nothing."""

import asyncio
import contextlib

import pytest

from mobistream import ANYONE, PeerRefused, Reason, Settings, StreamLost
from tests.internals import IDLE_TIMEOUT
from tests.roaming.support import MINUTE, ROUND_TRIP, now
from tests.traffic import echo, round_trip, stream_of

pytestmark = pytest.mark.virtual


async def two_ends(world, *, nat=False, **options):
    client, server = [
        await world.endpoint(world.network.machine(nat=nat), **options) for _ in range(2)
    ]
    for each in client, server:
        await each.start_server(echo, "echo", allow=ANYONE)
    await asyncio.sleep(1)
    return client, server


async def open_many(client, server, count, service="echo"):
    return await asyncio.gather(*(client.open_connection(server.id, service) for _ in range(count)))


@contextlib.contextmanager
def taking(round_trips):
    start = now()
    yield
    assert (now() - start) / ROUND_TRIP == pytest.approx(round_trips, abs=0.1)


def links_of(world, endpoint):
    """Other than the one to the nameserver."""
    return len(world.machine_of(endpoint).connections) - 1


# Round trips


@pytest.mark.parametrize(("wait", "round_trips"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("backwards", [False, True], ids=["same way", "other way"])
async def test_a_further_streams_first_echo_needs_no_handshake(world, wait, round_trips, backwards):
    client, server = await two_ends(world)
    await round_trip(*await client.open_connection(server.id, "echo"))
    await asyncio.sleep(1)
    opener, other = (server, client) if backwards else (client, server)
    with taking(round_trips):
        await round_trip(*await opener.open_connection(other.id, "echo", wait=wait))


@pytest.mark.parametrize("idle", [0, 1000])
@pytest.mark.parametrize("fault", ["move", "cut"])
async def test_an_echo_after_a_move_takes_three_round_trips(world, idle, fault):
    client, server = await two_ends(world)
    busy, *_ = await open_many(client, server, 1 + idle)
    for _ in range(3):
        await round_trip(*busy)
        await asyncio.sleep(2)
        with taking(3):
            getattr(world.machine_of(client), fault)()
            await round_trip(*busy)


async def test_two_thousand_streams_open_and_resume_together(world):
    client, server = await two_ends(world)
    start = now()
    ends = await open_many(client, server, 2000)
    assert now() - start < 0.4
    await asyncio.sleep(2)
    world.machine_of(client).move()
    start = now()
    await asyncio.gather(*(round_trip(*end) for end in ends))
    assert now() - start < 0.3


@pytest.mark.parametrize("nat", [False, True], ids=["direct", "relayed"])
async def test_seven_hundred_opens_at_once_succeed_on_a_long_path(world, nat):
    world.network.round_trip = 0.6
    client, server = await two_ends(world, nat=nat)
    start = now()
    await asyncio.gather(*(round_trip(*end) for end in await open_many(client, server, 700)))
    assert now() - start < (16 if nat else 7) * 0.6


# Idle streams


@pytest.mark.parametrize("nat", [False, True], ids=["direct", "relayed"])
async def test_a_thousand_idle_streams_take_what_one_does(world, nat):
    async def usage():
        await asyncio.sleep(30 * MINUTE)  # until tries for a direct path have slowed down
        pipes = [pipe for machine in machines for pipe in machine.connections]
        before = sum(pipe.sent for pipe in pipes)
        await asyncio.sleep(10 * MINUTE)
        return [len(each.connections) for each in machines], sum(p.sent for p in pipes) - before

    client, server = await two_ends(world, nat=nat)
    machines = world.machine_of(client), world.machine_of(server), world.nameserver_machine
    await open_many(client, server, 1)
    connections, traffic = await usage()
    await open_many(client, server, 999)
    assert await usage() == (connections, pytest.approx(traffic, rel=0.05))
    assert connections == [2, 2, 4 if nat else 2]


# Which session


@pytest.mark.parametrize("nat", [False, True], ids=["direct", "relayed"])
@pytest.mark.parametrize("lead", [0, 0.5, 1, 1.5, 2, 2.5])
async def test_two_ends_that_start_a_session_at_once_settle_on_one(world, nat, lead):
    async def visit(opener, other, delay=0):
        await asyncio.sleep(delay * ROUND_TRIP)
        reader, writer = await opener.open_connection(other.id, "echo")
        await round_trip(reader, writer)
        return writer

    one, other = await two_ends(world, nat=nat)
    first = await asyncio.gather(visit(one, other), visit(other, one, lead))
    await asyncio.sleep(1)
    await asyncio.gather(visit(one, other), visit(other, one))
    for writer in first:
        writer.close()
    await asyncio.sleep(IDLE_TIMEOUT + 2)
    assert links_of(world, one) == links_of(world, other) == 1
    assert len(one.streams) == len(other.streams) == 2


@pytest.mark.parametrize("eighths", range(-3, 4))
async def test_an_open_that_races_an_idle_close_arrives_once(world, eighths):
    async def collect(reader, writer):
        heard.append(await reader.read())
        writer.close()

    async def visit(data):
        reader, writer = await client.open_connection(server.id, "collect", wait=False)
        writer.write(data)
        writer.write_eof()
        assert await reader.read() == b""

    world.network.round_trip, heard = 0.5, []
    client, server = await two_ends(world)
    await server.start_server(collect, "collect", allow=ANYONE)
    await visit(b"first")
    await asyncio.sleep(IDLE_TIMEOUT + eighths / 8)
    await visit(b"second")
    assert heard == [b"first", b"second"]


async def test_an_end_of_file_that_may_have_arrived_is_never_sent_to_another(world):
    client = await world.endpoint(settings=Settings(open_timeout=None))
    server, accepted = await world.endpoint(settings=Settings(patience=10)), asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), "fire", allow=ANYONE)
    reader, writer = await client.open_connection(server.id, "fire", wait=False)
    writer.write_eof()
    far, _writer = await accepted.get()
    assert await far.read() == b""
    with world.machine_of(client).outage():
        await asyncio.sleep(MINUTE)
    with pytest.raises(PeerRefused):
        await asyncio.wait_for(reader.read(), MINUTE)
    assert accepted.empty()


# Refusals


async def test_an_open_waits_for_a_name_that_a_connected_peer_serves_again(world):
    client, server = await two_ends(world)
    service = await server.start_server(echo, "flaky", allow=ANYONE)
    _kept = await client.open_connection(server.id, "flaky")
    service.close()
    opening = asyncio.create_task(client.open_connection(server.id, "flaky"))
    await asyncio.sleep(0.5)
    await server.start_server(echo, "flaky", allow=ANYONE)
    await round_trip(*await asyncio.wait_for(opening, 1))


async def test_all_that_wait_for_a_name_hear_that_it_is_not_for_them(world):
    client, server = await two_ends(world, nameserver=[])
    peer = f"{server.id}@{server.addresses[0]}"
    _kept = await client.open_connection(peer, "echo")
    openings = [asyncio.create_task(client.open_connection(peer, "late")) for _ in range(3)]
    await asyncio.sleep(3)
    await server.start_server(echo, "late", allow=[])
    errors = await asyncio.wait_for(asyncio.gather(*openings, return_exceptions=True), 2)
    assert [error.reason for error in errors] == [Reason.NOT_ALLOWED] * 3


async def test_a_callback_may_write_to_a_stream_whose_open_has_just_come_back(world):
    class Passer(asyncio.Protocol):
        def data_received(self, data):
            writer.write(data)

    client, server = await two_ends(world, nameserver=[])
    peer = f"{server.id}@{server.addresses[0]}"
    service = await server.start_server(echo, "flaky", allow=ANYONE)
    _kept = await client.open_connection(peer, "flaky")
    transport, _ = await client.create_connection(Passer, peer, "echo")
    service.close()
    transport.write(b"passed on")  # its echo comes back together with the refusal
    reader, writer = await client.open_connection(peer, "flaky", wait=False)
    await asyncio.sleep(1)
    await server.start_server(echo, "flaky", allow=ANYONE)
    assert await asyncio.wait_for(reader.readexactly(9), 5) == b"passed on"


@pytest.mark.parametrize("dialler", ["client", "server"])
@pytest.mark.parametrize("checked", [False, True], ids=["on resume", "by check_access"])
async def test_a_revoked_peer_is_sent_no_replay(world, dialler, checked):
    client = await world.endpoint(world.network.machine(nat=dialler == "client"), nameserver=[])
    server, accepted = await world.endpoint(nameserver=[]), asyncio.Queue()
    allowed = {client.id}
    service = await server.start_server(lambda *end: accepted.put_nowait(end), "s", allow=allowed)
    reader, writer = await client.open_connection(f"{server.id}@{server.addresses[0]}", "s")
    _, far = await accepted.get()
    await asyncio.sleep(1)
    with world.machine_of(client).outage():
        far.write(b"secret")
        await asyncio.sleep(0.1)
        allowed.clear()
        if checked:
            service.check_access()
        world.machine_of(client if dialler == "client" else server).move()
        world.machine_of(server).cut()
    with pytest.raises(StreamLost) as caught:
        await asyncio.wait_for(reader.read(1), 5)
    assert caught.value.reason is Reason.NOT_ALLOWED
    assert stream_of(writer).stats.received == 0


async def test_revoking_one_name_spares_the_peers_other_streams(world):
    client, server = await two_ends(world)
    allowed, accepted = {client.id}, asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), "s", allow=allowed)
    kept, (reader, _writer) = [await client.open_connection(server.id, s) for s in ("echo", "s")]
    _, far = await accepted.get()
    world.machine_of(server).unplug()
    far.write(b"secret")
    allowed.clear()
    world.machine_of(server).move()
    with pytest.raises(StreamLost, match="does not allow"):
        await reader.read(1)
    await round_trip(*kept)
