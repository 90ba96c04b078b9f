"""A peer's process. It takes commands on stdin and reports events on stdout, as lines of JSON.

Its arguments are the file to send, and its descriptor of a socket pair shared with the other peer.
"""

import asyncio
import json
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from mobistream.cli.demo.transfer import Transfer, race, resumes
from mobistream.endpoint import Endpoint
from mobistream.errors import describe
from mobistream.identity import Identity

SERVICE = "demo"
REPORT_INTERVAL = 0.02


class Peer:
    def __init__(self, commands: asyncio.StreamReader, barrier: socket.socket) -> None:
        self._commands = commands
        self._barrier = barrier

    async def run(self, path: Path) -> None:
        identity = Identity.generate()
        _report("started", id=identity.id)
        setup = await self._next_command()
        endpoint = Endpoint(identity, nameserver=setup["nameserver"], listen=setup["listen"])
        async with endpoint:
            try:
                transfer = await (_dial if setup["dials"] else _answer)(endpoint, setup["peer"])
                _report("connected", address=endpoint.addresses[0])
                helpers = self._run_commands(endpoint, transfer), _report_progress(transfer)
                sums = await race(transfer.run(path), *helpers)
            except OSError as error:
                # Report it now, before the other peer notices and fails too.
                _report("failed", cause=describe(error))
                raise
        _report("progress", received=transfer.received)
        _report("done", sums=asdict(sums))
        await self._commands.read()  # so that any exit before the demo's own is a failure

    async def _next_command(self) -> Any:
        return json.loads(await self._commands.readuntil())

    async def _run_commands(self, endpoint: Endpoint, transfer: Transfer) -> NoReturn:
        while True:
            match await self._next_command():
                case {"allow": limit}:
                    transfer.allow(limit)
                case {"move": to, "together": together}:
                    await endpoint.migrate(to)
                    if together:
                        self._wait_for_the_other()
                    if resume := await anext(resumes(transfer.stream), None):
                        _report("resumed", address=endpoint.addresses[0], resume=asdict(resume))

    def _wait_for_the_other(self) -> None:
        """Block the whole loop, so that neither can dial or publish until both have moved.

        Otherwise the quicker would reach the slower at its old address, without the nameserver.
        """
        self._barrier.send(b".")
        self._barrier.recv(1)


async def _dial(endpoint: Endpoint, peer: str) -> Transfer:
    return Transfer(*await endpoint.open_connection(peer, SERVICE))


async def _answer(endpoint: Endpoint, peer: str) -> Transfer:
    accepted: asyncio.Queue[Transfer] = asyncio.Queue()
    await endpoint.start_server(
        lambda reader, writer: accepted.put(Transfer(reader, writer)), SERVICE, allow=[peer]
    )
    return await accepted.get()


async def _report_progress(transfer: Transfer) -> NoReturn:
    while True:
        _report("progress", received=transfer.received)
        await asyncio.sleep(REPORT_INTERVAL)


def _report(event: str, **fields: object) -> None:
    print(json.dumps({"event": event, **fields}), flush=True)


async def main(path: str, barrier: str) -> None:
    commands = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(commands)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    await Peer(commands, socket.socket(fileno=int(barrier))).run(Path(path))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
