"""What an application was told has failed never arrives later, and nothing arrives twice."""

import asyncio
import errno
import random
from unittest import mock

import pytest

from mobistream import ANYONE, PeerRefused, PeerUnreachable, Reason, Settings, State, StreamLost
from mobistream.protocol import endings
from mobistream.protocol.codec import MAX_ARRAY
from mobistream.protocol.reasons import Loss
from tests.internals import drivers_of
from tests.needs import slow
from tests.roaming.support import HOUR, MINUTE, connected, now, one_way, there_and_back
from tests.traffic import payload

pytestmark = pytest.mark.virtual

paths = pytest.mark.parametrize("nat", [(), ("client", "server")], ids=["direct", "relayed"])


async def serve_commands(server):
    """Give a list that gains an entry for each stream, with all that came on it."""
    commands = []

    async def obey(reader, writer):
        commands.append(command := bytearray())
        while data := await reader.read(1000):
            command += data
        writer.close()

    await server.start_server(obey, "drive", allow=ANYONE)
    return commands


async def send(client, server, command):
    reader, writer = await client.open_connection(server.id, "drive", wait=False)
    writer.write(command)
    writer.write_eof()
    await reader.read()


@paths
@pytest.mark.parametrize("silent", ["client", "server"])
@pytest.mark.parametrize("rest_of_outage", [0, 10, HOUR])
async def test_an_open_that_timed_out_never_arrives(world, nat, silent, rest_of_outage):
    pair = await connected(world, nat=nat)
    client, server = pair.client.endpoint, pair.server.endpoint
    commands = await serve_commands(server)
    await send(client, server, b"first")
    with getattr(pair, silent).machine.outage():
        with pytest.raises(PeerUnreachable, match="; 7 unacknowledged bytes may have arrived"):
            await send(client, server, b"forward")
        await asyncio.sleep(rest_of_outage + world.network.round_trip)
    await there_and_back(pair)
    await send(client, server, b"forward")
    await asyncio.sleep(5 * MINUTE)
    assert commands == [b"first", b"forward"]


async def test_an_open_that_never_left_raises_no_doubt(world):
    pair = await connected(world)
    with pair.outage():
        await asyncio.sleep(MINUTE)
        with pytest.raises(PeerUnreachable) as caught:
            await send(pair.client.endpoint, pair.server.endpoint, b"forward")
    assert "may have arrived" not in str(caught.value)


@paths
@pytest.mark.parametrize("sender", ["client", "server"])
@pytest.mark.parametrize("wait", [0.1, 2, MINUTE], ids=["looks alive", "silent", "long silent"])
async def test_the_bytes_of_an_aborted_stream_never_arrive(world, nat, sender, wait):
    bystander = await connected(world, nat=nat)
    pair = await world.connect(bystander.client.endpoint, bystander.server.endpoint)
    near, far = (pair.client, pair.server) if sender == "client" else (pair.server, pair.client)
    await one_way(near, far)
    with far.machine.outage():
        near.writer.write(b"forward")
        near.writer.write_eof()
        await asyncio.sleep(wait)
        near.stream.abort()
        await asyncio.sleep(2)
    with pytest.raises(StreamLost) as caught:
        await far.reader.read(1)
    assert caught.value.reason is Reason.ABORTED
    await there_and_back(bystander)


@paths
async def test_the_old_link_delivers_nothing_when_its_path_is_back_before_a_new_link(world, nat):
    pair = await connected(world, nat=nat)
    with pair.server.machine.outage():
        pair.client.writer.write(b"forward")
        await asyncio.sleep(2)
        pair.client.stream.abort()
        await asyncio.sleep(0.1)
        pair.client.machine.dial_error = pair.server.machine.dial_error = errno.ENETUNREACH
    await asyncio.sleep(MINUTE)
    assert pair.server.stream.stats.received == 0


async def test_more_streams_are_cancelled_than_one_frame_holds(world):
    pair = await connected(world)
    client, server = pair.client.endpoint, pair.server.endpoint
    commands = await serve_commands(server)
    await send(client, server, b"first")
    with pair.outage():
        sends = [send(client, server, b"forward") for _ in range(3 * MAX_ARRAY)]
        errors = await asyncio.gather(*sends, return_exceptions=True)
    assert {type(error) for error in errors} == {PeerUnreachable}
    await there_and_back(pair)
    await send(client, server, b"last")
    assert commands == [b"first", b"last"]


async def test_a_stream_that_is_aborted_during_a_slow_replay_gets_no_more_of_it(world):
    pair = await connected(world)
    bystander = await world.connect(pair.client.endpoint, pair.server.endpoint)
    with pair.outage():
        pair.client.writer.write(payload(120_000))
        await asyncio.sleep(5)
        world.network.rate = 2000
        pair.client.machine.cut()
    got = await pair.server.reader.readexactly(1000)
    pair.client.stream.abort()
    with pytest.raises(StreamLost):
        while data := await pair.server.reader.read(1 << 20):
            got += data
    assert got == payload(120_000)[: len(got)]
    assert len(got) < 50_000, "only what the link already held"
    await there_and_back(bystander)


