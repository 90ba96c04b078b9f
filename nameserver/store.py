"""The interface between the daemon and the stores in `nameserver.stores`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from mobistream.discovery.messages import Record, Sighting
from mobistream.protocol.addresses import Address

TOKEN_SIZE = 8  # of a replica's token


class StoreFull(Exception):
    """The id has as many records as it may, and all are attached."""


@dataclass(frozen=True, slots=True)
class Replica:
    """One run of a daemon that shares its store."""

    token: bytes
    id: str
    addresses: tuple[Address, ...]  # at which the others can dial it


class Store(Protocol):
    """The records of this daemon's links and, in a shared store, those of other replicas.

    Heartbeats never reach a store. The daemon times the link, and calls `release` when it ends.
    """

    @property
    def problem(self) -> str | None:
        """Why the store is failing, or None. A failing store goes on serving from memory."""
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

        Return False, and change nothing, unless its serial is above that of the stored record.
        To keep the id within `limit` records, drop a detached one or raise `StoreFull`.
        """

    async def release(self, id: str, record: Record, lifetime: float) -> None:
        """Detach a record, and remove it after `lifetime`. If it was replaced, do nothing."""

    async def forget(self, id: str) -> None:
        """Remove all of an id's records."""

    # Fleets, each known by its founder's id. A failing store raises `OSError` from these.

    async def read_roster(self, fleet: str, start: int) -> list[bytes]:
        """The roster's entries from position `start`, as they were appended."""

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        """Store all durably if the roster has just `at` entries, and say whether it had."""

    async def sightings(self, fleet: str) -> Mapping[str, Sighting]:
        """The latest of each member, by id."""

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        """Replace the sightings of these ids. None removes one."""

    # A store that is not shared keeps these defaults.

    @property
    def is_shared(self) -> bool:
        """May others append to its rosters?"""
        return False

    def introduce(self, id: str, addresses: Sequence[Address]) -> bytes:
        """Make this daemon known to the other replicas, and return its token."""
        return b""

    def replicas(self) -> Mapping[bytes, Replica]:
        """The other replicas, by token."""
        return {}

    def holders(self, id: str, instance: bytes) -> Sequence[Replica]:
        """The other replicas to which that instance is attached."""
        return ()

    def ttls_elsewhere(self, id: str) -> Sequence[float]:
        """The ttls of that id's links to other replicas."""
        return ()
