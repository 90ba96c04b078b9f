"""The gateway as a SOCKS5 and HTTP proxy."""

import asyncio
import json
import os

import aiohttp
import pytest
import websockets

from mobistream import Settings
from mobistream.gateway import client, http
from mobistream.ids import Contact
from mobistream.peers import peer
from mobistream.system import local
from mobistream.system.tcp import reset_on_close
from tests.cli.processes import Command, until
from tests.gateway.site import Connection, digest_of, get
from tests.loopback import OnlyTo
from tests.traffic import echo, payload

pytestmark = pytest.mark.one_loop


def answering(*pieces, close=True):
    async def handler(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for piece in pieces:
            writer.write(piece)
            await writer.get_extra_info("stream").flush()
        if not close:
            await reader.read()
        writer.close()

    return handler


async def test_a_name_leads_to_its_service_by_each_kind_of_proxy(site, caplog):
    site.home("desk").add_peer("my.robot", Contact(site.id("rover-8")))
    gateway = await site.gateway()
    caplog.set_level("INFO", "mobistream")
    for host, port, name, service in [
        ("rover-7.fleet", 80, "rover-7", "web"),
        ("ROVER-8.Fleet.", 22, "rover-8", "ssh"),
        ("rover-7.fleet", 8080, "rover-7", "8080"),
        ("metrics.rover-7.fleet", 443, "rover-7", "Metrics"),
        ("my.robot.fleet", 80, "rover-8", "web"),
        ("ssh.my.robot.fleet", 80, "rover-8", "ssh"),
        (f"{site.id('rover-7')}.fleet", 80, "rover-7", "web"),
    ]:
        caplog.clear()
        assert await get(gateway, f"http://{host}:{port}") == (200, name.encode())
        async with Connection(gateway) as socks, Connection(gateway) as connect:
            assert await socks.socks(host, port) == 0
            assert await connect.tunnel(f"{host}:{port}") == 200
            assert await socks.get("/") == await connect.get("/") == (200, name.encode())
        opened = [each.msg for each in caplog.records if "stream opened" in each.message]
        assert {each.fields["service"] for each in opened} == {service, service.lower()}


async def test_a_kept_connection_changes_host_and_holds_no_stream_meanwhile(site, gateway):
    async with Connection(gateway) as kept:
        for name in "rover-7", "rover-8", "rover-7":
            assert await kept.get(f"http://{name}.fleet/") == (200, name.encode())
            assert await kept.get(f"http://{name}.fleet/", method="HEAD") == (200, b"")
        await until(lambda: not any(robot.streams for robot in site.robots.values()))
        for name in "rover-8", "rover-7", "rover-8":
            kept.send(f"http://{name}.fleet/")
        kept.writer.write_eof()
        assert [(await kept.response())[1][-1:] for _ in range(3)] == [b"8", b"7", b"8"]
        assert await kept.reader.read() == b""


async def test_a_server_sees_its_own_name_and_nothing_that_was_for_the_proxy(gateway):
    headers = "Proxy-Authorization: secret", "Connection: X-Hop", "X-Hop: 1", "X-Kept: 2"
    _, body = await get(gateway, "http://me:secret@rover-7.fleet/seen?a=%20#part", *headers)
    assert json.loads(body) == ["/seen?a=%20", [["Host", "rover-7.fleet"], ["X-Kept", "2"]]]


@pytest.mark.parametrize("relayed", [False, True])
async def test_large_transfers_and_websockets_survive_moves(site, relayed):
    options = {"host": OnlyTo(site.nameserver.contact), "listen": None} if relayed else {}
    proxy, data = f"http://127.0.0.1:{await site.gateway(**options)}", payload(3_000_000)

    async def moving():
        for at in range(0, len(data), 1_000_000):
            yield data[at : at + 1_000_000]
            await site.robots["rover-7"].migrate()

    async with (
        aiohttp.ClientSession(proxy=proxy) as session,
        session.ws_connect("http://rover-7.fleet/socket") as upgraded,
        websockets.connect("ws://rover-7.fleet/socket", proxy=proxy) as connected,
        websockets.connect("ws://rover-7.fleet/socket", proxy=f"socks5h{proxy[4:]}") as socks,
    ):
        for headers in {}, {"Content-Length": str(len(data))}:
            url = "http://rover-7.fleet/upload"
            async with session.post(url, data=moving(), headers=headers, expect100=True) as answer:
                assert await answer.read() == digest_of(data)
        async with session.get(f"http://rover-7.fleet/download?size={len(data)}") as answer:
            await site.desk.migrate()
            assert await answer.read() == data
        await upgraded.send_bytes(b"hello")
        assert await upgraded.receive_bytes() == b"hello"
        for websocket in connected, socks:
            await websocket.send(b"hello")
            assert await websocket.recv() == b"hello"
        assert {stream.stats.path for stream in site.desk.streams} == {
            "relay" if relayed else "direct"
        }


async def test_bytes_right_behind_a_tunnel_s_request_and_its_end_of_file_arrive(site, gateway):
    await site.script("echo", echo)
    async with Connection(gateway) as connection:
        connection.send("echo.rover-7.fleet:1", method="CONNECT")
        connection.writer.write(data := payload(300_000))
        connection.writer.write_eof()
        assert await connection.reader.read() == http.CONNECTED + data


async def test_bytes_right_behind_an_upgrade_and_its_end_of_file_arrive(site, gateway):
    head = b"HTTP/1.1 101 Yes\r\nUpgrade: x\r\nConnection: upgrade\r\n\r\n"
    await site.script("up", answering(head + payload(300_000)))
    async with Connection(gateway) as connection:
        connection.send("http://up.rover-7.fleet/", "Connection: Upgrade", "Upgrade: x")
        assert await connection.reader.read() == head + payload(300_000)


async def test_a_client_that_does_not_read_holds_up_its_server_and_fills_no_memory(site, gateway):
    async with Connection(gateway) as stalled:
        stalled.send("http://rover-7.fleet/download?size=30000000")
        for _ in range(20):
            assert await get(gateway, "http://rover-7.fleet/") == (200, b"rover-7")
        assert max(stream.stats.received for stream in site.desk.streams) < 20_000_000
        assert len((await stalled.response())[1]) == 30_000_000


async def test_what_cannot_be_reached_gets_a_prompt_answer_with_its_cause(site, monkeypatch):
    async def check(host, status, code, cause):
        async with Connection(gateway) as socks, Connection(gateway) as connect:
            answers = await asyncio.gather(
                get(gateway, f"http://{host}/"), socks.socks(host), connect.tunnel(f"{host}:80")
            )
        assert (answers[0][0], *answers[1:]) == (status, code, status)
        assert cause in answers[0][1].decode()

    monkeypatch.setattr(peer, "SEARCH_TIMEOUT", 0.5)
    await site.robots["rover-8"].stop()
    gateway = await site.gateway(settings=Settings(open_timeout=None))
    await asyncio.gather(
        check("rover-9.fleet", 404, 4, "'rover-9' is no member"),
        check("rover-8.fleet", 504, 4, "offline"),
        check("typo.rover-7.fleet", 504, 4, "does not serve"),
        check("secret.rover-7.fleet", 403, 2, "no grant for secret"),
    )
    await check("another.rover-7.fleet", 504, 4, "does not serve")  # This one has a session.


async def test_a_robot_that_dies_in_use_is_soon_said_to_be_offline(site, monkeypatch):
    monkeypatch.setattr(peer, "SEARCH_TIMEOUT", 0.2)
    gateway = await site.gateway(settings=Settings(open_timeout=None))
    monkeypatch.setenv("MOBISTREAM_HOME", str(site.home("rover-9").path))
    await site.add("rover-9", "robots")
    with Command("serve", "--json-logs", f"web={site.ports['rover-7']}") as serve:
        await serve.logged("nameserver reached")
        assert (await get(gateway, "http://rover-9.fleet/"))[0] == 200
        await until(lambda: not site.desk.streams)
    await asyncio.sleep(0.3)
    status, text = await get(gateway, "http://rover-9.fleet/")
    assert status == 504 and b"offline" in text


async def test_it_is_a_proxy_to_nothing_else(site, gateway):
    port, id = site.ports["rover-7"], site.id("rover-7")
    for host in "127.0.0.1", "localhost", "rover-7", "fleet", "rover-7.fleet.test":
        assert (await get(gateway, f"http://{host}:{port}/"))[0] == 403
        async with Connection(gateway) as socks, Connection(gateway) as connect:
            assert await socks.socks(host, port) == 2
            assert await connect.tunnel(f"{host}:{port}") == 403
    async with Connection(gateway) as socks:
        assert await socks.socks(f"{id}@localhost.fleet") == 2
    async with Connection(gateway) as socks:
        socks.writer.write(b"\5\1\0\5\1\0\1\x7f\0\0\1" + port.to_bytes(2))
        assert (await socks.reader.read())[:4] == b"\5\0\5\2"
    async with Connection(gateway) as socks:
        assert await socks.socks("rover-7.fleet", command=3) == 7
    async with Connection(gateway) as socks:
        socks.writer.write(b"\5\1\2")
        assert await socks.reader.read() == b"\5\xff"
    assert not site.desk.runtime.table.drivers


@pytest.mark.skipif(not local.TELLS_USERS, reason="only Linux tells a socket's user")
async def test_another_user_is_refused(site, gateway, monkeypatch):
    monkeypatch.setattr(local, "user_of", lambda sock: os.geteuid() + 1)
    with pytest.raises(ConnectionResetError):
        await get(gateway, "http://rover-7.fleet/")
    assert site.desk.runtime.forwarders[0].other_users == 1


POST = b"POST http://rover-7.fleet/upload HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n"


async def test_bad_oversized_and_slow_requests_are_refused(gateway, monkeypatch):
    async def status_of(request, *, ends=False):
        async with Connection(gateway) as connection:
            connection.writer.write(request)
            if ends:
                connection.writer.write_eof()
            return (await connection.reader.read())[9:12]

    monkeypatch.setattr(client, "TIME_LIMIT", 0.5)
    cases = {
        b"\x16\3\1 a TLS hello": b"400",
        b"GET https://rover-7.fleet/ HTTP/1.1\r\nHost: x\r\n\r\n": b"400",
        b"GET http://rover-7.fleet:99999/ HTTP/1.1\r\nHost: x\r\n\r\n": b"400",
        POST + b"Padding: " + b"x" * 1_000_000: b"431",
        POST + b"Content-Length: -1\r\n\r\n": b"400",
        POST + b"Transfer-Encoding: gzip\r\n\r\n": b"501",
        CHUNKED + b"Content-Length: 1\r\n\r\n": b"400",
        CHUNKED + b"\r\n1\r\nxx\r\n": b"400",
        CHUNKED + b"\r\n" + b"0" * http.MAX_LINE: b"400",
        POST: b"408",
        b"": b"",
    }
    assert await asyncio.gather(*map(status_of, cases)) == list(cases.values())
    assert await status_of(POST + b"Content-Length: 9\r\n\r\nhalf", ends=True) == b"400"


async def test_an_idle_connection_is_closed_in_the_end(gateway, monkeypatch):
    monkeypatch.setattr(client, "IDLE_LIMIT", 0.05)
    async with Connection(gateway) as kept:
        await kept.get("http://rover-7.fleet/")
        assert await kept.reader.read() == b""


async def test_a_request_ends_at_its_server_once_its_client_has_gone(site, gateway, monkeypatch):
    monkeypatch.setattr(client, "TIME_LIMIT", 0.2)
    await site.script("silent", lambda reader, writer: held.append(writer))
    held, robot = [], site.robots["rover-7"]
    async with Connection(gateway) as connection:
        connection.send("http://silent.rover-7.fleet/")
        await until(lambda: robot.streams)
    await until(lambda: not (robot.streams or list(site.running)))


async def test_a_client_that_is_killed_in_a_stalled_upload_is_noticed(site, gateway, monkeypatch):
    monkeypatch.setattr(client, "POLL_INTERVAL", 0.05)
    await site.script("deaf", lambda reader, writer: held.append(writer))
    held = []
    async with Connection(gateway) as connection:
        connection.send("http://deaf.rover-7.fleet/", "Content-Length: 99999999", method="PUT")
        connection.writer.write(bytes(20_000_000))
        await until(lambda: held and not any(each._is_reading for each in site.running))
        reset_on_close(connection.writer.get_extra_info("socket"))
    await until(lambda: not (site.desk.streams or list(site.running)))


async def test_a_server_s_faults_are_named_and_half_a_response_never_looks_whole(site, gateway):
    async def aborting(reader, writer):
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nhalf")
        await writer.get_extra_info("stream").flush()
        writer.transport.abort()

    await site.robots["rover-7"].expose("9", "down", allow=[site.id("desk")])
    await site.script("mute", answering())
    await site.script("shell", answering(b"SSH-2.0-\x1b[2J<b>\r\n\r\n"))
    await site.script("huge", answering(b"HTTP/1.1 200 OK\r\nX: " + b"x" * 99_999, close=False))
    await site.script("long", answering(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % 2**64))
    await site.script("chatty", answering(b"HTTP/1.1 102 Soon\r\n\r\n" * 999, close=False))
    await site.script("unasked", answering(b"HTTP/1.1 101 Yes\r\n\r\n"))
    await site.script("short", answering(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"))
    await site.script("aborting", aborting)
    for service, cause in [
        ("down", b"cannot reach the target: Connection refused"),
        ("mute", b"closed without a whole response"),
        ("shell", b"does not answer in HTTP"),
        ("huge", b"over 65536 bytes"),
        ("long", b"Content-Length is too large"),
        ("chatty", b"over 100 interim responses"),
        ("unasked", b"does not answer in HTTP"),
    ]:
        status, text = await get(gateway, f"http://{service}.rover-7.fleet/")
        assert status == 502 and cause in text and b"\x1b" not in text
    for service in "short", "aborting":
        with pytest.raises(ConnectionResetError):
            await get(gateway, f"http://{service}.rover-7.fleet/")


async def test_a_server_cannot_answer_the_request_that_follows_its_own(site, gateway):
    forged = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged"
    await site.script("eager", answering(b"HTTP/1.1 204 Done\r\n\r\n" + forged, close=False))
    async with Connection(gateway) as kept:
        assert await kept.get("http://eager.rover-7.fleet/") == (204, b"")
        assert await kept.get("http://rover-8.fleet/") == (200, b"rover-8")


async def test_old_servers_and_clients_end_with_their_connection(site, gateway):
    both = b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
    await site.script("both", answering(b"HTTP/1.1 200 OK\r\n" + both))
    assert await get(gateway, "http://both.rover-7.fleet/") == (200, b"ok")
    await site.script("old", answering(b"HTTP/1.0 200 OK\n\n", b"some ", b"text"))
    async with Connection(gateway) as connection:
        assert await connection.get("http://old.rover-7.fleet/") == (200, b"some text")
        assert connection.headers[b"connection"] == b"close"
    async with Connection(gateway) as connection:
        connection.writer.write(b"\r\nGET http://rover-7.fleet/download?size=9 HTTP/1.0\r\n\r\n")
        assert (await connection.reader.read()).endswith(b"\r\n\r\n" + payload(9))


async def test_a_refusal_in_the_middle_of_an_upload_is_heard(site, gateway):
    await site.script("full", answering(b"HTTP/1.1 413 No\r\nContent-Length: 3\r\n\r\nbig"))
    async with Connection(gateway) as connection:
        connection.send("http://full.rover-7.fleet/", "Content-Length: 9999999", method="PUT")
        connection.writer.write(bytes(9_999_999))
        assert await connection.response() == (413, b"big")


async def test_only_pages_of_the_fleet_or_of_this_machine_may_post_to_a_member(site):
    gateway = await site.gateway()
    own = "http://rover-8.fleet", "http://localhost:3000", "https://web.rover-7.fleet:8443"
    for origin in *own, "null", "http://evil.example", "http://a.fleet.evil.example":
        async with Connection(gateway) as connection:
            status, _ = await connection.get("http://rover-7.fleet/", f"Origin: {origin}")
        assert status == (200 if origin in own else 403)
