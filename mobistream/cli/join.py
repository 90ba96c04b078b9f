"""`mobistream join`, and what other commands that make this machine a member share with it."""

import contextlib
import os
import re
import socket
import sys
from pathlib import Path

import click

from mobistream.allowfile import running_lists
from mobistream.cli.dialling import dialling
from mobistream.cli.options import name_option, proxy_option
from mobistream.cli.ssh import set_up_ssh, ssh_option
from mobistream.cli.status import query_endpoints
from mobistream.config import Config, Home
from mobistream.fleet.entries import MAX_NAME, parse_name
from mobistream.fleet.joining import join
from mobistream.fleet.members import Member, name_with_id
from mobistream.fleet.token import MAX_TEXT, Token, looks_like_token
from mobistream.process import configure_logging, run

EXAMPLES = """\b
Examples:
  mobistream join TOKEN --name rover-7
  mobistream fleet invite robots | ssh rover-7 mobistream join
  mobistream join --file /etc/mobistream/token --rename --wait
"""


@click.command("join", epilog=EXAMPLES)
@click.argument("words", metavar="[TOKEN]", nargs=-1)
@name_option
@click.option("--file", metavar="FILE", type=Path, help="Read the token from this file.")
@click.option(
    "--rename", is_flag=True, help="If the name is in use, add the start of this machine's id."
)
@click.option("--wait", is_flag=True, help="Keep trying until the nameserver answers.")
@ssh_option
@proxy_option
def command(
    words: tuple[str, ...],
    name: str | None,
    file: Path | None,
    rename: bool,
    wait: bool,
    ssh: bool,
    proxy: str | None,
) -> None:
    """Join a fleet, with a token from `mobistream fleet invite`.

    This also sets the nameserver. Without TOKEN, or with `-`, it reads the token from stdin.
    """
    token = read_token(words, file)
    configure_logging(json=False, verbose=False)
    was_member = Home().roster_file.exists()
    member = run(join_fleet(token, own_name(name, token), proxy, rename=rename, wait=wait))
    welcome(member, unused_choices(member, name, token=token), was_member=was_member, ssh=ssh)


def welcome(member: Member, warning: str | None, *, was_member: bool, ssh: bool) -> None:
    if warning:
        click.echo(f"Warning: {warning}.", err=True)
    click.echo(f"This machine is {member.name}, in the group {member.group}.")
    if member.contested:
        cure = member.how_to_accept
        click.echo(f"Warning: it reaches nobody, as {member.contested}, until {cure}.", err=True)
    if not was_member:
        mention_restarts()
    if ssh:
        set_up_ssh(Home())


def mention_restarts() -> None:
    """Name this identity's processes that will miss that it has joined or left a fleet."""
    id = Home().identity().id
    with contextlib.suppress(OSError):  # Without a runtime folder, no process can be found.
        ours = [each for each in query_endpoints(Config()).values() if each["id"] == id]
        serves = {each.pid for each in running_lists()} if ours else set()
        for pid in sorted({each["pid"] for each in ours} - serves):
            click.echo(f"Reload or restart process {pid}, for it to see this change.", err=True)


async def join_fleet(
    token: Token, name: str, proxy: str | None, *, rename: bool = False, wait: bool = False
) -> Member:
    async with dialling(home := Home(), proxy) as links:
        return await join(home, links, token, name, rename=rename, wait=wait)


def unused_choices(
    member: Member, name: str | None, *, group: str | None = None, token: Token | None = None
) -> str | None:
    """A warning of what a member asked for in vain. It is no error, as boot scripts join again."""
    unused = {
        "the token": token and member.invitation != token.identity.id,
        "--name": name and not _goes_by(member, parse_name(name)),
        "--group": group and parse_name(group) != member.group,
    }
    if not (names := [each for each, is_unused in unused.items() if is_unused]):
        return None
    return (
        f"{' and '.join(names)} {'were' if names[1:] else 'was'} not used, as this machine is "
        f"a member already. To change its name or group, an administrator runs "
        f"`mobistream fleet rename` or `mobistream fleet move`"
    )


def _goes_by(member: Member, name: str) -> bool:
    """Whether it has that name, or the one that --rename makes of it."""
    return member.name in (name, name_with_id(name, member.id))


def own_name(given: str | None, token: Token | None = None) -> str:
    if given is not None:
        return parse_name(given)
    if token and token.name:
        return token.name
    host = socket.gethostname().partition(".")[0].lower()
    if not (name := re.sub("[^a-z0-9_]+", "-", host).strip("-_")[:MAX_NAME]):
        raise ValueError("the host name can't be a member's name: give one with --name")
    return name


def read_token(words: tuple[str, ...], file: Path | None = None) -> Token:
    """A token that was pasted with spaces arrives as several words."""
    if file and words:
        raise ValueError("give either a token or --file")
    if words and words != ("-",):
        return Token.parse("".join(words))
    if file and looks_like_token(file.name) and not os.path.exists(file):
        raise ValueError("--file takes a file's name: give the token itself without --file")
    if not file and sys.stdin.isatty():
        click.echo("Paste the token, and then press Enter and Ctrl-D.", err=True)
    with click.open_file(file or "-", "rb") as opened:
        # Only ASCII counts, so UTF-16 reads like any other encoding.
        return Token.parse(opened.read(MAX_TEXT + 1).decode("ascii", "replace"))
