"""Real and scripted proxies on loopback, and a host that gets nowhere without one."""

import asyncio
import contextlib
import errno
import socket
import tempfile

from mobistream import ANYONE, Identity
from mobistream.protocol.addresses import LOOPBACK
from mobistream.system.host import Host
from mobistream.system.tcp import reset_on_close
from mobistream.testing.pipe import os_error
from nameserver.daemon import Nameserver
from tests import needs
from tests.nameserver.front_servers import serving
from tests.nameserver.redis_servers import reserve_port

ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"
SOCKS_ESTABLISHED = [b"\5\0", b"\5\0\0\1" + bytes(6)]


class Isolated(Host):
    """It has its own variables and DNS, and unless `direct` can dial only through a proxy."""

    def __init__(self, *, direct=False, names=(), **variables):
        self._direct, self._names, self._variables = direct, names, variables

    @property
    def environment(self):
        return self._variables

    async def resolve(self, name):
        if name not in self._names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [LOOPBACK]

    async def connect(self, address, link, options=None):
        if not (self._direct or options.proxy):
            raise os_error(errno.ENETUNREACH)
        await super().connect(address, link, options)


def nameserver(relay=True):
    return Nameserver(Identity.generate(), listen=f"{LOOPBACK}:0", allow=ANYONE, relay=relay)


@contextlib.asynccontextmanager
async def real(scheme, login=None, only_port=None):
    """Give the `HOST:PORT` of a tinyproxy or a microsocks. `login` is a user and a password."""
    with reserve_port() as reserved, tempfile.NamedTemporaryFile("w") as config:
        port = reserved.getsockname()[1]
        if scheme == "http":
            lines = [f"Listen {LOOPBACK}", f"Port {port}", "LogLevel Critical", "Timeout 60"]
            lines += ["BasicAuth {} {}".format(*login)] if login else []
            lines += [f"ConnectPort {only_port}"] if only_port else []
            print(*lines, sep="\n", file=config, flush=True)
            command = [needs.program("tinyproxy", "tinyproxy-bin"), "-d", "-c", config.name]
        else:
            command = [needs.program("microsocks", "microsocks"), "-i", LOOPBACK, "-p", str(port)]
            command += ["-u", login[0], "-P", login[1]] if login else []
        async with serving(command, port):
            yield f"{LOOPBACK}:{port}"


class Scripted:
    """A server that answers each message with the next of `replies`, and `then` does something.

    A reply is bytes, or a list of pieces. By default it ends by saying nothing more.
    """

    def __init__(self, *replies, then=None):
        self.heard = []
        self._replies, self._then = replies, then or self._listen
        self._connections = {}

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, LOOPBACK, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        self.address = f"{LOOPBACK}:{self.port}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task, writer in self._connections.items():
            writer.transport.abort()
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    @property
    def is_idle(self):
        """It has had connections, and all have ended."""
        return self._connections and all(task.done() for task in self._connections)

    def _accept(self, reader, writer):
        self._connections[asyncio.create_task(self._answer(reader, writer))] = writer

    async def _answer(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            for reply in self._replies:
                self.heard.append(await reader.read(4096))
                for piece in [reply] if isinstance(reply, bytes) else reply:
                    if not writer.is_closing():
                        writer.write(piece)
                    await asyncio.sleep(0)
            await self._then(reader, writer)

    async def _listen(self, reader, writer):
        while data := await reader.read(4096):
            self.heard.append(data)


async def hang_up(reader, writer):
    await reader.read(4096)


async def reset(reader, writer):
    await reader.read(4096)
    reset_on_close(writer.get_extra_info("socket"))


def repeat(data):
    async def then(reader, writer):
        while not writer.is_closing():
            writer.write(data * 100)
            await writer.drain()
            await asyncio.sleep(0)

    return then


def carry_to(port, first_bytes=None):
    """Join the client to a port on loopback, and add what it sends first to a list."""

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while (data := await reader.read(1 << 16)) and not writer.is_closing():
                writer.write(data)

    async def then(reader, writer):
        if not (first := await reader.read(1 << 16)):
            return
        if first_bytes is not None:
            first_bytes.append(first)
        far_reader, far_writer = await asyncio.open_connection(LOOPBACK, port)
        far_writer.write(first)
        copies = copy(reader, far_writer), copy(far_reader, writer)
        await asyncio.gather(*copies, return_exceptions=True)

    return then
