import asyncio
import functools
import random

import pytest

from mobistream.snapshot import GroupError
from tests.snapshot.banks import banks_in, entered, total, trading

pytestmark = pytest.mark.virtual
MIB = 1 << 20


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), None)


async def test_moves_and_outages_only_delay_snapshots(world):
    rng, shots = random.Random(1), []
    async with entered(*await banks_in(world, 4)) as banks, trading(banks, rng, pause=0.2):
        for _ in range(4):
            away, *movers = (world.machine_of(bank.endpoint) for bank in rng.sample(banks, 3))
            with away.outage():
                taking = asyncio.gather(*(bank.group.snapshot() for bank in banks))
                for machine in movers:
                    machine.move()
                await asyncio.sleep(3)
                assert not taking.done()
            shots += await taking
    assert [total(shot) for shot in shots] == [400] * 16
    assert any(shot.in_flight for shot in shots)


async def test_a_group_of_one_catches_what_it_sent_itself(world):
    async with entered(*await banks_in(world, 1)) as (a,):
        a.pay(a.id, 30)
        shot = await a.group.snapshot()
        assert (shot.states, shot.in_flight) == ({a.id: 70}, {(a.id, a.id): [30]})
        a.pay(a.id, 1)
        await a.leave()
        assert a.balance == 100


async def test_on_message_may_send(world):
    async with entered(*await banks_in(world, 3)) as (a, b, c):
        for bank, onward in (a, b), (b, c), (c, a):
            bank.on_message = lambda _, coin, g=bank.group, to=onward.id: g.send(to, coin)
        a.pay(b.id, 7)
        for bank in a, b, c:
            assert list((await bank.group.snapshot()).in_flight.values()) == [[7]]
        for bank in a, b, c:
            bank.on_message = bank.deposit


async def test_values_are_copied_at_that_instant_and_keep_their_shape(world):
    async with entered(*await banks_in(world, 2)) as (a, b):
        value = {1: b"\xff", (2, (3,)): ("é", None, 1.5), "deep": nested(99)}
        expected = {1: b"\xff", (2, (3,)): ["é", None, 1.5], "deep": nested(99)}
        a.state = lambda: value
        a.group.send(b.id, value)
        taking = asyncio.create_task(a.group.snapshot())
        await asyncio.sleep(0)
        value.clear()
        assert (await taking).states[a.id] == await b.messages.get() == expected


async def test_a_bad_send_sends_nothing_and_breaks_nothing(world):
    loop = []
    loop.append(loop)
    swollen = functools.reduce(lambda inner, _: [inner, inner], range(60), "x" * 1000)
    async with entered(*await banks_in(world, 2)) as (a, b):
        for peer, message, error, words in [
            (world.identity().id, 1, ValueError, "is no member"),
            ("nobody", 1, ValueError, "nickname"),
            (None, 1, TypeError, "not NoneType"),
            (b.id, {1}, TypeError, "not a msgpack value"),
            (b.id, 1 << 64, ValueError, "64 bits"),
            (b.id, bytes(MIB - 4), ValueError, "too large"),
            (b.id, swollen, ValueError, "too large"),
            (b.id, nested(101), ValueError, "nested"),
            (b.id, loop, ValueError, "nested"),
        ]:
            with pytest.raises(error, match=words):
                a.group.send(peer, message)
        a.group.send(b.id, bytes(MIB - 5))
        assert await b.messages.get() == bytes(MIB - 5)
        assert total(await a.group.snapshot()) == 200


async def test_drain_waits_out_an_outage(world):
    async with entered(*await banks_in(world, 2)) as (a, b):

        async def flood():
            for _ in range(100):
                a.group.send(b.id, bytes(10_000))
                sent.append(None)
                await a.group.drain()

        with world.machine_of(b.endpoint).outage():
            sent, flooding = [], asyncio.create_task(flood())
            await asyncio.sleep(10)
            assert len(sent) < 50
        await flooding
        await a.leave()
        assert b.messages.qsize() == 100


async def test_messages_overtake_a_large_result(world):
    async with entered(*await banks_in(world, 2)) as (a, b):
        state = random.Random(0).randbytes(4 * MIB)
        b.state = lambda: state
        taking = asyncio.create_task(a.group.snapshot())
        await asyncio.sleep(0.05)
        b.group.send(a.id, "urgent")
        assert await a.messages.get() == "urgent"
        assert a.endpoint.streams[0].stats.received < MIB
        assert (await taking).states == {a.id: 100, b.id: state}


async def test_a_cancelled_snapshot_sends_no_more_and_the_next_one_works(world):
    async with entered(*await banks_in(world, 2)) as (a, b):
        b.state = lambda: bytes(8 * MIB)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(a.group.snapshot(), 0.06)
        await asyncio.sleep(10)
        assert 0 < a.endpoint.streams[0].stats.received < 2 * MIB
        b.state = lambda: b.balance
        assert total(await a.group.snapshot()) == 200


async def test_snapshots_past_the_limit_wait_their_turn(world):
    async with entered(*await banks_in(world, 2)) as (a, _):
        shots = await asyncio.gather(*(a.group.snapshot() for _ in range(100)))
        assert [total(shot) for shot in shots] == [200] * 100


async def test_too_much_in_flight_fails_only_that_snapshot(world):
    async with entered(*await banks_in(world, 1)) as (a,):
        for _ in range(17):
            a.group.send(a.id, bytes(MIB - 5))
        with pytest.raises(GroupError, match="limit of 16,777,216 bytes in flight"):
            await a.group.snapshot()
        assert a.messages.qsize() == 17
        assert total(await a.group.snapshot()) == 100
