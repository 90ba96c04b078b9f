"""One daemon that keeps a fleet: whom it admits, what it tells them, and what outlives it."""

import asyncio
import contextlib
import time

import pytest

from mobistream import ANYONE, FLEET
from mobistream.discovery import messages as m
from mobistream.fleet.requests import NotServed
from nameserver import fleets
from nameserver.sqlite import SqliteStore
from nameserver.store import Store
from tests.nameserver.fleet_site import Device, Site
from tests.nameserver.redis_servers import until
from tests.nameserver.support import ask, echoes, now, publish, serve_echo
from tests.nameserver.test_released_stores import dump, released_file


@pytest.fixture
async def site(tmp_path):
    async with Site(tmp_path) as site:
        yield site


@pytest.fixture
async def daemon(site):
    await site.create(daemon := await site.daemon())
    return daemon


async def denial(link):
    while not isinstance(frame := await link.receive(), m.Denied):
        pass
    return frame.detail


@pytest.mark.one_loop
async def test_a_fleet_made_in_the_released_file_outlives_a_restart(site, tmp_path):
    path = released_file(tmp_path)
    await site.create(daemon := await site.daemon(SqliteStore(path)))
    rover, gone = await site.member("rover", daemon), Device(site, "gone")
    await gone.join(used := await site.invite(), daemon)
    unused = await site.invite()
    await site.edit("remove", "gone")
    await rover.attach(daemon, ("ssh", "web"), "1.2")

    await daemon.start(SqliteStore(path))
    seen = await site.presence(rover, daemon)
    assert (seen.online, seen.sighting.services, seen.sighting.version) == (
        False,
        ("ssh", "web"),
        "1.2",
    )
    assert "was removed" in (await ask(await gone.dial(daemon), publish())).detail
    with pytest.raises(ValueError, match="used up"):
        await Device(site, "late").join(used, daemon)
    await serve_echo(await (await Device(site, "spare").join(unused, daemon)).endpoint(), FLEET)
    assert await echoes(*await (await site.admin.endpoint()).open_connection("spare", "echo"))
    assert await site.names() == {"desk", "rover", "spare"}
    assert dump(path)[0] == 3


@pytest.mark.virtual
async def test_a_removed_member_loses_its_links_relays_and_records(site, daemon):
    rover = await site.member("rover", daemon)
    control, desk = await rover.attach(daemon), await site.admin.attach(daemon)
    relayed = await rover.dial(daemon)
    [record] = (await ask(control, m.Lookup(site.fleet))).records
    relayed.send([m.Relay(site.fleet, record.instance)])
    accept = m.AcceptRelay((await desk.receive()).ticket)
    answerer = await site.admin.dial(daemon)
    assert await ask(answerer, accept) == m.Spliced(answerer.local, may_unwrap=True)
    assert daemon.nameserver.gauges.relays == 1

    await site.edit("remove", "rover")
    await asyncio.sleep(1.9)
    assert "was removed" in await denial(control)
    assert (daemon.nameserver.gauges.relays, daemon.nameserver.gauges.ids) == (0, 1)
    assert await daemon.ids() == {site.fleet}
    assert await site.presence(rover, daemon) == m.Presence(False, None)


@pytest.mark.virtual
async def test_allow_admits_others_beside_the_members(site):
    guest, stranger = Device(site, "guest"), Device(site, "stranger")
    await site.create(daemon := await site.daemon(allow=lambda id: id == guest.id))
    await (await site.member("rover", daemon)).attach(daemon)
    assert await ask(await guest.dial(daemon), publish()) == m.Published()
    denied = await ask(await stranger.dial(daemon), publish())
    assert f"join its fleet, or add {stranger.id}" in denied.detail


@pytest.mark.virtual
async def test_an_open_daemon_keeps_the_roster_from_those_outside_the_fleet(site):
    await site.create(daemon := await site.daemon(allow=ANYONE))
    rover, stranger = await site.member("rover", daemon), Device(site, "stranger")
    link = await rover.attach(daemon)
    await site.edit("remove", "rover")
    assert len((await link.receive()).entries) == 1
    await site.invite()
    await asyncio.sleep(5)
    assert isinstance(await ask(link, m.Lookup(site.fleet)), m.Records)  # and no more entries
    for device, cause in (rover, "was removed from"), (stranger, "is not in"):
        for request in m.Follow(site.fleet, m.Cursor(0, b"")), m.Census(site.fleet, ()):
            assert cause in (await ask(await device.dial(daemon), request)).detail


@pytest.mark.virtual
async def test_joins_in_a_rush_share_a_frame_and_a_removal_does_not_wait(site, daemon, monkeypatch):
    monkeypatch.setattr(fleets, "JOIN_PUSH_RATE", 0.1)
    token, link = await site.invite(uses=5), await site.admin.attach(daemon)
    for name in "abcd":
        await Device(site, name).join(token, daemon)
    assert [len((await link.receive()).entries) for _ in range(2)] == [1, 3]
    await Device(site, "e").join(token, daemon)
    before = now()
    await site.edit("remove", "a")
    assert len((await link.receive()).entries) == 2
    assert now() - before < 1


