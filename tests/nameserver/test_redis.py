"""Stores that share a real Redis, through its outages and theirs."""

import asyncio
import contextlib
import dataclasses
import datetime
import ipaddress
import logging
import os
import re
import sys
import traceback
from pathlib import Path

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from nameserver.main import main
from tests.nameserver.redis_servers import QUICK, Server, replica, shows, until
from tests.nameserver.test_stores import FLEET, ID, SEEN, detached, record

pytestmark = pytest.mark.one_loop

MANUAL = Path(__file__).parents[2] / "docs/guides/replicas.md"
IMPATIENT = dataclasses.replace(QUICK, timeout=0.5)
DOWN, UP = "store unreachable, serving from memory", "store reachable again"


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
async def pair(server):
    async with replica(server.url) as one, replica(server.url) as other:
        yield one, other


@pytest.fixture
def events(caplog):
    caplog.set_level(logging.INFO, "mobistream")
    return lambda: [each.msg.name for each in caplog.records if each.name == "mobistream"]


def hashes_in(server):
    return server.ask("KEYS", "mobistream:1:replica:*")


async def test_one_replica_hears_of_each_change_on_another(server):
    changes = asyncio.Queue()
    async with replica(server.url) as one, replica(server.url, changes.put_nowait) as other:
        await one.hold(ID, record(), 60, 9)
        assert await changes.get() == ID
        assert other.listing() == one.listing()
        one.release(ID, record(), 60)
        assert (await changes.get(), other.get(ID)) == (ID, (detached(record()),))
        one.forget(ID)
        assert (await changes.get(), other.get(ID)) == (ID, ())


async def test_serials_and_moves_keep_all_64_bits(pair):
    newer, older = (dataclasses.replace(record(serial=2**64 - n), moves=2**64 - n) for n in (1, 2))
    await pair[0].hold(ID, newer, 60, 9)
    await pair[1].hold(ID, older, 60, 9)
    for table in pair:
        await shows(table, ID, newer)


async def test_an_instance_at_two_replicas_is_attached_while_either_has_it(pair):
    one, other = pair
    await one.hold(ID, record(serial=1), 60, 9)
    await other.hold(ID, record(serial=2), 60, 9)
    await shows(one, ID, record(serial=2))
    other.release(ID, record(serial=2), 60)
    await until(lambda: not one.replicas_with(ID, record().instance))
    assert one.get(ID) == (record(serial=2),)
    one.release(ID, record(serial=1), 60)
    await shows(other, ID, detached(record(serial=2)))


async def test_an_instance_that_changes_replica_keeps_its_time_and_leaves_nothing_behind(pair):
    one, other = pair
    await one.hold(ID, record(), 60, 9)
    one.release(ID, record(), 60)
    [(_, _, since)] = one.listing()
    await shows(other, ID, detached(record()))
    await other.hold(ID, record(serial=2), 60, 9)
    await shows(one, ID, record(serial=2))
    assert one.listing() == [(ID, record(serial=2), since)]
    other.release(ID, record(serial=2), 0)
    for table in pair:
        await shows(table, ID)


async def test_records_outlive_every_replica(server):
    async with replica(server.url) as table:
        for number in range(600):
            await table.hold(ID, record(number), 60, 600)
        table.release(ID, record(0), 0)
        table.release(ID, record(1), 60)
        expected = {(ID, detached(each), since) for _, each, since in table.listing()}
    async with replica(server.url) as table:
        assert set(table.listing()) == expected
        table.forget(ID)
        assert table.get(ID) == ()


async def test_one_replicas_detached_records_push_out_only_its_own(pair, monkeypatch):
    monkeypatch.setattr("nameserver.store.MAX_DETACHED", 1)
    for table, number in (pair[0], 0), (pair[1], 1), (pair[1], 2):
        await table.hold(ID, record(number), 60, 9)
        table.release(ID, record(number), 60)
    for table in pair:
        await shows(table, ID, detached(record(0)), detached(record(2)))


async def test_databases_of_one_server_are_apart(server):
    async with replica(f"{server.url}/1") as one, replica(f"{server.url}/2") as apart:
        await one.hold(ID, record(), 60, 9)
        async with replica(f"{server.url}/1") as other:
            await shows(other, ID, record())
        assert (apart.get(ID), apart.store.replicas()) == ((), {})


