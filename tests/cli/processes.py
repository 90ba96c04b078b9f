"""Real `mobistream` processes, and peers for them inside the test."""

import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from mobistream import ANYONE, Endpoint, Identity

DEADLINE = 60
MODULE = sys.executable, "-m", "mobistream"


async def until(condition):
    async with asyncio.timeout(DEADLINE):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


class Command(subprocess.Popen):
    """Its stderr, and by default its stdout, go to files that can be read at any time."""

    def __init__(self, *arguments, program=MODULE, **options):
        self._folder = Path(tempfile.mkdtemp())
        with open(self._folder / "out", "wb") as out, open(self._folder / "err", "wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            command = [*program, *map(str, arguments)]
            super().__init__(command, bufsize=0, **options)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)

    @property
    def output(self):
        return (self._folder / "out").read_bytes()

    @property
    def said(self):
        return (self._folder / "err").read_bytes().decode()

    def events(self, name):
        entries = map(json.loads, self.said.split("\n")[:-1])
        return [entry for entry in entries if entry["event"].startswith(name)]

    async def logged(self, name):
        await until(lambda: self.events(name) or self.poll() is not None)
        assert self.events(name), self.said
        return self.events(name)[-1]

    async def status(self):
        await until(lambda: self.poll() is not None)
        return self.returncode


def stranger():
    return Endpoint(Identity.generate(), listen="127.0.0.1:0")


class Peer:
    """Serves `test` to anyone, and hands its streams to the test."""

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.contact = f"{endpoint.id}@127.0.0.1:{endpoint.port}"
        self.streams = asyncio.Queue()

    async def accept(self):
        return await asyncio.wait_for(self.streams.get(), DEADLINE)


@contextlib.asynccontextmanager
async def serving_peer():
    async with stranger() as endpoint:
        peer = Peer(endpoint)
        await endpoint.start_server(lambda *s: peer.streams.put_nowait(s), "test", allow=ANYONE)
        yield peer


@contextlib.asynccontextmanager
async def echo_server():
    """Gives its port."""

    async def echo(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()

    with contextlib.closing(await asyncio.start_server(echo, "127.0.0.1", 0)) as server:
        yield server.sockets[0].getsockname()[1]


async def contact_of(serve):
    event = await serve.logged("serving")
    return f"{event['id']}@127.0.0.1:{event['port']}"


async def echoes(reader, writer):
    writer.write(b"ping")
    return await reader.readexactly(4) == b"ping"
