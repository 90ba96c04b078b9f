import asyncio
import base64
import contextlib
import itertools
import json
import os
import re
import signal
import socket

import pytest

from mobistream import Identity, PeerUnreachable, Settings, blocking
from mobistream.cli import status
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.frames import SESSION
from mobistream.system import host
from mobistream.system.host import DialOptions, Host
from mobistream.system.proxy import Proxy, ProxyError, ProxyLoginError
from tests.cli.processes import Command, until
from tests.cli.test_status import output_of, seen
from tests.loopback import contact, endpoint
from tests.nameserver.redis_servers import reserve_port
from tests.nameserver.support import echoes, serve_echo
from tests.networks.proxies import (
    ESTABLISHED,
    SOCKS_ESTABLISHED,
    Isolated,
    Scripted,
    carry_to,
    hang_up,
    nameserver,
    real,
    repeat,
    reset,
)

one_loop = pytest.mark.one_loop
schemes = pytest.mark.parametrize("scheme", ["http", "socks5"])
GRANTS = {"http": [ESTABLISHED], "socks5": SOCKS_ESTABLISHED}
LOGIN = "me", "hunter2"


@pytest.fixture
def no_head_starts(monkeypatch):
    monkeypatch.setattr("mobistream.links.dialler.PROXY_DELAY", 0.0)
    monkeypatch.setattr("mobistream.peers.finder.RELAY_DELAY", 0.0)


@contextlib.asynccontextmanager
async def echoing(client, peer):
    """Give a stream that has had an echo, and must have another at the end."""
    reader, writer = await client.open_connection(peer, "echo")
    assert await echoes(reader, writer, within=30)
    yield writer.get_extra_info("stream")
    assert await echoes(reader, writer, within=30)
    writer.close()
    await writer.wait_closed()


async def ask(url, target="127.0.0.1:9"):
    proxy = Proxy.parse(url)
    with socket.create_connection((proxy.address.host, proxy.address.port)) as sock:
        sock.setblocking(False)
        await proxy.open(sock, Address.parse(target))


# Real proxies


@schemes
async def test_a_stream_opens_and_resumes_through_a_proxy(scheme, server, no_head_starts):
    await serve_echo(server)
    async with real(scheme, LOGIN) as at:
        host = Isolated(ALL_PROXY=f"{scheme}://me:hunter2@{at}")
        async with endpoint(listen=None, host=host) as client:
            async with echoing(client, contact(server)) as stream:
                await client.migrate()
                await until(lambda: stream.stats.resumes)
                assert (stream.stats.path, stream.stats.proxy) == ("direct", f"{scheme}://{at}")
                assert stream.stats.remote_address == server.addresses[0]


@one_loop
@schemes
async def test_we_look_up_the_proxy_and_it_looks_up_the_peer(scheme, server, no_head_starts):
    await serve_echo(server)
    async with real(scheme) as at:
        url = f"{scheme}://{at.replace('127.0.0.1', 'proxy.test')}"
        host = Isolated(names=["proxy.test"])
        async with endpoint(listen=None, host=host, proxy=url) as client:
            async with echoing(client, f"{server.id}@localhost:{server.port}") as stream:
                assert stream.stats.remote_address == f"localhost:{server.port}"


@one_loop
async def test_two_ends_are_relayed_if_their_proxy_allows_only_the_nameservers_port(no_head_starts):
    async with nameserver() as ns, real("http", LOGIN, only_port=ns.port) as at:
        options = {"nameserver": f"{ns.id}@localhost:{ns.port}", "proxy": f"me:hunter2@{at}"}
        async with (
            endpoint(host=Isolated(), **options) as server,
            endpoint(host=Isolated(), **options) as client,
        ):
            await serve_echo(server)
            async with echoing(client, server.id) as stream:
                await asyncio.gather(client.migrate(), server.migrate())
                await until(lambda: stream.stats.resumes)
                for each in client, server:
                    report = await seen(each, lambda r: r["streams"][0]["state"] == "connected")
                    (nameserver_link,), (link,) = report["nameservers"], report["streams"]
                    assert link["path"] == "relay"
                    assert link["proxy"] == nameserver_link["proxy"] == f"http://{at}"
                output = await output_of()
                assert f"attached on lo through http://{at}\n" in output
                assert f"found by the nameserver, linked on lo through http://{at}\n" in output


