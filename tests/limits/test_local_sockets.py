"""Local sockets leave enough file descriptors for links to resume."""

import asyncio
import socket
import tempfile

import psutil
import pytest

from mobistream import ANYONE, PeerRefused
from mobistream.system import lifecycle
from mobistream.system.host import Host
from tests.cli.processes import MODULE, Command, serving_peer, until
from tests.cli.test_status import output_of
from tests.loopback import contact, endpoint
from tests.needs import slow
from tests.traffic import echo, echoed

pytestmark = pytest.mark.one_loop

CLIENTS = 140
LIMITED = "sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *MODULE


def leave_spare(monkeypatch, count):
    """Have endpoints see a limit that leaves this many beyond their reserve."""
    monkeypatch.setattr(lifecycle, "max_dials", lambda: 8)
    limit = psutil.Process().num_fds() + 32 + count
    monkeypatch.setattr(lifecycle, "_limit", lambda: limit)


@pytest.mark.parametrize("kind", ["tcp", "unix"])
@slow
async def test_a_full_forward_resumes_and_then_carries_the_clients_that_waited(kind):
    path = f"{tempfile.gettempdir()}/local"
    route = f"{path if kind == 'unix' else 0}=test"
    async with serving_peer() as peer:
        arguments = "forward", "--json-logs", "--any-user", peer.contact, route
        with Command(*arguments, program=LIMITED) as forward:
            host, _, port = (await forward.logged("forwarding"))["local"].partition(":")
            clients = []
            for number in range(CLIENTS):
                clients.append(sock := socket.socket(socket.AF_INET if port else socket.AF_UNIX))
                sock.connect((host, int(port)) if port else path)
                sock.sendall(b"%d" % number)
            await forward.logged("cannot accept")
            await until(lambda: peer.endpoint.streams)
            await peer.endpoint.migrate()
            await forward.logged("link up")
            assert "new clients wait: too few file descriptors" in await output_of()
            for sock in clients:
                sock.close()
            numbers = set()
            for _ in clients:
                reader, writer = await peer.accept()
                numbers.add(int(await reader.read()))
                writer.close()
            assert numbers == set(range(CLIENTS))
            await until(lambda: not peer.endpoint.streams)


async def test_a_burst_of_open_socket_stops_short_of_the_reserve(monkeypatch, server, client):
    await server.start_server(echo, "echo", allow=ANYONE)
    leave_spare(monkeypatch, 40)
    opens = (client.open_socket(contact(server), "echo") for _ in range(100))
    results = await asyncio.gather(*opens, return_exceptions=True)
    socks = [each for each in results if isinstance(each, socket.socket)]
    for sock in socks:
        sock.close()
    assert 10 <= len(socks) <= 20
    assert all("raise `ulimit -n`" in str(each) for each in results if each not in socks)


async def test_a_burst_of_streams_to_a_target_stops_short_of_the_reserve(
    monkeypatch, server, client
):
    with socket.create_server(("127.0.0.1", 0)) as target:
        await server.expose(str(target.getsockname()[1]), "web", allow=ANYONE)
        leave_spare(monkeypatch, 40)
        opens = (client.open_connection(contact(server), "web") for _ in range(100))
        results = await asyncio.gather(*opens, return_exceptions=True)
        ends = [each for each in results if not isinstance(each, PeerRefused)]
        for _, writer in ends:
            writer.transport.abort()
    assert 10 <= len(ends) <= 40


async def test_a_forward_serves_its_own_program_when_that_holds_the_descriptors(server):
    class Full(Host):
        def has_descriptors(self, promised):
            return False

    await server.start_server(echo, "echo", allow=ANYONE)
    async with endpoint(host=Full()) as client, client.forward(contact(server), "echo") as address:
        ends = [await asyncio.open_connection(*address) for _ in range(2)]
        assert await asyncio.gather(*(echoed(*end, b"hi") for end in ends)) == [b"hi"] * 2
