"""The pause and the memory that a reload of `serve` takes: `python -m benchmarks.reload`.

Every stream leads to an echo server on loopback. The pause runs from the last echo before the link
goes down until every stream has carried one again. An echo is one byte, or 1,000 when busy.

For memory, every stream is stalled with its buffers full. The peak is the highest sum of the
resident sizes of `serve` and its children, which counts the pages that they share twice.
"""

import argparse
import asyncio
import compileall
import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path

import psutil

import mobistream
from benchmarks.common import print_heading, print_load, print_row
from mobistream import ANYONE, Identity
from mobistream.config import Home
from mobistream.process import run
from nameserver.daemon import Nameserver
from tests.cli.processes import Command, contact_of, echo_server
from tests.loopback import OnlyTo, endpoint

BUSY_BYTES = 1000  # that each busy stream has under way at all times
PROBE_INTERVAL = 0.005
WARM_UP = 100_000_000  # bytes, over all the streams
STALLED_AFTER = 3.0
SETTLE_TIME = 0.5  # both ends dial after a reload, and the second link must not pass for the next


def cpu_time(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


async def bare_start():
    """The time until a new `serve` is serving, and the processor time that it took."""
    began = time.monotonic()
    with Command("serve", "--json-logs", "echo=1") as serve:
        await serve.logged("serving")
        return time.monotonic() - began, cpu_time(serve)


async def echo(reader, writer, size=1):
    writer.write(bytes(size))
    await reader.readexactly(size)


async def keep_busy(stream, done):
    while not done.is_set():
        await echo(*stream, BUSY_BYTES)


async def pause(serve, streams, *, busy):
    """The pause, and the processor time that `serve` took meanwhile."""
    probe, *others = streams
    stream, done = probe[1].get_extra_info("stream"), asyncio.Event()
    await asyncio.sleep(SETTLE_TIME)
    resumes = stream.stats.resumes
    load = asyncio.gather(*(keep_busy(each, done) for each in others if busy))
    with Command("reload", "--pid", serve.pid) as reload:
        while stream.stats.resumes == resumes:
            assert not reload.poll(), reload.said
            began, used = time.monotonic(), cpu_time(serve)
            await asyncio.sleep(PROBE_INTERVAL)
            await echo(*probe, BUSY_BYTES if busy else 1)
        done.set()
        await (load if busy else asyncio.gather(*(echo(*each) for each in others)))
        result = time.monotonic() - began, cpu_time(serve) - used
        assert await reload.status() == 0, reload.said
    return result


@contextlib.asynccontextmanager
async def connected(count, path):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        arguments, options = [f"echo={await enter(echo_server())}"], {"listen": None}
        if path == "relay":
            daemon = Nameserver(Identity.generate(), listen="127.0.0.1:0", allow=ANYONE, relay=True)
            nameserver = (await enter(daemon)).contact
            arguments += "--nameserver", nameserver
            options |= {"nameserver": nameserver, "host": OnlyTo(nameserver)}
        peer = await enter(endpoint(**options))
        arguments += "--allow", peer.id
        serve = stack.enter_context(Command("serve", "--json-logs", *arguments))
        contact, streams = await contact_of(serve), []
        if path == "relay":
            await serve.logged("nameserver reached")
            contact = Home().identity().id
        for _ in range(count):
            streams.append(await peer.open_connection(contact, "echo"))
            stack.callback(streams[-1][1].transport.abort)
        await asyncio.gather(*(echo(*each) for each in streams))
        assert streams[0][1].get_extra_info("stream").stats.path == path
        yield serve, streams


def resident(process):
    total = 0
    for each in process, *process.children():
        with contextlib.suppress(psutil.Error):
            total += each.memory_info().rss
    return total


async def stall(reader, writer, warm_up):
    """First a quick transfer, so that the windows grow. Then nothing more is read."""
    for _ in range(warm_up):
        await echo(reader, writer, 1 << 16)
    with contextlib.suppress(TimeoutError):
        while True:
            writer.write(bytes(1 << 16))
            await asyncio.wait_for(writer.drain(), STALLED_AFTER)


async def peak_memory(serve, streams):
    """The resident size before a reload, and the peak during it."""
    await asyncio.gather(*(stall(*each, WARM_UP // len(streams) >> 16) for each in streams))
    process = psutil.Process(serve.pid)
    before = peak = resident(process)
    with Command("reload", "--pid", serve.pid) as reload:
        while reload.poll() is None:
            peak = max(peak, resident(process))
            await asyncio.sleep(0.001)
        assert await reload.status() == 0, reload.said
    return before, peak


def cells(results):
    times, used = zip(*results, strict=True)
    figures = statistics.median(times), max(times), statistics.median(used)
    return [f"{each * 1000:,.0f}" for each in figures]


async def measure(counts, paths, rounds):
    print_heading("Streams", "Path", "Load", "Median, ms", "Longest, ms", "Processor time, ms")
    print_row("A bare start", "", "", *cells([await bare_start() for _ in range(rounds)]))
    for count in counts:
        for path in paths:
            async with connected(count, path) as (serve, streams):
                for busy in False, True:
                    results = [await pause(serve, streams, busy=busy) for _ in range(rounds)]
                    print_row(f"{count:,}", path, "Busy" if busy else "Idle", *cells(results))
    print_heading("Stalled streams", "Before, MB", "Peak, MB", "Ratio")
    for count in counts:
        async with connected(count, "direct") as (serve, streams):
            before, peak = await peak_memory(serve, streams)
        print_row(f"{count:,}", before // 10**6, peak // 10**6, f"{peak / before:.2f}")
    print_load()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--paths", nargs="+", choices=(paths := ["direct", "relay"]), default=paths)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    compileall.compile_dir(Path(mobistream.__file__).parent, quiet=1)  # as pip does
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOBISTREAM_HOME"] = f"{folder}/home"
        os.environ["MOBISTREAM_RUNTIME_DIR"] = f"{folder}/run"
        os.environ["MOBISTREAM_LISTEN"] = "127.0.0.1:0"
        os.environ.pop("MOBISTREAM_NAMESERVER", None)
        tempfile.tempdir = folder
        run(measure(arguments.streams, arguments.paths, arguments.rounds))


if __name__ == "__main__":
    main()
