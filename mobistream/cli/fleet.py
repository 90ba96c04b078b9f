"""`mobistream fleet`, and those of its commands that change something."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import click

from mobistream.cli import fleet_lists, ssh
from mobistream.cli.dialling import dialling, refresh
from mobistream.cli.fleet_lists import names_of, warn_of_outdated
from mobistream.cli.join import mention_restarts, own_name, read_token, unused_choices, welcome
from mobistream.cli.options import SECONDS_IN, Duration, name_option, proxy_option
from mobistream.config import Home
from mobistream.errors import ConfigError
from mobistream.fleet import joining, listing, storage
from mobistream.fleet.admin import Admin, own_roster
from mobistream.fleet.entries import MAX_USES, parse_name
from mobistream.fleet.joining import FIRST_GROUP
from mobistream.fleet.listing import MemberInfo, timestamp
from mobistream.fleet.members import Invitation, Member
from mobistream.fleet.requests import Nameservers
from mobistream.ids import Contact, short
from mobistream.process import run
from mobistream.protocol.mux_frames import check_service

REFRESH_TIMEOUT = 3.0
EXAMPLES = """\b
Examples:
  mobistream fleet create NAMESERVER_ID@ns.example --ssh
  mobistream fleet invite robots --uses 50     print a token for `mobistream join`
  mobistream fleet grant admins robots ssh
  mobistream fleet list
  mobistream fleet remove rover-7
"""
SIDES = """FROM and TO are each a group or a member. If a name is both, write NAME.fleet for the
member, or group:NAME."""
keep_until_option = click.option(
    "--keep-until",
    metavar="EDIT",
    help="For an administrator that was stolen: undo its edits after this one of `fleet log`.",
)


@click.group("fleet", epilog=EXAMPLES, commands=[*fleet_lists.COMMANDS, *ssh.COMMANDS])
def command() -> None:
    """Say who is in a fleet, and who may use which services."""


def _editing(change: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Make a command of `change`, which is given an `Admin` and says what it has done."""

    @proxy_option
    @functools.wraps(change)
    def edit(proxy: str | None, **arguments: object) -> None:
        async def work() -> Admin:
            async with dialling(home := Home(), proxy) as links, Admin.open(home, links) as admin:
                await change(admin, **arguments)
                await _mention_outdated(admin)
            return admin

        _report_unreached(run(work()).nameservers)

    return edit


def _parsed(parse: Callable[[Any], object]) -> Callable[..., object]:
    """A click callback, so that a bad argument is refused before a nameserver is dialled."""
    return lambda _context, _parameter, text: None if text is None else parse(text)


_as_name = _parsed(parse_name)


# Joining and leaving


@command.command("create")
@click.argument("nameserver", metavar="NAMESERVER_ID@HOST[:PORT]")
@name_option
@click.option("--group", metavar="GROUP", help=f"Its group.  [default: {FIRST_GROUP}]")
@ssh.ssh_option
@proxy_option
def create(
    nameserver: str, name: str | None, group: str | None, ssh: bool, proxy: str | None
) -> None:
    """Start a fleet, with this machine as its administrator, and print its recovery key.

    The nameserver must have been started with `--admin` and this machine's id.
    """
    home, contact = Home(), Contact.parse_nameserver(nameserver)
    chosen = own_name(name), FIRST_GROUP if group is None else parse_name(group)

    async def work() -> Member:
        async with dialling(home, proxy) as links:
            return await joining.create(home, links, contact, *chosen)

    was_member = home.roster_file.exists()
    member = run(work())
    welcome(member, unused_choices(member, name, group=group), was_member=was_member, ssh=ssh)
    click.echo("Add others with `mobistream fleet invite GROUP`, and give access with `grant`.")
    if len(own_roster(home).entries) == 1:
        click.get_current_context().invoke(recovery_key, proxy=proxy)


@command.command("invite")
@click.argument("group", callback=_as_name)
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
@click.option(
    "--name",
    metavar="NAME",
    callback=_as_name,
    help="The name that it gives, such as a removed member's.",
)
@_editing
async def invite(admin: Admin, group: str, uses: int, expires: float, name: str | None) -> None:
    """Print a token with which machines join GROUP. Keep it secret."""
    token = await admin.invite(group, uses, expires, name)
    click.echo(token.text())
    end = timestamp(admin.roster.invitations[token.identity.id].terms.expires)
    when = f"expires in {_in_words(expires)}, at {end}" if end else "never expires"
    click.echo(f"The token is for {uses} use{'s' * (uses != 1)}, and {when}.", err=True)
    if name and admin.roster.name_of(admin.roster.id_of(name) or "") == name:
        click.echo(f"It works once you have removed or renamed {name}.", err=True)


