"""Fleets' rosters and sightings. Replicas all write the same keys, so each call waits for Redis."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from redis import exceptions
from redis.asyncio import Connection

from mobistream import log
from mobistream.discovery.messages import Sighting
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import ProtocolError, decode, pack
from nameserver.stores.redis import layout
from nameserver.stores.redis.connection import FAILURES, Connector, Location, ask, transact
from nameserver.stores.redis.layout import Command

PAGE = 1000  # items in a request. Each request has its own timeout, so size causes no failure.


class Fleets:
    """One connection, to the master that `connector` last found. Any failure is an `OSError`."""

    def __init__(self, location: Location, connector: Connector, timeout: float) -> None:
        self._location, self._connector, self._timeout = location, connector, timeout
        self._lock = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()
        self._master: Address | None = None  # None while there is no connection
        self._connection: Connection
        self._closed = False

    async def aclose(self) -> None:
        self._closed = True
        async with self._lock:
            await self._disconnect()

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        entries: list[bytes] = []
        while True:
            at = max(start, 0) + len(entries)
            async with self._request():
                page = await self._ask(("LRANGE", layout.roster_of(fleet), at, at + PAGE - 1))
            entries += page
            if len(page) < PAGE:
                return entries

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        name = layout.roster_of(fleet)
        async with self._request():
            while await self._ask(("WATCH", name), ("LLEN", name)) == at:
                # Never sent twice, because the first may have been carried out.
                if await transact(self._connection, [("RPUSH", name, *entries)]):
                    return True
            await self._ask(("UNWATCH",))
        return False

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        name, cursor, cause = layout.sightings_of(fleet), b"0", None
        found: dict[str, Sighting] = {}
        while True:
            async with self._request():
                cursor, flat = await self._ask(("HSCAN", name, cursor, "COUNT", PAGE))
            for id, value in zip(flat[::2], flat[1::2], strict=True):
                try:
                    found[id.decode()] = decode(Sighting, value)
                except (ProtocolError, UnicodeError) as error:
                    cause = str(error)
            if cursor == b"0":
                break
        if cause:
            log.warning("store entry ignored", cause=cause)
        return found

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        name, items = layout.sightings_of(fleet), list(changes.items())
        for start in range(0, len(items), PAGE):
            page = items[start : start + PAGE]
            commands: list[Command] = []
            if kept := [part for id, each in page if each for part in (id, pack(each))]:
                commands.append(("HSET", name, *kept))
            if gone := [id for id, each in page if each is None]:
                commands.append(("HDEL", name, *gone))
            async with self._request():
                await self._ask(*commands)

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        """Sole use of the connection. The timeout includes the wait for it."""
        try:
            async with asyncio.timeout(self._timeout), self._lock:
                try:
                    yield
                except BaseException:
                    await self._disconnect()  # or the next request would get this one's answer
                    raise
        except FAILURES as error:
            raise OSError(f"Redis is unusable: {self._location.explain(error)}") from None

    async def _ask(self, *commands: Command) -> Any:
        """Send commands that are safe to repeat, as Redis may have closed an idle connection."""
        if self._closed:
            raise ConnectionError("the store is closed")
        master = self._connector.last_master()
        if master == self._master:
            with contextlib.suppress(exceptions.ConnectionError):
                return await ask(self._connection, *commands)
        await self._disconnect()
        self._connection = await self._stack.enter_async_context(self._connector.connect(master))
        self._master = master
        return await ask(self._connection, *commands)

    async def _disconnect(self) -> None:
        self._master = None
        await self._stack.aclose()
