"""Changes that take no step on the robot."""

import asyncio
import contextlib
import time

import pytest

from mobistream import PeerRefused
from mobistream.fleet import entries as e
from mobistream.fleet import joining
from mobistream.fleet.entries import Rejected
from mobistream.fleet.storage import membership_file
from mobistream.ids import Contact
from mobistream.links.manager import LinkManager
from nameserver.daemon import Nameserver
from nameserver.store import Store
from tests.fleet.support import direct, echoes, granted, let_invitations_age, reaches, working
from tests.fleet.test_access import each_path, ends

pytestmark = pytest.mark.virtual


@each_path
async def test_a_rename_ends_no_stream_even_where_the_old_name_is_allowed(site, nat):
    alice = await site.start("alice", nat=nat)
    await site.start("rover", nat=nat, allow=["alice"])
    stream = await working(alice, "rover")
    await site.edit("rename", "rover", "scout")
    await site.edit("rename", "alice", "ann")
    await asyncio.sleep(2)
    assert await echoes(stream) and await reaches(alice, "scout")
    with pytest.raises(ValueError, match=r"reserved|in use"):
        await site.join("other", await site.invite("robots"), "alice")


@each_path
async def test_a_move_ends_what_only_the_old_group_allowed(site, nat):
    await site.edit("grant", "ops", "lab", ["web"])
    alice, _ = await site.start("alice", nat=nat), await site.start("rover", nat=nat)
    stream = await working(alice, "rover")
    await site.edit("move", "rover", "lab")
    await ends(stream, "no grant for ssh on lab")
    assert await reaches(alice, "rover", "web")


async def test_a_grant_for_a_member_is_for_its_key_and_not_for_its_name(site):
    await site.add("bob", "ops")
    await site.edit("grant", site.id("alice"), site.id("rover"), ["web"])
    alice, bob, _ = [await site.start(each) for each in ("alice", "bob", "rover")]
    assert await reaches(alice, "rover", "web")
    await site.edit("remove", "alice")
    await site.edit("rename", "bob", "alice")
    await asyncio.sleep(1)
    with pytest.raises(PeerRefused, match="no grant"):
        await reaches(bob, "rover", "web")


@each_path
async def test_a_grant_for_a_day_ends_its_streams_with_no_nameserver(site, world, monkeypatch, nat):
    await site.edit("grant", site.id("alice"), "robots", ["web"], 86400)
    alice, _ = await site.start("alice", nat=nat), await site.start("rover", nat=nat)
    stream = await working(alice, "rover", "web")
    if not nat:
        await world.stop_nameserver()
    let_invitations_age(monkeypatch, 86390)
    await asyncio.sleep(2)
    assert await echoes(stream)
    let_invitations_age(monkeypatch, 20)
    await ends(stream, "no grant")


@pytest.mark.parametrize("clock", ["1970", "before the end"])
async def test_a_clock_that_is_reset_revives_no_grant(site, world, monkeypatch, clock):
    await site.edit("grant", "ops", "robots", ["web"], 60)
    await site.synced("alice")
    rover, start = await site.start("rover"), time.time()
    await world.stop_nameserver()
    if clock != "1970":
        let_invitations_age(monkeypatch, 70)
        await asyncio.sleep(2)
    await world.stop(rover)
    monkeypatch.setattr(time, "time", lambda: 5.0 if clock == "1970" else start)
    alice, rover = await site.start("alice"), await site.start("rover")
    assert await reaches(alice, direct("rover", rover))
    with pytest.raises(PeerRefused, match="no grant"):
        await reaches(alice, direct("rover", rover), "web")


@pytest.fixture
async def second(site, world):
    store, host = Store(), world.network.machine()
    options = {"admins": site.id("desk"), "store": store, "host": host}
    async with Nameserver(world.identity(), **options) as nameserver:
        yield Contact.parse_nameserver(nameserver.contact), store


async def test_running_members_move_to_another_nameserver(site, world, second):
    alice, rover = await site.start("alice", nat=True), await site.start("rover", nat=True)
    await site.edit("add_nameserver", second[0])
    await site.edit("remove_nameserver", world.nameserver.contact)
    await asyncio.sleep(1)
    await world.stop_nameserver()
    assert await reaches(alice, "rover")
    await world.stop(rover)
    site.home("rover").roster_file.unlink()
    await site.start("rover", nat=True)
    await site.add("bob", "ops")
    await asyncio.sleep(1)
    assert await reaches(await site.start("bob", nat=True), "rover")
    assert alice.config.nameservers == [second[0]]


async def test_an_edit_reaches_both_nameservers_with_no_member_running(site, second):
    await site.edit("add_nameserver", second[0])
    await site.edit("remove", "alice")
    assert set(await second[1].read_roster(site.id("desk"), 0)) == set(await site.entries())


async def test_the_only_nameserver_stays(site, world):
    with pytest.raises(ValueError, match="the only nameserver"):
        await site.edit("remove_nameserver", world.nameserver.contact)


async def test_a_nameserver_that_lost_its_key_is_replaced_at_its_address(site, world):
    alice, _ = await site.start("alice", nat=True), await site.start("rover", nat=True)
    await world.stop_nameserver()
    options = {"admins": site.id("desk"), "host": world.nameserver_machine}
    async with Nameserver(world.identity(), **options) as successor:
        await asyncio.sleep(100)
        contact = Contact.parse_nameserver(successor.contact)
        assert len(await site.edit("add_nameserver", contact)) == 1
        await asyncio.sleep(320)
        assert alice.config.nameservers == [contact] and await reaches(alice, "rover")


