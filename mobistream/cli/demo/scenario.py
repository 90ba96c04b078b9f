"""The demo's steps: start the processes, pace the transfer, and move the peers during it."""

import asyncio
import itertools
import math
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from mobistream.cli.demo.display import Display
from mobistream.cli.demo.processes import Child, Children, child_processes
from mobistream.cli.demo.transfer import Resume, Sums, generate, race

NAMES = "laptop", "robot"
# In a round one moves, then the other, then both.
MIN_ROUNDS = 2
BYTES_A_ROUND = 128_000_000
TICK = 0.02
STUCK_AFTER = 30.0


async def run_demo(file: Path | None, seconds: float, display: Display) -> bool:
    """Send `file` both ways, over at least `seconds`, and return whether the sums match."""
    async with child_processes() as children:
        path = file.resolve() if file else generate(children.folder / "data")
        size = path.stat().st_size
        display.begin(repr(file.name) if file else "random data", size)
        peers = await _start_peers(children, path)
        scenario = Scenario(children, peers, size, seconds, display)
        return await race(scenario.run(), scenario.watch(), *(peer.listen() for peer in peers))


class Scenario:
    def __init__(
        self, children: Children, peers: list[Child], size: int, seconds: float, display: Display
    ) -> None:
        self._children = children
        self._peers = peers
        self._size = size
        self._seconds = seconds
        self._display = display
        self._addresses = _fresh_addresses()
        self._moves = 0
        self._send_limit = 0  # in bytes, so that the transfer can't finish before the moves

    async def run(self) -> bool:
        ids = [(await peer.event("started"))["id"] for peer in self._peers]
        nameserver = await self._children.start(
            "nameserver",
            "nameserver.main",
            *("--listen", "127.0.0.1:0", "--json-logs", *(f"--allow={id}" for id in ids)),
        )
        return await race(self._transfer(nameserver, ids), nameserver.listen())

    async def watch(self) -> NoReturn:
        """Show progress, and raise if there is none. It counts ticks, to allow for Ctrl-Z."""
        before, idle_ticks = None, 0
        while idle_ticks < round((STUCK_AFTER + self._seconds) / TICK):
            self._show_progress()
            now = self._moves, [peer.received for peer in self._peers]
            before, idle_ticks = now, idle_ticks + 1 if now == before else 0
            await asyncio.sleep(TICK)
        raise TimeoutError(f"nothing has happened for {idle_ticks * TICK:.0f} seconds")

    async def _transfer(self, nameserver: Child, ids: list[str]) -> bool:
        await self._connect_peers(nameserver, ids)
        began = time.monotonic()
        await race(self._make_moves(), self._pace())
        for peer in self._peers:
            peer.send(allow=None)
        sums = {peer.name: Sums(**(await peer.event("done"))["sums"]) for peer in self._peers}
        match = Sums.agree_with(*sums.values())
        self._show_progress()
        self._display.finish(sums, match, self._moves, time.monotonic() - began)
        return match

    async def _connect_peers(self, nameserver: Child, ids: list[str]) -> None:
        """Each peer learns only the other's id. The nameserver has to supply the address."""
        listening = await nameserver.event("listening")
        for peer, other in zip(self._peers, reversed(ids), strict=True):
            dials, listen = peer is self._peers[0], next(self._addresses)
            peer.send(nameserver=listening["contact"], listen=listen, peer=other, dials=dials)
        self._display.started(nameserver.name, nameserver.pid, f"127.0.0.1:{listening['port']}")
        for peer in self._peers:
            self._display.started(peer.name, peer.pid, (await peer.event("connected"))["address"])
        self._display.connected(NAMES)

    async def _make_moves(self) -> None:
        """Move at evenly spaced marks in the file, while the bytes up to the next one flow."""
        rounds = max(MIN_ROUNDS, math.ceil(self._size / BYTES_A_ROUND))
        turns = [self._peers[:1], self._peers[1:], self._peers] * rounds
        marks = [self._size * n // (len(turns) + 1) for n in range(1, len(turns) + 2)]
        for movers, (mark, next_mark) in zip(turns, itertools.pairwise(marks), strict=True):
            self._send_limit = next_mark
            await self._until_received(mark)
            await self._move(movers)
        await self._until_received(self._size)

    async def _pace(self) -> NoReturn:
        began = time.monotonic()
        while True:
            elapsed = time.monotonic() - began
            share = elapsed / self._seconds if elapsed < self._seconds else 1
            for peer in self._peers:
                peer.send(allow=min(int(self._size * share), self._send_limit))
            await asyncio.sleep(TICK)

    async def _until_received(self, count: int) -> None:
        while any(peer.received < count for peer in self._peers):
            await asyncio.sleep(TICK)

    async def _move(self, movers: Sequence[Child]) -> None:
        for peer in movers:
            peer.send(move=next(self._addresses), together=len(movers) > 1)
        reports = {peer.name: await peer.event("resumed") for peer in movers}
        self._moves += 1
        addresses = {name: report["address"] for name, report in reports.items()}
        resumes = [Resume(**report["resume"]) for report in reports.values()]
        self._display.moved(self._moves, addresses, max(resumes, key=lambda each: each.stall))

    def _show_progress(self) -> None:
        self._display.progress({peer.name: peer.received for peer in self._peers})


async def _start_peers(children: Children, path: Path) -> list[Child]:
    one, other = socket.socketpair()
    with one, other:
        return [
            await children.start(
                name, "mobistream.cli.demo.peer", str(path), str(fd), pass_fds=[fd]
            )
            for name, fd in zip(NAMES, (one.fileno(), other.fileno()), strict=True)
        ]


def _fresh_addresses() -> Iterator[str]:
    """Only Linux answers on all of 127/8. Elsewhere a move changes just the port."""
    hosts = range(2, 255) if sys.platform == "linux" else [1]
    return (f"127.0.0.{host}:0" for host in itertools.cycle(hosts))
