"""Nameservers that have lost the roster, or never had it, and what strangers get from one."""

import asyncio
import contextlib

import pytest

from mobistream.discovery import messages as m
from mobistream.fleet.requests import NotServed, Requests
from mobistream.fleet.roster import Roster
from mobistream.ids import Contact
from mobistream.links.link import Link
from mobistream.links.tls import TlsContext
from mobistream.protocol.addresses import Address
from mobistream.protocol.codec import Codec, ProtocolError
from nameserver import fleets
from nameserver.daemon import Nameserver
from nameserver.store import Store
from tests.fleet.support import let_invitations_age, reaches
from tests.needs import slow

pytestmark = pytest.mark.virtual


@pytest.mark.parametrize("keep", [0, 1, 4])
@pytest.mark.parametrize("device", ["desk", "rover"])
async def test_any_member_gives_back_what_was_lost(site, device, keep):
    await site.start(device)
    before = await site.entries()
    await site.start_nameserver(keep)
    await asyncio.sleep(15)
    assert await site.entries() == before


async def test_a_stale_member_that_comes_first_undoes_no_removal(site, world):
    await site.add("bob", "ops")
    rover = await site.start("rover")
    await site.edit("remove", "alice")
    await asyncio.sleep(1)
    before = await site.entries()
    with world.machine_of(rover).outage():
        await site.start_nameserver(keep=0)
        alice = await site.start("alice")
        await asyncio.sleep(15)
        assert 0 < len(await site.entries()) < len(before)
    await asyncio.sleep(60)
    assert await site.entries() == before
    assert site.roster("alice").was_removed(alice.id)
    assert await reaches(await site.start("bob"), "rover")


@pytest.mark.parametrize("keep", [0, 7])
async def test_members_come_back_although_their_invitation_has_expired(site, monkeypatch, keep):
    token = await site.invite("robots", uses=100, lifetime=60)
    for number in range(3):
        await site.join(f"robot-{number}", token)
    await site.start("rover" if keep else "robot-2")
    before = await site.entries()
    let_invitations_age(monkeypatch, 62)
    await site.start_nameserver(keep)
    await asyncio.sleep(15)
    assert await site.entries() == before
    with pytest.raises(ValueError, match="expired"):
        await site.join("late", token)


async def test_an_edit_made_before_the_lost_entries_are_back_counts_with_them(site, world):
    await site.edit("appoint", "alice")
    kept = len(await site.entries())
    await site.edit("grant", "ops", "robots", ["a", "b", "c", "ssh"], by="alice")
    await world.stop(await site.start("rover"))
    await site.start_nameserver(kept)
    await site.edit("revoke", "ops", "robots", ["ssh"])
    await site.start("rover")
    await asyncio.sleep(15)
    await site.start("desk")
    for device in "rover", "desk":
        assert {each.service for each in site.roster(device).grants()} == {"a", "b", "c"}


async def test_a_first_boot_waits_for_a_nameserver_that_has_lost_the_roster(site):
    token = await site.invite("robots")
    await site.start_nameserver(keep=0)
    joining = asyncio.create_task(site.join("drone", token, wait=True))
    await asyncio.sleep(20)
    await site.start("desk")
    assert (await asyncio.wait_for(joining, 20)).name == "drone"


def configure(site, contact):
    for device in "desk", "alice", "rover":
        site.home(device).add_nameserver(Contact.parse_nameserver(contact))


async def test_members_pass_each_change_on_to_a_second_nameserver(site, world):
    fleet, store = site.id("desk"), Store()
    host = world.network.machine()
    async with Nameserver(world.identity(), admins=fleet, store=store, host=host) as second:
        site.home("rover").add_nameserver(Contact.parse_nameserver(second.contact))
        await site.start("rover")
        await asyncio.sleep(15)
        for number in range(8):
            await site.edit("grant", "ops", "robots", [f"a{number}"])
            await asyncio.sleep(1)
            await site.edit("grant", "ops", "robots", [f"b{number}"])
            await asyncio.sleep(5)
            assert await store.read_roster(fleet, 0) == await site.entries()


