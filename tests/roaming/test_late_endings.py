"""Endings that come just too late for something, which the seeded simulation found."""

import asyncio

import pytest

from mobistream import ANYONE, Endpoint, PeerRefused, Reason, Settings, State, StreamLost
from tests.roaming.support import MINUTE, connected

pytestmark = pytest.mark.virtual


async def test_leaving_reports_bytes_written_after_the_peer_had_closed(world):
    server = await world.endpoint()
    await server.start_server(lambda reader, writer: writer.close(), "brief", allow=ANYONE)
    client = Endpoint(
        world.identity(), nameserver=world.nameserver.contact, host=world.network.machine()
    )
    with pytest.raises(StreamLost) as caught:
        async with client:
            reader, writer = await client.open_connection(server.id, "brief")
            assert await reader.read() == b""
            writer.write(b"unheard")
            writer.close()
    assert caught.value.reason is Reason.PEER_CLOSED


async def test_aborting_a_finished_stream_gives_its_reader_no_early_end_of_file(world):
    pair = await connected(world)
    pair.client.writer.transport.pause_reading()
    pair.server.writer.write(b"unread")
    pair.server.writer.close()
    await pair.server.writer.wait_closed()
    assert pair.client.stream.state is State.CLOSED
    pair.client.stream.abort()
    assert await pair.client.reader.read() == b"unread"


@pytest.mark.parametrize("open_timeout", [None, 10 * MINUTE])
async def test_an_opening_that_outlasts_the_peer_s_patience_is_made_anew(world, open_timeout):
    client = await world.endpoint(settings=Settings(open_timeout=open_timeout))
    server = await world.endpoint(settings=Settings(patience=10))
    accepted = asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), "slow", allow=ANYONE)
    opening = asyncio.create_task(client.open_connection(server.id, "slow"))
    _, writer = await accepted.get()
    with world.machine_of(client).outage():  # which swallows the answer
        await asyncio.sleep(MINUTE)
    assert writer.get_extra_info("stream").state is State.LOST
    _, near = await opening
    near.write(b"hello")
    reader, _writer = await accepted.get()
    assert await reader.readexactly(5) == b"hello"


async def test_an_opening_whose_first_bytes_may_have_arrived_is_never_made_anew(world):
    client = await world.endpoint(settings=Settings(open_timeout=None))
    server = await world.endpoint(settings=Settings(patience=10))
    accepted = asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), "slow", allow=ANYONE)
    reader, writer = await client.open_connection(server.id, "slow", wait=False)
    writer.write(b"fire")
    far, _writer = await accepted.get()
    assert await far.readexactly(4) == b"fire"
    with world.machine_of(client).outage():
        await asyncio.sleep(MINUTE)
    with pytest.raises(PeerRefused) as caught:
        await reader.read()
    assert caught.value.reason is Reason.PATIENCE
    assert accepted.empty()


async def test_an_abort_during_a_long_outage_keeps_its_reason(world):
    pair = await connected(world, nameserver=[])
    with pair.outage():
        pair.server.machine.cut()
        pair.server.stream.abort()
        await asyncio.sleep(3 * MINUTE)
    with pytest.raises(StreamLost) as caught:
        await pair.client.reader.read()
    assert caught.value.reason is Reason.ABORTED