LOSSES = {"emptied": lambda path: path.write_bytes(b""), "lost": lambda path: path.unlink()}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
async def test_a_lost_roster_grants_nothing_until_it_is_fetched_again(site, world, lose):
    await site.synced("alice")
    lose(site.home("rover").roster_file)
    await world.stop_nameserver()
    alice, rover = await site.start("alice"), await site.start("rover")
    with pytest.raises(PeerRefused):
        await reaches(alice, direct("rover", rover))
    await site.start_nameserver()
    await asyncio.sleep(15)
    assert await reaches(alice, "rover") and not site.roster("rover").damaged


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
async def test_a_running_member_writes_its_roster_again(site, lose):
    await site.start("rover")
    entries = site.roster("rover").entries
    lose(site.home("rover").roster_file)
    await asyncio.sleep(2)
    assert site.roster("rover").entries == entries


async def test_a_member_of_the_released_version_gets_its_record_when_it_starts(site):
    (record := membership_file(site.home("rover").roster_file)).unlink()
    await site.start("rover")
    assert site.id("desk") in record.read_text()


async def recover(site, key, device, *lost, name=None, keep_until=None):
    links = LinkManager(site.world.network.machine(), key.identity)
    async with (
        contextlib.aclosing(links),
        joining.recovering(site.home(device), links, key) as admin,
    ):
        await joining.take_over(site.home(device), admin, lost, name or device, keep_until)


async def test_a_lost_founder_is_replaced_under_its_name_with_the_recovery_key(site):
    await site.edit("grant", "admins", "robots", [])
    key = await site.edit("make_recovery_key")
    await site.start("rover")
    await recover(site, key, "laptop", "desk", name="desk")
    assert await reaches(await site.start("laptop"), "rover")
    await site.edit("remove", "alice", by="laptop")
    roster = await site.synced("rover")
    assert roster.admins == [site.id("laptop")] == [roster.id_of("desk")]
    with pytest.raises(ValueError, match="removed from the fleet"):
        await site.invite("ops")


async def test_all_that_a_thief_did_as_the_founder_can_be_undone(site):
    key = await site.edit("make_recovery_key")
    last = site.roster("desk").edits[-1].hash.hex()
    await site.add("accomplice", "ops")
    await site.edit("appoint", "accomplice")
    await site.edit("grant", "ops", "robots", [])
    await site.edit("remove", "alice")
    await site.edit("remove", "desk", by="desk")
    await recover(site, key, "alice", "desk", keep_until=last)
    roster = await site.synced("rover")
    assert roster.admins == [site.id("alice")]
    assert roster.allows(site.id("alice"), site.id("rover"), "ssh")
    assert not roster.allows(site.id("accomplice"), site.id("rover"), "ssh")
    assert granted(roster) == {("ops", "robots", "ssh")}
    # Release 0.2.0 takes only these to undo it.
    assert {e.Cancel, e.Dismiss, e.Revoke} <= {type(each.change) for each in roster.state.edits}


async def test_a_thief_cannot_name_another_recovery_key(site):
    await site.edit("make_recovery_key")
    with pytest.raises(ValueError, match="has a recovery key already"):
        await site.edit("make_recovery_key")


async def test_a_recovery_key_and_a_token_are_not_taken_for_each_other(site):
    with pytest.raises(ValueError, match="is a recovery key"):
        await site.join("laptop", await site.edit("make_recovery_key"))
    with pytest.raises(ValueError, match="no recovery key"):
        await recover(site, await site.invite("ops"), "laptop")


async def test_python_gets_the_members_with_their_groups_services_and_who_is_online(site):
    for name in "rover-10", "rover-2":
        await site.add(name, "robots")
    alice, _ = await site.start("alice"), await site.start("rover-2")
    robots = [each for each in await alice.members() if each.group == "robots"]
    assert [(each.name, each.online, each.services) for each in robots] == [
        ("rover", False, ()),
        ("rover-2", True, ("ssh", "web")),
        ("rover-10", False, ()),
    ]


async def test_logs_name_members(site, caplog):
    alice, _ = await site.start("alice"), await site.start("rover")
    with pytest.raises(PeerRefused):
        await reaches(alice, "rover", "web")
    assert "peer refused peer='alice'" in caplog.text


async def test_no_nameserver_can_veto_an_edit(site, world, second, monkeypatch):
    async def refuse(*_):
        raise Rejected("no")

    monkeypatch.setattr(next(iter(world.nameserver._fleets)), "_append", refuse)
    await site.edit("remove", "alice")
    assert site.roster("desk").was_removed(site.id("alice"))
    await site.edit("add_nameserver", second[0])
    await site.edit("remove_nameserver", world.nameserver.contact)
    assert len(await second[1].read_roster(site.id("desk"), 0)) == len(site.roster("desk").entries)


async def test_a_lost_roster_is_not_fetched_from_a_nameserver_that_was_removed(site, world, second):
    await site.edit("add_nameserver", second[0])
    await site.edit("remove_nameserver", world.nameserver.contact)
    await site.synced("rover")
    site.home("rover").roster_file.unlink()
    assert (await world.endpoint(home=site.home("rover").path)).config.nameservers == [second[0]]
