"""`mobistream connect`, whose stdin and stdout may be pipes, files, sockets or a terminal."""

import asyncio
import contextlib
import functools
import logging
import os
import queue
import select
import socket
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import click

from mobistream import log
from mobistream.cli import known_hosts
from mobistream.cli.options import Options, with_options
from mobistream.config import Home
from mobistream.errors import PeerRefused, PeerUnreachable, StreamLost, describe
from mobistream.process import run
from mobistream.stream import State, Stream
from mobistream.system.local import LocalReceiver

T = TypeVar("T")

STDIN, STDOUT, STDERR = 0, 1, 2
NOTE_OUTAGE_AFTER = 3.0
READ_SIZE = 1 << 20  # A read takes all that has come.
WARNINGS = {
    "waiting for peer": "waiting for {peer}: {cause}",
    "proxy ignored": "ignored {cause}",
    "two machines hold one id": "two machines serve {service} as {peer}: {cure}",
}

EXAMPLES = """\b
Examples:
  ssh -o ProxyCommand='mobistream connect robot ssh' robot
  mobistream connect ID@robot.example backup < disk.img
"""


@click.command("connect", epilog=EXAMPLES)
@click.argument("peer")
@click.argument("service")
@click.option("--ssh-port", type=int, hidden=True)  # The stanza of `fleet ssh` gives it.
@with_options()
def command(options: Options, peer: str, service: str, ssh_port: int | None) -> None:
    """Join stdin and stdout to a peer's service.

    PEER is a member's name, a nickname or an id, with an optional @HOST[:PORT]. The exit status is
    0 only if every byte was delivered, in both directions.
    """
    if options.verbose or options.json_logs:
        options.start_logging()
    else:
        log.logger.addHandler(_Warnings(logging.WARNING))
    try:
        run(_connect(options, peer, service, ssh_port))
    except StreamLost as error:
        _say(f"Error: {error}")
        raise SystemExit(1) from None


class _Worker:
    """A thread for blocking calls. Unlike an executor's, it can't delay the process's exit.

    An event loop would make stdin and stdout non-blocking, for every process that shares them,
    and can't watch a file at all.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    async def call(self, function: Callable[[], T]) -> T:
        result = Future[T]()
        result.set_running_or_notify_cancel()
        self._calls.put((function, result))
        return await asyncio.wrap_future(result)

    def _work(self) -> None:
        while True:
            function, result = self._calls.get()
            try:
                result.set_result(function())
            except OSError as error:
                result.set_exception(OSError(error.errno, error.strerror, self._name))


class _Stdin:
    def __init__(self) -> None:
        self._worker, self._receiver = _Worker("stdin"), LocalReceiver()
        self._stopped, self._stop = os.pipe()

    async def read(self) -> bytes:
        return await self._worker.call(self._read)

    def stop_waiting(self) -> None:
        """From now on, having nothing to read counts as end of file."""
        os.close(self._stop)

    def _read(self) -> bytes:
        while STDIN in select.select([STDIN, self._stopped], [], [])[0]:
            with contextlib.suppress(BlockingIOError):  # It was handed to us non-blocking.
                return self._receiver.receive(STDIN)
        return b""


def _write_all(data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(STDOUT, data) :]
        except BlockingIOError:
            select.select([], [STDOUT], [])


def _close_stdout() -> None:
    if stat.S_ISSOCK(os.fstat(STDOUT).st_mode):  # It may be stdin too, which keeps it open.
        with socket.socket(fileno=os.dup(STDOUT)) as sock, contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), STDOUT)  # Then no link can take its number.


async def _connect(options: Options, peer: str, service: str, ssh_port: int | None) -> None:
    async with options.running(endpoint := options.endpoint()):
        if not (options.verbose or options.json_logs):  # Otherwise they are in the log.
            for fault in endpoint.config.faults:
                _say(f"mobistream: ignored {fault}")
        reader, writer = await endpoint.open_connection(peer, service, wait=False)
        stream: Stream = writer.get_extra_info("stream")
        name = None if options.json_logs else endpoint.config.name_of(stream.peer_id)
        on_reply = functools.partial(_update_known_hosts, peer, ssh_port, stream.peer_id)
        stdin = _Stdin()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_send(stdin, writer))
                tasks.create_task(_receive(reader, on_reply))
                await _until_over(stream, name)
                stdin.stop_waiting()  # What is there already still counts as undelivered.
        except ExceptionGroup as errors:
            stream.abort()
            raise errors.exceptions[0] from None
        writer.close()
        await writer.wait_closed()


async def _send(stdin: _Stdin, writer: asyncio.StreamWriter) -> None:
    # A reply may still be on its way to stdout, so `wait_closed` reports this loss afterwards.
    with contextlib.suppress(StreamLost, PeerRefused, PeerUnreachable):
        while data := await stdin.read():
            writer.write(data)
            await writer.drain()
        writer.write_eof()


async def _receive(reader: asyncio.StreamReader, on_reply: Callable[[], None]) -> None:
    stdout = _Worker("stdout")
    if data := await reader.read(READ_SIZE):
        on_reply()
    while data:
        await stdout.call(functools.partial(_write_all, memoryview(data)))
        data = await reader.read(READ_SIZE)
    await stdout.call(_close_stdout)


def _update_known_hosts(host: str, ssh_port: int | None, id: str) -> None:
    """ssh reads the file only after the server's first line, which has not been passed on yet."""
    if ssh_port is None:
        return
    path = known_hosts.file_of(Home())
    try:
        known_hosts.assign(path, host, ssh_port, id)
    except OSError as error:  # At worst, ssh refuses a spare's key.
        _say(f"mobistream: cannot update {path}: {describe(error)}")


async def _until_over(stream: Stream, name: str | None) -> None:
    """Wait for the stream's end. Given a `name` for the peer, tell the user of long outages."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None
    noted = False

    def note_outage() -> None:
        nonlocal noted
        noted = True
        _say(f"mobistream: the link to {name} is down; waiting for it")

    async for state in stream.changes():
        if timer:
            timer.cancel()
        if state is State.RESUMING and name:
            timer = loop.call_later(NOTE_OUTAGE_AFTER, note_outage)
        elif state is not State.LOST and noted:
            noted = False
            _say(f"mobistream: the link to {name} is back")


class _Warnings(logging.Handler):
    """Without a log, the user still hears the few events that explain a wait or a wrong peer."""

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(event := record.msg, log.Event) and event.name in WARNINGS:
            _say(f"mobistream: {WARNINGS[event.name].format_map(event.fields)}")


def _say(line: str) -> None:
    """Under ssh the terminal is raw, and a bare newline would not return to the margin."""
    with contextlib.suppress(OSError):
        os.write(STDERR, line.encode() + (b"\r\n" if os.isatty(STDERR) else b"\n"))
