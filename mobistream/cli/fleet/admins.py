"""The `fleet` commands that say who may edit the fleet."""

from pathlib import Path

import click

from mobistream.cli.dialling import dialling
from mobistream.cli.fleet.editing import (
    edit,
    mention_ended,
    mention_invitees,
    mention_outdated,
    outdated_members,
    report_unreached,
)
from mobistream.cli.fleet.members import keep_until_option
from mobistream.cli.join import mention_restarts, own_name, read_token
from mobistream.cli.options import name_option, proxy_option
from mobistream.config import Home
from mobistream.fleet import joining
from mobistream.fleet.admin import Admin
from mobistream.process import run


@click.group("admin")
def admin_command() -> None:
    """Choose who may edit the fleet. One can remove only those that were named after it."""


@admin_command.command("add")
@click.argument("name")
@proxy_option
def add(name: str, proxy: str | None) -> None:
    """Make a member an administrator."""

    async def change(admin: Admin) -> None:
        click.echo(f"{(member := await admin.appoint(name)).name} is an administrator.")
        if member.id in {each.id for each in await outdated_members(admin)}:
            risk = "release 0.2.0 shows it only a part of the roster"
            click.echo(f"Warning: upgrade mobistream on {member.name}: {risk}.", err=True)

    edit(proxy, change)


@admin_command.command("remove")
@click.argument("name")
@proxy_option
def remove(name: str, proxy: str | None) -> None:
    """Make an administrator a mere member. The invitations that it made end."""

    async def change(admin: Admin) -> None:
        member, ended = await admin.dismiss(name)
        click.echo(f"{member.name} is no longer an administrator.")
        mention_ended(ended)

    edit(proxy, change)


@click.command("recovery-key")
@proxy_option
def recovery_key(proxy: str | None) -> None:
    """Make and print the recovery key, for a fleet that has none."""
    edit(proxy, print_recovery_key)


async def print_recovery_key(admin: Admin) -> None:
    key = await admin.make_recovery_key()
    click.echo(
        "This is the fleet's recovery key. With `mobistream fleet recover`, it replaces any "
        "administrator.\nIt is kept nowhere, so put it in a safe place that is not this machine:",
        err=True,
    )
    click.echo(key.text())


@click.command("recover")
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
            await mention_outdated(admin)
        return admin

    was_member, admin = home.roster_file.exists(), run(work())
    roster, id = admin.roster, home.identity().id
    click.echo("".join(f"Removed {each}.\n" for each in lost), nl=False)
    click.echo(f"This machine is {roster.name_of(id)}, an administrator.")
    mention_invitees(admin)
    if others := [roster.describe(each) for each in roster.admins if each != id]:
        click.echo(f"The other administrators are {', '.join(others)}.")
    click.echo("See `mobistream fleet log` for what was changed while a machine was lost.")
    if not was_member:
        mention_restarts()
    report_unreached(admin.nameservers)


COMMANDS = admin_command, recovery_key, recover
