"""Invitations, names and administrators."""

import asyncio

import pytest

from mobistream.discovery import messages as m
from mobistream.fleet.requests import NotServed
from mobistream.ids import short
from mobistream.links.link import Link
from tests.fleet.support import Site, granted, let_invitations_age, reaches

pytestmark = pytest.mark.virtual


async def test_a_token_admits_as_many_as_it_says_even_all_at_once(site):
    token = await site.invite("robots", uses=3)
    tries = (site.join(f"robot-{n}", token) for n in range(5))
    errors = [str(each) for each in await asyncio.gather(*tries, return_exceptions=True)]
    assert errors.count("cannot join: the invitation is used up") == 2
    assert len((await site.synced("desk")).members) == 3 + 3
    assert len(await site.entries()) == 8 + 1 + 3


async def test_an_expired_token_says_so_and_its_members_stay(site, monkeypatch):
    await site.join("early", token := await site.invite("robots", uses=5, lifetime=60))
    let_invitations_age(monkeypatch, 62)
    with pytest.raises(ValueError, match="expired"):
        await site.join("late", token)
    assert not site.home("late").roster_file.exists()
    await site.start("early")
    assert await reaches(await site.start("alice"), "early")


async def test_a_cancelled_token_says_so(site):
    token = await site.invite("robots")
    await site.edit("cancel", token.text())
    with pytest.raises(ValueError, match="cancelled"):
        await site.join("late", token)


async def test_an_administrator_sees_a_join_that_came_just_before_its_cancellation(
    site, monkeypatch
):
    held, send = [], Link.send

    def answer_first(link, frames):
        """As a busy nameserver does, which tells of several entries together."""
        if link.peer_id == site.id("desk"):
            held.extend(frames)
            if not any(isinstance(frame, m.Appended) for frame in held):
                return
            frames = sorted(held, key=lambda frame: isinstance(frame, m.Entries))
            monkeypatch.setattr(Link, "send", send)
        send(link, frames)

    token = await site.invite("ops", uses=5)
    async with site.admin() as admin:
        monkeypatch.setattr(Link, "send", answer_first)
        await site.join("thief", token)
        await admin.cancel(short(token.identity.id))
    assert site.roster("desk").members[site.id("thief")].contested == "its invitation is cancelled"


async def test_nobody_takes_a_name_that_is_in_use(site):
    token = await site.invite("robots")
    with pytest.raises(ValueError, match="the name rover is in use"):
        await site.join("spare", token, "rover")
    member = await site.join("spare", token, "rover", rename=True)
    assert member.name == f"rover-{short(member.id)}"
    assert site.roster("spare").id_of("rover") == site.id("rover")


async def test_joining_again_uses_nothing_up_and_brings_back_a_lost_roster(site):
    member = await site.join("drone", token := await site.invite("robots"))
    site.home("drone").roster_file.unlink()
    assert await site.join("drone", token) == await site.join("drone", token) == member


async def test_a_removed_member_needs_a_new_invitation(site):
    await site.join("bob", token := await site.invite("ops", uses=5))
    await site.edit("remove", "bob", True)
    site.home("bob").roster_file.unlink()
    with pytest.raises(ValueError, match="needs a new invitation"):
        await site.join("bob", token)
    await site.add("bob", "ops", "bob")
    await site.start("rover")
    assert await reaches(await site.start("bob"), "rover")


async def test_an_id_that_the_administrator_never_saw_join_can_be_removed(site):
    await site.edit("remove", site.id("unseen").upper())
    assert site.roster("desk").was_removed(site.id("unseen"))


async def test_a_machine_is_in_one_fleet_at_a_time(site, world, tmp_path):
    await (other := Site(world, tmp_path / "other")).found()
    with pytest.raises(ValueError, match="in another fleet"):
        await site.join("alice", await other.invite("ops"))


async def test_two_edits_at_once_lose_neither(site):
    await site.edit("appoint", "alice")
    async with site.admin() as desk, site.admin("alice") as alice:
        await asyncio.gather(desk.grant("a", "b", ["x"]), alice.grant("a", "b", ["y"]))
        await asyncio.gather(desk.revoke("ops", "robots", []), alice.grant("ops", "robots", ["z"]))
    await site.start("rover")
    expected = {("a", "b", "x"), ("a", "b", "y"), ("ops", "robots", "z")}
    assert granted(site.roster("rover")) == expected


async def test_a_second_administrator_carries_on_without_the_founder(site):
    await site.edit("appoint", "alice")
    await site.edit("remove", "desk", by="alice")
    await site.start_nameserver()
    await site.join("drone", await site.edit("invite", "robots", 1, 60, by="alice"))
    await site.start("drone")
    assert await reaches(await site.start("alice"), "drone")
    with pytest.raises((NotServed, ValueError), match=r"removed|only an administrator"):
        await site.invite("ops")


async def test_a_dismissed_administrator_stays_a_member_and_can_edit_nothing(site):
    await site.edit("appoint", "alice")
    async with site.admin("alice") as alice:
        await site.edit("dismiss", "alice")
        with pytest.raises(ValueError, match="not signed by an administrator"):
            await alice.grant("ops", "admins", [])
    with pytest.raises(ValueError, match="only an administrator can do that: desk"):
        await site.edit("remove", "desk", by="alice")
    await site.start("rover")
    assert await reaches(await site.start("alice"), "rover")


@pytest.mark.parametrize("method", ["remove", "dismiss"])
async def test_the_last_administrator_stays_even_if_two_leave_at_once(site, method):
    await site.edit("appoint", "alice")
    async with site.admin() as desk, site.admin("alice") as alice:
        leaving = getattr(desk, method)("desk"), getattr(alice, method)("alice")
        results = await asyncio.gather(*leaving, return_exceptions=True)
    assert sum("the only administrator" in str(each) for each in results) == 1
    await site.start("rover")
    assert len(site.roster("rover").admins) == 1
