"""`mobistream fleet`"""

import click

from mobistream.cli import ssh
from mobistream.cli.fleet import edits, lists

EXAMPLES = """\b
Examples:
  mobistream fleet create NAMESERVER_ID@ns.example --ssh
  mobistream fleet invite robots --uses 50     print a token for `mobistream join`
  mobistream fleet grant admins robots ssh
  mobistream fleet list
  mobistream fleet remove rover-7
"""


@click.group("fleet", epilog=EXAMPLES, commands=[*edits.COMMANDS, *lists.COMMANDS, *ssh.COMMANDS])
def command() -> None:
    """Say who is in a fleet, and who may use which services."""
