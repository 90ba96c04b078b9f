"""A disk that is full, fails or refuses is named as the cause, and the file is not blamed."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mobistream import ConfigError
from nameserver.sqlite import SqliteStore
from tests import needs
from tests.nameserver.redis_servers import until
from tests.nameserver.test_command import COMMAND
from tests.nameserver.test_stores import ID, detached, opened, record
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
def full(disk):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))
    yield
    (disk / "filler").unlink()


async def stopped(path):
    """Leave the file of a daemon that held one record."""
    async with opened(SqliteStore(path)) as store:
        await store.hold(ID, record(), 60, 9)
    return path


async def killed(path):
    """Likewise, with the record still in the log, and without the log's index."""
    async with opened(SqliteStore(path.with_name("running"))) as store:
        await store.hold(ID, record(), 60, 9)
        for suffix in "", "-wal":
            shutil.copy(f"{store.path}{suffix}", f"{path}{suffix}")
    return path


async def records_in(path):
    async with opened(SqliteStore(path)) as store:
        return set(await store.get(ID))


async def test_it_starts_on_a_full_disk_serves_its_records_and_catches_up(disk):
    path = await stopped(disk / "db")
    async with contextlib.AsyncExitStack() as stack:
        with full(disk):
            assert await records_in(path) == {detached(record())}  # which leaves an empty log
            store = await stack.enter_async_context(opened(SqliteStore(path)))
            assert await store.hold(ID, record(1), 60, 9)
            assert "disk is full" in store.problem
        await until(lambda: not store.problem)
    assert await records_in(path) == {detached(record()), detached(record(1))}


async def test_a_first_start_on_a_full_disk_makes_the_file_once_there_is_room(disk):
    async with contextlib.AsyncExitStack() as stack:
        with full(disk):
            store = await stack.enter_async_context(opened(SqliteStore(disk / "db")))
            await until(lambda: store.problem)
            assert "disk is full" in store.problem
            assert await store.hold(ID, record(), 60, 9)
        await until(lambda: not store.problem)
    assert await records_in(disk / "db") == {detached(record())}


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
