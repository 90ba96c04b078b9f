"""A fleet on daemons that share a real Redis."""

import asyncio
import dataclasses

import pytest

from mobistream import FLEET
from mobistream.discovery import messages as m
from mobistream.fleet.admin import Admin
from mobistream.fleet.requests import NotServed
from nameserver import daemon as daemon_module
from nameserver import fleet_state, fleets
from nameserver.fleets import POLL_INTERVAL
from nameserver.redis_store import ROSTER, RedisStore
from tests.nameserver.fleet_site import Device, Site
from tests.nameserver.redis_servers import QUICK, Server, until
from tests.nameserver.support import ask, echoes, publish, serve_echo

pytestmark = pytest.mark.one_loop


@pytest.fixture
def redis():
    with Server() as server:
        yield server


@pytest.fixture
async def site(tmp_path, redis, monkeypatch):
    monkeypatch.setattr(fleets, "SAVE_INTERVAL", 0.02)
    monkeypatch.setattr(fleet_state, "FRESH_FOR", 0)
    async with Site(tmp_path) as site:
        yield site


@pytest.fixture(params=[0.02])
async def pair(request, site, redis, monkeypatch):
    """The administrator uses the first. The parameter is how often they poll."""
    monkeypatch.setattr(fleets, "POLL_INTERVAL", request.param)
    pair = [await site.daemon(RedisStore(redis.url, QUICK)) for _ in range(2)]
    await site.create(pair[0])
    return pair


without_polling = pytest.mark.parametrize("pair", [1000], indirect=True)


def stored(site, redis):
    return redis.ask("LRANGE", ROSTER + site.fleet, 0, -1)


async def shows(site, device, daemon, *expected):
    """Whether it is online, its services and its version."""

    async def matches():
        presence = await site.presence(device, daemon)
        seen = presence.sighting
        return seen and (presence.online, seen.services, seen.version) == expected

    await until(matches, within=10)


async def test_a_token_for_one_use_that_is_tried_at_both_is_used_once(site, pair):
    token = await site.invite()
    joins = (Device(site, f"rover-{n}").join(token, pair[n % 2]) for n in range(6))
    results = await asyncio.gather(*joins, return_exceptions=True)
    assert sum("used up" in str(result) for result in results) == 5
    [winner] = (result for result in results if isinstance(result, Device))
    assert await site.names() == {"desk", winner.name}


@without_polling
async def test_one_that_joins_at_one_is_admitted_at_the_other_at_once(site, pair):
    first, second = pair
    asker = await site.member("asker", first)
    assert isinstance(await ask(await asker.dial(second), m.Lookup(site.fleet)), m.Records)
    await (await site.member("mover", first)).attach(second)


@without_polling
async def test_a_new_member_keeps_its_record_at_a_replica_that_had_not_heard_of_it(site, pair):
    first, second = pair
    await (rover := await site.member("rover", first)).attach(first)
    await shows(site, rover, second, True, ("ssh",), "1.0")
    assert await first.ids() == await second.ids() == {rover.id}


@without_polling
async def test_a_spare_takes_a_name_at_one_just_after_its_removal_at_the_other(site, pair):
    await site.member("rover", pair[1])
    token = await site.edit("invite", "robots", 1, 60, "rover")
    await site.edit("remove", "rover")
    spare = Device(site, "spare")
    spare.name = "rover"
    await spare.join(token, pair[1])
    assert await site.names() == {"desk", "rover"}


@without_polling
async def test_a_member_that_is_ahead_of_its_replica_is_not_sent_the_roster_again(site, pair):
    rover = await site.member("rover", pair[1])
    await site.invite()
    cursor = (await ask(await rover.dial(pair[0]), m.Describe(site.fleet))).cursor
    news = await ask(await rover.dial(pair[1]), m.Follow(site.fleet, cursor))
    assert (news.entries, news.cursor, news.more) == ((), cursor, False)


async def test_a_removal_at_one_reaches_the_members_of_the_other(site, pair, monkeypatch):
    assert POLL_INTERVAL + daemon_module.REMOVAL_GRACE < 2  # the promise, whatever the load here
    monkeypatch.setattr(daemon_module, "REMOVAL_GRACE", 0.1)
    await site.edit("grant", "robots", "robots", [])
    server, user = await site.member("server", pair[1]), await site.member("user", pair[1])
    await serve_echo(await server.endpoint(), FLEET)
    reader, writer = await (await user.endpoint()).open_connection("server", "echo")
    assert await echoes(reader, writer)
    await site.edit("remove", "user")
    with pytest.raises(ConnectionError, match="removed from the fleet"):
        await asyncio.wait_for(reader.read(), 10)

    async def only_the_server_is_left():
        return await pair[0].ids() == await pair[1].ids() == {server.id}

    await until(only_the_server_is_left)
    await until(lambda: pair[1].nameserver.gauges.ids == 1)


