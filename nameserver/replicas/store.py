"""The store that replicas share. Each answers from its own copy of all the records."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from mobistream.discovery.messages import Record
from mobistream.protocol.addresses import Address
from nameserver.replicas.exchange import Exchange, Timing
from nameserver.replicas.holdings import Holdings, Own
from nameserver.replicas.layout import Key
from nameserver.replicas.mirrors import Mirrors
from nameserver.replicas.url import Location
from nameserver.store import TOKEN_SIZE, Replica, Store


class RedisStore(Store):
    """No call waits for Redis, apart from one try on opening and one on closing.

    An instance may be attached to several replicas at once, so each keeps a row of its own.
    Its record is the row with the highest serial, and is attached if any row is.
    """

    def __init__(self, url: str, timing: Timing | None = None) -> None:
        self._location = Location.parse(url)
        self._timing = timing or Timing()
        self._merged: dict[str, tuple[Record, ...]] = {}

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change
        self._own = Own(self._merge, self._since)
        self._mirrors = Mirrors(self._merge, self._timing.lease)
        replica = Replica(os.urandom(TOKEN_SIZE), "", ())
        self._exchange = Exchange(self._location, self._timing, replica, self._own, self._mirrors)
        try:
            await self._exchange.first_try()
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self._exchange.aclose()
        await self._own.aclose()
        await self._mirrors.aclose()
        self._merged.clear()

    @property
    def problem(self) -> str | None:
        return self._exchange.problem

    async def get(self, id: str) -> tuple[Record, ...]:
        return self._merged.get(id, ())

    async def ids(self) -> Collection[str]:
        return list(self._merged)

    async def listing(self) -> list[tuple[str, Record, float]]:
        return [
            (id, record, self._since((id, record.instance)) or 0.0)
            for id, records in self._merged.items()
            for record in records
        ]

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        return await self._own.hold(id, record, ttl, limit)

    async def release(self, id: str, record: Record, lifetime: float) -> None:
        await self._own.release(id, record, lifetime)

    async def forget(self, id: str) -> None:
        """A replica that is running answers for its own holdings."""
        await self._own.forget(id)
        for mirror in list(self._mirrors.by_token.values()):
            if not mirror.alive:
                await mirror.forget(id)

    def introduce(self, id: str, addresses: Sequence[Address]) -> bytes:
        token = self._exchange.replica.token
        self._exchange.replica = Replica(token, id, tuple(addresses))
        self._own.due.set()
        return token

    def replicas(self) -> Mapping[bytes, Replica]:
        return {token: mirror.head.replica for token, mirror in self._mirrors.by_token.items()}

    def holders(self, id: str, instance: bytes) -> list[Replica]:
        return [
            mirror.head.replica
            for mirror in self._mirrors.by_token.values()
            if (record := mirror.of(id).get(instance)) and record.attached
        ]

    def ttls_elsewhere(self, id: str) -> list[float]:
        return [
            mirror.rows[id, instance].lifetime
            for mirror in self._mirrors.by_token.values()
            for instance, record in mirror.of(id).items()
            if record.attached
        ]

    def _all_holdings(self) -> Iterator[Holdings]:
        yield self._own
        yield from self._mirrors.by_token.values()

    def _since(self, key: Key) -> float | None:
        rows = (holdings.rows.get(key) for holdings in self._all_holdings())
        return min((row.since for row in rows if row), default=None)

    def _merge(self, id: str) -> None:
        found = [(each, record) for each in self._all_holdings() for record in each.of(id).values()]
        merged: dict[bytes, Record] = {}
        for holdings, record in sorted(found, key=lambda pair: -pair[1].serial):
            newest = merged.setdefault(record.instance, record)
            if record.attached and not newest.attached:
                merged[record.instance] = dataclasses.replace(newest, attached=True)
            elif not record.attached and record.serial < newest.serial:
                # Or it would come back when the newer one is withdrawn. Dropping merges again.
                holdings.drop(id, record.instance)
                return
        records = tuple(merged[instance] for instance in sorted(merged))
        if records != self._merged.get(id, ()):
            self._merged[id] = records
            if not records:
                del self._merged[id]
            self._on_change(id)
