"""The group of commands. Only the one that runs is imported, as ssh waits for `connect`."""

import gc
import importlib

import click

from mobistream.process import one_line_errors
from mobistream.version import VERSION

COMMANDS = {
    "demo": "demo:command",
    "id": "config:id_command",
    "peer": "config:peer_command",
    "nameserver": "config:nameserver_command",
    "service": "config:service_command",
    "forwards": "config:forwards_command",
    "fleet": "fleet:command",
    "join": "join:command",
    "serve": "serve:command",
    "forward": "forward:command",
    "gateway": "gateway:command",
    "connect": "connect:command",
    "reload": "reload:command",
    "status": "status:command",
    "doctor": "doctor:command",
}

EXAMPLES = """\b
Examples:
  mobistream demo                      watch a transfer survive moves
  mobistream id                        print the id to give to others
  mobistream peer add robot ID         give a peer's id a nickname
  mobistream nameserver add ID@HOST    find peers wherever they are
  mobistream fleet create ID@HOST      or manage many machines by name
  mobistream join TOKEN                add this machine to a fleet
  mobistream serve --allow ID ssh=22   offer this machine's sshd
  mobistream forward robot 8080=web    reach a peer's service on a local port
  mobistream gateway                   reach every member's services by name
  mobistream reload                    upgrade what is running, and keep its streams
  mobistream status                    see what is running
  mobistream doctor robot              find out why a peer can't be reached
"""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        path, name = COMMANDS[cmd_name].split(":")
        gc.disable()  # Imports leave no garbage, so collections would only slow them.
        try:
            module = importlib.import_module(f"mobistream.cli.{path}")
        finally:
            gc.freeze()
            gc.enable()
        command: click.Command = getattr(module, name)
        return command

    def invoke(self, ctx: click.Context) -> object:
        with one_line_errors():
            return super().invoke(ctx)


@click.group(
    cls=Commands, epilog=EXAMPLES, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(VERSION, message="mobistream %(version)s")
def main() -> None:
    """Byte streams that survive either end, or both, changing address.

    The identity, nicknames and nameservers are kept in your config folder, or in MOBISTREAM_HOME.
    """
