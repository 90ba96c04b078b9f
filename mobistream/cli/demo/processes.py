"""The demo's processes and their scratch folder, none of which outlives it."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

# Cleans up if we are killed: it reads process ids until its stdin closes, and then kills them.
_WATCHDOG = 'while read -r pid; do pids="$pids $pid"; done; kill -9 $pids; rm -rf -- "$0"'


class Child:
    """A process that prints events, and may take commands, as lines of JSON."""

    def __init__(self, name: str, process: Process) -> None:
        self.name = name
        self.pid = process.pid
        self.received = 0  # the bytes that it last reported
        self._process = process
        self._events: defaultdict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    def send(self, **fields: object) -> None:
        _write_line(self._process, json.dumps(fields))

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


class Children:
    def __init__(self, folder: Path, watchdog: Process) -> None:
        self.folder = folder
        self.processes = [watchdog]
        self._watchdog = watchdog

    async def start(
        self, name: str, module: str, *arguments: str, pass_fds: Sequence[int] = ()
    ) -> Child:
        """Run a module, out of reach of the user's config and of the terminal's Ctrl-C."""
        env = {key: value for key, value in os.environ.items() if not key.startswith("MOBISTREAM_")}
        env["MOBISTREAM_RUNTIME_DIR"] = str(self.folder / "run")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", module, *arguments),
            env=env | {"MOBISTREAM_HOME": str(self.folder / name)},
            stdin=PIPE,
            stdout=PIPE,
            stderr=STDOUT,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        self.processes.append(process)
        _write_line(self._watchdog, str(process.pid))
        return Child(name, process)


@contextlib.asynccontextmanager
async def child_processes() -> AsyncIterator[Children]:
    with tempfile.TemporaryDirectory(prefix="mobistream-demo-") as folder:
        watchdog = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _WATCHDOG, folder),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        children = Children(Path(folder), watchdog)
        try:
            yield children
        finally:
            for process in children.processes:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()  # none has anything to save
            for process in children.processes:
                await process.wait()


def _write_line(process: Process, line: str) -> None:
    assert process.stdin
    if not process.stdin.is_closing():
        process.stdin.write(f"{line}\n".encode())


def _parse(line: bytes) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return None
