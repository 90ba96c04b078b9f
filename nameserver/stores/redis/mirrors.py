"""Our copies of the other replicas' records, and deciding when a replica counts as dead."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from nameserver.stores.memory import MemoryStore, Row
from nameserver.stores.redis import layout
from nameserver.stores.redis.layout import Gone, Head

ROWS_A_TURN = 256  # how many rows to load before the event loop gets a turn


class Mirror(MemoryStore):
    """Another replica's records, as of its write `head`."""

    def __init__(self, on_change: Callable[[str], None], head: Head) -> None:
        super().__init__(on_change)
        self.head = head
        self.sequence = 0  # of the last write that we have applied in full
        self.alive = True
        self.silent_for = 0.0  # counts only the time in which we could have heard from it

    @property
    def is_expired(self) -> bool:
        return not self.alive and not self._rows and self.silent_for > self.head.keep

    def apply(self, changes: Iterable[Row | Gone]) -> None:
        for change in changes:
            if isinstance(change, Gone):
                self.remove(change.id, change.instance)
            elif change.record.attached and self.alive:
                self._put(change.id, change.record, change.lifetime, change.since)
            else:
                lifetime = change.time_left(self.head.clock) - self.silent_for
                self._detach(change.id, change.record, lifetime, change.since)

    def mark_dead(self) -> None:
        """The replica has gone, so its records are detached."""
        self.alive = False
        self.apply([row for row in self.rows() if row.record.attached])


class Mirrors:
    """A mirror ignores older writes, so nothing is lost if Redis comes back empty or stale."""

    def __init__(self, on_change: Callable[[str], None], lease: float) -> None:
        self._by_token: dict[bytes, Mirror] = {}
        self._on_change = on_change
        self._lease = lease

    def __iter__(self) -> Iterator[Mirror]:
        return iter(list(self._by_token.values()))

    def __contains__(self, token: bytes) -> bool:
        return token in self._by_token

    def apply(self, head: Head, changes: list[Row | Gone]) -> bool:
        """Apply one write. Return False if we have missed one, and need the whole hash."""
        mirror = self._by_token.get(head.replica.token)
        if mirror and head.sequence <= mirror.sequence:
            return True
        if not (mirror and mirror.alive and head.sequence == mirror.sequence + 1):
            return False
        mirror.head, mirror.sequence, mirror.silent_for = head, head.sequence, 0.0
        mirror.apply(changes)
        if head.last:
            mirror.mark_dead()
        return True

    async def load(self, fields: dict[bytes, bytes], time_left: float) -> None:
        """Apply a whole hash, which Redis will keep for `time_left`."""
        head, _ = layout.decode_update(fields.pop(layout.HEAD, b""))
        mirror = self._by_token.setdefault(head.replica.token, Mirror(self._on_change, head))
        if head.sequence <= mirror.sequence:
            return
        mirror.head, mirror.silent_for = head, max(head.keep - time_left, 0.0)
        mirror.alive = not head.last and mirror.silent_for < self._lease
        values, missing = list(fields.values()), {row.key for row in mirror.rows()}
        for start in range(0, len(values), ROWS_A_TURN):
            rows = layout.decode_rows(values[start : start + ROWS_A_TURN])
            mirror.apply(rows)
            missing -= {row.key for row in rows if isinstance(row, Row)}
            await asyncio.sleep(0)
        mirror.apply(Gone(*key) for key in missing)
        mirror.sequence = head.sequence

    def renew_leases(self) -> None:
        """Call this after an outage of Redis, during which the others could not write either."""
        for mirror in self._by_token.values():
            if mirror.alive:
                mirror.silent_for = 0.0

    async def age(self, seconds: float) -> None:
        """Count `seconds` in which Redis worked, and notice the replicas that have gone silent."""
        for token, mirror in list(self._by_token.items()):
            mirror.silent_for += seconds
            if mirror.alive and mirror.silent_for > self._lease:
                mirror.mark_dead()
            elif mirror.is_expired:
                await self._by_token.pop(token).aclose()

    async def aclose(self) -> None:
        while self._by_token:
            await self._by_token.popitem()[1].aclose()