@pytest.mark.parametrize("kept", [0, 3])
async def test_what_redis_loses_is_put_back(site, pair, redis, kept):
    rover, gone = await site.member("rover", pair[0]), await site.member("gone", pair[1])
    (await rover.attach(pair[0])).drop()
    await site.edit("remove", "gone")
    await shows(site, rover, pair[1], False, ("ssh",), "1.0")
    whole = stored(site, redis)
    redis.ask(*(("LTRIM", ROSTER + site.fleet, 0, kept - 1) if kept else ("FLUSHALL",)))
    await until(lambda: stored(site, redis) == whole)
    fresh = await site.daemon(RedisStore(redis.url, QUICK))
    assert "was removed" in (await ask(await gone.dial(fresh), publish())).detail
    await shows(site, rover, fresh, False, ("ssh",), "1.0")


@without_polling
async def test_a_removal_outlives_a_rollback_that_a_new_replica_has_appended_to(site, pair, redis):
    gone, token = await site.member("gone", pair[0]), await site.invite()
    await site.edit("remove", "gone")
    redis.ask("RPOP", ROSTER + site.fleet)
    fresh = await site.daemon(RedisStore(redis.url, QUICK))
    await Device(site, "new").join(token, fresh)
    assert await site.names() == {"desk", "new"}
    async with site.admin.requests(fresh) as requests:
        await requests.outline()
    assert "was removed" in (await ask(await gone.dial(fresh), publish())).detail


async def test_without_redis_edits_are_refused_and_known_members_admitted(site, pair, redis):
    rover, token = await site.member("rover", pair[0]), await site.invite()
    await site.presence(rover, pair[1])
    await rover.attach(pair[1])
    redis.kill()
    async with site.admin.links() as links, Admin.open(site.admin.home, links) as admin:
        await admin.grant("robots", "admins", [])
    assert "its store is failing: Redis is unusable" in str(*admin.nameservers.failures.values())
    with pytest.raises(NotServed, match="its store is failing: Redis is unusable"):
        await Device(site, "new").join(token, pair[1])
    for daemon in pair:
        await rover.attach(daemon)
        assert (await site.presence(rover, daemon)).online
    redis.start()
    await until(lambda: not any(daemon.nameserver.problem for daemon in pair))
    await Device(site, "new").join(token, pair[1])
    assert await site.names() == {"desk", "rover", "new"}


async def test_a_replica_that_starts_without_redis_says_so_until_it_is_back(site, pair, redis):
    rover = await site.member("rover", pair[0])
    redis.ask("SAVE")
    redis.kill()
    late = await site.daemon(RedisStore(redis.url, QUICK))
    follow = m.Follow(site.fleet, m.Cursor(0, b""))
    for frame in publish(), dataclasses.replace(publish(), follow=follow), m.Describe(site.fleet):
        assert "its store is failing" in (await ask(await rover.dial(late), frame)).detail
    redis.start()
    await until(lambda: not late.nameserver.problem)
    await rover.attach(late)


async def test_a_redis_user_without_the_rights_for_fleets_fails_the_health_check(pair, redis):
    redis.ask("ACL", "SETUSER", "default", "-lrange")
    await until(lambda: "lrange" in (pair[0].nameserver.problem or ""))


async def test_every_replica_lists_a_member_as_the_last_one_saw_it(site, pair, redis):
    first, second = pair
    rover = await site.member("rover", first)
    joined = await site.presence(rover, second)  # Its receipt may have come, and nothing more.
    assert not joined.online
    assert not (joined.sighting and (joined.sighting.services or joined.sighting.version))
    old = await rover.attach(first, ("ssh",), "1.0")
    await shows(site, rover, second, True, ("ssh",), "1.0")
    new = await rover.attach(second, ("ssh", "web"), "2.0")
    await shows(site, rover, first, True, ("ssh", "web"), "2.0")
    new.drop()
    await shows(site, rover, first, True, ("ssh",), "2.0")
    old.drop()  # the replica that knows least speaks last
    await until(lambda: not first.nameserver.gauges.links)
    for daemon in pair:
        await daemon.start(RedisStore(redis.url, QUICK))
    for daemon in pair:
        await shows(site, rover, daemon, False, ("ssh", "web"), "2.0")
