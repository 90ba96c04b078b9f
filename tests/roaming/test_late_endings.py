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
async def test_an_opening_that_outlasts_the_peer_s_patience_is_refused(world, open_timeout):
    client = await world.endpoint(settings=Settings(open_timeout=open_timeout))
    server = await world.endpoint(settings=Settings(patience=10))
    accepted = asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), "slow", allow=ANYONE)
    opening = asyncio.create_task(client.open_connection(server.id, "slow"))
    _, writer = await accepted.get()
    with world.machine_of(client).outage():  # which swallows the answer
        await asyncio.sleep(MINUTE)
    assert writer.get_extra_info("stream").state is State.LOST
    with pytest.raises(PeerRefused) as caught:
        await opening
    assert caught.value.reason is Reason.PATIENCE
