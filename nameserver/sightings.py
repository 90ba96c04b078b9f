"""When each member of a fleet was last seen, with its services and version."""

import asyncio
import contextlib
import dataclasses
import time
from math import inf

from mobistream.discovery import messages as m
from mobistream.protocol.codec import printable
from mobistream.protocol.mux_frames import MAX_SERVICES
from nameserver.store import Store

MAX_VERSION = 40


class Sightings:
    """They change far more often than they are read, so they are saved in batches."""

    def __init__(self, fleet: str, store: Store) -> None:
        self._fleet, self._store = fleet, store
        self._latest: dict[str, m.Sighting] = {}
        self._unsaved: dict[str, m.Sighting | None] = {}
        self._loaded_at = -inf

    async def note(self, id: str, publish: m.Publish | None = None) -> None:
        sighting = self._latest.get(id) or m.Sighting(0, (), "")
        # What a device serves, and with which version, says more than a passing `connect`.
        if publish and (publish.services or not await self._served_now(id)):
            version = printable(publish.version, MAX_VERSION)
            sighting = m.Sighting(0, publish.services or sighting.services, version)
        self._latest[id] = self._unsaved[id] = dataclasses.replace(sighting, at=int(time.time()))

    def forget(self, id: str) -> None:
        self._latest.pop(id, None)
        self._unsaved[id] = None

    async def presence(self, id: str) -> m.Presence:
        online, sighting = await self.is_online(id), self._latest.get(id)
        if online:
            services = tuple(sorted(await self._served_now(id)))[:MAX_SERVICES]
            sighting = m.Sighting(int(time.time()), services, sighting.version if sighting else "")
        return m.Presence(online, sighting)

    async def is_online(self, id: str) -> bool:
        return any(record.attached for record in await self._store.get(id))

    async def load(self) -> None:
        now = asyncio.get_running_loop().time()
        if self._loaded_at == -inf or (self._store.is_shared and now > self._loaded_at + 1):
            with contextlib.suppress(OSError):  # the store reports its own failures
                stored = {**await self._store.sightings(self._fleet), **self._unsaved}
                self._latest = {id: each for id, each in stored.items() if each}
                self._loaded_at = now

    async def save(self) -> None:
        if changes := dict(self._unsaved):
            with contextlib.suppress(OSError):
                await self._store.save_sightings(self._fleet, changes)
                for id, saved in changes.items():
                    if self._unsaved.get(id) is saved:
                        self._unsaved.pop(id, None)

    async def _served_now(self, id: str) -> set[str]:
        records = await self._store.get(id)
        return {service for record in records if record.attached for service in record.services}
