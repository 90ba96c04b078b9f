"""`mobistream fleet grant` and `revoke`"""

from collections.abc import Callable

import click

from mobistream.cli.fleet.editing import edit
from mobistream.cli.options import Duration, proxy_option
from mobistream.fleet.admin import Admin
from mobistream.fleet.listing import timestamp
from mobistream.protocol.mux_frames import check_service

SIDES = """FROM and TO are each a group or a member. If a name is both, write NAME.fleet for the
member, or group:NAME."""


def _arguments(command: Callable[..., None]) -> Callable[..., None]:
    source, target = (
        click.argument("source", metavar="FROM"),
        click.argument("target", metavar="TO"),
    )
    services = click.argument("services", metavar="[SERVICE]...", nargs=-1)
    return source(target(services(proxy_option(command))))


@click.command("grant", epilog=SIDES)
@_arguments
@click.option(
    "--for", "lifetime", type=Duration(), default="forever", help="End it by itself, such as 1d."
)
def grant(
    source: str, target: str, services: tuple[str, ...], lifetime: float, proxy: str | None
) -> None:
    """Let FROM use these services of TO, or without any, all of them."""
    names = _services(services)

    async def change(admin: Admin) -> None:
        one, other = admin.party(source), admin.party(target)
        until = timestamp(await admin.grant(one, other, names, lifetime))
        what = f"{', '.join(names) or 'every service'} on {_named(admin, other)}"
        click.echo(f"{_named(admin, one)} may use {what}{f', until {until}' if until else ''}.")
        roster = admin.roster
        known = {each.group for each in roster.members.values()} | roster.members.keys()
        known |= {each.terms.group for each in roster.invitations.values()}
        for group in sorted({one, other} - known):
            click.echo(f"Warning: nobody is in the group {group} yet, or has that name.", err=True)

    edit(proxy, change)


@click.command("revoke", epilog=SIDES)
@_arguments
def revoke(source: str, target: str, services: tuple[str, ...], proxy: str | None) -> None:
    """Undo `grant` for these services, or without any, for all. Live streams end."""
    names = _services(services)

    async def change(admin: Admin) -> None:
        one, other = admin.party(source), admin.party(target)
        await admin.revoke(one, other, names)
        what = f"{', '.join(names) or 'any service'} on {_named(admin, other)}"
        if not (remaining := admin.overlapping(one, other, names)):
            click.echo(f"{_named(admin, one)} may no longer use {what}.")
        for each in remaining:
            sides = f"from {_named(admin, each.source)} to {_named(admin, each.target)}"
            click.echo(
                f"Revoked, but the grant of {each.service or 'every service'} {sides} stays."
            )

    edit(proxy, change)


COMMANDS = grant, revoke


def _named(admin: Admin, party: str) -> str:
    return admin.roster.name_of(party) or party


def _services(texts: tuple[str, ...]) -> list[str]:
    words = (word for text in texts for word in text.replace(",", " ").split())
    if texts and not (names := list(dict.fromkeys(map(check_service, words)))):
        raise ValueError("a service's name is empty")  # as an unset variable would grant all
    return names if texts else []
