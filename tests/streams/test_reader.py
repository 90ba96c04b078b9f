"""The reader gives what asyncio's would, and every acknowledged byte before an error."""

import asyncio
import contextvars
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mobistream import ANYONE, State, StreamLost
from mobistream.reader import Reader
from mobistream.testing import run
from tests.loopback import connected, contact
from tests.traffic import payload, stream_of, until

LINES = [b"line %d %s\n" % (number, b"." * 300) for number in range(200)]

texts = st.lists(st.sampled_from([b"a", b"b", b"\n"]), min_size=1, max_size=9).map(b"".join)
reads = st.one_of(
    st.tuples(st.just("readline")),
    st.tuples(st.just("read"), st.sampled_from([-1, 0, 1])),
    st.tuples(st.just("readexactly"), st.integers(0, 12)),
    st.tuples(st.just("readuntil"), st.sampled_from([b"\n", b"ab", b"a\nb"])),
)


@given(st.lists(texts, max_size=6), st.lists(reads, max_size=8))
def test_every_kind_of_read_agrees_with_asyncio_s(pieces, calls):
    async def outcomes(make):
        reader, results = make(), []
        for piece in pieces:
            reader.feed_data(piece)
        reader.feed_eof()
        for name, *arguments in calls:
            try:
                results.append(await getattr(reader, name)(*arguments))
            except (ValueError, EOFError, asyncio.LimitOverrunError) as error:
                results.append((type(error), str(error), vars(error)))
            results.append(reader.at_eof())
        return results

    def reader_with_nothing_to_come():
        (reader := Reader(6)).connection_made(mock.Mock())
        return reader

    ours = run(outcomes(reader_with_nothing_to_come))
    assert ours == run(outcomes(lambda: asyncio.StreamReader(6)))


async def send_and_abort(writer, pieces):
    for piece in pieces:
        writer.write(piece)
        await stream_of(writer).flush()
    stream_of(writer).abort()


async def test_a_slow_reader_gets_every_flushed_line_before_the_loss():
    async with connected() as (near, far):
        await send_and_abort(near.writer, [*LINES, b"half a li"])
        await until(lambda: far.stream.state is State.LOST)
        assert [await far.reader.readline() for _ in LINES] == LINES
        for whole in far.reader.readline(), far.reader.readexactly(10), far.reader.read():
            with pytest.raises(StreamLost):
                await whole
        assert await far.reader.read(100) == b"half a li"
        with pytest.raises(StreamLost):
            await far.reader.read(100)


async def test_a_paused_protocol_gets_every_flushed_byte_before_the_loss(server, client):
    events, transports = [], []

    class Paused(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)
            transport.pause_reading()

        data_received = connection_lost = staticmethod(events.append)

    await server.create_server(Paused, "test", allow=ANYONE)
    _, writer = await client.open_connection(contact(server), "test")
    await send_and_abort(writer, LINES)
    await until(lambda: not server.streams)
    assert not events
    transports[0].resume_reading()
    await until(lambda: events and isinstance(events[-1], StreamLost))
    assert b"".join(events[:-1]) == b"".join(LINES)


async def test_a_socket_gets_every_flushed_byte_before_the_reset(server, client):
    data, received = payload(120_000), bytearray()
    await server.start_server(lambda _, w: send_and_abort(w, [data]), "test", allow=ANYONE)

    def read_all():
        while piece := sock.recv(1000):
            received.extend(piece)

    with await client.open_socket(contact(server), "test") as sock:
        await until(lambda: not client.streams)
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(read_all)
    assert received == data


async def test_what_had_arrived_can_be_read_after_closing():
    async with connected() as (near, far):
        for line in LINES:
            far.writer.write(line)
            await far.stream.flush()
        near.writer.close()
        assert await near.reader.read() == b"".join(LINES)


async def test_callbacks_keep_the_context_of_whoever_opened_or_served(server, client):
    who, seen = contextvars.ContextVar("who"), {}

    class Recorder(asyncio.Protocol):
        def __init__(self):
            self.values = seen.setdefault(who.get(), [])

        def connection_made(self, transport):
            self.transport = transport
            self.note()

        def note(self, *_):
            self.values.append(who.get())

        data_received = eof_received = connection_lost = note

    async def serve():
        who.set("server")
        await server.create_server(Recorder, "test", allow=lambda _: who.get() == "server")

    async def open_as(name):
        who.set(name)
        return (await client.create_connection(Recorder, contact(server), "test"))[0]

    await asyncio.create_task(serve())
    transports = await asyncio.gather(*map(open_as, "abc"))
    who.set("mover")
    await client.migrate()
    for transport in transports:
        transport.write(b"up")
    for stream in server.streams:
        stream.transport.write(b"down")
    await until(lambda: sum(map(len, seen.values())) == 12)
    for stream in server.streams:
        stream.transport.write_eof()
    await until(lambda: sum(map(len, seen.values())) == 24)
    assert seen == {name: [name] * 4 for name in "abc"} | {"server": ["server"] * 12}
