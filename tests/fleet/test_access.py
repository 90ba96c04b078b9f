"""Who gets in, and how that ends."""

import asyncio
import errno
import os

import pytest

from mobistream import FLEET, PeerRefused, Reason, StreamLost
from mobistream.ids import Contact
from mobistream.links.link import Link
from tests.fleet.support import direct, echoes, reaches, working
from tests.internals import membership_of
from tests.limits.rogue import echo

pytestmark = pytest.mark.virtual

ENDINGS = {
    "removal": (("remove", "alice"), "removed from the fleet"),
    "revocation": (("revoke", "ops", "robots", ["SSH"]), "ops has no grant for ssh on robots"),
}
each_ending = pytest.mark.parametrize(("edit", "why"), ENDINGS.values(), ids=ENDINGS)
each_path = pytest.mark.parametrize("nat", [False, True], ids=["direct", "relayed"])


async def ends(stream, why, within=2):
    with pytest.raises(StreamLost, match=why) as lost:
        await asyncio.wait_for(stream[0].read(), within)
    assert lost.value.reason is Reason.NOT_ALLOWED


async def test_a_grant_is_for_one_service_from_one_group_to_another(site):
    desk, alice, rover = [await site.start(each) for each in ("desk", "alice", "rover")]
    assert await reaches(alice, " Rover ")
    for source, *target in (alice, "rover", "web"), (rover, "alice"), (desk, "rover"):
        with pytest.raises(PeerRefused, match="has no grant"):
            await reaches(source, *target)


async def test_members_of_one_group_get_nothing_of_each_other(site):
    await site.add("bob", "ops")
    alice, _ = await site.start("alice"), await site.start("bob")
    with pytest.raises(PeerRefused, match="has no grant"):
        await reaches(alice, "bob")


async def test_a_stranger_gets_nothing_and_is_told_nothing(site, world):
    rover, stranger = await site.start("rover"), await world.endpoint()
    with pytest.raises(PeerRefused, match=f"{stranger.id}$"):
        await reaches(stranger, direct(rover.id, rover))


async def test_running_programs_take_a_new_member_and_a_new_grant(site):
    alice = await site.start("alice")
    await site.add("drone", "robots")
    await site.start("drone")
    await site.edit("grant", "ops", "robots", [])
    await asyncio.sleep(0.1)
    assert await reaches(alice, "drone", "web")


@each_path
@each_ending
async def test_a_live_stream_ends_within_two_seconds_and_its_user_is_told_why(site, nat, edit, why):
    alice, rover = await site.start("alice", nat=nat), await site.start("rover", nat=nat)
    stream = await working(alice, "rover", "ssh")
    await site.edit(*edit)
    await ends(stream, why)
    assert not rover.streams
    with pytest.raises(PeerRefused, match=why):
        await reaches(alice, "rover")


@each_path
async def test_streams_to_a_removed_robot_end_even_if_it_does_not_hear(site, nat, monkeypatch):
    alice, rover = await site.start("alice", nat=nat), await site.start("rover", nat=nat)
    stream = await working(alice, "rover", "ssh")
    monkeypatch.setattr(membership_of(rover), "on_entries", lambda *_: None)
    await site.edit("remove", "rover")
    await ends(stream, "removed from the fleet")
    with pytest.raises(ValueError, match="no member"):
        await reaches(alice, "rover")


async def test_a_revocation_leaves_the_streams_of_other_grants(site):
    await site.edit("grant", "ops", "robots", ["web"])
    alice, _ = await site.start("alice"), await site.start("rover")
    ssh, web = [await alice.open_connection("rover", each) for each in ("ssh", "web")]
    await site.edit("revoke", "ops", "robots", ["ssh"])
    await ends(ssh, "no grant")
    assert await echoes(web)


@each_ending
async def test_a_device_that_was_offline_applies_it_when_it_hears(site, world, edit, why):
    alice, rover = await site.start("alice"), await site.start("rover")
    stream = await working(alice, "rover", "ssh")
    with world.machine_of(rover).outage():
        await site.edit(*edit)
        await asyncio.sleep(100)
        assert site.roster("rover").allows(alice.id, rover.id, "ssh")
    world.machine_of(rover).move()
    await asyncio.sleep(2)
    assert not site.roster("rover").allows(alice.id, rover.id, "ssh")
    assert not rover.streams
    stream[1].transport.abort()


