"""A disk that is full, fails or refuses is named as the cause, and the file is not blamed."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from mobistream import ConfigError
from nameserver.sqlite import SqliteStore
from tests import needs
from tests.nameserver.redis_servers import until
from tests.nameserver.test_command import COMMAND
from tests.nameserver.test_released_stores import RECORDS, START, dump, released_file
from tests.nameserver.test_stores import FLEET, ID, SEEN, detached, opened, record
from tests.netns.programs import PIPES

pytestmark = pytest.mark.one_loop

NOBODY = 65534
LOCKER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.executescript("PRAGMA locking_mode = EXCLUSIVE; UPDATE records SET written = written + 1")
print(flush=True)
sys.stdin.read()
"""
APPENDER = """
import asyncio, os, sys
from nameserver.sqlite import SqliteStore
from nameserver.store import RecordTable
async def main():
    store = SqliteStore(sys.argv[1])
    await RecordTable(store, print).open()
    for at in range(3):
        os.write(1, b"<")
        await store.append_roster("fleet", at, b"entry")
        os.write(1, b">")
    os._exit(0)
asyncio.run(main())
"""


@pytest.fixture
def disk(tmp_path):
    """A small tmpfs."""
    needs.require(sys.platform == "linux", "needs Linux, to mount a tmpfs")
    mount = "mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path
    mounted = subprocess.run(mount, capture_output=True).returncode == 0
    needs.require(mounted, "needs root, to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextlib.contextmanager
def full(disk, but=0):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - but))
    yield
    (disk / "filler").unlink()


async def stopped(path):
    """Leave the file of a daemon that held one record."""
    async with opened(SqliteStore(path)) as table:
        await table.hold(ID, record(), 60, 9)
    return path


async def killed(path):
    """Likewise, with the record still in the log, and without the log's index."""
    async with opened(SqliteStore(path.with_name("running"))) as table:
        await table.hold(ID, record(), 60, 9)
        for suffix in "", "-wal":
            shutil.copy(f"{table.store.path}{suffix}", f"{path}{suffix}")
    return path


async def records_in(path):
    async with opened(SqliteStore(path)) as table:
        return set(table.get(ID))


async def test_it_starts_on_a_full_disk_serves_its_records_and_catches_up(disk):
    path = await stopped(disk / "db")
    async with contextlib.AsyncExitStack() as stack:
        with full(disk):
            assert await records_in(path) == {detached(record())}  # which leaves an empty log
            table = await stack.enter_async_context(opened(SqliteStore(path)))
            assert await table.hold(ID, record(1), 60, 9)
            assert "disk is full" in table.store.problem
        await until(lambda: not table.store.problem)
    assert await records_in(path) == {detached(record()), detached(record(1))}


async def test_a_first_start_on_a_full_disk_makes_the_file_once_there_is_room(disk):
    async with contextlib.AsyncExitStack() as stack:
        with full(disk):
            table = await stack.enter_async_context(opened(SqliteStore(disk / "db")))
            await until(lambda: table.store.problem)
            assert "disk is full" in table.store.problem
            assert await table.hold(ID, record(), 60, 9)
        await until(lambda: not table.store.problem)
    assert await records_in(disk / "db") == {detached(record())}


async def test_a_full_disk_refuses_a_fleets_changes_and_still_gives_its_roster(disk):
    async with opened(SqliteStore(disk / "db")) as table:
        await table.store.append_roster(FLEET, 0, b"first")
    async with contextlib.AsyncExitStack() as stack:
        with full(disk):
            table = await stack.enter_async_context(opened(SqliteStore(disk / "db")))
            with pytest.raises(OSError, match="disk is full"):
                await table.store.append_roster(FLEET, 1, b"refused")
            with pytest.raises(OSError, match="disk is full"):
                await table.store.save_sightings(FLEET, {ID: SEEN})
            assert await table.store.read_roster(FLEET, 0) == [b"first"]
        assert await table.store.append_roster(FLEET, 1, b"second")
        with full(disk), pytest.raises(OSError, match="disk is full"):
            await table.store.append_roster(FLEET, 2, b"refused")
    async with opened(SqliteStore(disk / "db")) as table:
        assert await table.store.read_roster(FLEET, 0) == [b"first", b"second"]


