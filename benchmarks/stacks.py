"""An echo server and its client, over each stack that is compared.

Run as `stacks.py STACK serve|dial PEER`. The client sends its clock's reading every millisecond. To
a reading on stdin, it answers with the time at which a later one first came back.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
import struct
import sys
import time
from datetime import UTC, datetime, timedelta

import uvloop

IPPROTO_MPTCP = 262  # from linux/in.h, which not every Python was built with
PORT = 7500
INTERVAL = 0.001
STAMP = struct.Struct("d")


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)


async def over_kernel(protocol, exits, serving, peer):
    sock = socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if serving:
        sock.bind(("", PORT))
        return await asyncio.start_server(echo, sock=sock)
    sock.connect((peer, PORT))
    return await asyncio.open_connection(sock=sock)


async def over_aioquic(exits, serving, peer):
    import aioquic.asyncio
    from aioquic.quic.configuration import QuicConfiguration

    options = QuicConfiguration(is_client=not serving, verify_mode=ssl.CERT_NONE)
    if not serving:
        connecting = aioquic.asyncio.connect(peer, PORT, configuration=options)
        return await (await exits.enter_async_context(connecting)).create_stream()
    options.private_key, options.certificate = self_signed()
    handlers = await exits.enter_async_context(asyncio.TaskGroup())
    return await aioquic.asyncio.serve(
        "0.0.0.0",
        PORT,
        configuration=options,
        stream_handler=lambda reader, writer: handlers.create_task(echo(reader, writer)),
    )


async def over_mobistream(exits, serving, peer, **settings):
    import mobistream

    endpoint = mobistream.Endpoint(listen=f":{PORT}", settings=mobistream.Settings(**settings))
    await exits.enter_async_context(endpoint)
    if serving:
        return await endpoint.start_server(echo, "echo", allow=[peer])
    return await endpoint.open_connection(peer, "echo")


STACKS = {
    "mobistream": over_mobistream,
    "mobistream, standby": functools.partial(over_mobistream, standby=True),
    "TCP": functools.partial(over_kernel, socket.IPPROTO_TCP),
    "MPTCP": functools.partial(over_kernel, IPPROTO_MPTCP),
    "aioquic": over_aioquic,
}


def self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, nobody, now = Ed25519PrivateKey.generate(), x509.Name([]), datetime.now(UTC)
    builder = x509.CertificateBuilder().subject_name(nobody).issuer_name(nobody).serial_number(1)
    builder = builder.not_valid_before(now).not_valid_after(now + timedelta(hours=1))
    return key, builder.public_key(key.public_key()).sign(key, None)


async def probe(reader, writer):
    echoes = asyncio.Queue()

    async def send():
        while True:
            writer.write(STAMP.pack(time.monotonic()))
            await asyncio.sleep(INTERVAL)

    async def receive():
        while True:
            [sent] = STAMP.unpack(await reader.readexactly(STAMP.size))
            echoes.put_nowait((sent, time.monotonic()))

    async def answer():
        while line := await asyncio.to_thread(sys.stdin.readline):
            since, (sent, returned) = float(line), await echoes.get()
            while sent < since:
                sent, returned = await echoes.get()
            print(returned, flush=True)

    await asyncio.gather(send(), receive(), answer())


async def main(stack, role, peer):
    async with contextlib.AsyncExitStack() as exits:
        made = await STACKS[stack](exits, role == "serve", peer)
        await (asyncio.Future() if role == "serve" else probe(*made))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