@one_loop
async def test_the_blocking_endpoint_takes_a_proxy(server, no_head_starts):
    def echo(url):
        options = {"listen": None, "host": Isolated(), "proxy": url}
        with blocking.Endpoint(Identity.generate(), **options) as client:
            with client.connect(contact(server), "echo") as sock:
                sock.sendall(b"!")
                return sock.recv(1)

    await serve_echo(server)
    async with real("socks5") as at:
        assert await asyncio.to_thread(echo, f"socks5://{at}") == b"!"


@one_loop
@schemes
@pytest.mark.parametrize("login", ["", "me@", "me:wrong@"])
async def test_a_wrong_or_missing_password_is_told_from_other_failures(scheme, login):
    async with real(scheme, LOGIN) as at:
        with pytest.raises(ProxyLoginError, match=r"answered 40[17]|authentication"):
            await ask(f"{scheme}://{login}{at}")


@one_loop
@schemes
async def test_a_target_that_refuses_is_no_fault_of_the_login(scheme):
    async with real(scheme) as at:
        with (
            reserve_port() as closed,
            pytest.raises(ProxyError, match=r"answered 5|refused") as caught,
        ):
            await ask(f"{scheme}://{at}", f"127.0.0.1:{closed.getsockname()[1]}")
    assert caught.type is ProxyError


@one_loop
async def test_an_odd_password_reaches_a_socks_proxy(server):
    async with real("socks5", ("corp\\me", "a b@c:/#%")) as at:
        await ask(f"socks5://corp\\me:a%20b@c:/#%25@{at}", server.addresses[0])


# Scripted proxies


@one_loop
@pytest.mark.parametrize(
    ("typed", "sent"), [("a@b:/#", b"a@b:/#"), ("é%0D%0A", b"\xc3\xa9\r\n"), ("%E9", b"\xe9")]
)
async def test_an_odd_password_reaches_an_http_proxy_byte_for_byte(typed, sent):
    async with Scripted(ESTABLISHED) as proxy:
        await ask(f"me:{typed}@{proxy.address}")
    assert b"Authorization: Basic " + base64.b64encode(b"me:" + sent) + b"\r\n" in proxy.heard[0]


@one_loop
@pytest.mark.parametrize(
    ("scheme", "target", "asked"),
    [
        ("http", "bücher.test:1", b"CONNECT xn--bcher-kva.test:1 HTTP/1.1\r\n"),
        ("http", "[::1]:1", b"CONNECT [::1]:1 HTTP/1.1\r\n"),
        ("socks5", "bücher.test:1", b"\5\1\0\3\x12xn--bcher-kva.test\0\1"),
        ("socks5", "[::1]:1", b"\5\1\0\4" + bytes(15) + b"\1\0\1"),
    ],
)
async def test_the_target_is_named_as_the_proxy_expects(scheme, target, asked):
    async with Scripted(*GRANTS[scheme]) as proxy:
        await ask(f"{scheme}://{proxy.address}", target)
    assert proxy.heard[-1].startswith(asked)


