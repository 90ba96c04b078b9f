"""What every store promises, and what the SQLite file adds."""

import asyncio
import contextlib
import dataclasses
import sqlite3
import time

import pytest

from mobistream import ConfigError, Identity
from mobistream.discovery.messages import Record, Sighting
from mobistream.protocol.addresses import Address
from nameserver.daemon import Nameserver
from nameserver.limits import Refusal
from nameserver.sqlite import SqliteStore
from nameserver.store import RecordTable, Store
from tests.nameserver.redis_servers import Server, replica
from tests.nameserver.support import instance

pytestmark = pytest.mark.one_loop

ID = Identity.generate().id
FLEET = Identity.generate().id
SEEN = Sighting(1_800_000_000, ("ssh", "web"), "0.2.0")


def record(number=0, serial=1):
    return Record(instance(number), serial, 0, ("ssh",), (Address("10.0.0.1", 22),), True)


def detached(record):
    return dataclasses.replace(record, attached=False)


@contextlib.asynccontextmanager
async def opened(store, on_change=lambda id: None):
    table = RecordTable(store, on_change)
    await table.open()
    async with contextlib.aclosing(table):
        yield table


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "what? a #name.db"


@pytest.fixture
def changes():
    return asyncio.Queue()


@pytest.fixture(params=["memory", "sqlite", "redis"])
async def table(request, path, changes):
    async with contextlib.AsyncExitStack() as stack:
        if request.param == "redis":
            opening = replica(stack.enter_context(Server()).url, changes.put_nowait)
        else:
            store = Store() if request.param == "memory" else SqliteStore(path)
            opening = opened(store, changes.put_nowait)
        yield await stack.enter_async_context(opening)


async def test_only_a_higher_serial_replaces_a_record(table):
    held = [await table.hold(ID, record(serial=n), 60, 1) for n in (2, 1, 2, 2**64 - 1)]
    assert held == [True, False, False, True]
    table.release(ID, record(serial=2), 0)
    assert table.get(ID) == (record(serial=2**64 - 1),)


async def test_a_released_record_expires_and_each_change_is_told(table, changes):
    await table.hold(ID, record(), 60, 1)
    table.release(ID, record(), 0.01)
    assert [await changes.get() for _ in range(3)] == [ID] * 3
    assert (table.get(ID), list(table.ids())) == ((), [])


async def test_a_full_id_takes_no_new_instance_until_it_is_forgotten(table):
    await table.hold(ID, record(1), 60, 1)
    with pytest.raises(Refusal, match="1 instances attached"):
        await table.hold(ID, record(2), 60, 1)
    table.forget(ID)
    assert await table.hold(ID, record(2), 60, 1)


async def test_the_listing_tells_when_each_instance_first_registered(table):
    start = time.time()
    await table.hold(ID, record(), 60, 9)
    [(_, _, since)] = table.listing()
    table.release(ID, record(), 60)
    await table.hold(ID, record(serial=2), 60, 9)
    assert table.listing() == [(ID, record(serial=2), since)]
    assert start <= since <= time.time()
    table.release(ID, record(serial=2), 0)
    assert (table.listing(), table.store.problem) == ([], None)


async def test_a_roster_takes_an_entry_only_at_its_end(table):
    entries = [b"", bytes(range(256)) * 5, b"\r\n"]
    for at, entry in enumerate(entries):
        taken = [await table.store.append_roster(FLEET, n, entry) for n in (at + 1, at - 1, at, at)]
        assert taken == [False, False, True, False]
    read = [await table.store.read_roster(FLEET, start) for start in (-1, 0, 2, 3, 9)]
    assert read == [entries, entries, entries[2:], [], []]
    assert await table.store.read_roster(ID, 0) == []


async def test_one_of_many_appends_at_a_position_is_taken(table):
    taken = await asyncio.gather(
        *(table.store.append_roster(FLEET, 0, bytes([n])) for n in range(9))
    )
    assert sum(taken) == 1
    assert await table.store.read_roster(FLEET, 0) == [bytes([taken.index(True)])]


async def test_sightings_are_replaced_and_removed(table):
    first = {f"member{number}": SEEN for number in range(2500)}
    await table.store.save_sightings(FLEET, first)
    before = await table.store.sightings(FLEET)
    later = Sighting(SEEN.at + 1, (), "")
    await table.store.save_sightings(FLEET, {"member0": None, "member1": later, "unknown": None})
    await table.store.save_sightings(FLEET, {})
    assert before == first
    del first["member0"]
    assert await table.store.sightings(FLEET) == first | {"member1": later}
    assert await table.store.sightings(ID) == {}


