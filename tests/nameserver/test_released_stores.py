"""What a released nameserver stored opens whole."""

import contextlib
import json
import shutil
import sqlite3
import time
from datetime import datetime
from pathlib import Path

import pytest

from mobistream import ConfigError
from mobistream.discovery.messages import Record
from mobistream.protocol.addresses import Address
from nameserver.redis_store import Timing
from nameserver.sqlite import SqliteStore
from nameserver.store import RecordTable
from tests.nameserver.redis_servers import Server, replica
from tests.nameserver.support import instance
from tests.nameserver.test_stores import FLEET, ID, SEEN, detached, execute, opened, record

pytestmark = pytest.mark.one_loop

DATA = Path(__file__).parents[1] / "data/nameserver-0.1.0"
START = datetime.fromisoformat("2027-01-01T06:59:31Z").timestamp()
ROBOT = "ptamlkxfqm3ts7ibeowzunpisvxbe3bukl452jfyjp7f2mx5jamlkzmd"
DATABASE = "4cqeuahusgmpblpanfeuc7ruvtlzecwfeqwpkcixzvlnliby7b5buzzk"
PLACES = tuple(map(Address.parse, ["127.0.0.1:7401", "192.0.2.7:7401", "[2001:db8::7]:7401"]))
RECORDS = [
    (ROBOT, Record(instance(1), 2**64 - 1, 0, ("ssh", "web"), PLACES, True)),
    (ROBOT, Record(instance(2), 1, 0, (), (), False)),
    (DATABASE, Record(instance(3), 5, 0, ("db",), (Address("198.51.100.9", 65535),), True)),
]


def content(table):
    """Each id and record, with the second after `START` in which it first registered."""
    return {(id, record): int(since - START) for id, record, since in table.listing()}


def released_file(folder, files="*.db*"):
    for file in DATA.glob(files):
        shutil.copy(file, folder)
    return folder / "nameserver.db"


def dump(path):
    """The file's format, and all that it holds."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], list(database.iterdump())


@pytest.mark.parametrize(("files", "seconds"), [("*.db", [0]), ("*.db*", [0, 1, 1])])
async def test_the_sqlite_file_opens_whole_and_takes_more(tmp_path, monkeypatch, files, seconds):
    path = released_file(tmp_path, files)
    monkeypatch.setattr(time, "time", lambda: START + 10)
    stored = [(id, detached(record)) for id, record in RECORDS]
    expected = dict(zip(stored, seconds, strict=False))
    async with opened(SqliteStore(path)) as table:
        assert content(table) == expected
        await table.hold(ID, record(), 60, 1)
        assert await table.store.append_roster(FLEET, 0, b"first")
        await table.store.save_sightings(FLEET, {ID: SEEN})
    assert dump(path)[0] == 3
    async with opened(SqliteStore(path)) as table:
        assert await table.store.read_roster(FLEET, 0) == [b"first"]
        assert await table.store.sightings(FLEET) == {ID: SEEN}
        assert content(table) == expected | {(ID, detached(record())): 10}


async def test_a_migration_that_fails_at_its_last_step_changes_nothing(tmp_path):
    path = released_file(tmp_path)
    execute(path, "CREATE INDEX sightings ON records (written)")  # takes the last table's name
    before = dump(path)
    with pytest.raises(ConfigError, match=r"index named sightings .*stays whole in format 2"):
        await RecordTable(SqliteStore(path), print).open()
    assert dump(path) == before and before[0] == 2


async def test_the_redis_layout_opens_whole_and_fleets_leave_its_keys_alone():
    with Server() as server:
        keys = json.loads((DATA / "redis.json").read_text())
        for name, key in keys.items():
            if key["type"] == "set":
                server.ask("SADD", name, *map(bytes.fromhex, key["value"]))
            else:
                for field, value in key["value"].items():
                    server.ask("HSET", name, field, bytes.fromhex(value))
                server.ask("PEXPIRE", name, key["pttl"])
        async with replica(server.url, timing=Timing(lease=60, timeout=10)) as table:
            before = [server.ask("DUMP", name) for name in keys]
            assert await table.store.append_roster(FLEET, 0, b"first")
            await table.store.save_sightings(FLEET, {ID: SEEN})
            assert [server.ask("DUMP", name) for name in keys] == before
            assert content(table) == dict.fromkeys(RECORDS, 4)
            [writer] = table.store.replicas().values()
    assert writer.id == "lovayikrhgbxqqsmcykwsfajutern3qrexh75ozlwhz56mpms3t5nqaq"
    assert writer.addresses == (Address("127.0.0.1", 35337),)
