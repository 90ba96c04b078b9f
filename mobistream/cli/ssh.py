"""`mobistream fleet ssh`: a stanza in the user's ssh config that sends NAME.fleet to `connect`.

Members choose their own names, so a name without the suffix leads to one only if the user says so.
The stanza has no `Match` and no `Include`, which some programs that read the file can't follow.
"""

import contextlib
import errno
import os
import re
import shlex
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from mobistream.cli import known_hosts
from mobistream.config import FLEET_SUFFIX, Home
from mobistream.errors import describe
from mobistream.files import write_private
from mobistream.fleet.admin import own_roster

_UNQUOTABLE = re.compile(r"""["'\\%$*?\[\x00-\x1f]""")  # Some versions of ssh expand these.
_PATTERN = re.compile(r"!?[a-z0-9_*?-]+")

_HEADING = "# The mobistream fleet. Put your own settings above this, and delete it to undo."
# A shell reads the host name between single quotes, so a name that has one must not match.
# The id vouches for a new host key. A high count keeps any ServerAliveInterval from ending a
# session during an outage.
_BLOCK = """\
Host {hosts} "!*'*"
    ProxyCommand {mobistream} connect --ssh-port %p -- '%h' ssh
    UserKnownHostsFile "{known_hosts}"
    StrictHostKeyChecking accept-new
    ServerAliveCountMax 1000000
"""
_ONLY_BARE = "!*.* !*:* !localhost"
_END = "Host *\n"  # Then a setting that is appended later is for every host.

_OLD_HEADING = (
    "# Members of the mobistream fleet. Settings above this win. Delete these lines to undo."
)
_OLD_BLOCK = 'Match host {hosts} exec "{mobistream} fleet ssh-refresh"\nInclude {file}\nMatch all\n'


def _regex(template: str) -> str:
    """Match the lines that were made from `template`, with any indentation and line ending."""
    lines = (re.split(r"{\w+}", line.strip()) for line in template.splitlines())
    return "".join(rf"^[ \t]*{'.+'.join(map(re.escape, line))}[ \t\r]*$\n?" for line in lines)


_STANZA = re.compile(
    f"(?:{_regex(_HEADING)})?(?:{_regex(_BLOCK)})+{_regex(_END)}"
    f"|(?:{_regex(_OLD_HEADING)})?{_regex(_OLD_BLOCK)}",
    re.MULTILINE,
)
_OUR_COMMAND = re.compile(r"(?m)^[^#\n]* (connect --ssh-port|fleet ssh-refresh)")
_BARE_HOSTS = re.compile(rf"Host (.+) {re.escape(_ONLY_BARE)}")

EXAMPLES = """\b
Examples:
  mobistream fleet ssh              then `ssh rover-7.fleet`
  mobistream fleet ssh 'rover-*'    and `ssh rover-7` too
"""

ssh_option = click.option(
    "--ssh", is_flag=True, help="Also make `ssh NAME.fleet` reach members, as `fleet ssh` does."
)


@click.command("ssh", epilog=EXAMPLES)
@click.argument("patterns", metavar="[PATTERN]...", nargs=-1)
@click.option("--print", "only_print", is_flag=True, help="Show the stanza, and change nothing.")
def ssh_command(patterns: tuple[str, ...], only_print: bool) -> None:
    """Make `ssh NAME.fleet` reach members, by a stanza in ~/.ssh/config.

    A name that matches a PATTERN needs no `.fleet`, and no longer leads to any other host. Without
    a PATTERN, those given last time stay.
    """
    own_roster(home := Home())
    bare = list(map(_check_pattern, patterns))
    if only_print:
        click.echo(_stanza(home, bare or _patterns_in(_read_config())), nl=False)
    elif not set_up_ssh(home, bare):
        raise SystemExit(1)


@click.command("ssh-refresh", hidden=True)
def refresh_command() -> None:
    """The stanza of 0.2.0 runs this, and lets members take any host's name unless it fails."""
    with contextlib.suppress(OSError):
        (Home().path / "ssh_config").unlink()
        click.echo("mobistream: members are now NAME.fleet: run `mobistream fleet ssh`", err=True)
    raise SystemExit(1)


COMMANDS = ssh_command, refresh_command


def set_up_ssh(home: Home, patterns: Sequence[str] = ()) -> bool:
    """Add or update the stanza, and return True. Failing that, print it for the user to add."""
    path, config = _config_file(), _read_config()
    patterns = patterns or _patterns_in(config)
    stanza = _stanza(home, patterns)
    try:
        if (edited := _with_stanza(config, stanza)) != config:
            _save(path, os.fsencode(config), os.fsencode(edited))
    except (OSError, ValueError) as error:
        cause = describe(error) if isinstance(error, OSError) else error
        click.echo(f"Warning: cannot change {path}: {cause}.", err=True)
        click.echo("Put this in it, or in its source, in place of any earlier stanza:", err=True)
        click.echo(stanza, nl=False)
        return False
    click.echo(f"`ssh NAME{FLEET_SUFFIX}` reaches the fleet's members, by a stanza in {path}.")
    if patterns:
        click.echo(f"So does `ssh NAME`, for these names: {' '.join(patterns)}")
    return True


def _check_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(pattern := text.strip().lower()):
        raise ValueError(
            f"{text!r} is no pattern of members' names: use letters, digits, '_', '-', '*' "
            "and '?', and quote it, as in 'rover-*'"
        )
    return pattern


def _patterns_in(config: str) -> list[str]:
    found = _BARE_HOSTS.search(config)
    return found[1].split() if found else []


def _stanza(home: Home, patterns: Sequence[str]) -> str:
    hosts = [f"*{FLEET_SUFFIX}", *([" ".join([*patterns, _ONLY_BARE])] if patterns else [])]
    fields = {"mobistream": _own_command(home), "known_hosts": known_hosts.file_of(home)}
    blocks = "".join(_BLOCK.format(hosts=each, **fields) for each in hosts)
    return f"{_HEADING}\n{blocks}{_END}"


def _with_stanza(config: str, stanza: str) -> str:
    """An earlier stanza keeps its place, as the order of settings decides which of them win."""
    before, *after = _STANZA.split(config)
    if any(map(_OUR_COMMAND.search, [before, *after])):
        raise ValueError("its stanza was edited by hand")
    return before + stanza + _END.join(after) if after else f"{config}\n{stanza}"


def _config_file() -> Path:
    return Path.home() / ".ssh/config"


def _read_config() -> str:
    path = _config_file()
    return os.fsdecode(path.read_bytes()) if path.exists() else ""


def _save(path: Path, old: bytes, new: bytes) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "wb") as file:
        if not path.stat().st_mode & stat.S_IWUSR:  # Root can open it all the same.
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if new.startswith(old):
            file.write(new.removeprefix(old))
        else:
            write_private(path, new, replace=True)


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
