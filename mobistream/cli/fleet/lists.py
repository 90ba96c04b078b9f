"""The `fleet` commands that list members, invitations and grants. Any member may run them."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import click

from mobistream.cli.dialling import dialling
from mobistream.cli.options import SECONDS_IN, proxy_option
from mobistream.config import Home
from mobistream.discovery.messages import Presence, Sighting
from mobistream.fleet.admin import own_roster, synced
from mobistream.fleet.entries import LATEST_TIME
from mobistream.fleet.requests import Unreachable
from mobistream.fleet.roster import Member, Roster
from mobistream.ids import short
from mobistream.process import run
from mobistream.protocol.codec import printable
from mobistream.version import VERSION

Row = dict[str, Any]
json_option = click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")


@click.command("list")
@json_option
@proxy_option
def list_members(as_json: bool, proxy: str | None) -> None:
    """List the members, and what the nameserver last saw of each."""
    roster, presences = run(_current(proxy, with_presences=True))
    members = sorted(roster.members.values(), key=lambda each: (each.group, each.name))
    rows = [_member(roster, each, presences.get(each.id)) for each in members]
    _show(
        rows if as_json else None,
        ("NAME", "GROUP", "SEEN", "SERVICES", "VERSION", "ID"),
        [
            (
                row["name"] + (" (admin)" if row["admin"] else ""),
                row["group"],
                _seen(presences.get(row["id"])),
                ",".join(row["services"]) or "-",
                row["version"] or "-",
                short(row["id"]),
            )
            for row in rows
        ],
    )


@click.command("invitations")
@json_option
@proxy_option
def list_invitations(as_json: bool, proxy: str | None) -> None:
    """List the invitations. Their tokens are not kept."""
    roster, now = run(_current(proxy))[0], time.time()
    rows = [
        {
            "id": id,
            "group": each.terms.group,
            "state": each.problem(now) or "good",
            "uses": each.terms.uses,
            "used": len(each.used_by),
            "expires": timestamp(each.terms.expires),
            "made_by": roster.name_of(each.terms.signer) or short(each.terms.signer),
        }
        for id, each in roster.invitations.items()
    ]
    cells = [
        (
            short(id),
            row["group"],
            row["state"],
            f"{row['used']} of {row['uses']}",
            row["expires"] or "never",
            row["made_by"],
        )
        for id, row in zip(roster.invitations, rows, strict=True)
    ]
    _show(rows if as_json else None, ("ID", "GROUP", "STATE", "USED", "EXPIRES", "MADE BY"), cells)


@click.command("grants")
@json_option
@proxy_option
def list_grants(as_json: bool, proxy: str | None) -> None:
    """List which group may use which services of which other."""
    grants = sorted(run(_current(proxy))[0].grants(), key=str)
    rows = [dict(zip(("from", "to", "service"), grant, strict=True)) for grant in grants]
    cells = [(source, target, service or "(all)") for source, target, service in grants]
    _show(rows if as_json else None, ("FROM", "TO", "SERVICE"), cells)


COMMANDS = list_members, list_invitations, list_grants


async def _current(
    proxy: str | None, *, with_presences: bool = False
) -> tuple[Roster, dict[str, Presence]]:
    roster, presences = own_roster(home := Home()), {}
    try:
        async with dialling(home, proxy) as links, synced(home, links, roster) as requests:
            presences = await requests.census(list(roster.members) if with_presences else [])
    except Unreachable as error:
        click.echo(f"Warning: this list may be old: {error}", err=True)
    if roster.was_removed(id := home.identity().id):
        raise ValueError("this machine was removed from the fleet")
    # This command publishes nothing, so the nameserver doesn't count it.
    if (own := presences.get(id)) and not own.online:
        presences[id] = Presence(True, Sighting(int(time.time()), (), VERSION))
    return roster, presences


def _member(roster: Roster, member: Member, presence: Presence | None) -> Row:
    sighting = presence.sighting if presence else None
    return {
        "name": member.name,
        "group": member.group,
        "id": member.id,
        "admin": member.id in roster.admins,
        "online": presence.online if presence else None,
        "last_seen": timestamp(sighting.at if sighting else None),
        "services": list(sighting.services) if sighting else [],
        "version": (printable(sighting.version, 40) or None) if sighting else None,
    }


def _seen(presence: Presence | None) -> str:
    if not presence:
        return "unknown"
    if presence.online or not presence.sighting:
        return "online" if presence.online else "never"
    age = max(time.time() - presence.sighting.at, 0)
    unit = next((unit for unit in "dhm" if age >= 2 * SECONDS_IN[unit]), "s")
    return f"{age // SECONDS_IN[unit]:.0f}{unit} ago"


def timestamp(at: int | None) -> str | None:
    if at is None:
        return None
    return datetime.fromtimestamp(min(at, LATEST_TIME), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _show(
    as_json: list[Row] | None, headings: Sequence[str], cells: Sequence[Sequence[Any]]
) -> None:
    if as_json is not None:
        click.echo(json.dumps(as_json))
        return
    table = [headings, *cells]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))
