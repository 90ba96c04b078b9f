"""A flush never hangs on a live link (rule 13)."""

import asyncio

import pytest

from mobistream import ANYONE
from tests.roaming.support import connected

pytestmark = pytest.mark.virtual


class Greeter(asyncio.Protocol):
    def connection_made(self, transport):
        transport.write(b"banner")


async def test_bytes_that_arrive_behind_an_open_whose_server_writes_at_once_are_flushed(world):
    pair = await connected(world)
    client, server = pair.client.endpoint, pair.server.endpoint
    await server.create_server(Greeter, "greeter", allow=ANYONE)
    await client.open_connection(server.id, "greeter")
    # While this flush waits for its reader, each write of the server's asks for a checkpoint.
    pair.server.writer.write(bytes(1 << 20))
    stalled = asyncio.create_task(pair.server.stream.flush())
    await asyncio.sleep(2)
    opening = asyncio.create_task(client.open_connection(server.id, "greeter"))
    await asyncio.sleep(0)
    pair.client.writer.write(b"behind the open")
    await asyncio.wait_for(pair.client.stream.flush(), 1)
    await opening
    assert stalled.cancel()
