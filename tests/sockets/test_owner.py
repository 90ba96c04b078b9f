"""A forward on a loopback port, whose clients close before it has accepted them.

The clients make blocking calls, so that the forward gets no turn meanwhile.
"""

import asyncio
import contextlib
import errno
import socket
import sys
import time

import pytest

from mobistream import ANYONE
from mobistream.bridge.bridge import Bridge
from mobistream.config import parse_place
from mobistream.saved import Descriptor
from mobistream.system import local
from mobistream.system.lifecycle import handover
from tests.cli.test_defaults import socket_of_another_user
from tests.cli.test_status import output_of, seen
from tests.loopback import contact
from tests.needs import require
from tests.traffic import payload, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells users")

SO_ATTACH_FILTER = 26


@pytest.fixture
def filters():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        local.keep_users_known(listener)
        has_filter = listener.getsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, 64)
    if not has_filter:  # CI can't choose its kernel.
        pytest.skip("needs Linux 6.17, and leave to filter a TCP socket")


@pytest.fixture
def no_filters(monkeypatch):
    def setsockopt(sock, *option):
        if option[:2] == (socket.SOL_SOCKET, SO_ATTACH_FILTER):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        real(sock, *option)

    real = socket.socket.setsockopt
    monkeypatch.setattr(socket.socket, "setsockopt", setsockopt)


@pytest.fixture
async def uploads(server):
    """What each stream to `test` brought before its end of file."""

    async def take(reader, writer):
        with contextlib.closing(writer):
            uploads.put_nowait(await reader.read())

    uploads = asyncio.Queue()
    await server.start_server(take, "test", allow=ANYONE)
    return uploads


def write_and_close(address, data, *, cork=False):
    with socket.create_connection(address) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, cork)
        sock.sendall(data)


def stay_busy():
    time.sleep(0.1)  # The kernel would acknowledge a FIN in this time.


@pytest.mark.parametrize("cork", [False, True], ids=["a bare FIN", "a FIN with data"])
@pytest.mark.parametrize("listen", ["0", "[::1]:0"])
async def test_clients_that_write_and_close_while_it_is_busy_lose_nothing(
    filters, server, client, uploads, listen, cork
):
    require(listen == "0" or socket.has_dualstack_ipv6(), "needs IPv6")
    messages = {payload(size) for size in (0, 1, 2, 100, 5000, 20_000)}
    async with client.forward(contact(server), "test", listen) as address:
        for message in messages:
            write_and_close(address, message, cork=cork)
        stay_busy()
        assert {await uploads.get() for _ in messages} == messages


async def test_a_listener_that_is_inherited_without_a_filter_gets_one(
    filters, server, client, uploads
):
    listener = await local.listen(place := parse_place("0"))
    handover.inherit([Descriptor(f"local listener {place}", listener.detach())])
    async with client.forward(contact(server), "test") as address:
        write_and_close(address, b"after the reload")
        stay_busy()
        assert await uploads.get() == b"after the reload"


@pytest.mark.parametrize("netlink", [True, False])
def test_a_half_close_does_not_wait_for_its_fin_to_be_sent_again(filters, monkeypatch, netlink):
    if not netlink:
        monkeypatch.setattr(socket, "AF_NETLINK", -2)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        local.keep_users_known(listener)
        with socket.create_connection(listener.getsockname()) as sock:
            sock.sendall(b"request")
            sock.shutdown(socket.SHUT_WR)
            with listener.accept()[0] as accepted:
                local.release_fin(accepted)
                accepted.setblocking(False)
                assert [accepted.recv(100), accepted.recv(100)] == [b"request", b""]
                accepted.sendall(b"reply")
            assert [sock.recv(100), sock.recv(100)] == [b"reply", b""]


async def test_a_greeting_for_a_client_that_has_closed_does_not_abort_its_upload(
    filters, server, client
):
    async def greet(reader, writer):
        writer.write(b"hello")
        uploads.put_nowait(await reader.read())
        writer.close()

    uploads = asyncio.Queue()
    await server.start_server(greet, "test", allow=ANYONE)
    bridge = Bridge(on_end=lambda bridge: None)
    await client.create_connection(lambda: bridge, contact(server), "test")
    await until(lambda: client.streams[0].stats.received)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        local.keep_users_known(listener)
        write_and_close(listener.getsockname(), b"bye")
        accepted, _ = listener.accept()
    bridge.input_complete = local.release_fin(accepted)
    bridge.plug(accepted)
    assert await uploads.get() == b"bye"
    await until(lambda: bridge.ended)


async def test_another_user_who_writes_and_closes_is_refused_and_counted(
    filters, server, client, uploads
):
    async with client.forward(contact(server), "test") as address:
        with socket_of_another_user() as sock:
            sock.connect(address)
            sock.sendall(b"theirs")
        write_and_close(address, b"ours")
        stay_busy()
        assert await uploads.get() == b"ours"
        assert "refused 1 from other users: --any-user" in await output_of()
        assert uploads.empty()


async def test_without_a_filter_status_counts_the_refused_and_names_the_cure(
    no_filters, server, client, uploads
):
    async with client.forward(contact(server), "test") as address:
        for _ in range(3):
            write_and_close(address, b"too soon")
        time.sleep(0.3)  # This is more than any delayed acknowledgement takes.
        report = await seen(client, lambda report: report["forwards"][0]["unknown_users"])
        assert report["forwards"][0]["unknown_users"] == 3
        table = await output_of()
        assert "refused 3 that closed before" in table and "a Unix socket's path" in table
        assert uploads.empty()
    assert "forwards" not in await output_of()
