"""`mobistream id`, `peer`, `nameserver`, `service` and `forwards`, which edit the config folder."""

import os
import shlex
from collections.abc import Mapping

import click

from mobistream.cli.options import any_user_option
from mobistream.columns import table
from mobistream.config import Config, Forward, Home
from mobistream.fleet.storage import add_members
from mobistream.ids import Contact

ID_EXAMPLES = """\b
Example:
  mobistream peer add robot "$(ssh robot mobistream id)"
"""

PEER_EXAMPLES = """\b
Examples:
  mobistream peer add robot ID                 found through a nameserver
  mobistream peer add base ID@base.example     dialled there, on port 7401
  mobistream peer add drone ID@10.0.0.7,serial:///dev/ttyUSB0?baud=57600
  mobistream peer remove robot
"""

NAMESERVER_EXAMPLES = """\b
Examples:
  mobistream nameserver add ID@ns.example      on port 7400
  mobistream nameserver remove ID@ns.example   that address only
  mobistream nameserver remove ID              all its addresses

To run one, see `mobistream-nameserver --help`.
"""

SERVICE_EXAMPLES = """\b
Examples:
  mobistream service add ssh 22
  mobistream service add db /run/postgresql/.s.PGSQL.5432
  mobistream service remove db
  mobistream reload                            have a running `serve` follow
"""

FORWARDS_EXAMPLES = """\b
Examples:
  mobistream forwards add base 1883=mqtt --any-user
  mobistream forwards remove 1883
  mobistream reload                            have a running `serve` follow
"""


@click.command("id", epilog=ID_EXAMPLES)
def id_command() -> None:
    """Print this machine's id.

    It is a public key, so it is safe to share. The key pair is made on first use.
    """
    click.echo(Home().identity().id)


@click.group("peer", epilog=PEER_EXAMPLES)
def peer_command() -> None:
    """Give nicknames to the ids of peers."""


@peer_command.command("add")
@click.argument("name")
@click.argument("peer")
def add_peer(name: str, peer: str) -> None:
    """Let NAME stand for PEER, which is ID or ID@HOST[:PORT].

    Adding a name again changes its address. To give it to another id, remove it first.
    """
    Home().add_peer(name, Contact.parse(peer))
    _check_config()


@peer_command.command("list")
def list_peers() -> None:
    """Print each nickname, and what it stands for."""
    _list(_check_config().peers)


@peer_command.command("remove")
@click.argument("name")
def remove_peer(name: str) -> None:
    """Forget the nickname NAME."""
    Home().remove_peer(name)
    _check_config()


@click.group("nameserver", epilog=NAMESERVER_EXAMPLES)
def nameserver_command() -> None:
    """Choose the nameservers through which peers find each other."""


@nameserver_command.command("add")
@click.argument("nameserver", metavar="ID@HOST[:PORT]")
def add_nameserver(nameserver: str) -> None:
    """Use a nameserver. Add its id again to give it another address: all are tried."""
    Home().add_nameserver(contact := Contact.parse_nameserver(nameserver))
    if contact not in (used := _nameservers()):
        click.echo("It is not used, as the fleet has removed it.", err=True)
    for other in used:
        if other.id == contact.id and other != contact:
            cure = f"mobistream nameserver remove {shlex.quote(str(other))}"
            click.echo(f"It is also tried at {other.address}. To stop that: {cure}", err=True)
    _mention_override()


@nameserver_command.command("list")
def list_nameservers() -> None:
    """Print each nameserver: those of the config, as the fleet has changed them."""
    for nameserver in _nameservers():
        click.echo(nameserver)
    _mention_override()


@nameserver_command.command("remove")
@click.argument("nameserver", metavar="ID[@HOST[:PORT]]")
def remove_nameserver(nameserver: str) -> None:
    """Stop using a nameserver, or one of its addresses."""
    Home().remove_nameserver(nameserver)
    text = nameserver.strip().lower()  # It need not be an id, as a broken line can be removed.
    removed = Contact.parse_nameserver(text) if "@" in text else text
    if any(removed in (each, each.id) for each in _nameservers()):
        click.echo("It is still used, as the fleet has added it.", err=True)
    _mention_override()


@click.group("service", epilog=SERVICE_EXAMPLES)
def service_command() -> None:
    """Choose what `mobistream serve` offers when it is given no SERVICE=TARGET."""


@service_command.command("add")
@click.argument("name")
@click.argument("target")
def add_service(name: str, target: str) -> None:
    """Offer TARGET, which is [HOST:]PORT or a socket's path, as NAME.

    Adding a name again changes its target.
    """
    Home().add_service(name, target)
    _check_config()
    _mention_reload()


@service_command.command("list")
def list_services() -> None:
    """Print each service, and its target."""
    _list(_check_config().services)


@service_command.command("remove")
@click.argument("name")
def remove_service(name: str) -> None:
    """Stop offering NAME. Its open streams go on."""
    Home().remove_service(name)
    _check_config()
    _mention_reload()


@click.group("forwards", epilog=FORWARDS_EXAMPLES)
def forwards_command() -> None:
    """Choose the forwards that `mobistream serve` runs beside its services."""


@forwards_command.command("add")
@click.argument("peer")
@click.argument("route", metavar="LOCAL=SERVICE")
@any_user_option
def add_forward(peer: str, route: str, any_user: bool) -> None:
    """Make PEER's service appear at LOCAL, as `mobistream forward` does.

    Adding a LOCAL again changes where it leads.
    """
    Home().add_forward(Forward.parse(peer, route, any_user))
    try:
        add_members(_check_config(), Home()).contact(peer)
    except ValueError as error:
        click.echo(f"Warning: it leads nowhere yet, as {error}", err=True)
    _mention_reload()


@forwards_command.command("list")
def list_forwards() -> None:
    """Print each forward."""
    for forward in _check_config().forwards:
        click.echo(forward)


@forwards_command.command("remove")
@click.argument("local")
def remove_forward(local: str) -> None:
    """Stop listening at LOCAL, which may be given as LOCAL=SERVICE. Its open streams go on."""
    Home().remove_forward(local.rpartition("=")[0] or local)
    _check_config()
    _mention_reload()


def _list(entries: Mapping[str, object]) -> None:
    for line in table((name, str(entries[name])) for name in sorted(entries)):
        click.echo(line)


def _nameservers() -> list[Contact]:
    return add_members(_check_config(), Home()).nameservers


def _mention_reload() -> None:
    click.echo("A running `serve` follows this after `mobistream reload`.", err=True)


def _mention_override() -> None:
    if "MOBISTREAM_NAMESERVER" in os.environ:
        click.echo("MOBISTREAM_NAMESERVER is set, and overrides the config's list.", err=True)


def _check_config() -> Config:
    """Read the config, and warn of its broken lines."""
    config = Home().stored_config().usable()
    for fault in config.faults:
        click.echo(f"Warning: ignored {fault}", err=True)
    return config
