"""The store that replicas share. Each replica answers from its copy of all the records."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from mobistream.discovery.messages import Record, Sighting
from mobistream.protocol.addresses import Address
from nameserver.store import Replica
from nameserver.stores.memory import Key, MemoryStore, Row
from nameserver.stores.redis.connection import Connector, Location
from nameserver.stores.redis.fleets import Fleets
from nameserver.stores.redis.mirrors import Mirrors
from nameserver.stores.redis.replication import Replicator, Timing


class RedisStore(MemoryStore):
    """Its own rows are those of this replica's links. Answers merge them with the mirrors' rows.

    An instance may be attached to several replicas at once, so each may have a row for it. Its
    record is the row with the highest serial, and is attached if any row is.

    Only the calls about fleets wait for Redis, apart from one try on opening and one on closing.
    """

    def __init__(self, url: str, timing: Timing | None = None) -> None:
        super().__init__(self._merge)
        self._location = Location.parse(url)
        self._timing = timing or Timing()
        self._merged: dict[str, tuple[Record, ...]] = {}

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_merged_change = on_change
        self._mirrors = Mirrors(self._merge, self._timing.lease)
        connector = Connector(self._location, self._timing.timeout)
        self._fleets = Fleets(self._location, connector, self._timing.fleet_timeout)
        self._replicator = Replicator(
            self._location, connector, self._timing, self.rows, self._mirrors
        )
        try:
            await self._replicator.wait_for_first_try()
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self._replicator.aclose()
        await self._fleets.aclose()
        await super().aclose()
        await self._mirrors.aclose()
        self._merged.clear()

    @property
    def problem(self) -> str | None:
        return self._replicator.problem

    async def get(self, id: str) -> tuple[Record, ...]:
        return self._merged.get(id, ())

    async def ids(self) -> Collection[str]:
        return list(self._merged)

    async def listing(self) -> list[tuple[str, Record, float]]:
        return [
            (id, record, self._since(id, record.instance))
            for id, records in self._merged.items()
            for record in records
        ]

    async def forget(self, id: str) -> None:
        """A running replica removes its own rows, so we remove only ours and dead replicas'."""
        await super().forget(id)
        for mirror in self._mirrors:
            if not mirror.alive:
                await mirror.forget(id)

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        return await self._fleets.read_roster(fleet, start)

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        return await self._fleets.append_roster(fleet, at, *entries)

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        return await self._fleets.sightings(fleet)

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        await self._fleets.save_sightings(fleet, changes)

    @property
    def is_shared(self) -> bool:
        return True

    def introduce(self, id: str, addresses: Sequence[Address]) -> bytes:
        return self._replicator.introduce(id, addresses)

    def replicas(self) -> Mapping[bytes, Replica]:
        replicas = [mirror.head.replica for mirror in self._mirrors]
        return {replica.token: replica for replica in replicas}

    def holders(self, id: str, instance: bytes) -> list[Replica]:
        return [
            mirror.head.replica
            for mirror in self._mirrors
            if (row := mirror.row(id, instance)) and row.record.attached
        ]

    def ttls_elsewhere(self, id: str) -> list[float]:
        rows = (row for mirror in self._mirrors for row in mirror.rows_of(id))
        return [row.lifetime for row in rows if row.record.attached]

    def _now(self) -> float:
        return asyncio.get_running_loop().time()

    def _since(self, id: str, instance: bytes) -> float:
        rows = (store.row(id, instance) for store in (self, *self._mirrors))
        return min((row.since for row in rows if row), default=time.time())

    def _changed(self, key: Key, row: Row | None) -> None:
        self._replicator.note_change(key, row)
        super()._changed(key, row)

    def _merge(self, id: str) -> None:
        stores = self, *self._mirrors
        found = [(store, row.record) for store in stores for row in store.rows_of(id)]
        merged: dict[bytes, Record] = {}
        for store, record in sorted(found, key=lambda pair: -pair[1].serial):
            newest = merged.setdefault(record.instance, record)
            if record.attached and not newest.attached:
                merged[record.instance] = dataclasses.replace(newest, attached=True)
            elif not record.attached and record.serial < newest.serial:
                # If it stayed, it would come back when the newer one is withdrawn.
                store.remove(id, record.instance)  # this calls `_merge` again
                return
        records = tuple(merged[instance] for instance in sorted(merged))
        if records != self._merged.get(id, ()):
            self._merged[id] = records
            if not records:
                del self._merged[id]
            self._on_merged_change(id)
