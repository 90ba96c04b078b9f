"""`mobistream fleet nameserver`"""

import click

from mobistream.cli.fleet.editing import edit
from mobistream.cli.options import proxy_option
from mobistream.fleet.admin import Admin
from mobistream.ids import Contact


@click.group("nameserver")
def command() -> None:
    """Change every member's nameservers."""


@command.command("add")
@click.argument("nameserver", metavar="ID@HOST[:PORT]")
@proxy_option
def add(nameserver: str, proxy: str | None) -> None:
    """Add a nameserver, or an address of one. It replaces any other at that address.

    It must have been started with `--admin` and the founder's id.
    """
    contact = Contact.parse_nameserver(nameserver)

    async def change(admin: Admin) -> None:
        for each in await admin.add_nameserver(contact):
            click.echo(f"Removed {each}, which had the same address.")
        click.echo(f"Members now use {contact}.")

    edit(proxy, change)


@command.command("remove")
@click.argument("nameserver", metavar="ID[@HOST[:PORT]]")
@proxy_option
def remove(nameserver: str, proxy: str | None) -> None:
    """Remove a nameserver, or one of its addresses."""

    async def change(admin: Admin) -> None:
        for each in await admin.remove_nameserver(nameserver):
            click.echo(f"Members no longer use {each}.")

    edit(proxy, change)


COMMANDS = (command,)
