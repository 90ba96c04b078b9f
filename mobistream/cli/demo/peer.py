"""A peer of the demo: one end of a two-way file transfer, which the compose demo uses too.

As a process, it takes commands on stdin and reports events on stdout, as lines of JSON.
"""

import asyncio
import hashlib
import json
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import uvloop

from mobistream.endpoint import Endpoint
from mobistream.errors import describe
from mobistream.settings import Settings
from mobistream.stream import State, Stream

T = TypeVar("T")

CHUNK = 1 << 18
GENERATED_SIZE = 48_000_000
SERVICE = "demo"
REPORT_INTERVAL = 0.02


@dataclass(frozen=True, slots=True)
class Sums:
    """The SHA-256 of what one end sent, and of what it received."""

    sent: str
    received: str

    def agree_with(self, other: "Sums") -> bool:
        return (self.sent, self.received) == (other.received, other.sent)


@dataclass(frozen=True, slots=True)
class Recovery:
    """A resume: the checkpoint that it began at, our bytes that the peer held, and its seconds."""

    checkpoint: int
    delivered: int
    stall: float


class Transfer:
    """Sends a file as far as it is allowed to, and hashes what comes the other way."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.stream: Stream = writer.get_extra_info("stream")
        self.received = 0
        self._reader = reader
        self._writer = writer
        self._limits: asyncio.Queue[int | None] = asyncio.Queue()

    def allow(self, limit: int | None) -> None:
        """Let the file's first `limit` bytes go, or with None the rest and its end."""
        self._limits.put_nowait(limit)

    async def run(self, path: Path) -> Sums:
        halves = asyncio.create_task(self._send(path)), asyncio.create_task(self._receive())
        try:
            sent, received = await asyncio.gather(*halves)
        finally:
            for half in halves:
                half.cancel()
        self._writer.close()
        await self._writer.wait_closed()
        return Sums(sent, received)

    async def _send(self, path: Path) -> str:
        digest = hashlib.sha256()

        async def send(chunk: bytes) -> None:
            digest.update(chunk)
            self._writer.write(chunk)
            await self._writer.drain()

        with path.open("rb") as file:
            while (limit := await self._limits.get()) is not None:
                while (allowed := limit - file.tell()) > 0:
                    if not (chunk := file.read(min(allowed, CHUNK))):
                        raise OSError(f"{path} has shrunk to under {limit} bytes")
                    await send(chunk)
            while chunk := file.read(CHUNK):
                await send(chunk)
        self._writer.write_eof()
        return digest.hexdigest()

    async def _receive(self) -> str:
        digest = hashlib.sha256()
        while chunk := await self._reader.read(CHUNK):
            digest.update(chunk)
            self.received += len(chunk)
        return digest.hexdigest()


async def resumes(stream: Stream) -> AsyncIterator[Recovery]:
    """Each resume from now on, until the stream ends."""
    down_since = None
    async for state in stream.changes():
        if state is State.RESUMING:
            down_since = time.monotonic()
        elif state is State.CONNECTED and down_since is not None:
            stats, stall = stream.stats, time.monotonic() - down_since
            yield Recovery(stats.checkpoint, stats.sent - stats.unacked, stall)


def generate(path: Path) -> Path:
    """Make a file of random bytes, so that any misplaced piece changes the sum."""
    path.write_bytes(os.urandom(GENERATED_SIZE))
    return path


async def race(work: Coroutine[Any, Any, T], *guards: Coroutine[Any, Any, NoReturn]) -> T:
    """The result of `work`, unless a guard raises first. No task outlives this."""
    tasks: list[asyncio.Task[T]] = [asyncio.create_task(each) for each in (work, *guards)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return min(done, key=tasks.index).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def main(path: str, barrier: str) -> None:
    """Send `path`. `barrier` is our descriptor of a socket pair that the two peers share."""
    uvloop.run(_run(Path(path), socket.socket(fileno=int(barrier))))


async def _run(path: Path, barrier: socket.socket) -> None:
    commands = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(commands)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    nameserver, listen, peer, dials = json.loads(await commands.readuntil())
    endpoint = Endpoint(nameserver=nameserver, listen=listen, settings=Settings(lan=False))
    async with endpoint:
        try:
            transfer = await _connect(endpoint, peer, dials=dials)
            _report("connected", address=endpoint.addresses[0])
            obeying = _obey(commands, endpoint, transfer, barrier)
            sums = await race(transfer.run(path), obeying, _report_progress(transfer))
        except OSError as error:
            # Report it now, before the other peer notices and fails too.
            _report("failed", cause=describe(error))
            raise
    _report("progress", received=transfer.received)
    _report("done", sums=asdict(sums))
    await commands.read()  # Then any exit before the demo's own is a failure.


async def _connect(endpoint: Endpoint, peer: str, *, dials: bool) -> Transfer:
    if dials:
        return Transfer(*await endpoint.open_connection(peer, SERVICE))
    accepted: asyncio.Queue[Transfer] = asyncio.Queue()
    await endpoint.start_server(lambda *end: accepted.put(Transfer(*end)), SERVICE, allow=[peer])
    return await accepted.get()


async def _obey(
    commands: asyncio.StreamReader, endpoint: Endpoint, transfer: Transfer, barrier: socket.socket
) -> NoReturn:
    while True:
        match json.loads(await commands.readuntil()):
            case {"allow": limit}:
                transfer.allow(limit)
            case {"move": to, "together": together}:
                await endpoint.migrate(to)
                if together:
                    # Block the whole loop until both have moved. Otherwise the quicker would reach
                    # the slower at its old address, without the nameserver.
                    barrier.send(b".")
                    barrier.recv(1)
                if resume := await anext(resumes(transfer.stream), None):
                    _report("resumed", address=endpoint.addresses[0], resume=asdict(resume))


async def _report_progress(transfer: Transfer) -> NoReturn:
    while True:
        _report("progress", received=transfer.received)
        await asyncio.sleep(REPORT_INTERVAL)


def _report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)
