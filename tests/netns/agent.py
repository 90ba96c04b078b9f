"""One end of a stream, in a process of its own. It never calls `migrate()`.

Each end sends a seeded sequence, and compares what it receives with the other's. Every line of JSON
on stdin is an order, and is answered on stdout with the status.
"""

import asyncio
import dataclasses
import json
import logging
import random
import sys

import uvloop

from mobistream import Endpoint, Settings

SERVICE = "lab"
BLOCK = 1024
FLOW_INTERVAL = 0.01


class Agent:
    def __init__(self, role):
        self.stream = None
        self.verified = 0
        self.finished = False
        self._ours = random.Random(role)
        self._theirs = random.Random("server" if role == "client" else "client")
        self._rate = 0
        self._ending = False
        self._owed = 0  # blocks
        self._ordered = asyncio.Event()

    def obey(self, *, send=0, flow=None, finish=False):
        self._owed += send // BLOCK
        self._rate = self._rate if flow is None else flow
        self._ending |= finish
        self._ordered.set()

    def status(self):
        stream = self.stream
        known = dataclasses.asdict(stream.stats) | {"state": stream.state} if stream else {}
        return {"state": "opening", "verified": self.verified, "finished": self.finished} | known

    async def converse(self, reader, writer):
        self.stream = writer.get_extra_info("stream")
        await asyncio.gather(self._send(writer), self._check(reader))
        writer.close()
        await writer.wait_closed()
        self.finished = True

    async def _send(self, writer):
        while self._owed or not self._ending:
            if self._owed:
                blocks, self._owed = self._owed, 0
                writer.write(self._ours.randbytes(blocks * BLOCK))
                await writer.drain()
            elif self._rate:
                await asyncio.sleep(FLOW_INTERVAL)
                self._owed += max(1, round(self._rate * FLOW_INTERVAL / BLOCK))
            else:
                self._ordered.clear()
                await self._ordered.wait()
        writer.write_eof()

    async def _check(self, reader):
        expected = b""
        while data := await reader.read(64 * BLOCK):
            while len(expected) < len(data):
                expected += self._theirs.randbytes(BLOCK)
            if not expected.startswith(data):
                raise ValueError(f"wrong bytes came after the first {self.verified}")
            expected = expected[len(data) :]
            self.verified += len(data)


async def take_orders(agent):
    orders = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(orders)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async for line in orders:
        agent.obey(**json.loads(line))
        print(json.dumps(agent.status()), flush=True)


async def connect(endpoint, role, peer):
    if role == "client":
        return await endpoint.open_connection(peer, SERVICE)
    accepted = asyncio.Queue()
    await endpoint.start_server(lambda *pair: accepted.put(pair), SERVICE, allow=[peer])
    return await accepted.get()


async def main(role, peer, settings, verbose):
    level = logging.DEBUG if verbose else logging.ERROR
    logging.basicConfig(level=level, format=f"%(asctime)s {role}: %(message)s")
    agent = Agent(role)
    async with (
        Endpoint(settings=Settings(**settings)) as endpoint,
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(take_orders(agent))
        await agent.converse(*await connect(endpoint, role, peer))


if __name__ == "__main__":
    uvloop.run(main(**json.loads(sys.argv[1])))
