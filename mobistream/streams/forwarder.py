"""A local address whose connections are each carried by a stream."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator

from mobistream import log
from mobistream.errors import describe
from mobistream.links.host import BACKLOG
from mobistream.places import Place
from mobistream.protocol.addresses import Address
from mobistream.streams import local, owner

RETRY_ACCEPT_AFTER = 1.0


@contextlib.asynccontextmanager
async def accepting(
    place: Place, on_connection: Callable[[socket.socket], None], *, any_user: bool
) -> AsyncIterator[tuple[str, int]]:
    """Listen, and give the host and port, or for a Unix socket the path and 0."""
    loop = asyncio.get_running_loop()
    retry: asyncio.TimerHandle | None = None
    log_limiter = log.LogLimiter(loop.time)

    def watch() -> None:
        loop.add_reader(listener.fileno(), accept_all)

    def accept_all() -> None:
        # All are judged first, as the kernel soon forgets whose a closed socket was.
        for sock in [sock for sock in backlog() if any_user or _is_ours(sock, log_limiter)]:
            on_connection(sock)

    def backlog() -> Iterator[socket.socket]:
        nonlocal retry
        for _ in range(BACKLOG + 1):
            try:
                yield listener.accept()[0]
            except BlockingIOError:
                return
            except ConnectionError:
                pass  # its client gave up first
            except OSError as error:  # out of descriptors: the kernel keeps the queue meanwhile
                log.warning("cannot accept", address=str(place), cause=describe(error))
                loop.remove_reader(listener.fileno())
                retry = loop.call_later(RETRY_ACCEPT_AFTER, watch)
                return

    with await local.listen(place) as listener:
        if isinstance(place, str) and any_user:
            os.chmod(place, 0o666)
        any_user = any_user or not _can_tell_users(listener)
        watch()
        try:
            yield (place, 0) if isinstance(place, str) else listener.getsockname()[:2]
            accept_all()  # a client may have connected, written and closed since the last turn
        finally:
            loop.remove_reader(listener.fileno())
            if retry:
                retry.cancel()
            if isinstance(place, str):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(place)


def _can_tell_users(listener: socket.socket) -> bool:
    """A Unix socket's mode does that, and any other address was chosen to let others in."""
    is_tcp = listener.family != socket.AF_UNIX
    return sys.platform == "linux" and is_tcp and Address(*listener.getsockname()[:2]).is_loopback


def _is_ours(sock: socket.socket, log_limiter: log.LogLimiter) -> bool:
    """Whoever connects acts with our identity, so others are reset."""
    try:
        user = owner.user_of(sock)
        if user in (0, os.geteuid()):
            return True
        cause = "it closed before its user was known" if user is None else f"it is user {user}'s"
    except OSError as error:
        cause = f"its user can't be told: {describe(error)}"
    if log_limiter.allows(cause):
        log.warning("local connection refused", cause=cause, to_allow="--any-user")
    sock.close()
    return False