@pytest.mark.parametrize("room", [0, 40 << 10], ids=["at the start", "in the middle"])
async def test_a_migration_that_fills_the_disk_leaves_the_old_file(disk, monkeypatch, room):
    monkeypatch.setattr(time, "time", lambda: START + 10)
    monkeypatch.setattr("nameserver.sqlite.RETRY_AFTER", 0.01)
    path = released_file(disk, "*.db")
    before = dump(path)
    with full(disk, but=room):
        async with opened(SqliteStore(path)) as table:
            await until(lambda: table.store.problem)
            assert "disk is full (it stays whole in format 2" in table.store.problem
            assert table.get(RECORDS[0][0]) == (detached(RECORDS[0][1]),)
    assert dump(path) == before
    async with opened(SqliteStore(path)) as table:
        assert table.get(RECORDS[0][0]) == (detached(RECORDS[0][1]),)
    assert dump(path)[0] == 3


async def test_each_append_is_synced_before_it_returns(tmp_path):
    tracing = needs.program("strace", "strace"), "-f", "-e", "trace=write,fsync,fdatasync"
    command = *tracing, sys.executable, "-c", APPENDER, tmp_path / "db"
    trace = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    appends = re.findall(r'(?s)"<"(.*?)">"', trace)
    assert ["sync(" in calls for calls in appends] == [True] * 3
    async with opened(SqliteStore(tmp_path / "db")) as table:
        assert await table.store.read_roster("fleet", 0) == [b"entry"] * 3


async def test_a_log_that_cannot_be_read_for_lack_of_room_is_kept_for_later(disk):
    path = await killed(disk / "db")
    with full(disk), pytest.raises(ConfigError, match=r"can't be read: the disk is full$"):
        await records_in(path)
    assert await records_in(path) == {detached(record())}


@pytest.mark.parametrize("leave", [stopped, killed])
async def test_a_read_only_disk_is_not_corruption(disk, leave):
    path = await leave(disk / "db")
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    with pytest.raises(ConfigError, match="Read-only file system"):
        await records_in(path)


@pytest.mark.parametrize("suffix", ["", "-wal", ".lock"])
async def test_a_file_of_another_user_is_not_corruption(suffix):
    needs.require(os.geteuid() == 0, "needs root, to act as two users")
    folder = Path(tempfile.gettempdir())  # the test's own, and unlike tmp_path not inside root's
    path = await killed(folder / "db")
    Path(f"{path}.lock").touch()
    for each in folder, *folder.iterdir():
        os.chown(each, 0 if each.name == f"db{suffix}" else NOBODY, -1)
        each.chmod(0o700)
    os.seteuid(NOBODY)
    try:
        with pytest.raises(ConfigError, match=f"db{suffix}: Permission denied$"):
            await records_in(path)
    finally:
        os.seteuid(0)


async def test_a_file_that_another_program_has_locked_is_not_corruption(tmp_path):
    path = await stopped(tmp_path / "db")
    # Another process, as closing any descriptor of a file drops this one's locks on it.
    with subprocess.Popen([sys.executable, "-c", LOCKER, path], **PIPES) as locker:
        locker.stdout.readline()
        with pytest.raises(ConfigError, match=r"can't be read: database is locked$"):
            await records_in(path)
    assert await records_in(path) == {detached(record())}


async def test_a_page_that_the_disk_fails_to_give_is_not_corruption(tmp_path):
    path = await stopped(tmp_path / "db")
    # Of each call, the first on that file works. That gives the header.
    failing = "-qq", "-o", os.devnull, "-P", path, "-e", "inject=read,pread64:error=EIO:when=2+"
    command = needs.program("strace", "strace"), *failing, *COMMAND, "--open"
    done = subprocess.run([*command, f"--store=sqlite:{path}"], capture_output=True, timeout=60)
    assert done.stderr.decode() == f"Error: {path} can't be read: Input/output error\n"
