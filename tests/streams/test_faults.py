"""Faults of real sockets. The same cases run at length in tests/protocol and tests/roaming."""

import asyncio
import errno
import os
import socket
import sys

import pytest

from mobistream import Identity, Reason, State, StreamLost
from mobistream.protocol.addresses import Address
from mobistream.system.host import Host
from tests.loopback import DOWN, UP, Wire, connected, contact, endpoint
from tests.needs import IN_CI
from tests.traffic import echo, echoed, payload, round_trip, send, small, stream_of, until


@pytest.fixture
async def wire():
    async with Wire() as wire:
        yield wire


async def test_writes_wait_out_an_outage_in_bounded_memory(wire):
    async with connected(small(), host=wire) as (near, far):
        data = payload(10 * (4096 + (1 << 16)))
        with wire.outage():
            wire.cut()
            sending = asyncio.create_task(send(near.writer, data))
            await until(lambda: wire.dials > 2)
            assert not sending.done()
            assert near.stream.stats.unacked <= 2 * 4096 + (1 << 17)
        assert await far.reader.read() == data
        await sending


async def test_short_lived_slow_links_each_keep_their_progress(wire):
    async with connected(host=wire) as (near, far):
        data, got = payload(100_000), bytearray()
        wire.rate = 1_000_000
        near.writer.write(data)
        while len(got) < len(data):
            # No link lives long enough for a checkpoint of the backlog to pass.
            wire.cut_at[UP] = min(wire.cut_at[UP], wire.passed[UP] + 12_000)
            got += await far.reader.read(1 << 16)
        assert got == data
        assert near.stream.stats.resumes >= 8


@pytest.mark.parametrize("way", [UP, DOWN])
@pytest.mark.one_loop
async def test_a_cut_at_any_offset_gives_the_exact_bytes_once(way):
    data, handled = payload(150), []

    async def handle(reader, writer):
        handled.append(stream_of(writer).id)
        await echo(reader, writer)

    async def converse(cut_at):
        settings = small(wrap=67, window=64, max_window=64)
        async with Wire() as wire:
            wire.cut_at[way] = cut_at
            async with endpoint(settings, identity=identity, listen=None, host=wire) as client:
                reader, writer = await client.open_connection(contact(server), "echo")
                assert await echoed(reader, writer, data) == data
                writer.close()
                await writer.wait_closed()
            assert handled.count(stream_of(writer).id) == 1
            return wire.passed[way]

    identity = Identity.generate()
    async with endpoint() as server:
        await server.start_server(handle, "echo", allow=[identity.id])
        length = await converse(float("inf"))
        # Most offsets fall inside a TLS record, where they are all alike.
        offsets = range(1, length + 1, 1 if IN_CI else 37)
        for at in range(0, len(offsets), 20):
            await asyncio.gather(*map(converse, offsets[at : at + 20]))
        await until(lambda: not server.streams)


@pytest.mark.one_loop
async def test_a_saturated_slow_link_with_a_stalled_reader_is_left_alone(wire):
    async with connected(host=wire) as (near, far):
        wire.rate = 50_000
        near.writer.transport.pause_reading()
        far.writer.write(bytes(200_000))
        data = payload(100_000)
        assert (await asyncio.gather(send(near.writer, data), far.reader.read()))[1] == data
        assert near.stream.stats.resumes == 0


SERVER = """
import asyncio, sys, mobistream
async def main():
    async with mobistream.Endpoint(listen=sys.argv[1]) as endpoint:
        handle = lambda reader, writer: writer.write(b"hello") or asyncio.Event().wait()
        server = await endpoint.start_server(handle, "test", allow=mobistream.ANYONE)
        print(f"{endpoint.id}@{endpoint.addresses[0]}", flush=True)
        await server.serve_forever()
asyncio.run(main())
"""


