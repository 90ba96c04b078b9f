"""A library server with default settings, in a process of its own under resource limits."""

import asyncio
import contextlib
import importlib
import json
import resource
import sys
import types

import psutil

from tests import loopback
from tests.limits.rogue import serve


@contextlib.asynccontextmanager
async def limited_server(*, loop, **limits):
    """`loop` is asyncio or uvloop, and `limits` are named as in `resource`."""
    command = sys.executable, "-m", __spec__.name, loop.__name__, json.dumps(limits)
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        id, address = (await child.stdout.readline()).decode().split()
        yield types.SimpleNamespace(id=id, addresses=[address], process=psutil.Process(child.pid))
    finally:
        child.kill()
        await child.wait()


async def main():
    async with loopback.endpoint() as server:
        await serve(server)
        print(server.id, server.addresses[0], flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    for name, limit in json.loads(sys.argv[2]).items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    importlib.import_module(sys.argv[1]).run(main())
