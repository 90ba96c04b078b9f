"""The default store: the one in memory, with each change copied to a SQLite file."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

from mobistream import log
from mobistream.discovery.messages import Record
from nameserver import database
from nameserver.database import Row
from nameserver.store import MemoryStore

RETRY_AFTER = 1.0


class SqliteStore(MemoryStore):
    """Look-ups and watchers never wait for the disk. A thread writes the changes in batches."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).resolve()
        self._unsaved: dict[tuple[str, bytes], Row | None] = {}
        self._saved = asyncio.Event()  # set once what is now unsaved has been written
        self._due = asyncio.Event()
        self._problem: str | None = None
        self._closing = False

    @property
    def problem(self) -> str | None:
        return self._problem

    async def open(self, on_change: Callable[[str], None]) -> None:
        rows = database.read(self.path)
        self._writer = database.Writer(self.path)
        self._closing = False
        self._saving = asyncio.create_task(self._keep_saving())
        self._due.set()  # so that a full disk shows at once
        for row in rows:
            self._since[row.id, row.record.instance] = row.since
            self._detach(row.id, row.record, _time_left(row))
        await super().open(on_change)

    async def aclose(self) -> None:
        await super().aclose()
        self._closing = True
        self._due.set()
        await asyncio.shield(self._saving)

    async def hold(self, id: str, record: Record, ttl: float, limit: int) -> bool:
        held = await super().hold(id, record, ttl, limit)
        if held and not self._problem:
            await self._saved.wait()  # so that whatever was acknowledged survives a crash
        return held

    def _keep(self, id: str, record: Record, lifetime: float) -> None:
        super()._keep(id, record, lifetime)
        key = id, record.instance
        self._unsaved[key] = Row(id, record, lifetime, time.time(), self._since[key])
        self._due.set()

    def _remove(self, id: str, instance: bytes) -> None:
        super()._remove(id, instance)
        self._unsaved[id, instance] = None
        self._due.set()

    async def _keep_saving(self) -> None:
        last = False
        while not last:
            await self._due.wait()
            self._due.clear()
            last = self._closing
            await self._save()
            if self._problem and not self._closing:
                await asyncio.sleep(RETRY_AFTER)
                self._due.set()
        self._writer.close()

    async def _save(self) -> None:
        batch, self._unsaved = self._unsaved, {}
        saved, self._saved = self._saved, asyncio.Event()
        try:
            await asyncio.to_thread(self._writer.write, batch)
        except sqlite3.Error as error:
            cause = database.cause_of(error)
            if not self._problem:
                log.warning("store unwritable, serving from memory", cause=cause)
            self._problem = f"the database can't be written: {cause}"
            self._unsaved = batch | self._unsaved
            self._saved.set()
        else:
            if self._problem:
                log.info("store writable again")
            self._problem = None
        saved.set()


def _time_left(row: Row) -> float:
    """An attached record's last heartbeat is not on disk, so its ttl starts again."""
    age = 0.0 if row.record.attached else max(time.time() - row.written, 0.0)
    return row.lifetime - age
