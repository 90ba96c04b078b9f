"""One peer's worst against a server with default settings, in a process under a cap on memory.

`python -m tests.limits.crowd STREAMS` prints what that made the server hold.
"""

import asyncio
import contextlib
import resource
import sys
import types

import psutil
import uvloop

from mobistream.links.host import Host
from mobistream.protocol import frames as f
from mobistream.streams.quota import MAX_ROOMY_PER_PEER
from tests import loopback
from tests.limits.rogue import KIB, MIB, Rogue, echo_time, serve

BASE, ROOMY_STREAM, SMALL_STREAM = 100 * MIB, 512 * KIB, 128 * KIB
CPU_SECONDS = 600


class Glutton:
    """Sends all that it has credit for, and says when the server has taken it."""

    def __init__(self, link, credit):
        self.sent, self.settled = 0, asyncio.Event()
        self.on_frames(link, [f.Credit(credit)])
        link.attach(self)

    def on_frames(self, link, frames):
        limit = max([self.sent, *(each.limit for each in frames if type(each) is f.Credit)])
        if limit > self.sent:
            for at in range(self.sent, limit, 16 * KIB):
                link.send([bytes(min(limit - at, 16 * KIB))])
            link.send([f.Ping()])
            self.sent = limit
        elif f.Pong() in frames:
            self.settled.set()

    def on_room(self, link):
        pass

    def on_broken(self, link, error):
        self.settled.set()


async def run_server(cap):
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    async with loopback.endpoint() as server:
        await serve(server)
        print(server.id, server.addresses[0], flush=True)
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def capped_server(cap):
    command = sys.executable, "-m", __spec__.name, "serve", str(cap)
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        id, address = (await child.stdout.readline()).decode().split()
        yield types.SimpleNamespace(id=id, addresses=[address], process=psutil.Process(child.pid))
    finally:
        child.kill()
        await child.wait()


def allowance(streams):
    roomy = min(streams, MAX_ROOMY_PER_PEER)
    return BASE + roomy * ROOMY_STREAM + (streams - roomy) * SMALL_STREAM


async def crowd(streams, cap):
    """Fill that many streams that nobody reads. Gives the server's resident size."""

    async def fill(share):
        for _ in share:
            link, credit = await rogue.open("ignore")
            links.append(link)
            await Glutton(link, credit).settled.wait()

    links = []
    async with capped_server(cap) as server:
        rogue = Rogue(Host(), server)
        try:
            await asyncio.gather(*(fill(range(first, streams, 16)) for first in range(16)))
            async with loopback.endpoint() as other:
                await echo_time(other, server)
            assert not any(link.error for link in links)
            return server.process.memory_info().rss
        finally:
            for link in links:
                link.drop()


def allow_descriptors():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


if __name__ == "__main__":
    allow_descriptors()
    match sys.argv[1:]:
        case ["serve", cap]:
            uvloop.run(run_server(int(cap)))
        case [streams]:
            held = uvloop.run(crowd(int(streams), allowance(int(streams))))
            print(f"{held / MIB:.0f} MiB resident")