@pytest.mark.virtual
async def test_a_link_that_follows_again_is_answered_again(site, daemon):
    link, follow = await site.admin.dial(daemon), m.Follow(site.fleet, m.Cursor(0, b""))
    async with asyncio.timeout(5):
        assert await ask(link, follow) == await ask(link, follow)


@pytest.mark.virtual
async def test_one_that_fell_silent_was_last_seen_when_it_last_spoke(site, daemon, monkeypatch):
    monkeypatch.setattr(time, "time", now)
    await (rover := await site.member("rover", daemon)).attach(daemon)
    spoke_at = now()
    await asyncio.sleep(100)
    presence = await site.presence(rover, daemon)
    assert not presence.online and abs(presence.sighting.at - spoke_at) < 2


@pytest.mark.virtual
async def test_one_that_is_online_when_the_daemon_stops_was_last_seen_then(site, monkeypatch):
    monkeypatch.setattr(time, "time", now)
    await site.create(daemon := await site.daemon(store := Store()))
    await (rover := await site.member("rover", daemon)).attach(daemon)
    await asyncio.sleep(50)
    await daemon.start(store)
    assert abs((await site.presence(rover, daemon)).sighting.at - now()) < 2


@pytest.mark.virtual
async def test_a_passing_program_does_not_hide_what_a_member_serves(site, daemon):
    rover = await site.member("rover", daemon)
    links = await rover.attach(daemon, ("ssh",), "1.0"), await rover.attach(daemon, (), "2.0")
    for link in links:
        link.drop()
    await until(lambda: not daemon.nameserver.gauges.links)
    sighting = (await site.presence(rover, daemon)).sighting
    assert (sighting.services, sighting.version) == (("ssh",), "1.0")


@pytest.mark.virtual
@pytest.mark.parametrize("closes_first", [False, True])
async def test_one_that_stopped_cleanly_is_listed_with_all_its_services(site, daemon, closes_first):
    rover = await site.member("rover", daemon)
    async with contextlib.AsyncExitStack() as stack:
        endpoint = await rover.endpoint(stack)
        names = "db", "ssh", "web"
        servers = [await endpoint.create_server(asyncio.Protocol, n, allow=FLEET) for n in names]
        await asyncio.sleep(1)
        servers.pop(0).close()
        await asyncio.sleep(1)
        for server in servers if closes_first else ():
            server.close()
    await until(lambda: not daemon.nameserver.gauges.links)
    assert (await site.presence(rover, daemon)).sighting.services == ("ssh", "web")


@pytest.mark.virtual
async def test_the_services_of_all_a_members_programs_are_remembered(site, daemon):
    rover = await site.member("rover", daemon)
    for link in await rover.attach(daemon, ("ssh",)), await rover.attach(daemon, ("web",)):
        link.drop()
    await until(lambda: not daemon.nameserver.gauges.links)
    assert (await site.presence(rover, daemon)).sighting.services == ("ssh", "web")


@pytest.mark.virtual
async def test_a_full_roster_still_takes_a_removal(site, daemon, monkeypatch):
    await site.member("rover", daemon)
    monkeypatch.setattr("mobistream.fleet.screening.MAX_ENTRIES", 4)
    with pytest.raises(ValueError, match="has 4 entries, which is the limit"):
        await site.invite()
    await site.edit("remove", "rover")
    assert await site.names() == {"desk"}


@pytest.mark.virtual
async def test_another_administrator_is_told_which_option_the_daemon_lacks(site, daemon, tmp_path):
    other = Site(tmp_path / "other")
    other.network = site.network
    with pytest.raises(NotServed, match=f"--admin {other.fleet}"):
        await other.create(daemon)


@pytest.mark.virtual
async def test_joins_at_once_share_writes_and_take_no_name_or_use_twice(site):
    class Slow(Store):
        async def append_roster(self, fleet, at, *entries):
            await asyncio.sleep(1)  # one by one, the last would pass a stranger's time limit
            return await super().append_roster(fleet, at, *entries)

    await site.create(daemon := await site.daemon(Slow()))
    token, devices = await site.invite(uses=16), [Device(site, f"r{n}") for n in range(20)]
    devices[2].name = devices[3].name = devices[4].name
    joins = (device.join(token, daemon) for device in devices)
    results = await asyncio.gather(*joins, return_exceptions=True)
    failures = [str(result) for result in results if not isinstance(result, Device)]
    assert len(failures) == 4 and all("used up" in each or "in use" in each for each in failures)
    assert len(await site.names()) == 1 + 16
