"""Daemons that share a real Redis: watching and relaying across them, and losing one."""

import asyncio
import contextlib
import json
import os
import random

import pytest

from mobistream import Endpoint, Identity
from mobistream.discovery import messages as m
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.testing import Network
from nameserver.daemon import Nameserver
from nameserver.limits import Limits
from nameserver.redis_store import RedisStore
from nameserver.relay import CODEC, RelayFor
from tests import needs
from tests.nameserver.redis_servers import QUICK, Server, until
from tests.nameserver.support import INSTANCE, ask, dial, echoes, publish, serve_echo
from tests.nameserver.test_command import COMMAND
from tests.nameserver.test_relay import read_to_the_end

pytestmark = pytest.mark.one_loop

CALLER, TARGET, THIRD = (Identity.generate() for _ in range(3))
REQUEST = m.Relay(TARGET.id, INSTANCE)


class Site(contextlib.AsyncExitStack):
    """Replicas and clients on a network in memory. Only Redis is outside it."""

    def __init__(self):
        super().__init__()
        self.redis = self.enter_context(Server())
        self.network = Network()
        self.stores, self.machines, self.banned = {}, {}, {}

    async def replica(self, identity=None, *, bridges=(), advertise=None, **limits):
        store, machine, banned = RedisStore(self.redis.url, QUICK), self.network.machine(), set()
        machine.addresses = lambda: [*bridges, *machine.ips]  # the useless ones first
        daemon = Nameserver(
            identity or Identity.generate(),
            allow=lambda id: id not in banned,
            store=store,
            advertise=advertise and advertise(machine),
            host=machine,
            limits=Limits(**limits),
        )
        await self.enter_async_context(daemon)
        self.stores[daemon], self.machines[daemon], self.banned[daemon] = store, machine, banned
        await until(self._all_acquainted)
        return daemon

    def contact(self, daemon):
        return f"{daemon.id}@{self.machines[daemon].ips[0]}"

    async def dial(self, daemon, identity=None):
        link = await dial(f"{self.contact(daemon)}:7400", identity, self.network.machine())
        self.callback(link.drop)
        return link

    async def published(self, daemon, **fields):
        link = await self.dial(daemon, TARGET)
        assert await ask(link, publish(**fields)) == m.Published()
        others = [each.table for each in self.stores if each is not daemon]

        def has_heard(table):
            ips = self.machines[daemon].ips
            holders = table.replicas_with(TARGET.id, INSTANCE)
            return any(address.host in ips for each in holders for address in each.addresses)

        await until(lambda: all(map(has_heard, others)))
        return link

    async def endpoint(self, contacts):
        machine = self.network.machine(nat=True)
        endpoint = Endpoint(Identity.generate(), nameserver=contacts, host=machine)
        await endpoint.__aenter__()
        self.push_async_callback(endpoint.__aexit__, Exception, Exception(), None)
        return endpoint, machine

    def _all_acquainted(self):
        known = [each for store in self.stores.values() for each in store.replicas().values()]
        return sum(bool(each.id) for each in known) == len(self.stores) * (len(self.stores) - 1)


@pytest.fixture
async def site():
    async with Site() as site:
        yield site


async def requested(site, daemon, target, identity=CALLER):
    caller = await site.dial(daemon, identity)
    caller.send([REQUEST])
    incoming = await target.receive()
    assert incoming.id == identity.id
    return caller, incoming.ticket


async def spliced(site, calls_at, attached_to, accepts_at):
    caller, ticket = await requested(site, calls_at, await site.published(attached_to))
    answerer = await site.dial(accepts_at, TARGET)
    assert await ask(answerer, m.AcceptRelay(ticket)) == m.Spliced(answerer.local, may_unwrap=True)
    assert await caller.receive() == m.Spliced(caller.local, may_unwrap=True)
    return caller, answerer


async def test_a_watch_on_one_replica_hears_a_publish_on_another(site):
    one, other = await site.replica(), await site.replica()
    watcher = await site.dial(one)
    assert (await ask(watcher, m.Watch(TARGET.id))).records == ()
    await site.published(other, serial=7)
    assert [(each.serial, each.attached) for each in (await watcher.receive()).records] == [
        (7, True)
    ]


