"""What an operator sees: the listing, the health check and the metrics."""

import asyncio
import contextlib
import json
import sqlite3
import sys
import time
from datetime import datetime

import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from mobistream import ANYONE, Identity
from mobistream.discovery import messages as m
from mobistream.protocol.addresses import Address
from mobistream.system import control
from nameserver import monitoring
from nameserver.daemon import Nameserver
from nameserver.main import main
from nameserver.sqlite import SqliteStore
from tests.nameserver.support import ask, dial, echoes, instance, publish, serve_echo
from tests.nameserver.test_command import daemon

ROBOT = Identity.generate()
on_sockets = pytest.mark.one_loop


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def command(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, arguments)


async def get(address, path):
    reader, writer = await asyncio.open_connection(address.host, address.port)
    with contextlib.closing(writer):
        writer.write(f"GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n".encode())
        head, _, body = (await reader.read()).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


@pytest.fixture
async def nameserver(tmp_path):
    store = SqliteStore(tmp_path / "records.db")
    async with Nameserver(
        Identity.generate(), listen="127.0.0.1:0", allow=ANYONE, store=store
    ) as it:
        answering = asyncio.create_task(monitoring.serve_commands(it))
        await until(lambda: control.sockets(monitoring.SOCKET_PREFIX))
        yield it
        answering.cancel()
        await asyncio.wait([answering])


@pytest.fixture
async def pages(nameserver):
    async with monitoring.serve_http(nameserver, Address("127.0.0.1", 0)) as address:
        yield address


@on_sockets
async def test_the_real_daemon_is_listed_checked_and_scraped():
    async with daemon("--open", "--monitor", "0") as (process, contact):
        url = json.loads(await process.stderr.readline())["url"]
        link = await dial(contact, ROBOT)
        await ask(link, publish())
        async with httpx.AsyncClient(base_url=url, trust_env=False, verify=False) as http:
            assert (await http.get("/health")).text == "ok\n"
            text = (await http.get("/metrics")).text
        assert ROBOT.id in (await command("list")).stdout
        assert (await command("health")).stdout == f"{contact} (pid {process.pid}): ok\n"
        link.drop()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    values = {sample.name: sample.value for sample in samples}
    assert values["mobistream_nameserver_links"] == 1
    assert values["mobistream_nameserver_publishes_total"] == 1
    assert not any(sample.labels for sample in samples)
    assert url.startswith("http://127.0.0.1:")
    assert "runs no nameserver" in (await command("health")).stderr


@on_sockets
async def test_the_listing_says_who_where_and_since_when(nameserver):
    started = int(time.time())
    links = [await dial(nameserver.contact, ROBOT) for _ in range(2)]
    await ask(links[0], publish(services=("ssh", "db"), addresses=["10.1.2.3:22"]))
    await ask(links[1], publish(instance(1), services=()))
    links[1].drop()
    await until(lambda: nameserver.gauges.links == 1)
    [answer] = json.loads((await command("list", "--json")).stdout)["nameservers"]
    _, headings, *rows = (await command("list")).stdout.splitlines()
    links[0].drop()
    first, second = answer["records"]
    assert started <= datetime.fromisoformat(first["since"]).timestamp() <= time.time()
    assert (first["addresses"], second["instance"]) == (["10.1.2.3:22"], instance(1).hex())
    assert headings.split() == ["ID", "STATE", "SINCE", "SERVICES", "ADDRESSES"]
    assert [row.split() for row in rows] == [
        [ROBOT.id, "attached", first["since"], "ssh,db", "10.1.2.3:22"],
        [ROBOT.id, "detached", second["since"], "-", "-"],
    ]


@on_sockets
async def test_its_socket_is_private_and_is_not_taken_for_an_endpoints(nameserver):
    [path] = control.sockets(monitoring.SOCKET_PREFIX)
    assert path.stat().st_mode & 0o077 == path.parent.stat().st_mode & 0o077 == 0
    assert control.sockets() == []


