"""A `serve` and a `forward` in this process. Their network is in memory, and their sockets real."""

import asyncio
import contextlib
import os
import socket
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from mobistream import Identity, Settings
from mobistream.reload.endpoint import ReloadableEndpoint
from mobistream.testing import Network
from tests import internals
from tests.reload.states import handed_over

SETTINGS = Settings(window=1 << 14, max_window=1 << 17, wrap=50_021)


class Side:
    """One program, through all its reloads."""

    def __init__(self, machine, key, listen):
        self.machine, self._listen = machine, listen
        self.identity = Identity(Ed25519PrivateKey.from_private_bytes(32 * key))
        self.targets = {}  # by service
        self.endpoint = None

    @property
    def runtime(self):
        return internals.runtime_of(self.endpoint)

    @property
    def states(self):
        return [each.transport.stream.core for each in self.runtime.bridges if each.transport]

    async def start(self, saved=None):
        self.endpoint = endpoint = ReloadableEndpoint(
            self.identity, listen=self._listen, settings=SETTINGS, host=self.machine
        )
        if saved:
            endpoint.continue_from(saved)
        await endpoint.__aenter__()
        for service, target in self.targets.items():
            await endpoint.expose(target, service, allow=lambda id: True)
        if saved:
            endpoint.restore(lambda service, id: True)

    async def reload(self, damage=lambda saved: saved):
        """As with `exec`: the sockets stay open, and no peer hears a last word."""
        saved = handed_over(self.endpoint.save(1))
        bridges = [
            replace(each, descriptor=each.descriptor and os.dup(each.descriptor))
            for each in saved.bridges
        ]
        silenced, self.machine = self.machine.silenced, self.machine.crash()
        self.machine.silenced = silenced
        for bridge in list(self.runtime.bridges):
            bridge.abort()
        await self.runtime.aclose()
        await self.start(damage(replace(saved, bridges=tuple(bridges))))

    def leftovers(self):
        return internals.leftovers_of(self.endpoint)


class Program:
    """The far end of a bridge's socket."""

    def __init__(self, sock):
        self.sock, self._loop = sock, asyncio.get_running_loop()
        sock.setblocking(False)

    async def send(self, data, *, eof=False):
        await self._loop.sock_sendall(self.sock, data)
        if eof:
            self.sock.shutdown(socket.SHUT_WR)

    async def read(self, count):
        data = b""
        while len(data) < count:
            data += (more := await self._loop.sock_recv(self.sock, count - len(data)))
            assert more
        return data

    async def rest(self):
        """All that is still to come, and how it ends."""
        data = b""
        try:
            while more := await self._loop.sock_recv(self.sock, 1 << 16):
                data += more
        except ConnectionResetError:
            return data, "reset"
        return data, "end of file"


class Rig:
    def __init__(self, stack):
        self._stack, network = stack, Network()
        self.serve = Side(network.machine(), b"s", ":7401")
        self.forward = Side(network.machine(nat=True), b"f", None)
        self.sides = self.serve, self.forward
        network.names["serve.test"] = self.serve.machine.ips
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        self._listener.setblocking(False)
        self.target = self.serve.targets["test"] = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def program(self, sock):
        return Program(self._stack.enter_context(sock))

    async def client(self, service="test"):
        peer = f"{self.serve.identity.id}@serve.test"
        async with self.forward.endpoint.forward(peer, service) as address:
            return self.program(socket.create_connection(address))

    async def accept(self):
        return self.program((await asyncio.get_running_loop().sock_accept(self._listener))[0])

    async def connection(self, service="test"):
        """Its client and its target."""
        client, target = await self.client(service), await self.accept()
        await target.send(b"!")
        await client.read(1)
        return client, target

    async def nothing_is_left(self):
        """A session's window takes a second to shrink, so the sessions are ended first."""
        await until(lambda: not any(side.leftovers().keys() - {"budget"} for side in self.sides))
        for side in self.sides:
            internals.end_sessions(side.endpoint)
        assert [side.leftovers() for side in self.sides] == [{}, {}]


@contextlib.asynccontextmanager
async def rigged():
    """The caller starts the two sides."""
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        try:
            async with asyncio.timeout(30):
                yield rig
        finally:
            for side in rig.sides:
                if side.endpoint:
                    await side.runtime.aclose()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)
