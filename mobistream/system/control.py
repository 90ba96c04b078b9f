"""The control socket, on which a running process answers commands such as `status` and `reload`.

An endpoint or a nameserver listens on one, and the other parts of its process each answer a topic
there. A connection carries one request and one answer. Each is a msgpack map, ended by end of file.
The runtime folder's mode keeps other users out.
"""

import asyncio
import contextlib
import functools
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import msgpack

from mobistream import log
from mobistream.system import locks
from mobistream.system.lifecycle import handover
from mobistream.tasks import Tasks

VERSION = 1
MAX_REQUEST = 1024
CONVERSATION_TIMEOUT = 60.0
MAX_PARALLEL = 256
ANY_PREFIX = "*"

Message = dict[str, Any]
Answerer = Callable[[Message], Awaitable[Message]]
K = TypeVar("K")
T = TypeVar("T")

_topics: dict[str, Answerer] = {}


async def serve(answer: Answerer, prefix: str = "") -> None:
    """Answer until cancelled. An endpoint works without this, so a failure is only logged.

    What is not an endpoint has a `prefix`, and only `sockets(prefix)` finds it.
    """
    name, complaint = f"{prefix}{os.getpid()}-{os.urandom(4).hex()}", ""
    while True:
        try:
            async with _listening(name, prefix, answer) as path:
                while locks.refresh(path):
                    await asyncio.sleep(locks.CHECK_INTERVAL)
        except OSError as error:
            if str(error) != complaint:
                complaint = str(error)
                log.info("status unavailable", cause=complaint)
            await asyncio.sleep(locks.CHECK_INTERVAL)


@contextlib.contextmanager
def answering(topic: str, answer: Answerer) -> Iterator[None]:
    """Let `ask_about` reach `answer`, on the socket that this process serves."""
    _topics[topic] = answer
    try:
        yield
    finally:
        del _topics[topic]


def sockets(prefix: str = "") -> list[Path]:
    paths = locks.runtime_folder().glob(f"{prefix}[0-9]*-*.sock")
    return sorted(paths, key=lambda path: (pid_of(path), path))


def pids(prefix: str = "") -> list[int]:
    return sorted(set(map(pid_of, sockets(prefix))))


def pid_of(path: Path) -> int:
    return int(path.name.split("-")[-2])


def ask(path: Path, request: Message, timeout: float) -> Message | None:
    """The answer, or None if the endpoint is gone. `timeout` limits each silence, not the whole."""
    try:
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(timeout)
            sock.connect(str(path))
            sock.sendall(_encode(request))
            sock.shutdown(socket.SHUT_WR)
            return _decode(b"".join(iter(functools.partial(sock.recv, 1 << 20), b"")))
    except ConnectionRefusedError:  # Its process was killed.
        path.unlink(missing_ok=True)
    except (OSError, ValueError):
        if path.exists():
            raise
    return None


def ask_about(topic: str, pid: int, request: Message, timeout: float) -> Message | None:
    """Like `ask`, for a topic. It also gives None if that process has no such topic."""
    for path in sockets(f"{topic}-"):  # Release 0.2.0 has a socket for each topic.
        if pid_of(path) == pid and (answer := ask(path, request, timeout)):
            return answer
    for path in sockets(ANY_PREFIX):
        if pid_of(path) == pid and (answer := ask(path, {"topic": topic, **request}, timeout)):
            return answer.get(topic)
    return None


def survey(topic: str, timeout: float) -> dict[int, Message]:
    """What each process says on a topic. One that does not answer is left out."""

    def ask_one(pid: int) -> Message | None:
        with contextlib.suppress(OSError, ValueError):
            return ask_about(topic, pid, {}, timeout)
        return None

    return in_parallel(ask_one, pids(ANY_PREFIX))


def in_parallel(ask_one: Callable[[K], T | None], targets: list[K]) -> dict[K, T]:
    """Collect the answers, and wait only once for all the processes that are stopped."""
    with ThreadPoolExecutor(MAX_PARALLEL) as pool:
        answers = zip(targets, pool.map(ask_one, targets), strict=True)
    return {target: answer for target, answer in answers if answer}


@contextlib.asynccontextmanager
async def _listening(name: str, prefix: str, answer: Answerer) -> AsyncIterator[Path]:
    conversations = Tasks()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = conversations.start(_converse(reader, writer, answer))
        task.add_done_callback(lambda _: writer.transport.abort())

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(conversations.aclose)
        inherited = handover.take_socket(label := f"{prefix}control socket")
        sock = stack.enter_context(inherited or handover.keep(label, socket.socket(socket.AF_UNIX)))
        if not inherited:
            _listen(sock, name)
        path = Path(sock.getsockname()).with_suffix(".sock")
        server = await asyncio.start_unix_server(accept, sock=sock, start_serving=False)
        stack.callback(server.close)
        stack.callback(_remove, path)
        await server.start_serving()
        yield path


def _listen(sock: socket.socket, name: str) -> None:
    """It gets its name only once it listens, as a socket that refuses is taken for stale."""
    draft = locks.runtime_folder() / f"{name}.new"
    sock.bind(str(draft))
    sock.listen()
    draft.chmod(0o600)
    draft.rename(draft.with_suffix(".sock"))


async def _converse(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, answer: Answerer
) -> None:
    with contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(CONVERSATION_TIMEOUT):
            try:
                await reader.readexactly(MAX_REQUEST)
            except asyncio.IncompleteReadError as ended:
                reply = await _reply(_decode(ended.partial), answer)
                writer.transport.set_write_buffer_limits(high=0)
                writer.write(_encode(reply))
                await writer.drain()


async def _reply(request: Message, answer: Answerer) -> Message:
    if "topic" not in request:
        return await answer(request)
    topic = str(request["topic"])
    return {topic: await _topics[topic](request) if topic in _topics else None}


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _encode(message: Message) -> bytes:
    # A command line need not be UTF-8.
    return bytes(msgpack.packb({"version": VERSION, **message}, unicode_errors="replace"))


def _decode(data: bytes) -> Message:
    try:
        message = msgpack.unpackb(data)
    except ValueError:
        raise ValueError("its answer was cut short") from None
    if not isinstance(message, dict) or message.pop("version", None) != VERSION:
        raise ValueError("it runs another version of mobistream")
    return message