@on_sockets
async def test_health_follows_the_store(nameserver, pages, tmp_path):
    link = await dial(nameserver.contact, ROBOT)
    with contextlib.closing(sqlite3.connect(tmp_path / "records.db")) as database:
        database.executescript("ALTER TABLE records RENAME TO away")
        await ask(link, publish())
        status, text = await get(pages, "/health")
        assert (status, "no such table" in text) == (503, True)
        assert "mobistream_nameserver_store_up 0" in (await get(pages, "/metrics"))[1]
        result = await command("health")
        assert (result.exit_code, "no such table" in result.stderr) == (1, True)
        database.executescript("ALTER TABLE away RENAME TO records")
    await until(lambda: not nameserver.problem)
    assert await get(pages, "/health") == (200, "ok\n")
    link.drop()


@on_sockets
async def test_without_the_extra_health_works_and_metrics_name_the_cure(nameserver, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    async with monitoring.serve_http(nameserver, Address("127.0.0.1", 0)) as pages:
        assert await get(pages, "/health") == (200, "ok\n")
        assert await get(pages, "/metrics") == (501, "run: pip install 'mobistream[metrics]'\n")


@on_sockets
async def test_idle_and_wrong_requests_do_not_keep_a_probe_out(pages):
    idle = [
        await asyncio.open_connection(pages.host, pages.port)
        for _ in range(monitoring.MAX_CONNECTIONS)
    ]
    assert (await get(pages, "/"))[0] == 404
    assert await idle[0][0].read() == b""
    assert (await get(pages, "/health?from=probe"))[0] == 200
    for _, writer in idle:
        writer.close()


@on_sockets
@pytest.mark.parametrize(
    ("sent", "status", "body"),
    [
        (b"GET /health HTTP/1.0\r\n\r\n", 200, b"ok\n"),
        (b"GET /health HTTP/1.1\nHost: typed-by-hand\n\n", 200, b"ok\n"),
        (b"HEAD /health HTTP/1.1\r\nHost: ns\r\n\r\n", 200, b""),
        (b"GET /health HTTP/1.1\r\n\r\n", 400, b"Missing mandatory Host: header\n"),
        (b"GET /".ljust(monitoring.MAX_REQUEST + 1, b"a"), 431, b"Receive buffer too long\n"),
    ],
    ids=["HTTP 1.0", "bare newlines", "HEAD", "no host", "too long"],
)
async def test_a_request_is_answered_as_http_requires(pages, sent, status, body):
    reader, writer = await asyncio.open_connection(pages.host, pages.port)
    with contextlib.closing(writer):
        writer.write(sent)
        head, _, received = (await reader.read()).partition(b"\r\n\r\n")
    assert (int(head.split()[1]), received) == (status, body)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["list"], "runs no nameserver"),
        (["--store", "memory:", "list"], "no option goes before it"),
        (["--listen", "127.0.0.1:0", "--open", "--monitor", "web"], "lacks a port"),
    ],
)
def test_a_mistake_gets_one_line(arguments, cause):
    result = CliRunner().invoke(main, arguments)
    [line] = result.stderr.splitlines()
    assert (result.exit_code, cause in line) == (1, True)


@pytest.mark.virtual
async def test_the_metrics_follow_a_relayed_stream_and_a_removal(world):
    await world.start()
    server, client = [await world.endpoint(world.network.machine(nat=True)) for _ in range(2)]
    await serve_echo(server)
    reader, writer = await client.open_connection(server.id, "echo")
    assert await echoes(reader, writer, bytes(50_000))
    gauges, totals = world.nameserver.gauges, world.nameserver.totals
    assert (gauges.ids, gauges.links, gauges.watches, gauges.relays) == (2, 2, 2, 1)
    assert totals.accepts >= totals.handshakes >= gauges.connections == 4
    assert 100_000 < totals.relayed_bytes < 110_000
    world.ban(server.id)
    assert await ask(await world.dial(), m.Lookup(server.id)) == m.Records(server.id, ())
    assert (world.nameserver.gauges.relays, totals.lookups) == (0, 3)
    assert totals.denials and totals.notifications
