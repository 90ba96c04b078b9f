"""A nameserver that shares a port with a website, behind nginx and behind HAProxy."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import socket
import ssl

import pytest

from mobistream import ANYONE, Endpoint, Identity
from mobistream.links.routes import Path
from mobistream.system.host import Host
from mobistream.system.tcp import reset_on_close
from nameserver.daemon import Nameserver
from tests.fuzz.proxy_protocol import LOCAL
from tests.nameserver import front_servers
from tests.nameserver.front_servers import NAME
from tests.nameserver.support import echoes, serve_echo
from tests.nameserver.test_command import daemon

pytestmark = pytest.mark.one_loop

MOST = 16  # strangers


class Client(Host):
    """A machine at one loopback address, whose DNS knows the nameserver's name."""

    def __init__(self, ip):
        self._ip = ip

    async def resolve(self, name):
        assert name == NAME
        return ["::1" if ":" in self._ip else "127.0.0.1"]

    async def connect(self, address, link, options):
        await super().connect(address, link, dataclasses.replace(options, source=self._ip))


@pytest.fixture(params=["nginx", "haproxy"])
def kind(request):
    return request.param


@contextlib.asynccontextmanager
async def behind(kind, edit=lambda config: config, *, front="127.0.0.1", allow=ANYONE):
    """Give a nameserver, and its front's port."""
    options = {"listen": "127.0.0.1:0", "allow": allow, "relay": True, "front": front}
    async with Nameserver(Identity.generate(), **options) as nameserver:
        async with front_servers.running(kind, nameserver.port, edit) as port:
            yield nameserver, port


def endpoint(nameserver_id, port, ip, *, listens=False):
    return Endpoint(
        Identity.generate(),
        nameserver=f"{nameserver_id}@{NAME}:{port}",
        listen=f"{f'[{ip}]' if ':' in ip else ip}:0" if listens else None,
        host=Client(ip),
    )


async def path_of_an_echo(laptop, robot):
    await serve_echo(robot)
    reader, writer = await laptop.open_connection(robot.id, "echo")
    assert await echoes(reader, writer, bytes(range(256)) * 4000, within=30)
    path = writer.get_extra_info("stream").stats.path
    writer.write_eof()
    assert await reader.read() == b""
    writer.close()
    await writer.wait_closed()
    return path


def unverified():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


async def website(port, ip, name):
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", port, local_addr=(ip, 0), ssl=unverified(), server_hostname=name
    )
    with contextlib.closing(writer):
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        return (await reader.read()).partition(b"\r\n\r\n")[2].decode()


async def stalled_handshake(port, ip):
    """Send a ClientHello and no more. Returns once the nameserver has answered or hung up."""
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        unverified().wrap_bio(ssl.MemoryBIO(), hello, server_hostname=NAME).do_handshake()
    reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(ip, 0))
    writer.write(hello.read())
    with contextlib.suppress(ConnectionError):
        await reader.read(1)
    return asyncio.create_task(read_to_the_end(reader, writer))


async def read_to_the_end(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        await reader.read()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def without_headers(config):
    return config.replace("proxy_protocol on;", "").replace("send-proxy-v2", "")


async def test_the_command_relays_a_stream_on_the_websites_port(kind):
    options = "--open", "--relay", "--store", "memory:", "--front", "127.0.0.1", "--verbose"
    async with daemon(*options) as (process, contact):
        id, own_port = contact.partition("@")[0], contact.rpartition(":")[2]
        async with (
            front_servers.running(kind, own_port) as port,
            endpoint(id, port, "127.0.0.2") as robot,
            endpoint(id, port, "127.0.0.3") as laptop,
        ):
            assert await path_of_an_echo(laptop, robot) is Path.RELAY
            for name in "www.example.org", "":
                assert await website(port, "127.0.0.4", name) == "website for 127.0.0.4"
        process.terminate()
        _, log = await process.communicate()
    assert "warning" not in {json.loads(line)["level"] for line in log.splitlines()}


@pytest.mark.parametrize("edit", [str, without_headers], ids=["headers", "no headers"])
async def test_a_look_up_gives_the_peers_address_and_never_the_fronts(kind, edit):
    async with (
        behind(kind, edit) as (nameserver, port),
        endpoint(nameserver.id, port, "127.0.0.2", listens=True) as robot,
        endpoint(nameserver.id, port, "127.0.0.3") as laptop,
    ):
        assert await path_of_an_echo(laptop, robot) is Path.DIRECT
        [record] = [record for id, record, _ in await nameserver.listing() if id == robot.id]
        assert list(map(str, record.addresses)) == [f"127.0.0.2:{robot.port}"]


@pytest.mark.parametrize(("ip", "shown"), [("127.0.0.2", "127.0.0.2"), ("::1", "[::1]")])
async def test_a_denial_reaches_the_client_and_is_logged_with_its_address(kind, caplog, ip, shown):
    caplog.set_level(logging.INFO, "mobistream")
    async with behind(kind, allow=lambda id: False) as (nameserver, port):
        async with endpoint(nameserver.id, port, ip) as robot:
            await serve_echo(robot)
            await until(lambda: "it refused us: this id is not admitted" in caplog.text)
    assert f"denied peer='{robot.id}' source='{shown}:" in caplog.text


@pytest.mark.parametrize(
    ("edit", "is_spared"), [(str, True), (without_headers, False)], ids=["headers", "no headers"]
)
async def test_headers_keep_a_flood_from_crowding_out_another_client(
    kind, monkeypatch, edit, is_spared
):
    monkeypatch.setattr("mobistream.links.acceptor.max_strangers", lambda: MOST)
    async with behind(kind, edit) as (_, port):
        flood = [await stalled_handshake(port, "127.0.0.9") for _ in range(MOST)]
        slow = await stalled_handshake(port, "127.0.0.2")
        flood += [await stalled_handshake(port, "127.0.0.9") for _ in range(MOST)]
        await until(lambda: sum(not each.done() for each in [slow, *flood]) == MOST)
        assert slow.done() != is_spared
    await asyncio.gather(slow, *flood)


async def test_a_front_that_was_not_named_is_refused_and_the_log_names_the_cure(kind, caplog):
    async with behind(kind, front=None) as (nameserver, port):
        await (await stalled_handshake(port, "127.0.0.2"))
        assert nameserver.totals.handshakes == 0
    assert "start the nameserver with --front 127.0.0.1" in caplog.text


async def test_a_health_check_that_is_reset_before_it_is_accepted_is_not_logged(caplog):
    options = {"listen": "127.0.0.1:0", "allow": ANYONE, "front": "127.0.0.1"}
    async with Nameserver(Identity.generate(), **options) as nameserver:
        with socket.create_connection(("127.0.0.1", nameserver.port)) as check:
            check.sendall(LOCAL)
            reset_on_close(check)
        await until(lambda: nameserver.totals.accepts and not nameserver.gauges.connections)
    assert not caplog.records


async def test_haproxys_health_checks_pass_and_are_not_logged(caplog):
    def with_checks(config):
        return config.replace("send-proxy-v2", "send-proxy-v2 check inter 20ms", 1)

    caplog.set_level(logging.INFO, "mobistream")
    async with behind("haproxy", with_checks) as (nameserver, port):
        await until(lambda: nameserver.totals.accepts >= 5)
        assert [record.msg.name for record in caplog.records] == ["listening"]
        async with (
            endpoint(nameserver.id, port, "127.0.0.2") as robot,
            endpoint(nameserver.id, port, "127.0.0.3") as laptop,
        ):
            assert await path_of_an_echo(laptop, robot) is Path.RELAY
