"""Members pass entries on, and say which they have."""

import asyncio
import errno
import os

import pytest

from mobistream import PeerRefused
from mobistream.discovery import messages as m
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry
from mobistream.protocol import frames as f
from mobistream.protocol.session import Session
from tests.fleet.support import direct, reaches, working
from tests.fleet.test_access import ends
from tests.internals import membership_of

pytestmark = pytest.mark.virtual


@pytest.fixture
async def offline(site, world):
    """The desk may use ssh on rover, every device knows that, and the nameserver is down."""
    await site.edit("grant", "admins", "robots", ["ssh"])
    for device in "alice", "rover":
        await site.synced(device)
    await world.stop_nameserver()


async def test_a_removal_reaches_a_robot_when_the_administrator_connects(site, offline):
    alice, rover = await site.start("alice"), await site.start("rover")
    stream = await working(alice, direct("rover", rover))
    await site.edit("remove", "alice")
    assert await reaches(await site.start("desk"), direct("rover", rover))
    await ends(stream, "removed from the fleet")
    assert site.roster("rover").was_removed(alice.id)


async def test_an_edit_goes_on_from_member_to_member_over_sessions_that_are_open(site, offline):
    desk, alice, rover = [await site.start(each) for each in ("desk", "alice", "rover")]
    for each in desk, alice:
        await working(each, direct("rover", rover))
    await site.edit("rename", "desk", "office")
    await asyncio.sleep(10)
    assert site.roster("alice").id_of("office") == desk.id


async def test_a_new_grant_works_at_the_first_try_with_no_nameserver(site, offline):
    rover = await site.start("rover")
    await site.edit("grant", "admins", "robots", [f"s{n}" for n in range(100)] + ["web"])
    assert await reaches(await site.start("desk"), direct("rover", rover), "web")


async def test_a_member_that_a_robot_has_not_heard_of_brings_its_own_join(site, world):
    await site.synced("rover")
    await site.add("bob", "ops")
    await world.stop_nameserver()
    rover = await site.start("rover")
    assert await reaches(await site.start("bob"), direct("rover", rover))


async def test_a_removed_member_hears_of_that_from_a_robot_and_of_nothing_later(site, world):
    await site.synced("alice")
    await site.edit("remove", "alice")
    await site.add("secret", "robots")
    await site.synced("rover")
    await world.stop_nameserver()
    alice, rover = await site.start("alice"), await site.start("rover")
    with pytest.raises(PeerRefused, match="removed"):
        await reaches(alice, direct("rover", rover))
    await asyncio.sleep(1)
    assert site.roster("alice").was_removed(alice.id) and not site.roster("alice").id_of("secret")


async def test_a_stranger_with_a_cancelled_token_gets_nothing_from_a_robot(site, world):
    token = await site.invite("ops", uses=5)
    roster = await site.synced("desk")
    await site.edit("cancel", token.text())
    await site.synced("rover")
    await world.stop_nameserver()
    roster.add(token.sign_join(site.home("thief").identity(), "thief", roster.parents))
    roster.path = site.home("thief").roster_file
    roster.create()
    thief, rover = await site.start("thief"), await site.start("rover")
    with pytest.raises(PeerRefused):
        await reaches(thief, direct("rover", rover))
    assert site.roster("thief").entries == roster.entries
    assert thief.id not in site.roster("rover").members


async def test_edits_that_two_made_with_no_nameserver_meet_and_later_reach_it(site, world):
    await site.edit("appoint", "alice")
    await site.edit("grant", "ops", "admins", [])
    await site.synced("alice")
    await world.stop_nameserver()
    for by in "desk", "alice":
        await site.edit("grant", "a", by, [f"s{n}" for n in range(40)], by=by)
    desk, alice = await site.start("desk"), await site.start("alice")
    await working(alice, direct("desk", desk))
    await asyncio.sleep(2)
    assert site.roster("desk").cursor == site.roster("alice").cursor
    await site.start_nameserver()
    await asyncio.sleep(60)
    assert len(await site.entries()) == len(site.roster("desk").entries)


async def test_members_that_agree_send_one_summary_each(site, offline, monkeypatch):
    sent, notify = [], Session.notify
    monkeypatch.setattr(Session, "notify", lambda *a: (sent.append(type(a[1])), notify(*a))[1])
    alice, rover = await site.start("alice"), await site.start("rover")
    await working(alice, direct("rover", rover))
    await asyncio.sleep(600)
    assert [each for each in sent if issubclass(each, f.RosterNotice)] == [f.Summary] * 2


async def heard(desk):
    await asyncio.sleep(3)
    return {each.name: (each.heard, each.saved) for each in await desk.members()}


async def test_the_list_says_who_has_not_heard_the_latest_edit(site, world):
    desk, _, rover = [await site.start(each) for each in ("desk", "alice", "rover")]
    with world.machine_of(rover).outage():
        await site.edit("revoke", "ops", "robots", [])
        assert await heard(desk) == {
            "desk": (True, True),
            "alice": (True, True),
            "rover": (False, True),
        }
    world.machine_of(rover).move()
    assert (await heard(desk))["rover"] == (True, True)


async def test_the_list_says_who_could_not_save_it(site, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    desk, rover = await site.start("desk"), await site.start("rover")
    with monkeypatch.context() as patch:
        patch.setattr(membership_of(rover).roster, "_merge", full)
        await site.edit("remove", "alice")
        assert (await heard(desk))["rover"] == (True, False)
    assert (await heard(desk))["rover"] == (True, True)


async def test_a_nameserver_cannot_say_that_a_member_has_heard(site, world):
    await site.edit("remove", "alice")
    desk = await site.start("desk")
    forged = m.RosterReceipt(site.roster("desk").edit_digest, True, bytes(64))
    [fleet] = world.nameserver._fleets
    fleet.sightings.note(site.id("rover"), m.Sighting(0, (), "", forged))
    assert (await heard(desk))["rover"] == (None, None)


async def test_a_members_own_edit_does_nothing(site, offline):
    alice, rover = await site.start("alice"), await site.start("rover")
    roster = membership_of(alice).roster
    grant = e.Grant(alice.id, roster.parents, "ops", "robots", None)
    roster._signers.add(alice.id)
    roster.add(Entry.sign(roster.fleet, grant, alice.identity))
    with pytest.raises(PeerRefused, match="no grant"):
        await reaches(alice, direct("rover", rover), "web")
