"""The table of records, from which the daemon answers, and the store, which persists it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mobistream.discovery.messages import Record, Sighting
from mobistream.protocol.addresses import Address
from nameserver.limits import Refusal, loop_time

REDIS_SCHEMES = "redis", "rediss", "redis+sentinel", "rediss+sentinel"
REPLICA_TOKEN_SIZE = 8
# Anyone can make new keys, and each could leave a record behind. So this counts all ids together.
MAX_DETACHED = 100_000

# A row's key is its id and its instance. Among changes, None removes the row.
Key = tuple[str, bytes]
Changes = dict[Key, "Row | None"]


@dataclass(frozen=True, slots=True)
class Row:
    """A record as it is stored. These fields, in this order, are part of the Redis layout.

    `lifetime` is the ttl in seconds or, if the record is detached, what was left of it at the
    time `written`. `since` is the Unix time of the instance's first publish.
    """

    id: str
    record: Record
    lifetime: float
    written: float
    since: float

    @property
    def key(self) -> Key:
        return self.id, self.record.instance

    def time_left(self, now: float) -> float:
        """Heartbeats are not stored, so a record that was attached gets its whole ttl again."""
        return self.lifetime - (0.0 if self.record.attached else max(now - self.written, 0.0))


@dataclass(frozen=True, slots=True)
class Replica:
    """One run of a daemon that shares its store, with the addresses at which others dial it."""

    token: bytes
    id: str
    addresses: tuple[Address, ...]


class RowHolder:
    """A daemon that has rows in the table. It is another `replica`, or else this daemon."""

    def __init__(self, replica: Replica | None = None) -> None:
        self.replica = replica
        self.alive = True
        self.expiries: OrderedDict[Key, asyncio.TimerHandle] = OrderedDict()


class RecordTable:
    """Owns the records of this daemon's links, and copies of those of other replicas.

    An instance may be attached to several replicas at once, so each may hold a row for it. Its
    record is the row with the highest serial, and is attached if any row is. `on_change(id)` is
    called whenever one of an id's records changes.

    Rows expire by the event loop's clock, so a step of the wall clock changes nothing. Heartbeats
    never get here: the daemon times each link, and calls `release` when it ends.
    """

    def __init__(self, store: "Store", on_change: Callable[[str], None]) -> None:
        self.store = store
        self.own = RowHolder()
        self._on_change = on_change
        self._by_id: dict[str, dict[bytes, dict[RowHolder, Row]]] = {}

    async def open(self) -> None:
        await self.store.open(self)

    async def aclose(self) -> None:
        try:
            await self.store.aclose()
        finally:
            for holder in {holder for _, rows in self._instances() for holder in rows}:
                while holder.expiries:
                    holder.expiries.popitem()[1].cancel()
            self._by_id.clear()

    def ids(self) -> list[str]:
        return list(self._by_id)

    def get(self, id: str) -> tuple[Record, ...]:
        return tuple(map(_record_of, self._by_id.get(id, {}).values()))

    def listing(self) -> list[tuple[str, Record, float]]:
        """Every id and record, with the Unix time at which that instance first registered."""
        return [(id, _record_of(rows), _since(rows)) for id, rows in self._instances()]

    def ttls(self, id: str) -> list[float]:
        """The ttls of the id's links, at every replica."""
        rows = (row for rows in self._by_id.get(id, {}).values() for row in rows.values())
        return [row.lifetime for row in rows if row.record.attached]

    def replicas_with(self, id: str, instance: bytes) -> list[Replica]:
        """The other replicas to which that instance is attached."""
        rows = self._rows_at(id, instance).items()
        return [holder.replica for holder, row in rows if holder.replica and row.record.attached]

    def rows_of(self, holder: RowHolder) -> list[Row]:
        return [rows[holder] for _, rows in self._instances() if holder in rows]

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        """Keep an attached record until it is released, or for `ttl` after this daemon's end.

        Return False, and change nothing, unless its serial is above that of our stored record.
        To keep the id within `limit` records, drop a detached one or raise `Refusal`.
        """
        rows = self._rows_at(id, record.instance)
        if self.own not in rows:
            self._make_room(id, limit)
        elif rows[self.own].record.serial >= record.serial:
            return False
        self.put(self.own, Row(id, record, float(ttl), loop_time(), _since(rows)))
        await self.store.flush()
        return True

    def release(self, id: str, record: Record, lifetime: float) -> None:
        """Detach our record, and remove it after `lifetime`. If it was replaced, do nothing."""
        rows = self._rows_at(id, record.instance)
        if (row := rows.get(self.own)) and row.record == record:
            self.put_detached(self.own, replace(row, since=_since(rows)), lifetime)

    def forget(self, id: str) -> None:
        """Remove an id's rows, except those of a running replica, which removes its own."""
        for instance, rows in list(self._by_id.get(id, {}).items()):
            for holder in [each for each in rows if each is self.own or not each.alive]:
                self.remove(holder, (id, instance))

    def put(self, holder: RowHolder, row: Row) -> None:
        self._change(holder, row.key, row)
        if len(holder.expiries) > MAX_DETACHED:
            self.remove(holder, next(iter(holder.expiries)))

    def put_detached(self, holder: RowHolder, row: Row, lifetime: float) -> None:
        if lifetime > 0:
            record = replace(row.record, attached=False)
            self.put(holder, Row(row.id, record, float(lifetime), loop_time(), row.since))
        else:
            self.remove(holder, row.key)

    def remove(self, holder: RowHolder, key: Key) -> None:
        self._change(holder, key, None)

    def _instances(self) -> Iterator[tuple[str, dict[RowHolder, Row]]]:
        return ((id, rows) for id, instances in self._by_id.items() for rows in instances.values())

    def _rows_at(self, id: str, instance: bytes) -> dict[RowHolder, Row]:
        return self._by_id.get(id, {}).get(instance, {})

    def _make_room(self, id: str, limit: int) -> None:
        own = [rows[self.own] for rows in self._by_id.get(id, {}).values() if self.own in rows]
        if len(own) >= limit:
            if not (oldest := next((row for row in own if not row.record.attached), None)):
                raise Refusal(f"this id has {limit} instances attached, which is the limit")
            self.remove(self.own, oldest.key)

    def _change(self, holder: RowHolder, key: Key, row: Row | None) -> None:
        id, instance = key
        rows = self._by_id.setdefault(id, {}).setdefault(instance, {})
        before = _record_of(rows) if rows else None
        self._write(holder, key, row)
        after = _record_of(rows) if rows else None
        if after:
            # If an older detached row stayed, it would come back when the newer one is withdrawn.
            for other, each in list(rows.items()):
                if not each.record.attached and each.record.serial < after.serial:
                    self._write(other, key, None)
        else:
            del self._by_id[id][instance]
            if not self._by_id[id]:
                del self._by_id[id]
        if after != before:
            self._on_change(id)

    def _write(self, holder: RowHolder, key: Key, row: Row | None) -> None:
        if timer := holder.expiries.pop(key, None):
            timer.cancel()
        if row:
            self._rows_at(*key)[holder] = row
        else:
            self._rows_at(*key).pop(holder, None)
        if row and not row.record.attached:
            loop = asyncio.get_running_loop()
            holder.expiries[key] = loop.call_later(row.lifetime, self.remove, holder, key)
        if holder is self.own:
            self.store.save(key, row)


