"""Streams as real sockets: `open_socket`, `forward` and `expose`."""

import asyncio
import contextlib
import os
import socket
import stat
import tempfile

import psutil
import pytest
import trio
import trio.testing

from mobistream import ANYONE, PeerRefused, PeerUnreachable, Reason, Settings, StreamLost
from mobistream.bridge import bridge
from mobistream.config import parse_place
from mobistream.system import local
from mobistream.system.tcp import TCP_NOTSENT_LOWAT
from tests.loopback import Wire, contact, endpoint
from tests.needs import slow
from tests.traffic import echo, echoed, payload, round_trip, small, stream_of, until


@pytest.fixture
async def accepted(server):
    """The ends that the service "test" accepts."""
    ends = asyncio.Queue()
    await server.start_server(lambda *end: ends.put_nowait(end), "test", allow=ANYONE)
    return ends


def read_all(sock):
    with sock.makefile("rb") as file:
        return file.read()


async def test_a_socket_is_real_and_survives_moves(server):
    await server.start_server(echo, "echo", allow=ANYONE)
    async with endpoint(small(wrap=100_003, window=100_000)) as client:
        sock = await client.open_socket(contact(server), "echo")
        assert type(sock) is socket.socket
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        reader, writer = await asyncio.open_connection(sock=sock)
        echoing = asyncio.create_task(echoed(reader, writer, data := payload(2_000_000)))
        await until(lambda: client.streams[0].stats.received > 100_000, every=0)
        await client.migrate()
        assert await echoing == data
        writer.close()
        await until(lambda: not client.streams and not server.streams)


@pytest.mark.one_loop
@slow
async def test_trio_s_checks_of_a_stream_pass(server):
    loop, sockets = asyncio.get_running_loop(), asyncio.Queue()
    await server.start_socket_server(lambda sock, _: sockets.put_nowait(sock), "s", allow=ANYONE)

    async def open_both(clogged):
        ends = await client.open_socket(contact(server), "s"), await sockets.get()
        if clogged:
            await asyncio.gather(
                clog(ends[0], client.streams[-1]), clog(ends[1], server.streams[-1])
            )
        return ends

    async def clog(sock, stream):
        """Fill every buffer on the way, until the stream has stopped taking any more."""
        sock.setblocking(False)
        before = None
        while before != (before := stream.stats.sent) or not stream.stats.unacked:
            await asyncio.sleep(0.05)
            with contextlib.suppress(BlockingIOError):
                while True:
                    sock.send(bytes(1 << 16))
        # So that a little progress can't make it writable. trio does this on most Pythons.
        sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1)

    async def make(clogged=False):
        ends = asyncio.run_coroutine_threadsafe(open_both(clogged), loop).result()
        return [trio.SocketStream(trio.socket.from_stdlib_socket(end)) for end in ends]

    with contextlib.suppress(StreamLost):  # it closes sockets whose bytes are never read
        async with endpoint(small(wrap=1 << 20, window=1 << 16, max_window=1 << 16)) as client:
            await asyncio.to_thread(
                trio.run, trio.testing.check_half_closeable_stream, make, lambda: make(clogged=True)
            )


@pytest.mark.parametrize("closes", [True, False])
async def test_sending_and_leaving_loses_nothing(server, accepted, closes):
    data = payload(5_000_000)
    async with endpoint() as client:
        sock = await client.open_socket(contact(server), "test")
        reader, _writer = await accepted.get()
        reading = asyncio.create_task(reader.read())
        await asyncio.to_thread(sock.sendall, data)
        if closes:
            sock.close()
    assert await reading == data
    sock.close()


async def test_leaving_reports_a_loss_that_a_closed_socket_could_not(server, accepted):
    with pytest.raises(StreamLost):
        async with Wire() as wire, endpoint(listen=None, host=wire) as client:
            with await client.open_socket(contact(server), "test") as sock, wire.outage():
                sock.sendall(b"lost")
                stream_of((await accepted.get())[1]).abort()
                await until(lambda: client.streams[0].stats.unacked)
            await until(lambda: not client.streams)


async def test_a_loss_is_a_reset_and_a_reset_is_an_abort(server, accepted):
    async with endpoint() as client:
        with await client.open_socket(contact(server), "test") as sock:
            stream_of((await accepted.get())[1]).abort()
            with pytest.raises(ConnectionResetError):
                await asyncio.to_thread(read_all, sock)
        local.reset(await client.open_socket(contact(server), "test"))
        with pytest.raises(StreamLost, match="local connection was reset"):
            await (await accepted.get())[0].read()


async def test_a_whole_reply_is_read_although_the_request_was_cut_short(server, accepted):
    async with endpoint() as client:
        with await client.open_socket(contact(server), "test") as sock:
            _reader, writer = await accepted.get()
            writer.write(reply := payload(100_000))
            writer.close()
            await writer.wait_closed()
            sock.sendall(b"more than it wanted")
            assert await asyncio.to_thread(read_all, sock) == reply
            with pytest.raises(ConnectionError):
                while True:
                    await asyncio.to_thread(sock.sendall, b"more")


async def test_a_refusal_is_raised_by_opening(server):
    await server.start_server(echo, "echo", allow=[])
    async with endpoint() as client:
        with pytest.raises(PeerRefused):
            await client.open_socket(contact(server), "echo")


@contextlib.asynccontextmanager
async def target(handler, kind="tcp"):
    if kind == "unix":
        path = f"{tempfile.gettempdir()}/target"
        listening, place = await asyncio.start_unix_server(handler, path), path
    else:
        listening = await asyncio.start_server(handler, "127.0.0.1", 0)
        place = str(listening.sockets[0].getsockname()[1])
    yield place
    listening.close()


