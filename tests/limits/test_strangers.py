"""What anyone who reaches the port can take: handshakes, and lines of the log."""

import asyncio
import logging

import pytest

from mobistream import Reason, log
from mobistream.discovery import messages as m
from mobistream.links.acceptor import HANDSHAKE_TIMEOUT, MAX_WAITING
from mobistream.protocol import frames as f
from tests.limits.rogue import MIB, Rogue, Tap, echo, echo_time, holding_at_most, now, serve
from tests.nameserver.support import ask, dial

pytestmark = pytest.mark.virtual

TLS_HEADER = b"\x16\x03\x01\x3f\xff"  # of a record that takes long to complete


@pytest.fixture
async def server(world):
    return await serve(await world.endpoint(nameserver=[]))


async def crowd(machine, address, count):
    return await asyncio.gather(*(Tap().dial(machine, address) for _ in range(count)))


async def test_a_flood_of_handshakes_crowds_out_only_its_own_source(world, server):
    slow = await Rogue(world.network.machine(), server).dial()
    with holding_at_most(4 * MIB):
        flood = await crowd(world.network.machine(), server.addresses[0], 2 * MAX_WAITING)
        await asyncio.sleep(1)
    assert sum(not tap.closed.is_set() for tap in flood) == MAX_WAITING - 1
    assert not slow.error
    assert await echo_time(await world.endpoint(), server) < 0.1


async def test_the_nameserver_has_the_same_gate(world):
    contact = world.nameserver.contact
    flood = await crowd(world.network.machine(), contact.partition("@")[2], MAX_WAITING + 10)
    link = await dial(contact, host=world.network.machine())
    assert await ask(link, f.Ping()) == f.Pong()
    assert sum(not tap.closed.is_set() for tap in flood) < MAX_WAITING


async def test_a_drip_does_not_prolong_a_handshake(world, server):
    tap, start = await Tap().dial(world.network.machine(), server.addresses[0]), now()
    tap.transport.write(TLS_HEADER)
    while not tap.closed.is_set():
        tap.transport.write(b"\0")
        await asyncio.sleep(0.5)
    assert now() - start == pytest.approx(HANDSHAKE_TIMEOUT, abs=1)


async def test_empty_frames_do_not_stand_for_a_greeting(world, server):
    link, start = await Rogue(world.network.machine(), server).dial(), now()
    while not link.error:
        link.send([b""] * 100)
        await asyncio.sleep(0.5)
    assert now() - start == pytest.approx(HANDSHAKE_TIMEOUT, abs=1)


async def test_a_peer_that_is_refused_in_a_loop_hides_no_other_from_the_log(world, server, caplog):
    await server.start_server(echo, "private", allow=[])
    noisy, quiet = (Rogue(world.network.machine(), server) for _ in range(2))
    for rogue in [noisy] * 20 + [quiet]:
        assert (await rogue.try_open("private"))[1] == f.Refuse(Reason.NOT_ALLOWED)
    assert caplog.text.count(noisy.identity.id) == log.LINES_A_MINUTE_PER_PEER
    assert caplog.text.count(quiet.identity.id) == 1


@pytest.mark.parametrize("event", ["peer refused", "link refused", "denied"])
async def test_new_keys_cause_only_so_many_lines_a_minute(
    world, server, caplog, monkeypatch, event
):
    async def offend():
        if event == "denied":
            await ask(await dial(world.nameserver.contact, host=machine), m.Withdraw())
        elif event == "peer refused":
            await Rogue(machine, server).try_open("private")
        else:
            with pytest.raises(ConnectionError):
                await Rogue(machine, server).ask(bytearray(b"\xff" * 4))

    monkeypatch.setattr(log, "LINES_A_MINUTE", 10)
    caplog.set_level(logging.INFO, "mobistream")
    machine = world.network.machine()
    await world.start_nameserver(allow=lambda id: False)
    await server.start_server(echo, "private", allow=[])
    for minute in (1, 2):
        await asyncio.gather(*(offend() for _ in range(15)))
        assert caplog.text.count(event) == 10 * minute
        assert caplog.text.count("too many refusals") == minute
        await asyncio.sleep(60)
