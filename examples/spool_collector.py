"""Store each reading once, in FOLDER/ID: python spool_collector.py FOLDER PEER...

The number of whole lines in a peer's file is the sequence number of its last reading. So a reading
and the note that we have it are one write, and no crash can part them.
"""

import asyncio
import functools
import os
import sys
from pathlib import Path

import mobistream


class Store:
    def __init__(self, path):
        self.file = open(path, "a+b")  # noqa: SIM115
        self.file.seek(0)
        lengths = [len(line) for line in self.file if line.endswith(b"\n")]
        self.file.truncate(sum(lengths))  # a crash may have left half a line
        self.count = len(lengths)
        os.fsync(self.file.fileno())  # or whole ones that are not yet on the disk
        os.fsync(folder := os.open(path.parent, os.O_RDONLY))
        os.close(folder)

    def add(self, number, reading):
        if number > self.count + 1:
            raise ValueError(f"reading {number} came after {self.count}")
        if number > self.count:  # else an earlier stream has brought it meanwhile
            self.file.write(reading)
            self.file.flush()
            os.fsync(self.file.fileno())
            self.count = number


async def main(folder, *peers):
    store_of = functools.cache(lambda id: Store(Path(folder, id)))

    async def collect(reader, writer):
        store = store_of(writer.get_extra_info("stream").peer_id)
        try:
            while True:
                writer.write(b"%d\n" % store.count)  # the acknowledgement, after the sync
                await writer.drain()
                number, reading = (await reader.readuntil()).split(b" ", 1)
                store.add(int(number), reading)
        except (mobistream.StreamLost, EOFError):
            writer.transport.abort()  # the uploader will be back

    async with mobistream.Endpoint() as endpoint:
        server = await endpoint.start_server(collect, "readings", allow=peers)
        print(f"serving as {endpoint.id} on port {endpoint.port}", flush=True)
        await server.serve_forever()


asyncio.run(main(*sys.argv[1:]))
