"""The `fleet` commands that get machines into a fleet, and this one out of it."""

import click

from mobistream.cli.dialling import dialling, refresh
from mobistream.cli.fleet.admins import print_recovery_key
from mobistream.cli.fleet.editing import edit
from mobistream.cli.join import mention_restarts, own_name, unused_choices, welcome
from mobistream.cli.options import SECONDS_IN, Duration, name_option, proxy_option
from mobistream.cli.ssh import ssh_option
from mobistream.config import Home
from mobistream.errors import ConfigError
from mobistream.fleet import joining, storage
from mobistream.fleet.admin import Admin, own_roster
from mobistream.fleet.entries import MAX_USES, parse_name
from mobistream.fleet.joining import FIRST_GROUP
from mobistream.fleet.listing import timestamp
from mobistream.fleet.members import Member
from mobistream.ids import Contact, short
from mobistream.process import run

REFRESH_TIMEOUT = 3.0


@click.command("create")
@click.argument("nameserver", metavar="NAMESERVER_ID@HOST[:PORT]")
@name_option
@click.option("--group", metavar="GROUP", help=f"Its group.  [default: {FIRST_GROUP}]")
@ssh_option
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
        edit(proxy, print_recovery_key)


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
@click.option("--name", metavar="NAME", help="The name that it gives, such as a removed member's.")
@proxy_option
def invite(group: str, uses: int, expires: float, name: str | None, proxy: str | None) -> None:
    """Print a token with which machines join GROUP. Keep it secret."""
    group, name = parse_name(group), None if name is None else parse_name(name)

    async def change(admin: Admin) -> None:
        token = await admin.invite(group, uses, expires, name)
        click.echo(token.text())
        end = timestamp(admin.roster.invitations[token.identity.id].terms.expires)
        when = f"expires in {_in_words(expires)}, at {end}" if end else "never expires"
        click.echo(f"The token is for {uses} use{'s' * (uses != 1)}, and {when}.", err=True)
        if name and admin.roster.name_of(admin.roster.id_of(name) or "") == name:
            click.echo(f"It works once you have removed or renamed {name}.", err=True)

    edit(proxy, change)


@click.command("cancel")
@click.argument("words", metavar="INVITATION", nargs=-1, required=True)
@proxy_option
def cancel(words: tuple[str, ...], proxy: str | None) -> None:
    """Cancel an invitation, given its id or its token. Those who have joined with it stay."""

    async def change(admin: Admin) -> None:
        terms = (await admin.cancel("".join(words))).terms
        click.echo(f"Cancelled {short(terms.id)}, for the group {terms.group}.")

    edit(proxy, change)


@click.command("leave")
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


COMMANDS = create, invite, cancel, leave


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
    unit = next(
        (each for each in ("day", "hour", "minute") if seconds >= SECONDS_IN[each]), "second"
    )
    count = round(seconds / SECONDS_IN[unit], 1)
    return f"{count:g} {unit}{'s' * (count != 1)}"