async def test_heartbeats_write_nothing(site):
    link = await site.published(await site.replica())

    def writes():
        return site.redis.ask("INFO", "commandstats")["cmdstat_hset"]["calls"]

    before, start = writes(), asyncio.get_running_loop().time()
    for _ in range(50):
        await ask(link, m.Ping())
    assert writes() - before <= (asyncio.get_running_loop().time() - start) / QUICK.beat + 3


@pytest.mark.parametrize("accepts_at", range(3))
async def test_a_relay_crosses_replicas_wherever_the_accept_lands(site, accepts_at):
    identity = Identity.generate()
    replicas = [await site.replica(identity, bridges=["172.17.0.1"]) for _ in range(3)]
    caller, answerer = await spliced(site, *replicas[:2], replicas[accepts_at])
    answerer.send([b"hello"])
    assert await caller.receive() == b"hello"
    caller.send([data := random.Random(0).randbytes(300_000)])
    caller.finish()
    assert await read_to_the_end(answerer) == data


async def test_a_link_that_the_target_left_behind_does_not_hide_its_new_one(site):
    one, other = await site.replica(), await site.replica()
    await site.published(one)
    caller, ticket = await requested(site, one, await site.published(other, serial=2))
    answerer = await site.dial(other, TARGET)
    assert await ask(answerer, m.AcceptRelay(ticket)) == m.Spliced(answerer.local, may_unwrap=True)
    assert await caller.receive() == m.Spliced(caller.local, may_unwrap=True)


async def test_consent_is_the_targets_alone_across_replicas(site):
    one, other = await site.replica(), await site.replica()
    target = await site.published(other)
    caller, ticket = await requested(site, one, target)
    assert "ticket" in (await ask(await site.dial(one, THIRD), m.AcceptRelay(ticket))).detail
    target.send([m.Decline(ticket)])
    assert await caller.receive() == m.Denied("the peer declined", code="declined")


@pytest.mark.parametrize("removed", [CALLER, TARGET], ids=["caller", "target"])
@pytest.mark.parametrize("at", [0, 1])
async def test_either_replica_can_remove_either_end(site, removed, at):
    replicas = await site.replica(), await site.replica()
    links = await spliced(site, *replicas, replicas[1])
    site.banned[replicas[at]].add(removed.id)
    replicas[at].check_access()
    for link in links:
        assert await read_to_the_end(link) == b""
    assert isinstance(await ask(await site.dial(replicas[0], CALLER), REQUEST), m.Denied)


async def test_a_removed_ids_record_does_not_outlive_a_replica_that_never_heard_of_it(site):
    one, other = await site.replica(), await site.replica()
    await site.published(other)
    site.banned[one].add(TARGET.id)
    one.check_access()
    watcher = await site.dial(one)
    records = (await ask(watcher, m.Watch(TARGET.id))).records
    await other.__aexit__()
    async with asyncio.timeout(10):
        while records:
            records = (await watcher.receive()).records
    assert not await one.listing()


async def test_the_targets_replica_keeps_its_limits_and_charges_the_caller(site):
    one, other = await site.replica(), await site.replica(relays=1, total_relays=2)
    target = await site.published(other)
    await requested(site, one, target)
    assert (await ask(await site.dial(one, CALLER), REQUEST)).detail.endswith("-relays-per-id")
    await requested(site, one, target, THIRD)
    assert (await ask(await site.dial(one), REQUEST)).detail.endswith("--max-relays")


async def test_every_replica_on_the_way_allows_for_the_targets_long_ttl(site):
    replicas = [await site.replica(silence=0.5) for _ in range(3)]
    caller, answerer = await spliced(site, *replicas)
    idle = await site.dial(replicas[0])
    await ask(idle, m.Ping())
    await read_to_the_end(idle)  # so more than `silence` has passed
    answerer.send([b"hello"])
    assert await caller.receive() == b"hello"


async def test_a_replica_is_dialled_where_it_advertises(site, caplog):
    one = await site.replica()
    other = await site.replica(advertise=lambda machine: f"{machine.ips[0]}:7399")
    await site.published(other)
    denied = await ask(await site.dial(one, CALLER), REQUEST)
    assert denied == m.Denied("another replica failed: it can't be reached")
    assert "replica unreachable" in caplog.text and ":7399" in caplog.text
    third = await site.replica(bridges=["10.9.9.9"], advertise=lambda machine: machine.ips[0])
    assert third.contact.endswith("@10.9.9.9:7400")
    await spliced(site, one, third, third)


