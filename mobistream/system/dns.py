"""Looking up names, and remembering the answers for a time when no look-up gets through."""

import asyncio
import contextlib
import hashlib
import socket
import threading
from concurrent.futures import Future
from pathlib import Path

import platformdirs

from mobistream.files import write_private
from mobistream.protocol.addresses import parse_ip

CACHE_FOLDER = "dns-1"  # with its format's version: a file of IP addresses for each name


async def resolve(name: str) -> list[str]:
    """The loop's own look-ups would hold up exit until a dead server times out."""
    result: Future[list[str]] = Future()
    result.set_running_or_notify_cancel()

    def look_up() -> None:
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except OSError as error:
            result.set_exception(error)
        except UnicodeError:
            result.set_exception(socket.gaierror(socket.EAI_NONAME, "that is no valid host name"))
        else:
            result.set_result(list(dict.fromkeys(str(address[0]) for *_, address in found)))

    threading.Thread(target=look_up, name="mobistream dns", daemon=True).start()
    return await asyncio.wrap_future(result)


def recall(name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return list(filter(parse_ip, _cache_file(name).read_text(errors="replace").split()))
    return []


def remember(name: str, ips: list[str]) -> None:
    if not set(ips) & set(recall(name)):  # or a name whose answers rotate would wear the disk
        with contextlib.suppress(OSError):
            write_private(_cache_file(name), "\n".join(ips).encode(), replace=True)


def _cache_file(name: str) -> Path:
    digest = hashlib.sha256(name.encode()).hexdigest()
    return platformdirs.user_cache_path("mobistream") / CACHE_FOLDER / digest
