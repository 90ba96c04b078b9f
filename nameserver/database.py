"""The SQLite file: its format, and refusing one that is not ours to write. Every call blocks."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from mobistream.discovery.messages import Record
from mobistream.errors import ConfigError, describe
from mobistream.protocol.codec import HEADER, Codec, Hello, ProtocolError, printable

FORMAT = 2
APPLICATION_ID = int.from_bytes(b"mbns")
BUSY_TIMEOUT = 0.25

# A commit in this mode outlives the process without an fsync. A power cut can lose the last few,
# which endpoints publish again, and can't damage the file.
_MODE = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"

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
"""
# These say that the content is wrong. Any other error is the disk's, or another program's doing.
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR
# These may pass, so a daemon starts in spite of them, and each write tries again.
_TRANSIENT = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY
_MOVE_AWAY = "move it away, and endpoints will publish their records again"
_MAGIC = b"SQLite format 3\0"
_RECORD = 2
_CODEC = Codec(Hello("mobistream-store", FORMAT), {_RECORD: Record})


@dataclass(frozen=True, slots=True)
class Row:
    id: str
    record: Record
    lifetime: float
    written: float
    since: float


Changes = Mapping[tuple[str, bytes], Row | None]  # by id and instance; None removes


def read(path: Path) -> list[Row]:
    """Check the file and give its rows, without writing to it."""
    try:
        return _read(path) if path.exists() else []
    except (OSError, sqlite3.Error) as error:
        raise ConfigError(f"{path} can't be read: {cause_of(error)}") from None


def cause_of(error: Exception) -> str:
    # SQLite says only "disk I/O error" when the log's index has no room to grow.
    if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_IOERR_SHMSIZE:
        return "the disk is full"
    filename = getattr(error, "filename", None)
    return f"{Path(filename).name}: {describe(error)}" if filename else describe(error)


def _code_of(error: Exception) -> int | None:
    """SQLite's primary result code, if the error came from there."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF or None


def _read(path: Path) -> list[Row]:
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
            return _rows(database) if _holds_records(database, path) else []
    except ConfigError:
        raise
    except (sqlite3.Error, ProtocolError, TypeError, ValueError) as error:
        # SQLite hides the system's errors, and calls a page that the disk failed to give malformed.
        for suffix in "", "-wal", "-shm":
            _read_through(f"{path}{suffix}")
        if _code_of(error) == sqlite3.SQLITE_CANTOPEN:  # all that it may have to make is the index
            Path(f"{path}-shm").touch(0o600)
        if _code_of(error) not in (None, *_DAMAGE):
            raise
        cause = printable(str(error))
        raise ConfigError(f"{path} is corrupt or not a database ({cause}): {_MOVE_AWAY}") from None


def _read_through(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        while file.read(1 << 20):
            pass


def _holds_records(database: sqlite3.Connection, path: Path) -> bool:
    [(application,)] = database.execute("PRAGMA application_id")
    [(version,)] = database.execute("PRAGMA user_version")
    [(tables,)] = database.execute("SELECT count(*) FROM sqlite_master")
    if (application, version, tables) == (0, 0, 0):
        return False
    if application != APPLICATION_ID:
        raise ConfigError(f"{path} is another program's database: choose a file with --store")
    if version > FORMAT:
        raise ConfigError(f"{path} has format {version}, which needs a newer mobistream")
    if version < FORMAT:
        raise ConfigError(f"{path} has format {version}, which no release wrote: {_MOVE_AWAY}")
    [(verdict,)] = database.execute("PRAGMA quick_check(1)")
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
    return True


def _rows(database: sqlite3.Connection) -> list[Row]:
    query = "SELECT id, record, lifetime, written, since FROM records ORDER BY written"
    return [
        Row(id, cast(Record, _CODEC.decode(_RECORD, record)), *map(float, times))
        for id, record, *times in database.execute(query)
    ]


class Writer:
    """The file's only writer. Use it from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._prepared = False
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context(open(f"{path}.lock", "a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # who is where is private
                self._database = sqlite3.connect(
                    path, timeout=BUSY_TIMEOUT, check_same_thread=False
                )
                stack.callback(self._database.close)
                self._prepare()
            except BlockingIOError:
                raise ConfigError(f"{path} is in use by another nameserver") from None
            except (OSError, sqlite3.Error) as error:
                if _code_of(error) not in _TRANSIENT:
                    raise ConfigError(f"{path} can't be written: {cause_of(error)}") from None
            self.close = stack.pop_all().close

    def _prepare(self) -> None:
        with self._database as database:
            database.executescript(f"{_MODE} BEGIN; {_SCHEMA} COMMIT;")
        self._prepared = True

    def write(self, changes: Changes) -> None:
        if not self._prepared:
            self._prepare()
        removed = [key for key, row in changes.items() if row is None]
        kept = [
            (*key, _CODEC.encode([row.record])[HEADER.size :], row.lifetime, row.written, row.since)
            for key, row in changes.items()
            if row
        ]
        with self._database as database:
            database.executemany("DELETE FROM records WHERE id = ? AND instance = ?", removed)
            database.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)", kept)
