"""What an application does in its callbacks, while more of the same read is still to come."""

import asyncio
import errno

import pytest

from mobistream import ANYONE, PeerRefused, Reason, State, StreamLost
from mobistream.testing import World
from tests.traffic import echo, round_trip, stream_of

pytestmark = pytest.mark.virtual


@pytest.fixture
async def world():
    async with World(round_trip=0.1) as world:
        yield world


@pytest.fixture
async def server(world):
    return await world.endpoint()


@pytest.fixture
async def client(world):
    return await world.endpoint()


class Inbox(asyncio.Protocol):
    def __init__(self, received):
        self.received = received

    def __len__(self):
        return len(self.received)

    def data_received(self, data):
        self.received.append(data)


async def send_with_the_open(client, server, service, data):
    reader, writer = await client.open_connection(server.id, service, wait=False)
    writer.write(data)
    writer.write_eof()
    return reader, writer


async def test_bytes_that_come_with_the_open_are_not_confirmed_for_a_protocol_that_closes(
    client, server
):
    class Closing(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()

    await server.create_server(Closing, "test", allow=ANYONE)
    _, writer = await send_with_the_open(client, server, "test", b"important")
    with pytest.raises(StreamLost) as caught:
        await stream_of(writer).flush()
    assert caught.value.acked == 0


async def test_streams_that_open_together_are_given_their_bytes_in_that_order(client, server):
    received = []  # While this is empty, the protocols are falsy.
    await server.create_server(lambda: Inbox(received), "test", allow=ANYONE)
    sent = [b"%d" % index for index in range(5)]
    for reader, _ in [await send_with_the_open(client, server, "test", each) for each in sent]:
        await reader.read()
    assert received == sent


async def test_an_open_behind_a_revocation_that_ends_the_session_reaches_no_application(
    client, server
):
    allowed, received, states, transports = {client.id}, [], [], []

    class Revoking(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

        def data_received(self, data):
            allowed.clear()
            service.check_access()
            states.append(transports[0].get_extra_info("stream").state)

    service = await server.create_server(Revoking, "private", allow=allowed)
    await server.create_server(lambda: Inbox(received), "public", allow=ANYONE)
    _, writer = await client.open_connection(server.id, "private")
    await asyncio.sleep(5)
    transports[0].write(b"undelivered")
    writer.write(b"log out")
    reader, _ = await send_with_the_open(client, server, "public", b"launch")
    with pytest.raises(PeerRefused):
        await reader.read()
    assert (states, received) == ([State.LOST], [])


async def test_an_allow_function_may_end_streams(client, server):
    def allow(id):
        if not is_allowed:
            service.abort_clients()
        return is_allowed

    is_allowed = True
    service = await server.start_server(echo, "test", allow=allow)
    ends = [await client.open_connection(server.id, "test") for _ in range(3)]
    is_allowed = False
    service.check_access()
    for reader, _ in ends:
        with pytest.raises(StreamLost):
            await reader.read()


@pytest.mark.parametrize("data", [b"data", b""], ids=["data_received", "eof_received"])
async def test_a_protocol_that_lacks_a_callback_loses_its_stream(client, server, loop_errors, data):
    await server.create_server(asyncio.BaseProtocol, "test", allow=ANYONE)
    reader, _ = await send_with_the_open(client, server, "test", data)
    with pytest.raises(StreamLost) as caught:
        await reader.read()
    assert caught.value.reason is Reason.HANDLER_FAILED
    assert loop_errors.pop()


async def test_an_error_while_an_open_is_answered_costs_only_that_stream(
    world, client, server, loop_errors, monkeypatch
):
    def fail(_):
        raise OSError(errno.EIO, "planted")

    await server.start_server(echo, "test", allow=ANYONE)
    kept = await client.open_connection(server.id, "test")
    monkeypatch.setattr(world.machine_of(server), "has_descriptors", fail)
    with pytest.raises(PeerRefused) as caught:
        await client.open_connection(server.id, "test")
    assert caught.value.reason is Reason.HANDLER_FAILED
    await round_trip(*kept)
    assert loop_errors.pop()
