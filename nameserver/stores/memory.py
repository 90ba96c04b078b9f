"""The store in memory, on which the other stores build."""

import asyncio
import dataclasses
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from mobistream.discovery.messages import Record, Sighting
from nameserver.store import Store, StoreFull

# For all ids together. Anyone can make new keys, and each could leave a record behind.
MAX_DETACHED = 100_000

Key = tuple[str, bytes]  # an id and an instance


@dataclass(frozen=True, slots=True)
class Row:
    """A record as it is stored. These fields, in this order, are part of the Redis layout."""

    id: str
    record: Record
    lifetime: float  # in seconds: the ttl, or if detached, what was left of it
    written: float  # by the clock of the store that wrote it
    since: float  # the Unix time of the instance's first publish

    @property
    def key(self) -> Key:
        return self.id, self.record.instance

    def time_left(self, now: float) -> float:
        """Heartbeats are not stored, so a record that was attached gets its whole ttl again."""
        return self.lifetime - (0.0 if self.record.attached else max(now - self.written, 0.0))


Changes = Mapping[Key, Row | None]  # None removes the row


class MemoryStore(Store):
    """Records expire by the event loop's clock, so a step of the wall clock changes nothing."""

    def __init__(self, on_change: Callable[[str], None] = lambda id: None) -> None:
        self._rows: dict[str, dict[bytes, Row]] = {}  # by id and instance
        self._expiries: OrderedDict[Key, asyncio.TimerHandle] = OrderedDict()
        self._on_change = on_change
        self._rosters: dict[str, list[bytes]] = {}
        self._sightings: dict[str, dict[str, Sighting]] = {}

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change

    async def aclose(self) -> None:
        for timer in self._expiries.values():
            timer.cancel()
        self._expiries.clear()
        self._rows.clear()

    async def get(self, id: str) -> tuple[Record, ...]:
        return tuple(row.record for row in self.rows_of(id))

    async def ids(self) -> Collection[str]:
        return list(self._rows)

    async def listing(self) -> list[tuple[str, Record, float]]:
        return [(row.id, row.record, row.since) for row in self.rows()]

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        present = self.row(id, record.instance)
        if present and present.record.serial >= record.serial:
            return False
        if not present and len(self.rows_of(id)) >= limit:
            self._make_room(id)
        self._put(id, record, ttl, self._since(id, record.instance))
        return True

    async def release(self, id: str, record: Record, lifetime: float) -> None:
        if (present := self.row(id, record.instance)) and present.record == record:
            self._detach(id, record, lifetime, self._since(id, record.instance))

    async def forget(self, id: str) -> None:
        for row in list(self.rows_of(id)):
            self.remove(*row.key)

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        return self._rosters.get(fleet, [])[max(start, 0) :]

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        roster = self._rosters.setdefault(fleet, [])
        if fits := len(roster) == at:
            roster += entries
        return fits

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        return dict(self._sightings.get(fleet, {}))

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        sightings = self._sightings.setdefault(fleet, {})
        for id, sighting in changes.items():
            if sighting:
                sightings[id] = sighting
            else:
                sightings.pop(id, None)

    def row(self, id: str, instance: bytes) -> Row | None:
        return self._rows.get(id, {}).get(instance)

    def rows_of(self, id: str) -> Collection[Row]:
        return self._rows.get(id, {}).values()

    def rows(self) -> Iterator[Row]:
        return (row for rows in self._rows.values() for row in rows.values())

    def remove(self, id: str, instance: bytes) -> None:
        self._rows.get(id, {}).pop(instance, None)
        if not self._rows.get(id):
            self._rows.pop(id, None)
        self._changed((id, instance), None)

    def _put(self, id: str, record: Record, lifetime: float, since: float) -> None:
        row = Row(id, record, float(lifetime), self._now(), since)
        self._rows.setdefault(id, {})[record.instance] = row
        self._changed(row.key, row)

    def _detach(self, id: str, record: Record, lifetime: float, since: float) -> None:
        if lifetime <= 0:
            self.remove(id, record.instance)
            return
        self._put(id, dataclasses.replace(record, attached=False), lifetime, since)
        timer = asyncio.get_running_loop().call_later(lifetime, self.remove, id, record.instance)
        self._expiries[id, record.instance] = timer
        if len(self._expiries) > MAX_DETACHED:
            self.remove(*next(iter(self._expiries)))

    def _make_room(self, id: str) -> None:
        oldest = next((row for row in self.rows_of(id) if not row.record.attached), None)
        if oldest is None:
            raise StoreFull
        self.remove(*oldest.key)

    # What other stores override

    def _now(self) -> float:
        return time.time()

    def _since(self, id: str, instance: bytes) -> float:
        return row.since if (row := self.row(id, instance)) else time.time()

    def _changed(self, key: Key, row: Row | None) -> None:
        """Every change ends here. Call this last, because `on_change` may make another change."""
        if timer := self._expiries.pop(key, None):
            timer.cancel()
        self._on_change(key[0])
