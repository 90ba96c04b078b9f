"""Having OpenSSH reach a fleet's members by name.

A stanza in the user's ssh config runs `fleet ssh-refresh`, and then includes the file that this
writes. So ssh knows a member that joined a moment ago, and no host name ever reaches a shell.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import click

from mobistream.cli.dialling import dialling, refresh
from mobistream.config import Config, Home
from mobistream.files import write_private
from mobistream.fleet.admin import own_roster
from mobistream.fleet.storage import StoredRoster
from mobistream.process import run

REFRESH_TIMEOUT = 3.0
_UNQUOTABLE = re.compile(r"""["'\\%$*?\[\x00-\x1f]""")  # ssh expands these, by version

_HEADING = "# Members of the mobistream fleet. Settings above this win. Delete these lines to undo."
# `host` is the name after any HostName. ssh skips `exec` unless the patterns match.
_MATCH = 'Match host *,!*.*,!*:*,!localhost exec "{mobistream} fleet ssh-refresh"'
# The host key is kept under the id, so a spare of the same name causes no conflict. The id vouches
# for a new key, but ssh still asks if the member has the name of a host that it knows.
# A high count keeps any ServerAliveInterval from ending a session during an outage.
_MEMBER = """\
Match host {name}
    ProxyCommand {mobistream} connect {name} ssh
    HostKeyAlias mobistream-{id}
    ServerAliveCountMax 1000000
Match host {name} !exec "ssh-keygen -F {name} -f ~/.ssh/known_hosts 2>/dev/null"
    StrictHostKeyChecking accept-new
"""

ssh_option = click.option(
    "--ssh", is_flag=True, help="Also make `ssh NAME` reach members, as `fleet ssh` does."
)


@click.command("ssh")
def ssh_command() -> None:
    """Make `ssh NAME` reach the fleet's members, by adding a stanza to ~/.ssh/config."""
    own_roster(home := Home())
    set_up_ssh(home)


@click.command("ssh-refresh", hidden=True)
def refresh_command() -> None:
    """Write the members' ssh settings, from the newest roster that can be had quickly."""
    home, text = Home(), ""
    if roster := StoredRoster.load(home.roster_file):
        run(_refresh(home, roster))
        text = _members_text(home, roster)
    path = _members_file(home)
    if not path.exists() or path.read_bytes() != os.fsencode(text):
        write_private(path, os.fsencode(text), replace=True)


COMMANDS = ssh_command, refresh_command


def set_up_ssh(home: Home) -> None:
    """Append the stanza. If it is there already, only its command is brought up to date."""
    path = Path.home() / ".ssh/config"
    match = os.fsencode(_MATCH.format(mobistream=_own_command(home)))
    include = os.fsencode(f'Include "{_members_file(home)}"')
    content = path.read_bytes() if path.exists() else b""
    ours = rb"(?m)^Match [^\r\n]*(?=\s+%s)" % re.escape(include)
    if not (found := re.search(ours, content)):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
            file.write(b"\n%s\n%s\n    %s\nMatch all\n" % (_HEADING.encode(), match, include))
    elif found[0] != match:
        write_private(path, content.replace(found[0], match), replace=True)
    click.echo(f"`ssh NAME` reaches the fleet's members, by a stanza in {path}.")


async def _refresh(home: Home, roster: StoredRoster) -> None:
    async with dialling(home, None) as links:
        await refresh(home, links, roster, REFRESH_TIMEOUT)


def _members_text(home: Home, roster: StoredRoster) -> str:
    config = Config(home.stored_config().peers, members=roster)  # as `connect` reads a name
    mobistream, own_id = _own_command(home), home.identity().id
    return "".join(
        _MEMBER.format(name=each.name, id=config.contact(each.name).id, mobistream=mobistream)
        for each in roster.members.values()
        if each.id != own_id
    )


def _members_file(home: Home) -> Path:
    return home.path.absolute() / "ssh_config"


def _own_command(home: Home) -> str:
    """It needs neither PATH nor any other variable, which cron and desktop launchers lack."""
    script = Path(sys.argv[0]).absolute()
    is_script = script.name == "mobistream" and script.is_file()
    program = [str(script)] if is_script else [sys.executable, "-P", "-m", "mobistream"]
    folder = str(home.path.absolute())
    for path in (folder, program[0]):
        if found := _UNQUOTABLE.search(path):
            raise ValueError(f"ssh's config can't name {path!r}, because of its {found[0]!r}")
    return shlex.join(["/usr/bin/env", f"MOBISTREAM_HOME={folder}", *program])
