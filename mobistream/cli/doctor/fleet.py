"""Checking this machine's place in its fleet."""

import contextlib

from mobistream.cli.dialling import refresh
from mobistream.cli.doctor.checks import Finding, Report, Verdict
from mobistream.config import Home
from mobistream.errors import ConfigError, describe
from mobistream.fleet.storage import StoredRoster
from mobistream.ids import short
from mobistream.links.manager import LinkManager

TIME_LIMIT = 2.0
STEP = "fleet"


async def check_fleet(home: Home, links: LinkManager, report: Report) -> StoredRoster | None:
    """Give the roster, as new as the nameserver has it. This closes `links`."""
    async with contextlib.aclosing(links):
        try:
            roster = StoredRoster.load(home.roster_file)
        except (OSError, ConfigError) as error:
            cure = f"until {home.roster_file} can be read, the fleet's names and grants don't count"
            report(Finding(Verdict.FAIL, STEP, describe(error), cure))
            return None
        if not roster:
            report(Finding(Verdict.OK, STEP, "this machine is in no fleet"))
            return None
        was_damaged = roster.damaged
        await links.start([])
        is_current = await refresh(home, links, roster, TIME_LIMIT)
    if was_damaged and not roster.damaged:
        report(
            Finding(Verdict.WARN, STEP, f"{roster.path} was damaged or lost, and was fetched again")
        )
    report(_standing(roster, home.identity().id, is_current=is_current))
    return roster


def _standing(roster: StoredRoster, id: str, *, is_current: bool) -> Finding:
    rejoin = "get a new token from an administrator, and run `mobistream join`"
    if roster.damaged:
        cure = "it is fetched again once the nameserver answers: until then, it grants nothing"
        return Finding(Verdict.FAIL, STEP, f"{roster.path} is damaged or lost", cure)
    if roster.was_removed(id):
        return Finding(Verdict.FAIL, STEP, "this machine was removed from the fleet", rejoin)
    if not (member := roster.members.get(id)):
        return Finding(Verdict.FAIL, STEP, "the roster does not have this machine's key", rejoin)
    if member.contested:
        outcome = f"{member.name} is contested, as {member.contested}, and may reach nobody"
        return Finding(Verdict.FAIL, STEP, outcome, member.how_to_accept)
    role = ", an administrator" if id in roster.admins else ""
    outcome = (
        f"{member.name}, in the group {member.group}{role} "
        f"(fleet {short(roster.fleet)}, members: {len(roster.members)})"
    )
    if is_current:
        return Finding(Verdict.OK, STEP, outcome)
    return Finding(Verdict.WARN, STEP, f"{outcome}, by a roster that may be old")
