"""`mobistream demo`: start three processes, pace a transfer, and move the peers during it."""

import asyncio
import contextlib
import itertools
import json
import math
import os
import signal
import socket
import stat
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, STDOUT, Process
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from mobistream.cli.demo.display import Display
from mobistream.cli.demo.peer import Recovery, Sums, generate, race
from mobistream.config import Home
from mobistream.process import run
from mobistream.system.commands import SPARE_LOOPBACK_IPS

NAMES = "laptop", "robot"
# In a round one moves, then the other, then both.
MIN_ROUNDS = 2
BYTES_A_ROUND = 128_000_000
TICK = 0.02
STUCK_AFTER = 30.0

# `-m` would load the module a second time, as this one imports it.
_PEER = "import sys, mobistream.cli.demo.peer as peer; peer.main(*sys.argv[1:])"
# This cleans up if we are killed. It reads process ids until its stdin closes, and kills them.
_WATCHDOG = 'while read -r pid; do all="$all $pid"; done; kill -9 $all 2>/dev/null; rm -rf -- "$0"'

EXAMPLES = """\b
Examples:
  mobistream demo                         with generated data
  mobistream demo --seconds 0 disk.img    with your file, at full speed
"""


@click.command("demo", epilog=EXAMPLES)
@click.argument("file", type=click.Path(path_type=Path, readable=False), required=False)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=10,
    show_default=True,
    metavar="N",
    help="Slow the transfer down to last this long.",
)
def command(file: Path | None, seconds: float) -> None:
    """Watch a file cross between two peers that keep moving.

    A nameserver and two peers run as processes on loopback, without your config. They send FILE
    both ways while one, the other, then both at once change address. The exit status is 0 if the
    SHA-256 sums match.
    """
    if file:
        _check(file)
    with contextlib.closing(Display()) as display:
        match = run(_run(file, seconds, display))
    raise SystemExit(0 if match else 1)


def _check(file: Path) -> None:
    if not stat.S_ISREG(file.stat().st_mode):  # Both peers read it, so a pipe won't do.
        raise ValueError(f"{file}: {'Is a directory' if file.is_dir() else 'Not a regular file'}")
    file.open("rb").close()


async def _run(file: Path | None, seconds: float, display: Display) -> bool:
    with tempfile.TemporaryDirectory(prefix="mobistream-demo-") as folder:
        path = file.resolve() if file else generate(Path(folder, "data"))
        display.begin(repr(file.name) if file else "random data", size := path.stat().st_size)
        async with contextlib.aclosing(Demo(Path(folder), size, seconds, display)) as demo:
            return await demo.run(path)


class Child:
    """A process that prints events, and may take commands, as lines of JSON."""

    def __init__(self, name: str, process: Process) -> None:
        self.name = name
        self.pid = process.pid
        self.received = 0
        self._process = process
        self._events: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    def send(self, message: object) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(f"{json.dumps(message)}\n".encode())

    async def event(self, name: str) -> Any:
        return await self._events[name].get()

    async def listen(self) -> NoReturn:
        """Read its events, and raise when it fails or ends."""
        assert self._process.stdout
        last_line = ""
        async for line in self._process.stdout:
            match _parse(line):
                case {"event": "progress", "received": received}:
                    self.received = received
                case {"event": "failed", "cause": cause}:
                    raise ChildProcessError(f"the {self.name} failed: {cause}")
                case {"event": name} as event:
                    self._events[name].put_nowait(event)
                case _:
                    last_line = line.decode(errors="replace").strip() or last_line
        status = await self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else last_line or f"exit status {status}"
        raise ChildProcessError(f"the {self.name} ended early: {cause}")


class Demo:
    """Owns the processes, none of which outlives it, and the pace and moves of their transfer."""

    def __init__(self, folder: Path, size: int, seconds: float, display: Display) -> None:
        self._folder = folder
        self._size = size
        self._seconds = seconds
        self._display = display
        self._processes: list[Process] = []
        self._peers: list[Child] = []
        self._addresses = (f"{ip}:0" for ip in itertools.cycle(SPARE_LOOPBACK_IPS))
        self._moves = 0
        self._send_limit = 0  # This keeps the transfer from finishing before the moves.

    async def run(self, path: Path) -> bool:
        """Send the file both ways, and return whether the sums match."""
        watchdog = await self._spawn("watchdog", "/bin/sh", "-c", _WATCHDOG, str(self._folder))

        async def start(name: str, *arguments: str, fds: Sequence[int] = ()) -> Child:
            child = await self._spawn(name, sys.executable, "-P", *arguments, fds=fds)
            watchdog.send(child.pid)
            return child

        one, other = socket.socketpair()
        with one, other:
            for name, fd in zip(NAMES, (one.fileno(), other.fileno()), strict=True):
                self._peers.append(await start(name, "-c", _PEER, str(path), str(fd), fds=[fd]))
        ids = [Home(self._folder / name).identity().id for name in NAMES]
        options = "--listen=127.0.0.1:0", "--json-logs", *(f"--allow={id}" for id in ids)
        nameserver = await start("nameserver", "-m", "nameserver.main", *options)
        listeners = (child.listen() for child in (*self._peers, nameserver))
        return await race(self._transfer(nameserver, ids), self._watch(), *listeners)

    async def aclose(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # None has anything to save.
        for process in self._processes:
            await process.wait()

    async def _spawn(self, name: str, *command: str, fds: Sequence[int] = ()) -> Child:
        """Start a process, out of reach of the user's config and of the terminal's Ctrl-C."""
        env = {key: value for key, value in os.environ.items() if not key.startswith("MOBISTREAM_")}
        env["MOBISTREAM_RUNTIME_DIR"] = str(self._folder / "run")
        env["MOBISTREAM_HOME"] = str(self._folder / name)
        process = await asyncio.create_subprocess_exec(
            *command,
            env=env,
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            pass_fds=fds,
            start_new_session=True,
        )
        self._processes.append(process)
        return Child(name, process)

    async def _watch(self) -> NoReturn:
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
            peer.send({"allow": None})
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
            peer.send([listening["contact"], listen, other, dials])
        self._display.started(nameserver.name, nameserver.pid, f"127.0.0.1:{listening['port']}")
        addresses = {peer.name: (await peer.event("connected"))["address"] for peer in self._peers}
        for peer in self._peers:
            self._display.started(peer.name, peer.pid, addresses[peer.name])
        self._display.connected(addresses, self._size)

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
                peer.send({"allow": min(int(self._size * share), self._send_limit)})
            await asyncio.sleep(TICK)

    async def _until_received(self, count: int) -> None:
        while any(peer.received < count for peer in self._peers):
            await asyncio.sleep(TICK)

    async def _move(self, movers: Sequence[Child]) -> None:
        for peer in movers:
            peer.send({"move": next(self._addresses), "together": len(movers) > 1})
        reports = {peer.name: await peer.event("resumed") for peer in movers}
        self._moves += 1
        addresses = {name: report["address"] for name, report in reports.items()}
        resumes = [Recovery(**report["resume"]) for report in reports.values()]
        self._display.moved(self._moves, addresses, max(resumes, key=lambda each: each.stall))

    def _show_progress(self) -> None:
        self._display.progress({peer.name: peer.received for peer in self._peers})


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None
