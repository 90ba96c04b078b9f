"""End of file is only ever the peer's own word, and leaving loses nothing."""

import asyncio
import contextlib
import gc
import pickle

import pytest

from mobistream import ANYONE, Reason, Settings, State, StreamLost
from mobistream.system.host import Host
from tests.internals import set_limit
from tests.loopback import Wire, connect, connected, contact, endpoint
from tests.traffic import payload, send, settle, small, stream_of, until


async def lost(reading):
    with pytest.raises(StreamLost) as caught:
        await reading
    assert isinstance(caught.value, ConnectionResetError)
    return caught.value


async def test_an_abort_is_a_loss_that_says_how_much_arrived():
    async with connected() as (near, far):
        near.writer.write(b"12345")
        await near.stream.flush()
        far.stream.abort()
        error = await lost(near.reader.read())
        assert (error.reason, error.acked) == (Reason.ABORTED, 5)
        assert pickle.loads(pickle.dumps(error)).acked == 5
        assert near.stream.state is State.LOST
        await lost(near.writer.drain())


async def test_a_loss_after_end_of_file_fails_only_writing():
    async with connected() as (near, far):
        near.writer.transport.pause_reading()
        await send(far.writer, b"all of it")
        await far.stream.flush()
        far.stream.abort()
        await until(lambda: near.stream.state is State.LOST)
        near.writer.transport.resume_reading()
        assert await near.reader.read() == b"all of it"
        await lost(near.writer.drain())


async def test_closing_with_data_unread_delivers_ours_and_fails_theirs():
    async with connected(small()) as (near, far):
        far.writer.write(bytes(500_000))
        near.writer.write(b"goodbye")
        near.writer.close()
        await near.writer.wait_closed()
        assert await far.reader.read() == b"goodbye"
        assert (await lost(far.writer.drain())).reason is Reason.PEER_CLOSED


@pytest.mark.parametrize("failure", [RuntimeError, asyncio.CancelledError])
async def test_half_a_reply_never_looks_complete(failure, loop_errors):
    async def handle(reader, writer):
        writer.write(b"half")
        await stream_of(writer).flush()
        raise failure

    async with endpoint() as server, endpoint() as client:
        await server.start_server(handle, "test", allow=ANYONE)
        reader, _writer = await client.open_connection(contact(server), "test")
        assert (await lost(reader.read())).reason is Reason.HANDLER_FAILED
    assert len(loop_errors) == (failure is RuntimeError)
    loop_errors.clear()


@pytest.mark.parametrize("failure", [RuntimeError, asyncio.CancelledError])
async def test_a_protocol_that_raises_aborts_its_stream(failure, loop_errors):
    class Broken(asyncio.Protocol):
        def data_received(self, data):
            raise failure

    async with endpoint() as server, endpoint() as client:
        await server.create_server(Broken, "test", allow=ANYONE)
        reader, writer = await client.open_connection(contact(server), "test")
        writer.write(b"x")
        assert (await lost(reader.read())).reason is Reason.HANDLER_FAILED
    assert loop_errors.pop()


async def test_a_protocol_that_aborts_twice_still_gets_no_error():
    outcome = asyncio.get_running_loop().create_future()

    class Waiting(asyncio.Protocol):
        def connection_lost(self, exc):
            outcome.set_result(exc)

    async with endpoint() as server, endpoint() as client:
        await server.create_server(asyncio.Protocol, "test", allow=ANYONE)
        transport, _ = await client.create_connection(Waiting, contact(server), "test")
        transport.abort()
        transport.abort()
        assert await outcome is None


async def test_a_handler_that_returns_without_closing_has_finished():
    async def handle(reader, writer):
        writer.write(b"done")

    async with endpoint() as server, endpoint() as client:
        await server.start_server(handle, "test", allow=ANYONE)
        reader, _writer = await client.open_connection(contact(server), "test")
        assert await reader.read() == b"done"


async def test_a_buffer_may_be_reused_as_soon_as_it_is_written():
    async with connected() as (near, far):
        for letter in b"abc":
            near.writer.write(buffer := bytearray([letter]))
            buffer[0] = 0
        assert await far.reader.readexactly(3) == b"abc"


async def test_waiting_for_the_close_waits_until_the_peer_holds_every_byte():
    async with Wire() as wire, connected(host=wire) as (near, far):
        with wire.outage():
            near.writer.write(b"last words")
            near.writer.close()
            closing = asyncio.create_task(near.writer.wait_closed())
            await until(lambda: near.stream.state is State.RESUMING)
            assert not closing.done()
        await closing
        assert await far.reader.read() == b"last words"


