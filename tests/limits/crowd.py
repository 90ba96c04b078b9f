"""One peer's worst against a server with default settings, in a process under a cap on memory.

`python -m tests.limits.crowd STREAMS` prints what that made the server hold.
"""

import sys

import uvloop

from mobistream.protocol.mux_frames import Accept
from mobistream.system.host import Host
from tests import loopback
from tests.internals import MAX_ROOMY_PER_PEER
from tests.limits.limited import limited_server
from tests.limits.rogue import KIB, MIB, Rogue, echo_time

BASE, ROOMY_STREAM, SMALL_STREAM = 100 * MIB, 512 * KIB, 128 * KIB
CPU_SECONDS = 600
BATCH = 100


def allowance(streams):
    roomy = min(streams, MAX_ROOMY_PER_PEER)
    return BASE + roomy * ROOMY_STREAM + (streams - roomy) * SMALL_STREAM


async def fill(session, count):
    """Open that many streams, and send all that they get credit for."""
    numbers = [session.request("ignore") for _ in range(count)]
    await session.answer(numbers[-1])
    while any(session.credit[number] for number in numbers):
        for number in filter(session.credit.get, numbers):
            session.say(number, bytes(session.credit[number]))
        await session.sync()  # its answer follows the credit that the data earns
        await session.sync()


async def crowd(streams, cap):
    """Fill that many streams that nobody reads. Gives the server's resident size."""
    async with limited_server(RLIMIT_DATA=cap, RLIMIT_CPU=CPU_SECONDS, loop=uvloop) as server:
        session = await Rogue(Host(), server).start()
        try:
            for first in range(0, streams, BATCH):
                await fill(session, min(BATCH, streams - first))
            async with loopback.endpoint() as other:
                await echo_time(other, server)
            assert sum(type(each) is Accept for each in session.answers.values()) == streams
            assert not session.link.error
            return server.process.memory_info().rss
        finally:
            session.link.drop()


if __name__ == "__main__":
    streams = int(sys.argv[1])
    print(f"{uvloop.run(crowd(streams, allowance(streams))) / MIB:.0f} MiB resident")
