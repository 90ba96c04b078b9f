"""Count the Python calls of a round trip, and of one more stream on a live session.

Both ends run in this process, over loopback, so the counts are of the two together. Unlike times,
they hardly depend on the machine: only the share of the timers' work does.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import uvloop

import mobistream
from mobistream import ANYONE, Endpoint, Identity

PACKAGE = str(Path(mobistream.__file__).parent)
REPEATS = 500


async def echo(reader, writer):
    while data := await reader.read(100):
        writer.write(data)
        await writer.drain()
    writer.close()


async def round_trip(reader, writer):
    writer.write(b"x")
    await writer.drain()
    await reader.read(100)


async def count(work):
    """The calls of each function for one `work()`, on average."""
    calls = Counter()

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_filename != __file__:
            calls[frame.f_code.co_filename, frame.f_code.co_qualname] += 1 / REPEATS

    await work()
    sys.setprofile(profile)
    for _ in range(REPEATS):
        await work()
    sys.setprofile(None)
    return calls


def show(name, calls, *, each):
    ours = {key: count for key, count in calls.items() if key[0].startswith(PACKAGE)}
    files = {file for (file, _), count in ours.items() if count > 0.5}
    total, own = sum(calls.values()), sum(ours.values())
    print(f"{name}: {total:.0f} calls, {own:.0f} of them in {len(files)} files of mobistream")
    for (file, function), count in sorted(calls.items()) if each else ():
        if count > 0.5:
            print(f"  {count:5.1f}  {Path(file).name}  {function}")


async def main(each):
    async with (
        Endpoint(Identity.generate(), listen="127.0.0.1:0") as server,
        Endpoint(Identity.generate(), listen=None) as client,
    ):
        await server.start_server(echo, "echo", allow=ANYONE)
        peer = f"{server.id}@127.0.0.1:{server.port}"
        first = await client.open_connection(peer, "echo")

        async def stream():
            reader, writer = await client.open_connection(peer, "echo")
            await round_trip(reader, writer)
            writer.close()
            await writer.wait_closed()

        show("A round trip", await count(lambda: round_trip(*first)), each=each)
        show("A stream that opens, echoes and closes", await count(stream), each=each)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="list every function")
    uvloop.run(main(parser.parse_args().each))