@pytest.mark.parametrize("kind", ["tcp", "unix"])
async def test_a_long_reply_follows_a_half_close_and_a_cut_through_a_forward(server, kind):
    reply = payload(1_000_000)

    async def answer(reader, writer):
        assert await reader.read() == b"request"
        await client.migrate()
        writer.write(reply)
        writer.close()

    path = f"{tempfile.gettempdir()}/local"
    async with target(answer, kind) as place, endpoint() as client:
        await server.expose(place, "web", allow=[client.id])
        async with client.forward(contact(server), "web", path if kind == "unix" else "0") as at:
            if kind == "unix":
                assert stat.S_IMODE(os.stat(path).st_mode) == 0o600
                reader, writer = await asyncio.open_unix_connection(path)
            else:
                assert at[0] == "127.0.0.1"
                reader, writer = await asyncio.open_connection(*at)
            assert await echoed(reader, writer, b"request") == reply
            writer.close()
        assert not os.path.exists(path)
        await until(lambda: not client.streams and not server.streams)


async def test_a_target_that_is_down_is_a_loss_that_says_so(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        await server.expose(str(unused.getsockname()[1]), "web", allow=ANYONE)
        async with endpoint() as client:
            reader, _writer = await client.open_connection(contact(server), "web")
            with pytest.raises(StreamLost, match="cannot reach the target: Connection refused"):
                await reader.read()


async def test_a_client_that_connects_sends_and_closes_just_before_leaving_loses_nothing(
    server, accepted
):
    async with endpoint() as client:
        async with client.forward(contact(server), "test", any_user=True) as address:
            with socket.create_connection(address) as sock:
                sock.sendall(b"in the backlog")
    assert await (await accepted.get())[0].read() == b"in the backlog"


async def test_a_reset_right_behind_data_ends_a_forwarded_stream(monkeypatch, server, accepted):
    monkeypatch.setattr(bridge, "POLL_INTERVAL", 0.01)
    async with endpoint() as client, client.forward(contact(server), "test") as address:
        sock = socket.create_connection(address)
        reader, _writer = await accepted.get()
        await asyncio.sleep(0.05)  # The bridge's first poll is over by then.
        sock.sendall(b"half")
        local.reset(sock)
        with pytest.raises(StreamLost, match="reset"):
            await asyncio.wait_for(reader.read(), 10)


async def test_leaving_says_if_a_forwarded_connection_never_got_through(server):
    with pytest.raises(PeerUnreachable):
        async with endpoint(Settings(linger=0.05)) as client:
            async with client.forward(contact(server), "absent") as address:
                with socket.create_connection(address) as sock:
                    sock.sendall(b"nowhere to go")


async def test_another_program_s_unfinished_upload_does_not_look_whole(server, accepted):
    async with endpoint() as client, client.forward(contact(server), "test") as address:
        (sock := socket.create_connection(address)).sendall(b"half")
        reader, _writer = await accepted.get()
    with sock, pytest.raises(StreamLost) as caught:
        await reader.read()
    assert caught.value.reason is Reason.SHUTDOWN


@pytest.mark.one_loop
async def test_clients_that_come_and_abort_during_an_outage_leave_nothing_behind(server):
    def usage():
        return psutil.Process().num_fds(), len(client.streams), len(server.streams)

    await server.start_server(echo, "echo", allow=ANYONE)
    async with (
        Wire() as wire,
        endpoint(listen=None, host=wire) as client,
        client.forward(contact(server), "echo") as address,
    ):
        first = await client.open_connection(contact(server), "echo")  # whose session stays
        assert await echoed(*first, b"first") == b"first"
        await until(lambda: not client.streams and not server.streams)
        before = usage()
        early = [await asyncio.open_connection(*address) for _ in range(10)]
        for end in early:
            await round_trip(*end)
        with wire.outage():
            late = [await asyncio.open_connection(*address) for _ in range(40)]
            for number, (_, writer) in enumerate(early + late):
                writer.write(bytes(number % 2 * 2_000_000))
            await until(lambda: any(stream.stats.unacked > 10_000 for stream in client.streams))
            wire.cut([writer for _, writer in early + late])
            await until(lambda: not client.streams)
        await until(lambda: usage() <= before and not server.streams)
        reader, writer = await asyncio.open_connection(*address)
        assert await echoed(reader, writer, b"still running") == b"still running"
        writer.close()


async def test_a_stale_unix_socket_is_replaced_and_any_other_file_is_kept(server):
    path = f"{tempfile.gettempdir()}/local"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path)
    async with server.forward(contact(server), "web", path):
        with pytest.raises(OSError, match=r"cannot listen on .*in use"):
            await server.forward(contact(server), "web", path).__aenter__()
    with open(path, "w") as file:
        file.write("precious")
    with pytest.raises(OSError, match="in use"):
        await server.forward(contact(server), "web", path).__aenter__()
    assert os.path.getsize(path) == 8


@pytest.mark.parametrize(
    ("text", "place"),
    [(" 22 ", "127.0.0.1:22"), (":22", "127.0.0.1:22"), ("[::1]:5", "[::1]:5"), ("./a", "./a")],
)
def test_a_place_is_on_loopback_unless_it_names_a_host(text, place):
    assert str(parse_place(text)) == place


def test_a_place_that_is_neither_a_port_nor_a_path_is_refused():
    with pytest.raises(ValueError, match=r"such as \./db\.sock"):
        parse_place("db.sock")
