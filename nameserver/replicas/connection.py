"""Connections to Redis, and asking Sentinel where it is.

These are redis-py's bare connections. Its pools reconnect unseen, and we need to know.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any

from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import RedisSSLContext
from redis.exceptions import RedisError

from mobistream.protocol.addresses import Address
from nameserver.replicas.layout import Command
from nameserver.replicas.url import Location, Login

FAILURES = RedisError, OSError, ValueError  # the last from a server that is no Redis


async def ask(connection: Connection, *commands: Command) -> Any:
    """Send commands together, and give the last one's answer."""
    await connection.send_packed_command(connection.pack_commands(commands))
    return [await connection.read_response() for _ in commands][-1]


async def transact(connection: Connection, commands: Sequence[Command]) -> list[Any]:
    answers: list[Any] = await ask(connection, ("MULTI",), *commands, ("EXEC",))
    for answer in answers:
        if isinstance(answer, RedisError):
            raise answer
    return answers


class Connector:
    def __init__(self, location: Location, timeout: float) -> None:
        self._location = location
        self._timeout = timeout
        self._addresses = deque(location.addresses)
        self._context: RedisSSLContext | None = None  # making one stalls the loop

    async def find_master(self) -> Address:
        if self._location.master is None:
            return self._addresses[0]
        causes = []
        for _ in range(len(self._addresses)):
            try:
                return await self._ask_sentinel(self._addresses[0], self._location.master)
            except FAILURES as error:
                causes.append(f"{self._addresses[0]}: {self._location.explain(error)}")
                self._addresses.rotate(-1)
        raise ConnectionError(f"no Sentinel names the master ({'; '.join(causes)})")

    def connect(self, master: Address) -> contextlib.AbstractAsyncContextManager[Connection]:
        return self._connect(master, self._location.login, self._location.database)

    async def _ask_sentinel(self, sentinel: Address, name: str) -> Address:
        async with (
            asyncio.timeout(self._timeout),
            self._connect(sentinel, self._location.sentinel_login, 0) as connection,
        ):
            match await ask(connection, ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
                case [bytes(host), bytes(port)]:
                    return Address(host.decode(), int(port))
        raise ConnectionError(f"it does not monitor {name!r}")

    @contextlib.asynccontextmanager
    async def _connect(
        self, address: Address, login: Login, database: int
    ) -> AsyncIterator[Connection]:
        tls = self._location.tls
        options: dict[str, Any] = {
            "host": address.host,
            "port": address.port,
            "db": database,
            "username": login.username,
            "password": login.password,
            "protocol": 2,
            # Callers set their own. redis-py's uses `wait_for`, which can swallow a cancellation.
            "socket_timeout": None,
            **(tls or {}),
        }
        connection = Connection(**options) if tls is None else SSLConnection(**options)
        if isinstance(connection, SSLConnection):
            self._context = connection.ssl_context = self._context or connection.ssl_context
        try:
            async with asyncio.timeout(self._timeout):
                await connection.connect()  # type: ignore[no-untyped-call]
            yield connection
        except Exception:
            self._context = None  # the certificates may have been renewed
            raise
        finally:
            await connection.disconnect(nowait=True)
