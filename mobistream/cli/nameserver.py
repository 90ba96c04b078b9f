"""`mobistream nameserver`"""

import os
import shlex

import click

from mobistream.cli.faults import checked_config
from mobistream.config import Home
from mobistream.ids import Contact

EXAMPLES = """\b
Examples:
  mobistream nameserver add ID@ns.example      on port 7400
  mobistream nameserver remove ID@ns.example   that address only
  mobistream nameserver remove ID              all its addresses

To run one, see `mobistream-nameserver --help`.
"""


@click.group("nameserver", epilog=EXAMPLES)
def command() -> None:
    """Choose the nameservers through which peers find each other."""


@command.command()
@click.argument("nameserver", metavar="ID@HOST[:PORT]")
def add(nameserver: str) -> None:
    """Use a nameserver. Add its id again to give it another address: all are tried."""
    Home().add_nameserver(contact := Contact.parse_nameserver(nameserver))
    for other in checked_config().nameservers:
        if other.id == contact.id and other != contact:
            cure = f"mobistream nameserver remove {shlex.quote(str(other))}"
            click.echo(f"It is also tried at {other.address}. To stop that: {cure}", err=True)
    _mention_override()


@command.command("list")
def list_() -> None:
    """Print each nameserver in the config."""
    for nameserver in checked_config().nameservers:
        click.echo(nameserver)
    _mention_override()


@command.command()
@click.argument("nameserver", metavar="ID[@HOST[:PORT]]")
def remove(nameserver: str) -> None:
    """Stop using a nameserver, or one of its addresses."""
    Home().remove_nameserver(nameserver)
    checked_config()
    _mention_override()


def _mention_override() -> None:
    if "MOBISTREAM_NAMESERVER" in os.environ:
        click.echo("MOBISTREAM_NAMESERVER is set, and overrides the config's list.", err=True)