async def test_a_cut_off_replicas_records_detach_expire_and_return_with_it(server):
    server.ask(*re.search("ACL SETUSER .*", MANUAL.read_text())[0].split())
    url = server.url + "/1"
    async with replica(url.replace("//", "//mobistream:PASSWORD@")) as one, replica(url) as other:
        await one.hold(ID, record(), 1.5, 9)
        await shows(other, ID, record())
        server.ask("ACL", "SETUSER", "mobistream", "off")
        server.ask("CLIENT", "KILL", "USER", "mobistream")
        await shows(other, ID, detached(record()))
        await shows(other, ID)
        await until(lambda: server.ask("INFO")["db1"]["expires"] == 1)
        server.ask("ACL", "SETUSER", "mobistream", "on")
        await shows(other, ID, record())


@pytest.mark.parametrize("comes_back", ["empty", "older"])
async def test_an_outage_is_said_once_and_loses_nothing(server, pair, events, comes_back):
    one, other = pair
    for number in (1, 2):
        await one.hold(ID, record(number), 60, 9)
    await shows(other, ID, record(1), record(2))
    if comes_back == "older":
        server.ask("SAVE")
    one.release(ID, record(2), 0)
    await one.hold(ID, record(3), 60, 9)
    await shows(other, ID, record(1), record(3))
    server.kill()
    await until(lambda: one.store.problem and other.store.problem)
    one.release(ID, record(3), 0)
    await one.hold(ID, record(4), 60, 9)
    await asyncio.sleep(QUICK.lease * 1.2)  # many retries, and no news from `one`
    assert set(other.get(ID)) == {record(1), record(3)}
    server.start()
    await shows(other, ID, record(1), record(4))
    await until(lambda: not one.store.problem and not other.store.problem)
    assert events() == [DOWN, DOWN, UP, UP]
    async with replica(server.url) as newcomer:
        await shows(newcomer, ID, record(1), record(4))


async def test_what_is_flushed_under_a_live_connection_is_written_again(server, pair):
    await pair[0].hold(ID, record(), 60, 9)
    await shows(pair[1], ID, record())
    server.ask("FLUSHALL")
    await until(lambda: sum(server.ask("HLEN", name) for name in hashes_in(server)) == 3)
    async with replica(server.url) as newcomer:
        assert newcomer.get(ID) == (record(),)


async def test_news_that_a_lost_subscription_missed_is_read_afterwards(server, pair):
    server.ask("CLIENT", "KILL", "TYPE", "pubsub")
    await pair[0].hold(ID, record(), 60, 9)
    await shows(pair[1], ID, record())


async def test_a_frozen_redis_holds_nothing_up(server):
    async with replica(server.url, timing=IMPATIENT) as one, replica(server.url) as other:
        with server.frozen():
            assert await one.hold(ID, record(), 60, 9)
            await until(lambda: one.store.problem)
            assert "timed out" in one.store.problem
            assert one.get(ID) == (record(),)
        await shows(other, ID, record())


async def test_it_opens_while_redis_is_down(server, events):
    server.kill()
    async with replica(server.url) as one:
        assert await one.hold(ID, record(), 60, 9)
        assert one.store.problem and events() == [DOWN]
        server.start()
        async with replica(server.url) as other:
            await shows(other, ID, record())


async def test_a_full_redis_is_an_outage_like_any_other(server, pair, events):
    server.ask("CONFIG", "SET", "maxmemory", 1)
    await until(lambda: all(table.store.problem for table in pair))
    await pair[0].hold(ID, record(), 60, 9)
    assert "maxmemory" in pair[0].store.problem
    server.ask("CONFIG", "SET", "maxmemory", 0)
    await shows(pair[1], ID, record())
    assert events().count(DOWN) == 2


async def test_news_that_is_not_ours_is_ignored(server, pair, events):
    server.ask("PUBLISH", "mobistream:1:news:0", "hello?")
    await pair[0].hold(ID, record(), 60, 9)
    await shows(pair[1], ID, record())
    assert set(events()) == {"store entry ignored"}


