"""What anyone who reaches the port can take: handshakes, and lines of the log."""

import asyncio
import contextlib
import logging

import pytest

from mobistream import Reason, log
from mobistream.discovery import messages as m
from mobistream.links.acceptor import FAILURE_RATE
from mobistream.links.link import HANDSHAKE_TIMEOUT
from mobistream.protocol import endings
from mobistream.protocol import frames as f
from mobistream.protocol import mux_frames as mux
from mobistream.system.lifecycle import max_strangers
from tests.limits.rogue import (
    MIB,
    Rogue,
    Tap,
    echo,
    echo_time,
    fresh_state,
    holding_at_most,
    now,
    serve,
)
from tests.nameserver.support import ask, dial

pytestmark = pytest.mark.virtual

MAX_WAITING = max_strangers()
TLS_HEADER = b"\x16\x03\x01\x3f\xff"  # of a record that takes long to complete


@pytest.fixture
async def server(world):
    return await serve(await world.endpoint(nameserver=[]))


async def crowd(machine, address, count):
    return await asyncio.gather(*(Tap().dial(machine, address) for _ in range(count)))


async def test_a_flood_of_handshakes_crowds_out_only_its_own_source(world, server):
    slow = await Rogue(world.network.machine(), server).dial()
    machine, flood = world.network.machine(), [Tap() for _ in range(2 * MAX_WAITING)]
    with holding_at_most(4 * MIB):
        await asyncio.gather(*(tap.dial(machine, server.addresses[0]) for tap in flood))
        await asyncio.sleep(1)
    assert sum(not tap.closed.is_set() for tap in flood) == MAX_WAITING - 1
    assert not slow.error
    assert await echo_time(await world.endpoint(), server) < 0.1


async def test_the_nameserver_has_the_same_limit_on_handshakes(world):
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


async def test_an_empty_frame_does_not_stand_for_a_greeting(world, server):
    _, answer = await Rogue(world.network.machine(), server).ask(b"")
    assert answer.reason is Reason.PROTOCOL_ERROR


async def test_a_session_without_a_stream_does_not_prolong_a_strangers_time(world, server):
    await server.start_server(echo, "private", allow=[])
    session, start = await Rogue(world.network.machine(), server).start(), now()
    while not session.link.error:
        session.request("private")
        await asyncio.sleep(0.5)
    assert now() - start == pytest.approx(HANDSHAKE_TIMEOUT, abs=1)


async def test_strangers_get_only_so_many_handshakes_a_second_and_others_take_turns(world, server):
    async def knock(rogue):
        nonlocal handshakes
        while True:
            with contextlib.suppress(ConnectionError):
                (await rogue.dial()).drop()
                handshakes += 1

    handshakes, stranger = 0, Rogue(world.network.machine(), server)
    flood = [asyncio.create_task(knock(stranger)) for _ in range(50)]
    await asyncio.sleep(2)
    before, start = handshakes, now()
    assert await echo_time(await world.endpoint(), server) < 0.15
    await asyncio.sleep(start + 3 - now())
    assert handshakes - before == pytest.approx(3 * FAILURE_RATE, rel=0.05)
    for task in flood:
        task.cancel()


async def test_clients_that_are_let_in_do_not_count_against_that_rate(world, server):
    rogue, start = Rogue(world.network.machine(), server), now()
    for _ in range(5):
        await asyncio.gather(*(rogue.open("ignore") for _ in range(100)))
    assert now() - start < 5 * 4 * world.network.round_trip


async def test_strangers_cannot_make_an_endpoint_forget_a_start(world, server, monkeypatch):
    """If it did, a client whose answer was lost could have its first bytes taken twice."""
    monkeypatch.setattr(endings, "MAX_REMEMBERED", 3)
    client, stranger = (Rogue(world.network.machine(), server) for _ in range(2))
    session = await client.open("ignore", patience=1)
    session.link.drop()
    await asyncio.sleep(2)
    for _ in range(5):
        await (other := await stranger.start()).sync()
        other.link.drop()
    _, answer = await client.ask(f.Start(session.id, f.MAX_WRAP, fresh_state(2)))
    assert answer == f.Close(Reason.PATIENCE)


async def test_a_peer_that_is_refused_in_a_loop_hides_no_other_from_the_log(world, server, caplog):
    await server.start_server(echo, "private", allow=[])
    noisy, quiet = (Rogue(world.network.machine(), server) for _ in range(2))
    for rogue in [noisy] * 20 + [quiet]:
        assert await rogue.try_open("private") == mux.Refuse(Reason.NOT_ALLOWED)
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


async def test_a_start_that_its_retry_overtook_is_not_taken_later(world, server, monkeypatch):
    monkeypatch.setattr(endings, "MAX_REMEMBERED", 1)
    client = Rogue(world.network.machine(), server)
    slow_link = await client.dial()
    retry, other = await client.open("ignore"), await client.open("ignore")
    for session in retry, other:
        session.link.send([f.Close(Reason.SHUTDOWN)])
        await asyncio.sleep(1)
    slow_link.send([f.Start(retry.id, f.MAX_WRAP, fresh_state(1))])
    with pytest.raises(ConnectionResetError):
        await slow_link.receive()
