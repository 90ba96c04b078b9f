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
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import RedisSSLContext
from redis.exceptions import RedisError

from mobistream.errors import ConfigError, describe
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import printable
from nameserver.stores.redis import SCHEMES
from nameserver.stores.redis.layout import Command

REDIS_PORT, SENTINEL_PORT = 6379, 26379
TLS_OPTIONS = "ssl_ca_certs", "ssl_certfile", "ssl_keyfile"
SENTINEL_OPTIONS = "sentinel_username", "sentinel_password"
FAILURES = RedisError, OSError, ValueError  # a server that is not Redis causes the last


@dataclass(frozen=True)
class Login:
    username: str | None
    password: str | None = field(repr=False)


@dataclass(frozen=True)
class Location:
    """A parsed URL."""

    addresses: tuple[Address, ...]  # the server's, or with `master`, those of the Sentinels
    master: str | None
    database: int
    tls: dict[str, str] | None
    login: Login
    sentinel_login: Login

    @classmethod
    def parse(cls, url: str) -> Self:
        scheme = url.strip().partition(":")[0].lower()
        tls, sentinel = scheme.startswith("rediss"), scheme.endswith("+sentinel")
        known = (TLS_OPTIONS if tls else ()) + (SENTINEL_OPTIONS if sentinel else ())
        try:
            parts = urlsplit(url.strip())
            hosts = parts.netloc.rpartition("@")[2].split(",")
            port = SENTINEL_PORT if sentinel else REDIS_PORT
            addresses = tuple(Address.parse(host, port) for host in hosts)
        except ValueError:
            raise _malformed(scheme) from None
        path = re.fullmatch(r"(?:/(?P<master>[\w.-]+))??(?:/(?P<db>[0-9]{1,9}))?/?", parts.path)
        if (
            scheme not in SCHEMES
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
            raise ConfigError(f"a {scheme}:// URL takes {_listed(known)} after a '?'")
        files = {name: options[name] for name in TLS_OPTIONS if name in options}
        _check_files(files)
        return cls(
            addresses,
            path["master"],
            int(path["db"] or 0),
            files if tls else None,
            Login(unquote(parts.username or "") or None, unquote(parts.password or "") or None),
            Login(*map(options.get, SENTINEL_OPTIONS)),
        )

    def explain(self, error: BaseException) -> str:
        """Describe an error without our passwords, which a server may quote back to us."""
        text = describe(error).partition(", with args beginning")[0]
        for password in filter(None, [self.login.password, self.sentinel_login.password]):
            text = text.replace(password, "***")
        return printable(text)


class Connector:
    def __init__(self, location: Location, timeout: float) -> None:
        self._location = location
        self._timeout = timeout
        self._addresses = deque(location.addresses)
        self._context: RedisSSLContext | None = None  # kept, as making one blocks the loop
        self._master = None if location.master else location.addresses[0]

    def last_master(self) -> Address:
        """What `find_master` last found, which spares the wait for a silent Sentinel."""
        if self._master is None:
            raise ConnectionError("no Sentinel has named the master yet")
        return self._master

    async def find_master(self) -> Address:
        if self._location.master is None:
            return self._addresses[0]
        causes = []
        for _ in range(len(self._addresses)):
            try:
                self._master = await self._ask_sentinel(self._addresses[0], self._location.master)
                return self._master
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


async def ask(connection: Connection, *commands: Command) -> Any:
    """Send commands together, and return the last one's answer."""
    await connection.send_packed_command(connection.pack_commands(commands))
    return [await connection.read_response() for _ in commands][-1]


async def transact(connection: Connection, commands: Sequence[Command]) -> list[Any]:
    """Return the commands' answers, or none if a watched key has changed."""
    answers: list[Any] = await ask(connection, ("MULTI",), *commands, ("EXEC",)) or []
    for answer in answers:
        if isinstance(answer, RedisError):
            raise answer
    return answers


def _malformed(scheme: str) -> ConfigError:
    where = "HOST[:PORT],.../MASTER" if scheme.endswith("+sentinel") else "HOST[:PORT]"
    return ConfigError(
        f"the store's URL is malformed: expected {scheme if scheme in SCHEMES else 'redis'}://"
        f"[[USER]:PASSWORD@]{where}[/DB], with any / ? # [ ] in the password percent-encoded"
    )


def _listed(options: tuple[str, ...]) -> str:
    return f"only values for {', '.join(options)}" if options else "no options"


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
