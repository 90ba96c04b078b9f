"""The records that one replica's links have published: our own, and our copies of the others'."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping

from mobistream.discovery.messages import Record
from nameserver.replicas.layout import Gone, Head, Key, Row
from nameserver.store import MemoryStore


class Holdings(MemoryStore):
    def __init__(self, on_change: Callable[[str], None]) -> None:
        super().__init__()
        self.rows: dict[Key, Row] = {}
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()

    def of(self, id: str) -> Mapping[bytes, Record]:
        return self._records.get(id, {})

    def drop(self, id: str, instance: bytes) -> None:
        self._remove(id, instance)

    # The row comes first, because whoever hears of a change may make another.

    def _keep(self, id: str, record: Record, lifetime: float) -> None:
        key = id, record.instance
        self._note(key, Row(id, record, float(lifetime), self._loop.time(), self._since[key]))
        super()._keep(id, record, lifetime)

    def _remove(self, id: str, instance: bytes) -> None:
        self._note((id, instance), None)
        super()._remove(id, instance)

    def _note(self, key: Key, row: Row | None) -> None:
        if row:
            self.rows[key] = row
        else:
            self.rows.pop(key, None)


class Own(Holdings):
    """The truth about this replica's links. Redis only ever has a copy."""

    def __init__(
        self, on_change: Callable[[str], None], known_since: Callable[[Key], float | None]
    ) -> None:
        super().__init__(on_change)
        self.due = asyncio.Event()
        self.longest_lifetime = 0.0
        self._known_since = known_since
        self._unsent: dict[Key, Row | None] | None = None  # None until there is a copy to update

    def take_changes(self, *, whole: bool) -> Mapping[Key, Row | None]:
        changes, self._unsent = self._unsent, {}
        self.due.clear()
        return self.rows if whole or changes is None else changes

    def forget_changes(self) -> None:
        """Until the next `take_changes`, so that an outage piles nothing up."""
        self._unsent = None

    def _keep(self, id: str, record: Record, lifetime: float) -> None:
        key = id, record.instance
        self._since[key] = self._known_since(key) or time.time()
        self.longest_lifetime = max(self.longest_lifetime, lifetime)
        super()._keep(id, record, lifetime)

    def _note(self, key: Key, row: Row | None) -> None:
        super()._note(key, row)
        if self._unsent is not None:
            self._unsent[key] = row
            self.due.set()


class Mirror(Holdings):
    """Another replica's holdings, as of its write `head`."""

    def __init__(self, on_change: Callable[[str], None], head: Head) -> None:
        super().__init__(on_change)
        self.head = head
        self.sequence = 0  # of the last write that we hold all of
        self.alive = True
        self.silent_for = 0.0  # counts only the time in which we would have heard it

    def apply(self, changes: Iterable[Row | Gone]) -> None:
        for change in changes:
            if isinstance(change, Gone):
                self._remove(change.id, change.instance)
            else:
                self._take(change)

    def lapse(self) -> None:
        """The replica has gone, and its links with it."""
        self.alive = False
        self.apply([row for row in self.rows.values() if row.record.attached])

    def _take(self, row: Row) -> None:
        self._since[row.id, row.record.instance] = row.since
        if row.record.attached and self.alive:
            self._keep(row.id, row.record, row.lifetime)
        else:
            age = 0.0 if row.record.attached else self.head.clock - row.written
            self._detach(row.id, row.record, row.lifetime - age - self.silent_for)
