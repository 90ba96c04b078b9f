"""A running robot, whose nameserver forges, reorders, replays and withholds entries."""

import asyncio
import dataclasses
import gc

import pytest

from mobistream import FLEET, PeerRefused
from mobistream.config import Home
from mobistream.discovery import messages as m
from mobistream.fleet import entries as e
from mobistream.fleet import screening
from mobistream.fleet.entries import Entry
from mobistream.fleet.storage import StoredRoster
from mobistream.protocol.codec import pack
from tests.fleet.branches import FOUNDER, founded, id_of, key
from tests.fleet.support import direct, reaches, stored
from tests.limits.rogue import Liar, echo

pytestmark = pytest.mark.virtual

NOTHING = m.Cursor(0, bytes(16))


class Robot:
    def __init__(self, world, home):
        self.world, self.home, self.endpoint = world, home, None

    async def start(self):
        if self.endpoint:
            await self.world.stop(self.endpoint)
        liar = await Liar(self.world.network.machine()).start()
        self.endpoint = await self.world.endpoint(home=self.home.path, nameserver=liar.contact)
        for service in "ssh", "web":
            await self.endpoint.start_server(echo, service, allow=FLEET)
        self.link = await liar.attach()

    async def hear(self, *entries, more=False):
        raws = tuple(getattr(each, "raw", each) for each in entries)
        self.link.send([m.Entries(raws, NOTHING, more)])
        await asyncio.sleep(0.1)

    async def admits(self, who, service="ssh"):
        caller = await self.world.endpoint(identity=key(who))
        try:
            return await reaches(caller, direct(self.endpoint.id, self.endpoint), service)
        except PeerRefused:
            return False

    @property
    def saved(self):
        return StoredRoster.load(self.home.roster_file)


@pytest.fixture
def roster():
    return founded()


@pytest.fixture
async def robot(world, roster, tmp_path):
    key("rover").save((home := Home(tmp_path)).identity_file)
    stored(home.roster_file, roster.entries)
    await (robot := Robot(world, home)).start()
    return robot


def altered(entry, **fields):
    """With the signatures that it had."""
    change = dataclasses.replace(entry.change, **fields)
    return entry.raw[:1] + pack(change) + entry.raw[1 + len(pack(entry.change)) :]


async def test_forgeries_add_no_member_move_no_name_and_widen_no_grant(robot, roster):
    liar, parents = key("liar"), roster.parents
    join, grant = roster.sign_join("ops", "carol"), roster.entries[-1]
    revocation = roster.sign(e.Revoke, "ops", "robots", "web")
    wide = e.Grant(FOUNDER, parents, "ops", "robots", None)
    await robot.hear(
        Entry.sign(FOUNDER, wide, liar),
        Entry.sign(id_of("another fleet"), wide, key("desk")),
        *(roster.sign(e.Grant, "ops", "robots", None, by=by) for by in ("liar", "alice", "ops")),
        altered(grant, service=None),
        grant.raw[:1] + revocation.raw[1:],
        altered(join, id=liar.id),
        altered(join, name="other"),
        Entry.sign(FOUNDER, e.Join(id_of("ops"), parents, liar.id, "liar"), liar, liar),
        Entry.sign(FOUNDER, e.Join(id_of("ops"), parents, id_of("x"), "x"), key("ops"), liar),
        roster.sign(e.Invite, id_of("own"), "ops", 1, None, by="liar"),
        roster.sign_join("own", "liar"),
        roster.sign(e.Appoint, liar.id, by="liar"),
        roster.sign(e.Remove, id_of("alice"), by="liar"),
        Entry.sign(FOUNDER, e.Create(liar.id, (), "liar", "ops"), liar),
        b"",
        bytes(5000),
    )
    assert robot.saved.entries == roster.entries
    assert await robot.admits("alice")
    assert not await robot.admits("alice", "web") and not await robot.admits("liar")
    await robot.hear(join)
    assert await robot.admits("carol")


async def test_a_stolen_token_takes_no_name_with_a_nameservers_help(robot, roster):
    await robot.hear(roster.do(e.AcceptJoins, tuple(each.hash[:16] for each in roster.entries)))
    await robot.hear(roster.sign_join("ops", "liar", "alice"))
    assert robot.saved.id_of("alice") == id_of("alice")
    assert await robot.admits("alice") and not await robot.admits("liar")


async def test_replays_take_a_device_back_to_no_older_state_even_after_a_restart(robot, roster):
    old = [*roster.entries, roster.do(e.Grant, "ops", "robots", "web")]
    held_back = roster.sign_join("robots", "alice", "alias")
    roster.remove("alice")
    roster.do(e.Revoke, "ops", "robots", "web")
    await robot.hear(*roster.entries)
    for _ in range(2):
        await robot.hear(*old, held_back, *reversed(old))
        assert not await robot.admits("alice") and not await robot.admits("bob", "web")
        assert robot.saved.members == roster.members
        assert robot.saved.entries == [*roster.entries, held_back]
        await robot.start()


async def test_withholding_a_removal_withholds_every_later_edit(robot, roster):
    removal, grant = roster.remove("alice"), roster.do(e.Grant, "ops", "robots", "web")
    await robot.hear(grant)
    assert not await robot.admits("alice", "web")
    await robot.hear(removal, grant)
    assert not await robot.admits("alice") and await robot.admits("bob", "web")


async def test_no_state_in_the_middle_of_a_download_gives_access(robot, roster):
    await robot.hear(roster.join("ops", "carol"), more=True)
    assert not await robot.admits("carol")
    await robot.hear(roster.remove("carol"))
    assert robot.saved.was_removed(id_of("carol"))


async def test_a_stolen_administrators_key_is_useless_once_its_removal_is_heard(robot, roster):
    thief = roster.fork()
    await robot.hear(roster.remove("bob"))
    thief.do(e.Remove, FOUNDER, by="bob")
    thief.do(e.Invite, id_of("own"), "ops", 1, None, by="bob")
    thief.join("own", "liar")
    await robot.hear(*thief.entries)
    assert not await robot.admits("liar") and not await robot.admits("bob")
    await robot.hear(roster.remove("alice"))
    assert not await robot.admits("alice")


async def test_a_download_without_end_fills_neither_the_memory_nor_the_log(
    robot, roster, monkeypatch, caplog
):
    monkeypatch.setattr(screening, "MAX_PENDING", 20)
    junk = [roster.sign(e.Cancel, id_of(str(number)), by="liar") for number in range(400)]
    same = set(junk)
    for at in range(0, len(junk), 10):
        await robot.hear(*junk[at : at + 10], more=True)
    assert sum(type(each) is Entry and each in same for each in gc.get_objects()) <= 400 + 20
    assert caplog.text.count("roster entry ignored") <= 5
    await robot.hear(roster.remove("alice"))
    assert not await robot.admits("alice")
