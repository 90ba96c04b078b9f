"""Endpoints on real loopback sockets, with a wire between them that a test can disturb."""

import asyncio
import contextlib
import socket
import struct
from dataclasses import dataclass
from math import inf

from mobistream import Endpoint, Identity
from mobistream.protocol.addresses import Address
from mobistream.system.host import Host

UP, DOWN = "up", "down"


class Wire(Host):
    """The host of an endpoint that only dials. All its connections pass through a proxy."""

    def __init__(self):
        self.rate = None  # in bytes a second
        self.cut_at = {UP: inf, DOWN: inf}  # cut once, after this many bytes
        self.passed = {UP: 0, DOWN: 0}
        self.dials = 0
        self.passing = asyncio.Event()
        self.passing.set()
        self._writers = set()
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def connect(self, address, link, options=None):
        self.dials += 1
        self._target = address
        await super().connect(Address(*self._server.sockets[0].getsockname()), link)

    def watch(self, on_change, on_wake):
        return lambda: None

    def cut(self, writers=None):
        """Reset every connection."""
        for writer in list(writers or self._writers):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sock = writer.get_extra_info("socket")
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            writer.transport.abort()

    @contextlib.contextmanager
    def outage(self):
        self.passing.clear()
        try:
            yield
        finally:
            self.passing.set()

    async def _carry(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        writers = {writer}
        try:
            self._writers |= writers
            far = await asyncio.open_connection(self._target.host, self._target.port)
            writers.add(far[1])
            self._writers |= writers
            async with asyncio.TaskGroup() as group:
                group.create_task(self._pass(reader, far[1], UP))
                group.create_task(self._pass(far[0], writer, DOWN))
        except* (OSError, RuntimeError, asyncio.CancelledError):
            self.cut(writers)
        finally:
            self._writers -= writers
            self._tasks.discard(asyncio.current_task())
            for each in writers:
                each.close()

    async def _pass(self, reader, writer, way):
        while data := await reader.read(2048):
            await self.passing.wait()
            if self.rate:
                await asyncio.sleep(len(data) / self.rate)
            allowed = min(len(data), self.cut_at[way] - self.passed[way])
            self.passed[way] += allowed
            writer.write(data[:allowed])
            if self.passed[way] == self.cut_at[way]:
                self.cut_at[way] = inf
                await asyncio.sleep(0.001)  # a reset would overtake what was just written
                raise ConnectionResetError
            await writer.drain()
        writer.write_eof()


class OnlyTo(Host):
    """A host that can dial only a nameserver, so that its streams are relayed."""

    def __init__(self, nameserver):
        self._port = int(nameserver.rpartition(":")[2])

    async def connect(self, address, link, options=None):
        if address.port != self._port:
            raise ConnectionRefusedError
        await super().connect(address, link, options)


def endpoint(settings=None, *, identity=None, listen="127.0.0.1:0", **options):
    return Endpoint(identity or Identity.generate(), listen=listen, settings=settings, **options)


def contact(endpoint):
    return f"{endpoint.id}@{endpoint.addresses[0]}"


@dataclass
class End:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    endpoint: Endpoint | None = None

    @property
    def stream(self):
        return self.writer.get_extra_info("stream")


async def connect(client, server, service="test"):
    """Open one stream between two endpoints, and give both of its ends."""
    accepted = asyncio.Queue()
    await server.start_server(lambda *end: accepted.put_nowait(end), service, allow=[client.id])
    near = await client.open_connection(contact(server), service)
    return End(*near, client), End(*await accepted.get(), server)


@contextlib.asynccontextmanager
async def connected(settings=None, *, host=None):
    """With a `host`, the near end only dials, so that no link can go around it."""
    listen = None if host else "127.0.0.1:0"
    async with endpoint(settings) as server, endpoint(settings, listen=listen, host=host) as client:
        near, far = await connect(client, server)
        yield near, far
        near.stream.abort()
        far.stream.abort()
        with contextlib.suppress(ConnectionError):
            await near.stream.flush()  # so that leaving has no unseen loss to report
