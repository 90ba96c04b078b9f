"""What other people's code asks of our transports and sockets, beyond what the examples show."""

import asyncio
import contextlib
import datetime
import os
import ssl

import aiohttp
import pytest
from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import serialization

from mobistream import Identity, Reason, StreamLost
from tests.loopback import contact


@contextlib.asynccontextmanager
async def get(handler, client, server):
    runner = web.ServerRunner(web.Server(handler))
    await runner.setup()
    await server.create_server(runner.server, "http", allow=[client.id])
    async with client.forward(contact(server), "http") as (host, port):
        async with aiohttp.request("GET", f"http://{host}:{port}/") as response:
            yield response
    await runner.cleanup()


async def test_aiohttp_serves_a_file_while_the_server_moves(client, server, tmp_path):
    (tmp_path / "file").write_bytes(content := os.urandom(2_000_000))

    async def handler(request):
        return web.FileResponse(tmp_path / "file")

    async with get(handler, client, server) as response:
        await server.migrate()
        assert await response.read() == content


async def test_a_loss_in_mid_response_is_an_error_to_aiohttp(client, server):
    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b"half")
        async for _ in request.get_extra_info("stream").changes():
            pass
        return response

    async with get(handler, client, server) as response:
        assert await response.content.readexactly(4) == b"half"
        server.streams[0].abort()
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.content.read()


@pytest.fixture
def certificate(tmp_path):
    key, name = Identity.generate().private_key, x509.Name.from_rfc4514_string("CN=robot")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    signed = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).sign(
        key, None
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path = tmp_path / "robot.pem"
    path.write_bytes(
        key.private_bytes(pem, form, serialization.NoEncryption()) + signed.public_bytes(pem)
    )
    return path


async def test_tls_inside_a_stream_survives_a_move_and_ends_cleanly(client, server, certificate):
    async def echo(reader, writer):
        writer.write(await reader.readline())
        writer.close()

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate)
    async with await asyncio.start_server(echo, "127.0.0.1", 0, ssl=context) as target:
        await server.expose(str(target.sockets[0].getsockname()[1]), "tls", allow=[client.id])
        reader, writer = await asyncio.open_connection(
            sock=await client.open_socket(contact(server), "tls"),
            ssl=ssl.create_default_context(cafile=certificate),
            server_hostname="robot",
        )
        writer.write(b"before, ")
        await client.migrate()
        writer.write(b"after\n")
        assert await reader.read() == b"before, after\n"
        writer.close()
        await writer.wait_closed()


async def test_an_async_socket_handler_is_run_and_outlives_its_stream(client, server):
    stream_over, got = asyncio.Event(), asyncio.Queue()

    async def handler(sock, peer_id):
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write_eof()
        await stream_over.wait()
        got.put_nowait((peer_id, await reader.read()))
        writer.close()

    await server.start_socket_server(handler, "test", allow=[client.id])
    reader, writer = await client.open_connection(contact(server), "test")
    changes = server.streams[0].changes()
    writer.write(b"hello")
    assert await reader.read() == b""
    writer.close()
    async for _ in changes:
        pass
    stream_over.set()
    assert await got.get() == (client.id, b"hello")


async def test_half_a_reply_from_a_socket_handler_never_looks_complete(client, server, loop_errors):
    async def handler(sock, peer_id):
        with sock:
            sock.sendall(b"half")
            raise KeyError

    await server.start_socket_server(handler, "test", allow=[client.id])
    reader, _ = await client.open_connection(contact(server), "test")
    with pytest.raises(StreamLost) as lost:
        await reader.read()
    assert lost.value.reason is Reason.HANDLER_FAILED
    assert loop_errors.pop().exc_info[0] is KeyError
