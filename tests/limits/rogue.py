"""Peers and nameservers that are driven frame by frame, and so need keep no rule."""

import asyncio
import contextlib
import gc
import itertools
import tracemalloc

from mobistream import ANYONE, Identity
from mobistream.discovery import messages as m
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol import frames as f
from mobistream.protocol.addresses import Address

KIB, MIB = 1 << 10, 1 << 20
INSTANCE = bytes(16)


def now():
    return asyncio.get_running_loop().time()


def standing(number=1, instance=INSTANCE):
    return f.ResumeState(instance, number, f.Checkpoint(0, 0, 0), 0, None, 10**9, None)


class Raw:
    """As a vocabulary, this lets a link send bytes that are no frames."""

    def __init__(self, codec):
        self._codec = codec

    def __getattr__(self, name):
        return getattr(self._codec, name)

    def pieces(self, frames):
        encode = self._codec.encode
        return [b"".join(each if type(each) is bytearray else encode([each]) for each in frames)]


class Rogue:
    """Dials `victim`, an endpoint of the same test. A `bytearray` is sent as it is."""

    def __init__(self, host, victim, identity=None):
        self.host, self.identity = host, identity or Identity.generate()
        self._tls_context = TlsContext(self.identity)
        self._id, self._address = victim.id, Address.parse(victim.addresses[0])
        self._streams = itertools.count()

    async def dial(self):
        link = Link(self._tls_context, Raw(f.STREAM), expect=self._id)
        await self.host.connect(self._address, link)
        await link.secured()
        return link

    async def ask(self, *frames):
        link = await self.dial()
        link.send(frames)
        return link, await link.receive()

    async def try_open(self, service):
        return await self.ask(f.Open(next(self._streams).to_bytes(16), service, 2**32, standing()))

    async def open(self, service):
        """A link that carries a new stream, and its credit."""
        link, answer = await self.try_open(service)
        assert isinstance(answer, f.ResumeOk), answer
        return link, (await expect(link, f.Credit)).limit


class Liar:
    """A nameserver on a simulated machine. The test says what it answers."""

    def __init__(self, machine):
        self.machine, self.identity = machine, Identity.generate()
        self.contact = f"{self.identity.id}@{machine.ips[0]}:7400"
        self.links = asyncio.Queue()

    async def start(self):
        tls_context = TlsContext(self.identity)
        await self.machine.listen(
            Address("", 7400),
            lambda: Link(tls_context, m.AS_NAMESERVER, on_connected=self.links.put_nowait),
        )
        return self

    async def attach(self):
        link = await self.links.get()
        await expect(link, m.Publish)
        link.send([m.Published()])
        return link


class Tap(asyncio.Protocol):
    """A simulated connection's end that speaks no TLS, and keeps what it hears."""

    def __init__(self):
        self.heard = bytearray()
        self.closed = asyncio.Event()

    async def dial(self, machine, address):
        await machine.connect(Address.parse(address), self)
        return self

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.heard += data

    def eof_received(self):
        self.transport.abort()

    def connection_lost(self, exc):
        self.closed.set()


async def expect(link, kind):
    while not isinstance(frame := await link.receive(), kind):
        pass
    return frame


async def ignore(reader, writer):
    await asyncio.Event().wait()


async def echo(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def serve(endpoint):
    await endpoint.start_server(echo, "echo", allow=ANYONE)
    await endpoint.start_server(ignore, "ignore", allow=ANYONE)
    return endpoint


async def echo_time(client, server):
    """How long a new stream takes to open and to echo."""
    start = now()
    reader, writer = await client.open_connection(f"{server.id}@{server.addresses[0]}", "echo")
    writer.write(b"hello")
    writer.write_eof()
    assert await reader.read() == b"hello"
    return now() - start


@contextlib.contextmanager
def holding_at_most(size, *, even_briefly=False):
    """A cap on what Python allocates inside the block and has not freed by its end."""
    tracemalloc.start()
    try:
        yield
        held, peak = tracemalloc.get_traced_memory()
        if held > size:
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    taken = peak if even_briefly else held
    assert taken <= size, f"{taken} bytes"
