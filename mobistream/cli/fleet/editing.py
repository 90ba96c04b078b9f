"""What the `fleet` commands that change something share."""

from collections.abc import Awaitable, Callable, Iterable

import click

from mobistream.cli.dialling import dialling
from mobistream.cli.fleet.lists import names_of, warn_of_outdated
from mobistream.config import Home
from mobistream.fleet.admin import Admin
from mobistream.fleet.listing import MemberInfo, list_members, outdated, unknown_to_outdated
from mobistream.fleet.members import Invitation
from mobistream.fleet.requests import Nameservers
from mobistream.ids import short
from mobistream.process import run


def edit(proxy: str | None, change: Callable[[Admin], Awaitable[object]]) -> None:
    """`change` says what it has done. This says whom that has not reached."""

    async def work() -> Admin:
        async with dialling(home := Home(), proxy) as links, Admin.open(home, links) as admin:
            await change(admin)
            await mention_outdated(admin)
        return admin

    report_unreached(run(work()).nameservers)


def report_unreached(nameservers: Nameservers) -> None:
    if not nameservers.reached:
        causes = "; ".join(map(str, nameservers.failures.values()))
        raise ConnectionError(
            f"the change is saved on this machine, but no nameserver has it ({causes}). Members "
            "get it when they meet this machine, and a nameserver when any of them reaches it"
        )
    for id, failure in nameservers.failures.items():
        click.echo(f"Warning: the nameserver {short(id)} lacks the change: {failure}", err=True)


async def outdated_members(admin: Admin) -> list[MemberInfo]:
    """Only those that joined with release 0.2.0 are asked after, as a fleet may be large."""
    roster = admin.roster
    ids = [id for id, claim in roster.state.members.claims.items() if not claim.entry.date]
    presences = await admin.nameservers.census(ids)
    return outdated(roster, list_members(roster, presences, admin.id)) if ids else []


async def mention_outdated(admin: Admin) -> None:
    if unknown_to_outdated(admin.roster):
        warn_of_outdated(admin.roster, await outdated_members(admin))
    for id, requests in admin.nameservers.reached.items():
        if requests.skew is None:
            risk = "it lets any administrator shut out another, and knows no recovery key"
            click.echo(f"Warning: upgrade the nameserver {short(id)}: {risk}.", err=True)


def mention_ended(invitations: Iterable[Invitation]) -> None:
    for terms in (each.terms for each in invitations):
        click.echo(f"Ended the invitation {short(terms.id)}, for the group {terms.group}.")


def mention_invitees(admin: Admin) -> None:
    """A later edit of ours may have accepted those whom a thief had invited."""
    roster = admin.roster
    void = {id for id, each in roster.invitations.items() if each.is_void}
    if invitees := [each for each in roster.members.values() if each.invitation in void]:
        click.echo(f"These joined with tokens that are now void: {names_of(invitees)}.")
