"""The relay, frame by frame."""

import asyncio
import random

import pytest

from mobistream import Identity
from mobistream.discovery import messages as m
from mobistream.protocol.frames import Ping
from tests.nameserver.support import INSTANCE, ask, now

pytestmark = pytest.mark.virtual

CALLER, TARGET, THIRD = (Identity.generate() for _ in range(3))
REQUEST = m.Relay(TARGET.id, INSTANCE)


async def requested(world, target, identity=CALLER):
    caller = await world.dial(identity)
    caller.send([REQUEST])
    incoming = await target.receive()
    assert incoming.id == identity.id
    return caller, incoming.ticket


async def spliced(world, **limits):
    await world.start(**limits)
    caller, ticket = await requested(world, await world.published(TARGET))
    answerer = await world.dial(TARGET)
    assert await ask(answerer, m.AcceptRelay(ticket)) == m.Spliced(answerer.local, may_unwrap=True)
    assert await caller.receive() == m.Spliced(caller.local, may_unwrap=True)
    return caller, answerer


async def read_to_the_end(link):
    received = bytearray()
    with pytest.raises(ConnectionResetError):
        while True:
            received += await link.receive()
    return received


async def test_the_last_bytes_pass_before_a_close_even_at_a_low_rate(world):
    caller, answerer = await spliced(world, relay_rate=10_000)
    data, start = random.Random(0).randbytes(100_000), now()
    caller.send([data])
    caller.finish()
    assert await read_to_the_end(answerer) == data
    assert now() - start == pytest.approx(10, abs=0.5)


async def test_an_end_that_does_not_read_holds_the_sender_back(world):
    world.network.rate = 1e6
    caller, answerer = await spliced(world)
    answerer.pause_reading()
    sent = 0
    for _ in range(500):
        if caller.room:
            caller.send([bytes(10_000)])
            sent += 10_000
        await asyncio.sleep(0.01)
    assert sent < 400_000
    caller.finish()
    assert len(await read_to_the_end(answerer)) == sent


async def test_a_dead_pair_is_dropped_and_frees_its_place(world):
    caller, answerer = await spliced(world, total_relays=1)
    start = now()
    assert await read_to_the_end(caller) == await read_to_the_end(answerer) == b""
    assert now() - start == pytest.approx(60, abs=0.1)
    await requested(world, await world.published(TARGET, serial=2))


@pytest.mark.parametrize("frames", [[Ping()], [m.Unwrap(), b"data"], [m.Unwrap(), m.Unwrap()]])
async def test_a_control_frame_out_of_place_ends_a_splice(world, frames):
    caller, answerer = await spliced(world)
    caller.send(frames)
    assert await asyncio.wait_for(read_to_the_end(answerer), 1) == b""


@pytest.mark.parametrize("removed", [CALLER, TARGET], ids=["caller", "target"])
async def test_removing_either_id_cuts_a_splice(world, removed):
    links = await spliced(world)
    world.ban(removed.id)
    for link in links:
        assert await asyncio.wait_for(read_to_the_end(link), 1) == b""


async def test_an_unanswered_ticket_runs_out(world):
    await world.start(answer_timeout=3)
    caller, ticket = await requested(world, await world.published(TARGET))
    assert await asyncio.wait_for(caller.receive(), 3.1) == m.Denied("the peer did not answer")
    assert "ticket" in (await ask(await world.dial(TARGET), m.AcceptRelay(ticket))).detail


async def test_a_ticket_works_once_and_only_for_its_target(world):
    await world.start()
    _, ticket = await requested(world, await world.published(TARGET))
    (await world.published(THIRD)).send([m.Decline(ticket)])
    answers = [
        await ask(await world.dial(who), m.AcceptRelay(ticket)) for who in (THIRD, TARGET, TARGET)
    ]
    assert list(map(type, answers)) == [m.Denied, m.Spliced, m.Denied]


async def test_a_detached_peer_cannot_be_relayed_to(world):
    await world.start()
    (await world.published(TARGET)).drop()
    assert "not attached" in (await ask(await world.dial(CALLER), REQUEST)).detail


async def test_relays_are_limited_for_each_caller_and_in_all(world):
    await world.start(relays=1, total_relays=2)
    target = await world.published(TARGET)
    first, _ = await requested(world, target)
    assert (await ask(await world.dial(CALLER), REQUEST)).detail.endswith("--max-relays-per-id")
    await requested(world, target, THIRD)
    assert (await ask(await world.dial(), REQUEST)).detail.endswith("--max-relays")
    first.drop()
    await requested(world, target)