async def test_a_replica_is_dialled_at_each_address_of_its_name(site):
    one, other = await site.replica(), await site.replica(advertise=lambda machine: "two.example")
    refusing = site.network.machine().ips[0]
    site.network.names["two.example"] = [refusing, *site.machines[other].ips]
    caller = await site.dial(one, CALLER)
    assert await ask(target := await site.dial(other, TARGET), publish()) == m.Published()
    await until(lambda: one.table.get(TARGET.id))
    caller.send([REQUEST])
    assert (await target.receive()).id == CALLER.id


async def test_only_a_replica_may_speak_for_another_id(site):
    one, _ = await site.replica(), await site.replica()
    await site.published(one)
    link = Link(TlsContext(THIRD), CODEC, expect=one.id)
    await site.network.machine().connect(Contact.parse(one.contact).address, link)
    await link.secured()
    site.callback(link.drop)
    answer = await ask(link, RelayFor(TARGET.id, INSTANCE, CALLER.id, 0))
    assert answer == m.Denied("this id is not that of a replica")


async def keep_moving(machines, reader, writer, times=3):
    for number in range(times):
        for machine in machines:
            machine.move()
        assert await echoes(reader, writer, random.Random(number).randbytes(20_000), within=30)
        assert writer.get_extra_info("stream").stats.path == "relay"


async def two_nats(site, servers_contacts, clients_contacts):
    server, here = await site.endpoint(servers_contacts)
    client, there = await site.endpoint(clients_contacts)
    await serve_echo(server)
    stream = (here, there), *await client.open_connection(server.id, "echo")
    await keep_moving(*stream)
    return stream


async def test_peers_that_know_one_replica_each_keep_moving_while_redis_is_killed(site):
    stream = await two_nats(site, *[site.contact(await site.replica()) for _ in range(2)])
    site.redis.kill()
    await keep_moving(*stream)
    assert all(store.problem for store in site.stores.values())
    site.redis.start()
    await keep_moving(*stream)
    await until(lambda: not any(store.problem for store in site.stores.values()))
    await keep_moving(*stream)


@pytest.mark.parametrize("set_up", ["a list", "one name"])
async def test_peers_keep_moving_while_a_replica_vanishes(site, set_up):
    identity = Identity.generate() if set_up == "one name" else None
    replicas = [await site.replica(identity) for _ in range(2)]
    site.network.names["ns.example"] = [site.machines[each].ips[0] for each in replicas]
    contacts = f"{identity.id}@ns.example" if identity else list(map(site.contact, replicas))
    stream = await two_nats(site, contacts, contacts)
    with site.machines[replicas[0]].outage():
        await keep_moving(*stream)


@contextlib.asynccontextmanager
async def process(url, home):
    environment = {**os.environ, "MOBISTREAM_HOME": str(home), "MOBISTREAM_STORE": url}
    daemon = await asyncio.create_subprocess_exec(
        *COMMAND, "--open", "--relay", env=environment, stderr=asyncio.subprocess.PIPE
    )
    try:
        while (event := json.loads(await daemon.stderr.readline()))["event"] != "listening":
            pass
        yield daemon, event["contact"]
    finally:
        if daemon.returncode is None:
            daemon.kill()
        await daemon.communicate()


@needs.slow
@pytest.mark.parametrize("victim", ["replica", "redis"])
async def test_kill_9_loses_no_stream_while_both_peers_move(victim, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        redis = stack.enter_context(Server())
        (doomed, one), (_, other) = [await enter(process(redis.url, tmp_path / n)) for n in "ab"]
        contacts = ([one, other], [one, other]) if victim == "replica" else (one, other)
        server, client = [
            await enter(Endpoint(Identity.generate(), nameserver=each, listen=None))
            for each in contacts
        ]
        await serve_echo(server)
        reader, writer = await client.open_connection(server.id, "echo")
        for number in range(9):
            writer.write(data := random.Random(number).randbytes(200_000))
            if number == 3:
                (doomed if victim == "replica" else redis).kill()
            if number == 6 and victim == "redis":
                redis.start()
            await asyncio.gather(server.migrate(), client.migrate())
            assert await asyncio.wait_for(reader.readexactly(len(data)), 30) == data
        writer.write_eof()
        assert await reader.read() == b""
        assert writer.get_extra_info("stream").stats.resumes >= 9
