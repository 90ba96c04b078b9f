"""One end of a two-way file transfer. The loopback demo and the compose demo both use it."""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mobistream.stream import State, Stream

T = TypeVar("T")

CHUNK = 1 << 18
GENERATED_SIZE = 48_000_000


@dataclass(frozen=True, slots=True)
class Sums:
    """The SHA-256 of what one end sent, and of what it received."""

    sent: str
    received: str

    def agree_with(self, other: "Sums") -> bool:
        return (self.sent, self.received) == (other.received, other.sent)


@dataclass(frozen=True, slots=True)
class Resume:
    checkpoint: int  # the id of the one that both ends rolled back to
    delivered: int  # how many of our bytes the peer held
    stall: float  # in seconds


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


async def resumes(stream: Stream) -> AsyncIterator[Resume]:
    """Each resume from now on, until the stream ends."""
    down_since = None
    async for state in stream.changes():
        if state is State.RESUMING:
            down_since = time.monotonic()
        elif state is State.CONNECTED and down_since is not None:
            stats, stall = stream.stats, time.monotonic() - down_since
            yield Resume(stats.checkpoint, stats.sent - stats.unacked, stall)


def generate(path: Path) -> Path:
    """Make a file of random bytes, so that any misplaced piece changes the sum."""
    with path.open("wb") as file:
        for start in range(0, GENERATED_SIZE, CHUNK):
            file.write(os.urandom(min(CHUNK, GENERATED_SIZE - start)))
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
