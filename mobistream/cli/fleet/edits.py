"""The `fleet` commands that change something."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from mobistream.cli.dialling import dialling
from mobistream.cli.fleet.lists import timestamp
from mobistream.cli.join import mention_restarts, own_name, unused_choices, welcome
from mobistream.cli.options import SECONDS_IN, Duration, name_option, proxy_option
from mobistream.cli.ssh import ssh_option
from mobistream.config import Home
from mobistream.fleet import joining
from mobistream.fleet.admin import Admin
from mobistream.fleet.entries import MAX_USES, parse_name
from mobistream.fleet.roster import Member, Roster
from mobistream.ids import Contact, short
from mobistream.process import run
from mobistream.protocol.mux_frames import check_service

T = TypeVar("T")
FIRST_GROUP = "admins"


@click.command("create")
@click.argument("nameserver", metavar="NAMESERVER_ID@HOST[:PORT]")
@name_option
@click.option("--group", metavar="GROUP", help=f"Its group.  [default: {FIRST_GROUP}]")
@ssh_option
@proxy_option
def create(
    nameserver: str, name: str | None, group: str | None, ssh: bool, proxy: str | None
) -> None:
    """Start a fleet, with this machine as its administrator.

    The nameserver must have been started with `--admin` and this machine's id.
    """
    contact = Contact.parse_nameserver(nameserver)
    chosen = own_name(name), FIRST_GROUP if group is None else parse_name(group)

    async def work() -> Member:
        async with dialling(home := Home(), proxy) as links:
            return await joining.create(home, links, contact, *chosen)

    was_member = Home().roster_file.exists()
    member = run(work())
    welcome(member, unused_choices(member, name, group=group), was_member=was_member, ssh=ssh)
    click.echo("Add others with `mobistream fleet invite GROUP`, and give access with `grant`.")


@click.command("invite")
@click.argument("group")
@click.option(
    "--uses",
    metavar="N",
    type=click.IntRange(1, MAX_USES),
    default=1,
    show_default=True,
    help="How many machines may join with it.",
)
@click.option(
    "--expires", type=Duration(), default="1w", show_default=True, help="How long it lasts."
)
@proxy_option
def invite(group: str, uses: int, expires: float, proxy: str | None) -> None:
    """Print a token with which machines join GROUP. Keep it secret."""
    group = parse_name(group)
    token, roster = _edit(proxy, lambda admin: admin.invite(group, uses, expires))
    click.echo(token.text())
    end = timestamp(roster.invitations[token.identity.id].terms.expires)
    when = f"expires in {_in_words(expires)}, at {end}" if end else "never expires"
    click.echo(f"The token is for {uses} use{'s' * (uses != 1)}, and {when}.", err=True)


@click.command("cancel")
@click.argument("words", metavar="INVITATION", nargs=-1, required=True)
@proxy_option
def cancel(words: tuple[str, ...], proxy: str | None) -> None:
    """Cancel an invitation, given its id or its token. Those who have joined with it stay."""
    invitation, _ = _edit(proxy, lambda admin: admin.cancel("".join(words)))
    click.echo(f"Cancelled {short(invitation.terms.id)}, for the group {invitation.terms.group}.")


def _access_arguments(command: Callable[..., None]) -> Callable[..., None]:
    services = click.argument("services", metavar="[SERVICE]...", nargs=-1)
    source, target = (click.argument(name, metavar="GROUP") for name in ("source", "target"))
    return source(target(services(proxy_option(command))))


@click.command("grant")
@_access_arguments
def grant(source: str, target: str, services: tuple[str, ...], proxy: str | None) -> None:
    """Let the first group use these services of the second, or without any, all of them."""
    source, target, names = parse_name(source), parse_name(target), _services(services)
    _, roster = _edit(proxy, lambda admin: admin.grant(source, target, names))
    click.echo(f"{source} may use {', '.join(names) or 'every service'} on {target}.")
    known = {each.group for each in roster.members.values()}
    known |= {each.terms.group for each in roster.invitations.values()}
    for group in sorted({source, target} - known):
        hint = ", and grants go by group" if roster.id_of(group) else ""
        click.echo(f"Warning: nobody is in the group {group} yet{hint}.", err=True)


@click.command("revoke")
@_access_arguments
def revoke(source: str, target: str, services: tuple[str, ...], proxy: str | None) -> None:
    """Undo `grant` for these services, or without any, for all. Live streams end."""
    source, target, names = parse_name(source), parse_name(target), _services(services)
    _edit(proxy, lambda admin: admin.revoke(source, target, names))
    click.echo(f"{source} may no longer use {', '.join(names) or 'any service'} on {target}.")


@click.command("remove")
@click.argument("name")
@proxy_option
def remove(name: str, proxy: str | None) -> None:
    """Remove a member. Its streams end, and its name is free again."""
    member, roster = _edit(proxy, lambda admin: admin.remove(name))
    click.echo(f"Removed {member.name}.")
    _warn_of_invitations(roster, member, member.invitation)


@click.group("admin")
def admin_command() -> None:
    """Choose who may edit the fleet. Name a second, in case one is lost."""


@admin_command.command("add")
@click.argument("name")
@proxy_option
def add_admin(name: str, proxy: str | None) -> None:
    """Make a member an administrator."""
    member, _ = _edit(proxy, lambda admin: admin.appoint(name))
    click.echo(f"{member.name} is an administrator.")


@admin_command.command("remove")
@click.argument("name")
@proxy_option
def remove_admin(name: str, proxy: str | None) -> None:
    """Make an administrator a mere member."""
    member, roster = _edit(proxy, lambda admin: admin.dismiss(name))
    click.echo(f"{member.name} is no longer an administrator.")
    _warn_of_invitations(roster, member, None)


@click.command("leave")
def leave() -> None:
    """Forget the fleet on this machine. It stays listed until an administrator removes it."""
    try:
        Home().roster_file.unlink()
    except FileNotFoundError:
        raise ValueError("this machine is in no fleet") from None
    click.echo("This machine has left the fleet. The nameserver is still in the config.")
    mention_restarts()


COMMANDS = create, invite, cancel, grant, revoke, remove, admin_command, leave


def _edit(proxy: str | None, change: Callable[[Admin], Awaitable[T]]) -> tuple[T, Roster]:
    async def work() -> tuple[T, Roster]:
        async with dialling(home := Home(), proxy) as links, Admin.open(home, links) as admin:
            return await change(admin), admin.roster

    return run(work())


def _in_words(seconds: float) -> str:
    unit = next(
        (each for each in ("day", "hour", "minute") if seconds >= SECONDS_IN[each]), "second"
    )
    count = round(seconds / SECONDS_IN[unit], 1)
    return f"{count:g} {unit}{'s' * (count != 1)}"


def _services(texts: tuple[str, ...]) -> list[str]:
    words = (word for text in texts for word in text.replace(",", " ").split())
    if texts and not (names := list(dict.fromkeys(map(check_service, words)))):
        raise ValueError("a service's name is empty")  # as an unset variable would grant all
    return names if texts else []


def _warn_of_invitations(roster: Roster, member: Member, used: str | None) -> None:
    for id, invitation in roster.invitations.items():
        if (id == used or invitation.terms.signer == member.id) and not invitation.problem(
            time.time()
        ):
            how = "joined with" if id == used else "made"
            click.echo(
                f"Warning: the invitation that {member.name} {how} is still good, and whoever has "
                f"it can join {invitation.terms.group}. To stop that: "
                f"mobistream fleet cancel {short(id)}",
                err=True,
            )
