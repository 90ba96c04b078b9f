"""`mobistream peer`"""

import click

from mobistream.cli.faults import checked_config
from mobistream.config import Home
from mobistream.ids import Contact

EXAMPLES = """\b
Examples:
  mobistream peer add robot ID                 found through a nameserver
  mobistream peer add base ID@base.example     dialled there, on port 7401
  mobistream peer add drone ID@10.0.0.7,serial:///dev/ttyUSB0?baud=57600
  mobistream peer remove robot
"""


@click.group("peer", epilog=EXAMPLES)
def command() -> None:
    """Give nicknames to the ids of peers."""


@command.command()
@click.argument("name")
@click.argument("peer")
def add(name: str, peer: str) -> None:
    """Let NAME stand for PEER, which is ID or ID@HOST[:PORT].

    Adding a name again changes its address. To give it to another id, remove it first.
    """
    Home().add_peer(name, Contact.parse(peer))
    checked_config()


@command.command("list")
def list_() -> None:
    """Print each nickname, and what it stands for."""
    peers = checked_config().peers
    width = max(map(len, peers), default=0)
    for name, contact in sorted(peers.items()):
        click.echo(f"{name:{width}}  {contact}")


@command.command()
@click.argument("name")
def remove(name: str) -> None:
    """Forget the nickname NAME."""
    Home().remove_peer(name)
    checked_config()