async def test_only_redis_is_shared(table, request):
    assert table.store.is_shared == (request.node.callspec.params["table"] == "redis")


async def test_fleets_outlive_the_daemon(path):
    async with opened(SqliteStore(path)) as table:
        await table.store.append_roster(FLEET, 0, b"first")
        await table.store.save_sightings(FLEET, {ID: SEEN, FLEET: SEEN})
        await table.store.save_sightings(FLEET, {FLEET: None})
    with pytest.raises(OSError, match="closed"):
        await table.store.append_roster(FLEET, 1, b"late")
    async with opened(SqliteStore(path)) as table:
        assert await table.store.append_roster(FLEET, 1, b"second")
        assert await table.store.read_roster(FLEET, 0) == [b"first", b"second"]
        assert await table.store.sightings(FLEET) == {ID: SEEN}


async def test_a_cancelled_append_does_not_block_its_position(path):
    async with opened(SqliteStore(path)) as table:
        append = asyncio.create_task(table.store.append_roster(FLEET, 0, b"cancelled"))
        await asyncio.sleep(0)
        append.cancel()
        assert await table.store.append_roster(FLEET, 0, b"taken")
    async with opened(SqliteStore(path)) as table:
        assert await table.store.read_roster(FLEET, 0) == [b"taken"]


@pytest.mark.parametrize(("later", "survivors"), [(0, [1, 2]), (-1e9, [1, 2]), (61, [1])])
async def test_unexpired_records_return_detached(path, monkeypatch, later, survivors):
    async with opened(SqliteStore(path)) as table:
        for number in (1, 2, 3):
            await table.hold(ID, record(number), 60, 9)
        table.release(ID, record(2), 60)
        table.release(ID, record(3), 0)
    monkeypatch.setattr(time, "time", lambda then=time.time(): then + later)  # noqa: B008
    async with opened(SqliteStore(path)) as table:
        assert set(table.get(ID)) == {detached(record(number)) for number in survivors}


async def test_records_of_an_id_removed_while_the_daemon_was_down_are_dropped(path):
    async with opened(SqliteStore(path)) as table:
        await table.hold(ID, record(), 60, 1)
    identity = Identity.generate()
    async with Nameserver(identity, listen="127.0.0.1:0", store=table.store) as nameserver:
        assert nameserver.table.get(ID) == ()


async def test_an_unwritable_file_is_logged_once_and_caught_up_with_later(path, caplog):
    async with opened(SqliteStore(path)) as table:
        execute(path, "ALTER TABLE records RENAME TO away")
        assert await table.hold(ID, record(1), 60, 9)
        assert await table.hold(ID, record(2), 60, 9)
        assert "no such table" in table.store.problem
        execute(path, "ALTER TABLE away RENAME TO records")
    assert caplog.text.count("store unwritable") == 1
    async with opened(SqliteStore(path)) as table:
        assert len(table.get(ID)) == 2


async def test_two_daemons_cannot_share_a_file(path):
    async with opened(SqliteStore(path)):
        with pytest.raises(ConfigError, match="in use by another nameserver"):
            await RecordTable(SqliteStore(path), print).open()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_text("x"), "corrupt"),
        (lambda path: path.write_text("some notes\n" * 100), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * 4096), "corrupt"),
        (lambda path: execute(path, "UPDATE records SET record = x'c1'"), "corrupt"),
        (lambda path: execute(path, "PRAGMA application_id = 0"), "another program's"),
        (lambda path: execute(path, "DROP TABLE records"), "corrupt"),
        (lambda path: execute(path, "PRAGMA user_version = 1"), "format 1.*move it away"),
        (lambda path: execute(path, "PRAGMA user_version = 4"), "format 4.*newer mobistream"),
        (lambda path: execute(path, "DROP TABLE rosters"), "corrupt"),
        (lambda path: execute(path, "INSERT INTO rosters VALUES ('f', 1, x'00')"), "lacks entry 0"),
        (lambda path: execute(path, "INSERT INTO sightings VALUES ('f', 'm', x'c1')"), "corrupt"),
    ],
)
async def test_an_unusable_file_is_named_and_left_untouched(path, damage, cause):
    async with opened(SqliteStore(path)) as table:
        await table.hold(ID, record(), 60, 1)
    damage(path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(ConfigError, match=cause):
        await RecordTable(SqliteStore(path), print).open()
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
