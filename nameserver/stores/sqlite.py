"""The default store: everything in memory, with each change copied to a SQLite file."""

import asyncio
import contextlib
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from mobistream import log
from mobistream.discovery.messages import Record, Sighting
from mobistream.errors import ConfigError, describe
from mobistream.protocol.codec import ProtocolError, decode, pack, printable
from nameserver.stores.memory import Changes, Key, MemoryStore, Row

FORMAT = 3
OLDEST_FORMAT = 2  # it lacks only the tables of fleets, so `_SCHEMA` is also its migration
APPLICATION_ID = int.from_bytes(b"mbns")
BUSY_TIMEOUT = 0.25
RETRY_AFTER = 1.0

# A commit in this mode outlives the process without an fsync. A power cut can lose the last few,
# which endpoints publish again, and can't damage the file. Only a roster's entries are synced.
_MODE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA fullfsync = ON;"

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE IF NOT EXISTS records (
    id TEXT NOT NULL,
    instance BLOB NOT NULL,
    record BLOB NOT NULL,    -- msgpack, as on the wire
    lifetime REAL NOT NULL,  -- in seconds: the ttl, or if detached, what was left of it
    written REAL NOT NULL,   -- Unix time
    since REAL,              -- Unix time of the instance's first publish
    PRIMARY KEY (id, instance)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS rosters (
    fleet TEXT NOT NULL,
    position INTEGER NOT NULL,  -- from 0, without gaps
    entry BLOB NOT NULL,
    PRIMARY KEY (fleet, position)
);
CREATE TABLE IF NOT EXISTS sightings (
    fleet TEXT NOT NULL,
    id TEXT NOT NULL,
    sighting BLOB NOT NULL,  -- msgpack, as on the wire
    PRIMARY KEY (fleet, id)
) WITHOUT ROWID;
"""
# These errors mean that the content is damaged. Others come from the disk or another program.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
# These errors may be temporary, so the daemon starts anyway, and each write tries again.
_TRANSIENT = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY
_MOVE_AWAY = "move it away, and endpoints will send their records and rosters again"
_MAGIC = b"SQLite format 3\0"


@dataclass
class _Content:
    format: int = FORMAT
    rows: list[Row] = field(default_factory=list)
    rosters: dict[str, list[bytes]] = field(default_factory=dict)
    sightings: dict[str, dict[str, Sighting]] = field(default_factory=dict)


class SqliteStore(MemoryStore):
    """Look-ups and watchers never wait for the disk. A thread writes the changes in batches."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).resolve()
        self._unsaved: dict[Key, Row | None] = {}
        self._saved = asyncio.Event()  # set once what is now unsaved has been written
        self._due = asyncio.Event()
        self._fleet_lock = asyncio.Lock()  # keeps the file and memory in the same order
        self._problem: str | None = None
        self._closing = False

    @property
    def problem(self) -> str | None:
        return self._problem

    async def open(self, on_change: Callable[[str], None]) -> None:
        content = _read_content(self.path)
        self._writer = _Writer(self.path, content.format)
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._rosters, self._sightings = content.rosters, content.sightings
        self._closing = False
        self._saving = asyncio.create_task(self._keep_saving())
        self._due.set()  # so that a full disk shows at once
        for row in content.rows:
            self._detach(row.id, row.record, row.time_left(time.time()), row.since)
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

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        async with self._fleet_lock:
            if len(self._rosters.get(fleet, ())) != at:
                return False
            await self._write_fleet(lambda: self._writer.put_entries(fleet, at, entries))
            return await super().append_roster(fleet, at, *entries)

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        batch = dict(changes)  # the caller may change its own while the thread reads
        async with self._fleet_lock:
            await self._write_fleet(lambda: self._writer.put_sightings(fleet, batch))
            await super().save_sightings(fleet, batch)

    async def _write_fleet(self, write: Callable[[], None]) -> None:
        if self._closing:
            raise OSError("the database is closed")
        try:
            await self._in_thread(write)
        except sqlite3.Error as error:
            raise OSError(f"the database can't be written: {self._writer.explain(error)}") from None

    async def _in_thread(self, call: Callable[[], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, call)

    def _changed(self, key: Key, row: Row | None) -> None:
        self._unsaved[key] = row
        self._due.set()
        super()._changed(key, row)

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
        await self._in_thread(self._writer.close)
        self._thread.shutdown()

    async def _save(self) -> None:
        batch, self._unsaved = self._unsaved, {}
        saved, self._saved = self._saved, asyncio.Event()
        try:
            await self._in_thread(lambda: self._writer.write(batch))
        except sqlite3.Error as error:
            cause = self._writer.explain(error)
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


class _Writer:
    """The file's only writer. Its calls block, and only one thread at a time may make them."""

    def __init__(self, path: Path, format: int) -> None:
        self._format = format
        self._prepared = False
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                _lock(stack.enter_context(open(f"{path}.lock", "a")), path)
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # the records are private
                self._database = sqlite3.connect(
                    path, timeout=BUSY_TIMEOUT, check_same_thread=False
                )
                stack.callback(self._database.close)
                self._prepare()
            except (OSError, sqlite3.Error) as error:
                if _code_of(error) not in _TRANSIENT:
                    raise ConfigError(f"{path} can't be written: {self.explain(error)}") from None
            self.close = stack.pop_all().close

    def explain(self, error: Exception) -> str:
        if self._format == FORMAT:
            return _cause_of(error)
        return f"{_cause_of(error)} (it stays whole in format {self._format} until it can migrate)"

    def _prepare(self) -> None:
        if self._prepared:
            return
        with self._database as database:
            database.executescript(f"{_MODE} BEGIN; {_SCHEMA} COMMIT;")
        self._prepared = True
        if self._format != FORMAT:
            log.info("store migrated", old=self._format, new=FORMAT)
            self._format = FORMAT

    def write(self, changes: Changes) -> None:
        self._prepare()
        removed = [key for key, row in changes.items() if row is None]
        kept = [
            (*key, pack(row.record), row.lifetime, row.written, row.since)
            for key, row in changes.items()
            if row
        ]
        with self._database as database:
            database.executemany("DELETE FROM records WHERE id = ? AND instance = ?", removed)
            database.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", kept)

    def put_entries(self, fleet: str, at: int, entries: Iterable[bytes]) -> None:
        rows = [(fleet, position, entry) for position, entry in enumerate(entries, at)]
        self._prepare()
        self._database.execute("PRAGMA synchronous = FULL")
        try:
            with self._database as database:
                # An append that was cancelled may have left entries here, which nobody has read.
                database.execute(
                    "DELETE FROM rosters WHERE fleet = ? AND position >= ?", (fleet, at)
                )
                database.executemany("INSERT INTO rosters VALUES (?, ?, ?)", rows)
        finally:
            self._database.execute("PRAGMA synchronous = NORMAL")

    def put_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        self._prepare()
        removed = [(fleet, id) for id, each in changes.items() if each is None]
        kept = [(fleet, id, pack(each)) for id, each in changes.items() if each]
        with self._database as database:
            database.executemany("DELETE FROM sightings WHERE fleet = ? AND id = ?", removed)
            database.executemany("REPLACE INTO sightings VALUES (?, ?, ?)", kept)


def _lock(file: IO[str], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"{path} is in use by another nameserver") from None


def _read_content(path: Path) -> _Content:
    """Read the file without writing to it. Refuse a file that is not ours, or damaged."""
    # A daemon that is about to stop could still append, and we would overwrite that entry.
    with contextlib.suppress(OSError), open(f"{path}.lock") as lock:
        _lock(lock, path)
    try:
        return _read(path) if path.exists() else _Content()
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"{path} can't be read: {_cause_of(error)}") from None


def _cause_of(error: Exception) -> str:
    # SQLite says only "disk I/O error" when the log's index has no room to grow.
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_SHMSIZE:
        return "the disk is full"
    filename = getattr(error, "filename", None)
    return f"{Path(filename).name}: {describe(error)}" if filename else describe(error)


def _code_of(error: Exception) -> int | None:
    """SQLite's primary result code, if the error came from there."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF or None


def _read(path: Path) -> _Content:
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
    # Even a reader makes side files, unless it is told that there is no log to read.
    log = Path(f"{path}-wal")
    mode = "mode=ro" if log.exists() and log.stat().st_size else "immutable=1"
    try:
        if start not in (b"", _MAGIC):  # SQLite would overwrite a one-byte file
            raise sqlite3.DatabaseError("it has no SQLite header")
        database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=BUSY_TIMEOUT)
        with contextlib.closing(database):
            format = _format_of(database, path)
            if format is None:
                return _Content()
            if format == OLDEST_FORMAT:
                return _Content(format, _rows(database))
            return _Content(format, _rows(database), _rosters(database), _sightings(database))
    except ConfigError:
        raise
    except (sqlite3.Error, ProtocolError, TypeError, ValueError) as error:
        # SQLite reports a failed disk read as a malformed page. Read the files to see the cause.
        for suffix in "", "-wal", "-shm":
            _read_through(f"{path}{suffix}")
        if _code_of(error) == sqlite3.SQLITE_CANTOPEN:  # it may have failed to make the index
            Path(f"{path}-shm").touch(0o600)
        if _code_of(error) not in (None, *_DAMAGE):
            raise
        cause = printable(str(error))
        raise ConfigError(f"{path} is corrupt or not a database ({cause}): {_MOVE_AWAY}") from None


def _read_through(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while file.read(1 << 20):
            pass


def _format_of(database: sqlite3.Connection, path: Path) -> int | None:
    """None if the database is empty."""
    [(application,)] = database.execute("PRAGMA application_id")
    [(version,)] = database.execute("PRAGMA user_version")
    [(tables,)] = database.execute("SELECT count(*) FROM sqlite_master")
    if (application, version, tables) == (0, 0, 0):
        return None
    if application != APPLICATION_ID:
        raise ConfigError(f"{path} is another program's database: choose a file with --store")
    if version > FORMAT:
        raise ConfigError(f"{path} has format {version}, which needs a newer mobistream")
    if version < OLDEST_FORMAT:
        raise ConfigError(f"{path} has format {version}, which no release wrote: {_MOVE_AWAY}")
    [(verdict,)] = database.execute("PRAGMA quick_check(1)")
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    return int(version)


def _rows(database: sqlite3.Connection) -> list[Row]:
    query = "SELECT id, record, lifetime, written, since FROM records ORDER BY written"
    return [
        Row(id, decode(Record, record), *map(float, times))
        for id, record, *times in database.execute(query)
    ]


def _rosters(database: sqlite3.Connection) -> dict[str, list[bytes]]:
    rosters: dict[str, list[bytes]] = {}
    query = "SELECT fleet, position, entry FROM rosters ORDER BY fleet, position"
    for fleet, position, entry in database.execute(query):
        entries = rosters.setdefault(fleet, [])
        if position != len(entries) or not isinstance(entry, bytes):
            raise ValueError(f"a roster lacks entry {len(entries)}")
        entries.append(entry)
    return rosters


def _sightings(database: sqlite3.Connection) -> dict[str, dict[str, Sighting]]:
    sightings: dict[str, dict[str, Sighting]] = {}
    for fleet, id, sighting in database.execute("SELECT fleet, id, sighting FROM sightings"):
        sightings.setdefault(fleet, {})[id] = decode(Sighting, sighting)
    return sightings
