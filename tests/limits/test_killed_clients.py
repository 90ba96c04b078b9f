"""Clients that vanish cost a server little while it waits for them, and nothing afterwards."""

import asyncio
import gc
import sys

import psutil
import pytest

from mobistream import PeerRefused, Reason, Settings, StreamLost
from mobistream.links.manager import BACKGROUND_ROUNDS
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.frames import MAX_QUERY
from mobistream.protocol.rates import SLOW_DELAY
from mobistream.system.host import Host
from mobistream.testing import World
from tests import loopback
from tests.internals import INQUIRE_AFTER
from tests.limits.rogue import Rogue, contact, echo_time, serve
from tests.traffic import until
from tests.verify.simulation.plain_tls import in_place_of_tls

PATIENCE = 1800


async def kill_clients(world, count, monkeypatch):
    """Each has its own key, machine and address, and half lose power without a word."""
    server = await serve(await world.endpoint(settings=Settings(patience=PATIENCE)))
    machine, loop = world.machine_of(server), asyncio.get_running_loop()

    async def visit(number):
        rogue = Rogue(world.network.machine(), server)
        session = await rogue.open("echo")
        session.link.send([AddressUpdate(0, (Address(rogue.host.ips[0], 7401),), 7401)])
        await asyncio.sleep(0.1)
        rogue.host.silenced = bool(number % 2)
        rogue.host.crash().unplug()

    async def visit_and_wait(count):
        for first in range(0, count, 100):
            await asyncio.gather(*map(visit, range(first, min(first + 100, count))))
        assert len(server.streams) == count
        await asyncio.sleep(PATIENCE - 2 * SLOW_DELAY)

    def blocks():
        gc.collect()
        return sys.getallocatedblocks()

    await visit_and_wait(2)  # so that what is made only once has been made
    await asyncio.sleep(3 * SLOW_DELAY)
    tasks, memory = len(asyncio.all_tasks()), blocks()

    await visit_and_wait(count)
    dials, timers, call_at = machine.dials, [], loop.call_at
    with monkeypatch.context() as patch:
        patch.setattr(loop, "call_at", lambda *a, **k: timers.append(None) or call_at(*a, **k))
        await asyncio.sleep(SLOW_DELAY)
    assert len(server.streams) == count
    assert machine.dials - dials <= 4 * count
    assert len(timers) <= 30 * count + 200  # the rest is the nameserver's heartbeat
    waiting = blocks() - memory

    await asyncio.sleep(2 * SLOW_DELAY)
    assert not server.streams
    assert len(machine.connections) == 1
    assert len(asyncio.all_tasks()) == tasks
    assert blocks() - memory < waiting / 5  # bounded caches: addresses, ids, finished streams


@pytest.mark.virtual
async def test_a_server_idles_once_its_clients_are_killed_and_then_forgets_them(world, monkeypatch):
    await kill_clients(world, 30, monkeypatch)


async def visit_and_crash(world, server, count, machine=None, identity=None):
    """That many processes open a stream each. Give the machine that comes back after a crash."""

    async def visit(number):
        rogue = Rogue(machine, server, identity, machine.register()[0])
        session = await rogue.open("echo")
        session.link.send([AddressUpdate(0, (Address(machine.ips[0], 1 + number),), None)])

    machine, identity = machine or world.network.machine(), identity or world.identity()
    for first in range(0, count, 100):
        await asyncio.gather(*map(visit, range(first, min(first + 100, count))))
    await asyncio.sleep(0.1)
    successor = machine.crash()
    await asyncio.sleep(0.1)
    return successor


async def return_after_a_lock_out(world, count):
    settings, identity = Settings(max_streams_per_peer=count), world.identity()
    server = await serve(await world.endpoint(settings=settings, nameserver=[]))
    machine = await visit_and_crash(world, server, count, identity=identity)
    assert len(server.streams) == count
    with pytest.raises(PeerRefused, match="for one identity"):  # a clone knows of no death
        await echo_time(await world.endpoint(identity=identity), server)
    assert await echo_time(await world.endpoint(machine, identity), server) < 0.3
    await asyncio.sleep(5)
    assert not server.streams


async def redial(world, count, *, refused):
    """However many have vanished, they share one rate of dials."""
    server = await serve(await world.endpoint(nameserver=[]))
    machine = await visit_and_crash(world, server, count)
    machine.silenced = not refused
    await asyncio.sleep(40)  # for the first dial to each
    dials = world.machine_of(server).dials
    await asyncio.sleep(60)
    assert 0 < world.machine_of(server).dials - dials <= 60 * BACKGROUND_ROUNDS * 1.05
    assert len(server.streams) == count
    assert await echo_time(await world.endpoint(), server) < 0.1


@pytest.fixture
async def quick_world():
    """For crowds, whose handshakes would take most of the time."""
    with in_place_of_tls():
        async with World(round_trip=0.02) as world:
            yield world


@pytest.mark.virtual
async def test_killed_clients_do_not_lock_their_identity_out(quick_world):
    await return_after_a_lock_out(quick_world, MAX_QUERY + 50)


@pytest.mark.virtual
@pytest.mark.parametrize("refused", [True, False], ids=["refused", "silent"])
async def test_killed_clients_are_redialled_at_a_bounded_rate(quick_world, refused):
    await redial(quick_world, 150, refused=refused)


@pytest.mark.virtual
@pytest.mark.parametrize("nat", [False, True])
async def test_a_killed_clients_streams_end_when_its_machine_next_connects(world, nat):
    server = await serve(await world.endpoint())
    client = await world.endpoint(world.network.machine(nat=nat))
    pair = await world.connect(client, server)
    successor = await world.endpoint(pair.client.machine.crash(), client.identity)
    await asyncio.sleep(3600)
    await echo_time(successor, server)
    with pytest.raises(StreamLost) as caught:
        await asyncio.wait_for(pair.server.reader.read(), 0.001)
    assert caught.value.reason is Reason.RESTARTED


@pytest.mark.virtual
async def test_a_power_cut_that_is_noticed_after_the_machine_is_back_is_reported_too(world):
    server = await serve(await world.endpoint(nameserver=[]))
    client = await world.endpoint(listen=None)
    pair = await world.connect(client, server, contact(server))
    await asyncio.sleep(1)
    with pair.outage():
        machine = pair.client.machine.crash()
    successor = await world.endpoint(machine, client.identity, listen=None)
    await successor.open_connection(contact(server), "echo")
    with pytest.raises(StreamLost, match="restarted"):
        await asyncio.wait_for(pair.server.reader.read(), 20 + INQUIRE_AFTER)


async def test_killed_clients_leave_no_descriptors_or_tasks_behind():
    async def visit():
        session = await Rogue(Host(), server).open("echo", patience=0.2)
        session.link.drop()

    def excess():
        return process.num_fds() - descriptors, len(asyncio.all_tasks()) - tasks

    process = psutil.Process()
    async with loopback.endpoint() as server:
        await serve(server)
        await visit()  # the loop opens some descriptors on first use
        await until(lambda: not server.streams)
        descriptors, tasks = process.num_fds(), len(asyncio.all_tasks())
        await asyncio.gather(*(visit() for _ in range(30)))
        await until(lambda: not server.streams and max(excess()) <= 0)
