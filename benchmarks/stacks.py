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


async def over_iroh(exits, serving, peer):
    """Without its relays and its discovery, which are services on the internet."""
    import iroh

    class Ends:
        """The part of asyncio's reader and writer that the echo needs."""

        def __init__(self, stream, tasks):
            self.reader, self._unsent = asyncio.StreamReader(), asyncio.Queue()
            self.write = self._unsent.put_nowait
            tasks.create_task(self._receive(stream.recv()))
            tasks.create_task(self._send(stream.send()))

        async def _receive(self, source):
            while data := await source.read(1 << 16):
                self.reader.feed_data(data)

        async def _send(self, sink):
            while True:
                pieces = [await self._unsent.get()]
                pieces += (self._unsent.get_nowait() for _ in range(self._unsent.qsize()))
                await sink.write_all(b"".join(pieces))

    iroh.iroh_ffi.uniffi_set_event_loop(asyncio.get_running_loop())
    tasks, key, alpn = await exits.enter_async_context(asyncio.TaskGroup()), bytes(32), b"echo"
    own = {"bind_addr": f"0.0.0.0:{PORT}", "secret_key": key, "alpns": [alpn]} if serving else {}
    offline = {"preset": iroh.preset_minimal(), "relay_mode": iroh.RelayMode.disabled()}
    endpoint = await iroh.Endpoint.bind(iroh.EndpointOptions(**offline, **own))
    if serving:
        connection = await (await (await endpoint.accept_next()).accept()).connect()
        ends = Ends(await connection.accept_bi(), tasks)
        return await echo(ends.reader, ends)
    server = iroh.EndpointAddr(iroh.SecretKey.from_bytes(key).public(), None, [f"{peer}:{PORT}"])
    connection = await endpoint.connect(server, alpn)
    exits.callback(lambda: (endpoint, connection))  # each closes once it is forgotten
    ends = Ends(await connection.open_bi(), tasks)
    return ends.reader, ends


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
    "iroh": over_iroh,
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