async def test_leaving_delivers_what_was_written():
    data = payload(1_000_000)
    async with endpoint() as server:
        async with endpoint() as client:
            near, far = await connect(client, server)
            reading = asyncio.create_task(far.reader.read())
            near.writer.write(data)
        assert await reading == data


@pytest.mark.parametrize("how", ["times out", "is cancelled", "fails"])
async def test_leaving_after_an_interrupted_upload_delivers_it_without_an_end_of_file(how):
    async def upload():
        _, writer = await client.open_connection(contact(server), "upload")
        writer.write(data)
        if how == "times out":
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await writer.drain()
        elif how == "is cancelled":
            raise asyncio.CancelledError
        else:
            raise LookupError

    async def take(reader, writer):
        with pytest.raises(StreamLost):
            while piece := await reader.read(1 << 16):
                received.extend(piece)
        was_lost.set()

    data, received, was_lost = payload(1_000_000), bytearray(), asyncio.Event()
    async with endpoint() as server:
        await server.start_server(take, "upload", allow=ANYONE)
        async with endpoint() as client:
            await asyncio.gather(upload(), return_exceptions=True)
        await was_lost.wait()
    assert received == data


async def test_leaving_raises_if_bytes_cannot_be_delivered(monkeypatch):
    set_limit(monkeypatch, "LONGEST_CLOSE_GRACE", 0.5)
    async with Wire() as wire, endpoint() as server:
        with pytest.raises(StreamLost) as caught:
            async with endpoint(Settings(linger=0.05), listen=None, host=wire) as client:
                near, _far = await connect(client, server)
                near.writer.write(b"delivered")
                await near.stream.flush()
                wire.passing.clear()
                near.writer.write(b"stuck")
        assert (caught.value.reason, caught.value.acked) == (Reason.LINGER, 9)
        wire.passing.set()


async def test_leaving_reports_a_loss_that_the_program_never_saw():
    async with endpoint(small()) as server:
        with pytest.raises(StreamLost):
            async with endpoint() as client:
                near, far = await connect(client, server)
                near.writer.write(bytes(1_000_000))
                near.writer.close()
                far.stream.abort()
                await until(lambda: not client.streams)


@pytest.mark.parametrize("failure", [RuntimeError, asyncio.CancelledError])
async def test_leaving_by_an_exception_tells_the_peer(failure):
    async with endpoint() as server:
        with pytest.raises(failure):
            async with endpoint() as client:
                near, far = await connect(client, server)
                near.writer.write(b"half")
                raise failure
        assert (await lost(far.reader.read())).reason is Reason.SHUTDOWN


async def test_leaving_aborts_unfinished_handlers():
    cancelled = []

    async def handle(reader, writer):
        writer.write(b"half")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    async with endpoint() as client:
        async with endpoint() as server:
            await server.start_server(handle, "test", allow=ANYONE)
            reader, _writer = await client.open_connection(contact(server), "test")
            await reader.readexactly(4)
        assert cancelled
        assert (await lost(reader.read())).reason is Reason.SHUTDOWN


async def test_a_reader_that_outlives_its_endpoint_gets_no_end_of_file():
    async with endpoint() as server:
        async with endpoint() as client:
            near, _far = await connect(client, server)
        assert (await lost(near.reader.read())).reason is Reason.SHUTDOWN


async def test_changes_gives_every_state_in_order():
    """Only one end dials, as dials that cross may resume twice."""
    async with connected(host=Host()) as (near, far):
        changes = near.stream.changes()
        await near.endpoint.migrate()
        far.writer.write_eof()
        assert await near.reader.read() == b""
        near.writer.close()
        states = [state async for state in changes]
        assert states == [State.CONNECTED, State.RESUMING, State.CONNECTED, State.CLOSED]


async def test_nothing_is_left_running_after_leaving():
    before = asyncio.all_tasks()
    async with connected() as (near, _far):
        await near.endpoint.migrate()
    await settle()
    gc.collect()
    assert asyncio.all_tasks() == before


async def test_an_answered_request_is_not_counted_as_lost_for_want_of_a_checkpoint():
    async with connected() as (near, far):
        near.writer.write(b"request")
        await far.reader.readexactly(7)
        far.stream.abort()
        assert (await lost(near.reader.read())).acked == 7
