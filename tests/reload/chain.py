"""The ends of a connection through the commands, which the test holds."""

import asyncio
import contextlib

from mobistream.config import Home
from tests.cli.processes import DEADLINE, contact_of, stranger
from tests.loopback import End


class Target:
    """A local server, on loopback or at `path`, that hands over its connections."""

    def __init__(self, path=None):
        self.place, self._accepted, self._ends = path, asyncio.Queue(), []

    async def __aenter__(self):
        def accept(*end):
            self._accepted.put_nowait(End(*end))

        if self.place:
            self._server = await asyncio.start_unix_server(accept, self.place)
        else:
            self._server = await asyncio.start_server(accept, "127.0.0.1", 0)
            self.place = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for end in self._ends:
            end.writer.transport.abort()

    async def pair(self, opening):
        """Both ends of the connection that `opening` makes."""
        near = End(*await opening)
        far = await asyncio.wait_for(self._accepted.get(), DEADLINE)
        self._ends += near, far
        return near, far


async def crosses(source, sink, data=b"ping"):
    source.writer.write(data)
    return await asyncio.wait_for(sink.reader.readexactly(len(data)), DEADLINE) == data


async def works(near, far):
    return await crosses(near, far) and await crosses(far, near)


@contextlib.asynccontextmanager
async def served(installed, *arguments, **options):
    """`serve`, the ends of a stream through it, and a function that opens another."""
    async with stranger() as client, Target() as target:
        Home().add_service("test", str(target.place))
        with installed.start("serve", "--allow", client.id, *arguments, **options) as serve:
            contact = await contact_of(serve)

            def open():
                return target.pair(client.open_connection(contact, "test"))

            yield serve, await open(), open


@contextlib.asynccontextmanager
async def forwarded(installed, target, *arguments, local=0, where=None):
    """`serve`, `forward`, and a function that connects through both to `target`."""
    id = Home().identity().id
    with installed.start("serve", "--allow", id, f"test={target.place}", *arguments) as serve:
        contact = await contact_of(serve)
        peer = f"{id}@{where}" if where else contact
        with installed.start("forward", peer, f"{local}=test") as forward:
            host, _, port = (await forward.logged("forwarding"))["local"].partition(":")

            def open():
                if port:
                    return target.pair(asyncio.open_connection(host, port))
                return target.pair(asyncio.open_unix_connection(host))

            yield serve, forward, open
