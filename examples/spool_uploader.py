"""Upload each line of a file, even if either end is killed: python spool_uploader.py PEER SPOOL

Whatever takes the readings appends them to SPOOL, and syncs it. A line's number is its sequence
number. The collector's acknowledgements say where to go on, so we have no state of our own to lose.
"""

import asyncio
import sys

import mobistream


async def send(spool, writer, stored):
    number = 0
    while True:
        line = spool.readline()
        if not line.endswith(b"\n"):  # the end for now, or a reading that is half written
            spool.seek(-len(line), 1)
            await asyncio.sleep(0.1)
        elif (number := number + 1) > stored:
            writer.write(b"%d %s" % (number, line))
            await writer.drain()


async def report(reader):
    while True:
        # Only this says that a reading is safe. `flush()` would not.
        print("stored", int(await reader.readuntil()), flush=True)


async def upload(endpoint, peer, path):
    reader, writer = await endpoint.open_connection(peer, "readings")
    try:
        stored = int(await reader.readuntil())
        print("stored", stored, flush=True)
        with open(path, "rb") as spool:
            async with asyncio.TaskGroup() as group:
                group.create_task(send(spool, writer, stored))
                group.create_task(report(reader))
    finally:
        writer.transport.abort()


async def main(peer, path):
    async with mobistream.Endpoint() as endpoint:
        while True:
            try:
                await upload(endpoint, peer, path)
            except* (mobistream.StreamLost, mobistream.PeerUnreachable, EOFError) as errors:
                print("trying again:", errors.exceptions[0], flush=True)
                await asyncio.sleep(0.5)


asyncio.run(main(*sys.argv[1:]))
