"""One end of a measurement: `python -m benchmarks.worker CONTENDER HOST`.

Each line on stdin is a JSON list of a method of `Worker` and its arguments, and is answered with a
line of JSON. The first byte of a stream tells the server what to do with it.
"""

import asyncio
import contextlib
import gc
import json
import os
import random
import resource
import socket
import statistics
import sys
import time

import psutil
import uvloop

from benchmarks.contenders import CONTENDERS, READER_LIMIT, Pipe

SINK, ECHO, SOURCE, ASSETS = b"s", b"e", b"d", b"a"
ASSET_SIZE, BROWSER_CONNECTIONS = 20_000, 6
END = b"\xff"  # which no payload holds, as TLS has no half-close
OPENING_AT_ONCE = 32


async def handle(reader, writer):
    with contextlib.suppress(ConnectionError):
        mode, count = await reader.read(1), 0
        while mode == SOURCE:
            writer.write(os.urandom(1 << 14))
            await writer.drain()
        while data := await reader.read(READER_LIMIT):
            count += len(data)
            if mode == ECHO:
                writer.write(data)
            elif mode == ASSETS:
                writer.write(os.urandom(ASSET_SIZE))
            elif data.endswith(END):
                writer.write(b"%d\n" % (count - 1))
                count = 0
            del data
    writer.close()


def template(size):
    """Each `bytes()` of this is a fresh payload."""
    return bytearray(os.urandom(size).replace(END, b"\0"))


async def confirm(reader, writer, sent):
    writer.write(END)
    if int(await reader.readline()) != sent:
        raise ValueError("the server counted other bytes than were sent")


