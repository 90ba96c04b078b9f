"""Peers and nameservers that are driven frame by frame, and so need keep no rule."""

import asyncio
import contextlib
import gc
import itertools
import os
import sys
import tracemalloc
from collections import Counter

from mobistream import ANYONE, Identity
from mobistream.discovery import messages as m
from mobistream.links import manager
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.protocol.addresses import Address
from mobistream.protocol.stream import FIRST_CREDIT
from mobistream.tasks import Waiters

KIB, MIB = 1 << 10, 1 << 20


def now():
    return asyncio.get_running_loop().time()


def fresh_state(number=1, patience=10**6):
    return f.ResumeState(number, f.Checkpoint(0, 0, 0), 0, round(1000 * patience), None)


def contact(endpoint):
    return f"{endpoint.id}@{endpoint.addresses[0]}"


def stream_bytes(number, *frames):
    """What a session carries for these frames of a stream."""
    return b"".join(
        mux.HEADER.pack(len(each), number) + each
        if type(each) is bytes
        else mux.encode(number, each)
        for each in frames
    )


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

    def __init__(self, host, victim, identity=None, instance=None):
        self.host, self.identity = host, identity or Identity.generate()
        instance = instance or os.urandom(f.TOKEN_SIZE)
        self._tls_context = manager.TlsContext(self.identity, instance)  # or its stand-in
        self._id, self._address = victim.id, Address.parse(victim.addresses[0])

    async def dial(self):
        link = Link(self._tls_context, Raw(f.SESSION), expect=self._id)
        await self.host.connect(self._address, link)
        await link.secured()
        return link

    async def ask(self, *frames):
        link = await self.dial()
        link.send(frames)
        return link, await link.receive()

    async def start(self, **state):
        return RawSession(await self.dial(), fresh_state(**state))

    async def open(self, service, **state):
        """A new session, whose stream 1 has been accepted."""
        session = await self.start(**state)
        await session.open(service)
        return session

    async def try_open(self, service):
        return await (await self.start()).try_open(service)


class RawSession:
    """It answers pings and checkpoints, and keeps count of credit. The test says the rest."""

    def __init__(self, link, state):
        self.link, self.id = link, os.urandom(f.TOKEN_SIZE)
        self.numbers = itertools.count(1, 2)
        self.credit, self.received = Counter(), Counter()  # by stream
        self.answers = {}
        self.close = None  # the frame
        self._parser, self._waiters = mux.MuxParser(), Waiters()
        self.until = self._waiters.until
        link.send([f.Start(self.id, f.MAX_WRAP, state), f.Seek(0)])
        link.attach(self)

    def say(self, number, *frames):
        self.credit[number] -= sum(len(each) for each in frames if type(each) is bytes)
        self.link.send([stream_bytes(number, *frames)])

    def request(self, service, credit=1 << 30):
        self.say(number := next(self.numbers), mux.Open(service, credit, bytes(f.TOKEN_SIZE)))
        self.credit[number] = FIRST_CREDIT
        return number

    async def answer(self, number):
        await self.until(lambda: number in self.answers or self.link.error)
        return self.answers[number]

    async def try_open(self, service):
        return await self.answer(self.request(service))

    async def open(self, service, **options):
        answer = await self.answer(number := self.request(service, **options))
        assert isinstance(answer, mux.Accept), answer
        return number

    async def sync(self):
        """Return once the victim has read all that was sent before, or has ended the link."""
        number = self.request("none")
        await self.until(lambda: number in self.answers or self.link.error)

    async def ended(self):
        await self.until(lambda: self.link.error)
        return self.close

    def on_frames(self, link, frames):
        for frame in frames:
            match frame:
                case bytes():
                    for number, inner in self._parser.feed(frame):
                        self._on_stream_frame(number, inner)
                case f.Request(checkpoint):
                    link.send([f.Reply(checkpoint.id, idle=True)])
                case f.Ping():
                    link.send([f.Pong()])
                case f.Close():
                    self.close = frame
        self._waiters.check()

    def on_room(self, link):
        pass

    def on_broken(self, link, error):
        self._waiters.check()

    def _on_stream_frame(self, number, frame):
        if isinstance(frame, bytes):
            self.received[number] += len(frame)
        if isinstance(frame, mux.Accept | mux.Refuse):
            self.answers[number] = frame
        if isinstance(frame, mux.Accept | mux.WindowUpdate):
            self.credit[number] += frame.credit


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
    reader, writer = await client.open_connection(contact(server), "echo")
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
            sys._clear_type_cache()  # which keeps a string for each class pattern that is matched
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    taken = peak if even_briefly else held
    assert taken <= size, f"{taken} bytes"