@pytest.mark.parametrize(
    ("scheme", "replies"),
    [
        ("http", [b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\n"]),
        ("http", [b"HTTP/1.0 200\n\n"]),
        ("socks5", [b"\5\0", b"\5\0\0\3\5proxy\0\1"]),
    ],
)
async def test_a_reply_may_come_in_pieces(scheme, replies, server, no_head_starts):
    await serve_echo(server)
    pieces = ([bytes([byte]) for byte in reply] for reply in replies)
    async with Scripted(*pieces, then=carry_to(server.port)) as proxy:
        url = f"{scheme}://{proxy.address}"
        async with endpoint(listen=None, host=Isolated(), proxy=url) as client:
            async with echoing(client, contact(server)) as stream:
                assert stream.stats.proxy == url


@one_loop
@pytest.mark.parametrize(
    "headers",
    [
        b"Content-Length: -1",
        b"Content-Length:",
        b"Content-Length: 0\r\nContent-Length: 5",
        b"Transfer-Encoding: identity",
        b"transfer-encoding: gzip,\r\n chunked",
    ],
)
async def test_framing_headers_in_a_grant_are_ignored(headers, server, no_head_starts):
    await serve_echo(server)
    reply = b"HTTP/1.1 200 OK\r\n" + headers + b"\r\n\r\n"
    async with Scripted(reply, then=carry_to(server.port)) as proxy:
        await ask(proxy.address)
        async with endpoint(listen=None, host=Isolated(), proxy=proxy.address) as client:
            async with echoing(client, contact(server)) as stream:
                assert stream.stats.proxy == f"http://{proxy.address}"


FAILURES = {
    "odd framing": ("http", [b"HTTP/1.1 407 Who\r\nContent-Length: x\r\n\r\n"], None, "407 Who$"),
    "an ssh server": ("http", [b"SSH-2.0-OpenSSH\r\n"], None, "did not answer in HTTP"),
    "garbage": ("http", [b"\0\xff\r\n\r\n"], None, "did not answer in HTTP"),
    "another protocol": ("http", [b"HTTP/1.1 101 Go\r\n\r\n"], None, "did not answer in HTTP"),
    "a redirect": ("http", [b"HTTP/1.1 302 Found\r\n\r\n"], None, "answered 302 Found$"),
    "escapes": ("http", [b"HTTP/1.1 403 \x1b[2J\xc2\x9b\7\r\n\r\n"], None, r"403 \?\[2J\?\?$"),
    "a long reason": ("http", [b"HTTP/1.1 403 " + b"x" * 999 + b"\r\n\r\n"], None, "403 x{80}$"),
    "endless headers": ("http", [b"HTTP/1.1 200 OK\r\n"], repeat(b"A: b\r\n"), "longer than"),
    "endless replies": ("http", [b""], repeat(b"HTTP/1.1 100 Wait\r\n\r\n"), "longer than"),
    "a close": ("http", [], hang_up, "hung up"),
    "a reset": ("http", [], reset, "hung up"),
    "SOCKS garbage": ("socks5", [ESTABLISHED], None, "Unexpected SOCKS version"),
    "a SOCKS refusal": ("socks5", [b"\5\0", b"\5\2\0"], None, "not allowed"),
    "a SOCKS address": ("socks5", [b"\5\0", b"\5\0\0\7"], None, "Invalid address type"),
    "a SOCKS name": ("socks5", [b"\5\0", b"\5\0\0\3\1\xff\0\1"], None, "did not answer in SOCKS"),
    "a SOCKS login": ("socks5", [b"\5\2"], None, "authentication"),
    "a SOCKS close": ("socks5", [b"\5\0"], hang_up, "closed unexpectedly"),
    "a SOCKS reset": ("socks5", [], reset, "hung up"),
}


@pytest.mark.parametrize("name", FAILURES)
async def test_a_bad_reply_gets_an_error_that_names_the_cause(name):
    scheme, replies, then, cause = FAILURES[name]
    async with Scripted(*replies, then=then) as proxy:
        with pytest.raises(ProxyError, match=cause):
            await ask(f"{scheme}://{proxy.address}")


@one_loop
@pytest.mark.parametrize("then", [None, hang_up, reset])
async def test_a_stale_proxy_does_not_disturb_a_slow_direct_dial(then, no_head_starts):
    class Slow(Isolated):
        """Only its first direct dial gets through, and not before the proxy has had its turn."""

        dialled = False

        async def connect(self, address, link, options=None):
            if not options.proxy:
                is_first, self.dialled = not self.dialled, True
                await until(lambda: is_first and (proxy.heard or proxy.is_idle))
            await super().connect(address, link, options)

    async with nameserver() as ns, Scripted(then=then) as proxy:
        host = Slow(direct=True, https_proxy=proxy.address)
        async with endpoint(listen=None, host=host, nameserver=ns.contact) as client:
            report = await seen(client, lambda report: report["nameservers"][0]["attached"])
    assert report["nameservers"][0]["proxy"] is None


@one_loop
async def test_a_failed_opening_names_the_proxy_unless_no_proxy_lists_the_peer(
    server, no_head_starts
):
    async def failure(**variables):
        host = Isolated(https_proxy=f"me:hunter2@{proxy.address}", **variables)
        async with endpoint(Settings(open_timeout=0.2), listen=None, host=host) as client:
            with pytest.raises(PeerUnreachable) as caught:
                await client.open_connection(contact(server), "echo")
        return str(caught.value)

    async with Scripted(b"HTTP/1.1 407 Who\r\n\r\n") as proxy:
        assert "through" not in await failure(no_proxy="127.0.0.0/8")
        assert not proxy.heard
        text = await failure()
    assert f"through http://{proxy.address}: " in text and "hunter2" not in text


@schemes
@pytest.mark.parametrize("answers", [True, False])
async def test_a_dial_that_is_cancelled_at_any_point_leaves_no_descriptor(scheme, answers):
    context, errors = TlsContext(identity := Identity.generate()), []

    async def dial(proxy):
        link = Link(context, SESSION, expect=identity.id)
        with link.dropped_on_error():
            await Host().connect(Address("127.0.0.1", 9), link, DialOptions(proxy=proxy))
        link.drop()

    def descriptors():
        return set(os.listdir("/dev/fd"))

    async with Scripted(*GRANTS[scheme] * answers) as proxy:
        (await asyncio.open_connection("127.0.0.1", proxy.port))[1].close()  # libuv keeps a spare
        await until(lambda: proxy.is_idle)
        before = descriptors()
        for turns in itertools.count() if answers else range(12):
            task = asyncio.create_task(dial(Proxy.parse(f"{scheme}://{proxy.address}")))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not task.cancel():
                break
            # The error holds the frames, so that the collector can't close a socket for us.
            with pytest.raises(asyncio.CancelledError) as caught:
                await task
            errors.append(caught)
        assert task.cancelled() if not answers else task.result() is None
        await until(lambda: descriptors() <= before)


async def test_a_link_that_closes_at_once_leaves_no_socket_to_close_its_descriptor_again(
    monkeypatch,
):
    class Unwanted(asyncio.Protocol):
        def connection_made(self, transport):
            transport.abort()

    sockets, prepare = [], host._prepare
    monkeypatch.setattr(host, "_prepare", lambda *both: (sockets.append(both[0]), prepare(*both)))
    async with Scripted() as listener:
        await Host().connect(Address("127.0.0.1", listener.port), Unwanted())
        await until(lambda: listener.is_idle)
    assert [sock.fileno() for sock in sockets] == [-1]


# The commands


@one_loop
async def test_connect_warns_of_a_bad_variable_and_goes_on(server, monkeypatch):
    await serve_echo(server)
    monkeypatch.setenv("HTTPS_PROXY", "https://me:hunter2@127.0.0.1:9")
    with Command("connect", contact(server), "echo") as command:
        assert await command.status() == 0
    assert command.said == (
        "mobistream: ignored HTTPS_PROXY: "
        "a proxy's URL starts with http:// or socks5://, not https://\n"
    )


@one_loop
async def test_a_bad_option_is_an_error_of_one_line(server):
    with Command("connect", "--proxy", "http://me:hunter2", contact(server), "echo") as command:
        assert await command.status() == 1
    assert (
        command.said.startswith("Error: a proxy's URL must end") and command.said.count("\n") == 1
    )


@one_loop
@pytest.mark.parametrize(("scheme", "logs"), [("http", []), ("socks5", ["--json-logs"])])
async def test_a_password_reaches_neither_the_log_nor_status(scheme, logs, monkeypatch):
    async def shown():
        return await output_of() + await output_of("--json")

    async def until_refused():
        async with asyncio.timeout(30):
            while not re.search("answered 40[17]|authentication", text := await shown()):
                await asyncio.sleep(0.05)
        return text

    async with real(scheme, LOGIN) as at:
        with reserve_port() as closed:
            nowhere = f"{Identity.generate().id}@127.0.0.1:{closed.getsockname()[1]}"
            options = f"--proxy={scheme}://me:wrong/secret@{at}", "--nameserver", nowhere
            with Command("serve", "-v", *logs, *options, "echo=9") as command:
                text = await until_refused()
                command.send_signal(signal.SIGSTOP)
                monkeypatch.setattr(status, "ANSWER_TIMEOUT", 0.05)
                monkeypatch.setattr(status, "running_lists", list)  # which would wait too
                stopped = await output_of("--json")
    assert not json.loads(stopped)["endpoints"][0]["answering"]
    assert f"--proxy={scheme}://***@{at}" in text and f"***@{at}" in stopped
    assert "serving" in command.said
    assert command.said.count("proxy refused the login") == 1
    assert "secret" not in text + stopped + command.said + command.output.decode()
