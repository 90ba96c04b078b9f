"""Where records are kept: what the daemon asks of a store, and the one in memory."""

import asyncio
import dataclasses
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mobistream.discovery.messages import Record
from mobistream.protocol.addresses import Address

# Of all ids together. Keys cost nothing to make, and each could leave a record behind.
MAX_DETACHED = 100_000
TOKEN_SIZE = 8


class StoreFull(Exception):
    """The id has as many records as it may, and all are attached."""


@dataclass(frozen=True, slots=True)
class Replica:
    """One run of a daemon that shares its store."""

    token: bytes
    id: str
    addresses: tuple[Address, ...]  # at which the others can dial it


class Store(Protocol):
    """What one daemon holds and releases, and if the store is shared, what the others do.

    Heartbeats never reach a store. The daemon times the link, and calls `release` when it ends.
    """

    @property
    def problem(self) -> str | None:
        """Why the store is not healthy just now. It goes on serving from memory."""
        return None

    async def open(self, on_change: Callable[[str], None]) -> None:
        """From now on, call `on_change(id)` whenever an id's records may have changed."""

    async def aclose(self) -> None: ...

    async def get(self, id: str) -> tuple[Record, ...]: ...

    async def ids(self) -> Collection[str]:
        """Every id that has a record."""

    async def listing(self) -> list[tuple[str, Record, float]]:
        """Every id and record, with the Unix time at which that instance first registered."""

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        """Keep an attached record until it is released, or for `ttl` after this daemon's end.

        False, and no change, unless its serial is above that of the instance's present record.
        To keep the id within `limit` records, drop a detached one or raise `StoreFull`.
        """

    async def release(self, id: str, record: Record, lifetime: float) -> None:
        """Detach a record, and remove it after `lifetime`. If it was replaced, do nothing."""

    async def forget(self, id: str) -> None:
        """Remove all of an id's records."""

    # These answers are those of a store that is not shared.

    def introduce(self, id: str, addresses: Sequence[Address]) -> bytes:
        """Make this daemon known to the other replicas, and give its token."""
        return b""

    def replicas(self) -> Mapping[bytes, Replica]:
        """The others, by token."""
        return {}

    def holders(self, id: str, instance: bytes) -> Sequence[Replica]:
        """The other replicas to which that instance is attached."""
        return ()

    def ttls_elsewhere(self, id: str) -> Sequence[float]:
        """The ttls of that id's links to other replicas."""
        return ()


class MemoryStore(Store):
    """It keeps time by the event loop, which a step of the wall clock leaves alone."""

    def __init__(self) -> None:
        self._records: dict[str, dict[bytes, Record]] = {}
        self._since: dict[tuple[str, bytes], float] = {}
        self._expiries: OrderedDict[tuple[str, bytes], asyncio.TimerHandle] = OrderedDict()
        self._on_change: Callable[[str], None] = lambda id: None

    async def open(self, on_change: Callable[[str], None]) -> None:
        self._on_change = on_change

    async def aclose(self) -> None:
        for timer in self._expiries.values():
            timer.cancel()
        self._expiries.clear()
        self._records.clear()
        self._since.clear()

    async def get(self, id: str) -> tuple[Record, ...]:
        return tuple(self._records.get(id, {}).values())

    async def ids(self) -> Collection[str]:
        return list(self._records)

    async def listing(self) -> list[tuple[str, Record, float]]:
        return [(id, self._records[id][each], since) for (id, each), since in self._since.items()]

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        records = self._records.get(id, {})
        present = records.get(record.instance)
        if present and present.serial >= record.serial:
            return False
        if not present and len(records) >= limit:
            self._make_room(id)
        self._keep(id, record, ttl)
        return True

    async def release(self, id: str, record: Record, lifetime: float) -> None:
        if self._records.get(id, {}).get(record.instance) == record:
            self._detach(id, record, lifetime)

    async def forget(self, id: str) -> None:
        for instance in list(self._records.get(id, ())):
            self._remove(id, instance)

    def _make_room(self, id: str) -> None:
        oldest = next((each for each in self._records[id].values() if not each.attached), None)
        if oldest is None:
            raise StoreFull
        self._remove(id, oldest.instance)

    def _detach(self, id: str, record: Record, lifetime: float) -> None:
        if lifetime <= 0:
            self._remove(id, record.instance)
            return
        self._keep(id, dataclasses.replace(record, attached=False), lifetime)
        timer = asyncio.get_running_loop().call_later(lifetime, self._remove, id, record.instance)
        self._expiries[id, record.instance] = timer
        if len(self._expiries) > MAX_DETACHED:
            self._remove(*next(iter(self._expiries)))

    # Every change passes through one of these two.

    def _keep(self, id: str, record: Record, lifetime: float) -> None:
        self._records.setdefault(id, {})[record.instance] = record
        self._since.setdefault((id, record.instance), time.time())
        self._changed(id, record.instance)

    def _remove(self, id: str, instance: bytes) -> None:
        records = self._records.get(id, {})
        records.pop(instance, None)
        self._since.pop((id, instance), None)
        if not records:
            self._records.pop(id, None)
        self._changed(id, instance)

    def _changed(self, id: str, instance: bytes) -> None:
        if timer := self._expiries.pop((id, instance), None):
            timer.cancel()
        self._on_change(id)
