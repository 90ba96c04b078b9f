"""A roaming peer. It changes its container's address, and never tells the library."""

import asyncio
import json
import socket
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from interface import Interface
from rich.filesize import decimal
from volume import NAMESERVER, PEERS, IdVolume

from mobistream import Endpoint, Identity, Stream
from mobistream.cli.demo.peer import GENERATED_SIZE, Sums, Transfer, generate, race, resumes

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

TURNS = [PEERS[:1], PEERS[1:], PEERS] * 2  # who moves: one, the other, both at once
SHARE = GENERATED_SIZE // len(TURNS)  # of the file, for each turn
FIRST_HOST = {"laptop": 100, "robot": 200}  # Docker hands out the subnet's lowest addresses
TURN_SECONDS = 2.0
LEAD_TIME = 0.5  # from agreeing on a move to making it
TICK = 0.02


class Peer:
    def __init__(self, name: str, identity: Identity, volume: IdVolume) -> None:
        self._name = name
        (self._other,) = set(PEERS) - {name}
        self._identity = identity
        self._volume = volume

    async def run(self) -> None:
        path = generate(Path("/tmp/data"))
        volume, peer = self._volume, await self._volume.id_of(self._other)
        # Resolved once: after the nameserver has ended, a look-up would delay our own exit.
        nameserver = f"{await volume.id_of(NAMESERVER)}@{socket.gethostbyname(NAMESERVER)}"
        async with Endpoint(self._identity, nameserver=nameserver) as endpoint:
            guards = map(volume.fail_when_gone, [self._other, NAMESERVER])
            ours, control = await race(self._run_transfer(endpoint, peer, path), *guards)
            theirs = Sums(**await _exchange(control, asdict(ours)))
            control[1].close()
        print(f"sent      {ours.sent}")
        print(f"received  {ours.received}")
        if not ours.agree_with(theirs):
            raise ValueError(f"the SHA-256 sums DIFFER from the {self._other}'s: {theirs}")
        print(f"The SHA-256 sums match the {self._other}'s, after {len(TURNS)} moves.")

    async def _run_transfer(
        self, endpoint: Endpoint, peer: str, path: Path
    ) -> tuple[Sums, Connection]:
        """One stream carries the files. A second lets the two agree on when to move."""
        control = await self._connect(endpoint, peer, "control")
        transfer = Transfer(*await self._connect(endpoint, peer, "files"))
        print(f"found the {self._other} by its id, and is sending it {decimal(GENERATED_SIZE)}")
        sums, _, _ = await asyncio.gather(
            transfer.run(path), self._make_moves(transfer, control), _print_resumes(transfer.stream)
        )
        return sums, control

    async def _connect(self, endpoint: Endpoint, peer: str, service: str) -> Connection:
        if self._name == PEERS[0]:
            return await endpoint.open_connection(peer, service)
        accepted: asyncio.Queue[Connection] = asyncio.Queue()
        await endpoint.start_server(lambda *pair: accepted.put(pair), service, allow=[peer])
        return await accepted.get()

    async def _make_moves(self, transfer: Transfer, control: Connection) -> None:
        interface = await Interface.find()
        for turn, movers in enumerate(TURNS):
            await asyncio.gather(
                _pace(transfer, start=turn * SHARE),
                self._take_turn(turn + 1, movers, interface, control),
            )
            await _until_direct(
                transfer.stream, await _exchange(control, str(interface.address.ip))
            )
        await _exchange(control, "done")  # neither may close a stream that the other is looking at
        transfer.allow(None)

    async def _take_turn(
        self, number: int, movers: tuple[str, ...], interface: Interface, control: Connection
    ) -> None:
        now = time.monotonic()  # containers share their kernel's clock
        moment = max(now, await _exchange(control, now)) + LEAD_TIME
        await asyncio.sleep(moment - time.monotonic())
        if self._name in movers:
            new = interface.sibling(FIRST_HOST[self._name] + number)
            who = "both move at once" if len(movers) > 1 else f"the {self._name} moves"
            print(f"move {number}: {who}, {interface.address.ip} -> {new.ip}")
            await interface.move_to(new)


async def _exchange(control: Connection, ours: object) -> Any:
    reader, writer = control
    writer.write(f"{json.dumps(ours)}\n".encode())
    if not (line := await reader.readline()):
        raise ConnectionError("the other peer left early")
    return json.loads(line)


async def _pace(transfer: Transfer, start: int) -> None:
    """Spread a turn's share over the turn, so that the move catches bytes in flight."""
    ticks = round(TURN_SECONDS / TICK)
    for tick in range(1, ticks + 1):
        transfer.allow(start + SHARE * tick // ticks)
        await asyncio.sleep(TICK)


async def _until_direct(stream: Stream, ip: str) -> None:
    """A move is over only when the link goes straight to where the other peer is now."""
    while not (stream.stats.remote_address or "").startswith(f"{ip}:"):
        await asyncio.sleep(TICK)


async def _print_resumes(stream: Stream) -> None:
    async for resume in resumes(stream):
        print(
            f"  resumed at {decimal(resume.delivered)} from checkpoint {resume.checkpoint},"
            f" linked to {stream.stats.remote_address or 'the relay'}"
        )
