"""`mobistream fleet`"""

import click

from mobistream.cli import ssh
from mobistream.cli.fleet import admins, grants, joining, lists, members, nameservers

EXAMPLES = """\b
Examples:
  mobistream fleet create NAMESERVER_ID@ns.example --ssh
  mobistream fleet invite robots --uses 50     print a token for `mobistream join`
  mobistream fleet grant admins robots ssh
  mobistream fleet list
  mobistream fleet remove rover-7
"""
_MODULES = joining, members, grants, admins, nameservers, lists, ssh


@click.group("fleet", epilog=EXAMPLES, commands=[each for m in _MODULES for each in m.COMMANDS])
def command() -> None:
    """Say who is in a fleet, and who may use which services."""