@paths
async def test_bytes_never_arrive_once_their_sender_has_run_out_of_patience(world, nat):
    client, server = [
        await world.endpoint(world.network.machine(nat=bool(nat)), settings=Settings(patience=3))
        for _ in range(2)
    ]
    pair = await world.connect(client, server)
    await asyncio.sleep(0.3)
    with pair.server.machine.outage():
        pair.client.writer.write(b"forward")
        with pytest.raises(StreamLost, match="; 7 unacknowledged bytes may have arrived"):
            await pair.client.reader.read()
        await asyncio.sleep(0.1)
    await asyncio.sleep(MINUTE)
    assert pair.server.stream.stats.received == 0


@paths
async def test_a_peer_hears_of_a_shutdown_that_would_wait_behind_a_slow_download(world, nat):
    world.network.rate = 8000
    pair = await connected(world, nat=nat)
    pair.server.writer.write(payload(1_000_000))
    reading = asyncio.create_task(pair.client.reader.read())
    await asyncio.sleep(0.5)  # The round trip has yet to show the queue.
    await world.stop(pair.server.endpoint)
    # A kernel discards a departed program's queue as soon as the peer sends anything.
    with pair.server.machine.outage(), pytest.raises(StreamLost) as caught:
        await asyncio.wait_for(reading, MINUTE)
    assert caught.value.reason is Reason.SHUTDOWN


@paths
@pytest.mark.parametrize(("outage", "longest_stay"), [(0, 15), (MINUTE, 2)])
async def test_bytes_never_arrive_once_their_sender_has_left(world, nat, outage, longest_stay):
    pair = await connected(world, nat=nat)
    with pair.client.machine.outage():
        pair.server.writer.write(b"forward")
        await asyncio.sleep(outage + world.network.round_trip)
        began = now()
        await world.stop(pair.server.endpoint)
        assert now() - began <= longest_stay
    await asyncio.sleep(MINUTE)
    assert pair.client.stream.stats.received == 0


async def test_a_peer_that_has_hung_up_is_not_waited_for(world):
    pair = await connected(world)
    pair.server.writer.write(b"forward")
    for driver in drivers_of(pair.client.endpoint):
        driver.link.fail(ConnectionAbortedError())
    await asyncio.sleep(world.network.round_trip * 0.75)
    with pair.client.machine.outage():
        began = now()
        await world.stop(pair.server.endpoint)
        assert now() - began < 3


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(endings, "MAX_REMEMBERED", 2)


async def end_other_sessions(world, server):
    await server.start_server(lambda reader, writer: writer.close(), "other", allow=ANYONE)
    for _ in range(5):
        other = await world.endpoint()
        await other.open_connection(server.id, "other")
        await world.stop(other)


@pytest.mark.parametrize("whole_ids", [0, endings.MAX_WHOLE_IDS])
async def test_a_start_is_not_taken_again_after_its_session_is_forgotten(
    world, forgetful, monkeypatch, whole_ids
):
    monkeypatch.setattr(endings, "MAX_WHOLE_IDS", whole_ids)
    client = await world.endpoint(settings=Settings(open_timeout=None))
    server = await world.endpoint(settings=Settings(patience=60))
    commands = await serve_commands(server)
    sending = asyncio.create_task(send(client, server, b"fire"))
    while not commands:
        await asyncio.sleep(0.001)
    with world.machine_of(client).outage():  # which swallows the answer
        await asyncio.sleep(2 * MINUTE)
        await end_other_sessions(world, server)
    with pytest.raises(PeerRefused, match="; 4 unacknowledged bytes may have arrived") as caught:
        await sending
    assert caught.value.reason is Reason.UNKNOWN_STREAM
    await send(client, server, b"next")
    assert commands == [b"fire", b"next"]


async def test_thousands_of_unconfirmed_sessions_refuse_no_other_retry():
    def retry(session):
        return ("peer", b"", session, False), mock.Mock(session=session, state=mock.Mock(number=2))

    unconfirmed = mock.Mock(trusted=True, parameters=mock.Mock(initiator=False))
    unconfirmed.session = mock.Mock(was_heard=False, loss=Loss(Reason.PATIENCE, by_peer=False))

    noise, before, after = random.Random(0), endings.Endings(), endings.Endings()
    ended = [noise.randbytes(16) for _ in range(10_000)]
    for session in ended:
        before.add(("peer", b"", session, False), unconfirmed, 0.0)
    after.restore(before.save(), before.unconfirmed, 0.0)
    assert all(after.refusal(*retry(session)) for session in ended[:100])
    assert not any(after.refusal(*retry(noise.randbytes(16))) for _ in range(200))


@slow
@paths
async def test_any_number_of_quick_moves_ends_no_session(world, nat):
    world.network.round_trip = 0.0001
    pair = await connected(world, nat=nat)
    for _ in range(800):
        pair.client.machine.move()
        await there_and_back(pair)
    assert pair.client.stream.stats.resumes >= 800


@pytest.mark.parametrize("frozen", [False, True], ids=["reading", "frozen"])
async def test_addresses_that_flap_beside_a_link_end_no_session(world, frozen):
    pair = await connected(world, nameserver=[], settings=Settings(heartbeat=3600))
    [connection] = pair.server.machine.connections
    if frozen:
        connection.pause_reading()
        pair.client.machine.dial_error = errno.ENETUNREACH
    for number in range(1500):
        pair.client.machine.bridges = [f"172.17.0.{1 + number % 2}"]
        pair.client.machine.notify()
        await asyncio.sleep(0.001)
    connection.resume_reading()
    await there_and_back(pair)
    assert (pair.client.stream.state, pair.client.stream.stats.resumes) == (State.CONNECTED, 0)
