"""With default settings, a command never passes a failure off as success, nor waits in silence."""

import asyncio
import contextlib
import os
import socket
import sys
import tempfile

import pytest

from mobistream import ANYONE, Endpoint, Identity, Reason, StreamLost
from mobistream.config import Home
from mobistream.system import local
from nameserver.daemon import Nameserver
from tests.cli.processes import Command, contact_of, echo_server, echoes, serving_peer, until
from tests.loopback import contact
from tests.needs import require
from tests.traffic import echo, echoed, payload, stream_of

pytestmark = pytest.mark.one_loop

NOBODY = 65534


def serve(*arguments, **options):
    return Command("serve", "--json-logs", "--allow", Home().identity().id, *arguments, **options)


async def port_of(forward):
    return int((await forward.logged("forwarding"))["local"].rpartition(":")[2])


async def test_a_killed_forward_resets_its_client():
    async with serving_peer() as peer:
        with Command("forward", "--json-logs", peer.contact, "0=test") as forward:
            reader, _writer = await asyncio.open_connection("127.0.0.1", await port_of(forward))
            _, writer = await peer.accept()
            writer.write(b"half")
            await reader.readexactly(4)
            forward.kill()
            with pytest.raises(ConnectionResetError):
                await reader.read()
            stream_of(writer).abort()


async def test_a_killed_serve_resets_its_target():
    ends = asyncio.Queue()
    async with await asyncio.start_server(lambda *end: ends.put_nowait(end), "127.0.0.1") as target:
        with serve(f"up={target.sockets[0].getsockname()[1]}") as server:
            with Command("connect", await contact_of(server), "up", stdin=-1) as connect:
                connect.stdin.write(b"half")
                reader, _writer = await ends.get()
                await reader.readexactly(4)
                server.kill()
                with pytest.raises(ConnectionResetError):
                    await reader.read()


async def test_connect_writes_every_flushed_byte_before_it_fails():
    data = payload(120_000)
    async with serving_peer() as peer:
        with Command("connect", peer.contact, "test", stdin=-1, stdout=-1) as connect:
            _, writer = await peer.accept()
            writer.write(data)
            await stream_of(writer).flush()
            stream_of(writer).abort()
            await asyncio.sleep(0.1)  # while stdout is full
            assert await asyncio.to_thread(connect.stdout.readall) == data
            assert await connect.status() == 1


async def test_a_unix_target_with_a_full_backlog_loses_no_stream(server, client):
    path = f"{tempfile.gettempdir()}/target"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(1)
        await server.expose(path, "echo", allow=ANYONE)
        ends = [await client.open_connection(contact(server), "echo") for _ in range(30)]
        target = await asyncio.start_unix_server(echo, sock=listener, backlog=1)
        assert await asyncio.gather(*(echoed(*end, b"hi") for end in ends)) == [b"hi"] * 30
        target.close()


@contextlib.contextmanager
def socket_of_another_user():
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root on Linux, to change user")
    os.seteuid(NOBODY)
    try:
        sock = socket.socket()
    finally:
        os.seteuid(0)
    with sock:
        yield sock


@pytest.mark.parametrize("any_user", [False, True])
async def test_another_user_needs_any_user_to_use_a_forward(any_user):
    async with serving_peer() as peer:
        option = ["--any-user"] * any_user
        with Command("forward", "--json-logs", *option, peer.contact, "0=test") as forward:
            port = await port_of(forward)
            with socket_of_another_user() as sock:
                sock.connect(("127.0.0.1", port))
                if any_user:
                    _, writer = await peer.accept()
                    writer.write(b"in")
                    assert await asyncio.to_thread(sock.recv, 2) == b"in"
                    stream_of(writer).abort()
                    return
                with pytest.raises(ConnectionResetError):
                    await asyncio.to_thread(sock.recv, 1)
            refusal = await forward.logged("local connection refused")
            assert str(NOBODY) in refusal["cause"]
            assert peer.streams.empty()


@pytest.mark.parametrize("delay", [0, 0.3], ids=["closing", "closed"])
@pytest.mark.parametrize("netlink", [True, False])
async def test_another_user_who_has_closed_does_not_pass_for_root(monkeypatch, netlink, delay):
    if not netlink:
        monkeypatch.setattr(socket, "AF_NETLINK", -2)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket_of_another_user() as sock:
        sock.connect(listener.getsockname())
        with listener.accept()[0] as accepted:
            assert local.user_of(accepted) == NOBODY
            sock.close()
            await asyncio.sleep(delay)
            assert local.user_of(accepted) in (NOBODY, None)


async def test_a_wrong_service_name_is_told_while_connect_waits():
    async with serving_peer() as peer:
        with Command("connect", peer.contact, "tset") as connect:
            await until(lambda: "does not serve that name ('tset')" in connect.said)
            await peer.endpoint.start_server(echo, "tset", allow=ANYONE)
            assert await connect.status() == 0
            assert len(connect.said.splitlines()) == 1


async def test_a_nameserver_s_refusal_is_told_while_connect_waits():
    async with Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=lambda _: False) as ns:
        with Command("connect", "--nameserver", ns.contact, Identity.generate().id, "x") as connect:
            await until(lambda: "this id is not admitted" in connect.said)
            assert connect.poll() is None


async def test_doctor_fails_if_nothing_listens_behind_the_service():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with serve(f"web={unused.getsockname()[1]}") as server:
            with Command("doctor", await contact_of(server), "web") as doctor:
                assert await doctor.status() == 1
                assert b"cannot reach the target: Connection refused" in doctor.output


async def test_a_restart_is_noticed_though_the_runtime_folder_is_new():
    require(sys.platform == "linux", "needs Linux's abstract sockets")
    async with echo_server() as port, Endpoint() as client:
        with serve(f"echo={port}") as first:
            peer = await contact_of(first)
            reader, writer = await client.open_connection(peer, "echo")
            assert await echoes(reader, writer)
        private_tmp = {**os.environ, "MOBISTREAM_RUNTIME_DIR": tempfile.mkdtemp()}
        with serve("--listen", peer.partition("@")[2], f"echo={port}", env=private_tmp):
            with pytest.raises(StreamLost) as loss:
                await reader.read()
    assert loss.value.reason is Reason.RESTARTED