@pytest.mark.parametrize("setting", ["requirepass other", 'rename-command AUTH ""'])
async def test_a_refused_password_is_never_shown(setting, caplog):
    with Server(setting) as server:
        async with replica(server.url.replace("//", "//:hunter2@")) as table:
            assert table.store.problem and DOWN in caplog.text
            with pytest.raises(OSError, match="Redis is unusable") as refusal:
                await table.store.read_roster(FLEET, 0)
            shown = "".join(traceback.format_exception(refusal.value))
            assert "hunter2" not in table.store.problem + caplog.text + shown


async def test_tls_checks_the_server_and_shows_our_certificate(tmp_path):
    pem = write_certificate(tmp_path / "both.pem")
    files = [f"tls-{name}-file {pem}" for name in ("cert", "key", "ca-cert")]
    with Server("port 0", "tls-port {port}", "requirepass p/w+", *files) as server:
        url = f" REDISS://:p%2Fw+@127.0.0.1:{server.port}?ssl_certfile={pem}"
        async with replica(url) as doubter:
            assert "certificate verify failed" in doubter.store.problem
        url += f"&ssl_ca_certs={pem} "
        async with replica(url) as one, replica(url) as other:
            await one.hold(ID, record(), 60, 9)
            await shows(other, ID, record())


@pytest.mark.parametrize("fault", ["ordered", "killed"])
async def test_replicas_follow_a_failover_that_loses_writes(fault):
    if fault == "killed" and not os.environ.get("CI"):
        pytest.skip("slow: runs when CI is set")
    async with contextlib.AsyncExitStack() as stack:
        master = stack.enter_context(Server())
        standby = stack.enter_context(Server(f"replicaof 127.0.0.1 {master.port}"))
        await until(lambda: standby.ask("INFO")["master_link_status"] == "up")
        settings = [
            f"sentinel monitor fleet 127.0.0.1 {master.port} 1",
            "sentinel down-after-milliseconds fleet 2000",
            "user watcher on >watchword +@all &*",
        ]
        dead, sentinel = (stack.enter_context(Server(*settings, sentinel=True)) for _ in range(2))
        dead.kill()
        where = f"127.0.0.1:{dead.port},127.0.0.1:{sentinel.port}"
        url = f"redis+sentinel://{where}/fleet/3?sentinel_username=watcher&sentinel_password=watchword"
        one, other = [await stack.enter_async_context(replica(url)) for _ in range(2)]
        master.ask("ACL", "SETUSER", "default", "-psync", "-sync")
        master.ask("CLIENT", "KILL", "TYPE", "replica")
        await one.hold(ID, record(1), 60, 9)
        await shows(other, ID, record(1))
        assert await one.store.append_roster(FLEET, 0, b"lost")
        if fault == "killed":
            master.kill()
        else:
            await until(lambda: sentinel.obeys("SENTINEL", "FAILOVER", "fleet"))
        channel = b"mobistream:1:news:3"
        await until(lambda: standby.obeys("PUBSUB", "NUMSUB", channel) == [channel, 2])
        await one.hold(ID, record(2), 60, 9)
        newcomer = await stack.enter_async_context(replica(url))
        for table in other, newcomer:
            await shows(table, ID, record(1), record(2))
        assert await one.store.append_roster(FLEET, 0, b"kept")
        assert await newcomer.store.read_roster(FLEET, 0) == [b"kept"]


async def test_replicas_that_race_to_append_never_share_a_position(server, pair, monkeypatch):
    monkeypatch.setattr("nameserver.redis_store.PAGE", 10)
    for at in range(50):
        entries = [b"%d by %d" % (at, number) for number in range(2)]
        appends = (each.store.append_roster(FLEET, at, entries[n]) for n, each in enumerate(pair))
        taken = await asyncio.gather(*appends)
        assert sum(taken) == 1
        assert await pair[0].store.read_roster(FLEET, at) == [entries[taken.index(True)]]
    name = f"mobistream:1:roster:{FLEET}"
    assert await pair[1].store.read_roster(FLEET, 0) == server.ask("LRANGE", name, 0, -1)
    assert server.ask("PTTL", name) == -1