@pytest.mark.one_loop
async def test_a_restarted_server_is_a_loss_and_no_end_of_file():
    async def start(listen):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-c", SERVER, listen, stdout=asyncio.subprocess.PIPE
        )
        processes.append(process)
        return (await process.stdout.readline()).decode().strip()

    processes = []
    try:
        server = await start("127.0.0.1:0")
        async with endpoint() as client:
            reader, _writer = await client.open_connection(server, "test")
            assert await reader.readexactly(5) == b"hello"
            processes[0].kill()
            await processes.pop().wait()
            await start(server.partition("@")[2])
            with pytest.raises(StreamLost) as caught:
                await reader.read()
            assert caught.value.reason is Reason.RESTARTED
    finally:
        for process in processes:
            process.kill()
            await process.wait()


class Zombies(Host):
    """Keeps each connection open behind its link's back, so that the peer sees it alive."""

    def __init__(self):
        self.sockets = []

    async def connect(self, address, link, options=None):
        sock = socket.create_connection((address.host, address.port))
        self.sockets.append(sock.dup())
        await asyncio.get_running_loop().create_connection(lambda: link, sock=sock)


async def test_a_resume_beats_a_link_that_looks_alive_and_fails_later():
    host = Zombies()
    async with connected(small(), host=host) as (near, far):
        far.writer.write(data := payload(50_000))
        await near.endpoint.migrate()
        assert await near.reader.readexactly(len(data)) == data
        host.sockets.pop(0).close()
        near.writer.write(b"still here")
        assert await far.reader.readexactly(10) == b"still here"
        assert (far.stream.state, far.stream.stats.resumes) == (State.CONNECTED, 1)
    for sock in host.sockets:
        sock.close()


class Failing(Host):
    """Makes one call on its sockets fail, once for each errno in `errors`."""

    def __init__(self, call):
        self.call, self.errors = call, []

    def fail(self, call):
        if call == self.call and self.errors:
            code = self.errors.pop()
            raise OSError(code, os.strerror(code))

    async def connect(self, address: Address, link, options=None):
        class Socket(socket.socket):
            def recv_into(sock, *arguments):
                self.fail("read")
                return super().recv_into(*arguments)

            def send(sock, *arguments):
                self.fail("write")
                return super().send(*arguments)

        self.fail("connect")
        (sock := Socket()).connect((address.host, address.port))
        await asyncio.get_running_loop().create_connection(lambda: link, sock=sock)


@pytest.mark.parametrize("call", ["connect", "read", "write"])
@pytest.mark.asyncio(loop_factories=["asyncio"])  # uvloop calls no socket's methods
async def test_network_errors_cause_a_resume_and_are_never_raised(call):
    host = Failing(call)
    async with endpoint() as server, endpoint(small(), listen=None, host=host) as client:
        await server.start_server(echo, "echo", allow=[client.id])
        reader, writer = await client.open_connection(contact(server), "echo")
        for code in (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN):
            host.errors.append(code)
            if call == "connect":
                await client.migrate()
            await round_trip(reader, writer, payload(10_000))
            assert not host.errors
        assert stream_of(writer).stats.resumes >= 4


async def test_a_long_reply_follows_a_half_close_and_a_cut(wire):
    async with connected(small(), host=wire) as (near, far):
        await send(near.writer, b"request")
        assert await far.reader.read() == b"request"
        wire.cut()
        wire.cut_at[DOWN] = wire.passed[DOWN] + 100_000
        far.writer.write(reply := payload(300_000))
        far.writer.close()
        assert await near.reader.read() == reply
        await far.writer.wait_closed()
        assert far.stream.state is State.CLOSED


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
async def test_either_end_can_change_address_in_mid_transfer():
    async with connected(small()) as (near, far):
        names = [near.writer.get_extra_info(name) for name in ("peername", "sockname")]
        data, got = payload(400_000), bytearray()
        sending = asyncio.create_task(send(near.writer, data))
        for move in range(10):
            got += await far.reader.readexactly(30_000)
            mover = near if move % 2 else far
            await mover.endpoint.migrate(to=f"127.0.0.{move + 2}:0")
            far.writer.write(b"!")
            await near.reader.readexactly(1)
            await far.stream.flush()
        assert got + await far.reader.read() == data
        await sending
        assert near.stream.stats.remote_address.startswith("127.0.0.10:")
        assert names == [near.writer.get_extra_info(name) for name in ("peername", "sockname")]