@command.command("cancel")
@click.argument("words", metavar="INVITATION", nargs=-1, required=True)
@_editing
async def cancel(admin: Admin, words: tuple[str, ...]) -> None:
    """Cancel an invitation, given its id or its token. Those who have joined with it stay."""
    terms = (await admin.cancel("".join(words))).terms
    click.echo(f"Cancelled {short(terms.id)}, for the group {terms.group}.")


@command.command("leave")
@click.option("--force", is_flag=True, help="Leave even as the only administrator.")
@proxy_option
def leave(force: bool, proxy: str | None) -> None:
    """Forget the fleet on this machine. It stays listed until an administrator removes it."""
    home = Home()
    if not force and run(_is_only_admin(home, proxy)):
        raise ValueError(
            "this machine is the only administrator: first name another, with "
            "`mobistream fleet admin add`. To abandon the fleet, add --force"
        )
    storage.leave(home.roster_file)
    click.echo("This machine has left the fleet. The nameserver is still in the config.")
    mention_restarts()


async def _is_only_admin(home: Home, proxy: str | None) -> bool:
    try:
        roster, id = own_roster(home), home.identity().id
    except ConfigError:  # Leaving is the cure for a file that can't be read.
        return False
    if id in roster.admins:
        async with dialling(home, proxy) as links:
            await refresh(home, links, roster, REFRESH_TIMEOUT)
    return roster.admins == [id]


def _in_words(seconds: float) -> str:
    larger = "day", "hour", "minute"
    unit = next((each for each in larger if seconds >= SECONDS_IN[each]), "second")
    count = round(seconds / SECONDS_IN[unit], 1)
    return f"{count:g} {unit}{'s' * (count != 1)}"


# Members


@command.command("remove")
@click.argument("name")
@click.option(
    "--keep-invitation",
    is_flag=True,
    help="Keep the invitation that it joined with, as for a machine that is only retired.",
)
@keep_until_option
@_editing
async def remove(admin: Admin, name: str, keep_invitation: bool, keep_until: str | None) -> None:
    """Remove a member. Its streams and invitations end, and its name is reserved."""
    new = list(admin.roster.state.members.pending.values())
    member, ended = await admin.remove(name, keep_invitation, keep_until)
    click.echo(f"Removed {member.name}.")
    _mention_ended(ended)
    # Whoever holds the machine could have made one of these.
    alike = (each.id for each in new if each.invitation == member.invitation)
    if others := list(filter(None, map(admin.roster.members.get, alike))):
        click.echo(f"These have used its token since the last edit, and stay: {names_of(others)}.")
    if keep_until:
        _mention_invitees(admin)
    if member.group and admin.roster.state.members.is_reserved(member.name):
        spare = f"mobistream fleet invite {member.group} --name {member.name}"
        click.echo(f"Its name is reserved. For a spare, run `{spare}`.")
    kept = admin.roster.invitations.get(member.invitation or "")
    if kept and not kept.problem(admin.roster.clock.now()):
        click.echo(f"The invitation {short(kept.terms.id)} that it used is still good.")


@command.command("rename")
@click.argument("name", metavar="OLD")
@click.argument("new_name", metavar="NEW", callback=_as_name)
@_editing
async def rename(admin: Admin, name: str, new_name: str) -> None:
    """Give a member another name. It keeps its grants and its streams."""
    click.echo(f"{(await admin.rename(name, new_name)).name} is now {new_name}.")


@command.command("move")
@click.argument("name")
@click.argument("group", callback=_as_name)
@click.option("--force", is_flag=True, help="Move it although release 0.2.0 keeps its old access.")
@_editing
async def move(admin: Admin, name: str, group: str, force: bool) -> None:
    """Put a member in another group. Streams that only the old one allowed end."""
    if not force and (member := admin.member(name)).group != group:
        await _refuse_if_access_stays(admin, member)
    if group not in admin.groups:
        click.echo(f"Warning: {group} is a new group, which has no grants.", err=True)
    click.echo(f"{(await admin.move(name, group)).name} is in the group {group}.")


