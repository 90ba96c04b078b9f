"""Access that was taken stays away, and honest members stay in, whatever a nameserver loses."""

import asyncio
import shutil

import pytest

from mobistream import PeerRefused
from mobistream.fleet import entries as e
from mobistream.fleet.entries import Entry
from mobistream.fleet.requests import NotServed
from mobistream.ids import Contact
from tests.fleet.support import let_invitations_age, reaches
from tests.needs import slow

pytestmark = pytest.mark.virtual


async def refused(endpoint, peer, why=None, service="ssh"):
    with pytest.raises(PeerRefused, match=why):
        await reaches(endpoint, peer, service)


async def test_a_removed_robot_with_a_new_key_and_its_old_token_stays_out(site):
    await site.join("drone", token := await site.invite("robots", uses=50))
    _, [ended] = await site.edit("remove", "drone")
    assert ended.terms.id == token.identity.id
    shutil.rmtree(site.home("drone").path)
    with pytest.raises(ValueError, match="the invitation is cancelled"):
        await site.join("drone", token, rename=True)


async def test_a_retired_robots_token_can_be_kept_but_gives_its_name_to_nobody(site):
    await site.join("drone", token := await site.invite("robots", uses=50))
    await site.edit("remove", "drone", True)
    with pytest.raises(ValueError, match=r"reserved.*fleet invite GROUP --name drone"):
        await site.join("other", token, "drone")
    assert (await site.join("other", token)).name == "other"


@pytest.mark.parametrize("method", ["remove", "dismiss"])
async def test_a_former_administrators_tokens_end(site, method):
    await site.edit("appoint", "alice")
    token = await site.edit("invite", "admins", 1, 1000, by="alice")
    await site.edit(method, "alice")
    with pytest.raises(ValueError, match="the invitation is cancelled"):
        await site.join("back", token)


async def test_a_robots_token_does_not_give_what_a_removed_operators_name_was_allowed(site):
    token = await site.invite("robots", uses=50)
    await site.start("rover", allow=["alice"])
    await site.edit("remove", "alice")
    assert (await site.join("thief", token, "alice", rename=True)).name != "alice"
    await refused(await site.start("thief"), "rover")


async def test_an_invitation_for_a_name_gives_no_other(site):
    token = await site.invite("robots", name="drone")
    with pytest.raises(ValueError, match="for the name drone"):
        await site.join("other", token)


async def test_a_nickname_does_not_keep_a_removed_robot_in_front_of_its_spare(site):
    site.home("alice").add_peer("rover", Contact.parse(site.id("rover")))
    alice = await site.start("alice")
    await site.edit("remove", "rover")
    await site.add("spare", "robots", "rover")
    spare = await site.start("spare")
    await asyncio.sleep(1)
    _, writer = await alice.open_connection("rover", "ssh")
    assert len(spare.streams) == 1
    writer.close()


async def test_twenty_removals_at_once_block_no_spare(site):
    names, token = [f"r{n}" for n in range(20)], await site.invite("robots", uses=20)
    for name in names:
        await site.join(name, token)
    await asyncio.gather(*(site.edit("remove", name) for name in names))
    await asyncio.gather(*(site.add(f"spare-{name}", "robots", name) for name in names))
    roster = await site.synced("desk")
    assert [roster.id_of(name) for name in names] == [site.id(f"spare-{name}") for name in names]
    assert not any(each.contested for each in roster.members.values())


# After a nameserver is restored from a backup


async def test_a_cancelled_token_that_joins_after_a_restore_is_listed_and_reaches_nobody(site):
    token = await site.invite("ops", uses=5)
    backup = len(await site.entries())
    await site.edit("cancel", token.text())
    await site.start_nameserver(backup)
    await site.join("thief", token)
    member = (await site.synced("desk")).members[site.id("thief")]
    assert member.contested == "its invitation is cancelled"
    await site.start("rover")
    await refused(await site.start("thief"), "rover", "contested")


