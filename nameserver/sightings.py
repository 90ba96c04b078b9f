"""When each member of a fleet was last seen, with its services, version and receipt."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Iterable
from math import inf

from mobistream.discovery import messages as m
from mobistream.protocol.codec import printable
from mobistream.protocol.mux_frames import MAX_SERVICES
from nameserver.store import Store

MAX_VERSION = 40
FRESH_FOR = 1.0  # what was read from a shared store, so that one listing takes one read


class Sightings:
    """They change far more often than they are read, so they are saved in batches.

    An unsaved one holds only what this daemon saw, as another replica may know the rest better.
    """

    def __init__(self, fleet: str, store: Store) -> None:
        self._fleet, self._store = fleet, store
        self._saved: dict[str, m.Sighting] = {}
        self._unsaved: dict[str, m.Sighting | None] = {}
        self._loaded_at = -inf
        self._lock = asyncio.Lock()

    def note(
        self,
        id: str,
        at: float,
        services: tuple[str, ...] = (),
        version: str = "",
        receipt: m.Receipt | None = None,
    ) -> None:
        sighting = m.Sighting(int(at), services, version, receipt)
        self._unsaved[id] = _merged(self._unsaved.get(id), sighting)

    async def note_publish(self, id: str, publish: m.Publish) -> None:
        # The version that a device serves with says more than that of a passing `connect`.
        served = await self._served_now(id)
        version = printable(publish.version, MAX_VERSION) if publish.services or not served else ""
        # A device's programs stop one by one, so one that offers nothing changes nothing.
        self.note(id, time.time(), served if publish.services else (), version)

    async def note_online(self, ids: Iterable[str]) -> None:
        for id in list(ids):
            if await self._is_online(id):
                self.note(id, time.time(), await self._served_now(id))

    def forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._saved.pop(id, None)
            self._unsaved[id] = None

    def save_again(self) -> None:
        """The store may have lost them. Its own still count, if it has any."""
        for id, sighting in self._saved.items():
            self.note(id, sighting.at)

    async def census(self, ids: Iterable[str]) -> m.Presences:
        async with self._lock:
            await self._load(FRESH_FOR)
        return m.Presences(tuple([await self._presence(id) for id in ids]))

    async def save(self) -> None:
        async with self._lock:
            unsaved = filter(None, self._unsaved.values())
            if not all(each.services and each.version and each.receipt for each in unsaved):
                await self._load(0.0)
            if not (noted := dict(self._unsaved)):
                return
            changes = {id: each and self._latest(id) for id, each in noted.items()}
            with contextlib.suppress(OSError):  # the store reports its own failures
                await self._store.save_sightings(self._fleet, changes)
                for id, sighting in changes.items():
                    if self._unsaved[id] is noted[id]:
                        del self._unsaved[id]
                    if sighting and self._unsaved.get(id, sighting):
                        self._saved[id] = sighting

    async def _load(self, fresh_for: float) -> None:
        clock = asyncio.get_running_loop().time
        may_be_old = self._store.is_shared and clock() >= self._loaded_at + fresh_for
        if self._loaded_at == -inf or (may_be_old and not self._store.problem):
            with contextlib.suppress(OSError):
                for id, stored in (await self._store.sightings(self._fleet)).items():
                    if self._unsaved.get(id, stored):  # or it is forgotten
                        self._saved[id] = _merged(self._saved.get(id), stored)
            self._loaded_at = clock()

    def _latest(self, id: str) -> m.Sighting | None:
        saved, unsaved = self._saved.get(id), self._unsaved.get(id)
        return _merged(saved, unsaved) if unsaved else saved

    async def _presence(self, id: str) -> m.Presence:
        online, sighting = await self._is_online(id), self._latest(id)
        if online:
            now = m.Sighting(int(time.time()), await self._served_now(id), "")
            sighting = dataclasses.replace(_merged(sighting, now), services=now.services)
        return m.Presence(online, sighting)

    async def _is_online(self, id: str) -> bool:
        return any(record.attached for record in await self._store.get(id))

    async def _served_now(self, id: str) -> tuple[str, ...]:
        records = await self._store.get(id)
        served = {service for record in records if record.attached for service in record.services}
        return tuple(sorted(served))[:MAX_SERVICES]


def _merged(old: m.Sighting | None, new: m.Sighting) -> m.Sighting:
    if not old:
        return new
    services, version = new.services or old.services, new.version or old.version
    return m.Sighting(max(old.at, new.at), services, version, new.receipt or old.receipt)