async def test_a_member_that_was_removed_while_off_is_told_when_it_starts(site):
    await site.edit("remove", "alice")
    with pytest.raises(PeerRefused, match="removed from the fleet"):
        await reaches(await site.start("alice"), "rover")


async def test_access_and_removals_hold_across_restarts_with_the_nameserver_down(site, world):
    await site.add("bob", "ops")
    running = [await site.start(each) for each in ("bob", "rover")]
    await site.edit("remove", "alice")
    await asyncio.sleep(1)
    await world.stop_nameserver()
    assert await reaches(running[0], direct("rover", running[1]))
    for each in running:
        await world.stop(each)
    alice, bob, rover = [await site.start(each) for each in ("alice", "bob", "rover")]
    assert await reaches(bob, direct("rover", rover))
    with pytest.raises(PeerRefused, match="removed from the fleet"):
        await reaches(alice, direct(rover.id, rover))


async def test_a_removal_holds_on_a_failing_disk_and_is_saved_once_that_works(
    site, monkeypatch, caplog
):
    alice, _ = await site.start("alice"), await site.start("rover")
    stream = await working(alice, "rover", "ssh")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with site.admin() as admin:
        with monkeypatch.context() as patch:
            patch.setattr("fcntl.flock", full)
            await admin.remove("alice")
            await ends(stream, "removed")
            await asyncio.sleep(60)
    assert caplog.text.count(f"cannot save the roster file='{site.home('rover').roster_file}") == 1
    assert not site.roster("rover").was_removed(alice.id)
    await asyncio.sleep(6)
    assert site.roster("rover").was_removed(alice.id)


async def test_a_damaged_roster_is_fetched_again(site):
    with site.home("rover").roster_file.open("ab") as file:
        file.write(b"damage\n")
    await site.start("rover")
    assert await reaches(await site.start("alice"), "rover")
    assert not site.roster("rover").damaged


async def test_a_laptop_that_was_off_finds_the_spare_at_its_first_try(site, world):
    await site.edit("remove", "rover")
    await site.add("spare", "robots", "rover")
    await site.start("spare")
    assert await reaches(await world.endpoint(home=site.home("alice").path), "rover")


async def test_nicknames_work_beside_the_fleet_and_go_before_its_names(site, world):
    guest = await world.endpoint()
    await guest.start_server(echo, "ssh", allow=[site.id("rover")])
    site.home("rover").add_peer("alice", Contact.parse(direct(guest.id, guest)))
    rover = await site.start("rover", allow=[FLEET, "alice", "desk"])
    assert await reaches(rover, "alice")
    assert await reaches(guest, direct(rover.id, rover), "web")
    assert await reaches(await site.start("desk"), "rover", "web")
    alice = await site.start("alice")
    assert await reaches(alice, "rover")
    with pytest.raises(PeerRefused):
        await reaches(alice, "rover", "web")


async def test_a_name_in_allow_stops_admitting_when_its_member_is_removed(site):
    alice, _ = await site.start("alice"), await site.start("rover", allow=["alice"])
    stream = await working(alice, "rover", "web")
    await site.edit("remove", "alice")
    await ends(stream, "removed")


async def test_a_machine_in_no_fleet_cannot_allow_one(world):
    with pytest.raises(ValueError, match="mobistream join"):
        await (await world.endpoint()).start_server(echo, "ssh", allow=FLEET)


async def test_a_change_costs_a_device_about_its_size_and_a_restart_no_entries(
    site, world, monkeypatch
):
    await site.edit("grant", "ops", "drones", [f"service-{n}" for n in range(50)])
    rover, received, original = await site.start("rover"), [], Link.data_received

    def count(link, data):
        if link.local.host in world.machine_of(rover).ips:
            received.append(len(data))
        original(link, data)

    monkeypatch.setattr(Link, "data_received", count)
    size = (file := site.home("rover").roster_file).stat().st_size
    await site.edit("remove", "alice")
    await asyncio.sleep(5)
    change = len((await site.entries())[-1])
    assert change < sum(received) < change + 100
    assert change < file.stat().st_size - size < change * 1.5
    received.clear()
    await site.start_nameserver()
    await asyncio.sleep(10)
    assert 0 < sum(received) < size / 5


async def test_a_removed_user_is_told_even_if_the_relay_no_longer_carries_that(site, world):
    alice, rover = await site.start("alice", nat=True), await site.start("rover", nat=True)
    stream = await working(alice, "rover")
    with world.machine_of(rover).outage():
        await site.edit("remove", "alice")
        await ends(stream, "removed from the fleet")