def _record_of(rows: Mapping[RowHolder, Row]) -> Record:
    newest, *others = (row.record for row in rows.values())
    for other in others:
        attached = newest.attached or other.attached
        newest = replace(other if other.serial > newest.serial else newest, attached=attached)
    return newest


def _since(rows: Mapping[RowHolder, Row]) -> float:
    return min((row.since for row in rows.values()), default=time.time())


class Store:
    """Persists the table's own rows, and each fleet's roster and sightings.

    This base class persists nothing, and keeps fleets in memory. A fleet is known by its founder's
    id. While a store is failing, `problem` says why, and its calls about fleets raise `OSError`.
    """

    problem: str | None = None
    # Other replicas may append to the rosters of a shared store.
    is_shared = False
    replica = Replica(b"", "", ())

    def __init__(self) -> None:
        self._rosters: dict[str, list[bytes]] = {}
        self._sightings: dict[str, dict[str, Sighting]] = {}

    async def open(self, table: RecordTable) -> None:
        """Put the stored rows in `table`. A shared store goes on putting other replicas' there."""

    async def aclose(self) -> None:
        """Write what is left."""

    def save(self, key: Key, row: Row | None) -> None:
        """Queue a change for writing."""

    async def flush(self) -> None:
        """Wait until what was saved may be acknowledged."""

    def introduce(self, id: str, addresses: Sequence[Address]) -> None:
        """Make this daemon known to the other replicas, as `replica`."""

    def replicas(self) -> Mapping[bytes, Replica]:
        """The other replicas, by token."""
        return {}

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        """The roster's entries from position `start`, as they were appended."""
        return self._rosters.get(fleet, [])[max(start, 0) :]

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        """Store all durably if the roster has just `at` entries, and say whether it had."""
        roster = self._rosters.setdefault(fleet, [])
        if fits := len(roster) == at:
            roster += entries
        return fits

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        """The latest sighting of each member, by id."""
        return dict(self._sightings.get(fleet, {}))

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        """Replace the sightings of these ids. None removes one."""
        merged = {**self._sightings.get(fleet, {}), **changes}
        self._sightings[fleet] = {id: each for id, each in merged.items() if each}
