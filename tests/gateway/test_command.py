"""`mobistream gateway`, and the forwards of `serve`, as real processes."""

import asyncio
import json
import socket
from datetime import datetime

import pytest
import websockets

from mobistream import ANYONE, Identity
from mobistream.config import Home
from mobistream.gateway import http
from tests import needs
from tests.cli.processes import Command, echoes, serving_peer, until
from tests.gateway.site import Connection, digest_of, get
from tests.loopback import endpoint
from tests.nameserver.redis_servers import reserve_port
from tests.traffic import echo, payload

pytestmark = pytest.mark.one_loop


async def run(*arguments):
    with Command(*arguments) as command:
        assert await command.status() == 0, command.said
        return command.output.decode() + command.said


async def port_of(gateway):
    return int((await gateway.logged("gateway ready"))["page"].split(":")[2].strip("/"))


def free_port():
    with reserve_port() as sock:
        return sock.getsockname()[1]


async def test_a_reload_keeps_connections_in_every_state(site, monkeypatch):
    async def late(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Le")
        await reloaded.wait()
        writer.write(b"ngth: 4\r\n\r\nlate")
        writer.close()

    monkeypatch.setenv("MOBISTREAM_HOME", str(site.home("desk").path))
    reloaded, data = asyncio.Event(), payload(9_000_000)
    await site.script("late", late)
    with Command("gateway", "0", "--json-logs") as gateway:
        port = await port_of(gateway)
        every = [await site.enter(Connection(port)) for _ in range(9)]
        kept, half_head, sized, chunked, download, waiting, greeted, tunnel, opening = every
        websocket = await site.enter(
            websockets.connect("ws://rover-7.fleet/socket", proxy=f"http://127.0.0.1:{port}")
        )
        assert await kept.get("http://rover-7.fleet/") == (200, b"rover-7")
        assert await tunnel.socks("rover-8.fleet") == 0
        half_head.writer.write(b"GET http://rover-8.fl")
        greeted.writer.write(b"\5\1\0")
        url = "http://rover-7.fleet/upload"
        sized.send(url, f"Content-Length: {len(data)}", method="POST")
        chunked.send(url, "Transfer-Encoding: chunked", method="POST")
        sized.writer.write(data[:-9])
        chunked.writer.write(b"%x\r\n%s\r\n9" % (len(data) - 9, data[:-9]))
        download.send(f"http://rover-8.fleet/download?size={len(data)}")
        waiting.send("http://late.rover-7.fleet/")
        await until(lambda: len(gateway.events("stream opened")) == 7)

        assert "(gateway) has reloaded" in await run("reload")
        reloaded.set()
        await site.script("echo", echo)
        assert await opening.tunnel("echo.rover-7.fleet:1") == 200
        assert await echoes(opening.reader, opening.writer)
        half_head.writer.write(b"eet/ HTTP/1.1\r\nHost: x\r\n\r\n")
        greeted.writer.write(b"\5\1\0\3\x0drover-7.fleet\0\x50")
        sized.writer.write(data[-9:])
        chunked.writer.write(b"\r\n%s\r\n0\r\n\r\n" % data[-9:])
        assert await half_head.response() == await tunnel.get("/") == (200, b"rover-8")
        assert await sized.response() == await chunked.response() == (200, digest_of(data))
        assert await download.response() == (200, data)
        assert await waiting.response() == (200, b"late")
        assert (await greeted.reader.readexactly(12))[:4] == b"\5\0\5\0"
        await websocket.send(b"hello")
        assert await websocket.recv() == b"hello"
        for each in kept, half_head, sized, chunked, download, waiting:
            assert await each.get("http://rover-8.fleet/") == (200, b"rover-8")
        assert f"forwards 127.0.0.1:{port} to *.fleet" in await run("status")
        await websocket.close()
        # Bytes that are yet to be acknowledged when the gateway is killed would count as lost.
        robots = site.robots.values()
        await until(lambda: not any(s.stats.unacked for each in robots for s in each.streams))
    assert not gateway.events("request failed") and len(gateway.events("reloaded")) == 1


async def test_a_tunnel_that_is_still_being_opened_outlasts_a_reload():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        identity, address = Identity.generate(), f"127.0.0.1:{silent.getsockname()[1]}"
        await run("peer", "add", "late", f"{identity.id}@{address}")
        with Command("gateway", "0", "--json-logs", "--open-timeout=forever") as gateway:
            async with Connection(await port_of(gateway)) as connection:
                connection.send("echo.late.fleet:1", method="CONNECT")
                connection.writer.write(b"early")
                await run("reload")
                silent.close()
                async with endpoint(identity=identity, listen=address) as late:
                    await late.start_server(echo, "echo", allow=ANYONE)
                    expected = http.CONNECTED + b"early"
                    assert await connection.reader.readexactly(len(expected)) == expected


async def test_it_follows_new_nicknames_and_never_dials_through_itself(monkeypatch):
    port = free_port()
    monkeypatch.setenv("https_proxy", f"http://localhost:{port}")
    monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{port}")
    with Command("gateway", port, "--json-logs", "--open-timeout=0.6") as gateway:
        await port_of(gateway)
        await run("peer", "add", "gone", f"{Identity.generate().id}@127.0.0.1:9")
        while b"gone" not in (await get(port, "/members", host="localhost"))[1]:
            await asyncio.sleep(0.05)
        status, text = await get(port, "http://gone.fleet/")
    assert status == 504 and b"refused" in text and b"through" not in text
    assert len(gateway.events("request failed")) == 1
    with Command("gateway", port, f"--proxy=127.0.0.1:{port}") as gateway:
        assert await gateway.status() == 1 and "itself" in gateway.said


@needs.slow
async def test_serve_runs_and_reloads_the_config_s_forwards():
    async def opened(port):
        near = await asyncio.open_connection("127.0.0.1", port)
        near[1].write(b"ping")
        far = await peer.accept()
        assert await far[0].readexactly(4) == b"ping"
        return near, far

    first, second = free_port(), free_port()
    async with serving_peer() as peer:
        assert "leads nowhere yet" in await run("forwards", "add", "base", f"{first}=test")
        with (
            socket.create_server(("127.0.0.1", second)) as taken,
            Command("serve", "--json-logs") as serve,
        ):
            await serve.logged("serving")
            await run("peer", "add", "base", peer.contact)
            await run("forwards", "add", "base", f"{second}=test")
            assert "Address already in use" in await run("reload")
            near, far = await opened(first)
            taken.close()
            await until(lambda: any(str(second) in e["local"] for e in serve.events("forwarding")))
            await run("forwards", "remove", f"127.0.0.1:{first}")
            assert await run("forwards", "list") == f"base {second}=test\n"
            await run("reload")
            with pytest.raises(ConnectionRefusedError):
                await opened(first)
            other, _ = await opened(second)
            far[1].write(b"goodbye")
            far[1].close()
            assert await near[0].read() == b"goodbye"
            near[1].close()
            ended = await serve.logged("stream closed")
            (shown,) = (
                e for e in json.loads(await run("status", "--json"))["endpoints"] if e["forwards"]
            )
            other[1].close()
            serve.terminate()
            assert await serve.status() == 0
    assert [each["local"] for each in shown["forwards"]] == [f"127.0.0.1:{second}"]
    assert [ended[key] for key in ("peer", "service", "sent", "received")] == ["base", "test", 4, 7]
    reloaded_in = serve.events("reloaded")[-1]["timestamp"], ended["timestamp"]
    assert ended["duration"] > seconds_between(*reloaded_in)


@needs.slow
async def test_a_reload_changes_whom_a_forward_admits():
    port, path = free_port(), Home().path.with_name("local.sock")
    async with serving_peer() as peer:
        await run("forwards", "add", peer.contact, f"{port}=test")
        await run("forwards", "add", peer.contact, f"{path}=test", "--any-user")
        with Command("serve", "--json-logs") as serve:
            await serve.logged("serving")
            await run("forwards", "add", peer.contact, f"{port}=test", "--any-user")
            await run("forwards", "add", peer.contact, f"{path}=test")
            await run("reload")
            assert path.stat().st_mode & 0o777 == 0o600
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            reader, far = await peer.accept()
            writer.close()
            assert await reader.read() == b""
            far.close()
            await far.wait_closed()


def seconds_between(earlier, later):
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def test_forwards_read_as_people_type_them_and_a_bad_one_costs_only_itself():
    (home := Home()).path.mkdir()
    home.config_file.write_bytes(
        b"version 1\r\n FORWARD  Base.fleet  1883 = mqtt  --any-user # the broker\r\n"
        b"forward base /run/my broker.sock=mqtt\r\nforward base localhost:1884\r\n"
        b"forward other 127.0.0.1:1883=mqtt\r\nforward base 0=mqtt\r\nforward b@d! 1=x\r\n"
    )
    config = home.stored_config()
    assert list(map(str, config.forwards)) == [
        "Base.fleet 1883=mqtt any-user",
        "base /run/my broker.sock=mqtt",
    ]
    assert [fault.line for fault in config.faults] == [4, 5, 6, 7]
