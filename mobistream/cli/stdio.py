"""Stdin and stdout for asyncio, whether they are pipes, files, sockets or a terminal.

An event loop would make them non-blocking, for every process that shares them, and can't watch a
file at all. So each has a thread that makes plain blocking calls.
"""

import asyncio
import contextlib
import os
import queue
import select
import socket
import stat
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mobistream.links.link import STEP

T = TypeVar("T")

STDIN, STDOUT = 0, 1


class _Worker:
    """A thread for blocking calls. Unlike an executor's, it can't delay the process's exit."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((function, future))
        return future

    def _work(self) -> None:
        while True:
            function, future = self._calls.get()
            try:
                outcome = function()
            except OSError as error:
                outcome = OSError(error.errno, error.strerror, self._name)
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_settle, future, outcome)


def _settle(future: asyncio.Future[Any], outcome: object) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, OSError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class Stdin:
    def __init__(self) -> None:
        self._worker = _Worker("stdin")
        self._stopped, self._stop = os.pipe()

    async def read(self) -> bytes:
        return await self._worker.call(self._read)

    def stop_waiting(self) -> None:
        """From now on, having nothing to read counts as end of file."""
        os.close(self._stop)

    def _read(self) -> bytes:
        while STDIN in select.select([STDIN, self._stopped], [], [])[0]:
            with contextlib.suppress(BlockingIOError):  # it was handed to us non-blocking
                return os.read(STDIN, STEP)
        return b""


class Stdout:
    def __init__(self) -> None:
        self._worker = _Worker("stdout")

    async def write(self, data: bytes) -> None:
        await self._worker.call(lambda: _write_all(memoryview(data)))

    async def close(self) -> None:
        await self._worker.call(_close_stdout)


def _write_all(data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(STDOUT, data) :]
        except BlockingIOError:
            select.select([], [STDOUT], [])


def _close_stdout() -> None:
    if stat.S_ISSOCK(os.fstat(STDOUT).st_mode):  # it may be stdin too, which would keep it open
        with socket.socket(fileno=os.dup(STDOUT)) as sock, contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), STDOUT)  # so that no link takes its number
