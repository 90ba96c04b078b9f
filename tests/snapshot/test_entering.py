import asyncio

import pytest

from mobistream import ANYONE, Endpoint, Identity, PeerRefused, Settings
from mobistream.config import Home
from mobistream.ids import Contact
from mobistream.snapshot import Group, GroupError
from tests.loopback import contact
from tests.snapshot.banks import Bank, banks_in, entered, total

pytestmark = pytest.mark.virtual


async def test_members_may_be_nicknames_ids_or_addresses_in_any_order_and_repeated(world):
    robot, rover = await world.endpoint(), await world.endpoint()
    Home().add_peer("robot", Contact.parse(contact(robot)))
    async with Endpoint(host=world.network.machine(), listen=":0") as laptop:
        a = Bank(laptop, ["Robot", contact(rover), robot.id, rover.id.upper()])
        b = Bank(robot, iter([rover.id, robot.id, laptop.id]))
        c = Bank(rover, {laptop.id, robot.id})
        async with entered(a, b, c):
            a.pay("robot", 5)
            assert await b.messages.get() == 5
            assert (await c.group.snapshot()).states == {a.id: 95, b.id: 105, c.id: 100}
            await b.leave()
            with pytest.raises(GroupError, match=rf"robot \({b.id}\) left"):
                await a.group.snapshot()


@pytest.mark.parametrize("dialler", [min, max])
async def test_it_is_enough_that_one_of_a_pair_can_dial_the_other(world, dialler):
    identities = {each.id: each for each in (world.identity(), world.identity())}
    near = identities.pop(dialler(identities))
    near = await world.endpoint(identity=near, nameserver=[], listen=None)
    far = await world.endpoint(identity=identities.popitem()[1], nameserver=[])
    async with entered(Bank(near, [contact(far)]), Bank(far, [near.id])) as (_, b):
        assert total(await b.group.snapshot()) == 200


async def test_a_member_that_can_neither_be_found_nor_find_us_is_an_error(world):
    endpoint = await world.endpoint(nameserver=[], listen=None, settings=Settings(lan=False))
    with pytest.raises(GroupError, match="can't be found"):
        await Bank(endpoint, [Identity.generate().id]).enter()


async def test_entering_outwaits_the_open_timeout(world):
    a, b, c = await banks_in(world, 3, settings=Settings(open_timeout=1))
    early = asyncio.gather(a.enter(), b.enter())
    await asyncio.sleep(10)
    assert not a.inside and not b.inside
    await asyncio.gather(early, c.enter())
    async with entered(a, b, c):
        assert total(await a.group.snapshot()) == 300
        assert [len(bank.endpoint.streams) for bank in (a, b, c)] == [2, 2, 2]


async def test_a_member_that_gives_up_waiting_leaves_nothing_and_may_come_again(world):
    a, b, c = await banks_in(world, 3)
    early = asyncio.create_task(a.enter())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(b.enter(), 5)
    assert b.endpoint.streams == []
    await asyncio.gather(early, b.enter(), c.enter())
    async with entered(a, b, c):
        assert total(await b.group.snapshot()) == 300


async def test_what_a_quick_member_sends_waits_until_the_block_has_begun(world):
    endpoints, shots, heard = [await world.endpoint() for _ in range(4)], [], []
    ids, done = [each.id for each in endpoints], asyncio.Barrier(4)

    async def run(endpoint, delay):
        await asyncio.sleep(delay)
        async with Group(
            endpoint, "g", ids, state=lambda: len(group.members), on_message=lambda *_: note(group)
        ) as group:
            for id in ids:
                group.send(id, None)
            shots.append(await group.snapshot())
            await done.wait()

    note = heard.append
    await asyncio.gather(*map(run, endpoints, [0, 0.02, 1, 1.01]))
    assert len(heard) == 16
    assert [shot.states for shot in shots] == [dict.fromkeys(ids, 4)] * 4


async def test_lists_that_disagree_are_an_error_for_everyone(world):
    a, b, c = [await world.endpoint() for _ in range(3)]
    banks = Bank(b, [a.id, c.id]), Bank(c, [a.id, b.id])
    entering = [asyncio.create_task(bank.enter()) for bank in banks]
    await asyncio.sleep(5)
    errors = await asyncio.gather(Bank(a, [b.id]).enter(), *entering, return_exceptions=True)
    assert [type(error) for error in errors] == [GroupError] * 3
    assert all("has other members" in str(error) for error in errors)


async def test_only_members_are_let_in(world):
    async with entered(*await banks_in(world, 2)) as (a, _):
        stranger = await world.endpoint()
        with pytest.raises(PeerRefused):
            await stranger.open_connection(contact(a.endpoint), "bank")
        with pytest.raises(GroupError, match=f"does not list {stranger.id}"):
            await Bank(stranger, [contact(a.endpoint)]).enter()
        assert total(await a.group.snapshot()) == 200


async def test_another_service_of_the_same_name_is_an_error(world):
    a, b = await banks_in(world, 2)

    async def greet(reader, writer):
        writer.write(b"SSH-2.0-OpenSSH\r\n")
        await reader.read()

    await b.endpoint.start_server(greet, "bank", allow=ANYONE)
    with pytest.raises(GroupError, match="not as such a group"):
        await a.enter()


async def test_a_group_can_follow_another_of_the_same_name(world):
    async with entered(*await banks_in(world, 2)) as (a, b):
        await a.leave()
        again = Bank(a.endpoint, [b.id])
        early = asyncio.create_task(again.enter())
        await asyncio.sleep(5)
        await b.leave()
        async with entered(Bank(b.endpoint, [a.id])):
            await early
            async with entered(again):
                assert total(await again.group.snapshot()) == 200


async def test_bad_arguments_are_refused_at_once(world):
    async def later(*arguments):
        pass

    endpoint, plain = await world.endpoint(), {"state": int, "on_message": print}
    for name in plain:
        with pytest.raises(TypeError, match=f"{name} can't be an async function"):
            Group(endpoint, "g", [], **plain | {name: later})
        with pytest.raises(TypeError, match=f"{name} must be a function"):
            Group(endpoint, "g", [], **plain | {name: 5})
    with pytest.raises(TypeError, match="not a string"):
        Group(endpoint, "g", endpoint.id, **plain)
    with pytest.raises(ValueError, match="neither a known nickname"):
        Group(endpoint, "g", ["nobody"], **plain)
    with pytest.raises(ValueError, match="at most 256 members"):
        Group(endpoint, "g", [world.identity().id for _ in range(256)], **plain)
    with pytest.raises(RuntimeError, match="inside `async with`"):
        Group(endpoint, "g", [], **plain).send(endpoint.id, 1)


async def test_a_dial_that_cannot_be_tried_ends_entering_with_its_own_error(world, monkeypatch):
    async def unplugged(address, protocol):
        raise FileNotFoundError("no such device")

    endpoint = await world.endpoint(nameserver=[])
    monkeypatch.setattr(world.machine_of(endpoint), "open_device", unplugged)
    with pytest.raises(FileNotFoundError, match="no such device"):
        await Bank(endpoint, [f"{world.identity().id}@serial:///dev/ttyUSB0"]).enter()
