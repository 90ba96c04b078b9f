"""What a released nameserver stored opens whole."""

import json
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from mobistream.discovery.messages import Record
from mobistream.protocol.addresses import Address
from nameserver.sqlite import SqliteStore
from nameserver.stores.redis.replication import Timing
from tests.nameserver.redis_servers import Server, replica
from tests.nameserver.support import instance
from tests.nameserver.test_stores import ID, detached, opened, record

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


async def content(store):
    """Each id and record, with the second after `START` in which it first registered."""
    return {(id, record): int(since - START) for id, record, since in await store.listing()}


@pytest.mark.parametrize(("files", "seconds"), [("*.db", [0]), ("*.db*", [0, 1, 1])])
async def test_the_sqlite_file_opens_whole_and_takes_more(tmp_path, monkeypatch, files, seconds):
    for file in DATA.glob(files):
        shutil.copy(file, tmp_path)
    monkeypatch.setattr(time, "time", lambda: START + 10)
    stored = [(id, detached(record)) for id, record in RECORDS]
    expected = dict(zip(stored, seconds, strict=False))
    async with opened(SqliteStore(tmp_path / "nameserver.db")) as store:
        assert await content(store) == expected
        await store.hold(ID, record(), 60, 1)
    async with opened(SqliteStore(tmp_path / "nameserver.db")) as store:
        assert await content(store) == expected | {(ID, detached(record())): 10}


async def test_the_redis_layout_opens_whole():
    with Server() as server:
        for name, key in json.loads((DATA / "redis.json").read_text()).items():
            if key["type"] == "set":
                server.ask("SADD", name, *map(bytes.fromhex, key["value"]))
            else:
                for field, value in key["value"].items():
                    server.ask("HSET", name, field, bytes.fromhex(value))
                server.ask("PEXPIRE", name, key["pttl"])
        async with replica(server.url, timing=Timing(lease=60, timeout=10)) as store:
            assert await content(store) == dict.fromkeys(RECORDS, 4)
            [writer] = store.replicas().values()
    assert writer.id == "lovayikrhgbxqqsmcykwsfajutern3qrexh75ozlwhz56mpms3t5nqaq"
    assert writer.addresses == (Address("127.0.0.1", 35337),)