@command.command("accept")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option(
    "--name", "new_name", metavar="NAME", callback=_as_name, help="Also give it this name."
)
@_editing
async def accept(admin: Admin, names: tuple[str, ...], new_name: str | None) -> None:
    """Give contested members the access of their groups."""
    if new_name is not None and names[1:]:
        raise ValueError("--name is for one member")
    for id in [admin.member(name).id for name in names]:
        member = await admin.accept(id, new_name)
        click.echo(f"Accepted {member.name}, in the group {member.group}.")


async def _refuse_if_access_stays(admin: Admin, member: Member) -> None:
    """Release 0.2.0 ignores a move, so such a device would go on granting by the old group."""
    grants = admin.roster.grants()
    targets = {each.target for each in grants if each.source == member.group}
    is_target = any(each.target == member.group for each in grants)
    old = await _outdated_members(admin)
    keeping = [m for m in old if m.group in targets or (is_target and m.id == member.id)]
    if keeping:
        raise ValueError(
            f"{member.name} would stay in {member.group} for {names_of(keeping)}: "
            "first upgrade mobistream there, or add --force"
        )


# Grants


def _services(texts: tuple[str, ...]) -> list[str]:
    words = (word for text in texts for word in text.replace(",", " ").split())
    names = list(dict.fromkeys(map(check_service, words)))
    if texts and not names:  # A shell variable that is unset must not grant every service.
        raise ValueError("a service's name is empty")
    return names


def _arguments(command: Callable[..., None]) -> Callable[..., None]:
    source = click.argument("source", metavar="FROM")
    target = click.argument("target", metavar="TO")
    names = click.argument("names", metavar="[SERVICE]...", nargs=-1, callback=_parsed(_services))
    return source(target(names(command)))


@command.command("grant", epilog=SIDES)
@_arguments
@click.option(
    "--for", "lifetime", type=Duration(), default="forever", help="End it by itself, such as 1d."
)
@_editing
async def grant(admin: Admin, source: str, target: str, names: list[str], lifetime: float) -> None:
    """Let FROM use these services of TO, or without any, all of them."""
    one, other = admin.party(source), admin.party(target)
    until = timestamp(await admin.grant(one, other, names, lifetime))
    what = f"{', '.join(names) or 'every service'} on {_named(admin, other)}"
    click.echo(f"{_named(admin, one)} may use {what}{f', until {until}' if until else ''}.")
    for group in sorted({one, other} - admin.groups_in_use - admin.roster.members.keys()):
        click.echo(f"Warning: nobody is in the group {group} yet, or has that name.", err=True)


@command.command("revoke", epilog=SIDES)
@_arguments
@_editing
async def revoke(admin: Admin, source: str, target: str, names: list[str]) -> None:
    """Undo `grant` for these services, or without any, for all. Live streams end."""
    one, other = admin.party(source), admin.party(target)
    await admin.revoke(one, other, names)
    what = f"{', '.join(names) or 'any service'} on {_named(admin, other)}"
    if not (remaining := admin.overlapping(one, other, names)):
        click.echo(f"{_named(admin, one)} may no longer use {what}.")
    for each in remaining:
        sides = f"from {_named(admin, each.source)} to {_named(admin, each.target)}"
        click.echo(f"Revoked, but the grant of {each.service or 'every service'} {sides} stays.")


def _named(admin: Admin, party: str) -> str:
    return admin.roster.name_of(party) or party


# Administrators


@command.group("admin")
def admin_command() -> None:
    """Choose who may edit the fleet. One can remove only those that were named after it."""


@admin_command.command("add")
@click.argument("name")
@_editing
async def add_admin(admin: Admin, name: str) -> None:
    """Make a member an administrator."""
    click.echo(f"{(member := await admin.appoint(name)).name} is an administrator.")
    if member.id in {each.id for each in await _outdated_members(admin)}:
        risk = "release 0.2.0 shows it only a part of the roster"
        click.echo(f"Warning: upgrade mobistream on {member.name}: {risk}.", err=True)


@admin_command.command("remove")
@click.argument("name")
@_editing
async def remove_admin(admin: Admin, name: str) -> None:
    """Make an administrator a mere member. The invitations that it made end."""
    member, ended = await admin.dismiss(name)
    click.echo(f"{member.name} is no longer an administrator.")
    _mention_ended(ended)


@command.command("recovery-key")
@_editing
async def recovery_key(admin: Admin) -> None:
    """Make and print the recovery key, for a fleet that has none."""
    key = await admin.make_recovery_key()
    click.echo(
        "This is the fleet's recovery key. With `mobistream fleet recover`, it replaces any "
        "administrator.\nIt is kept nowhere, so put it in a safe place that is not this machine:",
        err=True,
    )
    click.echo(key.text())


