"""A local address whose clients act with our identity."""

import abc
import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Protocol

from mobistream import log
from mobistream.errors import describe
from mobistream.protocol.addresses import Address
from mobistream.stream import LiveStream
from mobistream.system import local
from mobistream.system.host import BACKLOG
from mobistream.system.local import Place
from mobistream.tasks import Timer

RETRY_ACCEPT_AFTER = 0.25


class OpenStream(Protocol):
    def __call__(
        self, protocol: asyncio.BaseProtocol, *, wait: bool = True
    ) -> Awaitable[LiveStream]: ...


class BaseForwarder(abc.ABC):
    """What TCP and UDP forwards share: whom they admit, and what `status` shows of them."""

    def __init__(self, service: str) -> None:
        self.service = service
        self.address = ""
        self.problem: str | None = None  # It says why clients wait, until none is left waiting.
        self.other_users = self.unknown_users = 0  # These count the refused clients.
        self._loop = asyncio.get_running_loop()
        self._log_limiter = log.LogLimiter(self._loop.time)

    @abc.abstractmethod
    def listening(
        self, place: Place, *, any_user: bool
    ) -> contextlib.AbstractAsyncContextManager[tuple[str, int]]:
        """Give the host and port, or for a Unix socket the path and 0."""

    def _admits(self, user: int | None, cause: str = "it closed before its user was known") -> bool:
        """Whoever connects acts with our identity, so others are refused."""
        if is_trusted(user):
            return True
        if user is None:
            self.unknown_users += 1
        else:
            self.other_users += 1
            cause = f"it is user {user}'s"
        if self._log_limiter.allows(cause):
            log.warning("local connection refused", cause=cause, to_allow="--any-user")
        return False

    def _note_problem(self, cause: str) -> None:
        if not self.problem and self._log_limiter.allows(cause):
            log.warning("cannot accept", address=self.address, cause=cause)
        self.problem = cause


class Forwarder(BaseForwarder):
    """Accepts a client while there are descriptors for it, checks its user, and hands it on.

    While `check_room` raises, clients wait in the kernel's queue, which takes none of our
    descriptors. `on_client` is given a socket, and whether its client's FIN was dropped.
    """

    def __init__(
        self,
        service: str,
        check_room: Callable[[], None],
        on_client: Callable[[socket.socket, bool], object],
    ) -> None:
        super().__init__(service)
        self._check_room, self._on_client = check_room, on_client
        self._retry = Timer(self._resume)

    @contextlib.asynccontextmanager
    async def listening(self, place: Place, *, any_user: bool) -> AsyncIterator[tuple[str, int]]:
        with await local.listen(place) as self._listener:
            # A listener from before a reload may have been set up the other way.
            if isinstance(place, str):
                os.chmod(place, 0o666 if any_user else 0o600)
            self._sees_users = _can_tell_users(self._listener)
            self._checks_users = self._sees_users and not any_user
            if self._sees_users:
                local.keep_users_known(self._listener, wanted=self._checks_users)
            host, port = (place, 0) if isinstance(place, str) else self._listener.getsockname()[:2]
            self.address = str(Address(host, port)) if port else host
            self._loop.add_reader(self._listener.fileno(), self._accept_all)
            try:
                yield host, port
                self._accept_all()  # A client may have come, written and gone since the last turn.
            finally:
                self._loop.remove_reader(self._listener.fileno())
                self._retry.cancel()
                if isinstance(place, str):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(place)

    def _accept_all(self) -> None:
        for _ in range(BACKLOG + 1):
            try:
                self._check_room()
                sock, _ = self._listener.accept()
            except BlockingIOError:
                self.problem = None
                return
            except ConnectionError:
                continue  # Its client gave up first.
            except OSError as error:
                self._pause(error.strerror or describe(error))
                return
            if self._checks_users and not self._is_ours(sock):
                sock.close()
            else:
                self._on_client(sock, self._sees_users and local.release_fin(sock))

    def _pause(self, cause: str) -> None:
        self._note_problem(cause)
        self._loop.remove_reader(self._listener.fileno())
        self._retry.set(self._loop.time() + RETRY_ACCEPT_AFTER)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept_all)
        self._accept_all()

    def _is_ours(self, sock: socket.socket) -> bool:
        try:
            return self._admits(local.user_of(sock))
        except OSError as error:
            return self._admits(None, f"its user can't be told: {describe(error)}")


def is_trusted(user: int | None) -> bool:
    return user in (0, os.geteuid())


def _can_tell_users(listener: socket.socket) -> bool:
    """A Unix socket's mode does that, and any other address was chosen to let others in."""
    is_tcp = listener.family != socket.AF_UNIX
    return local.TELLS_USERS and is_tcp and Address(*listener.getsockname()[:2]).is_loopback