@contextlib.asynccontextmanager
async def released(world):
    """As 0.1.0 does, it ignores a `Publish`'s new fields, and hangs up on the new frames."""
    machine, identity, tasks = world.network.machine(), world.identity(), []
    known = {code: kind for code, kind in m.AS_NAMESERVER.messages.items() if code <= 16}
    codec, context = Codec(m.AS_NAMESERVER.hello, known), TlsContext(identity)

    async def serve(link):
        with contextlib.suppress(OSError, ProtocolError):
            while True:
                if isinstance(await link.receive(), m.Publish):
                    link.send([m.Published()])
        link.drop()

    def on_connected(link):
        tasks.append(asyncio.create_task(serve(link)))

    await machine.listen(Address("", 7400), lambda: Link(context, codec, on_connected=on_connected))
    yield f"{identity.id}@{machine.ips[0]}"
    for task in tasks:
        task.cancel()


@contextlib.asynccontextmanager
async def without_the_fleet(world, allow=lambda id: True):
    async with Nameserver(world.identity(), allow=allow, host=world.network.machine()) as other:
        yield other.contact


def closed(world):
    return without_the_fleet(world, lambda id: False)


@pytest.mark.parametrize("other", [released, without_the_fleet, closed])
async def test_a_nameserver_without_the_fleet_that_answers_first_hinders_nothing(
    site, world, other
):
    async def late(work):
        with world.nameserver_machine.outage():
            task = asyncio.create_task(work)
            await asyncio.sleep(0.5)
        return await task

    async with other(world) as contact:
        configure(site, contact)
        await late(site.join("drone", await late(site.invite("robots"))))
        await site.start("drone")

        async def call():
            return await reaches(await world.endpoint(home=site.home("alice").path), "drone")

        assert await late(call())


async def test_a_nameserver_without_the_fleet_says_what_it_needs(site, world):
    await world.start_nameserver()
    with pytest.raises(NotServed, match=f"--admin {site.id('desk')}"):
        await site.invite("ops")


@pytest.fixture
async def stranger(site, world):
    contacts = [Contact.parse_nameserver(world.nameserver.contact)]
    async with site.links("stranger") as links:
        async with Requests.open(links, contacts, site.id("desk")) as requests:
            yield requests


async def test_a_stranger_cannot_read_the_roster(site, stranger):
    with pytest.raises(NotServed, match="not in the fleet"):
        await stranger.fetch(roster := Roster(site.id("desk")))
    assert not roster.entries


async def test_a_stranger_cannot_ask_who_is_online(site, stranger):
    await stranger.outline()
    with pytest.raises(NotServed, match="not admitted"):
        await stranger.census([site.id("rover")])


async def test_a_strangers_questions_are_limited(stranger):
    for _ in range(fleets.MAX_FRUITLESS):
        await stranger.outline()
    with pytest.raises(NotServed, match="too many requests"):
        await stranger.outline()


async def test_a_stranger_that_repeats_an_entry_is_slowed_and_then_dropped(site, world, stranger):
    entry, answers = site.roster("desk").entries[0], 0
    await asyncio.sleep(19)
    stranger._link.send([m.Append(site.id("desk"), entry.raw)] * 2000)
    with contextlib.suppress(OSError):
        while await stranger._link.receive():
            answers += 1
    assert 0 < answers <= 1 / fleets.REPEAT_PAUSE + 1


@pytest.fixture
async def long_roster(site):
    await site.edit("grant", "a", "b", [f"s{number}" for number in range(600)])


@slow
async def test_a_device_joins_a_roster_of_many_small_entries(site, long_roster):
    await site.add("drone", "robots")
    assert len(site.roster("drone").entries) > 600


@slow
async def test_a_restore_costs_a_running_member_about_what_was_lost(site, long_roster, monkeypatch):
    await site.start("rover")
    await asyncio.sleep(5)
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda *a: (sent.extend(a[1]), send(*a))[1])
    await site.start_nameserver(keep=-1)
    await asyncio.sleep(100)
    assert len(await site.entries()) == len(site.roster("rover").entries)
    down = sum(len(each.entries) for each in sent if isinstance(each, m.Entries))
    assert down + sum(isinstance(each, m.Append) for each in sent) < 10
