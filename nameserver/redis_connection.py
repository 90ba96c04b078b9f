"""Reaching Redis: reading its URL, asking Sentinel for the master, and connecting.

No error quotes the URL, because a mistyped password can end up in any part of it. The connections
are redis-py's bare ones, because its pools reconnect without telling us.
"""

import asyncio
import contextlib
import re
import ssl
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import exceptions
from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import RedisSSLContext

from mobistream.errors import ConfigError, describe
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable
from nameserver.store import REDIS_SCHEMES

REDIS_PORT, SENTINEL_PORT = 6379, 26379
TLS_OPTIONS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
SENTINEL_OPTIONS = "sentinel_username", "sentinel_password"
# A server that is not Redis causes a `ValueError`.
FAILURES = exceptions.RedisError, OSError, ValueError

Command = tuple[str | bytes | int, ...]


class Connector:
    """Owns what a URL says, and the address of the master. It makes every connection."""

    def __init__(self, url: str, timeout: float) -> None:
        scheme = url.strip().partition(":")[0].lower()
        tls, sentinel = scheme.startswith("rediss"), scheme.endswith("+sentinel")
        known = (TLS_OPTIONS if tls else ()) + (SENTINEL_OPTIONS if sentinel else ())
        try:
            parts = urlsplit(url.strip())
            hosts = parts.netloc.rpartition("@")[2].split(",")
            port = SENTINEL_PORT if sentinel else REDIS_PORT
            addresses = deque(Address.parse(host, port) for host in hosts)
        except ValueError:
            raise _malformed(scheme) from None
        path = re.fullmatch(r"(?:/(?P<master>[\w.-]+))??(?:/(?P<db>[0-9]{1,9}))?/?", parts.path)
        if (
            scheme not in REDIS_SCHEMES
            or "#" in url
            or not all(address.host and address.port for address in addresses)
            or not path
            or bool(path["master"]) != sentinel
            or (len(addresses) > 1 and not sentinel)
        ):
            raise _malformed(scheme)
        pairs = (pair.partition("=") for pair in parts.query.split("&") if pair)
        options = {name.lower(): unquote(value) for name, _, value in pairs}
        if not all(name in known and value for name, value in options.items()):
            takes = f"only values for {', '.join(known)}" if known else "no options"
            raise ConfigError(f"a {scheme}:// URL takes {takes} after a '?'")
        files = {name: options[name] for name in TLS_OPTIONS if name in options}
        _check_files(files)
        self.database = int(path["db"] or 0)
        self._timeout = timeout
        # With a master's name, the addresses are those of the Sentinels.
        self._addresses, self._master_name = addresses, path["master"]
        self._master = None if sentinel else addresses[0]
        self._login = [unquote(part) if part else None for part in (parts.username, parts.password)]
        self._sentinel_login = list(map(options.get, SENTINEL_OPTIONS))
        self._tls_files = files if tls else None
        # Making a TLS context blocks the event loop, so connections share one.
        self._context: RedisSSLContext | None = None

    def explain(self, error: BaseException) -> str:
        """Describe an error without our passwords, which a server may quote back to us."""
        text = describe(error).partition(", with args beginning")[0]
        for password in filter(None, [self._login[1], self._sentinel_login[1]]):
            text = text.replace(password, "***")
        return printable(text)

    def last_master(self) -> Address:
        """What `find_master` last found, which spares the wait for a silent Sentinel."""
        if self._master is None:
            raise ConnectionError("no Sentinel has named the master yet")
        return self._master

    async def find_master(self) -> Address:
        if self._master_name is None:
            return self._addresses[0]
        causes = []
        for _ in range(len(self._addresses)):
            try:
                self._master = await self._ask_sentinel(self._addresses[0], self._master_name)
                return self._master
            except FAILURES as error:
                causes.append(f"{self._addresses[0]}: {self.explain(error)}")
                self._addresses.rotate(-1)
        raise ConnectionError(f"no Sentinel names the master ({'; '.join(causes)})")

    def connect(self, master: Address) -> contextlib.AbstractAsyncContextManager[Connection]:
        return self._connect(master, self._login, self.database)

    async def _ask_sentinel(self, sentinel: Address, name: str) -> Address:
        async with (
            asyncio.timeout(self._timeout),
            self._connect(sentinel, self._sentinel_login, 0) as connection,
        ):
            match await ask(connection, ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", name)):
                case [bytes(host), bytes(port)]:
                    return Address(host.decode(), int(port))
        raise ConnectionError(f"it does not monitor {name!r}")

    @contextlib.asynccontextmanager
    async def _connect(
        self, address: Address, login: Sequence[str | None], database: int
    ) -> AsyncIterator[Connection]:
        tls, (username, password) = self._tls_files, login
        options: dict[str, Any] = {
            "host": address.host,
            "port": address.port,
            "db": database,
            "username": username,
            "password": password,
            "protocol": 2,
            # Callers set the timeouts, as redis-py's `wait_for` can swallow a cancellation.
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
            # The certificates may have been renewed, so the next connection loads them again.
            self._context = None
            raise
        finally:
            await connection.disconnect(nowait=True)


class SharedConnection:
    """One connection to the master, which requests take in turn. Any failure is an `OSError`."""

    def __init__(self, connector: Connector, timeout: float) -> None:
        self._connector, self._timeout = connector, timeout
        self._lock = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()
        self._connected_to: Address | None = None
        self._connection: Connection
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        async with self._lock:
            await self._disconnect()

    async def ask(self, *commands: Command) -> Any:
        """Send commands that are safe to repeat, and return the last one's answer."""
        async with self._turn():
            return await self._ask(*commands)

    async def append_at(self, name: str, length: int, items: Sequence[bytes]) -> bool:
        """Append to a list if it has just that length, and say whether it had."""
        async with self._turn():
            while await self._ask(("WATCH", name), ("LLEN", name)) == length:
                # This is never sent twice, because the first may have been carried out.
                if await transact(self._connection, [("RPUSH", name, *items)]):
                    return True
            await self._ask(("UNWATCH",))
        return False

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Give sole use of the connection. The timeout includes the wait for it."""
        try:
            async with asyncio.timeout(self._timeout), self._lock:
                try:
                    yield
                except BaseException:
                    # On this connection, the next request would get this one's answer.
                    await self._disconnect()
                    raise
        except FAILURES as error:
            raise OSError(f"Redis is unusable: {self._connector.explain(error)}") from None

    async def _ask(self, *commands: Command) -> Any:
        """Redis may have closed an idle connection, so try once more on a new one."""
        if self._closed:
            raise ConnectionError("the store is closed")
        master = self._connector.last_master()
        if master == self._connected_to:
            with contextlib.suppress(exceptions.ConnectionError):
                return await ask(self._connection, *commands)
        await self._disconnect()
        self._connection = await self._stack.enter_async_context(self._connector.connect(master))
        self._connected_to = master
        return await ask(self._connection, *commands)

    async def _disconnect(self) -> None:
        self._connected_to = None
        await self._stack.aclose()


async def ask(connection: Connection, *commands: Command) -> Any:
    """Send commands together, and return the last one's answer."""
    await connection.send_packed_command(connection.pack_commands(commands))
    return [await connection.read_response() for _ in commands][-1]


async def transact(connection: Connection, commands: Sequence[Command]) -> list[Any]:
    """Return the commands' answers, or none if a watched key has changed."""
    answers: list[Any] = await ask(connection, ("MULTI",), *commands, ("EXEC",)) or []
    for answer in answers:
        if isinstance(answer, exceptions.RedisError):
            raise answer
    return answers


def _malformed(scheme: str) -> ConfigError:
    where = "HOST[:PORT],.../MASTER" if scheme.endswith("+sentinel") else "HOST[:PORT]"
    scheme = scheme if scheme in REDIS_SCHEMES else "redis"
    return ConfigError(
        f"the store's URL is malformed: expected {scheme}://"
        f"[[USER]:PASSWORD@]{where}[/DB], with any / ? # [ ] in the password percent-encoded"
    )


def _check_files(files: dict[str, str]) -> None:
    """Check them at start-up, because a wrong path won't go away as an outage does."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authorities, certificate, key = map(files.get, TLS_OPTIONS)
    try:
        what = "ssl_ca_certs"
        if authorities:
            context.load_verify_locations(authorities)
        what = "ssl_certfile and ssl_keyfile"
        if certificate or key:
            context.load_cert_chain(certificate or "", key, password="")
    except OSError as error:
        cause = error.strerror if isinstance(error, ssl.SSLError) else describe(error)
        raise ConfigError(f"the store's {what} can't be loaded: {cause}") from None