@pytest.mark.parametrize("accepted", [False, True])
async def test_a_robot_that_joined_after_the_backup_is_not_shut_out(site, monkeypatch, accepted):
    token = await site.invite("ops", uses=5, lifetime=60)
    backup = len(await site.entries())
    await site.join("late", token)
    if accepted:
        await site.edit("grant", "ops", "robots", ["web"])
        await site.synced("late")
    let_invitations_age(monkeypatch, 62)
    await site.start_nameserver(backup)
    late = await site.start("late")
    await asyncio.sleep(30)
    member = (await site.synced("desk")).members[late.id]
    assert bool(member.contested) != accepted
    if member.contested:
        assert (await site.edit("accept", member.name)).name == "late"
    await site.start("rover")
    await asyncio.sleep(1)
    assert await reaches(late, "rover")


async def test_a_robot_whose_name_and_use_were_taken_after_a_restore_can_be_accepted(site):
    token = await site.invite("robots")
    backup = len(await site.entries())
    await site.join("first", token, "drone")
    await site.start_nameserver(backup)
    await site.join("second", token, "drone")
    first = await site.start("first")
    await asyncio.sleep(30)
    member = (await site.synced("desk")).members[first.id]
    assert member.contested and await reaches(await site.start("alice"), member.name)
    await site.edit("accept", member.name, "drone-2")
    assert site.roster("desk").id_of("drone-2") == first.id


async def test_a_removed_administrator_gains_nothing_by_a_lost_database(site):
    key = await site.edit("make_recovery_key")
    await site.edit("appoint", "alice")
    await site.synced("alice")
    await site.edit("remove", "alice")
    await site.start_nameserver(keep=0)
    with pytest.raises(ValueError, match="more senior"):
        await site.edit("remove", "desk", by="alice")
    await site.edit("grant", "ops", "admins", [], by="alice")
    for device in "desk", "rover":
        roster = await site.synced(device)
    assert roster.admins == [site.id("desk")] and roster.recovery_key == key.identity.id
    assert not any(each.target == "admins" for each in roster.grants())


async def test_without_a_recovery_key_any_member_that_has_heard_undoes_that(site):
    await site.edit("appoint", "alice")
    await site.synced("alice")
    await site.edit("remove", "alice")
    await site.synced("rover")
    await site.start_nameserver(keep=0)
    await site.edit("remove", "desk", by="alice")
    await site.start("rover")
    await asyncio.sleep(30)
    assert (await site.synced("desk")).admins == [site.id("desk")]
    with pytest.raises((NotServed, ValueError), match="removed"):
        await site.edit("grant", "ops", "admins", [], by="alice")


@slow
async def test_many_robots_that_joined_after_the_backup_all_get_listed(site, monkeypatch):
    token = await site.invite("robots", uses=50, lifetime=600)
    backup = len(await site.entries())
    for number in range(40):
        await site.join(f"r{number}", token)
    await site.synced("r0")
    let_invitations_age(monkeypatch, 700)
    await site.start_nameserver(backup)
    robots = [await site.start(each) for each in ("r0", "r39")]
    await asyncio.sleep(60)
    assert {each.id for each in robots} <= (await site.synced("desk")).members.keys()


async def test_an_appeal_with_a_cancelled_token_shows_the_thief_nothing(site):
    await site.join("drone", token := await site.invite("robots", uses=50))
    stolen, home = site.roster("drone"), site.home("thief")
    await site.edit("remove", "drone")
    await site.add("secret", "robots")
    stolen.add(token.sign_join(home.identity(), "thief", stolen.parents))
    stolen.path = home.roster_file
    stolen.create()
    home.add_nameserver(token.nameservers[0])
    thief, _ = await site.start("thief"), await site.start("rover")
    await asyncio.sleep(40)
    assert (await site.synced("desk")).members[thief.id].contested
    await refused(thief, "rover", "contested")
    seen = {each.name: each.online for each in await thief.members()}
    assert "secret" not in seen and seen["rover"] is None


async def test_the_next_edit_reserves_a_name_that_the_released_version_freed(site):
    token = await site.invite("robots")
    async with site.admin() as admin:
        removal = e.Remove(admin.id, admin.roster.parents, site.id("alice"))
        await admin.nameservers.append(
            [Entry.sign(admin.id, removal, site.home("desk").identity())]
        )
    await site.edit("make_recovery_key")
    with pytest.raises(ValueError, match="the name alice is reserved"):
        await site.join("thief", token, "alice")
