"""Clients that vanish cost a server little while it waits for them, and nothing afterwards."""

import asyncio
import dataclasses
import gc
import sys

import psutil
import pytest

from mobistream import Settings
from mobistream.links.host import Host
from mobistream.protocol.addresses import Address, AddressUpdate
from mobistream.protocol.frames import Open
from mobistream.protocol.rates import SLOW_DELAY
from tests import loopback
from tests.limits.rogue import Rogue, serve, standing

PATIENCE = 1800


async def kill_clients(world, count, monkeypatch):
    """Each has its own key, machine and address, and half lose power without a word."""
    server = await serve(await world.endpoint(settings=Settings(patience=PATIENCE)))
    machine, loop = world.machine_of(server), asyncio.get_running_loop()

    async def visit(number):
        rogue = Rogue(world.network.machine(), server)
        link, _ = await rogue.open("echo")
        link.send([AddressUpdate(0, (Address(rogue.host.ips[0], 7401),), 7401)])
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


async def test_killed_clients_leave_no_descriptors_or_tasks_behind():
    async def visit():
        rogue = Rogue(Host(), server)
        link, _ = await rogue.ask(Open(bytes(16), "echo", 2**32, impatient))
        link.drop()

    def excess():
        return process.num_fds() - descriptors, len(asyncio.all_tasks()) - tasks

    impatient, process = dataclasses.replace(standing(), patience_ms=200), psutil.Process()
    async with loopback.endpoint() as server:
        await serve(server)
        await visit()  # the loop opens some descriptors on first use
        await until(lambda: not server.streams)
        descriptors, tasks = process.num_fds(), len(asyncio.all_tasks())
        await asyncio.gather(*(visit() for _ in range(30)))
        await until(lambda: not server.streams and max(excess()) <= 0)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)
