"""The `fleet` commands that only show something. Any member may run them."""

import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

import click

from mobistream.cli.dialling import dialling
from mobistream.cli.options import SECONDS_IN, proxy_option
from mobistream.columns import table
from mobistream.config import Home
from mobistream.fleet import listing
from mobistream.fleet.admin import own_roster, synced
from mobistream.fleet.entries import parse_name
from mobistream.fleet.listing import MemberInfo, author_of, effect_of, label, side_of, timestamp
from mobistream.fleet.members import Member
from mobistream.fleet.requests import Unreachable
from mobistream.fleet.roster import Roster
from mobistream.ids import short
from mobistream.process import run

Row = dict[str, Any]
MAX_NAMED = 20  # A warning names up to this many members.
json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")


@click.command("list")
@click.argument("group", required=False)
@json_option
@proxy_option
def list_members(group: str | None, as_json: bool, proxy: str | None) -> None:
    """List the members, or those of GROUP, and whether each has the latest edit."""
    group = None if group is None else parse_name(group)
    roster, members = run(_current(proxy, with_members=True))
    shown = [each for each in members if group in (None, each.group)]
    if group and not shown:
        groups = ", ".join(dict.fromkeys(each.group for each in members))
        raise ValueError(f"nobody is in the group {group}: the groups are {groups}")
    cells = [
        (
            each.name + " (admin)" * each.admin + " (contested)" * bool(each.contested),
            each.group,
            _seen(each),
            ",".join(each.services) or "-",
            each.version or "-",
            short(each.id),
            _heard(each),
        )
        for each in shown
    ]
    headings = "NAME", "GROUP", "SEEN", "SERVICES", "VERSION", "ID", "ROSTER"
    click.echo(json.dumps(list(map(_as_row, shown))) if as_json else _table(headings, cells))
    for each in [each for each in shown if each.contested][:MAX_NAMED]:
        cure = f"run `mobistream fleet accept {each.name}`, or `remove`"
        click.echo(f"Warning: {each.name} reaches nobody, as {each.contested}: {cure}.", err=True)
    warn_of_outdated(roster, shown)
    if roster.edits[-1] not in roster.state.edits:
        click.echo("Warning: the latest edit is void: see `mobistream fleet log`.", err=True)
    if not roster.recovery_key and roster.admins[:1] == [Home().identity().id]:
        cure = "run `mobistream fleet recovery-key`"
        click.echo(f"Warning: any administrator can remove this one, until you {cure}.", err=True)


@click.command("invitations")
@json_option
@proxy_option
def list_invitations(as_json: bool, proxy: str | None) -> None:
    """List the invitations. Their tokens are not kept."""
    roster, now = run(_current(proxy))[0], time.time()
    rows: list[Row] = [
        {
            "id": id,
            "group": each.terms.group,
            "name": each.terms.name,
            "state": each.problem(now) or "good",
            "uses": each.terms.uses,
            "used": len(each.used_by),
            "expires": timestamp(each.terms.expires),
            "made_by": label(each.terms.signer, roster),
        }
        for id, each in roster.invitations.items()
    ]
    cells = [
        (
            short(row["id"]),
            f"{row['group']} (as {row['name']})" if row["name"] else row["group"],
            row["state"],
            f"{row['used']} of {row['uses']}",
            row["expires"] or "never",
            row["made_by"],
        )
        for row in rows
    ]
    headings = "ID", "GROUP", "STATE", "USED", "EXPIRES", "MADE BY"
    click.echo(json.dumps(rows) if as_json else _table(headings, cells))


@click.command("grants")
@json_option
@proxy_option
def list_grants(as_json: bool, proxy: str | None) -> None:
    """List who may use which services of whom."""
    roster = run(_current(proxy))[0]
    rows: list[Row] = [
        {
            "from": side_of(each.source, roster),
            "to": side_of(each.target, roster),
            "service": each.service,
            "until": timestamp(each.until),
        }
        for each in roster.grants()
    ]
    rows.sort(key=lambda row: [listing.natural_order(value or "") for value in row.values()])
    cells = [
        (row["from"], row["to"], row["service"] or "(all)", row["until"] or "-") for row in rows
    ]
    click.echo(json.dumps(rows) if as_json else _table(("FROM", "TO", "SERVICE", "UNTIL"), cells))


@click.command("log")
@json_option
@proxy_option
def show_log(as_json: bool, proxy: str | None) -> None:
    """Show who changed what, and when by their clock."""
    roster = run(_current(proxy))[0]
    counted = {edit.hash for edit in roster.state.edits}
    rows: list[Row] = [
        {
            "id": entry.hash.hex(),
            "at": timestamp(entry.date or None),
            "by": author_of(entry, roster),
            "change": effect_of(entry, roster),
            "void": entry.is_edit and entry.hash not in counted,
        }
        for entry in roster.entries
    ]
    cells = [
        (row["id"][:8], row["at"] or "unknown", row["by"], "(void) " * row["void"] + row["change"])
        for row in rows
    ]
    click.echo(json.dumps(rows) if as_json else _table(("ID", "WHEN", "WHO", "WHAT"), cells))


COMMANDS = list_members, list_invitations, list_grants, show_log


def warn_of_outdated(roster: Roster, members: Sequence[MemberInfo]) -> None:
    features, old = listing.unknown_to_outdated(roster), listing.outdated(roster, members)
    if features and old:
        click.echo(
            f"Warning: upgrade mobistream on {names_of(old)}. "
            f"Until then, access there differs, as release 0.2.0 {'; it '.join(features)}.",
            err=True,
        )


def names_of(members: Sequence[Member | MemberInfo]) -> str:
    more = f" and {len(members) - MAX_NAMED} more" if members[MAX_NAMED:] else ""
    return ", ".join(each.name for each in members[:MAX_NAMED]) + more


async def _current(
    proxy: str | None, *, with_members: bool = False
) -> tuple[Roster, list[MemberInfo]]:
    roster, id = own_roster(home := Home()), home.identity().id
    async with dialling(home, proxy) as links, synced(home, links, roster) as nameservers:
        presences = await nameservers.census(list(roster.members)) if with_members else {}
    if roster.was_removed(id):
        raise ValueError("this machine was removed from the fleet")
    try:
        nameservers.require_one()
    except Unreachable as error:
        if not roster.entries:
            raise
        click.echo(f"Warning: this list may be old: {error}", err=True)
    return roster, listing.list_members(roster, presences, id) if with_members else []


def _as_row(member: MemberInfo) -> Row:
    return dataclasses.asdict(member) | {"last_seen": timestamp(_seen_at(member))}


def _seen_at(member: MemberInfo) -> float | None:
    return member.last_seen.timestamp() if member.last_seen else None


def _seen(member: MemberInfo) -> str:
    if member.online is None:
        return "unknown"
    if member.online:
        return "online"
    if (at := _seen_at(member)) is None:
        return "never"
    age = max(time.time() - at, 0)
    unit = next((unit for unit in "dhm" if age >= 2 * SECONDS_IN[unit]), "s")
    return f"{age // SECONDS_IN[unit]:.0f}{unit} ago"


def _heard(member: MemberInfo) -> str:
    if member.heard is None:
        return "unknown"
    return "unsaved" if not member.saved else "current" if member.heard else "behind"


def _table(headings: Sequence[str], cells: Sequence[Sequence[str]]) -> str:
    return "\n".join(table([headings, *cells]))
