"""The `fleet` commands that change a member."""

import click

from mobistream.cli.fleet.editing import edit, mention_ended, mention_invitees, outdated_members
from mobistream.cli.fleet.lists import names_of
from mobistream.cli.options import proxy_option
from mobistream.fleet.admin import Admin
from mobistream.fleet.entries import parse_name
from mobistream.fleet.members import Member
from mobistream.ids import short

keep_until_option = click.option(
    "--keep-until",
    metavar="EDIT",
    help="For an administrator that was stolen: undo its edits after this one of `fleet log`.",
)


@click.command("remove")
@click.argument("name")
@click.option(
    "--keep-invitation",
    is_flag=True,
    help="Keep the invitation that it joined with, as for a machine that is only retired.",
)
@keep_until_option
@proxy_option
def remove(name: str, keep_invitation: bool, keep_until: str | None, proxy: str | None) -> None:
    """Remove a member. Its streams and invitations end, and its name is reserved."""

    async def change(admin: Admin) -> None:
        new = list(admin.roster.state.members.pending.values())
        member, ended = await admin.remove(name, keep_invitation, keep_until)
        click.echo(f"Removed {member.name}.")
        mention_ended(ended)
        # Whoever holds the machine could have made one of these.
        alike = (each.id for each in new if each.invitation == member.invitation)
        if others := list(filter(None, map(admin.roster.members.get, alike))):
            click.echo(
                f"These have used its token since the last edit, and stay: {names_of(others)}."
            )
        if keep_until:
            mention_invitees(admin)
        if member.group and admin.roster.state.members.is_reserved(member.name):
            spare = f"mobistream fleet invite {member.group} --name {member.name}"
            click.echo(f"Its name is reserved. For a spare, run `{spare}`.")
        kept = admin.roster.invitations.get(member.invitation or "")
        if kept and not kept.problem(admin.roster.clock.now()):
            click.echo(f"The invitation {short(kept.terms.id)} that it used is still good.")

    edit(proxy, change)


@click.command("rename")
@click.argument("name", metavar="OLD")
@click.argument("new_name", metavar="NEW")
@proxy_option
def rename(name: str, new_name: str, proxy: str | None) -> None:
    """Give a member another name. It keeps its grants and its streams."""
    new_name = parse_name(new_name)

    async def change(admin: Admin) -> None:
        click.echo(f"{(await admin.rename(name, new_name)).name} is now {new_name}.")

    edit(proxy, change)


@click.command("move")
@click.argument("name")
@click.argument("group")
@click.option("--force", is_flag=True, help="Move it although release 0.2.0 keeps its old access.")
@proxy_option
def move(name: str, group: str, force: bool, proxy: str | None) -> None:
    """Put a member in another group. Streams that only the old one allowed end."""
    group = parse_name(group)

    async def change(admin: Admin) -> None:
        if not force and (member := admin.member(name)).group != group:
            await _refuse_if_access_stays(admin, member)
        if group not in admin.groups:
            click.echo(f"Warning: {group} is a new group, which has no grants.", err=True)
        click.echo(f"{(await admin.move(name, group)).name} is in the group {group}.")

    edit(proxy, change)


@click.command("accept")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@click.option("--name", "new_name", metavar="NAME", help="Also give it this name.")
@proxy_option
def accept(names: tuple[str, ...], new_name: str | None, proxy: str | None) -> None:
    """Give contested members the access of their groups."""
    if new_name is not None and names[1:]:
        raise ValueError("--name is for one member")
    new_name = None if new_name is None else parse_name(new_name)

    async def change(admin: Admin) -> None:
        for id in [admin.member(name).id for name in names]:
            member = await admin.accept(id, new_name)
            click.echo(f"Accepted {member.name}, in the group {member.group}.")

    edit(proxy, change)


COMMANDS = remove, rename, move, accept


async def _refuse_if_access_stays(admin: Admin, member: Member) -> None:
    """Release 0.2.0 ignores a move, so such a device would go on granting by the old group."""
    grants = admin.roster.grants()
    targets = {each.target for each in grants if each.source == member.group}
    is_target = any(each.target == member.group for each in grants)
    old = await outdated_members(admin)
    if keeping := [
        each for each in old if each.group in targets or (is_target and each.id == member.id)
    ]:
        raise ValueError(
            f"{member.name} would stay in {member.group} for {names_of(keeping)}: "
            "first upgrade mobistream there, or add --force"
        )