async def test_the_manuals_user_may_do_all_that_fleets_need(server):
    server.ask(*re.search("ACL SETUSER .*", MANUAL.read_text())[0].split())
    async with replica(server.url.replace("//", "//mobistream:PASSWORD@")) as table:
        assert [await table.store.append_roster(FLEET, 0, b"first") for _ in range(2)] == [
            True,
            False,
        ]
        await table.store.save_sightings(FLEET, {ID: SEEN, FLEET: None})
        assert await table.store.sightings(FLEET) == {ID: SEEN}
        assert await table.store.read_roster(FLEET, 0) == [b"first"]
        server.ask("ACL", "SETUSER", "mobistream", "-lrange")
        with pytest.raises(OSError, match=r"no permissions.*lrange"):
            await table.store.read_roster(FLEET, 0)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_calls_about_fleets_fail_in_an_outage_and_work_after_it(server, fault):
    async with replica(server.url, timing=dataclasses.replace(QUICK, fleet_timeout=1)) as table:
        await table.store.read_roster(FLEET, 0)
        with server.frozen() if fault == "frozen" else contextlib.ExitStack() as stack:
            if stack:
                server.kill()
                stack.callback(server.start)
            outcomes = await asyncio.gather(
                table.store.sightings(FLEET),
                table.store.read_roster(FLEET, 0),
                table.store.append_roster(FLEET, 0, b"refused"),
                table.store.save_sightings(FLEET, {ID: SEEN}),
                return_exceptions=True,
            )
        assert [type(each) for each in outcomes] == [OSError] * 4
        assert await table.store.append_roster(FLEET, 0, b"first")
        assert await table.store.read_roster(FLEET, 0) == [b"first"]


async def test_an_idle_connection_that_redis_closed_fails_no_call(server, pair):
    assert await pair[0].store.append_roster(FLEET, 0, b"first")
    server.ask("CLIENT", "KILL", "TYPE", "normal")
    assert await pair[0].store.append_roster(FLEET, 1, b"second")


async def test_a_malformed_sighting_hides_no_other(server, pair, events):
    await pair[0].store.save_sightings(FLEET, {ID: SEEN})
    server.ask("HSET", f"mobistream:1:sightings:{FLEET}", "other", "hello?")
    assert await pair[1].store.sightings(FLEET) == {ID: SEEN}
    assert events() == ["store entry ignored"]


def refusal_of(url, monkeypatch):
    monkeypatch.setattr("nameserver.main.configure_logging", lambda **_: None)
    result = CliRunner().invoke(main, ["--listen", "127.0.0.1:0", "--open", "--store", url])
    [line] = result.stderr.splitlines()
    assert result.exit_code == 1
    return line


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://", "malformed"),
        ("redis://127.0.0.1:hunter2", "malformed"),
        ("redis://127.0.0.1:1/hunter2@127.0.0.1", "percent-encoded"),
        ("redis://127.0.0.1:1#hunter2@127.0.0.1", "percent-encoded"),
        ("redis://:[hunter2@127.0.0.1", "percent-encoded"),
        ("redis://:hunter2@127.0.0.1:1,127.0.0.1:2", "malformed"),
        ("redis+sentinel://:hunter2@127.0.0.1:1", "/MASTER"),
        ("redis://127.0.0.1:1?hunter2@127.0.0.1", "no options"),
        ("rediss://127.0.0.1:1?password=hunter2", "only values for ssl_ca_certs"),
        ("rediss://:hunter2@127.0.0.1:1?ssl_ca_certs=/no/such", "ssl_ca_certs .*No such file"),
    ],
)
def test_a_bad_url_gets_one_line_without_its_password(url, cause, monkeypatch):
    line = refusal_of(url, monkeypatch)
    assert re.search(cause, line) and "hunter2" not in line


def test_a_missing_extra_is_named(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("nameserver.redis_")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "redis.asyncio", None)
    assert "mobistream[redis]" in refusal_of("redis://127.0.0.1:1", monkeypatch)


def write_certificate(path):
    key = ec.generate_private_key(ec.SECP256R1())
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    day = datetime.timedelta(days=1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(loopback, critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    secret = key.private_bytes(pem, form, serialization.NoEncryption())
    path.write_bytes(secret + certificate.public_bytes(pem))
    return path
