"""Real endpoints and a real nameserver on a network in memory, and a clock that skips waits."""

import asyncio
import contextlib
import copy
import selectors
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream.access import ANYONE
from mobistream.endpoint import Endpoint
from mobistream.identity import Identity
from mobistream.ids import KEY_SIZE
from mobistream.reader import Handler
from mobistream.settings import Settings
from mobistream.stream import Stream
from mobistream.testing.network import Machine, Network
from nameserver.daemon import Nameserver

T = TypeVar("T")


@dataclass(frozen=True)
class End:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    stream: Stream
    endpoint: Endpoint
    machine: Machine


@dataclass(frozen=True)
class Pair:
    """The two ends of one stream."""

    client: End
    server: End

    def outage(self) -> contextlib.AbstractContextManager[None]:
        """Inside `with`, no packet passes between them."""
        return self.client.machine.outage()

    def move(self) -> None:
        """Give both a new address at once."""
        for end in self.client, self.server:
            end.machine.move()

    def lose(self) -> None:
        """Abort the stream from the server's side. Both ends get `StreamLost`."""
        self.server.stream.abort()


class World:
    """Owns a network, its nameserver and its endpoints. Leaving `async with` aborts them all."""

    def __init__(self, *, round_trip: float = 0.002, rate: float | None = None, seed: int = 0):
        self.network = Network(round_trip=round_trip, rate=rate, seed=seed)
        self._random = self.network.random
        self.nameserver_machine = self.network.machine()
        self.nameserver: Nameserver
        self._nameserver_identity = self.identity()
        self._serving = contextlib.AsyncExitStack()
        self._machines: dict[Endpoint, Machine] = {}

    async def __aenter__(self) -> Self:
        await self.start_nameserver()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.gather(*map(self.stop, list(self._machines)))
        await self.stop_nameserver()

    def identity(self) -> Identity:
        """A new identity. It follows from the seed, so its key is no secret."""
        return Identity(Ed25519PrivateKey.from_private_bytes(self._random.randbytes(KEY_SIZE)))

    async def endpoint(
        self, machine: Machine | None = None, identity: Identity | None = None, **options: Any
    ) -> Endpoint:
        """Start an `Endpoint` with `options`, by default on a machine of its own."""
        machine = machine or self.network.machine()
        if "home" not in options:
            identity = identity or self.identity()
            options.setdefault("nameserver", self.nameserver.contact)
        endpoint = Endpoint(identity, host=machine, **options)
        self._machines[await endpoint.__aenter__()] = machine
        return endpoint

    def machine_of(self, endpoint: Endpoint) -> Machine:
        return self._machines[endpoint]

    async def stop(self, endpoint: Endpoint) -> None:
        """End an endpoint as an exception in its program would."""
        del self._machines[endpoint]
        await endpoint.__aexit__(RuntimeError, RuntimeError(), None)

    async def connect(
        self,
        client: Endpoint,
        server: Endpoint,
        peer: str | None = None,
        *,
        handler: Handler | None = None,
    ) -> Pair:
        """Open a stream between two endpoints. `peer` is how the client names the server.

        A `handler` serves the server's end, as it would under `start_server`.
        """
        accepted: asyncio.Queue[End] = asyncio.Queue()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> object:
            # A handler's stream closes when it drops its writer, so we must not hold that one.
            accepted.put_nowait(self._end(server, reader, copy.copy(writer) if handler else writer))
            return handler and handler(reader, writer)

        service = f"pair-{self._random.getrandbits(32):x}"
        await server.start_server(accept, service, allow=[client.id])
        near = await client.open_connection(peer or server.id, service)
        return Pair(self._end(client, *near), await accepted.get())

    async def start_nameserver(self, **options: Any) -> None:
        """Start it afresh, with `options` for `Nameserver`. It keeps its id."""
        await self.stop_nameserver()
        options = {"allow": ANYONE, "relay": True, "host": self.nameserver_machine, **options}
        self.nameserver = Nameserver(self._nameserver_identity, **options)
        await self._serving.enter_async_context(self.nameserver)

    async def stop_nameserver(self) -> None:
        await self._serving.aclose()

    def _end(
        self, endpoint: Endpoint, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> End:
        stream = writer.get_extra_info("stream")
        return End(reader, writer, stream, endpoint, self.machine_of(endpoint))


@contextlib.asynccontextmanager
async def pair(
    handler: Handler | None = None, *, settings: Settings | None = None, **network: Any
) -> AsyncIterator[Pair]:
    """One connected stream in a `World(**network)` of its own, with `handler` as its server."""
    async with World(**network) as world:
        client = await world.endpoint(settings=settings)
        server = await world.endpoint(settings=settings)
        yield await world.connect(client, server, handler=handler)


class _VirtualSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("deadlock: every task is waiting, and no timer is set")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer. It never looks at real sockets or waits for threads."""

    def __init__(self) -> None:
        self._virtual_selector = _VirtualSelector()
        super().__init__(self._virtual_selector)

    def time(self) -> float:
        return self._virtual_selector.now


def run(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, on a virtual clock."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)