class Worker:
    def __init__(self, contender):
        self._contender = contender
        self._held = []
        self._stall = None

    async def serve(self):
        return await self._contender.serve(handle)

    async def relay_to(self, address):
        """Copy bytes between each client and `address`, and give where to connect."""

        async def accept():
            while True:
                sock, _ = await loop.sock_accept(listener)
                _, far = await loop.create_connection(Pipe, *address)
                far.other = Pipe(far)
                await loop.connect_accepted_socket(lambda near=far.other: near, sock)

        loop, listener = asyncio.get_running_loop(), socket.create_server((address[0], 0))
        listener.setblocking(False)
        self._held.append(asyncio.create_task(accept()))
        return listener.getsockname()

    async def bulk(self, address, size, seconds, move_every=None, most=None):
        """Bytes a second, with `drain()` after each write. `most` bounds one that never waits."""
        reader, writer = await self._open(address, SINK)
        await confirm(reader, writer, 0)
        source, sent, clock = template(size), 0, time.perf_counter
        started = moved = clock()
        while (now := clock()) < started + seconds and sent < (most or sent + 1):
            if move_every and now >= moved + move_every:
                moved = now
                await self._contender.endpoint.migrate()
            for _ in range(burst := max((1 << 16) // size, 1)):
                writer.write(bytes(source))
                await writer.drain()
            sent += burst * size
        await confirm(reader, writer, sent)
        elapsed = clock() - started
        writer.close()
        return sent / elapsed

    async def one_write(self, address, size):
        """The seconds that it takes, and the most memory that it adds."""
        reader, writer = await self._open(address, SINK)
        await confirm(reader, writer, 0)
        before, started = _peak_memory(), time.perf_counter()
        writer.write(b"x" * size)
        await confirm(reader, writer, size)
        return time.perf_counter() - started, _peak_memory() - before

    async def bulk_together(self, address, streams, size, seconds):
        """Bytes a second in all."""

        async def send(reader, writer):
            sent = 0
            while time.perf_counter() < started + seconds:
                writer.write(bytes(source))
                await writer.drain()
                sent += size
            await confirm(reader, writer, sent)
            writer.close()
            return sent

        ends = await asyncio.gather(*(self._open(address, SINK) for _ in range(streams)))
        source, started = template(size), time.perf_counter()
        sent = sum(await asyncio.gather(*(send(*each) for each in ends)))
        return sent / (time.perf_counter() - started)

    async def round_trip(self, address, seconds, size=64):
        """The median, in seconds."""
        reader, writer = await self._open(address, ECHO)
        source, times, clock = template(size), [], time.perf_counter
        deadline = clock() + seconds
        while (started := clock()) < deadline:
            writer.write(bytes(source))
            await reader.readexactly(size)
            times.append(clock() - started)
        writer.close()
        return statistics.median(times)

    async def openings(self, address, seconds):
        """Streams a second, one at a time: open, exchange a message, close."""
        (await self._open(address, SINK))[1].close()  # the first pays for setting up
        count, started = 0, time.perf_counter()
        while time.perf_counter() < started + seconds:
            reader, writer = await self._open(address, SINK)
            await confirm(reader, writer, 0)
            writer.close()
            await writer.wait_closed()
            count += 1
        return count / (time.perf_counter() - started)

    async def first_echo(self, address):
        """The seconds from opening one more stream to its first echo."""
        started = time.perf_counter()
        reader, writer = await self._contender.connect(address)
        writer.write(ECHO + b"!")
        await reader.readexactly(1)
        writer.close()
        return time.perf_counter() - started

    async def page(self, address, assets, keep_alive):
        """The seconds that a browser would take."""

        async def lane():
            ends = None
            for _ in wanted:
                mode, ends = b"" if ends else ASSETS, ends or await self._contender.connect(address)
                ends[1].write(mode + b"?")
                await ends[0].readexactly(ASSET_SIZE)
                if not keep_alive:
                    ends = ends[1].close()

        wanted, started = iter(range(assets)), time.perf_counter()
        await asyncio.gather(*(lane() for _ in range(BROWSER_CONNECTIONS)))
        return time.perf_counter() - started

    async def download(self, address, seconds, streams=1, stalled=0, typing=False):
        """Bytes a second in all and, if `typing`, the 90th percentile of a keystroke's echo."""

        async def read(reader):
            nonlocal received
            while data := await reader.read(READER_LIMIT):
                received += len(data)

        received, times, clock = 0, [], time.perf_counter
        ends = [await self._open(address, SOURCE) for _ in range(streams + stalled)]
        keys = await self._open(address, ECHO)
        readers = [asyncio.create_task(read(reader)) for reader, _ in ends[:streams]]
        await asyncio.sleep(3 if typing else 0)
        begin, received = clock(), 0
        while (started := clock()) < begin + seconds:
            if typing:
                keys[1].write(b"k")
                await keys[0].readexactly(1)
                times.append(clock() - started)
            await asyncio.sleep(random.uniform(0, 0.1))
        rate = received / (clock() - begin)
        for task in readers:
            task.cancel()
        for _, writer in [*ends, keys]:
            writer.transport.abort()
        return rate, statistics.quantiles(times, n=10, method="inclusive")[-1] if typing else None

    async def first_download(self, address, sizes):
        """The seconds from a request on a new connection until each of so many bytes has come."""
        reader, writer = await self._open(address, ECHO)
        writer.write(b"!")
        await reader.readexactly(1)
        started, received, times = time.perf_counter(), 0, []
        reader, download = await self._open(address, SOURCE)
        for size in sizes:
            while received < size:
                received += len(await reader.read(READER_LIMIT))
            times.append(time.perf_counter() - started)
        download.transport.abort()
        return times

    async def hold(self, address, count, at_once=OPENING_AT_ONCE):
        """Open streams and keep them. Give the seconds that it took."""

        async def open_one(_):
            self._held.append(ends := await self._open(address, SINK))
            await confirm(*ends, 0)

        return await _for_each(range(count), open_one, at_once)

    async def burst(self, size):
        async def send(ends):
            ends[1].write(bytes(source))
            await confirm(*ends, size)

        source = template(size)
        return await _for_each(self._held, send)

    async def move(self, busy=None):
        """The seconds until every held stream, or the first `busy`, has carried a message again."""
        started = time.perf_counter()
        await self._contender.endpoint.migrate()
        await asyncio.gather(*(confirm(*ends, 0) for ends in self._held[:busy]))
        return time.perf_counter() - started

    async def migrate(self):
        await self._contender.endpoint.migrate()
        await confirm(*self._held[0], 0)

    async def longest_stall(self):
        """Of the loop, in seconds, since the last call."""

        def tick(before):
            now = time.perf_counter()
            self._stall = max(self._stall, now - before)
            asyncio.get_running_loop().call_later(0.001, tick, now)

        if self._stall is None:
            self._stall = 0
            tick(time.perf_counter())
        stall, self._stall = self._stall, 0
        return stall

    async def memory(self):
        gc.collect()
        return psutil.Process().memory_info().rss

    async def cpu(self):
        return time.process_time()

    async def _open(self, address, mode):
        reader, writer = await self._contender.connect(address)
        writer.write(mode)
        return reader, writer


async def _for_each(items, work, at_once=OPENING_AT_ONCE):
    async def lane():
        for item in items:
            await work(item)

    items, started = iter(items), time.perf_counter()
    await asyncio.gather(*(lane() for _ in range(at_once)))
    return time.perf_counter() - started


def _peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


async def main(contender, host):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    commands = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(commands)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    worker = Worker(CONTENDERS[contender](contextlib.AsyncExitStack(), host))
    async for line in commands:
        method, *arguments = json.loads(line)
        print(json.dumps(await getattr(worker, method)(*arguments)), flush=True)
    os._exit(0)  # closing 10,000 streams in good order would only take time


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