@command.command("recover")
@click.argument("lost", metavar="[LOST]...", nargs=-1)
@name_option
@click.option("--file", metavar="FILE", type=Path, help="Read the key from this file.")
@keep_until_option
@proxy_option
def recover(
    lost: tuple[str, ...],
    name: str | None,
    file: Path | None,
    keep_until: str | None,
    proxy: str | None,
) -> None:
    """Make this machine an administrator, and remove the members that are LOST.

    It reads the recovery key from stdin. This machine joins the fleet, if it is not in it.
    """
    home, key = Home(), read_token((), file)

    async def work() -> Admin:
        async with (
            dialling(home, proxy, key.identity) as links,
            joining.recovering(home, links, key) as admin,
        ):
            await joining.take_over(home, admin, lost, own_name(name), keep_until)
            await _mention_outdated(admin)
        return admin

    was_member, admin = home.roster_file.exists(), run(work())
    roster, id = admin.roster, home.identity().id
    click.echo("".join(f"Removed {each}.\n" for each in lost), nl=False)
    click.echo(f"This machine is {roster.name_of(id)}, an administrator.")
    _mention_invitees(admin)
    if others := [roster.describe(each) for each in roster.admins if each != id]:
        click.echo(f"The other administrators are {', '.join(others)}.")
    click.echo("See `mobistream fleet log` for what was changed while a machine was lost.")
    if not was_member:
        mention_restarts()
    _report_unreached(admin.nameservers)


# Nameservers


@command.group("nameserver")
def nameserver_command() -> None:
    """Change every member's nameservers."""


@nameserver_command.command("add")
@click.argument("contact", metavar="ID@HOST[:PORT]", callback=_parsed(Contact.parse_nameserver))
@_editing
async def add_nameserver(admin: Admin, contact: Contact) -> None:
    """Add a nameserver, or an address of one. It replaces any other at that address.

    It must have been started with `--admin` and the founder's id.
    """
    for each in await admin.add_nameserver(contact):
        click.echo(f"Removed {each}, which had the same address.")
    click.echo(f"Members now use {contact}.")


@nameserver_command.command("remove")
@click.argument("nameserver", metavar="ID[@HOST[:PORT]]")
@_editing
async def remove_nameserver(admin: Admin, nameserver: str) -> None:
    """Remove a nameserver, or one of its addresses."""
    for each in await admin.remove_nameserver(nameserver):
        click.echo(f"Members no longer use {each}.")


# What several commands report


def _report_unreached(nameservers: Nameservers) -> None:
    if not nameservers.reached:
        causes = "; ".join(map(str, nameservers.failures.values()))
        raise ConnectionError(
            f"the change is saved on this machine, but no nameserver has it ({causes}). Members "
            "get it when they meet this machine, and a nameserver when any of them reaches it"
        )
    for id, failure in nameservers.failures.items():
        click.echo(f"Warning: the nameserver {short(id)} lacks the change: {failure}", err=True)


async def _outdated_members(admin: Admin) -> list[MemberInfo]:
    """Ask only about those that joined with release 0.2.0, as a fleet may be large."""
    roster = admin.roster
    if not (ids := [id for id, each in roster.state.members.claims.items() if not each.entry.date]):
        return []
    presences = await admin.nameservers.census(ids)
    return listing.outdated(roster, listing.list_members(roster, presences, admin.id))


async def _mention_outdated(admin: Admin) -> None:
    if listing.unknown_to_outdated(admin.roster):
        warn_of_outdated(admin.roster, await _outdated_members(admin))
    for id, requests in admin.nameservers.reached.items():
        if requests.skew is None:
            risk = "it lets any administrator shut out another, and knows no recovery key"
            click.echo(f"Warning: upgrade the nameserver {short(id)}: {risk}.", err=True)


def _mention_ended(invitations: Iterable[Invitation]) -> None:
    for terms in (each.terms for each in invitations):
        click.echo(f"Ended the invitation {short(terms.id)}, for the group {terms.group}.")


def _mention_invitees(admin: Admin) -> None:
    """A later edit of ours may have accepted those whom a thief had invited."""
    roster = admin.roster
    void = {id for id, each in roster.invitations.items() if each.is_void}
    if invitees := [each for each in roster.members.values() if each.invitation in void]:
        click.echo(f"These joined with tokens that are now void: {names_of(invitees)}.")
