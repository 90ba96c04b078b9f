"""The default store, which copies each change to a SQLite file."""

import asyncio
import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from mobistream import log
from mobistream.discovery.messages import Record, Sighting
from mobistream.errors import ConfigError, describe
from mobistream.protocol.codec import ProtocolError, decode, pack, printable
from mobistream.system import locks
from nameserver.store import Changes, Key, RecordTable, Row, Store

FORMAT = 3
# Format 2 lacks only the tables of fleets, so `_SCHEMA` is also its migration.
OLDEST_FORMAT = 2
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

# These map each SQL statement of a transaction to the rows of parameters to run it with.
Statements = dict[str, Iterable[tuple[Any, ...]]]


class SqliteStore(Store):
    """Owns the file, and the one thread that writes it. Rows are written in batches."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path).resolve()
        self._unsaved: Changes = {}
        self._batch_due, self._batch_written = asyncio.Event(), asyncio.Event()
        # This lock keeps a fleet's changes in the same order in the file and in memory.
        self._fleet_lock = asyncio.Lock()

    async def open(self, table: RecordTable) -> None:
        rows = self._load()
        self._closing = self._prepared = False
        self._files = self._connect()
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._saving = asyncio.create_task(self._keep_saving())
        # Even an empty batch shows at once that the disk is full.
        self._batch_due.set()
        for row in rows:
            table.put_detached(table.own, row, row.time_left(time.time()))

    async def aclose(self) -> None:
        self._closing = True
        self._batch_due.set()
        await asyncio.shield(self._saving)

    def save(self, key: Key, row: Row | None) -> None:
        # The event loop's clock would mean nothing to the next daemon.
        self._unsaved[key] = row and replace(row, written=time.time())
        self._batch_due.set()

    async def flush(self) -> None:
        """What was acknowledged survives a crash, but nobody waits for a failing disk."""
        if not self.problem:
            await self._batch_written.wait()

    async def append_roster(self, fleet: str, at: int, *entries: bytes) -> bool:
        rows = ((fleet, position, entry) for position, entry in enumerate(entries, at))
        statements: Statements = {
            # An append that was cancelled may have left entries here, which nobody has read.
            "DELETE FROM rosters WHERE fleet = ? AND position >= ?": [(fleet, at)],
            "INSERT INTO rosters VALUES (?, ?, ?)": rows,
        }
        async with self._fleet_lock:
            if len(self._rosters.get(fleet, ())) != at:
                return False
            await self._write_fleet(statements, sync="FULL")
            return await super().append_roster(fleet, at, *entries)

    async def save_sightings(self, fleet: str, changes: Mapping[str, Sighting | None]) -> None:
        # The caller may change its own mapping while the thread reads.
        batch = dict(changes)
        removed = ((fleet, id) for id, each in batch.items() if each is None)
        kept = ((fleet, id, pack(each)) for id, each in batch.items() if each)
        statements: Statements = {
            "DELETE FROM sightings WHERE fleet = ? AND id = ?": removed,
            "REPLACE INTO sightings VALUES (?, ?, ?)": kept,
        }
        async with self._fleet_lock:
            await self._write_fleet(statements, sync="NORMAL")
            await super().save_sightings(fleet, batch)

    async def _write_fleet(self, statements: Statements, sync: str) -> None:
        if self._closing:
            raise OSError("the database is closed")
        try:
            await asyncio.wrap_future(self._thread.submit(self._commit, statements, sync))
        except sqlite3.Error as error:
            raise OSError(f"the database can't be written: {self._explain(error)}") from None

    async def _keep_saving(self) -> None:
        last = False
        while not last:
            await self._batch_due.wait()
            self._batch_due.clear()
            last = self._closing
            await self._save_batch()
            if self.problem and not self._closing:
                await asyncio.sleep(RETRY_AFTER)
                self._batch_due.set()
        await asyncio.wrap_future(self._thread.submit(self._files.close))
        self._thread.shutdown()

    async def _save_batch(self) -> None:
        batch, self._unsaved = self._unsaved, {}
        written, self._batch_written = self._batch_written, asyncio.Event()
        removed = (key for key, row in batch.items() if row is None)
        kept = (
            (*row.key, pack(row.record), row.lifetime, row.written, row.since)
            for row in filter(None, batch.values())
        )
        statements: Statements = {
            "DELETE FROM records WHERE id = ? AND instance = ?": removed,
            "REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)": kept,
        }
        try:
            await asyncio.wrap_future(self._thread.submit(self._commit, statements, "NORMAL"))
        except sqlite3.Error as error:
            cause = self._explain(error)
            if not self.problem:
                log.warning("store unwritable, serving from memory", cause=cause)
            self.problem = f"the database can't be written: {cause}"
            self._unsaved = batch | self._unsaved
            self._batch_written.set()
        else:
            if self.problem:
                log.info("store writable again")
            self.problem = None
        written.set()

    def _explain(self, error: Exception) -> str:
        if self._format == FORMAT:
            return _cause_of(error)
        return f"{_cause_of(error)} (it stays whole in format {self._format} until it can migrate)"

    # The methods below block. Once the store is open, only its thread calls them.

    def _load(self) -> list[Row]:
        """Read the file without writing to it. Refuse a file that is not ours, or damaged."""
        self._format, self._rosters, self._sightings = FORMAT, {}, {}
        # A daemon that is about to stop could still append, and we would overwrite that entry.
        with contextlib.suppress(OSError), open(f"{self.path}.lock") as lock:
            _lock(lock, self.path)
        try:
            if not self.path.exists():
                return []
            with _reading(self.path) as database:
                return self._load_tables(database)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"{self.path} can't be read: {_cause_of(error)}") from None

    def _load_tables(self, database: sqlite3.Connection) -> list[Row]:
        if (format := _format_of(database, self.path)) is None:
            return []
        self._format = format
        if format != OLDEST_FORMAT:
            query = "SELECT fleet, position, entry FROM rosters ORDER BY fleet, position"
            for fleet, position, entry in database.execute(query):
                entries = self._rosters.setdefault(fleet, [])
                if position != len(entries) or not isinstance(entry, bytes):
                    raise ValueError(f"a roster lacks entry {len(entries)}")
                entries.append(entry)
            for fleet, id, seen in database.execute("SELECT fleet, id, sighting FROM sightings"):
                self._sightings.setdefault(fleet, {})[id] = decode(Sighting, seen)
        query = "SELECT id, record, lifetime, written, since FROM records ORDER BY written"
        return [
            Row(id, decode(Record, record), *map(float, times))
            for id, record, *times in database.execute(query)
        ]

    def _connect(self) -> contextlib.ExitStack:
        path = self.path
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                _lock(stack.enter_context(open(f"{path}.lock", "a")), path)
                # The records are private, and SQLite would let anyone read a file that it made.
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
                database = sqlite3.connect(path, timeout=BUSY_TIMEOUT, check_same_thread=False)
                self._database = stack.enter_context(contextlib.closing(database))
                self._prepare()
            except (OSError, sqlite3.Error) as error:
                if _code_of(error) not in _TRANSIENT:
                    raise ConfigError(f"{path} can't be written: {self._explain(error)}") from None
            return stack.pop_all()

    def _prepare(self) -> None:
        with self._database as database:
            database.executescript(f"{_MODE} BEGIN; {_SCHEMA} COMMIT;")
        self._prepared = True
        if self._format != FORMAT:
            log.info("store migrated", old=self._format, new=FORMAT)
            self._format = FORMAT

    def _commit(self, statements: Statements, sync: str) -> None:
        if not self._prepared:
            self._prepare()
        self._database.execute(f"PRAGMA synchronous = {sync}")
        with self._database as database:
            for statement, parameters in statements.items():
                database.executemany(statement, parameters)


def _lock(file: IO[str], path: Path) -> None:
    try:
        locks.lock(file, wait=False)
    except BlockingIOError:
        raise ConfigError(f"{path} is in use by another nameserver") from None


def _cause_of(error: Exception) -> str:
    # SQLite says only "disk I/O error" when the log's index has no room to grow.
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_SHMSIZE:
        return "the disk is full"
    filename = getattr(error, "filename", None)
    return f"{Path(filename).name}: {describe(error)}" if filename else describe(error)


def _code_of(error: Exception) -> int | None:
    """SQLite's primary result code, if the error came from there."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF or None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Give a read-only connection, and tell damage to the file from the disk's own errors."""
    with path.open("rb") as file:
        start = file.read(len(_MAGIC))
    # Even a reader makes side files, unless it is told that there is no log to read.
    log = Path(f"{path}-wal")
    mode = "mode=ro" if log.exists() and log.stat().st_size else "immutable=1"
    try:
        # SQLite would take a one-byte file for an empty one, and overwrite it.
        if start not in (b"", _MAGIC):
            raise sqlite3.DatabaseError("it has no SQLite header")
        database = sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=BUSY_TIMEOUT)
        with contextlib.closing(database):
            yield database
    except ConfigError:
        raise
    except (sqlite3.Error, ProtocolError, TypeError, ValueError) as error:
        # SQLite reports a failed disk read as a malformed page. Read the files to see the cause.
        for suffix in "", "-wal", "-shm":
            _read_through(f"{path}{suffix}")
        # SQLite may have failed to make the log's index. If so, this raises the cause.
        if _code_of(error) == sqlite3.SQLITE_CANTOPEN:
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
    """Return None if the database is empty."""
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
